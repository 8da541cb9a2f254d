"""Where a run's entries go: into memory, into a store too, or into the journal of a call.

Writing never waits, so no cancellation can come between a fact and its entry. One task copies the
journal to the store, and whoever needs an entry to be on disk awaits `save`.
"""

import math
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

import trio

from .._core import journal as j
from .._core.changes import announce_change
from .._core.commits import Delivery, next_commit
from .._core.errors import AgentError, StoreError, describe
from .._core.jsontext import encode
from .._core.model import Usage
from .._core.patches import make_patch
from .._core.record import Record, usage_of
from .._core.run import Run, Snapshot, stored_run
from .._core.store import Store, too_slow, use_store
from .control import Control

_SMALL_STATE = 1000  # bytes. A state that is no larger is stored whole, to be easy to read.
_GATHER_TICKS = 3  # passes of Trio's scheduler, which wait for no I/O and no timer


class Writer:
    """A journal in memory. `on_usage` is told what the run spends, for the run around it."""

    is_stored = False

    def __init__(self, record: Record, on_usage: Callable[[Usage], None] | None = None) -> None:
        self.record = record
        self.root = record  # of the whole tree of sub-agents
        self._on_usage = on_usage

    def write(self, entry: j.Entry) -> None:
        self.record.apply(entry)
        if self._on_usage is not None and (usage := usage_of(entry)) is not None:
            self._on_usage(usage)

    def save_soon(self) -> None:
        """Begin to save what has been written."""

    async def save(self) -> None:
        """Wait until what has been written is saved."""

    async def deliveries(self) -> Sequence[Delivery]:
        return ()

    def as_run(self, output: Any) -> Run[Any]:
        return Run(Snapshot(self.record), output)


class InnerWriter(Writer):
    """Writes inside a call of `outer`: about its own calls, or about its sub-agent's `record`."""

    def __init__(
        self, outer: Writer, wrapper: type[j.Within | j.Nested], call_id: str, record: Record
    ) -> None:
        super().__init__(record)
        self.root, self.is_stored = outer.root, outer.is_stored
        self._outer = outer
        self._wrapper = wrapper
        self._call_id = call_id

    def write(self, entry: Any) -> None:
        self._outer.write(self._wrapper(self._call_id, entry))

    def save_soon(self) -> None:
        self._outer.save_soon()

    async def save(self) -> None:
        await self._outer.save()

    async def deliveries(self) -> Sequence[Delivery]:
        return await self._outer.deliveries()


class StoreWriter(Writer):
    """A journal that is copied to a store. If that fails, it fails the run through `control`.

    `prepare_claim` is awaited before the first commit, and gives that commit's further fields.
    """

    is_stored = True

    def __init__(
        self,
        record: Record,
        on_usage: Callable[[Usage], None] | None,
        store: Store,
        saved: int,
        control: Control,
        prepare_claim: Callable[[], Awaitable[dict[str, Any]]],
    ) -> None:
        super().__init__(record, on_usage)
        self.error: AgentError | None = None
        self._store = store
        self._control = control
        self._prepare_claim = prepare_claim
        self._saved = self._wanted = saved
        self._renew_at = math.inf  # until the run is claimed
        self._work = trio.lowlevel.ParkingLot()
        self._committed = trio.lowlevel.ParkingLot()
        self._last_waiter: trio.Event | None = None
        self._scope = trio.CancelScope(shield=True)

    def as_run(self, output: Any) -> Run[Any]:
        return stored_run(self.record, self._store, self._saved, output)

    async def claim(self) -> None:
        """Create the run in the store, or take it over, with all that has been written."""
        # Shielded, or a cancellation could leave the run held by nobody until its lease lapses.
        # Each operation of the store has its own deadline.
        with trio.CancelScope(shield=True):
            fields = await self._prepare_claim()
            self._renew_at = trio.current_time() + self._store.lease / 3
            await self._commit(claim=self._saved > 0, **fields)

    @trio.lowlevel.enable_ki_protection
    async def keep_saving(self, on_saved: Callable[[], None]) -> None:
        """Commit what is asked for, and renew the lease, until the run's end has been saved."""
        # Shielded, because a cancelled run still saves its end. `close` sets the deadline.
        with self._scope:
            try:
                while not self._has_ended() or self._saved < len(self.record.journal):
                    if self._saved >= self._wanted:
                        with trio.move_on_at(self._renew_at):
                            await self._work.park()
                    await self._let_more_arrive()
                    before = self._saved
                    await (self.claim() if self._renew_at == math.inf else self._commit())
                    if self._saved > before:
                        on_saved()
                    self._committed.unpark_all()
                    if trio.current_time() >= self._renew_at and not self._has_ended():
                        await self._look_for_cancel_request()
            except Exception as error:
                self._fail(error)
        if self._scope.cancelled_caught:
            self._fail(too_slow(self._store))

    async def close(self) -> None:
        """Save the run's end. Check `error` afterwards."""
        self._scope.deadline = deadline = trio.current_time() + self._store.timeout
        self.save_soon()
        # Shielded for as long as `keep_saving` may take, which includes a first commit's own limit.
        with trio.CancelScope(shield=True, deadline=deadline + 3 * self._store.timeout):
            while self._saved < self._wanted and self.error is None:
                await self._committed.park()

    def save_soon(self) -> None:
        # A new run is not stored until its input has passed the guardrails. Otherwise a crash
        # would leave a run that has nothing to ask the model.
        if self._saved or self.record.has_input or self._has_ended():
            self._wanted = len(self.record.journal)
            if self._saved < self._wanted:
                self._work.unpark()

    async def save(self) -> None:
        self.save_soon()
        wanted = self._wanted
        # Callers go on in the order that they came, so that calls start in call order.
        ahead, self._last_waiter = self._last_waiter, (mine := trio.Event())
        try:
            while self._saved < wanted:
                await self._raise_if_failed()
                await self._committed.park()
            if ahead is not None and not ahead.is_set():
                await ahead.wait()
        finally:
            mine.set()

    async def deliveries(self) -> Sequence[Delivery]:
        try:
            stored = await use_store(self._store, self._store.read, self._run_id, self._saved)
        except AgentError as error:  # the tool that asked must not take this for its own failure
            self._control.fail(error, undo=False)
            await trio.lowlevel.checkpoint()
            raise
        return () if stored is None else stored.deliveries

    @property
    def _run_id(self) -> str:
        return self.record.began.run_id

    def _has_ended(self) -> bool:
        return self.record.ended is not None or self.record.released

    async def _let_more_arrive(self) -> None:
        """Unless someone waits, let a call's end share its commit with the next call's start."""
        for _ in range(_GATHER_TICKS):
            if self._committed:
                return
            await trio.lowlevel.checkpoint()

    async def _commit(self, **fields: Any) -> None:
        commit = next_commit(self.record, self._saved, **fields)
        await use_store(self._store, self._store.commit, commit)
        self._saved += len(commit.entries)
        if commit.position == 0 or commit.claim or commit.release or commit.status != "running":
            announce_change()

    async def _look_for_cancel_request(self) -> None:
        self._renew_at = trio.current_time() + self._store.lease / 3
        stored = await use_store(self._store, self._store.read, self._run_id, self._saved)
        if stored is not None and stored.cancel_request is not None:
            self._control.cancel(stored.cancel_request.reason)

    def _fail(self, error: Exception) -> None:
        if not isinstance(error, AgentError):
            cause, error = error, StoreError(f"the run could not be saved: {describe(error)}")
            error.__cause__ = cause
        self.error = error
        self._control.fail(error, undo=False)
        self._committed.unpark_all()

    async def _raise_if_failed(self) -> None:
        if self.error is not None:
            await trio.lowlevel.checkpoint()  # the failure has cancelled the run, unless shielded
            raise self.error


class State:
    """The run's state as tools see it. It is journalled together with their results."""

    def __init__(self, writer: Writer) -> None:
        self._writer = writer
        self.value = writer.record.state  # JSON, which is replaced but never changed in place

    def flush(self) -> None:
        old, new = self._writer.record.state, self.value
        if new is old:
            return
        if len(encode(new)) <= _SMALL_STATE:
            self._writer.write(j.StateSet(new))
        elif patch := make_patch(old, new):
            self._writer.write(j.StatePatched(patch))
        self.discard_changes()

    def discard_changes(self) -> None:
        self.value = self._writer.record.state
