"""Keeps secrets, and the values of environment variables, out of all that a run writes."""

import hashlib
import json
import os
import re
from collections.abc import Collection, Iterator
from enum import Enum, auto
from typing import Any

MASK = "<masked>"

_SURELY = re.compile(
    r"secrets?(?![_-]?[a-z])|secret.*(key|token)|passw(or)?d|passphrase|credential|db_pass"
    r"|(api|access|auth|bearer|hf|private|session|refresh)[_-]?(key|token)s?(?![a-z])"
)
_SURE_ENDINGS = {"auth", "authorization", "cookie", "jwt", "pat"}
_NAMES_A_SOURCE = re.compile(r"[_-](env|var|file|path)$")  # as `api_key_env` does
# As in `solution_key`, which names a column, and `sep_token`.
_HARMLESS_BEFORE = """
    answer answers prompt question label column input output text sort solution reference target gold response
    completion context problem test tests id score reward field message messages image truth group source task
    stop eos bos pad end start per sep cls unk mask think special split separator first last
"""
_VALUE = r"""(?P<value>"[^"]*"|'[^']*'|[^\s"']+)"""
_IN_TEXT = [
    re.compile(r"\b(?:https?://|\w+://(?=[^/\s@]*:))(?P<value>[^/\s]+)@"),
    re.compile(rf"(?<!\S)--?(?P<name>[a-zA-Z][\w-]+)(?:=|\s+(?!-)){_VALUE}"),
    re.compile(r"""[?&](?P<name>[\w-]+)=(?P<value>[^\s"'&#]+)"""),
    re.compile(rf"(?<![\w?&.-])(?!key=)(?P<name>[a-zA-Z][\w.]+)={_VALUE}"),
    re.compile(r"\b(?:[Aa]uthorization: *(?:\w+ +)?|Bearer +(?=\S*\d))(?P<value>[\w.~+/=-]+)"),
    re.compile(rf"""\b(?P<name>\w+[_-][\w-]+|apiKey|\w+(?=["']))["']?: *{_VALUE}"""),
]
_SIGNATURES = {"sig", "signature", "x-amz-signature", "x-goog-signature"}
_VARIABLE = re.compile(r"\$\{oc\.env:\s*['\"]?(\w+)")
_FINGERPRINT = "fingerprint:"
_SHORTEST_REDACTED = 6  # characters; a shorter value would be found everywhere


class Secrecy(Enum):
    NONE = auto()
    PERHAPS = auto()  # its name only ends in `key` or `token`, or is like `secret_word`
    SURELY = auto()


class Unresolved(str):
    """An interpolation, which is written out as it is."""


def secrecy(name: object, value: Any = None) -> Secrecy:
    words = [word.lower() for word in re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", str(name))] or [""]
    is_a_count = isinstance(value, int | float) and words[-1] == "tokens"
    if isinstance(value, bool) or is_a_count or _NAMES_A_SOURCE.search(str(name).lower()):
        return Secrecy.NONE
    if _SURELY.search(str(name).lower()) or words[-1] in _SURE_ENDINGS or words in (["key"], ["token"]):
        return Secrecy.SURELY
    if "secret" in str(name).lower():
        return Secrecy.PERHAPS
    is_of_a_tokenizer = isinstance(value, str) and not value[:1].isalnum() and not value.startswith("$")
    is_harmless = is_of_a_tokenizer or (len(words) > 1 and words[-2] in _HARMLESS_BEFORE.split())
    return Secrecy.PERHAPS if words[-1] in ("key", "token") and not is_harmless else Secrecy.NONE


def is_secret(name: object, value: Any = None) -> bool:
    return secrecy(name, value) is not Secrecy.NONE


def is_prose(name: object, value: Any) -> bool:
    """Text for a model to read, in which `password: x` or the mask itself is meant as it stands."""
    return isinstance(value, str) and str(name).endswith(("prompt", "template", "rubric"))


def masked(value: Any, written: Any = None) -> Any:
    """A copy with `MASK` for each secret. Where `written` has an interpolation, that stands in its place."""
    if _is_interpolation(written):
        return Unresolved(_masked_text(written))
    if isinstance(value, dict):
        own = written if isinstance(written, dict) else {}
        return {name: _masked_entry(name, item, own.get(name)) for name, item in value.items()}
    if not isinstance(value, list):
        return _masked_text(value) if isinstance(value, str) else value
    as_typed = written if isinstance(written, list) else [written] if len(value) == 1 else []
    items, is_flags_value = [], False
    for place, item in enumerate(value):
        items.append(
            (_stand_in if is_flags_value else masked)(
                item, as_typed[place] if place < len(as_typed) else None
            )
        )
        is_flags_value = (
            isinstance(item, str) and bool(re.fullmatch(r"--?[\w-]{2,}", item)) and is_secret(item)
        )
    return items


def _masked_entry(name: object, value: Any, written: Any) -> Any:
    if is_secret(name, value):
        return _stand_in(value, written)
    return value if is_prose(name, value) and not _is_interpolation(written) else masked(value, written)


def without_secrets(value: Any) -> Any:
    if isinstance(value, dict):
        return {
            name: item if is_prose(name, item) else without_secrets(item)
            for name, item in value.items()
            if not is_secret(name, item)
        }
    if isinstance(value, list):
        value = list(map(without_secrets, value))
    return masked(value)


def fingerprint(value: Any) -> str:
    """It tells whether a value has changed.

    It is slow to compute, so that the value is hard to guess from it.
    """
    text = json.dumps(value, sort_keys=True).encode()
    return _FINGERPRINT + hashlib.scrypt(text, salt=b"megarl", n=1 << 14, r=8, p=1, dklen=8).hex()


def is_fingerprint(value: Any) -> bool:
    return isinstance(value, str) and value.startswith(_FINGERPRINT)


def secrets_in(value: Any, written: Any) -> set[str]:
    """The text of each secret in a configuration, and the value of each variable that it reads."""
    variables = {os.environ.get(name, "") for name in _VARIABLE.findall(str(written))}
    return {each for each in {*_secrets(value), *variables} if len(each) >= _SHORTEST_REDACTED}


def leads_to_secrets(written: Any) -> bool:
    """Whether an interpolation reads the environment, or a setting that is a secret."""
    names = re.findall(r"\$\{[\w.]*?(\w+)\}", str(written))
    return "oc.env" in str(written) or any(map(is_secret, names))


def redacted(text: str, secrets: Collection[str]) -> str:
    for secret in sorted(secrets, key=len, reverse=True):
        text = text.replace(secret, MASK)
    return text


def _secrets(value: Any, is_hidden: bool = False) -> Iterator[str]:
    if isinstance(value, dict):
        for name, item in value.items():
            if is_hidden or not is_prose(name, item):
                yield from _secrets(item, is_hidden or is_secret(name, item))
    elif isinstance(value, list):
        for item, shown in zip(value, masked(value), strict=True):
            yield from _secrets(item, is_hidden or shown == MASK)
    elif is_hidden:
        yield str(value)
    elif isinstance(value, str):
        found = (each for pattern in _IN_TEXT for each in pattern.finditer(value) if _holds_secret(each))
        yield from (each["value"].strip("'\"").rpartition(":")[2] for each in found)


def _masked_text(text: str) -> str:
    """Of a URL, a command line or a header, only the secret goes."""

    def mask(found: re.Match[str]) -> str:
        start, end = (place - found.start() for place in found.span("value"))
        is_kept = not _holds_secret(found) or re.fullmatch(
            r"""["']?(\w*:)?\$\{[^}]*\}["']?""", found["value"]
        )
        return found[0] if is_kept else found[0][:start] + MASK + found[0][end:]

    for pattern in _IN_TEXT:
        text = pattern.sub(mask, text)
    return text


def _holds_secret(found: re.Match[str]) -> bool:
    name = found.groupdict().get("name")
    return name is None or name.lower() in _SIGNATURES or is_secret(name, found["value"].strip("'\""))


def _is_interpolation(written: Any) -> bool:
    return isinstance(written, str) and bool(re.search(r"(?<!\\)\$\{", written))


def _stand_in(secret: Any, written: Any) -> Any:
    if isinstance(secret, bool | None):
        return secret
    is_only_a_variable = _is_interpolation(written) and "," not in written  # else its default is typed out
    return Unresolved(written) if is_only_a_variable else MASK
