"""The CUDA path of prefix-tree attention, as far as a CPU can take it: all but the backward kernel."""

from functools import partial

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch._dynamo.testing import CompileCounter
from torch.nn.attention.flex_attention import BlockMask

from megarl.batching import flex
from megarl.batching.attention import TreeAttention, VarlenAttention
from megarl.batching.prefix_trees import Partition, build_prefix_trees
from megarl.batching.selfcheck import check_attention
from megarl.compat.varlen import _even_runs
from megarl.errors import failure_of

CPU = torch.device("cpu")
RUNS = st.lists(st.tuples(st.integers(1, 2), st.sampled_from([1, 60, 128, 300])), min_size=1, max_size=3)


@settings(max_examples=25)
@given(st.lists(RUNS, min_size=1, max_size=4))
def test_the_block_mask_lists_exactly_the_blocks_in_which_a_token_sees_an_ancestor(tails):
    sequences = [
        np.concatenate([[0], *(np.full(n, token) for token, n in tail)]) for tail in [*tails, [(3, 1)]]
    ]
    trees, paths = build_prefix_trees(sequences, True, Partition(multiple=4), CPU)
    mask = flex.block_mask(trees.subtree_end)
    size, real = mask.seq_lengths[0], trees.size
    tokens = torch.arange(size)
    sees = mask.mask_mod(0, 0, tokens[:, None], tokens)
    expected = torch.zeros(real, size, dtype=torch.bool)
    for path in map(torch.tensor, paths):
        expected[path[:, None], path] |= torch.ones(len(path), len(path), dtype=torch.bool).tril()
    assert torch.equal(sees[:real], expected) and sees.diagonal().all()
    blocks = sees.view(size // 128, 128, -1, 128)
    full = BlockMask.from_kv_blocks(mask.full_kv_num_blocks, mask.full_kv_indices)
    assert torch.equal(mask.to_dense()[0, 0].bool(), blocks.any((1, 3)))
    assert torch.equal(full.to_dense()[0, 0].bool(), blocks.all((1, 3)))


@settings(max_examples=25)
@given(st.lists(RUNS, min_size=1, max_size=4), st.sampled_from([1, 100, 128, 257, 400]))
def test_with_a_window_the_blocks_and_the_rule_leave_exactly_the_nearest_ancestors(tails, window):
    sequences = [
        np.concatenate([[0], *(np.full(n, token) for token, n in tail)]) for tail in [*tails, [(3, 1)]]
    ]
    trees, paths = build_prefix_trees(sequences, True, Partition(), CPU)
    mask = flex.block_mask(trees.subtree_end, trees.positions, window)
    tokens = torch.arange(mask.seq_lengths[0])
    full = BlockMask.from_kv_blocks(mask.full_kv_num_blocks, mask.full_kv_indices)
    listed, unmasked = (
        torch.kron(m.to_dense()[0, 0].int(), torch.ones(128, 128).int()).bool() for m in (mask, full)
    )
    sees = unmasked | (listed & mask.mask_mod(0, 0, tokens[:, None], tokens))
    expected = torch.eye(len(tokens), dtype=torch.bool)
    for path in map(torch.tensor, paths):
        expected[path[:, None], path] |= torch.ones(len(path), len(path)).bool().tril().triu(1 - window)
    assert torch.equal(sees, expected)


@pytest.mark.parametrize(("window", "sinks"), [(None, None), (150, None), (150, torch.linspace(-2, 5, 6))])
def test_one_compilation_serves_every_length_and_equals_attention_by_branch(monkeypatch, window, sinks):
    torch.compiler.reset()
    counter, real = CompileCounter(), torch.compile
    monkeypatch.setattr(torch, "compile", lambda f, **options: real(f, backend=counter, **options))
    compiled = flex._compiled.__wrapped__()
    monkeypatch.setattr(flex, "_compiled", lambda: compiled)
    for shared in (600, 5, 200, 333, 900):
        sequences = [np.r_[np.ones(shared, int), np.full(own, own)] for own in (7, 20)]
        trees, _ = build_prefix_trees(sequences, True, Partition(), CPU)
        states = [torch.randn(trees.size, heads, 16) for heads in (6, 3, 3)]
        actual, expected = (
            kind(trees, window)(*states, sinks) for kind in (flex.FlexTreeAttention, TreeAttention)
        )
        torch.testing.assert_close(actual, expected, rtol=0, atol=1e-5)
    assert counter.frame_count == 1


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_start_up_check_passes_right_attention_and_names_what_is_wrong_with_another(dtype):
    def leaky(trees, window):
        return lambda q, k, v, sinks: TreeAttention(trees)(q, k + 0.1 * (k - k.detach()), v)

    def sinkless(trees, window):
        return lambda q, k, v, sinks: TreeAttention(trees)(q, k, v, sinks - 100)

    def broken(trees, window):
        raise NotImplementedError("no backward\nhere")

    def problem(attention, **options):
        return failure_of(lambda: check_attention(attention, (4, 2, 16), dtype, CPU, **options))

    assert problem(TreeAttention) is None and problem(TreeAttention, share=False, cp=3) is None
    assert problem(TreeAttention, windowed=True) is None
    assert "output is off" in problem(lambda trees, window: TreeAttention(trees), windowed=True)
    for options in ({}, dict(share=False), dict(cp=2, windowed=True)):
        assert problem(TreeAttention, with_sinks=True, **options) is None
    assert "output is off" in problem(sinkless, with_sinks=True)
    assert "key gradient is off" in problem(leaky)
    assert problem(broken) == "NotImplementedError: no backward"


@pytest.mark.parametrize(("head_dim", "with_sinks"), [(64, True), (512, False)])
def test_cudas_kernels_for_sinks_and_wide_heads_keep_memory_that_is_linear_in_length(head_dim, with_sinks):
    """On the meta device, which runs each CUDA operator's rule for shapes."""

    def saved_bytes(length):
        trees, _ = build_prefix_trees([np.ones(length, int)], False, Partition(), CPU)
        leaf = partial(torch.empty, dtype=torch.bfloat16, device="meta", requires_grad=True)
        states, saved = [leaf(length, heads, head_dim) for heads in (8, 2, 2)], []
        with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t.nbytes) or t, lambda t: t):
            output = VarlenAttention(trees)(*states, leaf(8) if with_sinks else None)
        assert output.shape == states[0].shape
        return sum(saved)

    assert 9 < saved_bytes(40_960) / saved_bytes(4096) <= 10


def test_a_lopsided_pack_with_wide_heads_is_split_so_that_its_padded_size_stays_small():
    lengths = [30] * 20 + [9216] + [40] * 30
    runs = list(_even_runs(np.cumsum([0, *lengths]).tolist()))
    assert [number for first, end, _ in runs for number in range(first, end)] == list(range(51))
    assert all(longest == max(lengths[first:end]) for first, end, longest in runs)
    assert len(runs) == 3 and max((end - first) * longest for first, end, longest in runs) <= 2 * sum(lengths)
