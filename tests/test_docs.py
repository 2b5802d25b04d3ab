import os
import re
import runpy
import shlex
import sys

import pytest

from megarl import Algorithm, Config, Run
from megarl.cli.main import main
from megarl.config.keys import walk
from tests.support.running import ROOT, read_metrics, run, small_job, train_here, write_jsonl

PAGES = [ROOT / "README.md", *ROOT.glob("docs/*.md"), *ROOT.glob("recipes/*/README.md")]


@pytest.mark.parametrize(("page", "tool"), [("configuration", "config_reference"), ("api", "api_reference")])
def test_a_generated_page_is_up_to_date(page, tool, capsys):
    runpy.run_path(str(ROOT / f"tools/{tool}.py"), run_name="__main__")
    assert (ROOT / f"docs/{page}.md").read_text() == capsys.readouterr().out


def test_the_family_that_the_manual_quotes_is_the_real_one():
    quoted = re.search(r"```python\n(ARCHITECTURE.*?)```", (ROOT / "docs/models.md").read_text(), re.DOTALL)[
        1
    ]
    assert quoted in (ROOT / "megarl/models/families/qwen3.py").read_text()


def test_the_docs_name_only_keys_and_pages_that_exist():
    keys = {name for name, _, _ in walk(Config())}
    keys |= {f"run.{name}" for name in dir(Run)} | {f"algorithm.{name}" for name in dir(Algorithm)}
    sections = "|".join({key.partition(".")[0] for key in keys})
    for page in PAGES:
        named = set(re.findall(rf"[` ]((?:{sections})\.[a-z_0-9]+)[`=]", page.read_text()))
        assert {
            name for name in named - keys if not name.endswith((".py", ".json", ".jsonl", ".safetensors"))
        } == set(), page
        assert not re.search(r"^[A-Z]+$", re.sub(r"(?s)```.*?```", "", page.read_text()), re.MULTILINE), page
        for link, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / link if link else page
            assert target.exists() and (not anchor or anchor in anchors_of(target)), (page, link, anchor)


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def example(page, folder):
    (path := folder / "example.py").write_text(
        re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)[0]
    )
    return path


@pytest.mark.parametrize(
    ("page", "plugins"),
    [
        ("README.md", {"reward.fn": "reward"}),
        ("docs/outputs.md", {"log.trajectories": "log"}),
        ("docs/data.md", {"data.sampler": "HardestFirst"}),
        ("docs/rewards.md", {"reward.fn": "reward", "reward.group_fn": "shortest"}),
        ("docs/multi-turn.md", {"env.cls": "Guess"}),
        ("docs/agents.md", {"agent.fn": "agent"}),
        ("docs/algorithms.md", {"algorithm.loss": "loss", "algorithm.estimator": "estimator"}),
    ],
)
def test_the_examples_train(models, tmp_path, page, plugins):
    named = {key: f"{example(page, tmp_path)}:{name}" for key, name in plugins.items()}
    limit = {"env.max_turns": 2} if "env.cls" in plugins else {}
    assert len(train_here(small_job(models["llama"], tmp_path) | limit | named)) == 2


def test_the_commands_for_your_own_task_run_as_the_readme_gives_them(models, tmp_path):
    example("README.md", tmp_path).rename(tmp_path / "reward.py")
    write_jsonl(tmp_path / "prompts.jsonl", [{"prompt": "What is 6 x 7?", "answer": "4"}])
    (block,) = re.findall(r"```bash\nsource .venv/bin/activate\n(.*?)```", PAGES[0].read_text(), re.DOTALL)
    script = re.sub(r"model\.path=\S+", f"model.path={models['llama']} train.steps=2", block)
    path = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
    run(["bash", "-ec", script], cwd=tmp_path, env=os.environ | {"PATH": path})
    assert (tmp_path / "runs/mine/report.html").is_file() and (tmp_path / "runs/mine/hf").is_dir()


def follow(page, models, tmp_path, monkeypatch):
    """With a tiny model in SmolLM2's place, and two steps."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr("signal.signal", lambda *arguments: None)
    blocks = re.findall(r"```(\w+)\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    for language, text in blocks:
        text = text.replace("path=HuggingFaceTB/SmolLM2-135M-Instruct", f"path={models['llama']}")
        if language == "jsonl":
            (tmp_path / "pairs.jsonl").write_text(text)
            continue
        if language != "bash":
            text = re.sub(r"path: \S+", f"path: {models['llama']}", text).replace("steps: 10", "steps: 2")
            (tmp_path / text.split()[1]).write_text(text)
            continue
        for program, *arguments in map(shlex.split, text.replace("\\\n", " ").splitlines()):
            if program == "megarl":
                assert main(arguments) == 0
            elif arguments[0] == "-m":
                monkeypatch.setattr(sys, "argv", arguments[1:])
                runpy.run_module(arguments[1], run_name="__main__")
            else:
                monkeypatch.setattr(sys, "argv", arguments)
                runpy.run_path(arguments[0], run_name="__main__")


@pytest.mark.filterwarnings("ignore:.*found in sys.modules")
def test_the_path_from_a_base_model_runs_as_it_is_written(models, tmp_path, monkeypatch, capsys):
    follow("docs/from-a-base-model.md", models, tmp_path, monkeypatch)
    assert (
        read_metrics("runs/warm")[-1]["actor/grad_norm"] > 0
        and "actor/kl" in read_metrics("runs/rewarded")[-1]
    )
    assert "{'role': 'assistant', 'content': " in capsys.readouterr().out


@pytest.mark.filterwarnings("ignore:.*found in sys.modules")
def test_the_tutorial_runs_as_it_is_written(models, tmp_path, monkeypatch):
    follow("docs/tutorial.md", models, tmp_path, monkeypatch)
    reward, environment, loop = (
        read_metrics(f"runs/{name}")[-1] for name in ("reward", "environment", "loop")
    )
    assert "reward/correct" in reward and (tmp_path / "runs/reward/report.html").is_file()
    assert environment["rollout/turns"] > 1 and environment["actor/grad_norm"] > 0
    assert 0 < loop["actor/chosen_share"] < 1 and loop["actor/grad_norm"] > 0
    pairs = read_metrics("runs/pairs")[-1]
    assert pairs["actor/worst_margin"] < pairs["actor/margin"]
