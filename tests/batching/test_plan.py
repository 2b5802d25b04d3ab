from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from megarl.batching.plan import PlanLimits, plan_updates
from megarl.samples import SampleIndex, SampleInfo


def make_index(groups):
    """A group is a list of episodes, and an episode a list of (length, shared)."""
    infos = [
        SampleInfo(group, episode, length, shared, 1, 0.0, "", 0)
        for group, episodes in enumerate(groups)
        for episode, samples in enumerate(episodes)
        for length, shared in samples
    ]
    return SampleIndex(infos)


@st.composite
def indices(draw):
    groups = []
    for _ in range(draw(st.integers(1, 6))):
        previous, episodes = 0, []
        for _ in range(draw(st.integers(1, 4))):
            episodes.append([])
            for length in draw(st.lists(st.integers(1, 30), min_size=1, max_size=3)):
                episodes[-1].append((length, min(draw(st.integers(0, 30)), length, previous)))
                previous = length
        groups.append(episodes)
    return make_index(groups)


@given(indices(), st.integers(1, 5), st.integers(1, 80), st.integers(1, 4), st.booleans(), st.integers(1, 3))
def test_each_sample_is_planned_once_within_the_budget_and_ranks_keep_in_step(
    index, dp, budget, groups, share, pp
):
    limits = PlanLimits(dp, budget, groups, share, multiple=pp)
    plans = [plan_updates(index, limits, rank) for rank in range(dp)]
    assert [sample for update in plans[0] for sample in update.samples] == list(range(len(index)))
    for number, updates in enumerate(zip(*plans, strict=True)):
        (count,) = {len(update.micro_batches) for update in updates}
        assert count > 0 and count % pp == 0
        owned = [[sample for micro in update.micro_batches for sample in micro] for update in updates]
        assert [sample for own in owned for sample in own] == list(updates[0].samples)
        assert set(index.group[updates[0].samples] // groups) == {number}
        episodes = [set(index.episode[own]) for own in owned]
        assert sum(map(len, episodes)) == len(set().union(*episodes))
        for micro in (micro for update in updates for micro in update.micro_batches if len(micro) > 1):
            assert index.length[micro].sum() - share * index.shared[micro[1:]].sum() <= budget


def test_a_last_episode_that_adds_no_token_is_still_planned():
    (update,) = plan_updates(make_index([[[(5, 0)], [(5, 5)]]]), PlanLimits(1, 100), 0)
    assert update.micro_batches == ([0, 1],)


def test_a_group_that_fits_is_not_split():
    group = [[(20, 0)], [(20, 15)], [(20, 15)]]
    (update,) = plan_updates(make_index([group] * 3), PlanLimits(1, 55), 0)
    assert update.micro_batches == ([0, 1, 2], [3, 4, 5], [6, 7, 8])


def test_ranks_get_like_amounts_of_work():
    lengths = np.random.default_rng(0).integers(10, 500, (100, 8)).tolist()
    index = make_index([[[(length, 0)] for length in group] for group in lengths])
    plans = [plan_updates(index, PlanLimits(8, 2000), rank)[0] for rank in range(8)]
    tokens = [sum(index.length[micro].sum() for micro in plan.micro_batches) for plan in plans]
    assert max(tokens) < 1.05 * min(tokens)


def test_micro_batches_are_evened_by_cost_with_attention_counted():
    index = make_index([[[(length, 0)]] for length in [100] + [10] * 30])
    (by_tokens,) = plan_updates(index, PlanLimits(1, 300, attention_parity=1e9), 0)
    (by_cost,) = plan_updates(index, PlanLimits(1, 300, attention_parity=10), 0)
    assert [len(update.micro_batches[0]) for update in (by_tokens, by_cost)] == [11, 1]


@given(indices(), st.integers(1, 3), st.integers(1, 80), st.randoms())
def test_skipped_episodes_are_planned_nowhere_and_no_optimizer_step_is_lost(index, dp, budget, random):
    skipped = np.array([random.random() < 0.6 for _ in index.returns])
    skipped[random.randrange(len(skipped))] = False
    plans = [plan_updates(index, PlanLimits(dp, budget, 1), rank, skipped) for rank in range(dp)]
    micro_batches = [micro for plan in plans for update in plan for micro in update.micro_batches]
    assert sorted(n for micro in micro_batches for n in micro) == list(
        np.flatnonzero(~skipped[index.episode])
    )
    assert len(plans[0]) == index.group[-1] + 1 and all(update.micro_batches for update in plans[0])
    for micro in (micro for micro in micro_batches if len(micro) > 1):
        shared = [index.shared[a + 1 : b + 1].min() for a, b in pairwise(micro)]
        assert index.length[micro].sum() - sum(shared) <= budget


@pytest.mark.parametrize(("groups", "each"), [(4, 4), (1, 1)])
def test_a_rank_that_starts_inside_a_group_is_charged_for_its_prompt(groups, each):
    index = make_index([[[(1152, 1024 * bool(n))] for n in range(8)]] * groups)
    plans = [plan_updates(index, PlanLimits(8, 4096), rank)[0] for rank in range(8)]
    assert [sum(map(len, plan.micro_batches)) for plan in plans] == [each] * 8


@pytest.mark.parametrize(
    ("prompt", "reply", "shares"), [(2000, 500, True), (1000, 500, True), (1000, 16_000, False)]
)
def test_prefixes_are_shared_unless_the_dearer_attention_outweighs_the_tokens_saved(prompt, reply, shares):
    index = make_index([[[(prompt + reply, prompt * bool(n))] for n in range(8)]])
    assert PlanLimits(1, 32_768, attention_parity=6 * 1024).suited_to(index).share_prefixes == shares
