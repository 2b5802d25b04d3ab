"""On three ranks: two train at TP 2, and the third only generates, from the weights that they send it."""

import json
import sys
from pathlib import Path

import numpy as np
import torch

import megarl
from megarl.concurrency import run_to_end
from megarl.config.model import ModelConfig
from megarl.config.train import TrainConfig
from megarl.distributed.layout import Layout
from megarl.distributed.startup import open_job
from megarl.engines.local.engine import LocalEngine
from megarl.engines.protocol import Request, Sampling
from megarl.models.placement import megatron_placement, transformers_placement
from megarl.models.pretrained import Pretrained
from megarl.resharding.export import export_model
from megarl.resharding.transfer import ShardedWeights
from tests.support.batches import make_batch
from tests.support.oracle import random_rows

source, folder = Pretrained(sys.argv[1]), Path(sys.argv[2])
layout = Layout(2, tp=2, etp=2, sequence=True)
with open_job(3) as job:
    mesh, replicas = job.trainers(layout), job.replicas(range(2, 3), tp=1)
    assert (mesh is None) == (replicas is not None) == (job.rank == 2)
    if mesh:
        actor = megarl.Actor(source, ModelConfig(dtype="float32", layers="local"), TrainConfig(lr=0.01), mesh)
        actor.learn(make_batch(random_rows(0), mesh), megarl.Objective([lambda tokens: -tokens.logprobs]))
        weights = actor.weights(0.05)
        list(weights.stream(transformers_placement(source.architecture, [2]), lambda shards: {}))
        export_model(weights, source, folder / "hf", mesh)
    else:
        placement = megatron_placement(source.architecture, layout, te=False)
        weights = ShardedWeights(placement, {}, torch.float32, job, int(0.05 * 2**20))
        engine = LocalEngine(source, torch.float32, replicas)
        engine.start()
        engine.load(weights, version=1)
        reply = run_to_end(engine.generate(Request((0, 0), np.array([5, 6, 7]), 12, Sampling(1.0), seed=0)))
        (folder / "reply.json").write_text(json.dumps([reply.token_ids, reply.logprobs]))
