"""A request can be interrupted alone, and go on under new weights, on both engines."""

import asyncio
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest
import torch

import megarl
from megarl.concurrency import run_to_end
from megarl.engines.config import EngineConfig
from megarl.engines.local.engine import LocalEngine
from megarl.engines.protocol import Request, Sampling
from megarl.engines.sglang.engine import SGLangEngine
from megarl.models.config import ModelConfig
from megarl.models.pretrained import Pretrained
from megarl.rollout.runner import complete
from megarl.workers.config import TrainConfig
from tests.support import oracle
from tests.support.running import FORKED_SGLANG
from tests.support.tiny import make_model

LENGTH = 60


def logprobs_under(folder, request, completion):
    row = oracle.make_row(0, 0, request.prompt.tolist(), list(completion.token_ids), 0)
    return pytest.approx(oracle.token_scores(oracle.load_model(folder), row, 0.1)[0].tolist(), abs=1e-3)


@pytest.mark.parametrize("kind", ["local", "sglang"])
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
