"""Plans for whole jobs, carried out in one process on tensors in which every element is distinct."""

import math
from collections import defaultdict, deque

import pytest
import torch
from hypothesis import assume, given
from hypothesis import strategies as st

from megarl.distributed.layout import Layout
from megarl.models import placement
from megarl.models.architecture import Architecture, Layer
from megarl.models.blocks.attention import Attention
from megarl.models.blocks.experts import ExpertNames, Experts
from megarl.models.blocks.mlp import DenseMLP
from megarl.models.blocks.routing import Routing
from megarl.models.layouts import engine_problem, training_problem
from megarl.models.table import parameter_table
from megarl.resharding.plan import plan_transfer
from megarl.resharding.transfer import view


@st.composite
def jobs(draw):
    def pick(*options):
        return draw(st.sampled_from(options))

    layers, kv_heads, extras = pick(1, 2, 3, 5), pick(1, 2, 3, 4), (pick(True, False), pick(True, False))
    attention = Attention(3, kv_heads * pick(1, 2, 4), kv_heads, pick(2, 4), None, *extras)
    experts = Experts(
        3, 12, pick(2, 4), Routing(2), names=pick(ExpertNames(), ExpertNames("moe", "w1", "w3", "w2"))
    )
    sparse = draw(st.sets(st.integers(0, layers - 1)))
    stack = tuple(Layer(attention, experts if n in sparse else DenseMLP(3, 12)) for n in range(layers))
    model = Architecture(stack, 3, pick(5, 64, 101, 200), pick(True, False), 1e-6, 100)
    world = pick(1, 2, 4, 6, 8, 12)
    sizes = [n for n in (1, 2, 3, 4) if world % n == 0]
    layouts = [
        Layout(world, tp, pp, vpp, cp, ep, etp, sequence=True)
        for tp in sizes
        for pp in sizes
        for vpp, cp in ((1, 1), (2, 1), (1, 2))
        for ep, etp in ({(1, tp), (2, 1), (2, tp), (1, 2), (4, 1)} if sparse else [(1, tp)])
    ]
    layout = pick(*(layout for layout in layouts if not training_problem(model, layout)))
    engine_tp = pick(*(tp for tp in range(1, world + 1) if not engine_problem(model, tp, world)))
    per_node = pick(*sizes)
    return model, layout, engine_tp, [rank // per_node for rank in range(world)], pick(1, 30, 500, 10**6)


def numbered_checkpoint(model):
    tensors, used = {}, 1
    for entry in parameter_table(model):
        for name, shape in entry.tensors.items():
            tensors[name] = torch.arange(used, used + math.prod(shape)).view(shape)
            used += math.prod(shape)
    return tensors


def cut(checkpoint, shards):
    tensors = {shard.name: torch.zeros(shard.shape, dtype=torch.int64) for shard in shards}
    for shard in shards:
        for tensor, start, stop, offset, expert in shard.pieces:
            target = tensors[shard.name] if expert is None else tensors[shard.name][expert]
            target.narrow(shard.axis, offset, stop - start).copy_(
                checkpoint[tensor].narrow(shard.axis, start, stop - start)
            )
    return tensors


def simulate(source, target, checkpoint, nodes, capacity):
    """Everything written is added, so an element written twice comes out wrong.

    A rank moves on only when both halves of its exchange have met their peers, as with real ranks.
    """
    ranks = range(len(nodes))
    plans = [plan_transfer(source, target, rank, nodes, capacity) for rank in ranks]
    held = [cut(checkpoint, source.shards(rank)) for rank in ranks]
    results = [
        {s.name: torch.zeros(s.shape, dtype=torch.int64) for b in plan for s in b.shards} for plan in plans
    ]
    traffic = defaultdict(int)
    for buckets in zip(*plans, strict=True):
        for rank, bucket in enumerate(buckets):
            assert len(bucket.shards) == 1 or sum(shard.size for shard in bucket.shards) <= capacity
            for origin, destination in bucket.copies:
                view(results[rank], destination).add_(view(held[rank], origin))
        queues = [
            deque([exchange.send, exchange.receive] for exchange in bucket.exchanges) for bucket in buckets
        ]
        while any(queues):
            sends = [(rank, queue[0][0]) for rank, queue in enumerate(queues) if queue and queue[0][0]]
            met = [
                (r, m)
                for r, m in sends
                if queues[m.peer] and getattr(queues[m.peer][0][1], "peer", None) == r
            ]
            assert met, "deadlock"
            for sender, sent in met:
                assert sent.size <= capacity / 2 or (len(sent.regions), sent.regions[0].length) == (1, 1)
                for origin, destination in zip(sent.regions, queues[sent.peer][0][1].regions, strict=True):
                    view(results[sent.peer], destination).add_(view(held[sender], origin))
                traffic[sender, sent.peer] += sent.size
                queues[sender][0][0] = queues[sent.peer][0][1] = None
            for queue in queues:
                if queue and queue[0] == [None, None]:
                    queue.popleft()
    return results, traffic


def assert_equal(actual, expected):
    assert actual.keys() == expected.keys()
    assert all(torch.equal(actual[name], expected[name]) for name in expected)


@given(jobs(), st.booleans())
def test_each_engine_rank_gets_each_of_its_elements_exactly_once(job, te):
    model, layout, engine_tp, nodes, capacity = job
    checkpoint, target = (
        numbered_checkpoint(model),
        placement.sglang_placement(model, engine_tp, range(layout.world)),
    )
    results, _ = simulate(
        placement.megatron_placement(model, layout, te), target, checkpoint, nodes, capacity
    )
    for rank, result in enumerate(results):
        assert_equal(result, cut(checkpoint, target.shards(rank)))


@given(jobs(), st.booleans())
def test_import_then_export_is_the_identity(job, te):
    model, layout, _, nodes, capacity = job
    checkpoint, source = numbered_checkpoint(model), placement.megatron_placement(model, layout, te)
    results, _ = simulate(source, placement.checkpoint_placement(model, [0]), checkpoint, nodes, capacity)
    assert_equal(results[0], checkpoint)
    assert not any(results[1:])


@given(jobs())
def test_nothing_moves_between_ranks_when_the_layouts_coincide(job):
    model, layout, tp, nodes, capacity = job
    assume(tp <= model.attention.kv_heads)  # above that, SGLang repeats the KV heads that Megatron cuts up
    source = placement.megatron_placement(model, Layout(layout.world, tp=tp, etp=tp), te=False)
    target = placement.sglang_placement(model, tp, range(layout.world))
    assert not simulate(source, target, numbered_checkpoint(model), nodes, capacity)[1]


@pytest.mark.parametrize("engine_tp", [1, 2, 4])
def test_nothing_leaves_a_node_that_holds_a_whole_copy(engine_tp):
    layer = Layer(Attention(8, 4, 2, 2, None, qkv_bias=True), DenseMLP(8, 12))
    model, nodes = Architecture((layer, layer), 8, 101, False, 1e-6, 100), [0] * 4 + [1] * 4
    source = placement.megatron_placement(model, Layout(8, tp=4, etp=4), te=False)
    target = placement.sglang_placement(model, engine_tp, range(8))
    _, traffic = simulate(source, target, numbered_checkpoint(model), nodes, 100)
    assert traffic and all(nodes[sender] == nodes[receiver] for sender, receiver in traffic)
