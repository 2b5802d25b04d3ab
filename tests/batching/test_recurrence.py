"""A delta net over prefix trees against its definition, token by token in fp64 on each sequence alone."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from megarl.batching.prefix_trees import Partition, build_prefix_trees
from megarl.batching.recurrence import Recurrence
from megarl.models.blocks.delta_net import DeltaNet
from megarl.models.blocks.delta_net.rule import chunked_delta_rule
from megarl.models.blocks.recurrent_mixer import check_scan

CPU = torch.device("cpu")
BLOCK = DeltaNet(hidden=0, key_heads=2, value_heads=4, key_dim=5, value_dim=3, taps=4)


def by_definition(channels, weight, decay, rate):
    channels, weight, decay, rate = (each.double() for each in (channels, weight, decay, rate))
    convolved = F.silu(F.conv1d(F.pad(channels.T, (3, 0)), weight, groups=len(weight))).T
    query, key, value = (
        part.view(len(part), -1, n)
        for part, n in zip(convolved.split([10, 10, 12], 1), (5, 5, 3), strict=True)
    )
    query, key = ((x / (x.square().sum(2, True) + 1e-6).sqrt()).repeat_interleave(2, 1) for x in (query, key))
    state, outputs = torch.zeros(4, 5, 3).double(), []
    for q, k, v, g, b in zip(query, key, value, decay, rate, strict=True):
        state = state * g.exp()[:, None, None]
        state = state + torch.einsum("h,hk,hv->hkv", b, k, v - torch.einsum("hk,hkv->hv", k, state))
        outputs.append(torch.einsum("hk,hkv->hv", q, state) / 5**0.5)
    return torch.stack(outputs), state


def compare(sequences):
    trees, paths = build_prefix_trees(sequences, True, Partition(), CPU)
    tokens, generator = len(trees.input_ids), torch.Generator().manual_seed(0)
    shapes = [(tokens, 32), (32, 1, 4), (tokens, 4), (tokens, 4)]
    leaves = [torch.randn(shape, generator=generator, requires_grad=True) for shape in shapes]
    channels, weight, steps, rate = leaves
    decay, rate = -F.softplus(steps) * torch.tensor([0.001, 0.05, 1, 20]), rate.sigmoid()
    recurrence = Recurrence(trees.parents, 4, CPU, kept=[path[-1] for path in paths])
    convolved = recurrence.convolve(channels, weight)
    output, states = recurrence.scan(BLOCK.scan_with(chunked_delta_rule), convolved, (decay, rate))
    alone = [by_definition(channels[path], weight, decay[path], rate[path]) for path in paths]
    found = torch.cat([*(output[path].flatten() for path in paths), states.flatten()])
    expected = torch.cat([*(each.flatten() for each, _ in alone), *(each.flatten() for _, each in alone)])
    torch.testing.assert_close(found, expected.float(), rtol=0, atol=1e-5)
    slope = torch.randn(len(found), generator=generator)
    ours, theirs = (
        torch.autograd.grad(each.float() @ slope, leaves, retain_graph=True) for each in (found, expected)
    )
    for actual, wanted in zip(ours, theirs, strict=True):
        assert (actual - wanted).norm() <= 1e-5 * wanted.norm() + 1e-7


@settings(max_examples=25)
@given(st.lists(st.lists(st.integers(0, 1), min_size=1, max_size=9), min_size=1, max_size=6))
def test_forks_at_any_depth_start_from_their_parents_state_and_inputs(sequences):
    compare(list(map(np.array, sequences)))


def test_runs_longer_than_a_chunk_and_of_unequal_lengths_carry_their_states():
    forks = [(129, 64), (129, 1), (129, 70), (64, 128), (65, 3), (0, 200)]
    compare([np.r_[np.zeros(shared, int), np.full(own, n + 1)] for n, (shared, own) in enumerate(forks)])


def test_the_start_up_check_passes_the_reference_and_refuses_a_rule_that_loses_its_states_gradient():
    def detaching(inputs, lengths, states):
        output, last = chunked_delta_rule(inputs, lengths, states)
        return output, last.detach()

    check_scan(chunked_delta_rule, chunked_delta_rule, DeltaNet(0, 2, 4, 16, 8, 1), torch.bfloat16, CPU)
    with pytest.raises(ValueError, match="gradient is off"):
        check_scan(detaching, chunked_delta_rule, DeltaNet(0, 2, 4, 16, 8, 1), torch.bfloat16, CPU)
