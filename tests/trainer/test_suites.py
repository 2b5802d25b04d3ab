"""`eval.suites`: benchmarks with their own data, rewards, players and sampling."""

import json

import pytest

import megarl
from megarl.cli.main import main
from megarl.config.loading import suite_config
from tests.supervised.test_runs import chats, sft_job
from tests.support.forking import run_ranks
from tests.support.running import ROOT, overrides, read_metrics, small_job, train_here, write_jsonl

ENV = f"{ROOT}/tests/support/envs.py:Uneven"


def suites_in(folder):
    """Each suite's keys, beside the keys of a run that evaluates the same alone."""
    folder.mkdir(exist_ok=True)
    (folder / "odd.py").write_text("def odd(response):\n    return len(response) % 2\n")
    rows = write_jsonl(
        folder / "other.jsonl", [{"task": f"why {n}?", "prompt": "go", "answer": n} for n in range(5)]
    )
    sampled = {
        "temperature": 1.0,
        "group_size": 3,
        "max_new_tokens": 40,
        "max_prompts": 4,
        "reward_fn": f"{folder}/odd.py:odd",
    }
    return {
        "odd": (
            {"data": rows, "prompt_key": "task", **sampled},
            {"data.eval": rows, "data.prompt_key": "task"}
            | {f"eval.{key}": value for key, value in sampled.items()},
        ),
        "game": (
            {"data": rows, "env.cls": ENV, "reward.fn": "null", "every": 1},
            {"data.eval": rows, "env.cls": ENV, "reward.fn": "null"},
        ),
    }


def as_keys(suites):
    return {
        f"eval.suites.{name}.{key}": value for name, (own, _) in suites.items() for key, value in own.items()
    }


def under(prefix, metrics):
    return {name.removeprefix(prefix): value for name, value in metrics.items() if name.startswith(prefix)}


def test_suites_equal_separate_evaluations_and_one_picks_the_best_model(models, tmp_path, capsys):
    suites = suites_in(tmp_path)
    settings = small_job(models["llama"], tmp_path, checkpoint__best="eval/odd/mean", eval__max_prompts=2)
    settings |= as_keys(suites) | {"data.eval": settings["data.train"]}
    first, middle, last = train_here(settings)
    for name, (_, alone) in suites.items():
        evaluation = (
            small_job(tmp_path / "run/hf", tmp_path / name, train__steps=0, eval__max_prompts=2) | alone
        )
        assert under(f"eval/{name}/", last) == under("eval/", train_here(evaluation)[0])
    assert (last["eval/prompts"], last["eval/odd/prompts"], last["eval/game/prompts"]) == (2, 4, 2)
    assert "eval/game/mean" in middle and "eval/odd/mean" not in middle and "eval/mean" not in middle
    assert "eval/odd/pass@3" in last and "eval/pass@1" not in last  # the training reward is continuous
    best = json.loads((tmp_path / "run/best/best.json").read_text())
    assert best["value"] == max(first["eval/odd/mean"], last["eval/odd/mean"])
    assert (tmp_path / "run/trajectories/eval-odd_000002.csv").is_file()
    assert main(["check", "grpo", *overrides(settings), "--gpus", "0"]) == 0
    printed = capsys.readouterr().out
    assert "The suite game:" in printed and f"eval/odd {last['eval/odd/mean']:.3f}" in printed


def test_a_continuous_reward_has_a_pass_rate_if_that_is_asked_for(models, tmp_path):
    settings = small_job(models["llama"], tmp_path, train__steps=0, eval__pass_at="[1]")
    assert 0 < train_here(settings | {"data.eval": settings["data.train"]})[0]["eval/pass@1"] < 1


@pytest.mark.slow
def test_suites_run_alone_and_on_ranks_that_only_generate(models, tmp_path):
    suites, changes = as_keys(suites_in(tmp_path)), dict(rollout__ranks=1, rollout__max_staleness=1)
    run_ranks(2, "megarl.recipes.grpo", *overrides(small_job(models["llama"], tmp_path, **changes) | suites))
    (alone,) = train_here(small_job(models["llama"], tmp_path / "alone", train__steps=0) | suites)
    assert under("eval/odd", read_metrics(tmp_path / "run")[0]) == under("eval/odd", alone) != {}
    assert (tmp_path / "run/trajectories/eval-game_000001.csv").is_file()


def test_a_supervised_run_has_suites_too(models, tmp_path):
    rows = write_jsonl(tmp_path / "held.jsonl", chats(3))
    last = train_here(
        sft_job(models["llama"], tmp_path, chats(4), data__eval=rows, eval__suites__same__data=rows), "sft"
    )[-1]
    assert last["eval/same/loss"] == last["eval/loss"]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"a.temperature": 1}, "eval.suites.a: a suite needs `data`"),
        ({"a.data": "x", "a.temprature": 1}, "eval.suites.a: unknown key .* did you mean eval.temperature"),
        ({"a.data": "x", "a.group_size": 0}, "eval.suites.a: eval.group_size must be"),
        ({"source.data": "x"}, "is not dropped, env or source"),
        ({"a.data": "missing.jsonl"}, "eval.suites.a: .*missing.jsonl"),
    ],
)
def test_a_mistake_in_a_suite_names_the_suite(models, tmp_path, settings, message):
    with pytest.raises(megarl.UserError, match=message):
        train_here(
            small_job(models["llama"], tmp_path)
            | {f"eval.suites.{key}": value for key, value in settings.items()}
        )


def test_a_suite_changes_the_runs_environment_or_replaces_it_and_has_its_own_reward():
    run = ["model.path=m", "env.cls=e", "env.args.size=3", "eval.reward_fn=math", "eval.pass_fn=math"]
    suites = [
        "a.env.args.level=2",
        "a.prompt_template={prompt} Go: now",
        "b.agent.fn=f",
        "c.env=null",
        "c.reward.fn=format",
    ]
    config = megarl.load_config(
        [*run, *(f"eval.suites.{each}" for each in (*suites, "a.data=x", "b.data=x", "c.data=x"))]
    )
    a, b, c = (suite_config(config, name) for name in "abc")
    assert (a.env.cls, a.env.args, a.data.prompt_template) == (
        "e",
        {"size": 3, "level": 2},
        "{prompt} Go: now",
    )
    assert (b.env.cls, b.agent.fn, b.eval.reward_fn) == (None, "f", ["math"])
    assert (c.is_interactive, c.reward.fn, c.eval.reward_fn, c.eval.pass_fn) == (False, ["format"], [], None)


@pytest.mark.slow
def test_a_suites_agents_may_wait_for_each_other(models, tmp_path):
    def agent(row, endpoint):
        import filelock
        import openai

        with filelock.FileLock(tmp_path / "lock"):
            client = openai.OpenAI(base_url=endpoint.base_url, api_key=endpoint.api_key)
            client.chat.completions.create(model="m", messages=row["messages"])
        return 1

    settings = small_job(models["llama"], tmp_path, train__steps=0)
    suite = {"data": settings["data.train"], "max_prompts": 3, "agent": {"fn": agent, "timeout": 20}}
    (metrics,) = read_metrics(megarl.train("grpo", settings, {"eval.suites.locked": suite}))
    assert (metrics["eval/locked/mean"], metrics["eval/locked/scored"]) == (1, 1)
    assert "it took over" not in (tmp_path / "run/trajectories/eval-locked_000000.csv").read_text()
