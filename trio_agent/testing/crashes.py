"""Kills a scenario at each point in turn, as `kill -9` would, and runs it again on its store."""

import asyncio
import contextlib
import inspect
import os
import sys
import threading
from collections.abc import Awaitable, Callable
from types import CoroutineType
from typing import Any

import attrs
import trio
from trio.lowlevel import Task

from .._core import journal as j
from .._core.commits import Commit
from .._core.errors import RunConflictError, describe
from .._core.store import Store
from .._engine.call import ENCLOSING_CALL, Call
from .._tools.checks import check_type
from .._tools.watchdog import KILL_TIMEOUT
from ..stores import MemoryStore
from ._asyncio import SteppedLoop
from ._killing import KillableRun, task_tree
from ._leaks import open_descriptors, wait_until
from ._patches import patch
from ._places import Place, callers, place_of_task, show
from ._processes import Family
from ._tracker import Hold, Memory, Tracker
from .clock import Timeline
from .sweep import check_sweep, run_check

_TOOL_CODE = {Call.work.__qualname__, Call.finish.__qualname__}  # the tool, and its cleanup
_ENGINE = ("trio_agent._engine.", "trio_agent._tools.")
_CALLS_INTO_TRIO = [
    inspect.unwrap(fn).__code__ for fn in (trio.from_thread.run, trio.from_thread.run_sync)
]
_MOST_RENEWALS = 10_000  # of its lease, which is over a day. A run that does nothing else has hung.
_THREAD_SECONDS = 10  # the longest wait for a thread that was at work when its run was killed


def sweep_crashes(
    scenario: Callable[[Store], Awaitable[object]],
    check: Callable[[], object],
    setup: Callable[[], object] | None = None,
    *,
    seed: int = 0,
    max_checkpoints: int = 2000,
    patience: float = 1,
) -> int:
    """Kill `scenario` at each point in turn, run it again on the same store, and check the result.

    The points are before and after each commit, and each await of a tool. A killed run does no
    cleanup of any kind: no `finally`, no `defer` and no undo. The first trial is not killed.
    Every run is a `trio.run` on a `seeded_clock`, so call this from a test that is not async.

    Args:
        scenario: `await scenario(store)` is the application. It begins its run, or continues it if
            the store has it already. Each trial has a new, empty store.
        check: A plain function that is called at the end of each trial. It fails by raising or by
            returning `False`.
        setup: A plain function that is called at the start of each trial, to reset the world.
        seed: Fixes the order of tasks.
        max_checkpoints: The most points that the scenario may have.
        patience: A scenario that has had nothing to wake it for this many real seconds has hung.

    Returns:
        The number of trials.

    Raises:
        AssertionError: `check` failed, or the scenario raised or hung after a crash. The message
            names the point.
        ValueError: The scenario has no points, or more than `max_checkpoints`.
        Exception: Whatever the scenario raises without being killed.
    """
    __tracebackhide__ = True
    check_sweep(scenario, patience, max_checkpoints, check=check, setup=setup)
    check_type("check", check, Callable, "a plain function")
    with contextlib.closing(SteppedLoop()) as loop, Memory() as memory:
        sweep = _Sweep(scenario, check, setup, seed, max_checkpoints, patience, loop, memory)
        if not sweep.try_killing_at(None).points:
            raise ValueError("the scenario made no commit and ran no tool: pass store= to its run")
        point = 0
        while sweep.try_killing_at(point).killed_at is not None:
            point += 1
    return point + 2


@attrs.define
class _Sweep:
    scenario: Callable[[Store], Awaitable[object]]
    check: Callable[[], object]
    setup: Callable[[], object] | None
    seed: int
    max_checkpoints: int
    patience: float
    loop: SteppedLoop
    memory: Memory
    keeps_descriptors: bool = False  # a run that is not killed leaves some open, as a pool does

    def try_killing_at(self, point: int | None) -> "_Life":
        """Run one trial, and return its first life."""
        __tracebackhide__ = True
        if self.setup is not None:
            self.setup()
        store = _KillingStore()
        first = last = _Life(self, store, Timeline(self.seed, f"first {point}"), point)
        try:
            first.run()
            if first.killed_at is not None:
                timeline = Timeline(self.seed, f"second {point}", first.ended_at)
                (last := _Life(self, store, timeline, None)).run()
        except (KeyboardInterrupt, SystemExit):
            raise
        except BaseException as error:  # `pytest.fail` does not raise an `Exception`
            if first.killed_at is None:
                error.add_note("The scenario failed by itself, without being killed.")
                raise
            raise self._failure(first, f"the scenario raised {describe(error)}") from error
        if last.too_long and last is first:
            raise ValueError(
                f"the scenario had not ended after {self.max_checkpoints:,} points: "
                "shorten it, or raise max_checkpoints"
            )
        if last.hung is not None:
            raise self._failure(first, f"the scenario hung{last.hung}")
        if problem := run_check(self.check):
            raise self._failure(first, str(problem)) from problem.__cause__
        return first

    def _failure(self, life: "_Life", what: str) -> AssertionError:
        if life.killed_at is None:
            return AssertionError(f"in a run that was not killed\n{what}")
        return AssertionError(f"after a crash at point {life.points}, {life.killed_at}\n{what}")


class _KillingStore(MemoryStore):
    """Tells the current life about its commits."""

    def __init__(self) -> None:
        super().__init__()
        self.life: _Life | None = None
        self._last_commits: dict[str, Commit] = {}
        self._renewals = 0

    async def commit(self, commit: Commit) -> None:
        await self._pass_point("before", commit)
        await super().commit(commit)
        self._last_commits[commit.run_id] = commit
        await self._pass_point("after", commit)

    async def end_leases(self) -> None:
        """Leave the dead owner's runs orphaned, as they would be once its leases had lapsed."""
        for last in self._last_commits.values():
            if last.status == "running":
                position = last.position + len(last.entries)
                release = Commit(last.run_id, last.owner, position, [], last.status, release=True)
                with contextlib.suppress(RunConflictError):  # it was released or deleted
                    await super().commit(release)

    async def _pass_point(self, when: str, commit: Commit) -> None:
        assert self.life is not None
        self._renewals = 0 if commit.entries else self._renewals + (when == "before")
        if self._renewals > _MOST_RENEWALS:
            self.life.on_stuck()
        if commit.entries:  # one with none only renews the lease
            self.life.pass_point(lambda: f"{when} the commit of {_describe_commit(commit)}")
        if self.life.dying:
            await trio.lowlevel.wait_task_rescheduled(lambda _cancel: trio.lowlevel.Abort.FAILED)


def _describe_commit(commit: Commit) -> str:
    def name(entry: j.Entry) -> str:
        path = []
        while isinstance(entry, j.Within | j.Nested):
            path.append(entry.call_id)
            entry = entry.entry
        tag = str(entry.__struct_config__.tag).replace("_", " ")
        call_id = getattr(entry, "call_id", None)
        return tag if call_id is None else f"{tag} ({'/'.join([*path, call_id])})"

    return ", ".join(dict.fromkeys(map(name, j.decode_part(commit.entries))))


class _Life(trio.abc.Instrument):
    """One run of the scenario, which is killed at the point numbered `point` if it has one."""

    def __init__(
        self, sweep: _Sweep, store: _KillingStore, timeline: Timeline, point: int | None
    ) -> None:
        self.points = 0
        self.killed_at: str | None = None
        self.hung: str | None = None
        self.too_long = False
        self.ended_at = 0.0
        self._sweep = sweep
        self._store = store
        self._timeline = timeline
        self._point = point
        self._is_restart = store.life is not None
        self._tracker = Tracker(sweep.memory)
        self._run = KillableRun(timeline.clock, sweep.patience, self.on_stuck)
        self._lock = threading.Lock()

    @property
    def dying(self) -> bool:
        return self._run.dying

    def run(self) -> None:
        __tracebackhide__ = True
        self._store.life, self._sweep.loop.on_await = self, self._on_await
        if self._is_restart:  # it is not killed, so there will be nothing to free
            self._run.run(self._main)
            return
        first_run, before, family = self._point is None, open_descriptors(), Family()
        with contextlib.ExitStack() as stack:
            stack.enter_context(self._tracker.tracking(first_run=first_run))
            stack.enter_context(family.marking())
            patch(stack, trio.lowlevel.TrioToken, "run_sync_soon", self._ignored_once_dead)
            self._run.run(self._main)
            if self.dying:
                self.ended_at = self._timeline.now()
                _free_what_was_held(self._tracker, family)
        if first_run or (self.dying and not self._sweep.keeps_descriptors):
            left = _files_and_sockets(self._tracker, before)
            if first_run:
                self._sweep.keeps_descriptors = bool(left)
            else:
                _disconnect(left)
        self._tracker.let_go()

    async def _main(self) -> None:
        self._root = trio.lowlevel.current_task()
        self._sweep.loop.install()
        await self._store.end_leases()
        trio.lowlevel.add_instrument(self)
        await self._sweep.scenario(self._store)

    def pass_point(self, name: Callable[[], str]) -> None:
        with self._lock:
            if self.dying:
                return
            self.points += 1
            if self.points - 1 == self._point:
                self.killed_at = name()
                self._kill()
            elif self.points > self._sweep.max_checkpoints * (1 + self._is_restart):
                self.too_long, self.hung = True, ", or at least it had not ended"
                self._kill()

    def after_task_step(self, task: Task) -> None:
        self._run.note_step()
        if not self._is_restart and _is_in_a_tool(task):
            self.pass_point(lambda: f"at an await of a tool{show(place_of_task(task))}")

    def _on_await(self, place: Place) -> None:
        if place:
            self.pass_point(lambda: f"at an await of asyncio code{show(place)}")

    def on_stuck(self) -> None:
        self.hung = show(*map(place_of_task, task_tree(self._root)))
        self._kill()

    def _kill(self) -> None:
        self._tracker.starts_jobs = False
        self._sweep.loop.kill_tasks()
        self._run.kill()

    def _ignored_once_dead(self, run_sync_soon: Any) -> Any:
        def send(token: trio.lowlevel.TrioToken, /, *args: Any, **kwargs: Any) -> None:
            try:
                run_sync_soon(token, *args, **kwargs)
            except OSError:  # the killed loop has closed its socket
                if not self.dying:
                    raise

        return send


def _is_in_a_tool(task: Task) -> bool:
    coroutine: Any = task.coro
    if task.context.get(ENCLOSING_CALL) is not None and not task.name.startswith(_ENGINE):
        return bool(getattr(coroutine, "cr_suspended", False))  # a tool started this task
    while type(coroutine) is CoroutineType:
        if coroutine.__qualname__ in _TOOL_CODE:
            return True
        coroutine = coroutine.cr_await
    return False


def _free_what_was_held(tracker: Tracker, family: Family) -> None:
    """Do what the death of a process does: its locks, transactions and children go with it."""

    def kill_processes() -> bool:
        return tracker.spawned_at is None or family.kill(tracker.started_children())

    kill_processes()  # first, since a thread may be waiting for one
    # Python cannot stop a thread, so for a thread the crash comes when it ends or calls into Trio.
    wait_until(lambda: all(_waits_for_trio(j.thread) for j in list(tracker.jobs)), _THREAD_SECONDS)
    wait_until(kill_processes, KILL_TIMEOUT)  # a thread or a process may have started another
    for database in tracker.databases.values():
        if database.has_new_transaction:
            with contextlib.suppress(sys.modules["sqlite3"].Error):  # it is another thread's
                database.connection.rollback()
    for hold in list(tracker.holds.values()):
        _reset(hold)


def _files_and_sockets(tracker: Tracker, before: dict[int, tuple[int, int]]) -> list[int]:
    """The descriptors that the run opened as files or sockets, and that are still open."""
    return [
        number
        for number, identity in open_descriptors().items()
        if before.get(number) != identity and tracker.opening_of(number, identity).must_be_closed
    ]


def _disconnect(descriptors: list[int]) -> None:
    """Free their ports and `flock`s. The numbers stay in use, as objects may still close them."""
    for number in descriptors:
        with open(os.devnull, "r+b") as nothing:
            os.dup2(nothing.fileno(), number, inheritable=False)


def _waits_for_trio(thread: int) -> bool:
    frames = callers(sys._current_frames().get(thread))
    return any(frame.f_code in _CALLS_INTO_TRIO for frame in frames)


def _reset(hold: Hold) -> None:
    """Releasing a lock would wake a dead task that waits for it, so it is initialized again."""
    value = hold.value
    if isinstance(value, trio.CapacityLimiter):
        trio.CapacityLimiter.__init__(value, value.total_tokens)
    elif isinstance(value, trio.Semaphore):
        trio.Semaphore.__init__(value, -hold.taken_before, max_value=value.max_value)
    elif isinstance(value, trio.Lock | trio.StrictFIFOLock | asyncio.Lock):
        type(value).__init__(value)  # type: ignore[arg-type]
    elif isinstance(value, asyncio.Semaphore):
        asyncio.Semaphore.__init__(value, -hold.taken_before)
    else:
        with contextlib.suppress(RuntimeError):  # another thread's RLock
            while hold.is_held:
                value.release()
