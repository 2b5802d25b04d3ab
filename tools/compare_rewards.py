"""Prints what TRL's or verl's own calling code gives for the reward functions that the tests port.

    .venv-trl/bin/python -m tools.compare_rewards trl
    .venv-verl/bin/python -m tools.compare_rewards verl

`tests/rewards/test_ported.py` holds the results, and expects the same of megarl.
"""

import asyncio
import json
import runpy
import sys
import threading
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch

REPLIES = ["<a>42</a>", "41", "it is 42", "<a>7</a>!"]
# By its path, as verl installs a package named `tests`.
FUNCTIONS = SimpleNamespace(
    **runpy.run_path(str(Path(__file__).parents[1] / "tests/support/ported_rewards.py"))
)


def through_trl() -> dict[str, list[float]]:
    from accelerate import Accelerator
    from trl import GRPOTrainer

    functions = [FUNCTIONS.trl_format, FUNCTIONS.trl_rank, FUNCTIONS.trl_curriculum]
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    trainer = SimpleNamespace(
        accelerator=Accelerator(cpu=True),
        args=SimpleNamespace(report_to=[]),
        async_loop=loop,
        environments=None,
        reward_funcs=functions,
        reward_func_names=[function.__name__ for function in functions],
        reward_processing_classes=[None] * 3,
        state=SimpleNamespace(global_step=5, max_steps=10),
        _log_completion_extra=None,
        _log_metric=None,
    )
    prompts = [[{"role": "user", "content": "q"}]] * len(REPLIES)
    rows = [{"prompt": prompt, "ground_truth": "42"} for prompt in prompts]
    completions = [[{"role": "assistant", "content": reply}] for reply in REPLIES]
    ids = [[0] * (len(reply) + 1) for reply in REPLIES]
    scores = GRPOTrainer._calculate_rewards(trainer, rows, prompts, completions, ids)
    return dict(zip(trainer.reward_func_names, scores.T.tolist(), strict=True))


def through_verl() -> dict[str, list[float]]:
    from verl import DataProto
    from verl.workers.reward_manager.batch import BatchRewardManager
    from verl.workers.reward_manager.naive import NaiveRewardManager

    count, width = len(REPLIES), max(map(len, REPLIES))
    responses = torch.tensor([list(reply.encode().ljust(width, b"\0")) for reply in REPLIES])
    prompts = torch.full((count, 1), ord("q"))
    columns = {"data_source": "gsm8k", "reward_model": {"ground_truth": "42"}, "extra_info": {"level": 2}}
    data = DataProto.from_dict(
        {
            "prompts": prompts,
            "responses": responses,
            "attention_mask": (torch.cat([prompts, responses], 1) > 0).long(),
        },
        {name: np.array([value] * count, object) for name, value in columns.items()},
    )
    tokenizer = SimpleNamespace(decode=lambda ids, **options: bytes(ids.tolist()).decode())
    managers = {
        "verl_single": NaiveRewardManager(tokenizer, 0, partial(FUNCTIONS.verl_single, format_score=0.125)),
        "verl_batch": BatchRewardManager(tokenizer, 0, FUNCTIONS.verl_batch, format_score=0.125),
    }
    return {name: manager(data).sum(1).tolist() for name, manager in managers.items()}


if __name__ == "__main__":
    print(json.dumps({"trl": through_trl, "verl": through_verl}[sys.argv[1]]()))
