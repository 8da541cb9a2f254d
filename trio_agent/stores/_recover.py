"""Continues the stored runs that need it: those that are due, and those whose process died."""

import contextlib
import inspect
import logging
import math
from collections.abc import Awaitable, Callable, Iterable, Mapping
from typing import Any

import attrs
import trio

from .._core.changes import Poller, announce_change
from .._core.commits import RunSummary, StoredJournal, is_due
from .._core.conversations import open_run
from .._core.errors import AgentError, RunConflictError, StoreError, Ungrouped
from .._core.loading import fold
from .._core.model import ModelClient
from .._core.run import Run, snapshot_of
from .._core.sources import current_sources
from .._core.store import Store, end_run, outdated, use_store
from .._engine.agent import Agent
from .._tools.checks import check_count
from ._rules import check_finite_seconds

_LOG = logging.getLogger("trio_agent.stores")
_DUE_INTERVAL = 0.5  # seconds between two looks for due runs
_SHORTEST_SLEEP = 0.01
_LONGEST_BACKOFF = 64  # intervals
_HUNG_AFTER = 4  # leases in which a run has saved nothing
_SAVE_RETRY_PAUSE = 0.25
_OUTAGE_GRACE = 2.0  # seconds that owners get to save their runs, once a failed store is back
_CRASHES_TO_ISOLATE = 2
_CRASHES_TO_FAIL = 3
_TEMPORAL_KEY = "temporal_run_id"  # in the metadata of the runs that Temporal recovers itself

_Options = Mapping[str, Any]
_GetOptions = Callable[[RunSummary], _Options | Awaitable[_Options]]


async def recover_runs(
    store: Store,
    agents: Agent[Any] | Iterable[Agent[Any]],
    *,
    client: ModelClient,
    deps: Any = None,
    options: _GetOptions | None = None,
    concurrency: int = 10,
    interval: float | None = None,
    task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED,
) -> None:
    """Continue the runs of `agents` that are due or orphaned, until cancelled.

    A run is due at its `wake_at`, when a delivery that it waits for comes, and when someone asks to
    cancel it. It is woken within a second if fewer than `concurrency` runs are at work. Any number
    of processes may call this: each run goes to one of them. Temporal's runs are left alone.

    A run whose process has died twice with no progress is continued by itself. The third time, it
    is failed. Failures of runs and of the store are logged to `trio_agent.stores`, and not raised.

    Cancelling this cancels the runs at work without undoing anything. They are saved as orphans,
    which another process can take at once.

    Args:
        store: The store to watch.
        agents: The agents whose runs to continue.
        client: The model client for those runs.
        deps: Their `deps`.
        options: A plain or async function from a `RunSummary` to further arguments for that run's
            `continue_run`. Use it for the options that a run was given and could not save. A run
            that lacks one is logged once, and left.
        concurrency: The most runs to work on at once. A run that has saved nothing for four leases
            is not cancelled, but it no longer counts.
        interval: Seconds between two looks for orphans. By default, a third of the lease.
        task_status: For `nursery.start`.

    Raises:
        TypeError: An argument has the wrong type.
        ValueError: `agents` is empty or repeats an id, or a number is not positive.
        StoreError: The store was written for trio-agent 0.1.
    """
    by_id = _by_id([agents] if isinstance(agents, Agent) else agents)
    check_count("concurrency", concurrency, least=1)
    interval = store.lease / 3 if interval is None else check_finite_seconds("interval", interval)
    try:
        inspect.signature(store.list).bind(due_by=0)
    except TypeError:
        raise outdated(store, "cannot list runs with due_by=") from None
    schedule = _Schedule(store, by_id, interval)
    arguments = {"client": client, "deps": deps, "store": store, "on_cancel": "release"}
    async with trio.open_nursery() as nursery:
        task_status.started()
        await _Recovery(store, by_id, arguments, options, schedule, nursery).serve(concurrency)


def _by_id(agents: Iterable[Agent[Any]]) -> dict[str, Agent[Any]]:
    found: dict[str, Agent[Any]] = {}
    for agent in agents:
        if not isinstance(agent, Agent):
            raise TypeError(f"agents must come from create_agent, not be {type(agent).__name__}")
        if found.setdefault(agent.id, agent) is not agent:
            raise ValueError(f"two of the agents have the id {agent.id!r}")
    if not found:
        raise ValueError("agents is empty: give the agents whose runs are to be recovered")
    return found


@attrs.frozen
class _Delay:
    """Keeps a run from being tried again too soon, while it is as `summary` says."""

    summary: RunSummary
    seconds: float
    until: float  # by Trio's clock

    def applies_to(self, summary: RunSummary) -> bool:
        if self.seconds == math.inf and summary.updated_at != self.summary.updated_at:
            return False
        return summary.due_at == self.summary.due_at


class _Schedule:
    """Decides which runs to continue, and when to look for more."""

    def __init__(self, store: Store, agent_ids: Iterable[str], interval: float) -> None:
        self.taken: set[str] = set()  # the runs that this task is dealing with
        self._store = store
        self._agent_ids = set(agent_ids)
        self._interval = interval
        self._due_interval = min(interval, _DUE_INTERVAL)
        self._poller = Poller(self._due_interval)
        self._delays: dict[str, _Delay] = {}
        self._next_look = self._next_orphan_look = -math.inf
        self._store_is_down = False

    async def next_runs(self) -> list[RunSummary]:
        """Wait for the next look, and take the runs that it finds. There may be none."""
        if self._next_look > -math.inf:
            await self._poller.sleep(max(self._next_look - trio.current_time(), _SHORTEST_SLEEP))
        self._next_look = math.inf
        try:
            runs = await use_store(self._store, self._look)
        except StoreError:
            if not self._store_is_down:
                _LOG.exception("could not look for runs to continue")
            self._store_is_down = True
            self._poller.reset()
            return []
        self.taken.update(run.id for run in runs)
        return runs

    async def _look(self) -> list[RunSummary]:
        sources, clock = current_sources(), trio.current_time()
        # With virtual time, nothing changes unannounced except that a lease may lapse.
        is_idle = sources.is_virtual and not await self._store.list(
            status="running", orphaned=False, limit=1
        )
        if sources.is_virtual:
            self._poller.slow_down()
        if self._store_is_down:
            self._next_orphan_look = clock + min(_OUTAGE_GRACE, self._store.lease)
        looks_for_orphans = clock >= self._next_orphan_look
        orphans = await self._store.list(orphaned=True) if looks_for_orphans else []
        if looks_for_orphans:
            self._next_orphan_look = clock + self._interval
        if not (is_idle and looks_for_orphans):
            self._next_look = self._next_orphan_look
        ahead = min(self._poller.pause, self._next_look - clock)
        due = await self._store.list(due_by=sources.now() + ahead)
        self._store_is_down = False

        due.sort(key=lambda run: (run.due_at, run.number))
        found = {run.id: run for run in (*due, *reversed(orphans))}
        if looks_for_orphans:
            for run_id in self._delays.keys() - found.keys() - self.taken:
                del self._delays[run_id]
        ready = []
        for run in filter(self._is_ours, found.values()):
            if (wait := self._seconds_until_ready(run)) <= 0:
                ready.append(run)
            else:
                self._next_look = min(self._next_look, trio.current_time() + wait)
        return ready

    def _is_ours(self, run: RunSummary) -> bool:
        is_free = run.id not in self.taken and _TEMPORAL_KEY not in run.metadata
        return is_free and run.agent_id in self._agent_ids

    def _seconds_until_ready(self, run: RunSummary) -> float:
        if (delay := self._delays.get(run.id)) is not None and delay.applies_to(run):
            return delay.until - trio.current_time()
        return 0 if run.due_at is None else run.due_at - current_sources().now()

    def back_off(self, run: RunSummary) -> None:
        """If the run is found like this again, wait twice as long as the last time."""
        seconds = self._interval if run.due_at is None else self._due_interval
        if (delay := self._delays.get(run.id)) is not None and delay.applies_to(run):
            seconds = delay.seconds
        seconds = min(2 * seconds, _LONGEST_BACKOFF * self._interval)
        self._delays[run.id] = _Delay(run, seconds, trio.current_time() + seconds)

    def give_up(self, run: RunSummary) -> None:
        """Leave the run until someone else has changed it."""
        self._delays[run.id] = _Delay(run, math.inf, math.inf)


@attrs.define(eq=False)
class _Recovery:
    """Continues the runs that a `_Schedule` finds."""

    store: Store
    agents: Mapping[str, Agent[Any]]
    arguments: _Options
    options: _GetOptions | None
    schedule: _Schedule
    nursery: trio.Nursery
    _slots: set[str] = attrs.Factory(set)  # the runs that count towards `concurrency`
    _slot_freed: trio.lowlevel.ParkingLot = attrs.Factory(trio.lowlevel.ParkingLot)
    _suspects: list[RunSummary] = attrs.Factory(list)  # these may be what kills the process

    async def serve(self, concurrency: int) -> None:
        while True:
            for summary in await self.schedule.next_runs():
                await self._wait_until_fewer_than(concurrency)
                self._start(summary, alone=False)
            if self._suspects:
                with trio.move_on_after(_HUNG_AFTER * self.store.lease):
                    await self._wait_until_fewer_than(1)
                self._start(suspect := self._suspects.pop(0), alone=True)
                while suspect.id in self._slots:
                    await self._slot_freed.park()

    async def _wait_until_fewer_than(self, count: int) -> None:
        while len(self._slots) >= count:
            await self._slot_freed.park()

    def _start(self, summary: RunSummary, alone: bool) -> None:
        self._slots.add(summary.id)
        self.nursery.start_soon(self._recover, summary, alone)

    def _free_slot(self, run_id: str) -> None:
        self._slots.discard(run_id)
        self._slot_freed.unpark_all()

    async def _recover(self, summary: RunSummary, alone: bool) -> None:
        failed = False
        try:
            with Ungrouped():
                async with trio.open_nursery() as nursery:
                    nursery.start_soon(self._free_slot_early, summary.id, alone)
                    await self._continue_if_needed(summary, alone)
                    nursery.cancel_scope.cancel()
        except _MissingOptions as error:
            _LOG.error("left run %r: %s", summary.id, error)
            self.schedule.give_up(summary)
            return
        except Exception as error:
            level = logging.DEBUG if isinstance(error, RunConflictError) else logging.ERROR
            _LOG.log(level, "could not recover run %r", summary.id, exc_info=True)
            failed = True
        finally:
            self._free_slot(summary.id)
            if summary not in self._suspects:
                self.schedule.taken.remove(summary.id)
        if failed or summary.due_at is not None:
            self.schedule.back_off(summary)
        announce_change()

    async def _free_slot_early(self, run_id: str, alone: bool) -> None:
        """Let other runs start if this one hangs or, if it is `alone`, once it makes progress."""
        length = quiet_leases = 0
        while quiet_leases < _HUNG_AFTER:
            await trio.sleep(self.store.lease)
            quiet_leases += 1
            with contextlib.suppress(StoreError, RunConflictError):
                start = 0 if alone else length
                stored = await use_store(self.store, self.store.read, run_id, start)
                if stored is None or (alone and not (await fold(stored, details=False)).orphanings):
                    break
                if length and start + len(stored.entries) > length:
                    quiet_leases = 0
                length = start + len(stored.entries)
        self._free_slot(run_id)

    async def _continue_if_needed(self, summary: RunSummary, alone: bool) -> None:
        arguments = dict(self.arguments)
        if self.options is not None:
            extra = self.options(summary)
            arguments |= await extra if inspect.isawaitable(extra) else extra
        # Since it was listed, someone else may have continued the run and cancelled it, which must
        # stand. Given a `Run` and not an id, the claim fails unless the journal is still as read.
        stored = await use_store(self.store, self.store.read, summary.id)
        if stored is None or stored.held:
            return
        if any(each.name == _TEMPORAL_KEY for each in stored.deliveries):
            return  # the run began elsewhere, and a workflow has taken it over
        run = await open_run(self.store, stored)
        record = snapshot_of(run).record
        if run.status != "running" and not is_due(record, stored, current_sources().now()):
            return
        if missing := [name for name in record.latest_start.overrides if name not in arguments]:
            raise _MissingOptions(
                f"it was started with {'=, '.join(missing)}=, which cannot be saved. Pass that "
                "again with recover_runs(options=...), or continue the run yourself"
            )
        if run.crashes >= _CRASHES_TO_FAIL:
            await self._end_for_crashing(run, stored)
        elif run.crashes >= _CRASHES_TO_ISOLATE and not alone:
            self._suspects.append(summary)
        else:
            await _continue_until_saved(self.agents[summary.agent_id], run, arguments)

    async def _end_for_crashing(self, run: Run[Any], stored: StoredJournal) -> None:
        record, request = snapshot_of(run).record, stored.cancel_request
        error = (
            f"the run was orphaned {run.crashes} times with no progress, so it may be what crashes "
            "its process: find the cause, and then continue it with continue_run"
        )
        if request is None:
            await end_run(self.store, record, "failed", error=error)
        else:  # a failed run would still be due
            await end_run(self.store, record, "cancelled", reason=request.reason, error=error)
        _LOG.error("gave up on run %r: %s", run.id, error)


class _MissingOptions(Exception):
    """The run was given options that were not saved, and this task does not have them."""


async def _continue_until_saved(agent: Agent[Any], run: Run[Any], arguments: _Options) -> None:
    """Continue `run`. If the store fails, keep the unsaved results and retry until it is back."""
    found_with, is_retry = snapshot_of(run).saved, False
    while True:
        try:
            await agent.continue_run(run, **arguments)
            return
        except AgentError as error:
            newest = snapshot_of(error.run if error.has_run else run)
            if not found_with < newest.saved < len(newest.record.journal):
                raise  # this task never got the run, or has saved all of it
            # After a conflict, the lease may only have lapsed. The next claim finds that out.
            if isinstance(error, RunConflictError) and newest.saved == snapshot_of(run).saved:
                raise
            if not is_retry:
                _LOG.warning("could not save run %r, and will keep trying: %s", run.id, error)
            run, is_retry = error.run if error.has_run else run, True
        await trio.sleep(_SAVE_RETRY_PAUSE)
