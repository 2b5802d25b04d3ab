"""Finds the first layer at which the trainer's hidden states depart from those of transformers."""

from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from megarl.cli.compare.reference import Reference
from megarl.cli.compare.tokens import ComparedTokens, with_own_routes
from megarl.samples import Floats, Integers, Rollout, SampleIndex
from megarl.workers.actor import Actor

_POSITIONS = 64
_ROUNDING = {torch.float32: 3e-5, torch.bfloat16: 0.02}  # the relative error that a sound layer may have
_JUMP = 3  # rounding adds up more slowly than this factor from layer to layer


def first_departure(tokens: ComparedTokens, gaps: Floats, reference: Reference | None) -> str:
    """A sentence that names the first layer whose output differs between the trainer and transformers.

    It examines the sample with the largest mean of `gaps`. All ranks call this; only rank 0 has `reference`.
    """
    actor, ends = tokens.actor, np.cumsum([sample.trained.sum() for sample in tokens.samples])
    worst = int(np.argmax([part.mean() for part in np.split(gaps, ends[:-1])]))
    sample = tokens.samples[worst]
    rollout, info = [(each, info) for each in tokens.rollouts for info in each.index.infos][worst]
    positions = np.unique(np.linspace(0, len(sample.input_ids) - 1, _POSITIONS).astype(int))
    ours = _hidden_states(actor, replace(rollout, index=SampleIndex([info])), positions)
    if not reference:
        return ""
    theirs = reference.hidden_states(sample, positions)
    errors = np.linalg.norm(ours - theirs, axis=(1, 2)) / np.linalg.norm(theirs, axis=(1, 2))
    before, rounding = 0.0, _ROUNDING[actor.dtype]
    for level, error in enumerate(errors):
        if not error <= max(rounding, _JUMP * before):
            embedding = "the embedding or an image's features" if sample.images else "the embedding"
            where = f"layer {level - 1}" if level else embedding
            change = f"the relative error goes from {before:.1g} to {error:.1g}"
            return f"The trainer first departs from transformers in {where}: {change}."
        before = max(before, error)
    if before > rounding:
        return f"The trainer drifts from transformers over many layers, up to an error of {before:.1g}."
    return "All of the trainer's layers agree with transformers, so it departs in the final norm or the head."


def _hidden_states(actor: Actor, rollout: Rollout, positions: Integers) -> Floats:
    """[layers + 1, positions, hidden] For a rollout of one sample, gathered on rank 0."""
    mesh, found = actor.mesh, dict[tuple[int, int], Floats]()  # by level and position

    def record(level: int, hidden: Tensor) -> None:
        assert actor.running
        first = len(hidden) * mesh.at.tp if mesh.layout.sequence else 0
        for sample in actor.running.samples:
            for number, place in enumerate(sample.places[positions] - first):
                if 0 <= place < len(hidden) and (mesh.layout.sequence or mesh.at.tp == 0):
                    found[level, number] = hidden[place, 0].float().cpu().numpy()

    def after_layer(number: int, layer: Any, given: Any, named: dict[str, Any], output: Any) -> None:
        if number == 0:
            record(0, given[0] if given else named["hidden_states"])
        record(number + 1, output[0])

    with ExitStack() as hooks:
        for layer in (layer for stage in actor.stages for layer in stage.decoder.layers):
            hooks.enter_context(
                layer.register_forward_hook(partial(after_layer, layer.number), with_kwargs=True)
            )
        actor.logprobs_with(actor.prepare(rollout), with_own_routes)
    model = actor.source.architecture
    states = np.zeros((len(model.layers) + 1, len(positions), model.hidden), np.float32)
    for where, vector in (entry for part in mesh.gather_on_first(found) for entry in part.items()):
        states[where] = vector
    return states
