import dataclasses
import re

import pytest

from megarl import UserError, load_config
from megarl.config.loading import dump_config

REQUIRED = ["model.path=m", "data.train=a.jsonl", "reward.fn=r.py:f"]


def test_later_arguments_win_over_earlier_ones_and_over_yaml(tmp_path):
    (path := tmp_path / "a=b.yaml").write_text("train: {lr: 1e-4, steps: 3}\nrollout.group_size: 4\neval:\n")
    config = load_config([str(path), *REQUIRED, "train.steps=5", "train.steps=7"])
    assert (config.train.lr, config.train.steps, config.rollout.group_size) == (1e-4, 7, 4)


@pytest.mark.parametrize(
    ("text", "files"),
    [
        ("a.jsonl", ["a.jsonl"]),
        ("[a.jsonl,b/*.parquet]", ["a.jsonl", "b/*.parquet"]),
        ("*.jsonl", ["*.jsonl"]),
    ],
)
def test_a_list_key_takes_one_value_or_several(text, files):
    assert load_config([*REQUIRED, f"data.train={text}"]).data.train == files


@pytest.mark.parametrize("text", ["007", "1e3", "no", "runs/lr=1e-6", "a: b", "{x}"])
def test_text_stays_as_it_was_typed(text):
    config = load_config([*REQUIRED, f"run.dir={text}"])
    assert config.run.dir == text


@pytest.mark.parametrize(
    ("text", "value"),
    [
        *((text, True) for text in ("true", "True", "1", "yes", "'true'", "${oc.env:SWITCH}")),
        *((text, False) for text in ("false", "0", "off", "${rollout.save}")),
        ("selective", "selective"),
    ],
)
def test_recomputation_is_a_switch_in_any_spelling_or_selective(tmp_path, monkeypatch, text, value):
    monkeypatch.setenv("SWITCH", "true")
    (path := tmp_path / "job.yaml").write_text(f"train:\n  recompute: {text}\n")
    config = load_config([*REQUIRED, f"train.recompute={text}"])
    (stored := tmp_path / "config.yaml").write_text(dump_config(config))
    for each in (config, load_config([*REQUIRED, str(path)]), load_config([str(stored)])):
        assert each.train.recompute == value and type(each.train.recompute) is type(value)


def test_a_dumped_configuration_loads_as_itself(tmp_path):
    config = load_config(
        [*REQUIRED, "train.lr=1e-7", "run.dir=007", "data.eval=[a,b]", r"data.prompt_key=\${x}"]
    )
    (path := tmp_path / "config.yaml").write_text(dump_config(config))
    assert dataclasses.asdict(load_config([str(path)])) == dataclasses.asdict(config)


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("rollout.group_sise=4", "unknown key rollout.group_sise; did you mean rollout.group_size?"),
        ("trian.lr=1", "did you mean train.lr?"),
        ("train.kl_coef=1", "did you mean algorithm.kl_coef?"),
        ("--train.lr=1", "did you mean train.lr?"),
        ("train=3", "train is a section"),
        ("train.steps=many", "train.steps must be an integer, not 'many'"),
        ("train.steps=2.5", "train.steps must be an integer, not 2.5"),
        ("train.steps=true", "train.steps must be an integer"),
        ("train.lr=null", "train.lr must be a number"),
        ("train.lr=.nan", "train.lr must be 0 or more"),
        ("train.lr=[1", "train.lr: cannot read the value"),
        ("rollout.save=maybe", "rollout.save must be true or false"),
        ("train.recompute=full", "train.recompute must be one of true, false, selective, not 'full'"),
        ("train.recompute=null", "train.recompute must be true, false or"),
        ("train.recompute=[true]", "train.recompute must be true, false or"),
        ("parallel.dispatcher=flex", "must be one of auto, alltoall, deepep"),
        ("rollout.temperature=0", "rollout.temperature must be above 0"),
        ("rollout.engine=vllm", "must be one of auto, sglang, local"),
        ("rollout.top_p=0", "rollout.top_p must be above 0 and at most 1"),
        ("rollout.top_k=4097", "rollout.top_k must be from 2 to 4096"),
        ("rollout.top_k=1", "1 leaves no gradient"),
        ("rollout.top_k=-1", "or null, not -1"),
        ("rollout.stop=[a,'']", "rollout.stop must be a list of strings that are not empty"),
        ("rollout.min_p=0.1", "rollout.min_p is not supported"),
        ("train.prompts_per_update=3", "must divide rollout.prompts_per_step=8"),
        ("run.dir=${nowhere}", "run.dir"),
        ("model.path=", "model.path is required"),
        ("data.train=null", "data.train is required"),
        ("reward.fn=null", "reward.fn is required"),
        ("eval.pass_at=[1,2]", "k must be from 1 to eval.group_size=1, not 2"),
        ("reward.on_failure=zero", "must be a number or one of drop"),
        ("env.on_limit=.inf", "must be a number or one of floor"),
        ("data.weights=[1,2]", "data.weights must be 1 numbers"),
        ("train.steps=0", "it needs data.eval"),
        ("checkpoint.best=eval/mean", "needs data.eval"),
        ("missing.yaml", "no such configuration file: missing.yaml"),
        ("train.lr", "expected CONFIG.yaml or key=value"),
    ],
)
def test_a_mistake_is_refused_with_its_cause(argument, message):
    with pytest.raises(UserError) as refusal:
        load_config([*REQUIRED, argument])
    assert message in str(refusal.value)


@pytest.mark.parametrize(("text", "message"), [("train: [", "not valid YAML"), ("- a", "must hold sections")])
def test_a_broken_yaml_file_is_named(tmp_path, text, message):
    (path := tmp_path / "bad.yaml").write_text(text)
    with pytest.raises(UserError, match=f"bad.yaml.* {message}"):
        load_config([str(path)])


def test_text_in_yaml_stays_as_it_was_typed_whatever_the_files_case(tmp_path, caplog):
    text = (
        "run: {dir: 1.10}\ndata:\n  eval: [007, 1e3]\n  prompt_key: no  # a remark\ntrain.lr: 1e-4 ### fine\n"
    )
    (path := tmp_path / "RUN.YAML").write_text(text + "reward.on_failure: -1\n")
    config = load_config([str(path), *REQUIRED])
    assert (config.run.dir, config.data.eval, config.data.prompt_key) == ("1.10", ["007", "1e3"], "no")
    assert (config.train.lr, config.reward.on_failure, caplog.text) == (1e-4, "-1", "")


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (r'"Use \boxed{}"', r"reads the start of \boxed as a control"),
        (r'"Use \text{a}"', r"reads the start of \text as a control"),
        ("End with #### and the number", "takes '#### and the number' for a comment"),
        ("Finish ####", "takes '####' for a comment"),
    ],
)
def test_text_that_yaml_would_change_is_refused(tmp_path, value, message):
    (path := tmp_path / "run.yaml").write_text(f"data:\n  system_prompt: {value}\n")
    with pytest.raises(UserError, match=f"data.system_prompt, YAML {re.escape(message)}"):
        load_config([str(path), *REQUIRED])


@pytest.mark.parametrize(
    ("value", "text"),
    [
        (r"'Use \boxed{} and ####'", r"Use \boxed{} and ####"),
        (r'"Use \\boxed{}\nand stop"', "Use \\boxed{}\nand stop"),
        ("Be brief  # a remark", "Be brief"),
    ],
)
def test_text_that_is_quoted_rightly_stays(tmp_path, value, text):
    (path := tmp_path / "run.yaml").write_text(f"data:\n  system_prompt: {value}\n")
    assert load_config([str(path), *REQUIRED]).data.system_prompt == text


def test_the_words_of_a_command_stay_as_they_were_typed(tmp_path):
    words = '[prog,3.10,off,007,"a b"]'
    (path := tmp_path / "run.yaml").write_text(f"agent:\n  command: {words}\n")
    config = load_config([*REQUIRED, f"agent.command={words}"])
    (stored := tmp_path / "config.yaml").write_text(dump_config(config))
    for each in (config, load_config([*REQUIRED, str(path)]), load_config([str(stored)])):
        assert each.agent.command == ["prog", "3.10", "off", "007", "a b"]


@pytest.mark.parametrize(("typed", "value"), [("auto", "auto"), ("0.7", 0.7), ("1", 1.0), ("'0.5'", 0.5)])
def test_the_memory_fraction_is_a_number_or_auto(typed, value):
    keys = ["model.path=m", "data.train=t", "reward.fn=r", f"rollout.memory_fraction={typed}"]
    assert repr(load_config(keys).rollout.memory_fraction) == repr(value)
