"""Tries a pass again, with smaller micro-batches, when it has run out of memory.

That needs every rank to come out of the pass. Under DP alone they do: a pass's only collective is the
reduction of the gradients, which the failed rank can still join. TP, CP, EP and PP communicate inside each
micro-batch, where the failed rank's peers wait for tensors that will never exist. There the run has to end.
"""

import gc
import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NoReturn, Protocol

import torch.distributed as dist

from megarl.batching.batch import Batch, MicroBatch
from megarl.batching.budget import within_budget
from megarl.compat.device_memory import return_to_driver
from megarl.distributed.layout import Layout
from megarl.errors import OutOfMemory, first_line, is_out_of_memory
from megarl.workers.reduction import GradientReduction

logger = logging.getLogger(__name__)

_SAVING_MEMORY = "set train.recompute=true or train.optimizer_offload=true, or raise parallel.tp, .cp or .pp"


class Model(Protocol):
    running: MicroBatch | None  # the last whose forward pass began

    def release_failed_pass(self) -> None: ...


@dataclass(frozen=True)
class Pass:
    """One run of a model over some micro-batches. It must change no weight."""

    name: str  # such as "the actor's update"
    model: Model
    run: Callable[[Sequence[MicroBatch]], None]
    undo: Callable[[], None]  # takes back what `run` has added to the gradient and the metrics
    reduction: GradientReduction | None = None  # if it ends with one, and the layout is DP alone


@dataclass(frozen=True)
class _Shortage:
    """One rank's failure, as the others hear of it."""

    what: str
    cause: str  # the allocator's own words
    smaller: int | None  # a budget under which the micro-batch would be cut, if it can be
    is_final: bool = False  # it cannot be cut, and has failed before


def coupling(layout: Layout) -> list[str]:
    """The settings under which ranks communicate inside a micro-batch."""
    sizes = {"tp": layout.tp, "cp": layout.cp, "pp": layout.pp, "ep": layout.ep}
    if layout.etp != layout.tp:
        sizes["etp"] = layout.etp
    return [f"parallel.{name}={size}" for name, size in sizes.items() if size > 1]


def run_within_memory(work: Pass, batch: Batch, micro_batches: Sequence[MicroBatch]) -> None:
    """Returns once the pass has run whole, perhaps under a lower `batch.budget`. Else raises `OutOfMemory`.

    After a pass with gradients, the ranks agree on the host whether to repeat it, and on the budget. A pass
    without them concerns no other rank, so each repeats its own.
    """
    mesh, budget = batch.mesh, batch.budget
    failed: set[str] = set()
    while True:
        shortage = _attempt(work, batch, micro_batches, failed)
        if shortage:  # before the reduction, for which NCCL may need memory of its own
            work.model.release_failed_pass()
            gc.collect()  # the failed pass's frames and graph refer to each other
            return_to_driver(mesh.device)
        if shortage and work.reduction:
            work.reduction.finish_after_failure()
        if shortage and shortage.smaller:
            budget.lower(shortage.smaller)
        if work.reduction:
            agreed = mesh.reduce((budget.tokens, shortage), _worse)
            assert agreed
            lowest, shortage = agreed
            budget.lower(lowest)
        if not shortage:
            return
        if shortage.is_final:
            _give_up(shortage, "It failed twice, and no budget splits a sample.")
        if mesh.rank == 0 or not work.reduction:
            how = (
                f"with train.micro_batch_tokens={budget.tokens} from here on" if shortage.smaller else "once"
            )
            logger.warning(f"{shortage.what}. Trying again {how}; the result is the same")
        work.undo()


def _attempt(
    work: Pass, batch: Batch, micro_batches: Sequence[MicroBatch], failed: set[str]
) -> _Shortage | None:
    """No exception outlives this call, as its traceback would keep the activations on the device."""
    work.model.running = None
    try:
        micro_batches = within_budget(batch, micro_batches)
        work.run(micro_batches)
    except RuntimeError as error:
        if not is_out_of_memory(error):
            raise
        shortage = _diagnose(work, batch, micro_batches, first_line(error), failed)
        if settings := coupling(batch.mesh.layout):
            _give_up(shortage, f"With {', '.join(settings)}, other ranks wait inside the pass for it.")
        if isinstance(error, dist.DistError) or (work.reduction and work.reduction.is_finishing):
            _give_up(shortage, "Other ranks wait inside the reduction of the gradients for it.")
        return shortage
    finally:
        work.model.running = None
    return None


def _diagnose(
    work: Pass, batch: Batch, micro_batches: Sequence[MicroBatch], cause: str, failed: set[str]
) -> _Shortage:
    layout, budget, micro = batch.mesh.layout, batch.budget.tokens, work.model.running
    if micro is None or layout.pp > 1:
        # A pipeline stage holds several at once, so those that can be cut count for more than a long sample.
        micro = max(
            micro_batches, key=lambda each: each.trees.size * (layout.pp if len(each.samples) > 1 else 1)
        )
    samples, tokens = len(micro.samples), micro.trees.size
    smaller = min(budget, tokens) // 2 if samples > 1 else 0
    if samples < 2 and max(layout.ep, layout.etp // layout.tp) > 1 and tokens < budget:
        smaller = min(budget, int(batch.index.length.sum())) // 2  # its experts serve other ranks' tokens
    size = {0: "an empty micro-batch", 1: f"a single sample of {tokens} tokens"}.get(
        samples, f"a micro-batch of {tokens} tokens in {samples} samples"
    )
    what = f"rank {batch.mesh.rank} ran out of memory in {work.name}, on {size}"
    # A sample that cannot be cut gets a second try, on an emptied cache: the first may have met fragments.
    place = f"{micro.span.start}:{micro.span.stop}"
    is_final = not smaller and place in failed
    failed.add(place)
    return _Shortage(what, cause, smaller or None, is_final)


def _worse(
    first: tuple[int, _Shortage | None], second: tuple[int, _Shortage | None]
) -> tuple[int, _Shortage | None]:
    """Of two ranks' budgets and shortages."""
    shortages = [each for each in (first[1], second[1]) if each]
    worst = max(shortages, key=lambda each: (each.is_final, bool(each.smaller)), default=None)
    return min(first[0], second[0]), worst


def _give_up(shortage: _Shortage, reason: str) -> NoReturn:
    if shortage.smaller:
        advice = f"Lower train.micro_batch_tokens, or {_SAVING_MEMORY}."
    else:
        advice = (
            "A lower train.micro_batch_tokens would not help. Shorten the samples with "
            f"rollout.max_new_tokens, data.max_prompt_tokens or rollout.max_context, or {_SAVING_MEMORY}."
        )
    message = f"{shortage.what}. {reason}\n  {shortage.cause}\n{advice}"
    raise OutOfMemory(message, shortage.smaller) from None
