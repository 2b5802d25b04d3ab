from hypothesis import given
from hypothesis import strategies as st

from megarl.data.order import PromptOrder, permute


@given(st.integers(1, 300), st.integers(0, 10))
def test_a_shuffle_visits_every_row_once(size, seed):
    assert sorted(permute(number, size, seed) for number in range(size)) == list(range(size))


def test_each_epoch_and_seed_has_an_order_of_its_own():
    def epoch(seed, number, shuffle=True):
        order = PromptOrder(list(range(50)), seed, shuffle)
        return tuple(order[50 * number + n].example for n in range(50))

    assert epoch(0, 0) == epoch(0, 0)
    assert len({epoch(0, 0), epoch(0, 1), epoch(1, 0), epoch(0, 0, shuffle=False)}) == 4
    assert epoch(3, 2, shuffle=False) == tuple(range(50))


def test_a_row_is_as_likely_to_come_first_as_any_other():
    firsts = [permute(0, 5, seed) for seed in range(5000)]
    assert all(900 < firsts.count(row) < 1100 for row in range(5))
