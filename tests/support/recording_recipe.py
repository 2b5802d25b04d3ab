"""The agent recipe, which leaves each optimizer step's whole gradient in `run.dir`."""

import os
from pathlib import Path

import torch

import megarl
from megarl.recipes.agent.__main__ import train
from tests.support.scenarios import record_gradients


def train_and_record(config):
    gradients, make = [], megarl.Actor.__init__

    def make_recording(actor, *arguments):
        make(actor, *arguments)
        record_gradients(actor, gradients)

    megarl.Actor.__init__ = make_recording
    train(config)
    torch.save(gradients, Path(config.run.dir, f"gradients-{os.environ['RANK']}.pt"))


if __name__ == "__main__":
    megarl.launch(train_and_record)
