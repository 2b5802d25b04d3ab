"""Runs a recipe again and again, killing it with SIGKILL at each given point in turn, and then to its end.

A point is the n-th call of a function from some step on.
Every try is a fork of this process, which has only imported.
"""

import importlib
import json
import os
import signal
import sys
from itertools import count

import megarl
import megarl.trainer.rollouts

PLACES = {
    "rollout": "megarl.engines.local.decoding.draw",
    "update": "megarl.kernels.torch_ops.softmax_gradient_",
    "sync": "megarl.resharding.transfer.view",
    "save": "megarl.compat.dist_checkpoint.serialise",
    "commit": "megarl.checkpoints.folders.sync",
    "log": "megarl.trainer.steps._is_due",
}


def arm(place, step, call):
    module, _, name = PLACES[place].rpartition(".")
    module = importlib.import_module(module)
    real, calls = getattr(module, name), count(1)

    begun, seed_step = [], megarl.trainer.steps.seed_step
    megarl.trainer.steps.seed_step = lambda seed, number: begun.append(number) or seed_step(seed, number)

    def deadly(*args, **kwargs):
        if max(begun, default=0) >= step and next(calls) == call:
            os.kill(os.getpid(), signal.SIGKILL)
        return real(*args, **kwargs)

    setattr(module, name, deadly)


if __name__ == "__main__":
    for recipe, points, arguments in json.loads(sys.argv[1]):
        train = importlib.import_module(f"megarl.recipes.{recipe}.__main__").train
        for point in [*points, None]:
            if not (child := os.fork()):
                if point:
                    arm(*point)
                train(megarl.load_config(arguments))
                os._exit(0)
            status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
            assert status == (-signal.SIGKILL if point else 0), (point, status)
