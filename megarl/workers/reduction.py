"""The reduction of gradients over DP, made safe for a rank whose pass fails half-way."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any


class GradientReduction:
    """Lets a rank whose pass has failed still join the gradient reduction, so that no other rank hangs.

    With `train.overlap_grad_reduce`, Megatron starts a bucket's collective when autograd has filled the
    bucket. A rank that failed half-way cannot know in which order the other ranks start theirs. So this class
    starts them in bucket order, as torch's DDP does, which is nearly the order in which they fill.

    It needs a pure DP layout, where a pass has no other collectives.
    """

    def __init__(self, module: Any) -> None:
        self._module, self.is_finishing = module, False
        self._groups: Sequence[Any] = module.bucket_groups + module.expert_parallel_bucket_groups
        self._starts: list[Callable[..., None]] = []  # Megatron's `start_grad_sync`s, if overlapping
        self._ready: set[int] = set()
        self._started = 0
        if module.ddp_config.overlap_grad_reduce:
            self._starts = [group.start_grad_sync for group in self._groups]
            for number, group in enumerate(self._groups):
                group.start_grad_sync = partial(self._start_in_order, number)
        self._finalize = module.config.finalize_model_grads_func
        module.config.finalize_model_grads_func = self._finish

    def reset(self) -> None:
        """Call this before each pass."""
        self._ready, self._started, self.is_finishing = set(), 0, False

    def finish_after_failure(self) -> None:
        """Runs this rank's remaining collectives. Every rank's gradient is invalid afterwards."""
        for number in range(len(self._starts)):
            self._start_in_order(number)
        self._module.finish_grad_sync()
        for group in self._groups:  # Megatron would expect a failed first pass's counts in every pass
            group.per_param_grad_ready_counts = {}

    def _start_in_order(self, number: int, **options: Any) -> None:
        self._ready.add(number)
        while self._started in self._ready:
            self._starts[self._started](**options)
            self._started += 1

    def _finish(self, *arguments: Any, **options: Any) -> None:
        self.is_finishing = True
        self._finalize(*arguments, **options)
