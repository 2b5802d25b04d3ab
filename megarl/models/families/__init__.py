"""The supported model families. Each is one file in this folder, named for its `model_type`.

A file gives `ARCHITECTURE`, the name of transformers' class, and `describe`, which picks the blocks.
"""

import importlib
import pkgutil
from collections.abc import Mapping
from typing import Any

from megarl.errors import UserError
from megarl.models.architecture import Architecture
from megarl.models.fields import Fields


def model_types() -> list[str]:
    return sorted(module.name for module in pkgutil.iter_modules(__path__))


def read_architecture(raw: Mapping[str, Any]) -> Architecture:
    """From the contents of `config.json`. What megarl would compute differently is refused by name."""
    model_type = raw.get("model_type")
    if model_type not in model_types():
        raise UserError(f"model_type {model_type!r} is not supported; these are: {', '.join(model_types())}")
    family = importlib.import_module(f"{__name__}.{model_type}")
    named = raw.get("architectures")
    if named and family.ARCHITECTURE not in named:
        raise UserError(f"the architecture {named[0]} is not supported, only {family.ARCHITECTURE}")
    rope = raw.get("rope_scaling") or raw.get("rope_parameters") or {}
    if rope.get("rope_theta", raw.get("rope_theta")) is None:
        raise UserError("config.json gives no rope_theta; add it (models that predate the field use 10000)")
    fields = Fields(raw)
    architecture = family.describe(fields)
    fields.refuse_unread()
    return architecture
