"""A bounded list of a call's latest progress."""

from collections import deque
from collections.abc import Iterator
from typing import Any, Generic, TypeVar

from .._core.jsontext import encode

T = TypeVar("T")


class Recent(Generic[T]):
    """The latest items that fit both a count and a size. The very latest always stays."""

    __slots__ = ("_items", "_max_bytes", "_max_count", "_size", "_sizes")

    def __init__(self, max_count: int, max_bytes: int) -> None:
        self._max_count = max_count
        self._max_bytes = max_bytes
        self._items: deque[T] = deque()
        self._sizes: deque[int] = deque()
        self._size = 0

    def __iter__(self) -> Iterator[T]:
        return iter(self._items)

    def __len__(self) -> int:
        return len(self._items)

    def add(self, item: T, size: int) -> list[T]:
        """Add `item`, and return the old items that had to go."""
        items, dropped = self._items, []
        self._size += size
        while items and (len(items) >= self._max_count or self._size > self._max_bytes):
            dropped.append(items.popleft())
            self._size -= self._sizes.popleft()
        items.append(item)
        self._sizes.append(size)
        return dropped


def size_of_json(value: Any) -> int:
    return len(value) if type(value) is str else len(encode(value))
