"""Turning a Python value into JSON data, or saying which part of it has no JSON form."""

import contextlib
import dataclasses
import datetime
import enum
import functools
import math
import sys
from collections import deque
from collections.abc import Callable, Mapping, Set, ValuesView
from typing import Any

import attrs
import msgspec

from .._core.jsontext import deeper_than, encode, valid_text
from .dialect import JSON_TYPES
from .pydantic_types import dump_pydantic, is_pydantic
from .schema import Invalid, Schema, clip, json_path, reason, show
from .structuring import attribute

MAX_DEPTH = 200
_MAX_DIGITS = 4300  # what Python and msgspec will read; msgspec counts a minus sign as one
_LEAST, _MOST = -(10 ** (_MAX_DIGITS - 1)), 10**_MAX_DIGITS
_LONG_TEXT = 4096
_SCALARS = frozenset(JSON_TYPES) - {dict, list}

_decode = msgspec.json.Decoder().decode
_encode_leniently = msgspec.json.Encoder(enc_hook=lambda unknown: None).encode


def to_json(value: object) -> Any:
    """Return a deep copy of `value` made only of dict, list, str, int, float, bool and None.

    Half a surrogate pair becomes U+FFFD.

    Raises:
        Invalid: Part of the value has no JSON form. The message has the path to it.
    """
    return _to_json(value, computed=True)


def validate_value(schema: Schema, value: object) -> Any:
    """Like `schema.validate`, for a value that need not be JSON.

    An instance of the schema's own type is returned as it is. Building it again would run its
    validators twice, and lose whatever its constructor does not take.
    """
    if schema.json_schema is None:
        return schema.validate(value)
    if schema.is_instance is None or type(value) in _SCALARS:
        return schema.validate(to_json(value))
    if (copy := _copy_if_json(value)) is not None:
        return schema.validate(copy)
    with contextlib.suppress(RecursionError):  # a cycle, which is reported below
        if schema.is_instance(value):
            return value
    return schema.validate(_to_json(value, computed=False))


def _to_json(value: object, *, computed: bool) -> Any:
    """`computed` says whether to include the fields that a class's constructor does not take."""
    if type(value) is dict:
        for item in value.values():
            if type(item) is str and len(item) > _LONG_TEXT:
                return _sharing_text(value, computed)
    try:
        if type(value) not in _SCALARS:
            if (copy := _copy_if_json(value)) is not None:
                return copy
            # If cattrs fails, `_checked_copy` meets the same failure, and knows the path to it.
            with contextlib.suppress(Exception):
                value = _unstructurer(computed)(value)
            if (copy := _copy_if_json(value)) is not None:
                return copy
        return _checked_copy(value, (), computed)
    except _NotJson as error:
        raise Invalid(f"{json_path(reversed(error.path))}: {error}") from error.__cause__
    except RuntimeError as error:  # the stack ran out, or another thread changed the value
        raise Invalid(f"$: cannot be read: {reason(error)}") from error


def _copy_if_json(value: object) -> Any:
    """Copy a dict or list that is JSON already, in C. Return `None` for any other value."""
    if type(value) is not dict and type(value) is not list:
        return None
    try:
        # Whatever the codec changes (NaN, a tuple, bytes, an int key) makes the copy unequal.
        text = encode(value)
        copy = _decode(text)
        return copy if copy == value and not deeper_than(MAX_DEPTH, copy, text) else None
    except Exception:
        return None


def _sharing_text(data: dict[Any, Any], computed: bool) -> dict[str, Any]:
    """Like `_to_json`, but share the strings, which the codec would copy twice."""
    rest = {key: None if type(item) is str else item for key, item in data.items()}
    copies = _to_json(rest, computed=computed)
    return {
        key: valid_text(item) if type(item) is str else copy
        for (key, copy), item in zip(copies.items(), data.values(), strict=True)
    }


class _NotJson(Exception):
    def __init__(self, problem: str) -> None:
        super().__init__(problem)
        self.path: list[str | int] = []  # extended as the stack unwinds, so innermost first


def _checked_copy(value: Any, enclosing: tuple[int, ...], computed: bool) -> Any:
    """Copy a value part by part, to repair its text and keys, or find the part that is not JSON."""
    data = value if type(value) in JSON_TYPES else _unstructure(value, computed)
    kind = type(data)
    if kind is str:
        return valid_text(data)
    if kind is not dict and kind is not list:
        if kind is int and not _LEAST < data < _MOST:
            raise _NotJson(f"expected an integer of at most {_MAX_DIGITS} characters")
        if kind is float and not math.isfinite(data):
            raise _NotJson(f"expected a finite number, got {data}")
        return data

    if id(value) in enclosing:
        raise _NotJson("expected JSON, got a value that contains itself")
    if len(enclosing) == MAX_DEPTH:
        raise _NotJson(f"expected at most {MAX_DEPTH} levels of nesting")
    enclosing += (id(value),)
    copy: Any = _with_text_keys(data) if kind is dict else data.copy()
    try:
        for step, item in copy.items() if kind is dict else enumerate(copy):
            copy[step] = _checked_copy(item, enclosing, computed)
    except _NotJson as error:
        error.path.append(step)
        raise
    return copy


def _with_text_keys(data: dict[Any, Any]) -> dict[str, Any]:
    renamed = {}
    for key, item in data.items():
        name = key if type(key) is str and key.isascii() else _checked_copy(key, (), True)
        if type(name) not in (str, int):
            raise _NotJson(f"expected a string or integer key, got {_describe(key)}")
        if (name := str(name)) in renamed:
            raise _NotJson(f"two keys are both {show(name)} in JSON")
        renamed[name] = item
    return renamed


def _describe(value: object) -> str:
    if isinstance(value, type):
        return f"the class {clip(value.__qualname__)}"
    return f"a value of type {clip(type(value).__qualname__)}"


def _unstructure(value: object, computed: bool) -> Any:
    try:
        data = _unstructurer(computed)(value)
    except RecursionError:
        problem = f"expected at most {MAX_DEPTH} levels of nesting, got a value that is deeper"
        raise _NotJson(f"{problem} or contains itself") from None
    except Exception as error:
        raise _NotJson(f"cannot be read: {reason(error)}") from error
    if type(data) not in JSON_TYPES:
        raise _NotJson(f"expected JSON, got {_describe(data)}")
    return data


@functools.cache
def _unstructurer(computed: bool) -> Callable[[Any], Any]:
    """Return cattrs' `unstructure`, set up for JSON. It leaves keys and unknown objects alone.

    Every value goes by its own class. Going by declared types, as cattrs does by default, would
    drop the fields of a subclass, and fail on a hint that cannot be resolved.
    """
    from decimal import Decimal
    from pathlib import PurePath
    from uuid import UUID

    import cattrs
    from cattrs.cols import iterable_unstructure_factory, mapping_unstructure_factory

    def keep(value: Any, _: Any = None) -> Any:
        return value

    converter = cattrs.BaseConverter()

    def unstructure(value: Any) -> Any:
        return (
            value if type(value) in _SCALARS else converter.get_unstructure_hook(type(value))(value)
        )

    converter.register_unstructure_hook_func(lambda cls: cls is Any, unstructure)
    as_list = iterable_unstructure_factory(list[Any], converter, unstructure_to=list)
    as_dict = mapping_unstructure_factory(
        dict[Any, Any], converter, unstructure_to=dict, key_handler=keep
    )
    hooks: list[tuple[Any, Callable[[Any], Any]]] = [
        (int, int.__int__),
        (float, float.__float__),
        (Mapping, as_dict),
        ((list, tuple, deque, ValuesView), as_list),
        (Set, lambda items: as_list(_sorted_if_possible(items))),
        ((datetime.date, datetime.time), lambda moment: moment.isoformat()),
        (datetime.timedelta, msgspec.to_builtins),
        (Decimal, lambda number: str(number) if number.is_finite() else float(number)),
        ((UUID, PurePath), str),
    ]

    def make_hook(cls: Any) -> Callable[[Any], Any]:
        if cls in _SCALARS:
            return keep
        if is_pydantic(cls):
            return functools.partial(dump_pydantic, computed=computed, fallback=to_json)
        if attrs.has(cls) or dataclasses.is_dataclass(cls):
            return _record_hook(cls, converter, computed)
        numpy = sys.modules.get("numpy")  # no value is NumPy's unless it has been imported
        if numpy and issubclass(cls, numpy.ndarray | numpy.generic):
            return lambda value: _from_numpy(value, unstructure)
        return next((hook for bases, hook in hooks if issubclass(cls, bases)), keep)

    def member(value: enum.Enum) -> Any:
        return unstructure(value.value)

    converter.register_unstructure_hook_factory(lambda cls: cls is not Any, make_hook)
    # cattrs tries hooks for classes before any factory, and comes with one for each of these.
    for cls, hook in ((str, str.__str__), (PurePath, str), (enum.Enum, member)):
        converter.register_unstructure_hook(cls, hook)
    return unstructure


def _record_hook(cls: Any, converter: Any, computed: bool) -> Callable[[Any], Any]:
    """Return the hook for an attrs class or a dataclass.

    A field with `init=False` may hold a lock, a cache or a link to a parent as well as a result.
    It is left out if it is private, is not set, or has no JSON form.
    """
    from cattrs.gen import make_dict_unstructure_fn_from_attrs

    fields: Any = attrs.fields(cls) if attrs.has(cls) else dataclasses.fields(cls)
    given = [attribute(field.name, type=Any) for field in fields if field.init]
    unstructure = make_dict_unstructure_fn_from_attrs(
        given, object, converter, _cattrs_use_linecache=False
    )
    others = [field.name for field in fields if not (field.init or field.name.startswith("_"))]

    def with_others(value: object) -> dict[str, Any]:
        data = unstructure(value)
        for name in others:
            with contextlib.suppress(AttributeError, Invalid):
                if not _is_cyclic(item := getattr(value, name)):
                    data[name] = to_json(item)
        return data

    return with_others if computed and others else unstructure


def _is_cyclic(value: object) -> bool:
    try:
        _encode_leniently(value)
    except Exception as error:
        return isinstance(error, RecursionError)
    return False


def _from_numpy(value: Any, unstructure: Callable[[Any], Any]) -> Any:
    kind = value.dtype.kind
    if kind == "M":  # `tolist` would give a count of nanoseconds
        value = value.astype(str)
    elif kind == "m":
        value = value.astype("timedelta64[us]")
    elif kind == "f" and value.dtype.itemsize != 8:  # so that float32(0.1) is 0.1
        value = value.astype(str).astype(float)
    data = value.tolist()
    return data if kind in "biufMU" or type(data) is type(value) else unstructure(data)


def _sorted_if_possible(items: Set[Any]) -> list[Any]:
    """Sort a set, so that it reads the same in every process."""
    try:
        return sorted(items)
    except TypeError:
        return list(items)
