"""Removes what pydantic and zod put into a schema that limits nothing, but that llguidance would refuse."""

from typing import Any

_ENFORCED_FORMATS = (
    "date",
    "time",
    "date-time",
    "duration",
    "email",
    "hostname",
    "ipv4",
    "ipv6",
    "uuid",
    "uri",
)
_SCHEMA_MAPS = ("properties", "patternProperties", "$defs", "definitions")
_DATA = ("const", "enum", "default", "examples")
_NOTHING: Any = {"not": {}}  # zod's `undefined`


def simplified(schema: Any, is_root: bool = True) -> Any:
    """A schema that allows the same values. JSON Schema takes an unknown `format` for an annotation."""
    if isinstance(schema, list):
        return [simplified(each, is_root=False) for each in schema]
    if not isinstance(schema, dict):
        return schema
    if schema == _NOTHING:
        return False
    result = {}
    for keyword, value in schema.items():
        if keyword in _SCHEMA_MAPS and isinstance(value, dict):
            result[keyword] = {name: simplified(each, is_root=False) for name, each in value.items()}
        elif not _limits_nothing(keyword, value) and not (is_root and keyword == "$id"):
            result[keyword] = value if keyword in _DATA else simplified(value, is_root=False)
    return result


def _limits_nothing(keyword: str, value: Any) -> bool:
    if keyword == "format":
        return value not in _ENFORCED_FORMATS
    return keyword == "propertyNames" and value == {"type": "string"}
