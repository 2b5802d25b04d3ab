"""`RECIPE key=value ...`, which leaves each optimizer step's whole gradient in `run.dir`."""

import importlib
import os
import sys
from functools import partial
from pathlib import Path

import torch

import megarl
from tests.support.scenarios import record_gradients


def train_and_record(train, config):
    model = megarl.RewardModel if config.preference.trains == "reward_model" else megarl.Actor
    gradients, make = [], model.__init__

    def make_recording(actor, *arguments):
        make(actor, *arguments)
        record_gradients(actor, gradients)

    model.__init__ = make_recording
    train(config)
    torch.save(gradients, Path(config.run.dir, f"gradients-{os.environ['RANK']}.pt"))


if __name__ == "__main__":
    recipe = importlib.import_module(f"megarl.recipes.{sys.argv.pop(1)}.__main__")
    megarl.launch(partial(train_and_record, recipe.train), getattr(recipe, "DEFAULTS", ()))
