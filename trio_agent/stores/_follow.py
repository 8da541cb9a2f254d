"""Watching a stored run from any process."""

from collections.abc import AsyncIterator, Sequence
from typing import Any

import attrs
import trio

from .._core import journal as j
from .._core.errors import StoreError
from .._core.messages import Message
from .._core.record import Record
from .._core.run import Run, RunStatus
from .._core.store import Store, open_run
from .._tools.checks import check_count
from ._rules import check_finite_seconds


@attrs.frozen(eq=False)
class RunUpdate:
    """What a followed run has added since the update before.

    `entries` are the new journal entries, each a JSON object, and `messages` are those that they
    added to the conversation. `position` counts all entries so far: give it as `start` to follow
    on from here. A run is `orphaned` while it is `running` with no live owner.
    """

    position: int
    entries: Sequence[bytes] = attrs.field(repr=False)
    messages: tuple[Message, ...]
    status: RunStatus
    orphaned: bool
    _record: Record = attrs.field(repr=False)  # the follower's own, which goes on growing
    _store: Store = attrs.field(repr=False)

    @property
    def run(self) -> Run[Any]:
        """The whole run as of this update. Unlike the rest, its cost grows with the run."""
        record = self._record
        if len(record.journal) == self.position:
            return Run(record.fork(), saved=self.position, store=self._store)
        earlier = Record.replay(record.journal[: self.position], record.inherited)
        return Run(earlier, saved=self.position, store=self._store)


def follow_run(
    store: Store, run_id: str, *, start: int = 0, interval: float = 0.1, past_pauses: bool = False
) -> AsyncIterator[RunUpdate]:
    """Iterate over a stored run's progress, asking `store` for news every `interval` seconds.

    The first update comes at once, with everything after the first `start` entries. The last is
    the first in which the run is not `running` or, with `past_pauses`, the one where it is
    `completed`. An orphaned run is reported once, and followed until someone continues it.

    Iterating raises `LookupError` if the run does not exist or is deleted, `ValueError` if it is
    shorter than `start`, and `StoreError`. A cancelled wait loses nothing: iterate again to go on.
    """
    check_count("start", start, least=0)
    return _Follower(store, run_id, start, check_finite_seconds("interval", interval), past_pauses)


@attrs.define
class _Follower(AsyncIterator[RunUpdate]):
    store: Store
    run_id: str
    start: int
    interval: float
    past_pauses: bool
    last: RunUpdate | None = None

    async def __anext__(self) -> RunUpdate:
        if (last := self.last) is None:
            self.last = await self._first()
            return self.last
        if last.status == "completed" or not (last.status == "running" or self.past_pauses):
            await trio.lowlevel.checkpoint()
            raise StopAsyncIteration
        while True:
            await trio.sleep(self.interval)
            stored = await self.store.read(self.run_id, last.position)
            if stored is None:
                raise LookupError(f"run {self.run_id!r} was deleted")
            update = self._advance(last._record, stored.entries, stored.held)
            if update.entries or update.orphaned != last.orphaned:
                self.last = update
                return update

    async def _first(self) -> RunUpdate:
        stored = await self.store.read(self.run_id)
        if stored is None:
            raise LookupError(f"there is no run {self.run_id!r} in this store")
        if self.start > len(stored.entries):
            raise ValueError(
                f"start is {self.start}, but run {self.run_id!r} has {len(stored.entries)} entries"
            )
        known = max(self.start, 1)  # a record needs its first entry
        run = await open_run(self.store, attrs.evolve(stored, entries=stored.entries[:known]))
        update = self._advance(run._record, stored.entries[known:], stored.held)
        if self.start:
            return update
        history = run._record.began.history
        return attrs.evolve(update, entries=stored.entries, messages=history + update.messages)

    def _advance(self, record: Record, entries: Sequence[bytes], held: bool) -> RunUpdate:
        seen = len(record.messages)
        try:
            for entry in entries:
                record.apply(j.decode(entry, j.Entry))
        except (ValueError, LookupError) as error:
            raise StoreError(f"cannot follow run {self.run_id!r}: {error}") from None
        status = Run(record).status
        orphaned = status == "running" and not held
        messages = tuple(record.messages[seen:])
        position = len(record.journal)
        return RunUpdate(position, entries, messages, status, orphaned, record, self.store)
