from fractions import Fraction

from hypothesis import given
from hypothesis import strategies as st

from megarl.config.data import DataConfig
from megarl.data.dataset import Dataset, build_dataset
from megarl.data.order import PromptOrder, locate_in_mix, permute
from megarl.data.sampling import Unsolved
from megarl.data.sources import DataFile
from tests.support.running import write_jsonl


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


def mixed(tmp_path, sizes, weights):
    files = [
        write_jsonl(tmp_path / f"{entry}.jsonl", [{"prompt": f"{n}"} for n in range(size)])
        for entry, size in enumerate(sizes)
    ]
    dataset = Dataset(build_dataset([[DataFile.at(file)] for file in files], DataConfig(), tmp_path / "copy"))
    return PromptOrder(dataset, 0, True, weights)


def test_a_mix_keeps_its_shares_in_every_window_and_each_entry_has_its_own_epochs(tmp_path):
    order = mixed(tmp_path, [5, 400], [3, 1])
    prompts = [order[position] for position in range(400)]
    is_small = [prompt.example.source == "0" for prompt in prompts]
    assert all(abs(sum(is_small[start : start + 40]) - 30) <= 1 for start in range(360))
    small = [prompt.example.row["prompt"] for prompt in prompts if prompt.example.source == "0"]
    assert all(sorted(small[start : start + 5]) == list("01234") for start in range(0, 300, 5))
    assert len({prompt.seed for prompt in prompts}) == 400


@given(st.lists(st.sampled_from(["0", "0.1", "0.25", "1", "3", "70"]), min_size=2, max_size=5))
def test_any_position_of_a_mix_is_found_without_the_ones_before_it(texts):
    weights = [Fraction(1), *map(Fraction, texts)]
    due = sorted(
        ((n + Fraction(1, 2)) / w, entry, n) for entry, w in enumerate(weights) if w for n in range(60)
    )
    assert [locate_in_mix(position, weights) for position in range(60)] == [
        (entry, n) for _, entry, n in due[:60]
    ]


def test_the_built_in_sampler_retires_solved_rows_until_none_is_left(caplog):
    sampler = Unsolved(range(4), seed=0, times=2)
    for row, scores in [(0, [1, 1]), (0, [1, 2]), (1, [1, 1]), (1, [1, None]), (1, [1, 1]), (2, [1, 0])]:
        sampler.observe(row, scores)
    assert sorted(sampler.pick() for _ in range(6)) == [1, 1, 2, 2, 3, 3]
    for row in (1, 2, 2, 3, 3):
        sampler.observe(row, [1])
    assert sampler.pick() in range(4) and "all 4 rows are solved" in caplog.text
