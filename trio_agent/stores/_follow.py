"""Watching a stored run from any process."""

from collections.abc import AsyncIterator, Sequence
from typing import Any

import attrs
import trio

from .._core.changes import Poller
from .._core.conversations import open_run
from .._core.loading import fold_on
from .._core.messages import Message
from .._core.record import Record
from .._core.run import Run, RunStatus, snapshot_of, status_of, stored_run
from .._core.sources import current_sources
from .._core.steps import view_steps
from .._core.store import Store
from .._tools.checks import check_count
from ._rules import check_finite_seconds


@attrs.frozen(eq=False)
class RunUpdate:
    """What a followed run has added since the previous update."""

    position: int
    """How many entries the run has so far. Pass it as `start` to follow from here."""
    entries: Sequence[bytes] = attrs.field(repr=False)
    """The new journal entries, each a whole JSON object in UTF-8."""
    messages: tuple[Message, ...]
    """The messages that those entries added to the conversation."""
    status: RunStatus
    """Where the run stands."""
    orphaned: bool
    """Whether the run is `running` with no live owner."""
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

    The first update comes at once. An orphaned run is reported once, and followed until someone
    continues it. If you cancel a wait for an update, nothing is lost: iterate again to continue.

    Args:
        store: The store that has the run.
        run_id: The run.
        start: How many entries you have seen already.
        interval: Seconds between two reads.
        past_pauses: By default the last update is the first whose status is not `running`, which
            may be `waiting` or `waiting_for_human`. With this, it is the one that is `completed`.

    Raises:
        LookupError: While iterating, if the run does not exist or is deleted.
        ValueError: While iterating, if the run has fewer than `start` entries.
        StoreError: While iterating, if the store fails.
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
    record: Record = attrs.field(init=False)  # set with the first update

    async def __anext__(self) -> RunUpdate:
        if (last := self.last) is None:
            return await self._first()
        if last.status == "completed" or not (last.status == "running" or self.past_pauses):
            await trio.lowlevel.checkpoint()
            raise StopAsyncIteration
        poller = Poller(self.interval)
        while True:
            await poller.sleep()
            stored = await self.store.read(self.run_id, last.position)
            if stored is None:
                raise LookupError(f"run {self.run_id!r} was deleted")
            seen = len(self.record.messages)
            fold_on(self.record, entries := stored.whole_entries())
            update = self._update(entries, seen, stored.held)
            if update.entries or update.orphaned != last.orphaned:
                return update
            if not stored.held and current_sources().is_virtual:
                poller.slow_down()

    async def _first(self) -> RunUpdate:
        stored = await self.store.read(self.run_id)
        if stored is None:
            raise LookupError(f"there is no run {self.run_id!r} in this store")
        if self.start > len(stored.entries):
            raise ValueError(
                f"start is {self.start}, but run {self.run_id!r} has {len(stored.entries)} entries"
            )
        entries = stored.whole_entries()
        known = entries[: self.start or None]
        run = await open_run(self.store, attrs.evolve(stored, entries=known))
        self.record = record = snapshot_of(run).record
        seen = len(record.messages if self.start else record.inherited)
        fold_on(record, entries[len(known) :])
        return self._update(entries[self.start :], seen, stored.held)

    def _update(self, entries: Sequence[bytes], seen: int, held: bool) -> RunUpdate:
        record, status = self.record, status_of(self.record)
        orphaned = status == "running" and not held
        messages = tuple(record.messages[seen:])
        position = len(record.journal)
        self.last = RunUpdate(position, entries, messages, status, orphaned, record, self.store)
        return self.last
