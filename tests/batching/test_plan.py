import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from megarl.batching.plan import Limits, plan_updates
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
    limits = Limits(dp, budget, groups, share, multiple=pp)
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
    (update,) = plan_updates(make_index([[[(5, 0)], [(5, 5)]]]), Limits(1, 100), 0)
    assert update.micro_batches == (range(2),)


def test_a_group_that_fits_is_not_split():
    group = [[(20, 0)], [(20, 15)], [(20, 15)]]
    (update,) = plan_updates(make_index([group] * 3), Limits(1, 55), 0)
    assert update.micro_batches == (range(3), range(3, 6), range(6, 9))


def test_ranks_get_like_amounts_of_work():
    lengths = np.random.default_rng(0).integers(10, 500, (100, 8)).tolist()
    index = make_index([[[(length, 0)] for length in group] for group in lengths])
    plans = [plan_updates(index, Limits(8, 2000), rank)[0] for rank in range(8)]
    tokens = [sum(index.length[micro].sum() for micro in plan.micro_batches) for plan in plans]
    assert max(tokens) < 1.05 * min(tokens)
