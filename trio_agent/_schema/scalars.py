"""The classes that JSON carries as a single value."""

import datetime
import functools
from collections.abc import Callable
from typing import Any

import msgspec

from .shapes import Shape, parsed


def _is_a(cls: type) -> Callable[[Any], bool]:
    return lambda value: type(value) is cls


_BUILT_IN = {
    str: Shape({"type": "string"}, Any, _is_a(str)),
    bool: Shape({"type": "boolean"}, Any, _is_a(bool)),
    type(None): Shape({"type": "null"}, Any, _is_a(type(None))),
    int: Shape({"type": "integer"}, int, _is_a(int)),
    float: Shape({"type": "number"}, float, lambda v: type(v) is int or isinstance(v, float)),
}


def scalar(cls: object) -> Shape | None:
    """Return the shape of `cls`, or `None` if it is not such a class."""
    if not isinstance(cls, type):
        return None
    if cls in _BUILT_IN:
        return _BUILT_IN[cls]
    if cls.__module__ in ("datetime", "decimal", "uuid") and (text := _texts().get(cls)):
        format, parse, expected = text
        return Shape({"type": "string", "format": format}, parsed(parse, expected), _is_a(cls))
    if cls.__module__.partition(".")[0] == "pathlib":
        return Shape({"type": "string"}, parsed(cls, "a path"), lambda v: isinstance(v, cls))
    return None


@functools.cache
def _texts() -> dict[type, tuple[str, Any, str]]:
    """Return the `format`, parser and description of each class that is written as a string."""
    from decimal import Decimal
    from uuid import UUID

    def decimal(text: str) -> Decimal:
        if not (value := Decimal(text)).is_finite():
            raise ValueError("not finite")
        return value

    return {
        datetime.datetime: (
            "date-time",
            datetime.datetime.fromisoformat,
            'a date and time such as "2030-01-31T09:30:00Z"',
        ),
        datetime.date: ("date", datetime.date.fromisoformat, 'a date such as "2030-01-31"'),
        datetime.time: ("time", datetime.time.fromisoformat, 'a time such as "09:30:00"'),
        datetime.timedelta: (
            "duration",
            functools.partial(msgspec.convert, type=datetime.timedelta),
            'a duration such as "P1DT2H30M"',
        ),
        Decimal: ("decimal", decimal, 'a decimal such as "12.50"'),
        UUID: ("uuid", UUID, "a UUID"),
    }
