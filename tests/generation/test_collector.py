import asyncio
import itertools
import json
import pickle
import threading

import numpy as np
import pytest

from megarl import UserError
from megarl.engines.protocol import Completion, EngineLost
from megarl.generation.scheduler import StepDemand
from megarl.rollout.groups import Acceptance
from megarl.rollout.metrics import evaluation_metrics, training_metrics
from megarl.rollout.store import SampleFiles
from tests.support.forking import run_ranks
from tests.support.scripted import ScriptedEngine, collect, make_collector
from tests.support.tiny import make_tokenizer

GROUP_ESTIMATOR, PER_SAMPLE, EVALUATION = Acceptance(complete=True), Acceptance(), Acceptance()
FILTERED_PER_SAMPLE = Acceptance(varied=True)
WHOLE, SHORT, EQUAL = [1, 0, 0], [1, 0, None], [1, 1, 1]


def trained(collected):
    return {group: [info.reward for info in infos] for group, infos in collected.samples.items() if infos}


@pytest.mark.parametrize("acceptance", [GROUP_ESTIMATOR, FILTERED_PER_SAMPLE, Acceptance(True, True)])
def test_an_incomplete_group_is_replaced_for_a_group_estimator_or_under_filtering(mesh, files, acceptance):
    groups = collect(mesh, files, [SHORT, WHOLE], acceptance)
    assert trained(groups) == {1: WHOLE}


def test_a_per_sample_estimator_keeps_the_usable_part_and_invents_no_score(mesh, files):
    assert trained(collect(mesh, files, [SHORT, WHOLE], PER_SAMPLE)) == {0: [1, 0]}


def test_evaluation_keeps_the_usable_part_and_never_refills(mesh, files):
    engine = ScriptedEngine()
    collector = make_collector(mesh, [SHORT, [None] * 3, [0, 0, 0], WHOLE], EVALUATION, StepDemand(3), engine)
    metrics = evaluation_metrics(collector.run_once(), 3, [3], mesh)
    assert len(engine.requests) == 9
    assert (metrics["eval/mean"], metrics["eval/pass@3"], metrics["eval/length"]) == (0.2, 1 / 3, 2)
    assert metrics["eval/scored"] == pytest.approx(5 / 9)
    assert metrics["eval/dropped/unscorable"] == 4


def test_pass_at_k_and_the_standard_error_are_those_that_enumeration_and_numpy_give(mesh):
    scores = [[1, 0, 0], [1, 1, 0], [0, 0, 0], [1, 1, 1], [0.5, 2, 0]]
    metrics = evaluation_metrics(
        make_collector(mesh, scores, EVALUATION, StepDemand(5)).run_once(), 3, [1, 2, 3], mesh
    )
    for k in (1, 2, 3):
        draws = [max(drawn) >= 1 for group in scores for drawn in itertools.combinations(group, k)]
        assert metrics[f"eval/pass@{k}"] == pytest.approx(np.mean(draws))
    assert metrics["eval/stderr"] == pytest.approx(np.mean(scores, axis=1).std(ddof=1) / 5**0.5)


def test_a_complete_group_is_kept_and_only_filtering_drops_one_with_equal_scores(mesh, files):
    assert trained(collect(mesh, files, [EQUAL, WHOLE], GROUP_ESTIMATOR)) == {0: EQUAL}
    assert trained(collect(mesh, files, [EQUAL, WHOLE], Acceptance(True, True))) == {1: WHOLE}


def test_dropped_groups_count_in_the_reward_and_each_reason_is_a_metric(mesh, files):
    texts = ["q", "q", "far too long a prompt for the limit", "q"]
    collected = collect(mesh, files, [SHORT, EQUAL, WHOLE, WHOLE], Acceptance(True, True), texts=texts)
    metrics = training_metrics(collected.local_groups, mesh)
    assert metrics["reward/mean"] == metrics["reward/source/test"] == 5 / 8
    assert metrics["reward/zero_variance"] == 1 / 3
    dropped = {name.split("/")[-1]: count for name, count in metrics.items() if "dropped" in name and count}
    assert dropped == {"unscorable": 1, "incomplete_group": 1, "equal_scores": 1, "prompt_too_long": 1}


@pytest.mark.parametrize("lockstep", [False, True])
def test_the_batch_is_the_first_accepted_groups_and_overshoot_counts_nowhere(mesh, tmp_path, lockstep):
    engine = ScriptedEngine(lockstep=lockstep, delay=lambda request: 0.05 - 0.001 * request.order[0])
    scores = [SHORT, SHORT, WHOLE, WHOLE, [7, 0, 0], WHOLE, [9, 0, 0], WHOLE]  # the last finish first
    collector = make_collector(mesh, scores, GROUP_ESTIMATOR, StepDemand(2, max_refill=10), engine)
    steps = [collector.collect(step, SampleFiles(tmp_path / str(step))) for step in (1, 2, 3)]
    assert len(engine.requests) > 3 * len(scores)
    assert [[group.group_id for group in step.local_groups] for step in steps] == [
        [0, 1, 2, 3],
        [4, 5],
        [6, 7],
    ]
    assert training_metrics(steps[0].local_groups, mesh)["reward/mean"] == 0.4
    assert trained(steps[1]) == {4: [7, 0, 0], 5: WHOLE}
    assert collector.scheduler.state_dict() == {"next_prompt": 8}


def test_a_dropped_group_is_replaced_while_a_slow_one_still_runs(mesh, files):
    others = []

    def answer(request):
        others.append(engine.running)

    engine = ScriptedEngine(answer=answer, delay=lambda request: 0.5 * (request.order[0] < 3))
    collected = collect(mesh, files, [WHOLE, SHORT, SHORT, SHORT, WHOLE], GROUP_ESTIMATOR, 2, engine=engine)
    assert trained(collected) == {0: WHOLE, 4: WHOLE}
    assert min(others[:12]) >= 3  # all four later groups ended beside the first one's three episodes


def test_refilling_ends_in_an_error_that_gives_the_reasons(mesh, files):
    with pytest.raises(UserError, match=r"only 0 of 20 prompts .* 20 equal_scores.*rollout\.max_refill"):
        collect(mesh, files, [EQUAL], Acceptance(varied=True), wanted=2)


@pytest.mark.parametrize(("lockstep", "allowed"), [(False, 6), (True, 7)])
def test_no_more_episodes_run_at_once_than_allowed(mesh, files, lockstep, allowed):
    """Outside lockstep, a group may start beside part of another, so how a limit of 7 is used varies."""
    engine = ScriptedEngine(lockstep=lockstep, delay=lambda request: 0.01)
    collect(mesh, files, [WHOLE], PER_SAMPLE, 5, engine=engine, concurrency=allowed)
    assert engine.most_at_once == 6


@pytest.mark.parametrize(("cache_tokens", "most_at_once"), [(1, 3), (10_000, 18), (None, 18)])
def test_once_measured_the_cache_limits_the_episodes_and_changes_no_group(
    mesh, files, tmp_path, cache_tokens, most_at_once
):
    engine = ScriptedEngine(delay=lambda request: 0.1, cache_tokens=cache_tokens)
    collector = make_collector(mesh, [WHOLE, SHORT, EQUAL], PER_SAMPLE, StepDemand(6), engine)
    collector.collect(1, SampleFiles(tmp_path / "first"))
    engine.most_at_once = 0
    collected = collector.collect(2, files)
    assert engine.most_at_once == most_at_once
    assert list(trained(collected).items()) == list(enumerate([WHOLE, [1, 0], EQUAL] * 2, start=6))


def test_evaluation_plays_every_prompt_once_through_a_cache_too_small_for_one_group(mesh):
    engine = ScriptedEngine(delay=lambda request: 0.1, cache_tokens=1)
    collector = make_collector(mesh, [WHOLE], EVALUATION, StepDemand(4), engine)
    collector.run_once()
    engine.most_at_once = 0
    assert [group.group_id for group in collector.run_once()] == [0, 1, 2, 3]
    assert (len(engine.requests), engine.most_at_once) == (24, 3)


def test_what_ranks_exchange_does_not_grow_with_the_length_of_responses(mesh, files):
    def exchanged(length):
        ids = make_tokenizer().encode("1" * length)
        engine = ScriptedEngine(answer=lambda request: Completion(ids, [-1.0] * length, False))
        return len(pickle.dumps(collect(mesh, files, [WHOLE], PER_SAMPLE, 4, engine=engine).samples))

    assert exchanged(300) == exchanged(30_000)


def test_requests_get_distinct_seeds_that_do_not_depend_on_the_replicas(mesh, files, tmp_path):
    engine = ScriptedEngine()
    collect(mesh, files, [WHOLE] * 4, PER_SAMPLE, 12, engine=engine)  # three epochs
    alone = {str(request.order): request.seed for request in engine.requests}
    assert len(set(alone.values())) == 36

    run_ranks(2, "tests.support.two_replicas", tmp_path)
    slow, fast = (json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(2))
    for mode in ("shares", "claims"):
        assert slow[mode] | fast[mode] == alone
        assert len(slow[mode]) + len(fast[mode]) == len(alone)
    assert len(slow["shares"]) == len(fast["shares"])
    assert len(slow["claims"]) < len(fast["claims"])


def test_a_loop_may_count_its_steps_from_zero(mesh, files):
    collected = make_collector(mesh, [WHOLE], GROUP_ESTIMATOR, StepDemand(1, last_step=3)).collect(0, files)
    assert trained(collected) == {0: WHOLE}


def test_tools_go_on_while_a_lost_engine_restarts(mesh, files):
    answered = threading.Event()

    def lose_once(request):
        if len(engine.requests) == 3 and request.order[0] == 2:
            asyncio.get_running_loop().call_later(0.3, answered.set)
            raise EngineLost("it died")

    def recover():
        assert answered.wait(10)

    engine = ScriptedEngine(answer=lose_once)
    collected = collect(mesh, files, [WHOLE], GROUP_ESTIMATOR, engine=engine, recover=recover)
    assert trained(collected) == {0: WHOLE} and len(engine.requests) == 4
