"""Retries a pass with smaller micro-batches when it runs out of memory.

A retry needs every rank to leave the pass. In a pure DP layout they do: the only collective is the gradient
reduction, which the failed rank can still join. TP, CP, EP and PP communicate inside each micro-batch, where
the failed rank's peers wait for tensors that never come. With those, the run has to stop.
"""

import gc
import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NoReturn, Protocol

import torch.distributed as dist

from megarl.batching.batch import Batch, MicroBatch
from megarl.batching.budget import within_budget
from megarl.compat.device_memory import return_to_driver
from megarl.distributed.layout import Layout
from megarl.errors import OutOfMemory, first_line, is_out_of_memory
from megarl.workers.reduction import GradientReduction

logger = logging.getLogger(__name__)

_MEMORY_ADVICE = "set train.recompute=true or train.optimizer_offload=true, or raise parallel.tp, .cp or .pp"


class RetryableModel(Protocol):
    """The part of `ShardedModel` that a retry uses."""

    running: MicroBatch | None  # the latest micro-batch to start its forward pass

    def release_failed_pass(self) -> None: ...


@dataclass(frozen=True)
class _MemoryFailure:
    """An out-of-memory error on one rank, in a form that can be sent to the other ranks."""

    what: str
    cause: str  # the allocator's message
    lower_budget: int | None  # a token budget that would split the micro-batch, if any would
    is_final: bool = False  # the micro-batch cannot be split, and has failed before


def coupled_settings(layout: Layout) -> list[str]:
    """The settings under which ranks communicate inside a micro-batch."""
    sizes = {"tp": layout.tp, "cp": layout.cp, "pp": layout.pp, "ep": layout.ep}
    if layout.etp != layout.tp:
        sizes["etp"] = layout.etp
    return [f"parallel.{name}={size}" for name, size in sizes.items() if size > 1]


@dataclass(frozen=True)
class Pass:
    """A model's run over some micro-batches, which can be retried. It must not change any weight."""

    name: str  # such as "the actor's update"
    model: RetryableModel
    batch: Batch
    run: Callable[[Sequence[MicroBatch]], None]
    undo: Callable[[], None]  # reverts what `run` has added to the gradient and the metrics
    reduction: GradientReduction | None = None  # for a backward pass in a pure DP layout
    _failed_spans: set[str] = field(default_factory=set)

    def run_within_memory(self, micro_batches: Sequence[MicroBatch]) -> None:
        """Runs the pass to its end, lowering `batch.budget` if it has to, or raises `OutOfMemory`.

        After a backward pass, the ranks agree on the host whether to retry, and on the budget. A
        forward-only pass involves no other rank, so each rank retries by itself.
        """
        mesh, budget = self.batch.mesh, self.batch.budget
        while True:
            failure = self._attempt(micro_batches)
            if failure:  # free memory before the reduction, for which NCCL may need memory of its own
                self.model.release_failed_pass()
                gc.collect()  # the failed pass's frames and graph refer to each other
                return_to_driver(mesh.device)
                if self.reduction:
                    self.reduction.finish_after_failure()
                if failure.lower_budget:
                    budget.lower(failure.lower_budget)
            if self.reduction:
                agreed = mesh.reduce((budget.tokens, failure), _worse)
                assert agreed
                lowest, failure = agreed
                budget.lower(lowest)
            if not failure:
                return
            if failure.is_final:
                _give_up(failure, "It failed twice, and no budget splits a sample.")
            if mesh.rank == 0 or not self.reduction:
                lowered = f"with train.micro_batch_tokens={budget.tokens} from here on"
                how = lowered if failure.lower_budget else "once"
                logger.warning(f"{failure.what}. Trying again {how}; the result is the same")
            self.undo()

    def _attempt(self, micro_batches: Sequence[MicroBatch]) -> _MemoryFailure | None:
        """Runs the pass once. It returns no exception, whose traceback would keep the activations alive."""
        self.model.running = None
        try:
            micro_batches = within_budget(self.batch, micro_batches)
            self.run(micro_batches)
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
            failure = self._diagnose(micro_batches, first_line(error))
            if settings := coupled_settings(self.batch.mesh.layout):
                _give_up(failure, f"With {', '.join(settings)}, other ranks wait inside the pass for it.")
            if isinstance(error, dist.DistError) or (self.reduction and self.reduction.is_finishing):
                _give_up(failure, "Other ranks wait inside the reduction of the gradients for it.")
            return failure
        finally:
            self.model.running = None
        return None

    def _diagnose(self, micro_batches: Sequence[MicroBatch], cause: str) -> _MemoryFailure:
        batch, micro = self.batch, self.model.running
        layout, budget = batch.mesh.layout, batch.budget.tokens
        if micro is None or layout.pp > 1:
            # A stage holds several micro-batches at once, so splittable ones outweigh a long sample.
            micro = max(micro_batches, key=lambda m: m.trees.size * (layout.pp if len(m.samples) > 1 else 1))
        samples, tokens = len(micro.samples), micro.trees.size
        lower_budget = min(budget, tokens) // 2 if samples > 1 else 0
        if samples < 2 and max(layout.ep, layout.etp // layout.tp) > 1 and tokens < budget:
            lower_budget = min(budget, int(batch.index.length.sum())) // 2  # experts get others' tokens too
        size = f"a micro-batch of {tokens} tokens in {samples} samples"
        if samples < 2:
            size = f"a single sample of {tokens} tokens" if samples else "an empty micro-batch"
        what = f"rank {batch.mesh.rank} ran out of memory in {self.name}, on {size}"
        # A single sample gets one retry with an emptied allocator cache, in case of fragmentation.
        span = f"{micro.span.start}:{micro.span.stop}"
        is_final = not lower_budget and span in self._failed_spans
        self._failed_spans.add(span)
        return _MemoryFailure(what, cause, lower_budget or None, is_final)


def _worse(
    first: tuple[int, _MemoryFailure | None], second: tuple[int, _MemoryFailure | None]
) -> tuple[int, _MemoryFailure | None]:
    """Combines two ranks' (budget, failure) pairs into the lower budget and the worse failure."""
    failures = [failure for _, failure in (first, second) if failure]
    worst = max(failures, key=lambda failure: (failure.is_final, bool(failure.lower_budget)), default=None)
    return min(first[0], second[0]), worst


def _give_up(failure: _MemoryFailure, reason: str) -> NoReturn:
    advice = "Lower train.micro_batch_tokens"
    if not failure.lower_budget:
        advice = (
            "A lower train.micro_batch_tokens would not help. Shorten the samples with "
            "rollout.max_new_tokens, data.max_prompt_tokens or rollout.max_context"
        )
    message = f"{failure.what}. {reason}\n  {failure.cause}\n{advice}, or {_MEMORY_ADVICE}."
    raise OutOfMemory(message, failure.lower_budget) from None
