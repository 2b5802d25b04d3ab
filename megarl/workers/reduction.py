"""The sum of gradients over DP, as seen by a rank whose pass may break off."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any


class GradientReduction:
    """Lets a rank whose pass has failed take its part in the reduction, so that no other is left waiting.

    With `train.overlap_grad_reduce`, Megatron starts a bucket's collective when autograd has filled the
    bucket. A rank that failed half-way could not know in which order the others go on. So the buckets are
    made to start in their own order, as in torch's DDP, which is nearly the order in which they are filled.

    It is for layouts of DP alone, where the buckets' are a pass's only collectives.
    """

    def __init__(self, module: Any) -> None:
        self._module, self.is_finishing = module, False
        self._groups: Sequence[Any] = module.bucket_groups + module.expert_parallel_bucket_groups
        self._starts: list[Callable[..., None]] = []  # Megatron's own, if they overlap the backward pass
        self._ready: set[int] = set()
        self._started = 0
        if module.ddp_config.overlap_grad_reduce:
            self._starts = [group.start_grad_sync for group in self._groups]
            for number, group in enumerate(self._groups):
                group.start_grad_sync = partial(self._start_in_turn, number)
        self._finalize = module.config.finalize_model_grads_func
        module.config.finalize_model_grads_func = self._finish

    def reset(self) -> None:
        """Before each pass."""
        self._ready, self._started, self.is_finishing = set(), 0, False

    def finish_after_failure(self) -> None:
        """Runs the collectives that this rank still owes. Every rank's gradient is worthless afterwards."""
        for number in range(len(self._starts)):
            self._start_in_turn(number)
        self._module.finish_grad_sync()
        for group in self._groups:  # Megatron would take a first pass's counts for those of every pass
            group.per_param_grad_ready_counts = {}

    def _start_in_turn(self, number: int, **options: Any) -> None:
        self._ready.add(number)
        while self._started in self._ready:
            self._starts[self._started](**options)
            self._started += 1

    def _finish(self, *arguments: Any, **options: Any) -> None:
        self.is_finishing = True
        self._finalize(*arguments, **options)
