"""A request can be interrupted alone, and go on under new weights, on both engines."""

import asyncio
from contextlib import closing
from dataclasses import replace
from unittest.mock import patch

import numpy as np
import pytest
import torch

import megarl
from megarl.concurrency import run_to_end
from megarl.config.engine import EngineConfig
from megarl.config.model import ModelConfig
from megarl.config.train import TrainConfig
from megarl.engines.local.engine import LocalEngine
from megarl.engines.protocol import Request, Sampling
from megarl.engines.sglang.engine import SGLangEngine
from megarl.models.pretrained import Pretrained
from megarl.rollout.runner import complete
from tests.support import oracle
from tests.support.running import FORKED_SGLANG
from tests.support.tiny import make_model

LENGTH = 60


def logprobs_under(folder, request, completion):
    row = oracle.make_row(0, 0, request.prompt.tolist(), list(completion.token_ids), 0)
    return pytest.approx(oracle.token_scores(oracle.load_model(folder), row, 0.1)[0].tolist(), abs=1e-3)


@pytest.mark.parametrize("kind", ["local", pytest.param("sglang", marks=pytest.mark.slow)])
def test_one_request_of_two_is_interrupted_and_outlives_its_weights(
    mesh, replicas, tmp_path, monkeypatch, kind
):
    monkeypatch.setenv("PYTHONPATH", FORKED_SGLANG["PYTHONPATH"])
    # At this temperature neither model reaches a stop token.
    old, new = (make_model(tmp_path / str(n), "llama", seed=n) for n in (0, 1))
    source, model = Pretrained(str(old)), ModelConfig(dtype="float32", layers="local")
    actors = [megarl.Actor(Pretrained(str(folder)), model, TrainConfig(), mesh) for folder in (old, new)]
    engine = LocalEngine(source, torch.float32, replicas)
    if kind == "sglang":
        engine = SGLangEngine(source, "float32", EngineConfig(max_context=256), tmp_path, replicas)
    long = Request((0, 0), np.array([5, 6, 7]), LENGTH, Sampling(0.1), seed=0)
    short, middling = (replace(long, order=(n, 0), max_new_tokens=size) for n, size in ((1, 5), (2, 12)))

    async def interrupt_after_the_short_one(start):
        running = asyncio.gather(start(long), engine.generate(middling))
        await asyncio.ensure_future(engine.generate(short))
        await engine.interrupt(long)
        await engine.interrupt(short)  # which has ended
        return await running

    with closing(engine):
        engine.start()
        engine.load(actors[0].weights(1), 0)
        first, bystander = run_to_end(interrupt_after_the_short_one(engine.generate))
        assert first.interrupted and 0 < len(first.token_ids) < LENGTH
        assert not bystander.interrupted and len(bystander.token_ids) == 12
        assert first.logprobs == logprobs_under(old, long, first)

        engine.load(actors[1].weights(1), 1)
        resumed = replace(long, prompt=np.append(long.prompt, first.token_ids), max_new_tokens=10)
        rest = run_to_end(engine.generate(resumed))
        assert rest.logprobs == logprobs_under(new, resumed, rest)

        whole, _ = run_to_end(interrupt_after_the_short_one(lambda request: complete(engine, request)))
        assert len(whole.token_ids) == LENGTH and not whole.interrupted
        assert whole.logprobs == logprobs_under(new, long, whole)


def test_turns_that_return_together_are_prefilled_a_few_at_a_time(models, mesh, replicas, monkeypatch):
    monkeypatch.setattr("megarl.engines.local.engine.PREFILL_TOKENS", 25)
    source = Pretrained(str(models["llama"]))
    actor = megarl.Actor(source, ModelConfig(dtype="float32", layers="local"), TrainConfig(), mesh)
    engine = LocalEngine(source, torch.float32, replicas, lockstep=False)
    prompts = [
        np.arange(start, start + size) for start, size in [(5, 10), (5, 10), (6, 10), (7, 30), (8, 10)]
    ]
    requests = [Request((n, 0), prompt, 3, Sampling(0.1), seed=n) for n, prompt in enumerate(prompts)]

    async def generate_all():
        return await asyncio.gather(*map(engine.generate, requests))

    with closing(engine):
        engine.start()
        engine.load(actor.weights(1), 0)
        with patch.object(engine.decoder, "start", wraps=engine.decoder.start) as start:
            completions = run_to_end(generate_all())
    assert [len(call.args[0]) for call in start.call_args_list] == [3, 1, 1]
    for request, completion in zip(requests, completions, strict=True):
        assert completion.logprobs == logprobs_under(models["llama"], request, completion)
