"""Encodes the plain values that pass between a program and its tests as JSON.

Whatever the sender does, decoding builds only the types listed here, and never a subclass of one.
So a program cannot hand the tests an object that equals everything.
"""

import sys
from collections import Counter, OrderedDict, defaultdict, deque, namedtuple
from collections.abc import Callable
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from fractions import Fraction
from operator import attrgetter
from typing import Any

_COLLECTIONS: dict[str, Any] = {cls.__name__: cls for cls in (list, tuple, set, frozenset, deque)}
_MAPPINGS: dict[str, Any] = {cls.__name__: cls for cls in (Counter, OrderedDict, dict)}
_Scalar = tuple[type, Callable[[Any], Any], Callable[[Any], Any]]  # the type, its encoder and its decoder
_SCALARS: dict[str, _Scalar] = {
    "int": (int, hex, lambda text: int(text, 16)),  # Python limits the digits of a decimal int
    "float": (float, float, float),
    "str": (str, str.__str__, str),
    "complex": (complex, repr, complex),
    "bytes": (bytes, bytes.hex, bytes.fromhex),
    "bytearray": (bytearray, bytearray.hex, bytearray.fromhex),
    "decimal": (Decimal, str, Decimal),
    "fraction": (Fraction, str, Fraction),
    "range": (range, attrgetter("start", "stop", "step"), lambda parts: range(*parts)),
    "slice": (slice, attrgetter("start", "stop", "step"), lambda parts: slice(*parts)),
    "datetime": (datetime, datetime.isoformat, datetime.fromisoformat),
    "date": (date, date.isoformat, date.fromisoformat),
    "time": (time, time.isoformat, time.fromisoformat),
    "timedelta": (timedelta, attrgetter("days", "seconds", "microseconds"), lambda parts: timedelta(*parts)),
}
_VIEWS = {type(getattr({}, name)()): name for name in ("keys", "values", "items")}
_FACTORIES: dict[str, Any] = {cls.__name__: cls for cls in (int, float, str, list, set, dict)}
_JSON_SCALARS = {type(None), bool, float, str}
_NUMPY_KINDS = "biufcU"


def encode(value: Any, refer: Callable[[Any], list[Any]]) -> Any:
    """Returns a JSON scalar, or a list that begins with a type tag. `refer` encodes any other object."""
    if type(value) in _JSON_SCALARS or (type(value) is int and value.bit_length() < 4096):
        return value
    numpy = sys.modules.get("numpy")
    if numpy and isinstance(value, numpy.generic | numpy.ndarray) and value.dtype.kind in _NUMPY_KINDS:
        items = encode(value.tolist(), refer)
        return ["array", items, value.dtype.str] if isinstance(value, numpy.ndarray) else items
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return ["namedtuple", [encode(item, refer) for item in value], list(value._fields)]
    if type(value) in _VIEWS:
        return ["view", encode(dict(value.mapping), refer), _VIEWS[type(value)]]
    if isinstance(value, defaultdict):
        for name in (name for name, factory in _FACTORIES.items() if factory is value.default_factory):
            return ["defaultdict", encode(dict(value), refer), name]
    for tag, kind in _COLLECTIONS.items():
        if isinstance(value, kind):
            return [tag, [encode(item, refer) for item in value]]
    for tag, kind in _MAPPINGS.items():
        if isinstance(value, kind):
            return [tag, [[encode(key, refer), encode(item, refer)] for key, item in value.items()]]
    for tag, (kind, to_json, _) in _SCALARS.items():
        if isinstance(value, kind):
            return [tag, to_json(value)]
    return refer(value)


def decode(encoded: Any, resolve: Callable[[list[Any]], Any]) -> Any:
    """`resolve` decodes what the other side's `refer` has made."""
    if not isinstance(encoded, list):
        return encoded
    tag, content, *details = encoded
    if tag in _COLLECTIONS:
        return _COLLECTIONS[tag](decode(item, resolve) for item in content)
    if tag in _MAPPINGS:
        return _MAPPINGS[tag]({decode(key, resolve): decode(item, resolve) for key, item in content})
    if tag in _SCALARS:
        return _SCALARS[tag][2](content)
    if tag == "view" and details[0] in _VIEWS.values():
        return getattr(dict(decode(content, resolve)), details[0])()
    if tag == "defaultdict":
        return defaultdict(_FACTORIES[details[0]], decode(content, resolve))
    if tag == "namedtuple":
        fields = namedtuple("Fields", details[0], rename=True)  # type: ignore[misc]
        return fields(*(decode(item, resolve) for item in content))
    if tag == "array":
        import numpy

        if numpy.dtype(details[0]).kind not in _NUMPY_KINDS:
            raise TypeError("an array must hold numbers or text")
        return numpy.array(decode(content, resolve), details[0])
    return resolve(encoded)
