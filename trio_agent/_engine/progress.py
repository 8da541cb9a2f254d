"""A bounded list of a call's latest progress."""

import itertools
from collections import deque
from collections.abc import Callable
from typing import Any, Generic, TypeVar

from .._core.jsontext import encode

T = TypeVar("T")


class Recent(Generic[T]):
    """The latest items that fit both a count and a size. The very latest always stays."""

    __slots__ = ("_items", "_max_bytes", "_max_count", "_on_drop", "_size")

    def __init__(
        self, max_count: int, max_bytes: int, on_drop: Callable[[T], None] | None = None
    ) -> None:
        self._max_count = max_count
        self._max_bytes = max_bytes
        self._on_drop = on_drop
        self._items: deque[tuple[T, int]] = deque()
        self._size = 0

    def add(self, item: T, size: int) -> None:
        items = self._items
        self._size += size
        while items and (len(items) >= self._max_count or self._size > self._max_bytes):
            dropped, freed = items.popleft()
            self._size -= freed
            if self._on_drop is not None:
                self._on_drop(dropped)
        items.append((item, size))

    def latest(self, count: int) -> list[tuple[T, int]]:
        """Up to `count` items, each with its size, oldest first."""
        return list(itertools.islice(reversed(self._items), count))[::-1]


def size_of_json(value: Any) -> int:
    return len(value) if type(value) is str else len(encode(value))
