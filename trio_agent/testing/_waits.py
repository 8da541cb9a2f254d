"""Detects when a `trio.run` waits for something outside itself, which takes real time.

A waiting task is recognized by the public function of Trio's that it is suspended in. That
function's first argument is read by position, because its name differs between platforms.
"""

import contextlib
import inspect
import socket
from collections.abc import Callable, Hashable
from types import FrameType
from typing import Any

import trio
from trio.lowlevel import Task

from ..integrations.asyncio._loops import call_asyncio, call_on_any_loop
from ._places import may_await, owner_of

_FOR_WORK = [
    inspect.unwrap(fn)
    for fn in (trio.to_thread.run_sync, trio.Process.wait, call_asyncio, call_on_any_loop)
]
_FOR_IO = [trio.lowlevel.wait_readable, trio.lowlevel.wait_writable]
_WAITS_FOR_WORK = {id(fn.__code__) for fn in _FOR_WORK}
_WAITS_FOR_IO = {id(fn.__code__) for fn in _FOR_IO}
_NAMES = {"accept", *(fn.__name__ for fn in (*_FOR_WORK, *_FOR_IO))}

# The two ends of a connection. The wait is inside the run if the run listens at either end.
Ends = tuple[Hashable, ...]
_OUTSIDE: Ends = ()


class OutsideWaits(trio.abc.Instrument):
    """Calls `count(+1)` when the run begins to wait for the outside, and `count(-1)` when it stops.

    The outside is a thread, a process, a pipe, an asyncio task, or a server that is not in the run.
    """

    def __init__(self, count: Callable[[int], None]) -> None:
        self._count = count
        self._threads = trio.to_thread.current_default_thread_limiter()
        self._runnable: set[Task] = set()
        self._waits: dict[Task, Ends] = {}
        self._listening: set[Hashable] = set()
        self._waiting = False

    def task_scheduled(self, task: Task) -> None:
        self._runnable.add(task)

    def before_task_step(self, task: Task) -> None:
        if self._waits.pop(task, None) is not None:
            self._update()
        self._runnable.discard(task)

    def after_task_step(self, task: Task) -> None:
        if may_await(task.coro, _NAMES) and getattr(task.coro, "cr_frame", None) is not None:
            self._look_at(task)
        if self._waits or self._waiting or self._threads.borrowed_tokens:
            self._update()

    def _update(self) -> None:
        # The limiter also shows abandoned threads, which no task is waiting for.
        has_threads = bool(self._threads.borrowed_tokens)
        waiting = has_threads or any(map(self._is_outside, self._waits.values()))
        if waiting != self._waiting:
            self._waiting = waiting
            self._count(+1 if waiting else -1)

    def _is_outside(self, ends: Ends) -> bool:
        if ends is _OUTSIDE:
            return True
        # A runnable task may be the server, on its way to its first `accept`.
        return (self._waiting or not self._runnable) and self._listening.isdisjoint(ends)

    def _look_at(self, task: Task) -> None:
        ends = None
        for frame, _ in task.iter_await_frames():
            code = frame.f_code
            if id(code) in _WAITS_FOR_WORK:
                ends = _OUTSIDE
            elif id(code) in _WAITS_FOR_IO and ends is None and not _is_trios_own(task):
                ends = _ends(_first_argument(frame))
            elif code.co_name == "accept" and self._note_listener(_first_argument(frame)):
                return
        if ends is not None and self._listening.isdisjoint(ends):
            self._waits[task] = ends

    def _note_listener(self, listener: object) -> bool:
        if not isinstance(listener, trio.socket.SocketType):
            return False
        with contextlib.suppress(OSError):  # it has been closed
            self._listening.add(_name(listener.getsockname()))
        return True


def _first_argument(frame: FrameType) -> Any:
    names = frame.f_code.co_varnames
    return frame.f_locals.get(names[0]) if names else None


def _is_trios_own(task: Task) -> bool:
    """Trio has a system task that always waits for a wake-up, which on Windows comes over TCP."""
    parent = task.parent_nursery and task.parent_nursery.parent_task
    return parent is trio.lowlevel.current_root_task() and all(
        owner_of(frame) == "trio" for frame, _ in task.iter_await_frames()
    )


def _ends(file: Any) -> Ends | None:
    try:
        view = socket.socket(fileno=file if isinstance(file, int) else file.fileno())
    except (OSError, AttributeError):  # a pipe, or something else that is not a socket
        return _OUTSIDE
    try:
        ends = _name(view.getsockname()), _name(view.getpeername())
    except OSError:  # it is still connecting, or it serves datagrams
        return _OUTSIDE if view.type == socket.SOCK_STREAM else None
    finally:
        view.detach()
    return ends if any(ends) else None  # a socket pair has no names


def _name(address: Any) -> Hashable:
    """The port, since a listener's host may be a wildcard, or the path of a Unix socket."""
    name: Hashable = address[1] if isinstance(address, tuple) else address
    return name
