"""Reads what SGLang's `/generate` returns."""

import base64
import json
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from megarl.columns import Columns, ragged_array
from megarl.engines.likeliest import distribution_columns
from megarl.engines.protocol import Sampling
from megarl.errors import RunError
from megarl.models.architecture import Architecture
from megarl.models.routes import are_possible, as_column, routes_column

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


def ask_for_scores(sampling: Sampling) -> dict[str, Any]:
    """The request's fields for `read_scores`. Nested JSON lists would make a Python integer for each id."""
    if sampling.returns_support:
        flat = ("return_sampling_mask", "return_flat_raw_sampling_mask", "return_flat_raw_sampling_mask_b64")
        mode = {"sampling_logprobs_mode": "support"} if sampling.returns_support_logprobs else {}
        return dict.fromkeys(flat, True) | mode
    if sampling.top_logprobs:
        flat = ("return_logprob", "return_flat_raw_output_top_logprobs", "return_flat_raw_top_logprobs_b64")
        return dict.fromkeys(flat, True) | {"top_logprobs_num": sampling.top_logprobs}
    return {"return_logprob": True}


def read_scores(
    meta_info: Mapping[str, Any], sampling: Sampling, tokens: Sequence[int]
) -> tuple[list[float], Columns]:
    """The `logprobs` and `columns` of a `Completion` with these `tokens`."""
    if not sampling.returns_support:
        logprobs = [entry[0] for entry in meta_info.get("output_token_logprobs", [])]
        if not (sampling.top_logprobs and tokens):
            return logprobs, {}
        top = (_read_array(meta_info, f"output_top_logprobs_{part}_flat") for part in ("idx", "val"))
        return logprobs, distribution_columns(sampling, *(each.reshape(len(tokens), -1) for each in top))
    ids = _read_array(meta_info, "output_token_sampling_mask_flat")
    sizes = _read_array(meta_info, "output_token_sampling_mask_row_lengths")
    values = _read_array(meta_info, "output_token_sampling_logprobs_flat")
    if not sampling.returns_support_logprobs:
        return values.tolist(), distribution_columns(sampling, ragged_array(ids, sizes), ())
    is_sampled = ids == np.repeat(tokens, sizes)
    return values[is_sampled].tolist(), distribution_columns(
        sampling, ragged_array(ids, sizes), ragged_array(values, sizes)
    )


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
