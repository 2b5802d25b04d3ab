"""Training under a schema, against an oracle that finds the allowed tokens with a regular expression."""

import json
import os
import shutil
from itertools import groupby

import jsonschema
import pytest
import regex
import torch

from megarl.chat.template import Chat
from tests.agents.test_training import agent_job
from tests.support import kept_oracle, oracle, tiny
from tests.support.agent_programs.on_sdks import VERDICT
from tests.support.forking import run_ranks
from tests.support.running import FORKED_SGLANG, overrides, read_metrics, train_here

slow = pytest.mark.slow
TEXTS = [Chat(tiny.make_tokenizer()).decode([token]) for token in range(len(tiny.make_tokenizer()))]
PIECES = [r"\{", '"w"', ":", '"(ab|cab|b)"', ",", '"n"', ":", "([7-9]|[12][0-9])", r"\}"]
VALID = regex.compile("[ \n]{0,2}" + "[ \n]{0,40}".join(PIECES))


def allowed_after(text):
    if VALID.fullmatch(text):
        return [tiny.EOS]
    return [token for token, piece in enumerate(TEXTS) if VALID.fullmatch(text + piece, partial=True)]


def with_oracles_masks(row):
    """The row with the tokens that the oracle allows in its second turn, and all tokens in the others."""
    runs = [(is_trained, list(labels)) for is_trained, labels in groupby(row["labels"], (-100).__ne__)]
    constrained = [labels for is_trained, labels in runs if is_trained][1]
    masks = []
    for _, labels in runs:
        for place in range(len(labels)):
            before = "".join(TEXTS[token] for token in labels[:place]) if labels is constrained else None
            masks.append(list(range(tiny.VOCAB)) if before is None else allowed_after(before))
    if constrained[-1] == tiny.EOS:
        jsonschema.validate(json.loads("".join(TEXTS[token] for token in constrained[:-1])), VERDICT)
    return row | {"kept_tokens": masks, "is_finished": constrained[-1] == tiny.EOS}


@pytest.fixture
def model(models, tmp_path):
    """With only the template's own stop token, an episode's turns are one sample."""
    folder = shutil.copytree(models["llama"], tmp_path / "model")
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": tiny.EOS}))
    return folder


def schema_job(model, folder, **changes):
    settings = dict(train__steps=1, rollout__max_new_tokens=120, algorithm__entropy_coef=0.05)
    return agent_job(model, folder, "on_sdks.py:with_schema", **settings | changes)


@pytest.mark.parametrize(
    ("ranks", "changes"),
    [
        (1, {}),
        pytest.param(1, dict(rollout__engine="sglang"), marks=slow),
        pytest.param(2, dict(rollout__engine="sglang", rollout__tp=2, parallel__tp=2), marks=slow),
        pytest.param(4, dict(parallel__tp=2, parallel__pp=2), marks=slow),
        pytest.param(4, dict(parallel__cp=2, train__micro_batch_tokens=64), marks=slow),
        pytest.param(1, dict(algorithm__loss="centered", rollout__top_logprobs=3), marks=slow),
    ],
)
def test_the_gradient_is_that_of_an_oracle_that_masks_the_same_tokens(model, tmp_path, ranks, changes):
    settings = schema_job(model, tmp_path, **changes)
    arguments = ["tests.support.recording_recipe", "agent", *overrides(settings)]
    run_ranks(ranks, *arguments, env=os.environ | FORKED_SGLANG)
    saved = kept_oracle.read_rows(tmp_path / "run")
    rows = list(map(with_oracles_masks, saved))
    assert len(rows) == 8 and sum(row["is_finished"] for row in rows) >= 6
    loaded = oracle.load_model(model)
    for row in rows:
        sampled = torch.tensor(kept_oracle.trained(row, "rollout_logprobs"))
        assert (kept_oracle.scores(loaded, row, 0.8)[0] - sampled).abs().max() < 1e-4
    expected = kept_oracle.gradient(model, rows, 0.8, entropy=0.05)
    unmasked = [row | {"kept_tokens": [list(range(tiny.VOCAB))] * len(row["labels"])} for row in rows]
    for rank in range(ranks):
        (gradient,) = torch.load(tmp_path / f"run/gradients-{rank}.pt")
        assert oracle.worst_error(gradient, expected) < (1e-5, "")
    assert oracle.worst_error(gradient, kept_oracle.gradient(model, unmasked, 0.8, entropy=0.05))[0] > 0.1


@slow
def test_a_replay_follows_the_saved_masks_with_a_reference_and_a_teacher(model, models, tmp_path):
    changes = dict(train__steps=2, algorithm__kl_coef=0.1, teacher__path=models["qwen2"], teacher__top_k=4)
    settings = schema_job(model, tmp_path / "live", **changes)
    live = train_here(settings, "agent")
    again = {"run.dir": tmp_path / "again", "rollout.replay": settings["run.dir"] / "rollouts"}
    replayed = train_here(settings | again, "agent")
    assert [step["actor/grad_norm"] for step in replayed] == [step["actor/grad_norm"] for step in live]


@slow
@pytest.mark.parametrize("engine", ["local", "sglang"])
def test_replies_stay_valid_under_top_k_across_weight_syncs_and_in_evaluation(model, tmp_path, engine):
    changes = dict(rollout__engine=engine, rollout__max_staleness=2, train__steps=5, rollout__top_k=3)
    settings = schema_job(model, tmp_path, data__eval=tmp_path / "prompts.jsonl", **changes)
    run_ranks(1, "megarl.recipes.agent", *overrides(settings), env=os.environ | FORKED_SGLANG)
    for step in range(1, 6):
        for row in kept_oracle.read_rows(tmp_path / "run", step):
            masks = kept_oracle.trained(with_oracles_masks(row), "kept_tokens")
            for kept, mask in zip(kept_oracle.trained(row, "kept_tokens"), masks, strict=True):
                assert set(kept) <= set(mask) and len(kept) == min(3, len(mask))
    assert read_metrics(tmp_path / "run")[-1]["eval/scored"] == 1
