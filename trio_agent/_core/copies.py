"""Keeps the JSON in public values apart from the JSON in the journal.

Events, steps and messages hold the journal's own lists and dicts. If they handed those out, a
listener that tidied a result would rewrite the run's history. So such a field gives a new copy
each time that it is read, and costs nothing if nobody reads it.
"""

from collections.abc import Callable
from typing import Any, TypeVar

Class = TypeVar("Class", bound=type)

_CONTAINERS = frozenset({dict, list, tuple})


def copy_json(value: Any) -> Any:
    """A copy of `value` that shares no list or dict with it."""
    kind = type(value)
    if kind is dict:
        return {k: copy_json(v) if type(v) in _CONTAINERS else v for k, v in value.items()}
    if kind is list or kind is tuple:
        return kind([copy_json(item) if type(item) in _CONTAINERS else item for item in value])
    return value


def copied_on_read(*fields: str) -> Callable[[Class], Class]:
    """Decorate a slotted attrs class, so that reading one of `fields` gives a copy."""

    def decorate(cls: Class) -> Class:
        for name in fields:
            setattr(cls, name, _copying(getattr(cls, name)))
        return cls

    return decorate


def _copying(slot: Any) -> property:
    return property(lambda self: copy_json(slot.__get__(self)), slot.__set__)
