"""Turning a Python value into JSON data, or saying which part of it is not."""

import dataclasses
import datetime
import enum
import functools
import math
from collections import deque
from collections.abc import Callable, Mapping, Set, ValuesView
from typing import Any

import attrs
import msgspec

from .._core.jsontext import deeper_than, encode, valid_text
from .pydantic_types import dump_pydantic, is_pydantic
from .schema import Invalid, clip, json_path, reason, show

MAX_DEPTH = 200
_MAX_DIGITS = 4300  # what Python and msgspec will read; msgspec counts a minus sign as one
_INT_RANGE = range(1 - 10 ** (_MAX_DIGITS - 1), 10**_MAX_DIGITS)

_decode = msgspec.json.Decoder().decode


def to_json(value: object) -> Any:
    """A deep copy of `value` made only of dict, list, str, int, float, bool and None.

    Half a surrogate pair becomes U+FFFD. Raises `Invalid`, with the path, for what has no JSON
    form.
    """
    if type(value) is str:
        return valid_text(value)
    if value is None:
        return None
    try:
        # Whatever the encoder changes (NaN, a tuple, bytes, an int key) makes the copy unequal.
        data = encode(value)
        copy = _decode(data)
        if copy == value and not deeper_than(MAX_DEPTH, copy, data):
            return copy
    except Exception:
        pass  # the walk either copes or says where the trouble is
    walk = _Walk()
    try:
        return walk.copy(value)
    except _NotJson as error:
        raise Invalid(f"{json_path(walk.path)}: {error}") from None
    except Exception as error:
        raise Invalid(f"{json_path(walk.path)}: cannot be read: {reason(error)}") from error


class _NotJson(Exception):
    pass


class _Walk:
    """One slow copy. After an exception, `path` is where it happened."""

    def __init__(self) -> None:
        self.path: list[str | int] = []
        self._open: set[int] = set()

    def copy(self, value: Any) -> Any:
        data: Any = value if type(value) in _JSON_TYPES else _unstructure(value)
        if type(data) is str:
            return valid_text(data)
        if type(data) is float and not math.isfinite(data):
            raise _NotJson(f"expected a finite number, got {data}")
        if type(data) is int and data not in _INT_RANGE:
            raise _NotJson(f"expected an integer of at most {_MAX_DIGITS} characters")
        if type(data) is not dict and type(data) is not list:
            return data

        path = self.path
        if id(value) in self._open:
            raise _NotJson("expected JSON, got a value that contains itself")
        if len(path) >= MAX_DEPTH:
            raise _NotJson(f"expected at most {MAX_DEPTH} levels of nesting")
        self._open.add(id(value))
        copy: Any
        if isinstance(data, list):
            copy = []
            for index, item in enumerate(data):
                path.append(index)
                copy.append(self.copy(item))
                path.pop()
        else:
            copy = {}
            for key, item in data.items():
                name = valid_text(key) if type(key) is str else self._name(key)
                if name in copy:
                    raise _NotJson(f"two keys are both {show(name)} in JSON")
                path.append(name)
                copy[name] = self.copy(item)
                path.pop()
        self._open.remove(id(value))
        return copy

    def _name(self, key: object) -> str:
        name = self.copy(key)
        if type(name) not in (str, int):
            raise _NotJson(f"expected a string or integer key, got {_kind(key)}")
        return str(name)


_JSON_TYPES = frozenset({dict, list, str, int, float, bool, type(None)})


def _kind(value: object) -> str:
    if isinstance(value, type):
        return f"the class {clip(value.__qualname__)}"
    return f"a value of type {clip(type(value).__qualname__)}"


def _unstructure(value: object) -> Any:
    """The outermost level of `value`, as one of the JSON types."""
    data = _unstructurer()(value)
    return data if type(data) in _JSON_TYPES else _unstructure(data)


@functools.cache
def _unstructurer() -> Callable[[Any], Any]:
    """A converter that goes one level deep, by each value's own class.

    Left to itself cattrs follows the declared types, which drops the fields of a subclass and
    fails on a hint that it cannot resolve.
    """
    from decimal import Decimal
    from pathlib import PurePath
    from uuid import UUID

    import cattrs

    def refuse(value: object) -> None:
        raise _NotJson(f"expected JSON, got {_kind(value)}")

    def decimal(value: Decimal) -> str:
        if not value.is_finite():
            raise _NotJson(f"expected a finite number, got {value}")
        return str(value)

    def among(*bases: Any) -> Callable[[type], bool]:
        return lambda cls: issubclass(cls, bases)

    def member(value: enum.Enum) -> Any:
        return value.value

    hooks: list[tuple[Callable[[type], bool], Callable[[Any], Any]]] = [
        (among(enum.Enum), member),
        (is_pydantic, dump_pydantic),
        (attrs.has, lambda value: _fields(value, attrs.fields(type(value)))),
        (dataclasses.is_dataclass, lambda value: _fields(value, dataclasses.fields(value))),
        (among(str), str.__str__),
        (among(int), int.__int__),
        (among(float), float.__float__),
        (among(Mapping), lambda mapping: dict(mapping.items())),
        (among(list, tuple, deque, ValuesView), list),
        (among(Set), _ordered),
        (among(datetime.date, datetime.time), lambda moment: moment.isoformat()),
        (among(datetime.timedelta), msgspec.to_builtins),
        (among(Decimal), decimal),
        (among(UUID, PurePath), str),
    ]
    converter = cattrs.BaseConverter()
    converter.register_unstructure_hook_factory(
        lambda cls: True, lambda cls: next((hook for fits, hook in hooks if fits(cls)), refuse)
    )
    # cattrs tries hooks for classes before any factory, and comes with one for each of these.
    for cls, hook in ((str, str.__str__), (bytes, refuse), (PurePath, str), (enum.Enum, member)):
        converter.register_unstructure_hook(cls, hook)
    return converter.unstructure


def _fields(value: object, fields: Any) -> dict[str, Any]:
    return {field.name: getattr(value, field.name) for field in fields if field.init}


def _ordered(items: Set[Any]) -> list[Any]:
    """Sorted if possible, so that a set reads the same in every process."""
    try:
        return sorted(items)
    except TypeError:
        return list(items)
