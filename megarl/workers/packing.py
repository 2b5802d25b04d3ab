"""Packs rollouts into batches for one model, with prefix sharing where the device supports it."""

import logging
from functools import cached_property

import numpy as np
import torch

from megarl.batching.batch import Batch, TokenBudget, build_batch
from megarl.batching.flex import FlexTreeAttention
from megarl.batching.plan import PlanLimits
from megarl.batching.prefix_trees import ColumnEntries
from megarl.config.train import TrainConfig
from megarl.distributed.ranks import Mesh
from megarl.errors import failure_of
from megarl.models.flops import products_per_token
from megarl.models.fusions import check_attentions
from megarl.models.pretrained import Pretrained
from megarl.samples import Rollout

logger = logging.getLogger(__name__)

_USUAL_IMAGE_TOKENS = 1024  # the plan knows only the sum of a sample's image tokens


class BatchPacker:
    """Builds a model's batches under one token budget, and warns once where prefix sharing falls short."""

    def __init__(
        self, source: Pretrained, dtype: torch.dtype, config: TrainConfig, mesh: Mesh, entries: ColumnEntries
    ) -> None:
        self._model, self._vision = source.architecture, source.vision
        self._dtype, self._config, self._mesh = dtype, config, mesh
        self._entries, self._warned_of_budget = entries, False
        self.budget = TokenBudget(config.micro_batch_tokens)

    def pack(
        self,
        rollout: Rollout,
        skipped: np.ndarray | None,
        prompts_per_update: int | None,
        whole_groups: bool = False,
    ) -> Batch:
        layout, config = self._mesh.layout, self._config
        limits = PlanLimits(
            dp=layout.dp,
            micro_batch_tokens=self.budget.tokens,
            prompts_per_update=prompts_per_update,
            share_prefixes=config.share_prefixes and self._can_share,
            whole_groups=whole_groups or rollout.whole_groups,
            multiple=layout.pp if layout.vpp > 1 else 1,
            attention_parity=6 * self._model.hidden,
            image_token_cost=self._image_token_cost if rollout.index.image_tokens.any() else 0,
        )
        prefix = rollout.index.shared.max()
        if limits.share_prefixes and prefix > 0.75 * config.micro_batch_tokens and not self._warned_of_budget:
            self._warned_of_budget = True
            advice = "raise train.micro_batch_tokens"
            self._warn(f"a shared prefix of {prefix} tokens is computed many times; {advice}")
        return build_batch(rollout, limits, self._mesh, skipped, self._entries, self.budget, self._vision)

    @cached_property
    def _image_token_cost(self) -> float:
        """A token costs three forward passes. A frozen tower takes one, and a tower that learns four."""
        if not self._vision:
            return 0
        tokens = min(_USUAL_IMAGE_TOKENS, self._vision.most_tokens)
        passes = 4 if self._model.tower else 1
        return passes * self._vision.products(tokens) / tokens / (3 * products_per_token(self._model))

    @cached_property
    def _can_share(self) -> bool:
        problem = self._mesh.first(self._sharing_problem())
        if problem:
            self._warn(f"prefixes are not shared, which is slower but gives the same update: {problem}")
        return problem is None

    def _sharing_problem(self) -> str | None:
        layout, device = self._mesh.layout, self._mesh.device
        if device.type == "cpu":
            return None
        if layout.cp > 1:
            return "on GPUs, context parallelism does not support prefix sharing"
        problem = failure_of(
            lambda: check_attentions(FlexTreeAttention, self._model, layout, self._dtype, device, share=True)
        )
        return f"FlexAttention failed its check ({problem})" if problem else None

    def _warn(self, message: str) -> None:
        if self._mesh.rank == 0:
            logger.warning(message)
