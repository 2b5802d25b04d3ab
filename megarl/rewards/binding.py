"""Binds the parameters of a megarl-style reward function: by name if the name is known, else by position."""

import inspect
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from typing import Any

from megarl.errors import UserError

_VERL_ORDER = ("data_source", "solution_str", "ground_truth", "extra_info")
_VERL_SYNONYMS = {"response": "solution_str", "answer": "ground_truth"}
_REPLY_NAMES = {"response", "responses", "messages", "transcripts"}
_REPLY_SYNONYMS = {"completion", "output", "reply", "generation", "prediction"}  # may be columns too
_NEVER_THE_REPLY = {"row", "prompt"}
_REFERENCES = {"answer", "ground_truth"}


class Binder:
    """Decides which value each parameter of one reward function gets."""

    def __init__(self, signature: inspect.Signature, args: Mapping[str, Any], reply: str, name: str) -> None:
        """`args` come from `reward.args`. `reply` is "response", or "responses" for a group function."""
        self._signature, self._args, self._reply, self._name = signature, args, reply, name
        parameters = signature.parameters.values()
        self._has_varargs = any(param.kind is param.VAR_POSITIONAL for param in parameters)
        named = [param for param in parameters if param.kind not in (param.VAR_POSITIONAL, param.VAR_KEYWORD)]
        self._unbound = [param for param in named if param.name not in args]

    def bind(self, function: Callable[..., Any], offered: Mapping[str, Any]) -> Callable[[], Any]:
        """`offered` holds the row's columns, and the standard values that any reward may ask for."""
        sources = self._sources(offered)
        values = {name: offered[source] for name, source in sources.items()} | dict(self._args)
        unused = [offered[name] for name in (self._reply, "row") if name not in sources.values()]
        unused = unused if self._has_varargs else []
        positional = []
        for param in self._signature.parameters.values():
            if param.kind is param.POSITIONAL_ONLY or (unused and param.kind is param.POSITIONAL_OR_KEYWORD):
                positional.append(values.pop(param.name, param.default))
        return partial(function, *positional, *unused, **values)

    def _sources(self, offered: Collection[str]) -> dict[str, str]:
        """Maps each parameter that gets a value to that value's key in `offered`."""
        # A column overrides a parameter's default only if the default is None.
        named = [p.name for p in self._unbound if p.default is p.empty or p.default is None]
        named += [p.name for p in self._unbound if p.name in (*_REPLY_NAMES, "row")]
        sources = {name: name for name in named if name in offered}
        by_position = [param for param in self._unbound if param.kind is not param.KEYWORD_ONLY]
        required = [param.name for param in by_position if param.default is param.empty]
        has_reply = not _REPLY_NAMES.isdisjoint(sources)
        reply_candidates = [name for name in required if name in _REPLY_SYNONYMS or name not in sources]
        if reply_candidates and not has_reply:
            sources.pop(reply_candidates[0], None)
        unknown = [name for name in required if name not in sources]
        names_fall_short = len(unknown) > 1 or not (unknown or has_reply)
        if names_fall_short and "data_source" in offered and _fits_verl(required):
            return sources | dict(zip(required, _VERL_ORDER, strict=False))
        unknown += [param.name for param in by_position[:2] if param.name not in (*sources, *required)]
        unused = [name for name in (self._reply, "row") if name not in sources]
        for name, source in zip(unknown, unused, strict=False):
            if not (name in _REFERENCES and source == "row"):
                sources[name] = source
        if _REPLY_NAMES.isdisjoint(sources.values()) and not self._has_varargs:
            sources |= dict.fromkeys(self._reply_parameter(required), self._reply)
        for param in self._unbound:
            if param.default is param.empty and param.name not in sources:
                raise UserError(
                    f"{self._name} takes {self._signature}, and nothing gives it {param.name!r}. "
                    f"Set reward.args.{param.name}, or name it as one of {', '.join(offered)}"
                )
        return sources

    def _reply_parameter(self, required: Sequence[str]) -> list[str]:
        """Picks the parameter for the reply (a list of at most one) when all are named after columns."""
        candidates = [name for name in required if name not in _NEVER_THE_REPLY]
        candidates = [name for name in candidates if name not in _REFERENCES] or candidates[:1]
        if len(candidates) > 1:
            problem = f"{self._name} takes {self._signature}, which are all columns of the data"
            raise UserError(f"{problem}. Name the parameter for the model's reply `{self._reply}`")
        return candidates


def _fits_verl(required: Sequence[str]) -> bool:
    """Whether there are three or four parameters, and no name contradicts verl's positional order."""
    known = [(_VERL_SYNONYMS.get(name, name), index) for index, name in enumerate(required)]
    known = [(name, index) for name, index in known if name in (*_VERL_ORDER, *_REPLY_NAMES, "row", "prompt")]
    return len(required) in (3, 4) and all(name == _VERL_ORDER[index] for name, index in known)
