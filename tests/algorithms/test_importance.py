"""`algorithm.importance=auto` corrects wherever the engine may differ, and never twice."""

import pytest

import megarl
from megarl.trainer.inputs import open_source
from megarl.trainer.resolve import resolve, staleness_warning
from tests.support.published import describe
from tests.support.running import overrides, small_job

LOSSES = """
def weighted(tokens, config):
    return -(tokens.logprobs - tokens.rollout_logprobs).exp() * tokens.advantages

def masked(tokens, config):
    is_near = (tokens.logprobs - tokens.rollout_logprobs).abs() < 1
    return -tokens.advantages * tokens.logprobs * is_near

def penalised(tokens, config):
    ratio = (tokens.logprobs - tokens.old_logprobs).exp()
    return -ratio * tokens.advantages + 0.01 * (tokens.logprobs - tokens.rollout_logprobs) ** 2

wrapped = __import__("functools").partial(weighted)

def declared(tokens, config):
    return -tokens.advantages * tokens.logprobs
declared.has_importance_weight = True

def unknown(tokens, config):
    return tokens.columns["mine"]
"""


def resolved(model, folder, **changes):
    config = megarl.load_config(overrides(small_job(model, folder, **changes)))
    return resolve(config, open_source(config), 1, False)


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, "none"),
        (dict(model__dtype="bfloat16"), "truncate"),
        (dict(rollout__dtype="bfloat16"), "truncate"),
        (dict(rollout__max_staleness=1), "truncate"),
    ],
)
def test_it_truncates_under_rounding_and_staleness(models, tmp_path, changes, expected):
    assert resolved(models["llama"], tmp_path, **changes).algorithm.importance == expected


def test_it_truncates_where_sglang_is_known_to_compute_another_model(tmp_path):
    model = describe("zai-org/GLM-4.7-Flash", tmp_path / "model")
    config = resolved(model, tmp_path, rollout__engine="sglang", model__dtype="float32")
    assert config.algorithm.importance == "truncate"


@pytest.mark.parametrize(
    ("loss", "expected"),
    [
        ("weighted", "none"),
        ("declared", "none"),
        ("wrapped", "none"),
        ("masked", "truncate"),
        ("penalised", "truncate"),
    ],
)
def test_a_loss_that_divides_by_the_sampler_is_not_corrected_again(models, tmp_path, loss, expected):
    (tmp_path / "own.py").write_text(LOSSES)
    config = resolved(
        models["llama"], tmp_path, rollout__max_staleness=1, algorithm__loss=f"{tmp_path}/own.py:{loss}"
    )
    assert config.algorithm.importance == expected and not staleness_warning(config)


def test_a_loss_that_cannot_be_tried_must_say_what_it_does(models, tmp_path):
    (tmp_path / "own.py").write_text(LOSSES)
    with pytest.raises(megarl.UserError, match="has_importance_weight"):
        resolved(
            models["llama"], tmp_path, rollout__max_staleness=1, algorithm__loss=f"{tmp_path}/own.py:unknown"
        )
