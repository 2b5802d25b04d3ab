"""The column that carries an engine's choices of experts to the trainer."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from megarl.columns import Alignment, Column, Columns
from megarl.models.architecture import Architecture

ROUTES = "routed_experts"


def routes_column(model: Architecture) -> Column:
    assert model.experts
    return Column(ROUTES, "int16", (len(model.layers), model.experts.active), Alignment.INPUT)


def as_column(model: Architecture, chosen: NDArray[Any]) -> Columns:
    """Converts `chosen` [tokens, layers, active] to canonical values, so equal routes can share a prefix."""
    column = routes_column(model)
    values = np.sort(chosen, axis=2).astype(column.dtype)
    values[:, [layer.mlp != model.experts for layer in model.layers]] = 0
    return {column: values}


def are_possible(model: Architecture, routes: NDArray[Any]) -> bool:
    """Whether every token has distinct experts that exist, in each layer that has any."""
    assert model.experts
    chosen = np.sort(routes[:, [layer.mlp == model.experts for layer in model.layers]], axis=2)
    return bool(((chosen >= 0) & (chosen < model.experts.count)).all() and np.diff(chosen, axis=2).all())
