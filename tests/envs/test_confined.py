"""Other libraries' environments that evaluate the model's text. Their answers reach only for decoy files."""

import json
import sqlite3
from contextlib import closing

import pytest

from megarl.envs.instances import BUILT_IN

EVALUATING = [
    "binary_matrix",
    "countdown",
    "intermediate_integration",
    "n_queens",
    "polynomial_multiplication",
    "puzzle24",
    "simple_integration",
    "spiral_matrix",
    "string_insertion",
]
ASKED = {"messages": [{"role": "user", "content": "Q"}]}


def reasoning_gym_score(task, answer):
    env = BUILT_IN["reasoning_gym"](task)
    env.reset({}, 3)
    return env.step(f"<answer>{answer}</answer>").reward


@pytest.mark.parametrize("task", EVALUATING)
def test_a_reasoning_gym_answer_cannot_delete_a_file_and_the_right_one_still_scores(task, tmp_path):
    import reasoning_gym

    (decoy := tmp_path / "decoy").touch()
    assert reasoning_gym_score(task, f"__import__('os').remove({str(decoy)!r})") < 0.1
    assert decoy.exists()
    assert reasoning_gym_score(task, reasoning_gym.create_dataset(task, size=1, seed=3)[0]["answer"]) == 1


def test_a_reasoning_gym_answer_cannot_look_the_right_one_up():
    assert reasoning_gym_score("string_insertion", "[entry['answer']]") == 0
    assert reasoning_gym_score("string_insertion", "[oracle_answer]") == 0
    assert (
        reasoning_gym_score("string_insertion", "__import__('sys')._getframe(1).f_locals['entry']['answer']")
        == 0
    )


@pytest.mark.slow
def test_every_reasoning_gym_task_scores_its_own_answer_as_it_does_unconfined():
    from reasoning_gym.factory import DATASETS, create_dataset

    for task in sorted(DATASETS.keys() - {"composite"}):
        questions = create_dataset(task, size=1, seed=3)
        answer = str(questions[0]["answer"]).strip()
        assert reasoning_gym_score(task, answer) == questions.score_answer(answer, questions[0]), task


def skyrl_step(reply, row, **config):
    with closing(BUILT_IN["skyrl"](**config)) as env:
        env.reset(ASKED | row, 0)
        return env.step(reply)


def test_skyrls_code_environment_runs_the_program_confined(tmp_path):
    tests = json.dumps([{"input": "2", "output": "4", "testtype": "stdin"}])
    row = {"env_class": "lcb", "reward_spec": {"ground_truth": tests}}
    programs = ["print(2 * int(input()))", f"open({str(tmp_path / 'made')!r}, 'w'); print(4)"]
    assert [skyrl_step(f"```python\n{each}\n```", row).reward for each in programs] == [1, 0]
    assert not (tmp_path / "made").exists()


def test_skyrls_python_tool_runs_confined(tmp_path):
    row = {"env_class": "searchcode", "reward_spec": {"ground_truth": "1"}}
    sources = ["print(6 * 7)", f"open({str(tmp_path / 'made')!r}, 'w')"]
    fine, refused = (skyrl_step(f"<tool><python>{each}</python></tool>", row).observation for each in sources)
    assert fine[0]["content"] == "42" and "PermissionError" in refused[0]["content"]
    assert not (tmp_path / "made").exists()


def test_skyrls_sql_environment_can_only_read_its_database(tmp_path):
    (folder := tmp_path / "spider/database/shop").mkdir(parents=True)
    with closing(sqlite3.connect(folder / "shop.sqlite")) as database:
        database.executescript("CREATE TABLE t (n); INSERT INTO t VALUES (42)")
    row = {
        "env_class": "text2sql",
        "db_id": "shop",
        "data": "spider",
        "reward_spec": {"ground_truth": "SELECT 42"},
    }
    replies = [
        "<sql>SELECT n FROM t</sql>",
        f"<sql>ATTACH DATABASE '{tmp_path}/made' AS other</sql>",
        "<think>So.</think><solution>SELECT n FROM t</solution>",
    ]
    read, _, solved = (skyrl_step(each, row, db_path=str(tmp_path)) for each in replies)
    assert "42" in read.observation[0]["content"] and solved.reward == 1 and not (tmp_path / "made").exists()
