"""Reads what SGLang's `/generate` returns."""

import base64
import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from megarl.columns import KEPT_TOKENS, Columns, ragged_array
from megarl.errors import RunError
from megarl.models.architecture import Architecture
from megarl.models.routes import are_possible, as_column

# As flat arrays. Nested JSON lists would be parsed into a Python integer for each kept token.
ASK_FOR_KEPT_SETS = {
    "return_sampling_mask": True,
    "return_flat_raw_sampling_mask": True,
    "return_flat_raw_sampling_mask_b64": True,
}


def read_scores(meta_info: Mapping[str, Any], with_kept_sets: bool) -> tuple[list[float], Columns]:
    """The `logprobs` and `columns` of a `Completion`."""
    if not with_kept_sets:
        return [entry[0] for entry in meta_info.get("output_token_logprobs", [])], {}
    ids = _read_array(meta_info, "output_token_sampling_mask_flat")
    sizes = _read_array(meta_info, "output_token_sampling_mask_row_lengths")
    logprobs = _read_array(meta_info, "output_token_sampling_logprobs_flat")
    return logprobs.tolist(), {KEPT_TOKENS: ragged_array(ids, sizes)}


def read_routes(meta_info: Mapping[str, Any], model: Architecture, start: int, stop: int) -> Columns:
    """The experts of those tokens of the prompt and the reply, after zeros for the earlier ones."""
    assert model.experts
    shape = (stop - start, len(model.layers), model.experts.active)
    chosen = np.frombuffer(base64.b64decode(meta_info.get("routed_experts") or ""), "int32")
    if chosen.size != math.prod(shape) or not are_possible(model, chosen.reshape(shape)):
        raise RunError(
            "SGLang did not return the experts of every token, which train.replay_routing needs; "
            "some of its MoE back ends do not record them"
        )
    routes = as_column(model, chosen.reshape(shape))
    return {column: np.concatenate([column.zeros(start), values]) for column, values in routes.items()}


def _read_array(meta_info: Mapping[str, Any], name: str) -> NDArray[Any]:
    """A request that was aborted before it ran may lack the field."""
    data = base64.b64decode(meta_info.get(f"{name}_b64", ""))
    return np.frombuffer(data, meta_info.get(f"{name}_b64_dtype", "int32"))
