"""Plans for whole jobs, carried out in one process on tensors in which every element is distinct."""

import math
from collections import Counter, defaultdict, deque
from itertools import product

import numpy as np
import pytest
import torch
from hypothesis import assume, given
from hypothesis import strategies as st

from megarl.config.engine import EngineLayout
from megarl.distributed.layout import Layout
from megarl.models import placement
from megarl.models.architecture import Architecture, Layer, Serving
from megarl.models.blocks.attention import Attention
from megarl.models.blocks.experts import ExpertNames, Experts
from megarl.models.blocks.experts.routing import Routing
from megarl.models.blocks.mlp import DenseMLP
from megarl.models.layouts import engine_problem, training_problem
from megarl.models.serving import sglang_placement
from megarl.models.table import parameter_table
from megarl.resharding.flows import Flows, Traffic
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
    model = Architecture(
        stack, 3, pick(5, 64, 101, 200), pick(True, False), 1e-6, 100, sglang=Serving(has_attention_dp=True)
    )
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
    engines = (EngineLayout(*sizes) for sizes in product(range(1, world + 1), (1, 2, 4), (1, 2, 3)))
    engine = pick(*(each for each in engines if not engine_problem(model, each, world)))
    per_node = pick(*sizes)
    return model, layout, engine, [rank // per_node for rank in range(world)], pick(1, 30, 500, 10**6)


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

    A rank moves on only when all messages of its exchange have met their peers', as with real ranks.
    `capacity` and the traffic count elements.
    """
    ranks = range(len(nodes))
    plans = [plan_transfer(source, target, rank, nodes, 8 * capacity, torch.int64) for rank in ranks]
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
            for messages in (side for e in bucket.exchanges for side in (e.sends, e.receives)):
                # Each message may end in one row more.
                whole_rows = [m.regions[-1].stride for m in messages]
                size = sum(region.nbytes for m in messages for region in m.regions)
                assert size - sum(whole_rows) <= 8 * capacity / 2
        queues = [
            deque(
                ({m.peer: m for m in e.sends}, {m.peer: m for m in e.receives}, e) for e in bucket.exchanges
            )
            for bucket in buckets
        ]
        while any(queues):
            sends = [(rank, peer) for rank, queue in enumerate(queues) if queue for peer in queue[0][0]]
            met = [(rank, peer) for rank, peer in sends if queues[peer] and rank in queues[peer][0][1]]
            assert met, "deadlock"
            for sender, peer in met:
                sent, received = queues[sender][0][0].pop(peer), queues[peer][0][1].pop(sender)
                tensors = results[sender] if queues[sender][0][2].is_relayed else held[sender]
                for origin, destination in zip(sent.regions, received.regions, strict=True):
                    view(results[peer], destination).add_(view(tensors, origin))
                    traffic[sender, peer] += origin.nbytes // 8
            for queue in queues:
                if queue and not any(queue[0][:2]):
                    queue.popleft()
    return results, traffic


def assert_equal(actual, expected):
    assert actual.keys() == expected.keys()
    assert all(torch.equal(actual[name], expected[name]) for name in expected)


@given(jobs(), st.booleans())
def test_each_engine_rank_gets_each_of_its_elements_exactly_once(job, te):
    model, layout, engine, nodes, capacity = job
    checkpoint, target = numbered_checkpoint(model), sglang_placement(model, engine, range(layout.world))
    source = placement.megatron_placement(model, layout, te)
    results, moved = simulate(source, target, checkpoint, nodes, capacity)
    for rank, result in enumerate(results):
        assert_equal(result, cut(checkpoint, target.shards(rank)))

    # The simulation of wire time counts the very bytes that the plans move.
    counted = Traffic.of(Flows(source, target, nodes, 8 * capacity, torch.int64))
    expected = np.zeros((2, len(nodes), 2))
    for (sender, receiver), size in moved.items():
        expected[[0, 1], [sender, receiver], int(nodes[sender] != nodes[receiver])] += 8 * size
    assert np.array_equal([counted.sent.sum((0, 1)), counted.received.sum((0, 1))], expected)


@given(jobs(), st.booleans())
def test_import_then_export_is_the_identity(job, te):
    model, layout, _, nodes, capacity = job
    checkpoint, source = numbered_checkpoint(model), placement.megatron_placement(model, layout, te)
    results, _ = simulate(source, placement.checkpoint_placement(model, [0]), checkpoint, nodes, capacity)
    assert_equal(results[0], checkpoint)
    assert not any(results[1:])


@given(jobs())
def test_nothing_moves_between_ranks_when_the_layouts_coincide(job):
    model, layout, engine, nodes, capacity = job
    assume(not engine_problem(model, EngineLayout(tp := engine.tp), layout.world))
    assume(
        tp <= model.attentions[0].kv_heads
    )  # above that, SGLang repeats the KV heads that Megatron cuts up
    source = placement.megatron_placement(model, Layout(layout.world, tp=tp, etp=tp), te=False)
    target = sglang_placement(model, EngineLayout(tp), range(layout.world))
    assert not simulate(source, target, numbered_checkpoint(model), nodes, capacity)[1]


@pytest.mark.parametrize("engine_tp", [1, 2, 4])
def test_nothing_leaves_a_node_that_holds_a_whole_copy(engine_tp):
    layer = Layer(Attention(8, 4, 2, 2, None, qkv_bias=True), DenseMLP(8, 12))
    model, nodes = Architecture((layer, layer), 8, 101, False, 1e-6, 100), [0] * 4 + [1] * 4
    source = placement.megatron_placement(model, Layout(8, tp=4, etp=4), te=False)
    target = sglang_placement(model, EngineLayout(engine_tp), range(8))
    _, traffic = simulate(source, target, numbered_checkpoint(model), nodes, 100)
    assert traffic and all(nodes[sender] == nodes[receiver] for sender, receiver in traffic)


def dense_model(layers):
    layer = Layer(Attention(8, 4, 4, 2, None), DenseMLP(8, 12))
    return Architecture((layer,) * layers, 8, 5, False, 1e-6, 100)


@pytest.mark.parametrize("capacity", [40, 10**6])
def test_what_a_replica_gets_whole_enters_each_of_its_nodes_once(capacity):
    model, nodes = dense_model(2), [0, 0, 1, 1, 1, 1, 2, 2, 2, 2]
    source, checkpoint = (
        placement.megatron_placement(model, Layout(2, tp=2), False),
        numbered_checkpoint(model),
    )
    whole = placement.checkpoint_placement(model, [0]).owners[0].shards
    target = placement.Placement(tuple(placement.ShardOwners(whole, (rank,)) for rank in range(2, 10)))
    results, traffic = simulate(source, target, checkpoint, nodes, capacity)
    for result in results[2:]:
        assert_equal(result, checkpoint)
    entering = Counter()
    for (sender, receiver), size in traffic.items():
        entering[receiver] += size * (nodes[sender] != nodes[receiver])
    assert [sum(entering[rank] for rank in node) for node in (range(2, 6), range(6, 10))] == [
        sum(tensor.numel() for tensor in checkpoint.values())
    ] * 2
    assert max(entering.values()) < 2 * min(entering.values())


@pytest.mark.parametrize(("replicas", "capacity"), [(1, 1500), (8, 200)], ids=["large buckets", "small ones"])
def test_a_round_draws_on_all_pipeline_stages(replicas, capacity):
    model = dense_model(16)
    source = placement.megatron_placement(model, Layout(4, pp=4), te=False)
    target = sglang_placement(model, EngineLayout(), range(4, 4 + replicas))
    sent = Traffic.of(Flows(source, target, range(4 + replicas), 8 * capacity, torch.int64)).sent
    assert np.median((sent.sum((1, 3)) > 0).sum(1)) == 4
