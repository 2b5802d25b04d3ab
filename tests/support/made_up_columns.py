"""On several ranks: GRPO with an engine that reports two columns, of which megarl knows nothing.

Each value is a function of its token and that token's position, so whoever meets one can check it.
"""

import sys
from dataclasses import replace

import numpy as np
import torch

import megarl
from megarl.columns import Alignment, Column
from megarl.engines.local.engine import LocalEngine
from megarl.models.gpt import Stage
from megarl.recipes.grpo.__main__ import train

WEIGHT = Column("weight", "float32", (2,))
TAG = Column("tag", "int16", (2,), Alignment.INPUT)
generate, forward = LocalEngine.generate, Stage.forward


def weight_of(label, position):
    return label % 7 - 3 + position / 10


def loss(tokens, config):
    label, position = tokens.columns["weight"].T
    return -weight_of(label, position) * tokens.logprobs


async def generate_with_columns(engine, request):
    completion = await generate(engine, request)
    tokens = np.append(request.prompt, completion.token_ids)
    pairs = np.stack([tokens, np.arange(len(tokens))], 1)
    columns = {WEIGHT: pairs[len(request.prompt) :].astype("float32"), TAG: (pairs[:-1] + 1).astype("int16")}
    return replace(completion, columns=columns)


def checked_forward(stage, trees, *others):
    tags = trees.columns["tag"]
    real = tags[:, 0] > 0  # the rest is padding
    assert torch.equal(tags[real], torch.stack([trees.input_ids, trees.positions], 1)[real].short() + 1)
    assert not trees.input_ids[~real].any()
    print(f"checked {int(real.sum())} tags, branched={trees.branched}", flush=True)
    return forward(stage, trees, *others)


if __name__ == "__main__":
    LocalEngine.generate, Stage.forward = generate_with_columns, checked_forward
    train(megarl.load_config([*sys.argv[1:], "algorithm.loss=tests.support.made_up_columns:loss"]))
