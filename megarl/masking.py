"""Keeps secrets, and the values of environment variables, out of all that a run writes."""

import hashlib
import json
import os
import re
from collections.abc import Collection, Iterator
from enum import Enum, auto
from itertools import zip_longest
from typing import Any

MASK = "<masked>"

_SECRET_NAME = re.compile(
    r"secrets?(?![_-]?[a-z])|secret.*(key|token)|passw(or)?d|passphrase|credential|db_pass"
    r"|(api|access|auth|bearer|hf|private|session|refresh)[_-]?(key|token)s?(?![a-z])"
)
_SECRET_LAST_WORDS = {"auth", "authorization", "cookie", "jwt", "pat"}
_NAMES_A_SOURCE = re.compile(r"[_-](env|var|file|path)$")  # as `api_key_env` does
# Words that make a following `key` or `token` harmless, as in `solution_key` (a column) and `sep_token`.
_HARMLESS_BEFORE = """
    answer answers prompt question label column input output text sort solution reference target gold response
    completion context problem test tests id score reward field message messages image truth group source task
    stop eos bos pad end start per sep cls unk mask think special split separator first last
"""
_VALUE = r"""(?P<value>"[^"]*"|'[^']*'|[^\s"']+)"""
_SECRETS_IN_TEXT = [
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
    """How certain it is that a setting holds a secret, judging by its name."""

    NONE = auto()
    PERHAPS = auto()  # its name only ends in `key` or `token`, or is like `secret_word`
    SURELY = auto()


class Unresolved(str):
    """An interpolation such as `${oc.env:NAME}`, which is written out instead of its value."""


def secrecy(name: object, value: Any = None) -> Secrecy:
    words = [word.lower() for word in re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", str(name))] or [""]
    is_count = isinstance(value, int | float) and words[-1] == "tokens"
    lowered = str(name).lower()
    if isinstance(value, bool) or is_count or _NAMES_A_SOURCE.search(lowered):
        return Secrecy.NONE
    if _SECRET_NAME.search(lowered) or words[-1] in _SECRET_LAST_WORDS or words in (["key"], ["token"]):
        return Secrecy.SURELY
    if "secret" in lowered:
        return Secrecy.PERHAPS
    is_special_token = isinstance(value, str) and not value[:1].isalnum() and not value.startswith("$")
    is_harmless = is_special_token or (len(words) > 1 and words[-2] in _HARMLESS_BEFORE.split())
    return Secrecy.PERHAPS if words[-1] in ("key", "token") and not is_harmless else Secrecy.NONE


def is_secret(name: object, value: Any = None) -> bool:
    return secrecy(name, value) is not Secrecy.NONE


def is_prose(name: object, value: Any) -> bool:
    """Whether a setting is text for a model to read, where `password: x` or `MASK` is meant literally."""
    return isinstance(value, str) and str(name).endswith(("prompt", "template", "rubric"))


def masked(value: Any, written: Any = None) -> Any:
    """Copies `value` with secrets masked. Interpolations in `written`, its unresolved form, are kept."""
    if _is_interpolation(written):
        return Unresolved(_masked_text(written))
    if isinstance(value, dict):
        as_written = written if isinstance(written, dict) else {}
        return {name: _masked_entry(name, item, as_written.get(name)) for name, item in value.items()}
    if not isinstance(value, list):
        return _masked_text(value) if isinstance(value, str) else value
    if not isinstance(written, list):
        written = [written] if len(value) == 1 else []
    items, follows_secret_flag = [], False
    for item, written_item in zip_longest(value, written[: len(value)]):
        items.append(_placeholder(item, written_item) if follows_secret_flag else masked(item, written_item))
        is_flag = isinstance(item, str) and bool(re.fullmatch(r"--?[\w-]{2,}", item))
        follows_secret_flag = is_flag and is_secret(item)
    return items


def _masked_entry(name: object, value: Any, written: Any) -> Any:
    if is_secret(name, value):
        return _placeholder(value, written)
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
    """A hash that shows whether a value has changed. It is slow, so that the value is hard to guess."""
    text = json.dumps(value, sort_keys=True).encode()
    return _FINGERPRINT + hashlib.scrypt(text, salt=b"megarl", n=1 << 14, r=8, p=1, dklen=8).hex()


def is_fingerprint(value: Any) -> bool:
    return isinstance(value, str) and value.startswith(_FINGERPRINT)


def secrets_in(value: Any, written: Any) -> set[str]:
    """The text of each secret in a configuration, and the value of each variable that it reads."""
    variables = {os.environ.get(name, "") for name in _VARIABLE.findall(str(written))}
    return {secret for secret in {*_secrets(value), *variables} if len(secret) >= _SHORTEST_REDACTED}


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
        for pattern in _SECRETS_IN_TEXT:
            for match in filter(_holds_secret, pattern.finditer(value)):
                yield match["value"].strip("'\"").rpartition(":")[2]


def _masked_text(text: str) -> str:
    """Masks only the secret part of a URL, a command line or a header."""

    def mask(match: re.Match[str]) -> str:
        start, end = (place - match.start() for place in match.span("value"))
        is_interpolation = re.fullmatch(r"""["']?(\w*:)?\$\{[^}]*\}["']?""", match["value"])
        is_kept = is_interpolation or not _holds_secret(match)
        return match[0] if is_kept else match[0][:start] + MASK + match[0][end:]

    for pattern in _SECRETS_IN_TEXT:
        text = pattern.sub(mask, text)
    return text


def _holds_secret(match: re.Match[str]) -> bool:
    name = match.groupdict().get("name")
    return name is None or name.lower() in _SIGNATURES or is_secret(name, match["value"].strip("'\""))


def _is_interpolation(written: Any) -> bool:
    return isinstance(written, str) and bool(re.search(r"(?<!\\)\$\{", written))


def _placeholder(secret: Any, written: Any) -> Any:
    if isinstance(secret, bool | None):
        return secret
    is_only_a_variable = _is_interpolation(written) and "," not in written  # a default could be the secret
    return Unresolved(written) if is_only_a_variable else MASK
