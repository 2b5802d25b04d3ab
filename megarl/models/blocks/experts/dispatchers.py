"""Dispatches tokens to their experts and back: by all-to-all, or by DeepEP where that passes its check."""

import importlib
import logging
from typing import Any

import torch
import torch.nn.functional as F
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.moe.token_dispatcher import MoEAlltoAllTokenDispatcher, MoEFlexTokenDispatcher
from torch import Tensor

from megarl.distributed import deepep
from megarl.distributed.ranks import Mesh
from megarl.errors import UserError, failure_of
from megarl.kernels.selfcheck import require_close
from megarl.models.blocks.experts import Experts

logger = logging.getLogger(__name__)

_CHECKED_TOKENS = 96  # on the first rank; the others have a few more


def make_dispatcher(config: TransformerConfig, groups: ProcessGroupCollection) -> Any:
    """Megatron's dispatcher with Transformer Engine's fused permutation, or ours, which also sums in fp32."""
    if config.moe_token_dispatcher_type == "flex":
        kind = MoEFlexTokenDispatcher if config.moe_permute_fusion else GatheringDeepEPDispatcher
    else:
        kind = MoEAlltoAllTokenDispatcher if config.moe_permute_fusion else GatheringDispatcher
    count = config.num_moe_experts // groups.ep.size()
    first = count * groups.ep.rank()
    return kind(count, list(range(first, first + count)), config, groups)


def dispatcher_type(with_deepep: bool) -> str:
    """Megatron's `moe_token_dispatcher_type`. The flex dispatcher's default back end is DeepEP."""
    return "flex" if with_deepep else "alltoall"


def uses_deepep(block: Experts, dtype: torch.dtype, fused_permutation: bool, mesh: Mesh) -> bool:
    """Resolves `parallel.dispatcher`. All ranks must call this, and all get the same answer or error."""

    def log(level: int, message: str) -> None:
        if mesh.rank == 0:
            logger.log(level, message)

    layout = mesh.layout
    if layout.dispatcher == "alltoall":
        return False
    device_problem = deepep.device_problem(mesh.device.type, str(dtype).removeprefix("torch."))
    problem, level = mesh.first(device_problem or _deepep_obstacle(block, mesh)), logging.INFO
    if not problem:
        # On some faults DeepEP's kernels and NVSHMEM end the process instead of raising.
        log(logging.INFO, "Checking DeepEP. If the job ends or hangs here, set parallel.dispatcher=alltoall.")
        failure = mesh.first(_deepep_failure(block, dtype, fused_permutation, mesh))
        if not failure:
            log(logging.INFO, "DeepEP has passed its check, and dispatches the tokens.")
            return True
        problem, level = f"DeepEP failed its check {failure}", logging.WARNING
    if layout.dispatcher == "deepep":
        raise UserError(deepep.refusal(problem))
    if layout.ep > 1 and not device_problem:
        log(level, f"All-to-all dispatches the tokens, as {problem}")
    return False


def _deepep_obstacle(block: Experts, mesh: Mesh) -> str | None:
    """Why DeepEP cannot be tried on this rank though its device suits, or None. Needs no communication."""
    layout = mesh.layout
    if problem := (
        deepep.layout_problem(layout.ep, layout.etp)
        or deepep.nodes_problem(layout, mesh.job.nodes)
        or deepep.model_problem(layout, block.inputs, block.active)
    ):
        return problem
    failure = failure_of(lambda: importlib.import_module("deep_ep").Buffer)
    return f"DeepEP does not import on rank {mesh.rank}: {failure}" if failure else None


def _deepep_failure(block: Experts, dtype: torch.dtype, fused_permutation: bool, mesh: Mesh) -> str | None:
    """How DeepEP's outputs or gradients differ from all-to-all's, or None. All ranks must call this."""
    groups, layout = ProcessGroupCollection.use_mpu_process_groups(), mesh.layout

    def results(with_deepep: bool, precision: torch.dtype) -> dict[str, Tensor]:
        config = TransformerConfig(
            num_layers=1,
            hidden_size=block.inputs,
            num_attention_heads=1,
            add_bias_linear=False,
            expert_model_parallel_size=layout.ep,
            expert_tensor_parallel_size=layout.etp,
            num_moe_experts=block.count,
            moe_ffn_hidden_size=block.width,
            moe_router_topk=block.active,
            moe_router_pre_softmax=True,
            moe_router_dtype="fp32",
            moe_permute_fusion=fused_permutation and with_deepep,
            moe_token_dispatcher_type=dispatcher_type(with_deepep),
        )
        return _round_trip(make_dispatcher(config, groups), block, dtype, precision, mesh)

    expected = results(False, torch.float32)

    def compare() -> None:
        # Compares only after all collectives, so that a rank that raises leaves no other rank waiting.
        for name, actual in results(True, dtype).items():
            require_close(name, actual, expected[name], dtype)

    failure = failure_of(compare)
    return f"on rank {mesh.rank}: {failure}" if failure else None


@torch.enable_grad()
def _round_trip(
    dispatcher: Any, block: Experts, dtype: torch.dtype, precision: torch.dtype, mesh: Mesh
) -> dict[str, Tensor]:
    """Dispatches random tokens, exact in `dtype`, to mock experts that each multiply by a distinct factor."""
    generator, count = torch.Generator().manual_seed(mesh.rank), _CHECKED_TOKENS + mesh.rank % 8
    tokens, d_output = torch.randn(2, count, 1, block.inputs, generator=generator).to(dtype).to(mesh.device)
    scores = 1 + torch.rand(count, block.count, generator=generator).to(mesh.device)
    scores[:, -1] = 0.5  # this expert gets no tokens, unless every token takes all experts
    routes = torch.zeros_like(scores, dtype=torch.bool).scatter_(1, scores.topk(block.active).indices, True)
    tokens, scores = tokens.to(precision).requires_grad_(), scores.requires_grad_()

    sent = dispatcher.token_dispatch(*dispatcher.dispatch_preprocess(tokens, routes, scores * routes))
    rows, counts, weights = dispatcher.dispatch_postprocess(*sent)
    experts = torch.tensor(dispatcher.local_expert_indices).repeat_interleave(counts.cpu()).to(mesh.device)
    factors = 1 + experts % 5 + experts / block.count + mesh.at.etp
    rows = (rows * (weights * factors)[:, None]).to(precision)
    output = dispatcher.combine_postprocess(dispatcher.token_combine(dispatcher.combine_preprocess(rows)))

    d_tokens, d_scores = torch.autograd.grad(output, [tokens, scores], d_output.to(precision))
    return {"output": output.detach(), "tokens' gradient": d_tokens, "routing weights' gradient": d_scores}


class GatheringDispatcher(MoEAlltoAllTokenDispatcher):
    """An all-to-all dispatcher that sums a token's copies in fp32 and in a fixed order, in both passes.

    Megatron's unfused permutation scatters them with atomic adds, which round each partial sum to bf16.
    """

    def dispatch_preprocess(
        self, hidden: Tensor, routing_map: Tensor, probs: Tensor
    ) -> tuple[Tensor, Tensor]:
        # Megatron only computes the permutation here, for which one column is enough.
        _, probs = super().dispatch_preprocess(hidden.detach()[..., :1].contiguous(), routing_map, probs)
        self._shape, order = hidden.shape, self.reversed_local_input_permutation_mapping
        self._mapping = order, order.argsort(stable=True).view(len(routing_map), -1), None
        return Spread.apply(hidden.flatten(0, -2), *self._mapping), probs

    def combine_postprocess(self, rows: Tensor) -> Tensor:
        self.probs = None
        return Combine.apply(rows, *self._mapping).view(self._shape)


class GatheringDeepEPDispatcher(MoEFlexTokenDispatcher):
    """Like `GatheringDispatcher`, for DeepEP. A rank receives a token once, and copies it for its experts."""

    def dispatch_postprocess(self, hidden: Tensor, probs: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        _, counts, probs = super().dispatch_postprocess(hidden.detach()[:, :1].contiguous(), probs)
        order = self._comm_manager.reversed_mapping_for_combine
        tokens, copies = order.sort(stable=True)
        starts = torch.searchsorted(tokens, torch.arange(len(hidden), device=hidden.device))
        self._mapping = order, copies, starts
        return Spread.apply(hidden, *self._mapping), counts, probs

    def combine_preprocess(self, rows: Tensor) -> Tensor:
        return Combine.apply(rows, *self._mapping)


class Spread(torch.autograd.Function):
    """Copies each token to one row for each of its experts.

    `order` [rows] is each row's token, and `copies` [tokens, k] is each token's rows. If tokens differ in
    their number of rows, `copies` is [rows], and `starts` [tokens] holds each token's offset in it.
    """

    @staticmethod
    def forward(ctx: Any, tokens: Tensor, order: Tensor, copies: Tensor, starts: Tensor | None) -> Tensor:
        ctx.save_for_backward(copies, starts)
        return tokens.index_select(0, order)

    @staticmethod
    def backward(ctx: Any, d_rows: Tensor) -> tuple[Tensor, None, None, None]:
        return _sum_copies(d_rows.contiguous(), *ctx.saved_tensors), None, None, None


class Combine(torch.autograd.Function):
    """Sums each token's rows: the transpose of `Spread`."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, order: Tensor, copies: Tensor, starts: Tensor | None) -> Tensor:
        ctx.save_for_backward(order)
        return _sum_copies(rows.detach(), copies, starts)

    @staticmethod
    def backward(ctx: Any, d_tokens: Tensor) -> tuple[Tensor, None, None, None]:
        return d_tokens.index_select(0, ctx.saved_tensors[0]), None, None, None


def _sum_copies(rows: Tensor, copies: Tensor, starts: Tensor | None) -> Tensor:
    if len(rows) == 0:  # this rank has received no tokens
        return torch.empty_like(rows)
    return F.embedding_bag(copies, rows, starts, mode="sum")
