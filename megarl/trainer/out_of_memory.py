"""Ends a run that has run out of memory for good, and has its restart take a smaller token budget."""

import contextlib
import dataclasses
import json
import logging
import threading
import time
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

import torch

from megarl.config import Config
from megarl.distributed.ranks import Job
from megarl.errors import OutOfMemory, first_line
from megarl.trainer.folder import replace_text
from megarl.trainer.launch import keep_quiet, say

if TYPE_CHECKING:
    from megarl.trainer.steps import Steps

logger = logging.getLogger(__name__)

_FORMAT = 1
# Keys in the job's store: what has happened, how many ranks know of it, and that all may exit.
_NOTICE, _HEARD, _ENDED = "out-of-memory/notice", "out-of-memory/heard", "out-of-memory/ended"
_POLL_SECONDS = 0.5
_HEARING_SECONDS = 10


class BudgetRecord:
    """`token_budget.json` in the run folder: the budget to which a lack of memory has brought the run.

    It holds only under the settings and on the devices on which it was found. So a user who changes
    `train.micro_batch_tokens`, or frees memory in another way, gets what the configuration says.
    Rank 0 alone calls its methods.
    """

    def __init__(self, config: Config, job: Job) -> None:
        self.path = Path(config.run.dir, "token_budget.json")
        self._tokens = config.train.micro_batch_tokens
        device, train = job.device, config.train
        self._conditions: dict[str, Any] = {
            "train.micro_batch_tokens": train.micro_batch_tokens,
            "train.recompute": train.recompute,
            "train.optimizer_offload": train.optimizer_offload,
            "train.share_prefixes": train.share_prefixes,
            "data.max_prompt_tokens": config.data.max_prompt_tokens,
            "model.layers": config.model.layers,
            "model.path": config.model.path,
            "model.dtype": config.model.dtype,
            "lora.rank": config.lora.rank,
            "teacher.path": config.teacher.path,
            "rollout.offload": config.rollout.offload,
            "rollout.memory_fraction": config.rollout.memory_fraction,
            "rollout.max_new_tokens": config.rollout.max_new_tokens,
            "rollout.max_context": config.rollout.max_context,
            **{f"parallel.{name}": value for name, value in dataclasses.asdict(config.parallel).items()},
            "the number of training ranks": job.size - config.rollout.ranks,
            "the device": torch.cuda.get_device_name(device) if device.type == "cuda" else "cpu",
        }

    def load(self) -> int | None:
        """The budget to start with, if that is not the configured one."""
        try:
            stored = json.loads(self.path.read_text(encoding="utf-8"))
            tokens, conditions = stored["micro_batch_tokens"], dict(stored["found_with"])
            if stored["format"] != _FORMAT or type(tokens) is not int or tokens < 1:
                raise ValueError("it is not in a known format")
        except FileNotFoundError:
            return None
        except (ValueError, LookupError, TypeError) as error:
            logger.warning(f"{self.path} cannot be read, so train.micro_batch_tokens applies: {error!r}")
            return None
        if changed := [name for name, value in self._conditions.items() if conditions.get(name) != value]:
            self.path.unlink()
            logger.info(
                f"As {changed[0]} has changed, micro-batches go from {tokens} tokens to "
                f"train.micro_batch_tokens={self._tokens}."
            )
            return None
        logger.info(
            f"This run has run out of memory before, so micro-batches have at most {tokens} tokens. "
            f"To go back to train.micro_batch_tokens={self._tokens}, delete {self.path}."
        )
        self._tokens = tokens
        return tokens

    def lower(self, tokens: int) -> None:
        if tokens < self._tokens:
            self._tokens = tokens
            stored = {"format": _FORMAT, "micro_batch_tokens": tokens, "found_with": self._conditions}
            replace_text(self.path, json.dumps(stored, indent=2) + "\n")


@dataclasses.dataclass(frozen=True)
class _Notice:
    message: str
    smaller: int | None  # the budget for the restart
    saves: bool  # the finished steps, as the weights are still those that the last of them left


class MemoryShutdown:
    """Ends all ranks when one has run out of memory and cannot try again.

    The other ranks' main threads may be inside a collective that will never finish. So the failed rank
    leaves a notice in the job's store, and a thread of every rank acts on it: rank 0 records the budget and
    prints the one message, the trainers save the finished steps, and all exit.
    """

    def __init__(
        self, job: Job, record: BudgetRecord, steps: "Steps | None", leave: Callable[[], NoReturn]
    ) -> None:
        """`steps` is None on a rank that only generates. `leave` ends the process from any thread."""
        self._job, self._record, self._steps, self._leave = job, record, steps, leave
        self._closed = threading.Event()
        self._listener = threading.Thread(target=self._listen, daemon=True)

    def __enter__(self) -> "MemoryShutdown":
        if self._job.size > 1:
            self._listener.start()
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        """An error that follows another rank's notice, such as a time-out, must not cut the rescue short."""
        if isinstance(error, Exception) and self._listener.is_alive():
            with contextlib.suppress(RuntimeError):  # the store's node is gone
                if self._job.store.check([_NOTICE]):
                    self._listener.join()
        self._closed.set()

    def end(self, error: BaseException) -> NoReturn:
        """On the trainer that has run out. In a job of one rank it raises, and else the process exits."""
        assert self._steps
        failure = error if isinstance(error, OutOfMemory) else _outside_a_pass(error, self._job.rank)
        smaller = failure.smaller if self._steps.started else None
        notice = _Notice(str(failure), smaller, failure.in_pass and self._steps.can_rescue)
        if self._job.size > 1:
            with contextlib.suppress(RuntimeError):  # the store's node is gone
                self._job.store.compare_set(_NOTICE, "", json.dumps(dataclasses.asdict(notice)))
                self._listener.join()
            raise failure from None
        message = self._prepare_restart(notice)
        self._steps.rescue(notice.saves)
        raise OutOfMemory(message, smaller, failure.in_pass) from None

    def _listen(self) -> None:
        try:
            store = self._job.store.clone()  # type: ignore[attr-defined]
            while not store.check([_NOTICE]):
                if self._closed.wait(_POLL_SECONDS):
                    return
            notice = _Notice(**json.loads(store.get(_NOTICE)))
        except RuntimeError:  # the store's node is gone, which the watchdog will report
            return
        keep_quiet()
        try:
            store.add(_HEARD, 1)
            if self._job.rank == 0:
                say(f"error: {self._prepare_restart(notice)}")
            has_failed = self._steps is not None and not self._steps.rescue(notice.saves)
            if has_failed or self._job.rank == 0:
                deadline = time.monotonic() + _HEARING_SECONDS  # one that has not heard would blame the exit
                while store.add(_HEARD, 0) < self._job.size and time.monotonic() < deadline:
                    time.sleep(_POLL_SECONDS / 5)
                store.set(_ENDED, "")
            while not store.check([_ENDED]):  # the first rank to exit ends the others
                time.sleep(_POLL_SECONDS / 5)
        finally:
            self._leave()

    def _prepare_restart(self, notice: _Notice) -> str:
        """Returns the message, with what the restart will do."""
        if not notice.smaller:
            return notice.message
        try:
            self._record.lower(notice.smaller)
        except OSError as error:
            return f"{notice.message}\nA smaller budget could not be written to {self._record.path}: {error}"
        return f"{notice.message}\nThe same command goes on with micro-batches of {notice.smaller} tokens."


def _outside_a_pass(error: BaseException, rank: int) -> OutOfMemory:
    """Such as in loading, the optimizer's step, the sync or a loop's own code. No budget helps there."""
    library = str(Path(torch.__file__).parents[1])
    frames = traceback.extract_tb(error.__traceback__)
    frame = next((each for each in reversed(frames) if not each.filename.startswith(library)), frames[-1])
    return OutOfMemory(
        f"rank {rank} ran out of memory outside any micro-batch, in {frame.name} "
        f"({frame.filename}:{frame.lineno}).\n  {first_line(error)}\n"
        "For the models and their optimizers, set train.optimizer_offload=true, or raise parallel.tp, .pp or "
        ".ep. For the weight sync, lower rollout.bucket_mb or rollout.memory_fraction. "
        "For the local engine, lower rollout.max_concurrency."
    )
