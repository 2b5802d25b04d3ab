"""A teacher behind a running SGLang server. It is treated as a judge is, under the `reward` keys."""

import asyncio
import json
import math
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from operator import itemgetter
from typing import Any, TypeVar

import aiohttp
import numpy as np

from megarl.concurrency import wait_for
from megarl.data.chat import Chat
from megarl.errors import UserError
from megarl.outcomes import Cause, Failure
from megarl.processes.retries import with_retries
from megarl.rewards.config import RewardConfig
from megarl.rewards.remote import Poster, key_in
from megarl.samples import Floats, Integers
from megarl.teachers.config import TeacherConfig

T = TypeVar("T")

_IDS_AT_ONCE = 16_384


class RemoteTeacher:
    def __init__(self, config: TeacherConfig, limits: RewardConfig) -> None:
        key = key_in(config.api_key_env, "teacher.api_key_env") if config.api_key_env else ""
        self._url = str(config.url).rstrip("/").removesuffix("/v1").removesuffix("/generate")
        self._poster, self._limits = Poster("the teacher", key), limits
        self._places = asyncio.Semaphore(limits.max_concurrency) if limits.max_concurrency else nullcontext()
        self.job_slot: Any = nullcontext  # a run of several ranks puts its limit here

    def check_vocabulary(self, chat: Chat, size: int) -> None:
        """Every id must mean the same there."""
        for first in range(0, size, _IDS_AT_ONCE):
            ids = [[token] for token in range(first, min(first + _IDS_AT_ONCE, size))]
            try:
                body = {"tokens": ids, "skip_special_tokens": False}
                texts = wait_for(self._call("detokenize", body, itemgetter("text")))
            except Failure as failure:
                raise UserError(
                    f"teacher.url must be an SGLang server that has its tokenizer: {failure}"
                ) from failure
            for token, text in zip(ids, texts, strict=True):
                if text.strip() != chat.decode(token).strip():  # tokenizers differ in tidying spaces
                    raise UserError(
                        f"teacher.url has another vocabulary than model.path: "
                        f"id {token[0]} is {text!r} there, and {chat.decode(token)!r} here"
                    )

    async def logprobs(self, tokens: Integers, first: int) -> Floats:
        """Those of `tokens[first:]`. Raises `Failure`."""
        body = {
            "input_ids": tokens.tolist(),
            "sampling_params": {"max_new_tokens": 0},
            "return_logprob": True,
            "logprob_start_len": first - 1,  # whose own entry is null
        }
        return await self._call("generate", body, partial(_read_logprobs, tokens[first:].tolist()))

    def close(self) -> None:
        wait_for(self._poster.close())

    async def _call(self, route: str, body: dict[str, Any], read: Callable[[Any], T]) -> T:
        async def attempt() -> T:
            try:
                async with self._places, self.job_slot(), asyncio.timeout(self._limits.timeout):
                    return read(json.loads(await self._poster.post(f"{self._url}/{route}", body)))
            except TimeoutError:
                raise Failure(
                    Cause.TIMED_OUT, f"it gave no answer within {self._limits.timeout:g} s"
                ) from None
            except (aiohttp.ClientError, ConnectionError, ValueError, KeyError, TypeError) as error:
                raise Failure(Cause.RAISED, f"{type(error).__name__}: {error}") from error

        return await with_retries(attempt, self._limits.retries)


def _read_logprobs(wanted: Sequence[int], reply: Any) -> Floats:
    logprobs, ids, *_ = zip(*reply["meta_info"]["input_token_logprobs"][1:], strict=True)
    # SGLang 1.0.1 scores the last id of its vocabulary, but reports it as 0.
    is_aligned = len(ids) == len(wanted) and all(
        found in (token, 0) for found, token in zip(ids, wanted, strict=True)
    )
    if not (is_aligned and all(map(math.isfinite, logprobs))):
        raise ValueError("its reply does not hold a finite logprob for each of the tokens")
    return np.array(logprobs, np.float32)
