"""Reads stored runs for a worker, and caches recent ones so that a step reads only new entries."""

from collections.abc import AsyncIterator
from typing import Any

import attrs
import trio

from trio_agent import Run, Store
from trio_agent.stores import RunUpdate, StoredJournal, follow_run

_POLL = 0.25  # seconds between reads of a run that someone holds
_AT_ONCE = 1e-9  # a follower's interval. We ask it only when we know that there are new entries.
# A run is evicted only when both limits are exceeded. Otherwise, large runs that take turns would
# each be read whole at every step. By default a worker runs 100 activities at once.
_REMEMBERED_RUNS = 100
_REMEMBERED_BYTES = 64 << 20
_BYTES_OF_ANY_RUN = 4096


@attrs.frozen
class Seen:
    """A run as it was just read."""

    run: Run[Any]
    position: int  # the length of its journal
    stored: StoredJournal  # its lease, deliveries and cancel request, and only its last entry


@attrs.frozen
class _Cached:
    run: Run[Any]
    position: int
    size: int  # roughly, in bytes
    follower: AsyncIterator[RunUpdate]
    last_entry: bytes | None = None  # tells this run from a later one with the same id


class Journals:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._recent: dict[str, _Cached] = {}  # oldest first
        self._size = 0

    async def read(self, run_id: str) -> Seen | None:
        """The run as it stands, or `None` if there is no such run."""
        cached = self._forget(run_id)  # so that two tasks never share a follower
        while cached := cached or await self._read_whole(run_id):
            tail = await self._store.read(run_id, cached.position - 1)
            if tail is None or not tail.entries or cached.last_entry not in (None, tail.entries[0]):
                cached = None  # the run was deleted, and its id may have been used again
            elif len(tail.entries) > 1:
                cached = await _read_more(cached.follower, cached.size)
            else:
                self._remember(attrs.evolve(cached, last_entry=tail.entries[0]))
                return Seen(cached.run, cached.position, tail)
        return None

    async def once_free(self, seen: Seen | None) -> Seen | None:
        """The run once nobody holds it: its owner has finished, or its lease has lapsed."""
        while seen is not None and seen.stored.held:
            await trio.sleep(_POLL)
            seen = await self.read(seen.run.id)
        return seen

    async def _read_whole(self, run_id: str) -> _Cached | None:
        follower = follow_run(self._store, run_id, interval=_AT_ONCE, past_pauses=True)
        if (cached := await _read_more(follower, _BYTES_OF_ANY_RUN)) and cached.run.conversation:
            history = sum(len(message.text) for message in cached.run.messages)
            return attrs.evolve(cached, size=cached.size + history)
        return cached

    def _remember(self, cached: _Cached) -> None:
        self._forget(cached.run.id)
        if cached.run.status != "completed":
            self._recent[cached.run.id] = cached
            self._size += cached.size
        while len(self._recent) > _REMEMBERED_RUNS and self._size > _REMEMBERED_BYTES:
            self._forget(next(iter(self._recent)))

    def _forget(self, run_id: str) -> _Cached | None:
        if cached := self._recent.pop(run_id, None):
            self._size -= cached.size
        return cached


async def _read_more(follower: AsyncIterator[RunUpdate], size: int) -> _Cached | None:
    try:
        update = await anext(follower)
    except LookupError:
        return None
    size += sum(map(len, update.entries)) + sum(len(each.text) for each in update.messages)
    return _Cached(update.run, update.position, size, follower)
