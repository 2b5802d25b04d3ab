"""Binds the parameters of a reward in our own style: by name where that is known, else by position."""

import inspect
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from megarl.errors import UserError

_VERL = ("data_source", "solution_str", "ground_truth", "extra_info")
_AS_IN_VERL = {"response": "solution_str", "answer": "ground_truth"}
_WITH_THE_REPLY = {"response", "responses", "messages", "transcripts"}
_LIKE_THE_REPLY = {"completion", "output", "reply", "generation", "prediction"}  # also as columns
_NEVER_THE_REPLY = {"row", "prompt"}
_REFERENCES = {"answer", "ground_truth"}


@dataclass(frozen=True)
class Arguments:
    positional: list[Any]
    keywords: dict[str, Any]


class Binder:
    def __init__(self, signature: inspect.Signature, args: Mapping[str, Any], reply: str, name: str) -> None:
        """`args` are from `reward.args`. `reply` is `response`, or `responses` for a group."""
        self._signature, self._args, self._reply, self._name = signature, args, reply, name
        kinds = {each.kind for each in signature.parameters.values()}
        self._takes_any = inspect.Parameter.VAR_POSITIONAL in kinds
        self._open = [
            each
            for each in signature.parameters.values()
            if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD) and each.name not in args
        ]

    def arguments(self, offered: Mapping[str, Any]) -> Arguments:
        """`offered` has the row's columns, and the names that every reward may take."""
        sources = self._sources(offered)
        given = {name: offered[source] for name, source in sources.items()} | dict(self._args)
        spare = [offered[each] for each in (self._reply, "row") if each not in sources.values()]
        spare = spare if self._takes_any else []
        positional = []
        for each in self._signature.parameters.values():
            if each.kind is each.POSITIONAL_ONLY or (spare and each.kind is each.POSITIONAL_OR_KEYWORD):
                positional.append(given.pop(each.name, each.default))
        return Arguments([*positional, *spare], given)

    def _sources(self, offered: Collection[str]) -> dict[str, str]:
        """For each parameter that gets a value, that value's name in `offered`."""
        # A column does not replace a default, unless that is None.
        named = [each.name for each in self._open if each.default is each.empty or each.default is None]
        named += [each.name for each in self._open if each.name in (*_WITH_THE_REPLY, "row")]
        sources = {name: name for name in named if name in offered}
        by_position = [each for each in self._open if each.kind is not each.KEYWORD_ONLY]
        required = [each.name for each in by_position if each.default is each.empty]
        has_reply = not _WITH_THE_REPLY.isdisjoint(sources)
        for name in [name for name in required if name in _LIKE_THE_REPLY or name not in sources][:1]:
            if not has_reply:
                sources.pop(name, None)
        unknown = [name for name in required if name not in sources]
        if _VERL[0] in offered and _fits_verl(required) and (len(unknown) > 1 or not (unknown or has_reply)):
            return sources | dict(zip(required, _VERL, strict=False))
        unknown += [each.name for each in by_position[:2] if each.name not in (*sources, *required)]
        spare = [each for each in (self._reply, "row") if each not in sources]
        sources |= {
            name: source
            for name, source in zip(unknown, spare, strict=False)
            if not (name in _REFERENCES and source == "row")
        }
        if _WITH_THE_REPLY.isdisjoint(sources.values()) and not self._takes_any:
            sources |= dict.fromkeys(self._for_the_reply(required), self._reply)
        for each in self._open:
            if each.default is each.empty and each.name not in sources:
                raise UserError(
                    f"{self._name} takes {self._signature}, and nothing gives it {each.name!r}. "
                    f"Set reward.args.{each.name}, or name it as one of {', '.join(offered)}"
                )
        return sources

    def _for_the_reply(self, required: Sequence[str]) -> list[str]:
        """The one parameter that can be meant for the reply, where all are named like the row's columns."""
        candidates = [name for name in required if name not in _NEVER_THE_REPLY]
        candidates = [name for name in candidates if name not in _REFERENCES] or candidates[:1]
        if len(candidates) > 1:
            raise UserError(
                f"{self._name} takes {self._signature}, which are all columns of the data. "
                f"Name the parameter for the model's reply `{self._reply}`"
            )
        return candidates


def _fits_verl(required: Sequence[str]) -> bool:
    """Three or four parameters, none of whose names says that it is something else than verl has there."""
    known = [(_AS_IN_VERL.get(name, name), place) for place, name in enumerate(required)]
    known = [(name, place) for name, place in known if name in (*_VERL, *_WITH_THE_REPLY, "row", "prompt")]
    return len(required) in (3, 4) and all(name == _VERL[place] for name, place in known)
