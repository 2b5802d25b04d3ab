"""A teacher behind a running SGLang server. Like a judge, it takes its limits from the `reward` keys."""

import asyncio
import json
import math
import re
from collections.abc import Callable, Collection, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from itertools import compress, takewhile
from operator import itemgetter
from typing import Any, TypeVar

import aiohttp
import numpy as np

from megarl.chat.template import Chat
from megarl.columns import TEACHER_LOGPROBS, TEACHER_TOP, Columns, likeliest_columns
from megarl.concurrency import wait_for
from megarl.config.algorithm import TeacherConfig
from megarl.config.reward import RewardConfig
from megarl.distributed.limit import Slot
from megarl.engines.likeliest import padded_likeliest
from megarl.engines.sglang.images import expansion_problem, prompt_fields
from megarl.errors import UserError
from megarl.images import PromptImages
from megarl.kernels.types import NO_ID
from megarl.models.vision import Vision
from megarl.outcomes import Cause, Failure
from megarl.processes.retries import with_retries
from megarl.samples import Floats, Integers
from megarl.services import ServiceClient, read_api_key

T = TypeVar("T")

_IDS_AT_ONCE = 16_384
_MAX_EXTRA_IDS = 1024  # ids beyond the student's vocabulary that are tried as stop tokens
_UNUSED = re.compile("reserved|unused|place.?holder|extra_id|SPECIAL_")  # some vocabularies have thousands


class TeacherServer:
    """The connection to the server at `teacher.url`."""

    def __init__(self, config: TeacherConfig, limits: RewardConfig) -> None:
        key = read_api_key(config.api_key_env, "teacher.api_key_env") if config.api_key_env else ""
        self._url = str(config.url).rstrip("/").removesuffix("/v1").removesuffix("/generate")
        self._poster, self._limits = ServiceClient("the teacher", key), limits
        self._slots = asyncio.Semaphore(limits.max_concurrency) if limits.max_concurrency else nullcontext()

    def check_vocabulary(self, chat: Chat, size: int) -> None:
        """Checks that the server decodes every id below `size` as the student does."""
        for first in range(0, size, _IDS_AT_ONCE):
            ids = [[token] for token in range(first, min(first + _IDS_AT_ONCE, size))]
            try:
                body = {"tokens": ids, "skip_special_tokens": False}
                texts = wait_for(self.call("detokenize", body, itemgetter("text")))
            except Failure as failure:
                problem = "teacher.url must be an SGLang server that has its tokenizer"
                raise UserError(f"{problem}: {failure}") from failure
            for token, text in zip(ids, texts, strict=True):
                if text.strip() != chat.decode(token).strip():  # tokenizers differ in tidying spaces
                    raise UserError(
                        f"teacher.url has another vocabulary than model.path: "
                        f"id {token[0]} is {text!r} there, and {chat.decode(token)!r} here"
                    )

    def find_stops(self, tokenizer: Any) -> list[int]:
        """The server's stop tokens. No route lists them, so each special token is forced in turn."""
        added = tokenizer.added_tokens_decoder
        try:
            if self._unless_refused("model_info", None) is None:  # a server that only scores cannot be asked
                return []
            special = [token for token in added if not _UNUSED.search(added[token].content)]
            stops = [token for token in special if self._stops_on(token)]
            beyond = range(len(tokenizer), len(tokenizer) + _MAX_EXTRA_IDS)  # which only the teacher may have
            answers = takewhile(lambda answer: answer is not None, map(self._stops_on, beyond))
            return stops or list(compress(beyond, answers))
        except Failure as failure:
            raise UserError(f"teacher.url cannot be asked for its stop tokens: {failure}") from failure

    def _stops_on(self, token: int) -> bool | None:
        """Whether the server stops on `token`, or None if its vocabulary lacks that id."""
        forced = {"max_new_tokens": 2, "temperature": 0, "logit_bias": {str(token): 1e4}}
        reply = self._unless_refused("generate", {"input_ids": [0], "sampling_params": forced})
        return None if reply is None else reply["meta_info"]["finish_reason"]["type"] == "stop"

    def _unless_refused(self, route: str, body: dict[str, Any] | None) -> dict[str, Any] | None:
        try:
            return wait_for(self.call(route, body, dict))
        except Failure as failure:
            if failure.may_pass:
                raise
        return None

    def close(self) -> None:
        wait_for(self._poster.close())

    async def call(
        self, route: str, body: dict[str, Any] | None, read: Callable[[Any], T], job_slot: Slot = nullcontext
    ) -> T:
        async def attempt() -> T:
            try:
                async with self._slots, job_slot(), asyncio.timeout(self._limits.timeout):
                    return read(json.loads(await self._poster.post(f"{self._url}/{route}", body)))
            except TimeoutError:
                problem = f"it gave no answer within {self._limits.timeout:g} s"
                raise Failure(Cause.TIMED_OUT, problem) from None
            except (aiohttp.ClientError, ConnectionError, ValueError, KeyError, TypeError) as error:
                raise Failure(Cause.RAISED, f"{type(error).__name__}: {error}") from error

        return await with_retries(attempt, self._limits.retries)


@dataclass(frozen=True)
class RemoteTeacher:
    """A teacher that scores the student's tokens on a `TeacherServer`."""

    server: TeacherServer
    student_stops: Collection[int]
    all_stops: Sequence[int]  # from `source.all_stops`
    vision: Vision | None = None  # the student's. The teacher must have the same image processor.
    top_k: int = 0

    async def scores(
        self, tokens: Integers, first: int, job_slot: Slot, images: PromptImages | None = None
    ) -> Columns:
        """The teacher's columns for `tokens[first:]`. Raises `Failure`."""
        placeholder = self.vision.placeholder_id if self.vision else -1
        if tokens.min() < 0 and placeholder in tokens:
            raise Failure(Cause.UNSCORABLE, "the server would take a sampled placeholder for an image")
        body: dict[str, Any] = {
            **await prompt_fields(tokens, images, self.vision, placeholder),
            "sampling_params": {"max_new_tokens": 0},
            "return_logprob": True,
            "logprob_start_len": first - 1,  # the first entry of the reply is null
        }
        body |= {"token_ids_logprob": self.all_stops} if self.all_stops else {}
        body |= {"top_logprobs_num": self.top_k} if self.top_k else {}

        def read(reply: Any) -> Columns:
            logprobs = _read_logprobs(tokens, first, self.student_stops, reply)
            return {
                TEACHER_LOGPROBS: logprobs,
                **(self._likeliest(reply, len(logprobs)) if self.top_k else {}),
            }

        return await self.server.call("generate", body, read, job_slot)

    def _likeliest(self, reply: Any, count: int) -> Columns:
        rows = [
            np.array([entry[:2] for entry in row], float)
            for row in reply["meta_info"]["input_top_logprobs"][1:]
        ]
        if len(rows) != count:
            raise ValueError("its reply does not hold the likeliest tokens at each position")
        ids, logprobs = padded_likeliest([row[:, 1] for row in rows], [row[:, 0] for row in rows], self.top_k)
        return likeliest_columns(TEACHER_TOP, np.where(np.isin(ids, self.all_stops), NO_ID, ids), logprobs)


def _read_logprobs(tokens: Integers, first: int, student_stops: Collection[int], reply: Any) -> Floats:
    if problem := expansion_problem(reply["meta_info"], tokens):
        raise ValueError(f"{problem}, so its image processor is not the student's")
    wanted = tokens[first:].tolist()
    logprobs, ids, *_ = zip(*reply["meta_info"]["input_token_logprobs"][1:], strict=True)
    # SGLang 1.0.1 scores the last id of its vocabulary, but reports it as 0, as it does an image's tokens.
    is_aligned = len(ids) == len(wanted) and all(got in (0, wanted[index]) for index, got in enumerate(ids))
    if not (is_aligned and all(map(math.isfinite, logprobs))):
        raise ValueError("its reply does not hold a finite logprob for each of the tokens")
    scores = np.array(logprobs, np.float32)
    stop_logprobs = reply["meta_info"].get("input_token_ids_logprobs") or [None]
    for position, row in enumerate(stop_logprobs[1:]):
        if wanted[position] in student_stops:
            scores[position] = np.logaddexp.reduce([logprob for logprob, *_ in row])
    return scores
