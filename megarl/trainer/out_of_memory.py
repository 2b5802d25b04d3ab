"""What a run that has run out of memory says, and the smaller token budget that its restart takes."""

import dataclasses
import json
import logging
import traceback
from pathlib import Path
from typing import Any

import torch

from megarl.checkpoints.run_folder import RunFolder
from megarl.config import Config
from megarl.distributed.ranks import Job
from megarl.errors import OutOfMemory, first_line

logger = logging.getLogger(__name__)

_FORMAT, _FILE = 1, "token_budget.json"


class BudgetRecord:
    """`token_budget.json` in the run folder: the budget to which a lack of memory has brought the run.

    It holds only under the settings and on the devices on which it was found. So a user who changes
    `train.micro_batch_tokens`, or frees memory in another way, gets what the configuration says.
    Rank 0 alone calls its methods.
    """

    def __init__(self, config: Config, folder: RunFolder, job: Job) -> None:
        self._folder, self.path = folder, folder.path / _FILE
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


def outside_a_pass(error: BaseException, rank: int) -> OutOfMemory:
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
