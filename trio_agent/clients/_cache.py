"""A cache that lets a client encode each message once, and not again on every turn."""

import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import Generic, TypeVar

from .._core.messages import Message

T = TypeVar("T")


class MessageCache(Generic[T]):
    """Remembers one value for each message, until that message is garbage collected.

    Messages are looked up by identity, since hashing one would read all of its text. A value
    must not refer to its message, or the message would never be collected.
    """

    def __init__(self) -> None:
        self._values: dict[int, T] = {}
        self._watchers: dict[int, weakref.ref[Message]] = {}

    def get_all(self, messages: Sequence[Message], compute: Callable[[Message], T]) -> list[T]:
        """Return the value for each of `messages`, computing those that are not known yet."""
        known = self._values.get
        return [known(id(message)) or self._add(message, compute(message)) for message in messages]

    def _add(self, message: Message, value: T) -> T:
        key = id(message)
        # Python runs the callback before it can give the same id to another object.
        self._watchers[key] = weakref.ref(message, partial(self._forget, key))
        self._values[key] = value
        return value

    def _forget(self, key: int, _watcher: object) -> None:
        self._values.pop(key, None)
        self._watchers.pop(key, None)
