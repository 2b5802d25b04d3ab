"""Keeps settings that are named like a key, token, secret or password out of all that a run writes."""

import re
from typing import Any

MASK = "<masked>"

_ALWAYS = {"secret", "secrets", "password", "passwd", "passphrase", "credential", "credentials"}
_RUN_TOGETHER = re.compile(
    r"(api|access|auth|bearer|hf|private)[_-]?(key|token)s?(?![a-z])(?![_-](env|var))|db_pass"
)
_AT_THE_END = {"key", "token", "auth", "authorization", "cookie"}
# As in `answer_key`, which names a column, and `stop_token`.
_HARMLESS_BEFORE = {"answer", "prompt", "question", "label", "column", "input", "output", "text", "sort"}
_HARMLESS_BEFORE |= {"stop", "eos", "bos", "pad", "end", "start", "per"}


def is_secret(name: object) -> bool:
    words = [word.lower() for word in re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", str(name))]
    is_harmless = len(words) > 1 and words[-2] in _HARMLESS_BEFORE
    if _RUN_TOGETHER.search(str(name).lower()):
        return True
    return bool(_ALWAYS.intersection(words)) or (
        bool(_AT_THE_END.intersection(words[-1:])) and not is_harmless
    )


def masked(value: Any, written: Any = None) -> Any:
    """A copy with `MASK` for each secret, or with the `${oc.env:...}` that `written` has in its place."""
    if isinstance(value, dict):
        own = written if isinstance(written, dict) else {}
        return {
            name: (_stand_in if is_secret(name) else masked)(item, own.get(name))
            for name, item in value.items()
        }
    if not isinstance(value, list):
        is_signed_url = isinstance(value, str) and re.match(
            r"\w+://([^/]*:[^/]*@|.*[?&](api_?)?(key|token)=)", value
        )
        return _stand_in(value, written) if is_signed_url else value
    items, is_flags_value = [], False
    for place, item in enumerate(value):
        as_typed = written[place] if isinstance(written, list) and place < len(written) else None
        flag, equals, _ = item.partition("=") if isinstance(item, str) else ("", "", "")
        is_secret_flag = flag.startswith("--") and is_secret(flag)  # as in `rollout.sglang_args`
        is_hidden = is_flags_value or (is_secret_flag and equals)
        items.append((_stand_in if is_hidden else masked)(item, as_typed))
        is_flags_value = is_secret_flag and not equals
    return items


def without_secrets(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: without_secrets(item) for name, item in value.items() if not is_secret(name)}
    return masked(list(map(without_secrets, value)) if isinstance(value, list) else value)


class Unresolved(str):
    """An interpolation, which is written out as it is."""


def _stand_in(secret: Any, written: Any) -> Any:
    if isinstance(secret, bool | None):
        return secret
    return Unresolved(written) if isinstance(written, str) and "${oc.env:" in written else MASK
