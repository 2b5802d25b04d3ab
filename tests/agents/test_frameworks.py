"""Other people's frameworks, in environments that `make test-all` installs. None has a network."""

import json
import os
import socket
import subprocess
import sys
import time
from pathlib import Path
from unittest.mock import patch

import pytest

from megarl.agents import runner
from megarl.config.agent import AgentConfig
from megarl.outcomes import Dropped
from tests.support import oracle
from tests.support.agents import play
from tests.support.offline import call_offline, enter_scratch_root
from tests.support.running import ROOT, small_job, train_here
from tests.support.stale import rollout_files
from tests.support.tiny import make_model

pytestmark = pytest.mark.slow
PROGRAMS, PYTHON = ROOT / "tests/support/agent_programs", ROOT / ".venv-agents/bin/python"
VERIFIERS = {"taskset": {"id": "spelling_tasks"}, "agent": {"runtime": {"type": "subprocess"}}}
QUIET = {"LITELLM_LOCAL_MODEL_COST_MAP": "True", "HF_HUB_DISABLE_TELEMETRY": "1", "DO_NOT_TRACK": "1"}


def bash(command):
    return f'<tool_call>{{"name":"bash", "arguments":{{"command":"{command}"}}}}</tool_call>'


REPLIES = {
    # Its tools are strict.
    "openai_agents": ['<tool_call>{"name":"look", "arguments":{ "word":"ab"}}</tool_call>', "It is ab."],
    # It requires a call, so each reply begins with the tool's name.
    "smolagents": [
        'look", "arguments": {"word": "ab"}}</tool_call>',
        'final_answer", "arguments": {"answer": "ab"}}</tool_call>',
    ],
    "mini_swe_agent": [bash("echo found a''b"), bash("echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT")],
}


def offline(venv, function, folder, *arguments):
    if not (ROOT / venv / ".installed").exists():
        pytest.skip(f"needs `make {venv}/.installed`")
    environment = os.environ | QUIET | {"HOME": str(folder)}
    python = ROOT / ".venv-3.12/bin/python" if venv == ".venv-verifiers" else sys.executable
    call_offline("tests.agents.test_frameworks", function, folder, *arguments, python=python, env=environment)


def train_one_step(folder, **agent):
    model = make_model(Path(folder, "model"), "qwen2", max_position_embeddings=16_384, num_hidden_layers=1)
    size = dict(train__steps=1, rollout__prompts_per_step=1, rollout__group_size=3, rollout__save=True)
    (metrics,) = train_here(small_job(model, Path(folder), **size | agent), "agent")
    assert metrics["actor/grad_norm"] > 0 and metrics["rollout/logprob_gap"] < 1e-4, metrics
    assert not any(count for name, count in metrics.items() if "dropped" in name), metrics
    trace = oracle.train(model, rollout_files(Path(folder, "run")), temperature=0.8, lr=0.01, eps=0.001)
    assert metrics["actor/grad_norm"] == pytest.approx(trace.metrics[0]["actor/grad_norm"], rel=1e-5)


def use_a_tool_and_train(folder, name):
    command = [str(PYTHON), f"{PROGRAMS}/on_{name}.py"]
    limits = dict(max_prompt_tokens=16_000, max_context=16_384)
    (episode,) = play(AgentConfig(command=command), replies=REPLIES[name], has_reward=True, **limits)
    assert not episode.dropped and len(episode.turns) == 2, episode.notes
    assert "found ab" in episode.tree[-2 - (name == "smolagents")]["content"], episode.tree
    # smolagents rewrites a call in its own words, which are then context.
    assert len(list(episode.samples())) == (2 if name == "smolagents" else 1)
    train_one_step(folder, agent__command=json.dumps(command), env__on_limit="grade")


@pytest.mark.parametrize("name", REPLIES)
def test_an_unmodified_agent_uses_its_tools_and_completes_a_training_step(name, tmp_path):
    offline(".venv-agents", use_a_tool_and_train, tmp_path, name)


def give_agents_the_library():
    packages, make = next(ROOT.glob(".venv-verifiers/lib/*/site-packages")), runner.ForkServer

    def forker_with_the_library(*arguments):
        with patch.object(sys, "path", [str(packages), str(PROGRAMS), *sys.path]):
            return make(*arguments)

    runner.ForkServer = forker_with_the_library


def play_and_train_on_verifiers(folder):
    give_agents_the_library()
    (episode,) = play(AgentConfig("verifiers", args=VERIFIERS), [{"task": 3}], ["ab"])
    assert (episode.score, episode.metrics) == (sum(b"ab") % 7 / 6, {"number": 3}), episode.notes
    assert [each["content"] for each in episode.tree] == ["Spell 3.", "ab", "Again.", "ab"]
    (episode,) = play(AgentConfig("verifiers", args=VERIFIERS | {"taskset": {"id": "with_onlooker"}}))
    assert episode.dropped is Dropped.ENV_ERROR
    assert "agent.args.onlooker.client" in episode.notes["output"], episode.notes
    train_one_step(folder, agent__fn="verifiers", agent__args=json.dumps(VERIFIERS), reward__fn="null")


def test_a_verifiers_environment_completes_a_training_step(tmp_path):
    offline(".venv-verifiers", play_and_train_on_verifiers, tmp_path)


PLAIN_CHAT = {"harness": {"id": "plain_chat"}, "runtime": {"type": "subprocess"}}
# It waits before it ends, so that episodes at once would read one another's verdict.
HARBOR_TEST = """size=$(cksum < reply.txt | cut -d' ' -f1)
echo "{\\"reward\\": 0.$size, \\"task\\": TASK}" > /logs/verifier/reward.json; sleep 0.5"""


def play_and_train_on_harbor(folder):
    """Harbor's tests need /tests and /logs, so this runs under a root of its own."""
    Path(folder, "root").mkdir()
    enter_scratch_root(Path(folder, "root"))
    for number in range(3):
        task = Path(folder, f".cache/harbor/made_up/task{number}")  # where a download would be
        for name in ("tests", "environment"):
            (task / name).mkdir(parents=True)
        (task / "task.toml").write_text('version = "1.0"\n')
        (task / "instruction.md").write_text(f"Write {number}.")
        (task / "tests/test.sh").write_text(HARBOR_TEST.replace("TASK", str(number)))
    give_agents_the_library()
    settings = {"taskset": {"id": "harbor", "dataset": "made/up"}, "agent": PLAIN_CHAT}
    episodes = play(AgentConfig("verifiers", args=settings), [{"task": n} for n in range(3)], ["ab"])
    for number, episode in enumerate(episodes):
        assert (episode.score, episode.metrics) == (0.2072780115, {"task": number}), episode.notes
        assert episode.tree[0]["content"] == f"Write {number}."
    train_one_step(folder, agent__fn="verifiers", agent__args=json.dumps(settings), reward__fn="null")


def test_a_harbor_task_completes_a_training_step(tmp_path):
    offline(".venv-verifiers", play_and_train_on_harbor, tmp_path)


def play_and_train_on_openenv(folder):
    give_agents_the_library()
    taskset = {"id": "openenv", "base_url": "http://127.0.0.1:8123", "resets": [{"topic": "cats"}]}
    settings = {"taskset": taskset, "player": PLAIN_CHAT}
    with subprocess.Popen(
        [ROOT / ".venv-verifiers/bin/python", PROGRAMS / "openenv_server.py", "8123"]
    ) as server:
        try:
            while server.poll() is None and socket.socket().connect_ex(("127.0.0.1", 8123)):
                time.sleep(0.2)
            (episode,) = play(AgentConfig("verifiers", args=settings), replies=["ab", '{"word": "c"}'])
            assert episode.score == pytest.approx(sum(b"ab") % 7 / 6 + ord("c") % 7 / 6), episode.notes
            assert "A word on cats?" in episode.tree[0]["content"] and len(episode.turns) == 2
            (episode,) = play(AgentConfig("verifiers", args=settings), replies=['{"other": 1}'])
            assert not episode.dropped and "no valid action" in str(episode.notes), episode.notes
            train_one_step(folder, agent__fn="verifiers", agent__args=json.dumps(settings), reward__fn="null")
        finally:
            server.terminate()


def test_an_openenv_environment_completes_a_training_step(tmp_path):
    offline(".venv-verifiers", play_and_train_on_openenv, tmp_path)
