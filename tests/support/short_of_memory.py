"""On several ranks: devices that run out of memory, as far as a CPU can be made to.

`sweep FOLDER` trains each scenario once undisturbed, and once for each place where the last rank can fail.
`RECIPE FAULT key=value ...` runs a recipe with a `Fault`, which is given as JSON.
"""

import importlib
import json
import os
import sys
import weakref
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from unittest.mock import patch

import torch

import megarl
from megarl.distributed.layout import Layout
from megarl.distributed.startup import open_mesh, world_size
from megarl.models.gpt import Stage
from megarl.rollout.saved import load_rollout, step_file
from megarl.rollout.store import open_store
from megarl.trainer import steps
from megarl.trainer.inputs import open_source
from megarl.trainer.resolve import resolve
from megarl.workers import optimizer

FORWARD, SEED_STEP = Stage.forward, steps.seed_step


@dataclass
class Fault:
    """Raises `torch.OutOfMemoryError` in the middle of the model, in the micro-batches that it is told."""

    calls: tuple = ()  # counting this rank's micro-batches, of all models
    over: int | None = None  # or any of more tokens
    backward: bool = False
    rank: int = 0
    from_step: int = 0
    trial: bool = False  # the run tries the worst micro-batch, as on a GPU
    seen: list = field(default_factory=list)  # the tokens of each micro-batch, and whether it had gradients
    raised: int = 0
    step: int = 0
    activations: list = field(default_factory=list)  # of the passes that have failed, weakly
    leaked: bool = False

    def __enter__(self):
        self._patches = ExitStack()
        self._patches.enter_context(patch.object(Stage, "forward", lambda *each: self._forward(*each)))
        self._patches.enter_context(patch.object(steps, "seed_step", self._begin_step))
        if self.trial:
            self._patches.enter_context(patch.object(steps, "TRIAL_DEVICES", ("cpu",)))
        return self

    def __exit__(self, *unused):
        self._patches.close()

    def _begin_step(self, seed, step):
        self.step = step
        SEED_STEP(seed, step)

    def _forward(self, stage, trees, *others):
        self.leaked |= any(each() is not None for each in self.activations)
        is_chosen = len(self.seen) in self.calls or trees.size > (self.over or trees.size)
        is_due = self.step >= self.from_step and int(os.environ.get("RANK", 0)) == self.rank
        self.seen.append((trees.size, torch.is_grad_enabled()))
        if not (is_chosen and is_due) or (self.backward and not torch.is_grad_enabled()):
            return FORWARD(stage, trees, *others)
        layers = stage.decoder.layers
        middle = layers[len(layers) // 2].mlp
        victim = middle.experts if hasattr(middle, "experts") else middle  # between dispatch and combine
        hook = victim.register_forward_pre_hook(self._strike)
        if self.backward:  # recomputation builds the graph only later
            self._patches.callback(hook.remove)
            self._hook = hook
            return FORWARD(stage, trees, *others)
        with hook, middle.register_forward_pre_hook(self._watch_graph, prepend=True):
            return FORWARD(stage, trees, *others)

    def _watch_graph(self, module, inputs):
        if inputs[0].grad_fn:  # the mark lives as long as the graph of the layers so far
            inputs[0].grad_fn.metadata["mark"] = mark = torch.empty(0)
            self.activations.append(weakref.ref(mark))

    def _strike(self, module, inputs):
        if not self.backward:
            self._raise()
        elif inputs[0].requires_grad and torch.is_grad_enabled():
            self._hook.remove()
            inputs[0].register_hook(lambda gradient: self._raise())

    def _raise(self):
        self.raised += 1
        raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")


def play(config, source, mesh, store, fault):
    actor, algorithm = megarl.Actor(source, config.model, config.train, mesh), megarl.Algorithm(config)
    reference = megarl.Policy(source, config.model, mesh) if algorithm.needs_reference else None
    learners, metrics = [actor], []
    if algorithm.needs_critic:
        learners.append(megarl.Critic(source, config.model, config.train, config.critic, mesh))
    with fault:
        for step in range(1, config.train.steps + 1):
            with store.files(str(step)) as files:
                saved = load_rollout(step_file(Path(config.rollout.replay), step), source.architecture.vocab)
                infos = [info for each in files.write(str(mesh.rank), saved.groups) for info in each]
                batch = actor.prepare(files.rollout(infos, config.rollout.temperature), algorithm)
            values = learners[1].values(batch) if algorithm.needs_critic else None
            experience = algorithm.observe(batch, actor, reference, values)
            metrics.append({})
            if algorithm.needs_critic:
                metrics[-1] = learners[1].learn(
                    batch, algorithm.value_objective(experience, config.critic.clip)
                )
            metrics[-1] |= actor.learn(
                experience.batch, algorithm.policy_objective(experience, algorithm.advantages(experience))
            )
    weights = {
        f"{number}.{name}": parameter.detach().clone()
        for number, learner in enumerate(learners)
        for name, parameter in learner.parameters.items()
        if parameter.requires_grad
    }
    found = dict(budget=actor.budget.tokens, raised=fault.raised, leaked=fault.leaked, seen=fault.seen)
    return dict(
        weights=weights, metrics=metrics, buckets=len(actor.optimizer.modules[0].bucket_groups), **found
    )


def sweep(folder):
    # Several buckets, so that a backward pass can fail between their collectives.
    optimizer.DistributedDataParallelConfig = partial(
        optimizer.DistributedDataParallelConfig, bucket_size=4000
    )
    world = world_size()
    with open_mesh(Layout(world)) as mesh, open_store(str(folder), folder, mesh.job) as store:
        for name, arguments in json.loads((folder / "scenarios.json").read_text()).items():
            config = megarl.load_config(arguments)
            source = open_source(config)
            run = partial(play, resolve(config, source, world, on_cuda=False), source, mesh, store)
            results = {"undisturbed": run(Fault())}
            for call, (_, has_gradient) in enumerate(
                mesh.broadcast(results["undisturbed"]["seen"], world - 1)
            ):
                for backward in (False, True)[: 1 + has_gradient]:
                    results[call, backward] = run(Fault((call,), backward=backward, rank=world - 1))
            torch.save(results, folder / f"{name}-{mesh.rank}.pt")


if __name__ == "__main__":
    if sys.argv[1] == "sweep":
        sweep(Path(sys.argv[2]))
    else:
        recipe = importlib.import_module(f"megarl.recipes.{sys.argv.pop(1)}.__main__")
        with Fault(**json.loads(sys.argv.pop(1))):
            megarl.launch(recipe.train, getattr(recipe, "DEFAULTS", ()))
