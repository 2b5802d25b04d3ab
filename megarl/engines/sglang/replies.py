"""Reads what SGLang's `/generate` returns."""

import base64
import json
import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from megarl.columns import SAMPLING_SUPPORT, Columns, ragged_array
from megarl.errors import RunError
from megarl.models.architecture import Architecture
from megarl.models.routes import are_possible, as_column, routes_column

# Asks for the sampling support as flat arrays. Nested JSON lists would make a Python integer for each id.
ASK_FOR_SUPPORT = {
    "return_sampling_mask": True,
    "return_flat_raw_sampling_mask": True,
    "return_flat_raw_sampling_mask_b64": True,
}
_ROUTES_KEY = b'"routed_experts":"'
_TOKENS_PER_CHUNK = 3 * 64  # base64 can be cut after every three bytes
_NO_ROUTES = (
    "SGLang did not return the experts of every token, which train.replay_routing needs; "
    "some of its MoE back ends do not record them"
)


def parse_reply(content: bytes) -> Any:
    """Parses a JSON reply, but leaves the routes as bytes: 30 MB of base64 would take 40 ms to parse."""
    if (key := content.find(_ROUTES_KEY)) < 0:
        return json.loads(content)
    start = key + len(_ROUTES_KEY)
    stop = content.index(b'"', start)
    reply = json.loads(content[:start] + content[stop:])
    reply["meta_info"]["routed_experts"] = memoryview(content)[start:stop]
    return reply


def read_scores(meta_info: Mapping[str, Any], with_support: bool) -> tuple[list[float], Columns]:
    """The `logprobs` and `columns` of a `Completion`."""
    if not with_support:
        return [entry[0] for entry in meta_info.get("output_token_logprobs", [])], {}
    ids = _read_array(meta_info, "output_token_sampling_mask_flat")
    sizes = _read_array(meta_info, "output_token_sampling_mask_row_lengths")
    logprobs = _read_array(meta_info, "output_token_sampling_logprobs_flat")
    return logprobs.tolist(), {SAMPLING_SUPPORT: ragged_array(ids, sizes)}


def read_routes(meta_info: Mapping[str, Any], model: Architecture, start: int, stop: int) -> Columns:
    """The routes of tokens `start:stop` of the prompt and reply, preceded by zeros for earlier tokens.

    This runs in a thread and decodes in chunks, so no call holds the GIL for long, and SGLang's int32 array
    is never in memory whole.
    """
    assert model.experts
    column, text = routes_column(model), meta_info.get("routed_experts") or ""
    row_bytes = 4 * math.prod(column.shape)
    if len(text) != 4 * math.ceil((stop - start) * row_bytes / 3):
        raise RunError(_NO_ROUTES)
    routes, characters = column.zeros(stop), _TOKENS_PER_CHUNK * row_bytes // 3 * 4
    for number, first in enumerate(range(start, stop, _TOKENS_PER_CHUNK)):
        data = base64.b64decode(text[number * characters : (number + 1) * characters])
        chosen = np.frombuffer(data, "int32").reshape(-1, *column.shape)
        if not are_possible(model, chosen):
            raise RunError(_NO_ROUTES)
        routes[first : first + len(chosen)] = as_column(model, chosen)[column]
    return {column: routes}


def _read_array(meta_info: Mapping[str, Any], name: str) -> NDArray[Any]:
    """A request that was aborted before it ran may lack the field."""
    data = base64.b64decode(meta_info.get(f"{name}_b64", ""))
    return np.frombuffer(data, meta_info.get(f"{name}_b64_dtype", "int32"))
