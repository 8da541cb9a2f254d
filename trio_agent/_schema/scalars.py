"""The classes that JSON carries as a single value."""

import datetime
import functools
from typing import Any

import msgspec

from .builders import parsed

_PLAIN = {str: "string", bool: "boolean", type(None): "null"}
_INTEGER = parsed(int, "an integer")
_FLOAT = parsed(float, "a number that fits a float")


def scalar(cls: object) -> tuple[dict[str, Any], Any] | None:
    """The schema and target of `cls`, if it is one of these."""
    if not isinstance(cls, type):
        return None
    if cls in _PLAIN:
        return {"type": _PLAIN[cls]}, Any
    if cls is int:
        return {"type": "integer"}, _INTEGER
    if cls is float:
        return {"type": "number"}, _FLOAT
    if (text := _texts().get(cls)) is not None:
        format, parse, expected = text
        return {"type": "string", "format": format}, parsed(parse, expected)
    if cls.__module__.partition(".")[0] == "pathlib":
        return {"type": "string"}, parsed(cls, "a path")
    return None


@functools.cache
def _texts() -> dict[type, tuple[str, Any, str]]:
    from decimal import Decimal
    from uuid import UUID

    def decimal(text: str) -> Decimal:
        if not (number := Decimal(text)).is_finite():
            raise ValueError("not finite")
        return number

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
