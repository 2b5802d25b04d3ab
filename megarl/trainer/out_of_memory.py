"""The out-of-memory message, and the smaller micro-batch token budget that is saved for the restart."""

import dataclasses
import json
import logging
import traceback
from operator import attrgetter
from pathlib import Path
from typing import Any

import torch

from megarl.checkpoints.run_folder import RunFolder
from megarl.config import Config
from megarl.distributed.ranks import Job
from megarl.errors import OutOfMemory, first_line

logger = logging.getLogger(__name__)

_FORMAT, _FILE = 1, "token_budget.json"
_MEMORY_SETTINGS = """
    train.micro_batch_tokens train.recompute train.optimizer_offload train.share_prefixes
    data.max_prompt_tokens model.layers model.path model.dtype lora.rank teacher.path
    rollout.offload rollout.memory_fraction rollout.max_new_tokens rollout.max_context
"""


class BudgetRecord:
    """The token budget to which out-of-memory errors have lowered the run, in `token_budget.json`.

    The budget applies only with the settings and devices under which it was found. So a user who changes
    `train.micro_batch_tokens`, or frees memory in another way, gets the configured budget again. Only rank 0
    calls the methods.
    """

    def __init__(self, config: Config, folder: RunFolder, job: Job) -> None:
        self._folder, self.path = folder, folder.path / _FILE
        self._tokens = config.train.micro_batch_tokens
        device = job.device
        self._conditions: dict[str, Any] = {
            **{key: attrgetter(key)(config) for key in _MEMORY_SETTINGS.split()},
            **{f"parallel.{name}": value for name, value in dataclasses.asdict(config.parallel).items()},
            "the number of training ranks": job.size - config.rollout.ranks,
            "the device": torch.cuda.get_device_name(device) if device.type == "cuda" else "cpu",
        }

    def load(self) -> int | None:
        """Returns the saved budget, or None if the configured one applies."""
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
            self._folder.remove([_FILE])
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
            self._folder.write_text(_FILE, json.dumps(stored, indent=2) + "\n", is_lasting=True)


def outside_micro_batch(error: BaseException, rank: int) -> OutOfMemory:
    """The error for loading, the optimizer step, a weight sync or user code, where no token budget helps."""
    library = str(Path(torch.__file__).parents[1])
    frames = traceback.extract_tb(error.__traceback__)
    frame = next((frame for frame in reversed(frames) if not frame.filename.startswith(library)), frames[-1])
    return OutOfMemory(
        f"rank {rank} ran out of memory outside any micro-batch, in {frame.name} "
        f"({frame.filename}:{frame.lineno}).\n  {first_line(error)}\n"
        "For the models and their optimizers, set train.optimizer_offload=true, or raise parallel.tp, .pp or "
        ".ep. For the weight sync, lower rollout.bucket_mb or rollout.memory_fraction. "
        "For the local engine, lower rollout.max_concurrency."
    )
