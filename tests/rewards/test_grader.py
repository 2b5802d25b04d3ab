"""Real worker processes, running the functions in `tests/support/rewards.py`."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import psutil
import pytest

from megarl import UserError
from megarl.rewards.config import RewardConfig
from megarl.rewards.grader import Grader
from megarl.rewards.signatures import Attempt
from megarl.samples import Dropped, Unusable
from tests.support.running import ROOT

ROW = {
    "prompt": "q",
    "answer": "42",
    "level": 3,
    "reward_model": {"ground_truth": "42"},
    "extra_info": {"n": 7},
}


def open_grader(*names, **settings):
    specs = [
        name if name in ("overlong", "math") else f"{ROOT}/tests/support/rewards.py:{name}" for name in names
    ]
    return closing(Grader(RewardConfig(fn=specs, **settings), max_new_tokens=5))


def grade(grader, *responses, conversational=False):
    """Grades, or the reasons for which there are none."""

    async def one(number, response):
        messages = [{"role": "user", "content": f"q{number}"}]
        try:
            return await grader.grade(
                Attempt(ROW, messages, "gsm8k", conversational, {"absent": None}, response, [1] * 5)
            )
        except Unusable as unusable:
            return unusable.reason

    async def every():
        return await asyncio.gather(*(one(*pair) for pair in enumerate(responses)))

    return asyncio.run(every())


@pytest.mark.parametrize(
    "name", ["ours", "ours_async", "verl", "verl_async", "verl_grader", "trl", "trl_async", "math"]
)
def test_every_signature_works_unchanged(name):
    with open_grader(name) as grader:
        assert [each.score for each in grade(grader, "42", "41", conversational=name == "trl")] == [1, 0]


def test_rewards_are_weighted_and_logged_apart():
    with open_grader("ours", "verl", "overlong", "not_applicable", weights=[1, 0.5, 2, 9]) as grader:
        (result,) = grade(grader, "42")
    assert result.score == 1 + 0.5 - 2
    assert result.metrics == {"ours": 1, "verl": 1, "verl/acc": 1, "overlong": -1}
    assert result.abstained == {"not_applicable"}


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        ("none", Dropped.UNSCORABLE),
        ("nan", Dropped.UNSCORABLE),
        ("huge", Dropped.UNSCORABLE),
        ("raise", Dropped.REWARD_ERROR),
        ("text", Dropped.REWARD_ERROR),
        ("exit", Dropped.REWARD_ERROR),
        ("crash", Dropped.REWARD_ERROR),
        ("loop", Dropped.TIMEOUT),
    ],
)
def test_a_fault_costs_one_episode_and_is_never_a_zero(fault, reason):
    with open_grader("faulty", "ours", timeout=1, workers=1) as grader:
        first, failed, last = grade(grader, "1", fault, "0")
    assert (first.score, failed, last.score) == (1, reason, 0)


def test_a_grader_works_from_any_thread_and_leaves_no_process():
    before = set(psutil.Process().children(recursive=True))
    with open_grader("faulty", timeout=1) as grader, ThreadPoolExecutor(1) as pool:
        results = pool.submit(grade, grader, "loop", "1").result()
        assert (results[0], results[1].score) == (Dropped.TIMEOUT, 1)
        assert set(psutil.Process().children(recursive=True)) > before
    assert set(psutil.Process().children(recursive=True)) == before


def test_episodes_are_graded_side_by_side(tmp_path):
    with open_grader("meet", timeout=20, workers=3) as grader:
        assert [each.score for each in grade(grader, *[str(tmp_path)] * 3)] == [3, 3, 3]


def test_a_reward_that_never_works_stops_the_run_with_its_own_traceback():
    with (
        open_grader("faulty") as grader,
        pytest.raises(UserError, match=r"(?s)never worked.*rewards\.py.*ValueError: broken"),
    ):
        grade(grader, *["raise"] * 20)
    with open_grader("faulty", workers=1) as grader:
        assert grade(grader, "1", *["raise"] * 20)[-1] is Dropped.REWARD_ERROR


def test_a_signature_that_fits_nothing_is_refused_at_the_start():
    with pytest.raises(UserError, match=r"takes \(response\)\. It should take \(response, row\)"):
        open_grader("one_argument")
