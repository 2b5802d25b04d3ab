from itertools import pairwise

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.attention.bias import causal_lower_right

from megarl.batching.attention import TreeAttention, VarlenAttention
from megarl.batching.prefix_trees import Partition, build_prefix_trees
from megarl.batching.selfcheck import check_attention

SEQUENCES = st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=20), max_size=7)


def all_trees(sequences, share, cp=1, multiple=1):
    arrays = [np.array(sequence) for sequence in sequences]
    return [
        build_prefix_trees(arrays, share, Partition(cp, rank, multiple), torch.device("cpu"))
        for rank in range(cp)
    ]


@given(SEQUENCES)
def test_prefix_trees_have_one_token_for_each_distinct_prefix(sequences):
    prefixes = {tuple(sequence[: end + 1]) for sequence in sequences for end in range(len(sequence))}
    assert all_trees(sequences, share=True)[0][0].size == len(prefixes)
    assert all_trees(sequences, share=False)[0][0].size == sum(map(len, sequences))


@given(SEQUENCES, st.booleans(), st.integers(1, 3), st.integers(1, 4))
def test_attention_in_prefix_trees_is_that_of_each_sequence_alone(sequences, share, cp, multiple):
    states = torch.randn(3, 3, 40, 4, 8, generator=torch.Generator().manual_seed(0), dtype=torch.float64)

    def project(ids, positions):
        query, key, value = states[:, ids, positions]
        return query, key[:, :2], value[:, :2]

    built = all_trees(sequences, share, cp, multiple)
    (size,) = {len(trees.input_ids) for trees, _ in built}
    assert size > 0 and size % multiple == 0
    inputs = [project(trees.input_ids, trees.positions) for trees, _ in built]
    keys, values = (torch.cat([each[n] for each in inputs]) for n in (1, 2))
    outputs = [TreeAttention(f)(q, keys, values) for (f, _), (q, _, _) in zip(built, inputs, strict=True)]

    for number, sequence in enumerate(sequences):
        alone = (x.transpose(0, 1) for x in project(torch.tensor(sequence), torch.arange(len(sequence))))
        expected = F.scaled_dot_product_attention(*alone, is_causal=True, enable_gqa=True).transpose(0, 1)
        places = [each[number] for _, each in built]
        assert (sum(place >= 0 for place in places) == 1).all()
        for output, place in zip(outputs, places, strict=True):
            torch.testing.assert_close(output[place[place >= 0]], expected[place >= 0])


def flash_attention(query, key, value, query_offsets, key_offsets, max_q, max_k, window_size, **options):
    """What torch documents for `varlen_attn`, which does not run on a CPU."""
    assert window_size == (-1, 0) and query_offsets.dtype == key_offsets.dtype == torch.int32
    assert query_offsets.diff().max() <= max_q and key_offsets.diff().max() <= max_k
    outputs = []
    for own, seen in zip(pairwise(query_offsets), pairwise(key_offsets), strict=True):
        q, k, v = (x.transpose(0, 1) for x in (query[slice(*own)], key[slice(*seen)], value[slice(*seen)]))
        mask = causal_lower_right(q.shape[1], k.shape[1])._materialize()
        outputs.append(F.scaled_dot_product_attention(q, k, v, mask, enable_gqa=True).transpose(0, 1))
    return torch.cat(outputs), torch.empty(0, 0)


@pytest.mark.parametrize("cp", [1, 2, 3])
def test_flash_attention_is_told_the_right_sequences_at_any_cp(monkeypatch, cp):
    monkeypatch.setattr("megarl.compat.varlen.varlen_attn", flash_attention)
    check_attention(VarlenAttention, (4, 2, 8), torch.float32, torch.device("cpu"), share=False, cp=cp)
    monkeypatch.setattr("megarl.compat.varlen.varlen_attn", lambda query, *a, **k: (query, None))
    with pytest.raises((ValueError, RuntimeError)):
        check_attention(VarlenAttention, (4, 2, 8), torch.float32, torch.device("cpu"), share=False, cp=cp)


def test_no_mask_is_made_for_attention_that_is_never_called():
    """Transformer Engine attends by itself, and at 128k tokens and CP 4 a mask would take 8 GiB."""
    (trees, _), *_ = all_trees([[1] * 4096], share=False, cp=4)
    with torch.profiler.profile(profile_memory=True) as profile:
        TreeAttention(trees)
    assert sum(event.self_cpu_memory_usage for event in profile.events()) == 0


@pytest.mark.parametrize("sequences", [[], [[5]], [[5], [6]]])
@pytest.mark.parametrize("cp", [1, 2])
def test_every_rank_has_a_sequence_of_more_than_one_token_as_transformer_engine_needs(sequences, cp):
    for trees, _ in all_trees(sequences, share=False, cp=cp):
        assert trees.longest // cp >= 2
