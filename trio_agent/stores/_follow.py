"""Watching a stored run from any process."""

from collections.abc import AsyncIterator, Sequence
from typing import Any

import attrs
import trio

from .._core.loading import fold_on, open_run
from .._core.messages import Message
from .._core.record import Record
from .._core.run import Run, RunStatus, snapshot_of, status_of, stored_run
from .._core.steps import view_steps
from .._core.store import Store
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
            # Both are cached in the record, so that the next update has only its news to add.
            _ = view_steps(record), record.usage
            return stored_run(record.copy(), self._store, self.position)
        earlier = Record.replay(record.journal[: self.position], record.inherited)
        return stored_run(earlier, self._store, self.position)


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
            seen = len(last._record.messages)
            fold_on(last._record, stored.entries)
            update = self._update(last._record, stored.entries, seen, stored.held)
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
        known = stored.entries[: self.start or None]
        record = snapshot_of(await open_run(self.store, attrs.evolve(stored, entries=known))).record
        seen = len(record.messages if self.start else record.inherited)
        fold_on(record, stored.entries[len(known) :])
        return self._update(record, stored.entries[self.start :], seen, stored.held)

    def _update(self, record: Record, entries: Sequence[bytes], seen: int, held: bool) -> RunUpdate:
        status = status_of(record)
        orphaned = status == "running" and not held
        messages = tuple(record.messages[seen:])
        position = len(record.journal)
        return RunUpdate(position, entries, messages, status, orphaned, record, self.store)
