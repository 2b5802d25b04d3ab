"""One rank of a large job, at its real size: the real actor makes an update on meta tensors.

The other ranks are torch's fake process group. Kernels that only a GPU has are replaced by stand-ins that
allocate and keep what they would. It prints the bytes of the rank's state, and the most beyond those.
It cannot see Transformer Engine, fragmentation, NCCL's buffers or uneven routing.
"""

import json
import sys
import weakref
from contextlib import ExitStack
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import torch
import torch.distributed as dist
from torch._C._distributed_c10d import FakeWork
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import megarl
from megarl.distributed.layout import Layout
from megarl.distributed.ranks import Mesh
from megarl.kernels.head import CHUNK_BYTES
from megarl.models.pretrained import Pretrained
from megarl.models.table import constants
from megarl.samples import Rollout, Sample, SampleIndex, SampleInfo

META, aten = torch.device("meta"), torch.ops.aten


class Allocations(TorchDispatchMode):
    """Counts the bytes of live meta storages, and answers the operations that need values or other ranks."""

    def __init__(self, active_experts):
        super().__init__()
        self.live = self.peak = 0
        self._active_experts, self._known = active_experts, set()

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        if operation.namespace == "c10d":
            work = FakeWork().boxed()
            return work if len(operation._schema.returns) == 1 else (arguments[0], work)
        if operation is aten._local_scalar_dense.default and arguments[0].is_meta:
            return 1.0 if arguments[0].is_floating_point() else 0
        if operation.overloadpacket is aten._fused_adamw_:
            return None
        if operation is aten.masked_select.default:  # a routing map of [experts, tokens]
            result = arguments[0].new_empty(arguments[1].shape[1] * self._active_experts)
        else:
            result = operation(*arguments, **(options or {}))
        for tensor in tree_leaves(result):
            if isinstance(tensor, torch.Tensor) and tensor.is_meta:
                self._note(tensor.untyped_storage())
        return result

    def _note(self, storage):
        if id(storage) not in self._known:
            self._known.add(id(storage))
            self.live += storage.nbytes()
            self.peak = max(self.peak, self.live)
            weakref.finalize(storage, self._forget, id(storage), storage.nbytes())

    def _forget(self, key, size):
        self._known.remove(key)
        self.live -= size


class Kernel(torch.autograd.Function):
    """Keeps its inputs, and allocates its output and their gradients."""

    @staticmethod
    def forward(context, shape, *inputs):
        context.save_for_backward(*inputs)
        return inputs[0].new_empty(shape)

    @staticmethod
    def backward(context, slope):
        return None, *map(torch.empty_like, context.saved_tensors)


class FlashAttention(torch.autograd.Function):
    """Also keeps its output and the log-sum-exps, and sums the queries' gradient in fp32."""

    @staticmethod
    def forward(context, query, key, value):
        output = torch.empty_like(query)
        context.save_for_backward(
            query, key, value, output, query.new_empty(query.shape[:2], dtype=torch.float32)
        )
        return output

    @staticmethod
    def backward(context, slope):
        inputs = context.saved_tensors[:3]
        total = torch.empty_like(inputs[0], dtype=torch.float32)
        return total.to(inputs[0].dtype), *map(torch.empty_like, inputs[1:])


def swiglu(gate_up, *others, **options):
    weights = [each for each in others if isinstance(each, torch.Tensor)]
    return Kernel.apply((*gate_up.shape[:-1], gate_up.shape[-1] // 2), gate_up, *weights)


def delta_rule(inputs, lengths, states):
    output = Kernel.apply(
        inputs.value.shape, inputs.value, inputs.query, inputs.key, inputs.decay, inputs.rate
    )
    return output, output.new_empty(len(lengths), 1)


def route_evenly(dispatcher, routing_map):
    """In the place of counting each expert's tokens on the device."""
    rows = dispatcher.num_out_tokens = len(routing_map) * dispatcher.config.moe_router_topk
    splits = [rows // dispatcher.ep_size] * dispatcher.ep_size if dispatcher.ep_size > 1 else None
    dispatcher.input_splits = dispatcher.output_splits = splits
    chunks = dispatcher.ep_size * dispatcher.tp_size, dispatcher.num_local_experts
    dispatcher.num_global_tokens_per_local_expert = torch.full(chunks, rows // dispatcher.num_experts)
    order = torch.arange(dispatcher.num_experts * dispatcher.tp_size)
    dispatcher.sort_input_by_local_experts = dispatcher.restore_output_by_local_experts = order
    return dispatcher.num_global_tokens_per_local_expert.sum(0)


def stand_ins(hidden_states):
    """By the names that they replace. `hidden_states` is the shape that passes between stages."""
    new_group, tensor_type = dist.new_group, torch.Tensor.type
    cuda_types = {torch.bfloat16: "torch.cuda.BFloat16Tensor", torch.float32: "torch.cuda.FloatTensor"}
    fusions = frozenset({"swiglu", "gradient_accumulation", "grouped_experts", "varlen_attention"})
    dispatcher = "megatron.core.transformer.moe.token_dispatcher.MoEAlltoAllTokenDispatcher"
    mappings = "megatron.core.tensor_parallel.mappings"
    pipeline = "megatron.core.pipeline_parallel.p2p_communication.P2PCommunicator"

    def nothing(*arguments, **options):
        return None

    return {
        "megarl.compat.megatron._CPU": META,
        "megarl.compat.megatron.add_weight_gradient": nothing,
        "megarl.batching.attention.causal_varlen_attention": lambda *given: (
            FlashAttention.apply(*(each.contiguous() for each in given[:3])),
            None,
        ),
        "megarl.kernels.head.add_weight_gradient": nothing,
        "megarl.kernels.head.OutputHead._project": lambda head, hidden, logits: logits,
        "megarl.kernels.torch_ops.rotate": lambda states, *angles: states.new_empty(states.shape),
        "megarl.kernels.torch_ops.softmax_statistics": lambda logits, *rest: logits.new_empty(4, len(logits)),
        "megarl.kernels.torch_ops.softmax_gradient_": nothing,
        "megarl.models.blocks.experts.stacked.fused_swiglu": swiglu,
        "megarl.models.blocks.delta_net.megatron.chunked_delta_rule": delta_rule,
        "megarl.models.gpt.working_fusions": lambda *arguments: fusions,
        "megarl.workers.packing.BatchPacker._can_share": False,
        "megatron.core.transformer.mlp.bias_swiglu_impl": swiglu,
        "megatron.core.transformer.moe.shared_experts.bias_swiglu_impl": swiglu,
        f"{dispatcher}.preprocess": route_evenly,
        f"{dispatcher}._maybe_dtoh_and_synchronize": lambda self, point, counts=None: counts,
        # The collectives that a GPU uses. Those of `megarl.compat.gloo` allocate extra buffers.
        f"{mappings}.dist_all_gather_func": dist.all_gather_into_tensor,
        f"{mappings}.dist_reduce_scatter_func": dist.reduce_scatter_tensor,
        f"{mappings}.torch.distributed": dist,
        f"{pipeline}._communicate_shapes": lambda *arguments: (hidden_states, hidden_states),
        "torch.Tensor.type": lambda tensor, *given: (
            cuda_types[tensor.dtype] if tensor.is_meta and not given else tensor_type(tensor, *given)
        ),
        "torch.distributed.all_gather_object": lambda into, own, group=None: into.__setitem__(
            slice(None), [own] * len(into)
        ),
        "torch.distributed.batch_isend_irecv": lambda operations: [],
        "torch.distributed.new_group": lambda ranks=None, **given: new_group(
            ranks, **given | {"backend": "fake"}
        ),
        "torch.optim.adam._device_dtype_check_for_fused": nothing,
        "torch.rms_norm": lambda states, shape, weight, eps: Kernel.apply(states.shape, states, weight),
    } | {
        f"{name}.local_device": lambda: META
        for name, module in sys.modules.items()
        if name.startswith("megarl.") and hasattr(module, "local_device")
    }


def rollout_of(samples, length):
    ids = np.ones(length, np.int64)
    infos = [SampleInfo(number, number, length, 0, length, 1.0, "", number) for number in range(samples)]

    def read(chosen):
        return [Sample(info.group_id, info.episode_id, 0, ids, ids) for info in chosen]

    return Rollout(SampleIndex(infos), [], SimpleNamespace(read=read), 1.0)


def trace(config, world, rank):
    """Each micro-batch is full, and there are enough of them to fill the pipeline."""
    from megarl.workers.actor import Actor

    source, layout = Pretrained(config.model.path), Layout.of(config.parallel, world)
    model, tokens = source.architecture, config.train.micro_batch_tokens
    source.load = lambda shards, into: None
    source.constants = {constant.name: torch.zeros(constant.shape) for constant in constants(model)}
    dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=world)
    mesh = Mesh(SimpleNamespace(device=META, rank=rank), layout, dist.group.WORLD, dist.group.WORLD)
    mesh.reduce = lambda value, combine: (
        np.ones(2) if value is None else value
    )  # only the last stage has sums
    mesh.first = lambda problem: None
    with ExitStack() as stack:
        stack.enter_context(patch.dict(CHUNK_BYTES, meta=CHUNK_BYTES["cuda"]))
        for name, stand_in in stand_ins([tokens // layout.tp // layout.cp, 1, model.hidden]).items():
            stack.enter_context(patch(name, stand_in))
        memory = stack.enter_context(Allocations(model.experts.active if model.experts else 0))
        actor = Actor(source, config.model, config.train, mesh)
        list(actor.optimizer.owned())  # which makes Adam's moments
        state = memory.peak = memory.live
        batch = actor.prepare(rollout_of(2 * layout.dp * (layout.pp - mesh.at.pp), tokens // 2))
        actor.learn(batch, megarl.Objective([lambda tokens: -tokens.logprobs]))
    return {"state": state, "activations": memory.peak - state}


if __name__ == "__main__":
    world, rank, *settings = sys.argv[1:]
    print(json.dumps(trace(megarl.load_config(settings), int(world), int(rank))))
