"""Guards against YAML silently changing text: LaTeX escapes, `#` comments, and numbers such as `1.10`."""

import re
from collections.abc import Iterator

import yaml

from megarl.errors import UserError

# Matches escapes that are almost never intended, such as \b, and LaTeX commands that start with \t, \r or \n.
_COMMANDS = r"t(?:ext|imes|heta|frac|riangle|ilde)\w*|(?:tan|tau|to|rho|neq|nabla|notin)\b|right\w*"
_LATEX = re.compile(rf"(?<!\\)(?:\\\\)*(\\(?:[abefvLNP][a-zA-Z]*|{_COMMANDS}))")
_NUMBER = re.compile(r"[-+]?[\d.]+[eE][-+]?\d+")  # PyYAML reads 1e-6 as text, OmegaConf as a number


def raw_scalars(text: str, origin: str, key: str = "") -> dict[str, list[str]]:
    """Returns each key's scalars as raw text. Rejects text that YAML would corrupt or cut off."""
    raw: dict[str, list[str]] = {}
    for name, node in _scalars(yaml.compose(text, yaml.SafeLoader), key):
        raw.setdefault(name, []).append(node.value)
        source, rest = text[node.start_mark.index : node.end_mark.index], text[node.end_mark.index :]
        if node.style == '"' and (command := _LATEX.search(source)):
            raise UserError(
                f"{origin}: in {name}, YAML reads the start of {command[1]} as a control character, "
                "such as a backspace. Use single quotes, or double the backslash"
            )
        is_string = node.tag.endswith((":str", ":null")) and not _NUMBER.fullmatch(node.value)
        is_text = node.style is None and is_string
        comment = re.match(r"[ \t]+(#[^\n]*)", rest)
        is_usual_comment = re.match(r"[ \t]{2,}# ", rest)  # `key: some text  # remark`, with two spaces
        is_cut = " " in node.value and not is_usual_comment and name.rpartition(".")[2] != "command"
        if is_text and comment and (is_cut or comment[1].startswith("###")):
            raise UserError(
                f"{origin}: in {name}, YAML takes {comment[1]!r} for a comment. To keep it, add quotes; "
                "if it is one, put it on a line of its own"
            )
    return raw


def _scalars(node: yaml.Node | None, name: str) -> Iterator[tuple[str, yaml.ScalarNode]]:
    if isinstance(node, yaml.ScalarNode):
        yield name, node
    elif isinstance(node, yaml.SequenceNode):
        for item in node.value:
            yield from _scalars(item, name)
    elif isinstance(node, yaml.MappingNode):
        # Merge keys (`<<`) come first, so that explicit keys override them.
        for key, value in sorted(node.value, key=lambda pair: pair[0].value != "<<"):
            yield from _scalars(value, name if key.value == "<<" else f"{name}.{key.value}".lstrip("."))
