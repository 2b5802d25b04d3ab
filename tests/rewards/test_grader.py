"""Real child processes, running the functions in `tests/support/rewards.py`."""

import sys
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from megarl import UserError
from megarl.outcomes import Dropped
from megarl.rewards.scheme import Scheme
from tests.support.grading import ask, grade_apart, grade_together, open_scorer, outcomes
from tests.support.processes import descendants, started, wait_for
from tests.support.simulated import SimulatedRank
from tests.support.tiny import TEMPLATE, make_tokenizer

ROW = {
    "prompt": "q",
    "answer": "42",
    "level": 3,
    "reward_model": {"ground_truth": "42"},
    "extra_info": {"n": 7},
}
EXAMPLE = ask(ROW, as_written={"absent": None})


@pytest.mark.parametrize(
    "name", ["ours", "ours_async", "verl", "verl_async", "verl_grader", "trl", "trl_async", "math"]
)
def test_every_signature_works_unchanged(name):
    with open_scorer(name) as scorer:
        assert outcomes(grade_together(scorer, ["42", "41"], ask(ROW, name == "trl", {"absent": None}))) == [
            1,
            0,
        ]


def test_rewards_are_weighted_and_logged_apart():
    with open_scorer("ours", "verl", "overlong", "not_applicable", weights=[1, 0.5, 2, 9]) as scorer:
        (episode,) = grade_apart(scorer, ["42"], EXAMPLE)
        (long,) = grade_apart(scorer, ["4242"], EXAMPLE)
    assert (episode.score, long.score) == (1.5, -2)
    assert episode.metrics == {"ours": 1, "verl": 1, "verl/acc": 1, "overlong": 0}
    assert episode.verdicts["not_applicable"].abstains


@pytest.mark.parametrize("name", ["faulty", "faulty_async"])
@pytest.mark.usefixtures("short_backoff")
def test_a_fault_costs_one_episode_and_is_never_a_zero(name):
    faults = dict.fromkeys(["none", "nan", "huge"], Dropped.UNSCORABLE)
    faults |= dict.fromkeys(["raise", "text", "exit", "crash"], Dropped.REWARD_ERROR)
    faults |= {"loop": Dropped.TIMEOUT}
    if name == "faulty_async":
        faults |= {"sleep": Dropped.TIMEOUT, "exit in a task": Dropped.REWARD_ERROR}
    with open_scorer(name, "ours", timeout=1.5, workers=4) as scorer:
        assert outcomes(grade_apart(scorer, ["1", *faults, "0"], EXAMPLE)) == [1, *faults.values(), 0]


def test_a_grader_works_from_any_thread_and_leaves_no_process():
    before = set(psutil.Process().children(recursive=True))
    with open_scorer("faulty", timeout=1) as scorer, ThreadPoolExecutor(1) as pool:
        episodes = pool.submit(grade_apart, scorer, ["loop", "1"], EXAMPLE).result()
        assert outcomes(episodes) == [Dropped.TIMEOUT, 1]
        assert set(psutil.Process().children(recursive=True)) > before
    assert set(psutil.Process().children(recursive=True)) <= before


KILLED = """
import os
from tests.support.grading import ask, grade_apart, open_scorer
with open_scorer("leaves_a_child") as scorer:
    assert grade_apart(scorer, ["x"], ask({}))[0].score > 1
    os.kill(os.getpid(), 9)
"""


def test_a_process_that_a_reward_starts_does_not_outlive_a_killed_trainer(tmp_path):
    with started([sys.executable, "-c", KILLED], tmp_path) as job:
        assert job.process.wait(100) == -9, job.output
        assert wait_for(lambda: not descendants(str(tmp_path)), 10)


def test_episodes_are_graded_side_by_side(tmp_path):
    with open_scorer("meet", timeout=20, workers=3) as scorer:
        assert outcomes(grade_apart(scorer, [str(tmp_path)] * 3, EXAMPLE)) == [3, 3, 3]


def test_async_calls_share_one_process_and_its_semaphore_and_queueing_there_is_not_timed():
    with open_scorer("behind_a_semaphore", timeout=1.5) as scorer:
        episodes = grade_together(scorer, list(map(str, range(140))), EXAMPLE)  # 3.5 s in all
    assert max(episode.score for episode in episodes) == 4
    assert len({episode.metrics["process"] for episode in episodes}) == 1


@pytest.mark.parametrize("limit", ["workers", "max_concurrency"])
def test_async_calls_can_be_limited(limit):
    with open_scorer("behind_a_semaphore", **{limit: 2}) as scorer:
        assert max(outcomes(grade_together(scorer, list("abcdef"), EXAMPLE))) == 2


@pytest.mark.parametrize(("on_failure", "outcome"), [("drop", Dropped.REWARD_ERROR), ("-0.5", -0.5)])
def test_a_failed_call_is_retried_and_then_dropped_or_given_the_score_for_failure(
    tmp_path, on_failure, outcome
):
    with open_scorer(
        "fails_at_first", "overlong", retries=1, on_failure=on_failure, args={"folder": str(tmp_path)}
    ) as scorer:
        assert outcomes(grade_together(scorer, ["1", "2", "3"], EXAMPLE)) == [1, 1, outcome]
    assert [(tmp_path / name).read_text() for name in "123"] == ["x", "xx", "xx"]


def test_a_reward_that_never_works_stops_the_run_with_its_own_traceback_and_a_flaky_one_does_not():
    alone = SimulatedRank(0, 1, [])
    with open_scorer("faulty", workers=1) as scorer:
        grade_apart(scorer, ["raise"] * 20, EXAMPLE)
        with pytest.raises(UserError, match=r"(?s)never worked.*rewards\.py.*ValueError: broken"):
            scorer.check_outage(alone)
        assert outcomes(grade_apart(scorer, [*["raise"] * 20, "1"], EXAMPLE))[-2:] == [
            Dropped.REWARD_ERROR,
            1,
        ]
        scorer.check_outage(alone)


def test_functions_get_the_transcript_the_group_and_their_own_settings():
    names = ("sees_everything", "Scaled", "starts_its_own_loop")
    with open_scorer(*names, group_fn=["shortest_wins"], args={"bonus": 0.5, "factor": 10}) as scorer:
        short, long = grade_together(scorer, ["x", "xyz"], EXAMPLE)
    assert list(short.function_rewards.values()) == [2.5, 10, 1, 1] and short.score == 14.5
    assert list(long.function_rewards.values()) == [2.5, 30, 1, 0]
    assert short.verdicts["sees_everything"].notes == {"roles": "user assistant"}


@pytest.mark.parametrize(("names", "group_fn"), [([], ["too_few"]), (["one_at_a_time"], [])])
def test_a_function_that_returns_too_few_scores_for_a_group_fails(names, group_fn):
    with open_scorer(*names, group_fn=group_fn, retries=0) as scorer:
        assert outcomes(grade_together(scorer, ["a", "b"], EXAMPLE)) == [Dropped.REWARD_ERROR] * 2


def test_a_trl_function_gets_the_trainers_state_and_can_log():
    with open_scorer("logs_as_in_trl") as scorer:
        scorer.steps_done = 3
        first, second = grade_together(scorer, ["x", "xyz"], EXAMPLE)
    assert (first.score, first.metrics) == (0.3, {"longest": 3})
    assert second.verdicts["logs_as_in_trl"].notes == {"upper": "XYZ"}


@pytest.mark.parametrize(
    ("names", "settings", "message"),
    [
        (["ours"], {"args": {"bonus": 1}}, "reward.args.bonus: no reward function"),
        (["Scaled"], {}, "reward.args do not fit .*factor"),
        ([], {"group_fn": ["math"]}, "reward.group_fn=math: expected one of judge"),
        (["judge"], {}, "the judge needs reward.args.url"),
    ],
)
def test_what_cannot_work_is_refused_at_the_start(names, settings, message):
    with pytest.raises(UserError, match=message), open_scorer(*names, **settings):
        pytest.fail("it was accepted")


def test_a_turn_that_ends_on_a_special_token_which_is_no_stop_token_is_graded_without_it():
    with open_scorer("exact_match") as scorer:
        replies = ["42<|end|>", "42<|end|>\n", "4<|end|>2"]
        assert outcomes(grade_together(scorer, replies, EXAMPLE)) == [1, 1, 0]


def test_a_reply_that_never_leaves_the_reasoning_which_the_template_opened_has_no_answer():
    thinking = make_tokenizer(TEMPLATE + "<think>\n")
    with open_scorer("math") as scorer:
        episodes = grade_together(
            scorer, [r"\boxed{42}", r"hm</think>\boxed{42}"], EXAMPLE, tokenizer=thinking
        )
    assert outcomes(episodes) == [0, 1]
    assert [episode.verdicts["math"].notes["extracted"] for episode in episodes] == ["", "42"]


@pytest.mark.parametrize(
    ("own", "pass_fn", "scores", "passed"),
    [
        ([], None, [1, 2], [False, True]),
        ([], "format", [1, 2], [True, True]),
        (["exact_match"], None, [0, 1], [False, True]),
        (["format"], None, [1, 1], [False, False]),
        (["format"], "math", [1, 1], [False, True]),
    ],
)
def test_a_bonus_does_not_make_a_wrong_answer_pass(own, pass_fn, scores, passed):
    def scheme(config):
        return Scheme.for_evaluation(config, own, pass_fn)

    with open_scorer("format", "exact_match", format_pattern=r"\d+", scheme=scheme) as scorer:
        episodes = grade_together(scorer, ["41", "42"], EXAMPLE)
    assert (outcomes(episodes), [episode.deciding_score >= 1 for episode in episodes]) == (scores, passed)
