"""A cache that lets a client encode each message once, and not again on every turn."""

import weakref
from collections.abc import Callable, Sequence
from typing import Generic, TypeVar

from .._core.messages import Message

T = TypeVar("T")


class _Entry(weakref.ref[Message], Generic[T]):
    __slots__ = ("key", "value")
    key: int
    value: T


class MessageCache(Generic[T]):
    """Remembers one value for each message, until that message is garbage collected.

    Messages are looked up by identity, since hashing one would read all of its text. A value
    must not refer to its message, or the message would never be collected.
    """

    def __init__(self) -> None:
        self._entries: dict[int, _Entry[T]] = {}

    def get_all(self, messages: Sequence[Message], compute: Callable[[Message], T]) -> list[T]:
        """Return the value for each of `messages`, computing those that are not known yet."""
        known = self._entries.get
        return [(known(id(each)) or self._add(each, compute(each))).value for each in messages]

    def _add(self, message: Message, value: T) -> _Entry[T]:
        # Python runs the callback before it can give the same id to another object.
        entry = self._entries[id(message)] = _Entry(message, self._forget)
        entry.key, entry.value = id(message), value
        return entry

    def _forget(self, entry: _Entry[T]) -> None:
        self._entries.pop(entry.key, None)
