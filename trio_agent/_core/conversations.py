"""Reads stored conversations, and caches them so that each run reads only what is new.

Only a conversation's latest run can change, and runs are only added at the end. So the cache keeps
what the earlier runs add up to, and asks the store for the rest. If the first run that comes back
is not the one that was latest before, a run has been deleted, and everything is read again.
"""

import collections
import threading
import weakref
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any, Protocol

import attrs
import trio

from .commits import StoredJournal
from .loading import beginning_of, fold, passed_on
from .messages import Message
from .record import Record
from .run import Run, stored_run

_CACHE_BYTES = 64 << 20  # for each store. The conversation that was read last is always kept.
_RUNS_BETWEEN_CHECKPOINTS = 50


ReadHistory = Callable[[str, int], Awaitable[list[StoredJournal]]]


class HistoryReader(Protocol):
    async def read_history(self, conversation: str, skip: int = 0) -> list[StoredJournal]: ...


@attrs.frozen
class History:
    """What some runs of a conversation pass on to the next one."""

    messages: tuple[Message, ...] = ()
    call_ids: frozenset[str] = frozenset()
    notes: Mapping[str, Any] = attrs.Factory(dict)  # kept by history hooks
    starts: Mapping[str, int] = attrs.Factory(dict)  # where each run's messages begin, by its id
    size: int = 2000  # roughly the bytes that this takes

    async def followed_by(self, runs: Sequence[StoredJournal]) -> tuple["History", Record | None]:
        """The history once `runs` have been added to it, and the record of the last of them."""
        if not runs:
            return self, None
        added: list[Message] = []
        notes, starts, call_ids, size = dict(self.notes), dict(self.starts), set(), self.size
        # One record at a time: the garbage collector would visit thousands of them again and again.
        for count, stored in enumerate(runs, 1):
            record = await fold(stored, details=False)
            starts[stored.run_id] = len(self.messages) + len(added)
            added += (messages := passed_on(record))
            notes |= record.notes
            call_ids.update([call.id for each in messages for call in each.tool_calls])
            size += sum(map(_size_of, messages))
            if count % _RUNS_BETWEEN_CHECKPOINTS == 0:
                await trio.lowlevel.checkpoint()
        return History(
            self.messages + tuple(added), self.call_ids | call_ids, notes, starts, size
        ), record


@attrs.frozen
class Conversation:
    """A stored conversation, as it was just read."""

    history: History = attrs.Factory(History)
    last: Record | None = None  # the latest run, with its own messages only and without details
    held: bool = False  # whether the latest run has a live owner


@attrs.frozen
class _Cached:
    earlier: History  # of all but the latest run
    latest_began: bytes  # the first entry of the latest run, which no other run has


class _Cache:
    """One store's conversations. The one that was read longest ago is dropped first."""

    def __init__(self) -> None:
        self._conversations: collections.OrderedDict[str, _Cached] = collections.OrderedDict()
        self._size = 0
        self._lock = threading.Lock()  # event loops in several threads may share a store

    def get(self, name: str) -> _Cached | None:
        return self._conversations.get(name)

    def put(self, name: str, cached: _Cached | None) -> None:
        with self._lock:
            if (old := self._conversations.pop(name, None)) is not None:
                self._size -= old.earlier.size
            if cached is not None:
                self._conversations[name] = cached
                self._size += cached.earlier.size
            while self._size > _CACHE_BYTES and len(self._conversations) > 1:
                self._size -= self._conversations.popitem(last=False)[1].earlier.size


_CACHES: weakref.WeakKeyDictionary[HistoryReader, _Cache] = weakref.WeakKeyDictionary()


def _cache_of(store: HistoryReader) -> _Cache:
    try:
        return _CACHES.get(store) or _CACHES.setdefault(store, _Cache())
    except TypeError:  # a store that cannot be hashed, such as a dataclass, gets no cache
        return _Cache()


async def read_conversation(store: HistoryReader, name: str, read: ReadHistory) -> Conversation:
    """`read` calls `store.read_history`. Raises `StoreError` if that fails or a run is damaged."""
    cache = _cache_of(store)
    if (cached := cache.get(name)) is not None:
        runs = await read(name, len(cached.earlier.starts))
        if not runs or runs[0].entries[0] != cached.latest_began:
            cache.put(name, cached := None)
    if cached is None:
        cached, runs = _Cached(History(), b""), await read(name, 0)
        if not runs:
            return Conversation()

    earlier, _ = await cached.earlier.followed_by(runs[:-1])
    history, last = await earlier.followed_by(runs[-1:])
    cache.put(name, _Cached(earlier, runs[-1].entries[0]))
    return Conversation(history, last, runs[-1].held)


def _size_of(message: Message) -> int:
    size = len(message.text) + sum(len(call.arguments) for call in message.tool_calls)
    size += sum(len(each.data or b"") for each in message.attachments)
    return 500 + (size if message.native is None else 2 * size + 2000)


async def open_run(store: HistoryReader, stored: StoredJournal) -> Run[Any]:
    """The `Run` of a whole stored journal, on top of the conversation that came before it."""
    inherited: Sequence[Message] = ()
    if (name := beginning_of(stored).conversation) is not None:
        history = (await read_conversation(store, name, store.read_history)).history
        inherited = history.messages[: history.starts.get(stored.run_id, 0)]
    record = await fold(stored, inherited)
    return stored_run(record, store, len(record.journal))
