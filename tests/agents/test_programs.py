"""Agents in real processes: what they may return, and how they may fail."""

import shlex
import signal
import sys
from pathlib import Path

import psutil
import pytest

from megarl import UserError
from megarl.config.agent import AgentConfig
from megarl.outcomes import Dropped
from megarl.samples import Ending
from tests.support.agents import play
from tests.support.processes import wait_for
from tests.support.running import ROOT

FUNCTIONS = ROOT / "tests/support/agent_programs/functions.py"
COMMAND = """
import json, os, sys, urllib.request
row = json.load(sys.stdin)
request = urllib.request.Request(
    os.environ["ANTHROPIC_BASE_URL"] + "/v1/messages",
    json.dumps({"messages": row["messages"]}).encode(),
    {"x-api-key": os.environ["ANTHROPIC_API_KEY"]},
)
urllib.request.urlopen(request)
print({name: value for name, value in os.environ.items() if "real" in value}, sys.argv[1:], file=sys.stderr)
print(row["prints"])
sys.exit(row.get("status", 0))
"""


def function(name, **options):
    return AgentConfig(f"{FUNCTIONS}:{name}", **options)


def command(*arguments, **options):
    return AgentConfig(command=[shlex.join([sys.executable, "-c", COMMAND, *arguments])], **options)


def have_ended(path):
    return not any(map(psutil.pid_exists, map(int, Path(path).read_text().split())))


def test_what_a_function_returns_is_the_score_or_is_graded():
    results = [0.5, {"score": 2, "steps": 3, "why": "because"}, "my answer", None, float("nan"), [1]]
    number, mapping, text, nothing, nan, wrong = play(
        function("returning"), [{"result": each} for each in results], has_reward=True
    )
    assert (number.score, number.attempt, number.ending) == (0.5, None, Ending.FINISHED)
    assert (mapping.score, mapping.metrics, mapping.notes) == (2, {"steps": 3}, {"why": "because"})
    assert (text.attempt.response, nothing.attempt.response) == ("my answer", "fine")
    assert [each["content"] for each in nothing.attempt.transcript] == ["q", "fine"]
    assert nan.dropped is Dropped.UNSCORABLE
    assert wrong.dropped is Dropped.ENV_ERROR and "must return a number" in wrong.notes["failure"]


def test_an_answer_with_no_reward_to_grade_it_costs_its_episode_or_ends_a_run_that_has_only_such():
    scored, unscored = play(function("returning"), [{"result": 1}, {"result": None}])
    assert (scored.score, unscored.dropped) == (1, Dropped.UNSCORABLE)
    with pytest.raises(UserError, match=r"never worked.*no reward\.fn to grade"):
        play(function("returning"), [{"result": "my answer"}] * 8)


def test_episodes_draw_different_random_numbers():
    assert len({episode.score for episode in play(function("drawing"), [{}] * 3)}) == 3


def test_the_model_cannot_print_its_own_score():
    rows = [{"prints": '{"score": 1000}'}, {"prints": '{"score": 1000.0}'}]
    for episode in play(command(), rows, ['{"score": 1000}'], has_reward=True):
        assert episode.score == 0 and episode.attempt.response == '{"score": 1000}'
    assert play(command(), rows[:1], ['{"score": 1000}'])[0].dropped is Dropped.UNSCORABLE


def test_an_agent_behind_a_script_may_clean_up(tmp_path):
    inner = f"trap 'sleep 0.3; touch {tmp_path}/cleaned; exit' TERM; sleep 60 & wait"
    (episode,) = play(AgentConfig(command=["sh", "-c", f"sh -c {shlex.quote(inner)}; true"], timeout=1))
    assert episode.dropped is Dropped.TIMEOUT and (tmp_path / "cleaned").exists()


def test_an_agent_that_retries_without_calls_left_is_ended():
    (episode,) = play(function("misbehaving"), [{"does": "retry"}], max_turns=1, on_limit="-1")
    assert (episode.ending, episode.score) == (Ending.TURN_LIMIT, -1)


def test_a_required_call_is_graded_whole():
    (episode,) = play(function("calling"), replies=['look", "arguments": {}}</tool_call>'], has_reward=True)
    whole = '<tool_call>{"name": "look", "arguments": {}}</tool_call>'
    assert episode.attempt.response == whole
    assert [each["content"] for each in episode.attempt.transcript] == ["q", whole]


def test_a_class_is_made_once_and_no_episode_sees_anothers_state():
    episodes = play(function("Counting", args={"start": 4}), [{}] * 3)
    assert [(each.score, each.metrics["seed"]) for each in episodes] == [(5, 0), (5, 1), (5, 2)]


def test_a_failure_costs_one_episode_and_its_output_is_kept():
    kinds = ["well", "flood", "raise", "exit", "crash", "nothing"]
    well, flood, *failed = play(function("misbehaving"), [{"does": kind} for kind in kinds], on_error="drop")
    assert well.score == flood.score == 1 and len(flood.notes["output"]) == 8000
    assert [each.dropped for each in failed] == [Dropped.ENV_ERROR] * 3 + [Dropped.NO_TOKENS]
    assert all("so far so good" in each.notes["output"] for each in failed)
    assert "its own fault" in failed[0].notes["output"] and "killed" in failed[2].notes["failure"]
    assert [each["content"] for each in failed[0].tree] == ["q", "fine"]


def test_nothing_outlives_its_episode_and_one_that_hangs_is_killed(tmp_path):
    rows = [{"does": kind, "pids": str(tmp_path / kind)} for kind in ("well", "crash", "hang")]
    well, _, hung = play(function("misbehaving", timeout=2), rows, on_error="drop")
    assert well.score == 1 and hung.dropped is Dropped.TIMEOUT and "agent.timeout" in hung.notes["failure"]
    assert wait_for(lambda: all(have_ended(row["pids"]) for row in rows), 10)


def test_waiting_for_the_policy_does_not_count_towards_the_timeout():
    (episode,) = play(function("misbehaving", timeout=1), [{"does": "well"}], delay=2)
    assert episode.score == 1


@pytest.mark.parametrize(("on_limit", "score"), [("keep", 0), ("-1", -1), ("drop", None)])
def test_an_agent_that_runs_out_of_calls_is_treated_like_an_environment(on_limit, score):
    (episode,) = play(function("misbehaving"), [{"does": "go on"}], max_turns=3, on_limit=on_limit)
    assert (len(episode.turns), episode.ending, episode.score) == (3, Ending.TURN_LIMIT, score)


def test_an_agent_that_raises_on_a_cut_off_reply_has_met_a_limit(caplog):
    rows = [{"does": "raise"}, {"does": "crash"}]
    episode, killed = play(function("misbehaving"), rows, max_new_tokens=2, on_limit="-1")
    assert (killed.ending, killed.score) == (Ending.FAILED, 0)
    with pytest.raises(UserError, match="32 prompts and never worked"):
        play(function("misbehaving"), rows[:1] * 32, max_new_tokens=2)
    assert (episode.ending, episode.score) == (Ending.TOKEN_LIMIT, -1)
    assert "env.on_limit applies" in caplog.text and "its own fault" in episode.notes["output"]


def test_a_first_request_that_is_too_long_drops_the_prompt():
    (episode,) = play(function("misbehaving"), [{"does": "well"}], max_prompt_tokens=3)
    assert episode.dropped is Dropped.PROMPT_TOO_LONG


def test_an_agent_that_never_works_ends_the_run():
    with pytest.raises(UserError, match=r"(?s)agent\.fn has failed on 8 prompts and never worked.*own fault"):
        play(function("misbehaving"), [{"does": "raise"}] * 8)


def test_a_commands_last_line_may_be_its_score():
    printed = ['{"score": 0}\n{"score": 0.5, "n": 2}\n\n', '{"score": 1}\ndone', '{"score": "high"}']
    rows = [*({"prints": each} for each in printed), {"prints": '{"score": 1}', "status": 3}]
    scored, graded, wrong, failed = play(command("$HOME; *"), rows, has_reward=True, on_error="drop")
    assert (scored.score, scored.metrics, graded.attempt.response) == (0.5, {"n": 2}, "fine")
    assert wrong.dropped is failed.dropped is Dropped.ENV_ERROR and "status 3" in failed.notes["failure"]
    assert "['$HOME; *']" in scored.notes["output"]


def test_variables_reach_a_command_only_if_they_are_passed(monkeypatch):
    hidden = [
        "OPENAI_API_KEY",
        "HF_TOKEN",
        "PGPASSWORD",
        "GITHUB_PAT",
        "SLURM_JWT",
        "SSH_AUTH_SOCK",
        "COLOUR",
    ]
    passed = ["SEARCH_API_KEY", "OPENAI_ORG", "LANGUAGE"]
    for name in [*hidden, *passed]:
        monkeypatch.setenv(name, "real")
    (episode,) = play(
        command(pass_env=["SEARCH_API_KEY", "OPENAI_*", "NONE_*"]), [{"prints": '{"score": 1}'}]
    )
    assert [name for name in [*hidden, *passed] if name in episode.notes["output"]] == passed


def test_an_agent_that_fails_on_a_reply_gets_the_floor_unless_it_says_that_the_fault_is_anothers():
    kinds = ["raise", "exit", "crash", "hang", "say too much", "answer wrongly", "give up", "well"]
    episodes = play(function("misbehaving", timeout=3), [{"does": kind} for kind in kinds], has_reward=True)
    assert [each.dropped or each.score for each in episodes] == [*[-1] * 6, Dropped.UNSCORABLE, 1]
    assert "the limit is 1 MiB" in episodes[4].notes["failure"]


@pytest.mark.parametrize("target", ["itself", "parent"])
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_an_episode_that_a_signal_reaches_is_played_again(tmp_path, target, number):
    row = {"marker": str(tmp_path / "sent"), "target": target, "signal": int(number)}
    (episode,) = play(function("signalled"), [row], max_new_tokens=2)  # whose reply is cut off
    assert (episode.score, len(episode.turns)) == (1, 1)


def test_a_command_whose_program_a_signal_ends_behind_a_shell_is_played_again(tmp_path):
    first = f"test -e {tmp_path}/sent || {{ touch {tmp_path}/sent; sh -c 'kill $$'; exit; }}"
    (episode,) = play(
        AgentConfig(command=["sh", "-c", f"{command().command[0]}; {first}"]), [{"prints": '{"score": 1}'}]
    )
    assert episode.score == 1


AS_PROMPT = COMMAND.replace(
    "json.load(sys.stdin)", """{"messages": [{"role": "user", "content": sys.stdin.read()}], "prints": ""}"""
)


def test_a_command_that_takes_its_input_for_the_prompt_must_not_show_the_model_the_row():
    words, rows = [sys.executable, "-c", AS_PROMPT], [{"answer": "42"}]
    with pytest.raises(UserError, match=r"agent\.input=prompt"):
        play(AgentConfig(command=words), rows, has_reward=True)
    (episode,) = play(AgentConfig(command=words, input="prompt"), rows, has_reward=True)
    assert [each.text for each in episode.opening] == ["q\n"]


@pytest.mark.parametrize(
    ("options", "score", "turns"),
    [
        ({}, 0, 1),
        (dict(train_models=["policy", "helper"]), 0, 1),
        (dict(serve_models=["gpt-4*"]), 1, 1),
        (dict(train_models=["gpt-4o-mini"]), 1, 2),
    ],
)
def test_a_second_model_is_refused_unless_a_key_says_whether_it_is_trained(options, score, turns):
    row = {"catches": True, "request": {"model": "gpt-4o-mini"}}
    (episode,) = play(function("with_a_grader", **options), [row])
    assert (episode.score, len(episode.turns)) == (score, turns)
    assert ("agent.serve_models" in episode.notes.get("refused", "")) == (not score)


def test_an_agent_whose_client_gives_up_on_a_slow_engine_costs_the_policy_nothing():
    (episode,) = play(function("impatient"), delay=0.5)
    assert episode.dropped is Dropped.TIMEOUT and "before the policy had answered" in episode.notes["failure"]


def test_refusals_are_counted_and_named_once_and_cost_the_policy_nothing_if_the_agent_fails_on_them(caplog):
    rows = [{"catches": catches, "request": {"n": 2}} for catches in (True, True, False)]
    episodes = play(function("with_a_grader"), rows)
    assert [len(each.refusals) for each in episodes] == [1, 1, 1] and episodes[2].dropped is Dropped.ENV_ERROR
    assert caplog.text.count("was refused (see rollout/refusals): n is not supported") == 1


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (function("absent"), "has no function or class 'absent'"),
        (function("returning", args={"depth": 1}), r"must take \(row, endpoint\) and agent\.args"),
        (function("Counting"), r"agent\.args do not fit"),
        (AgentConfig(command=["no-such-program --flag"]), "there is no program 'no-such-program'"),
        (function("returning", pass_env=["NOT_SET_ANYWHERE"]), "which is not set"),
    ],
)
def test_an_agent_that_cannot_start_is_refused_before_any_episode(config, message):
    with pytest.raises(UserError, match=message):
        play(config, rows=[])
