"""Helpers that declare a configuration key, with its default, help text and accepted values."""

import copy
import dataclasses
import math
from collections.abc import Callable, Iterator
from typing import Any


@dataclasses.dataclass(frozen=True)
class Constraint:
    """A condition that a key's value must meet beyond its type. `None` is never checked."""

    wanted: str  # completes the message "KEY must be ..."
    accepts: Callable[[Any], bool]


POSITIVE = Constraint("above 0", lambda value: 0 < value < math.inf)
NOT_NEGATIVE = Constraint("0 or more", lambda value: 0 <= value < math.inf)
FRACTION = Constraint("above 0 and at most 1", lambda value: 0 < value <= 1)
UNIT = Constraint("from 0 to 1", lambda value: 0 <= value <= 1)
ABOVE_ONE = Constraint("above 1", lambda value: 1 < value < math.inf)
LIST_LENGTH = Constraint("from 0 to 1024", lambda value: 0 <= value <= 1024)
DECAY = Constraint("at least 0 and below 1", lambda value: 0 <= value < 1)


def one_of(*choices: str) -> Constraint:
    return Constraint(f"one of {', '.join(choices)}", lambda value: value in choices)


def switch_or(*choices: str) -> Constraint:
    """Accepts a boolean or one of `choices`, for a key of type `bool | str`."""
    wanted = f"one of true, false, {', '.join(choices)}"
    return Constraint(wanted, lambda value: isinstance(value, bool) or value in choices)


def number_or(*choices: str) -> Constraint:
    """Accepts one of `choices` or a number, for a text key that is later parsed with `float`."""

    def accepts(value: str) -> bool:
        try:
            return value in choices or abs(float(value)) < 1e30
        except ValueError:
            return False

    return Constraint(f"a number or one of {', '.join(choices)}", accepts)


def key(default: Any, meaning: str, constraint: Constraint | None = None, fixed: bool = False) -> Any:
    """Declares a key as a field of its section's dataclass. `meaning` is its help text."""
    metadata = {"meaning": meaning, "constraint": constraint, "fixed": fixed}
    if isinstance(default, list | dict):
        return dataclasses.field(default_factory=lambda: copy.copy(default), metadata=metadata)
    return dataclasses.field(default=default, metadata=metadata)


def fixed_key(default: Any, meaning: str, constraint: Constraint | None = None) -> Any:
    """Declares a key that affects the data or the maths. Changing it on resume needs `run.allow_changes`."""
    return key(default, meaning, constraint, fixed=True)


def walk(section: Any, prefix: str = "") -> Iterator[tuple[str, dataclasses.Field[Any], Any]]:
    """Yields each key's dotted name, dataclass field and value."""
    for spec in dataclasses.fields(section):
        value = getattr(section, spec.name)
        if dataclasses.is_dataclass(value):
            yield from walk(value, f"{prefix}{spec.name}.")
        else:
            yield prefix + spec.name, spec, value
