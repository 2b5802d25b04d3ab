"""Prints docs/api.md from the docstrings of the public names: python tools/api_reference.py > docs/api.md"""

import ast
import importlib
import inspect
import textwrap
from collections.abc import Iterator
from typing import Any

import megarl

INTRODUCTION = """\
# API reference

```python
import megarl
```

This page is made from the docstrings, by `make format`.
[The public types](types.md) shows how the calls follow one another.
`[trained]` is a tensor with an entry for each sampled token of this data-parallel rank.
`[episodes]` has one for each episode of the step.
"""

# The public members of each name. The types after those in `megarl` are only ever given to a user's code.
MEMBERS = {
    "megarl.launch": "",
    "megarl.train": "",
    "megarl.load_config": "",
    "megarl.Config": "",
    "megarl.Run": "mesh stopped steps log finish",
    "megarl.Algorithm": "observe advantages policy_objective value_objective",
    "megarl.Policy": "logprobs",
    "megarl.Actor": "prepare learn measure logprobs",
    "megarl.Critic": "values learn",
    "megarl.RewardModel": "prepare learn measure scores",
    "megarl.open_rollouts": "",
    "megarl.open_pairs": "",
    "megarl.open_conversations": "",
    "megarl.Objective": "",
    "megarl.Maximum": "",
    "megarl.Minimum": "",
    "megarl.Step": "",
    "megarl.Endpoint": "",
    "megarl.UserError": "",
    "megarl.Unscorable": "",
    "megarl.rewards.math_answer": "",
    "megarl.rewards.exact_match": "",
    "megarl.trainer.steps.Rollouts": "collect evaluate",
    "megarl.algorithms.experience.Experience": (
        "returns function_rewards sources mean variance whiten centre discount"
    ),
    "megarl.objective.Tokens": "turn_mean episode episode_sum episode_mean by_group",
    "megarl.objective.Values": "",
}


def describe(path: str, members: list[str]) -> Iterator[str]:
    module, _, name = path.rpartition(".")
    target = getattr(importlib.import_module(module), name)
    is_given = module not in ("megarl", "megarl.rewards")
    is_called = not (is_given or name in ("Config", "UserError", "Unscorable"))
    yield f"## `{name if is_given else path}{parameters(target) if is_called else ''}`"
    yield docstring(target, path)
    if name != "Config" and (fields := field_lines(target)):
        yield f"```python\n{fields}\n```"
    for member in members:
        attribute = getattr(target, member)
        yield f"### `{name}.{member}{parameters(attribute) if inspect.isfunction(attribute) else ''}`"
        yield docstring(attribute, f"{path}.{member}")


def parameters(target: Any) -> str:
    """The names alone. A field's default stands with the field."""
    prefixes: dict[object, str] = {inspect.Parameter.VAR_POSITIONAL: "*", inspect.Parameter.VAR_KEYWORD: "**"}
    given = [each for each in inspect.signature(target).parameters.values() if each.name != "self"]
    return f"({', '.join(prefixes.get(each.kind, '') + each.name for each in given)})"


def docstring(target: Any, path: str) -> str:
    text = inspect.getdoc(target)
    assert text and not text.startswith(f"{path.rpartition('.')[2]}("), f"{path} needs a docstring"
    return text


def field_lines(target: Any) -> str:
    """The fields of a dataclass as its source has them, with their comments."""
    if not hasattr(target, "__dataclass_fields__"):
        return ""
    source = inspect.getsource(target)
    (definition,) = ast.parse(source).body
    assert isinstance(definition, ast.ClassDef)
    last = max(node.end_lineno or 0 for node in definition.body if isinstance(node, ast.AnnAssign))
    return textwrap.dedent("\n".join(source.splitlines()[definition.body[0].end_lineno : last])).strip()


def main() -> None:
    assert {f"megarl.{name}" for name in megarl.__all__} <= MEMBERS.keys()
    parts = [part for path, members in MEMBERS.items() for part in describe(path, members.split())]
    print("\n\n".join([INTRODUCTION.rstrip(), *parts]))


if __name__ == "__main__":
    main()
