"""Where YAML reads text otherwise than its writer most likely meant."""

import re
from collections.abc import Iterator

import yaml

from megarl.errors import UserError

# Escapes that nobody means, and those LaTeX commands that begin like a tab, a return or a new line.
_COMMANDS = r"t(?:ext|imes|heta|frac|riangle|ilde)\w*|(?:tan|tau|to|rho|neq|nabla|notin)\b|right\w*"
_LATEX = re.compile(rf"(?<!\\)(?:\\\\)*(\\(?:[abefvLNP][a-zA-Z]*|{_COMMANDS}))")
_NUMBER = re.compile(r"[-+]?[\d.]+[eE][-+]?\d+")  # text to PyYAML, though not to OmegaConf


def plain_scalars(text: str, origin: str, key: str = "") -> dict[str, list[str]]:
    """Each key's values as typed, since YAML reads `1.10` as 1.1. It refuses text that YAML would change."""
    typed: dict[str, list[str]] = {}
    for name, node in _scalars(yaml.compose(text, yaml.SafeLoader), key):
        typed.setdefault(name, []).append(node.value)
        source, rest = text[node.start_mark.index : node.end_mark.index], text[node.end_mark.index :]
        if node.style == '"' and (command := _LATEX.search(source)):
            raise UserError(
                f"{origin}: in {name}, YAML reads the start of {command[1]} as a control character, "
                "such as a backspace. Use single quotes, or double the backslash"
            )
        is_text = (
            node.style is None and node.tag.endswith((":str", ":null")) and not _NUMBER.fullmatch(node.value)
        )
        comment = re.match(r"[ \t]+(#[^\n]*)", rest)
        # `key: some text  # remark`, with two spaces, is the usual way to write a comment.
        is_cut = (
            " " in node.value and not re.match(r"[ \t]{2,}# ", rest) and name.rpartition(".")[2] != "command"
        )
        if is_text and comment and (is_cut or comment[1].startswith("###")):
            raise UserError(
                f"{origin}: in {name}, YAML takes {comment[1]!r} for a comment. To keep it, add quotes; "
                "if it is one, put it on a line of its own"
            )
    return typed


def _scalars(node: yaml.Node | None, name: str) -> Iterator[tuple[str, yaml.ScalarNode]]:
    if isinstance(node, yaml.ScalarNode):
        yield name, node
    elif isinstance(node, yaml.SequenceNode):
        for item in node.value:
            yield from _scalars(item, name)
    elif isinstance(node, yaml.MappingNode):
        for key, value in sorted(node.value, key=lambda pair: pair[0].value != "<<"):  # merged ones give way
            yield from _scalars(value, name if key.value == "<<" else f"{name}.{key.value}".lstrip("."))
