"""Cancels a scenario at each point where a cancellation can arrive, one run for each point.

There are two kinds of point:

- A *moment* between two steps of Trio's tasks. Moments are numbered, and the seed makes every run
  the same up to its moment.
- A *visit* to a line that Trio cannot see into: a look at `context.signal`, a generator's yield, or
  an await of asyncio code. That code is held there until the cancellation has reached it.

The start of a Trio await is a visit too. One that need not wait, such as a send with room in its
buffer, looks for a cancellation only as it starts, so perhaps no moment leads to it. In production
it may well have to wait.
"""

import contextlib
import inspect
import itertools
import sys
import threading
import time
import warnings
from collections import Counter
from collections.abc import Awaitable, Callable, Collection, Iterable
from types import FrameType
from typing import Any, get_args

import attrs
import trio
from trio.lowlevel import Task

from .._core.errors import describe, logger
from .._core.sources import Sources, current_sources
from .._engine.conclusion import Observations
from .._tools.callbacks import is_async
from .._tools.checks import check_count, check_seconds, check_type
from .._tools.signal import SignalSource
from ._asyncio import SteppedLoop
from ._cleanup import skipped_cleanup
from ._internals import wakes_cancelled
from ._killing import KillableRun, task_tree
from ._leaks import Leak, LeakFinder, LeakKind
from ._looks import report_looks
from ._patches import patch
from ._places import Line, Place, callers, owner_of, place_of, place_of_task, show
from ._tracker import Memory, Tracker
from .clock import seeded_clock

Scenario = Callable[[], Awaitable[object]]

_VISITS_PER_LINE = 100  # a loop may look at its signal a million times
_CONFIRMATIONS = 2  # further runs in which a leak that may be a cache has to show again
_ENDLESS = 10  # what goes on for this many times its limit is taken never to end


class SweepWarning(UserWarning):
    """A sweep passed, but there were points that it could not cancel at."""


def sweep_cancellation(
    scenario: Scenario,
    check: Callable[[], object] | None = None,
    *,
    seeds: Iterable[int] = range(3),
    max_checkpoints: int = 2000,
    patience: float = 1,
    ignore: Collection[LeakKind] = (),
) -> int:
    """Run `scenario()` to its end, and then again for each point, cancelling it there.

    The points are each await, in Trio or behind `call_asyncio`, each look at `context.signal`, and
    each yield of a tool. Every run is a `trio.run` on a `seeded_clock`, so call this from a test
    that is not async. It warns with `SweepWarning` about points that it could not cancel at.

    Args:
        scenario: An async function with no arguments.
        check: A plain function that is called after each run. It fails by raising or by returning
            `False`. Leaks are looked for with or without it.
        seeds: The whole sweep is repeated with each of these, for another order of tasks.
        max_checkpoints: The most awaits that the scenario may have.
        patience: A scenario that has had nothing to wake it for this many real seconds is over.
        ignore: Kinds of leak that the scenario leaves on purpose: `"descriptor"`, `"thread"`,
            `"process"`, `"file"`, `"lock"`, `"transaction"`, `"task"` or `"cleanup"`.

    Returns:
        The number of runs.

    Raises:
        AssertionError: A run left something behind, `check` failed, or a cancelled scenario raised
            or hung. The message says where the cancellation came.
        ValueError: The scenario has more than `max_checkpoints` awaits.
        Exception: Whatever the scenario raises without being cancelled.
    """
    __tracebackhide__ = True
    if not (seeds := list(seeds)):
        raise ValueError("seeds is empty, so nothing would be run")
    check_sweep(scenario, patience, max_checkpoints, check=check)
    if isinstance(ignore, str) or not set(ignore) <= set(get_args(LeakKind)):
        raise ValueError(f"ignore takes a list of some of {get_args(LeakKind)}, not {ignore!r}")
    with contextlib.closing(SteppedLoop()) as loop, Memory() as memory:
        sweep = _Sweep(scenario, check, max_checkpoints, patience, ignore, loop, memory)
        for seed in seeds:
            sweep.run(seed)
    sweep.report_unreached()
    return sweep.runs


def check_sweep(scenario: object, patience: float, max_checkpoints: int, **hooks: Any) -> None:
    """Validate the arguments that both kinds of sweep take."""
    check_type("scenario", scenario, Callable, "an async function")
    for name, hook in hooks.items():
        if hook is not None and (not callable(hook) or is_async(hook)):
            raise TypeError(f"{name} must be a plain function: it is called between runs")
    check_count("max_checkpoints", max_checkpoints)
    check_seconds("patience", patience)
    if trio.lowlevel.in_trio_run():
        raise RuntimeError("a sweep calls trio.run itself: use it in a test that is not async")


def run_check(check: Callable[[], object] | None) -> AssertionError | None:
    """Call the application's `check`. If it fails, return an error that says how."""
    __tracebackhide__ = True
    try:
        verdict = None if check is None else check()
    except (KeyboardInterrupt, SystemExit):
        raise
    except BaseException as error:  # `pytest.fail` does not raise an `Exception`
        failure = AssertionError(f"the check failed with {describe(error)}")
        failure.__cause__ = error
        return failure
    if inspect.iscoroutine(verdict):
        verdict.close()
        raise TypeError("check must be a plain function, but it returned a coroutine")
    return AssertionError("the check returned False") if verdict is False else None


@attrs.frozen
class _Visit:
    line: Line
    count: int  # how often the run has been at this line before


@attrs.define
class _Sweep:
    scenario: Scenario
    check: Callable[[], object] | None
    max_checkpoints: int
    patience: float
    ignore: Collection[LeakKind]
    loop: SteppedLoop
    memory: Memory
    runs: int = 0
    # What the runs that were not cancelled did with the things that each place acquired.
    _released: set[Place] = attrs.Factory(set)
    _kept: set[Place] = attrs.Factory(set)
    # For `report_unreached`.
    _seen: dict[Line, int] = attrs.Factory(dict)
    _cancelled_at: set[Line] = attrs.Factory(set)
    _ended_waiting: list[Place] = attrs.Factory(list)
    _has_processes: bool = False

    def run(self, seed: int) -> None:
        __tracebackhide__ = True
        whole = self._try(None, seed)
        if whole.too_long:
            raise ValueError(
                f"the scenario had not ended after {self.max_checkpoints:,} checkpoints: "
                "shorten it, or raise max_checkpoints"
            )
        self._ended_waiting += whole.waiting
        self._has_processes |= whole.tracker.spawned_at is not None
        for line, count in whole.visits.items():
            if line not in whole.trio_awaits:
                self._seen[line] = max(count, self._seen.get(line, 0))
            for number in sorted({*range(min(count, _VISITS_PER_LINE)), count - 1}):
                if self._try(_Visit(line, number), seed).reached:
                    self._cancelled_at.add(line)
        # Threads make the number of moments vary, so go on until a run ends before its moment.
        for moment in range(self.max_checkpoints):
            if not self._try(moment, seed).reached:
                break

    def report_unreached(self) -> None:
        for line, count in self._seen.items():
            if line not in self._cancelled_at:
                problem = "the scenario did not come to this point again when it was repeated"
            elif count > _VISITS_PER_LINE + 1:
                problem = f"it tried the first {_VISITS_PER_LINE} and the last of {count:,} visits"
            else:
                continue
            text = f"the sweep could not reach every point: {problem}{show((line,))}"
            warnings.warn(text, SweepWarning, stacklevel=3)
        if self._ended_waiting:
            where = show(*self._ended_waiting)
            logger.warning("the sweep could not reach past a wait that never ended%s", where)
        if self._has_processes:
            logger.info("the sweep could not reach the points inside child processes")

    def _try(self, point: int | _Visit | None, seed: int) -> "_Trial":
        """Run the scenario and cancel it at `point`. Raises `AssertionError` for a fault."""
        __tracebackhide__ = True
        trial, leaks = self._run_once(point, seed)
        failure = trial.failure(leaks)
        if trial.problem or any(map(self._is_certain, leaks)):
            raise failure
        for _ in range(_CONFIRMATIONS if leaks else 0):
            try:
                again, new_leaks = self._run_once(point, seed)
            except Exception:  # the leak is the likely cause, and it is the clearer message
                raise failure from None
            if again.problem or {leak.place for leak in leaks} & {leak.place for leak in new_leaks}:
                raise failure
        return trial

    def _run_once(self, point: int | _Visit | None, seed: int) -> tuple["_Trial", list[Leak]]:
        __tracebackhide__ = True
        self.runs += 1
        trial = _Trial(self, point, seed)
        leaks = [leak for leak in trial.run() if leak.kind not in self.ignore]
        if point is None:
            if trial.tracker.opened_databases:
                self.memory.find_connections()  # one may have been opened to be kept
            self._kept |= {leak.place for leak in leaks}
            self._released = (self._released | trial.tracker.places) - self._kept - {()}
        return trial, list(filter(self._counts, leaks))

    def _counts(self, leak: Leak) -> bool:
        if leak.doubt == "habit":
            return leak.place not in self._kept
        return leak.doubt != "scratch" or leak.place in self._released

    def _is_certain(self, leak: Leak) -> bool:
        return leak.doubt == "fault" or leak.place in self._released


class _Trial(trio.abc.Instrument):
    """One run, which is cancelled at `point` if it gets that far."""

    def __init__(self, sweep: _Sweep, point: int | _Visit | None, seed: int) -> None:
        self.tracker = Tracker(sweep.memory)
        self.visits = Counter[Line]()
        self.trio_awaits: set[Line] = set()  # the visited lines that have moments too
        self.reached = self.too_long = False
        self.waiting: list[Place] = []  # where the tasks were when the scope was cancelled
        self.problem: AssertionError | None = None
        self._sweep = sweep
        self._point = point
        self._seed = seed
        self._run = KillableRun(seeded_clock(seed), sweep.patience, self._on_stuck)
        self._scope = trio.CancelScope()
        self._moments = itertools.count()
        self._began = time.monotonic()
        self._cancelled = self._in_step = self._woken = self._over = False
        self._visit_lock = threading.Lock()
        self._delivered = threading.Event()
        self._visited: Place = ()
        self._visited_in: str | None = None
        self._thread = threading.get_ident()
        self._raised: dict[Task, Place] = {}  # where each task got its first `Cancelled`
        self._skipped_cleanup: list[Leak] = []

    def run(self) -> list[Leak]:
        """Run the scenario and the check. Returns what was left, and sets `problem`."""
        __tracebackhide__ = True
        sweep, finder = self._sweep, LeakFinder(self.tracker)
        try:
            with contextlib.ExitStack() as stack:
                stack.enter_context(self.tracker.tracking(first_run=self._point is None))
                stack.enter_context(finder.family.marking())
                report_looks(stack, self._on_look)
                patch(stack, Observations, "caught", self._inspecting_errors)
                patch(stack, trio.lowlevel, "checkpoint_if_cancelled", self._visiting_first)
                sweep.loop.on_await = self._on_await
                self._run.run(self._main)
        except Exception as error:
            if not self._cancelled:
                error.add_note(
                    f"The scenario failed by itself, with seeds=[{self._seed}]. If that is meant "
                    "to happen, catch the error inside it."
                )
                raise
            self.problem = AssertionError(f"the scenario raised {describe(error)}")
            self.problem.__cause__ = error
        leaks = [*sweep.loop.leftover_tasks(), *finder.find(), *self._skipped_cleanup]
        self.problem = self.problem or run_check(sweep.check)
        return leaks

    def failure(self, leaks: list[Leak]) -> AssertionError:
        lines = [*dict.fromkeys(f"the run left {leak}" for leak in leaks)]
        lines += [str(self.problem)] if self.problem else []
        if self._cancelled:
            lines.insert(0, f"after a cancellation{self._where()}")
        else:
            lines.insert(0, "in a run that was not cancelled")
        error = AssertionError("\n".join([*lines, f"To repeat this, pass seeds=[{self._seed}]."]))
        error.__cause__ = self.problem and self.problem.__cause__
        return error

    def _where(self) -> str:
        # The scenario's own await says least, so it comes last.
        tasks = sorted(self._raised, key=lambda task: task is self._root)
        awaits = show(*map(self._raised.__getitem__, tasks)) or show(*self.waiting)
        nowhere = " at no await of yours, as in a tool's thread" if self._point else " as it began"
        if self._visited_in is None:
            return awaits or nowhere
        if self._visited_in == "Trio":  # the tool may have gone on to an await
            return show(*(self._raised[t] for t in tasks if t is not self._root), self._visited)
        return f" in {self._visited_in}{show(self._visited)}"

    async def _main(self) -> None:
        self._root = trio.lowlevel.current_task()
        # The runs may share a store, so their ids must not follow from the seed.
        current_sources().new_id = Sources().new_id  # type: ignore[method-assign]
        self._sweep.loop.install()
        trio.lowlevel.add_instrument(self)
        try:
            with self._scope:
                self._pass_moment()
                try:
                    await self._sweep.scenario()
                except BaseException as error:
                    self._skipped_cleanup += skipped_cleanup(error)
                    raise
        finally:
            self._over = True
            self._delivered.set()
            trio.lowlevel.remove_instrument(self)

    def _inspecting_errors(self, caught: Any) -> Any:
        """The engine passes on only one `Cancelled`, which may not be the tool's."""

        def inspected(observations: Observations, error: BaseException) -> None:
            self._skipped_cleanup += skipped_cleanup(error)
            caught(observations, error)

        return inspected

    def _cancel(self) -> None:
        if not self._cancelled:
            self._cancelled, self.waiting = True, self._places_of_tasks()
            self._scope.cancel()

    def _places_of_tasks(self) -> list[Place]:
        return list(filter(None, map(place_of_task, task_tree(self._root))))

    def _on_stuck(self) -> None:
        if not self._cancelled:
            self._cancel()
        else:
            self.problem = AssertionError(f"the scenario hung{show(*self._places_of_tasks())}")
            self._run.kill()

    # Moments

    def _pass_moment(self) -> None:
        moment = next(self._moments)
        if self._cancelled:
            if moment == _ENDLESS * max(self._sweep.max_checkpoints, 2000):
                self._on_stuck()  # as when a store keeps renewing the lease of a run that hangs
            return
        self.reached |= moment == self._point
        self.too_long = self._point is None and moment == self._sweep.max_checkpoints
        if moment == self._point or self.too_long:
            self._cancel()

    def task_scheduled(self, task: Task) -> None:
        self._woken |= not self._in_step  # by a deadline or by I/O

    def before_task_step(self, task: Task) -> None:
        self._in_step = True
        if self._woken:
            self._woken = False
            self._pass_moment()
        if self._cancelled and task not in self._raised and wakes_cancelled(task):
            self._raised[task] = place_of_task(task)

    def after_task_step(self, task: Task) -> None:
        self._pass_moment()
        self._in_step = False
        self._run.note_step()

    def before_io_wait(self, timeout: float) -> None:
        delivering = self._visited and self._cancelled and not self._run.dying
        if delivering and not trio.lowlevel.current_statistics().tasks_runnable:
            self._delivered.set()  # every task has done what it does about the cancellation

    # Visits

    def _on_look(self, frame: FrameType, signal: Any) -> None:
        line = Line(frame.f_code, frame.f_lineno)
        inside = "Trio" if threading.get_ident() == self._thread else "a tool's thread"
        if self._visit(line, inside, lambda: place_of(callers(frame))):
            # On Trio's thread, the turn's task that tells the signal may not have started yet.
            cancelled = trio.lowlevel.in_trio_task() and trio.current_effective_deadline() < 0
            if cancelled and isinstance(signal, SignalSource):
                signal.note("cancelled")

    def _visiting_first(self, checkpoint_if_cancelled: Any) -> Any:
        """Trio's locks, channels, sockets and threads all begin an await with this call."""

        def visiting() -> Any:
            if threading.get_ident() == self._thread:
                frame = next((f for f in callers(sys._getframe(1)) if owner_of(f) != "trio"), None)
                if frame is not None and owner_of(frame) == "application":
                    self.trio_awaits.add(line := Line(frame.f_code, frame.f_lineno))
                    self._visit(line, "Trio", lambda: place_of(callers(frame)))
            return checkpoint_if_cancelled()

        return visiting

    def _on_await(self, place: Place) -> None:
        if place:
            self._visit(place[0], "asyncio code", lambda: place)

    def _visit(self, line: Line, inside: str, place: Callable[[], Place]) -> bool:
        """Count a visit, from any thread. Returns whether it was the one to cancel at."""
        with self._visit_lock:
            if self._over or self._cancelled or self._visited:
                return False
            count = self.visits[line]
            self.visits[line] += 1
            is_endless = (
                count > _VISITS_PER_LINE
                and self._point is None
                and time.monotonic() - self._began > _ENDLESS * self._sweep.patience
            )
            if not is_endless and self._point != _Visit(line, count):
                return False
            self.reached, self._visited, self._visited_in = True, place() or (line,), inside
        if inside == "Trio":
            self._cancel()
            return True
        with contextlib.suppress(trio.RunFinishedError):
            self._run.token.run_sync_soon(self._cancel)
            self._delivered.wait(_ENDLESS * max(self._sweep.patience, 1))
        return True
