"""Cancelling a scenario at each of its checkpoints in turn.

A cancellation can arrive between any two steps of any tasks. Those moments are numbered, and the
scenario is run once for each. The seed makes every run the same up to its moment.
"""

import inspect
import itertools
import linecache
import math
import os
import sysconfig
import time
from collections.abc import Awaitable, Callable, Iterable, Iterator
from pathlib import Path

import trio
from trio.lowlevel import Task

from .._core.errors import describe
from .._core.sources import Sources, current_sources
from .._tools.callbacks import is_async
from .._tools.checks import check_count, check_seconds, check_type
from ._internals import drop_shields, wakes_cancelled
from .clock import seeded_clock

Scenario = Callable[[], Awaitable[object]]

_MACHINERY = tuple(
    f"{folder}{os.sep}" for folder in (Path(trio.__file__).parent, Path(__file__).parent.parent)
)
_LIBRARIES = tuple(sysconfig.get_path(name) + os.sep for name in ("stdlib", "purelib", "platlib"))


def sweep_cancellation(
    scenario: Scenario,
    check: Callable[[], object] | None = None,
    *,
    seeds: Iterable[int] = range(3),
    max_checkpoints: int = 2000,
    patience: float = 1,
) -> int:
    """Run `scenario()` to its end, then once for each checkpoint, cancelled there.

    Each run is a `trio.run` on a `seeded_clock`, and `check()` is called after it. The whole is
    repeated for each of `seeds`, which order the tasks differently. Returns the number of runs.
    A scenario that waits `patience` real seconds with nothing to wake it has reached its end.

    Raises `AssertionError`, naming the await and the seed, if `check` raises or returns `False`,
    or if a cancelled scenario raises or hangs. The error of a scenario that fails without being
    cancelled is raised as it is. Raises `ValueError` if there are over `max_checkpoints`.
    """
    __tracebackhide__ = True
    check_type("scenario", scenario, Callable, "an async function")
    if check is not None and (not callable(check) or is_async(check)):
        raise TypeError("check must be a plain function: it is called after the run has ended")
    check_count("max_checkpoints", max_checkpoints)
    check_seconds("patience", patience)
    if not (seeds := list(seeds)):
        raise ValueError("seeds is empty, so nothing would be run")
    if trio.lowlevel.in_trio_run():
        raise RuntimeError("a sweep calls trio.run itself: use it in a test that is not async")

    runs = 0
    for seed in seeds:
        if _Trial(max_checkpoints, seed, patience).run(scenario, check):
            raise ValueError(
                f"the scenario had not ended after {max_checkpoints:,} checkpoints: "
                "shorten it, or raise max_checkpoints"
            )
        runs += 1
        # Threads make the number of moments vary, so go on until a run ends before its own.
        for moment in range(max_checkpoints):
            runs += 1
            if not _Trial(moment, seed, patience).run(scenario, check):
                break
    return runs


class _Trial(trio.abc.Instrument):
    """One run, which is cancelled at one moment if it lasts that long."""

    def __init__(self, moment: int, seed: int, patience: float) -> None:
        self._moment = moment
        self._seed = seed
        self._clock = seeded_clock(seed)
        self._patience = patience
        self._moments = itertools.count()
        self._scope = trio.CancelScope()
        self._reached = self._in_step = self._woken = False
        self._idle_since: float | None = None
        self._waiting: list[str] = []  # where the tasks were when the scope was cancelled
        self._raised: dict[Task, list[str]] = {}  # where each first got its `Cancelled`
        self._hung: list[str] | None = None

    def run(self, scenario: Scenario, check: Callable[[], object] | None) -> bool:
        """Returns whether the moment was reached."""
        __tracebackhide__ = True
        try:
            trio.run(self._main, scenario, clock=self._clock)
        except Exception as error:
            if self._scope.cancel_called:
                raise self._failure(f"the scenario raised {describe(error)}") from error
            error.add_note(
                f"The scenario failed by itself, with seeds=[{self._seed}]. If that is meant to "
                "happen, catch the error inside it."
            )
            raise
        if self._hung is not None:
            raise self._failure("the scenario hung" + "".join(self._hung) + "\n")
        try:
            verdict = None if check is None else check()
        except (KeyboardInterrupt, SystemExit):
            raise
        except BaseException as error:  # `pytest.fail` is not an `Exception`
            raise self._failure(f"the check failed with {describe(error)}") from error
        if inspect.iscoroutine(verdict):
            verdict.close()
            raise TypeError("check must be a plain function, and it gave a coroutine")
        if verdict is False:
            raise self._failure("the check returned False")
        return self._reached

    async def _main(self, scenario: Scenario) -> None:
        self._root = trio.lowlevel.current_task()
        # The runs may share a store, so their ids must not follow from the seed.
        current_sources().new_id = Sources().new_id  # type: ignore[method-assign]
        trio.lowlevel.add_instrument(self)
        try:
            with self._scope:
                self._pass_moment()
                await scenario()
        finally:
            trio.lowlevel.remove_instrument(self)

    def _pass_moment(self) -> None:
        if next(self._moments) == self._moment and not self._scope.cancel_called:
            self._reached = True
            self._cancel()

    def _cancel(self) -> None:
        self._waiting = [line for task in _tree(self._root) for line in _place(task)]
        self._scope.cancel()

    def task_scheduled(self, task: Task) -> None:
        self._woken |= not self._in_step  # by a deadline or by I/O

    def before_task_step(self, task: Task) -> None:
        self._in_step = True
        if self._woken:
            self._woken = False
            self._pass_moment()
        if self._scope.cancel_called and task not in self._raised and wakes_cancelled(task):
            self._raised[task] = _place(task)

    def after_task_step(self, task: Task) -> None:
        self._pass_moment()
        self._in_step, self._idle_since = False, None

    def before_io_wait(self, timeout: float) -> None:
        # An idle loop keeps coming here, as the clock tries to jump. A busy clock has a rate.
        if self._idle_since is None:
            self._idle_since = time.monotonic()
        elif time.monotonic() - self._idle_since > self._patience and not self._clock.rate:
            statistics = trio.lowlevel.current_statistics()
            if not statistics.tasks_runnable and statistics.seconds_to_next_deadline == math.inf:
                self._stuck()

    def _stuck(self) -> None:
        if not self._scope.cancel_called:
            self._cancel()
            return
        tasks = list(_tree(self._root))
        self._hung = self._hung or [line for task in tasks for line in _place(task)]
        for task in tasks:
            drop_shields(task)

    def _failure(self, what: str) -> AssertionError:
        repeat = f"To repeat this, pass seeds=[{self._seed}]."
        if not self._scope.cancel_called:
            return AssertionError(f"{what}, in a run that was not cancelled.\n{repeat}")
        # The scenario's own await says least, so it comes last.
        tasks = sorted(self._raised, key=lambda task: task is self._root)
        places = [line for task in tasks for line in self._raised[task]] or self._waiting
        nowhere = " at no await of yours, as in a tool's thread" if self._moment else " as it began"
        where = "".join(dict.fromkeys(places)) or nowhere
        return AssertionError(f"after a cancellation{where}\n{what}\n{repeat}")


def _tree(task: Task) -> Iterator[Task]:
    for nursery in task.child_nurseries:
        for child in nursery.child_tasks:
            yield from _tree(child)
    yield task


def _place(task: Task) -> list[str]:
    """The awaits that `task` is in, innermost first: the application's, if it has any."""
    frames = [(frame.f_code, line) for frame, line in task.iter_await_frames()]
    frames = [each for each in frames if not each[0].co_filename.startswith(_MACHINERY)]
    own = [each for each in frames if not each[0].co_filename.startswith(_LIBRARIES)]
    return [
        f"\n  {'from' if depth else 'at'} {code.co_filename}:{line}, in {code.co_name}"
        f"\n    {linecache.getline(code.co_filename, line).strip()}"
        for depth, (code, line) in enumerate(reversed(own or frames))
    ]
