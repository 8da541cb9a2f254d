"""One script, in a Monty interpreter that has a process of its own.

Monty's async API is asyncio's, so its blocking one is used from Trio's threads. The script runs
until all of it is waiting for calls. `Sandbox.advance` then returns those calls, and takes their
answers the next time. Whatever else the script asks of the outside is refused, on the thread.
"""

import contextlib
import datetime
import decimal
import functools
import math
import os
import queue
import signal
import sys
import threading
from collections.abc import AsyncIterator, Callable, Collection, Iterator, Mapping
from typing import Any, TypeVar

import attrs
import pydantic_monty as monty
import trio

T = TypeVar("T")

_BRIEF_WAIT = 0.0005
_CLOSE_TIMEOUT = 5.0
_DEEPEST = 100  # how deeply a value that leaves the script may nest
_VALUE_SIZE = 64  # the bytes that each part of such a value is taken to cost, beside its text
_OTHER_SUSPENSIONS = 10_000  # refused requests, name lookups and so on
_CLOCK_READINGS = ("time.time", "datetime.now", "date.today")

_MOST_FRAMES = 8  # of a traceback

# Monty would start a call to the outside even if it is never awaited. These wrappers make it lazy,
# as in Python. They also take the place of any built-ins that have the same names.
_PRELUDE = """
import asyncio, json
__never_awaited__ = []
async def __await_tool__(name, args, kwargs):
    __never_awaited__.remove(name)
    return await __call_tool__(name, args, kwargs)
def __tool__(name):
    def function(*args, **kwargs):
        __never_awaited__.append(name)
        return __await_tool__(name, args, kwargs)
    return function
"""
_PRELUDE_FILE = "<python-input-0>"

CLOCK = "(clock)"
"""The name of the call by which a script sleeps for `seconds` and learns the time."""


class ScriptError(Exception):
    """The script failed. The text is for the model."""


@attrs.frozen
class ScriptLimits:
    max_seconds: float
    max_memory: int
    max_calls: int
    max_output_chars: int


@attrs.frozen
class Request:
    """A call that the script is waiting for."""

    number: int
    name: str
    arguments: dict[str, Any]


@attrs.frozen
class Finished:
    result: Any  # as JSON values
    never_awaited: list[str]  # the names of the functions


@contextlib.asynccontextmanager
async def open_sandbox(
    code: str, names: Collection[str], limits: ScriptLimits, seed: str
) -> AsyncIterator["Sandbox"]:
    """However the block ends, the script's process is gone after it."""
    sandbox = Sandbox(code, names, limits)
    try:
        await trio.to_thread.run_sync(sandbox.open, seed)
        yield sandbox
    finally:
        sandbox.interrupt()
        # Shielded, so that a cancelled script leaves no process behind.
        with trio.move_on_after(_CLOSE_TIMEOUT, shield=True):
            # The shared limiter may be full of other scripts that are still computing.
            limiter = trio.CapacityLimiter(1)
            await trio.to_thread.run_sync(sandbox.close, abandon_on_cancel=True, limiter=limiter)


class Sandbox:
    def __init__(self, code: str, names: Collection[str], limits: ScriptLimits) -> None:
        self._code = code
        self._names = names
        self._limits = limits
        self._resources = contextlib.ExitStack()
        self._lock = threading.Lock()  # held by the thread that is using the interpreter
        self._pid: int | None = None
        self._computing = False
        self._snapshot: Any = None
        self._requests: dict[int, Request] = {}  # those that have no answer yet
        self._waited_at: monty.SourceRange | None = None  # the main task's latest `await`
        self._call_count = 0
        self._slept = 0.0
        self._now: float | None = None  # the clock stands still until the next call ends
        self._allowance = limits.max_memory  # for the values that leave the script
        self._printed: list[str] = []
        self._printed_size = 0

    @property
    def printed(self) -> str:
        dropped = self._printed_size - self._limits.max_output_chars
        note = f"\n[{dropped} more characters were printed]" if dropped > 0 else ""
        return "".join(self._printed) + note

    def open(self, seed: str) -> None:
        limits, enter = self._limits, self._resources.enter_context
        with self._lock:
            pool = enter(monty.Monty(min_processes=0, max_processes=1))
            checkout = pool.checkout(
                limits={
                    "max_feed_duration_secs": limits.max_seconds,
                    "max_memory": limits.max_memory,
                    "max_suspensions": 3 * limits.max_calls + _OTHER_SUSPENSIONS,
                },
                # A script is run again after a pause, and must then do exactly the same.
                os_policy={
                    "datetime": "call_host",
                    "sleep": "call_host",
                    "random_start": {"seed": seed},
                },
            )
            self._session = enter(checkout)
            self._pid = self._session.worker_pid
            if self._pid is not None:
                enter(_killed_if_we_die(self._pid))

    def interrupt(self) -> None:
        if self._computing and self._pid is not None:
            with contextlib.suppress(OSError):  # it has ended already
                os.kill(self._pid, getattr(signal, "SIGKILL", signal.SIGTERM))

    def close(self) -> None:
        with self._lock, contextlib.suppress(monty.MontyError):
            # A snapshot refers to `_print`, and the garbage collector cannot see into it.
            self._snapshot = None
            self._resources.close()

    async def advance(self, answers: Mapping[int, Any]) -> list[Request] | Finished:
        """Run the script until it waits or ends.

        `answers` has the result or exception of each request that this returned the last time.
        Raises `ScriptError`. After a cancellation, the sandbox can only be closed.
        """
        self._computing = True
        step = await _on_thread(functools.partial(self._advance, answers))
        self._computing = False
        if isinstance(step, ScriptError):
            raise step
        return step

    # The rest runs on a thread.

    def _advance(self, answers: Mapping[int, Any]) -> list[Request] | Finished | ScriptError:
        with self._lock:
            try:
                snapshot = self._start() if self._snapshot is None else self._resume(answers)
                return self._run_until_it_waits(snapshot)
            except ScriptError as error:
                return error
            except (monty.MontySyntaxError, monty.MontyRuntimeError) as error:
                return ScriptError(self._traceback(error))
            except monty.MontyError as error:
                return ScriptError(f"The script was stopped: {error}")

    def _start(self) -> Any:
        functions = (f"{name} = __tool__({name!r})" for name in self._names if name in self._code)
        self._session.feed_run(_PRELUDE + "\n".join(functions))
        return self._session.feed_start(self._code, print_callback=self._print)

    def _resume(self, answers: Mapping[int, Any]) -> Any:
        self._now = None
        results: dict[int, Any] = {}
        for number, answer in answers.items():
            if self._requests.pop(number).name == CLOCK and not isinstance(answer, Exception):
                self._now, answer = answer, None
            results[number] = {
                "exception" if isinstance(answer, Exception) else "return_value": answer
            }
        if isinstance(self._snapshot, monty.FutureSnapshot):
            return self._snapshot.resume(results)
        if self._now is not None and self._snapshot.function_name in _CLOCK_READINGS:
            return self._snapshot  # which can be answered now
        return self._snapshot.resume(*results.values())

    def _run_until_it_waits(self, snapshot: Any) -> list[Request] | Finished:
        while True:
            self._snapshot = snapshot
            if isinstance(snapshot, monty.MontyComplete):
                return self._finish(snapshot)
            if isinstance(snapshot, monty.FutureSnapshot):
                self._waited_at = snapshot.position
                return [self._requests[number] for number in sorted(snapshot.pending_call_ids)]
            if isinstance(snapshot, monty.NameLookupSnapshot):
                snapshot = snapshot.resume()
                continue
            try:
                answer = self._answer(snapshot)
            except (NameError, TypeError, ValueError, RuntimeError, TimeoutError) as error:
                answer = {"exception": error}
            if isinstance(answer, Request):
                return [answer]
            snapshot = snapshot.resume_not_handled() if answer is None else snapshot.resume(answer)

    def _answer(self, snapshot: monty.FunctionSnapshot) -> monty.ExternalResult | Request | None:
        """The answer to a call, or a request that the whole script waits for, or `None` to refuse.

        What this raises is raised in the script.
        """
        name = snapshot.function_name
        if not snapshot.is_os_function:
            self._call_tool(snapshot)
            return {"future": ...}
        if name == "asyncio.sleep":
            self._sleep(snapshot, snapshot.args[0])
            return {"future": ...}
        if name == "time.sleep":
            return self._sleep(snapshot, snapshot.args[0])
        if name not in _CLOCK_READINGS:
            return None
        if self._now is None:
            return self._sleep(snapshot, 0)
        return {"return_value": _reading(snapshot, self._now)}

    def _call_tool(self, snapshot: monty.FunctionSnapshot) -> None:
        match snapshot.function_name, snapshot.args:
            case "__call_tool__", (str(name), args, dict(kwargs)) if name in self._names:
                if args:
                    raise TypeError(f"{name}() takes only keyword arguments")
                arguments = self._export(kwargs, functools.partial(_refuse_argument, name))
                self._add_request(Request(snapshot.call_id, name, arguments))
            case unknown, _:
                raise NameError(f"name {unknown!r} is not defined")

    def _sleep(self, snapshot: monty.FunctionSnapshot, seconds: float) -> Request:
        seconds, most = max(seconds, 0), self._limits.max_seconds
        if not self._slept + seconds <= most:
            raise TimeoutError(f"a script may sleep for at most {most:g} seconds in all")
        self._slept += seconds
        return self._add_request(Request(snapshot.call_id, CLOCK, {"seconds": seconds}))

    def _add_request(self, request: Request) -> Request:
        if self._call_count == self._limits.max_calls:
            raise RuntimeError(f"a script may make at most {self._limits.max_calls} calls")
        self._call_count += 1
        self._requests[request.number] = request
        return request

    def _finish(self, snapshot: monty.MontyComplete) -> Finished:
        try:
            result = self._export(snapshot.output, repr)
            names = self._session.feed_run("__never_awaited__")
            return Finished(result, [name for name in self._names if name in names])
        except (TypeError, ValueError, RecursionError) as error:
            raise ScriptError(f"The script's result cannot be read: {error}") from None

    def _traceback(self, error: monty.MontySyntaxError | monty.MontyRuntimeError) -> str:
        frames = [frame for frame in error.traceback() if frame.filename != _PRELUDE_FILE]
        numbers, lines = [frame.line for frame in frames], self._code.split("\n")
        # A gathered call is a task of its own, so its traceback has none of the script's lines.
        place = self._waited_at
        if error.traceback() and not frames and place and place.filename != _PRELUDE_FILE:
            numbers = [self._code.encode().count(b"\n", 0, place.start) + 1]
        shown = [f"line {n}: {''.join(lines[n - 1 : n]).strip():.200}" for n in numbers]
        return "\n".join([*shown[-_MOST_FRAMES:], error.display("type-msg")])

    def _print(self, _stream: str, text: str) -> None:
        if (room := self._limits.max_output_chars - self._printed_size) > 0:
            self._printed.append(text[:room])
        self._printed_size += len(text)

    def _export(self, value: Any, otherwise: Callable[[Any], str], depth: int = 0) -> Any:
        """`value` as JSON values. `otherwise` deals with the parts that have no such form."""
        # A list that holds another twice is small in the script, but not once it is written out.
        self._allowance -= _VALUE_SIZE + (len(value) if isinstance(value, str | bytes) else 0)
        if self._allowance < 0 or depth > _DEEPEST:
            raise ScriptError("The script's result or arguments are too large, or nest too deeply.")
        match value:
            case int() if value.bit_length() > 4096:
                raise ScriptError("The script's result or arguments hold too large an integer.")
            case None | str() | int():
                return value
            case float() if math.isfinite(value):
                return value
            case list() | tuple() | set() | frozenset():
                items = [self._export(each, otherwise, depth + 1) for each in value]
                # The order of a set differs between processes, and a call's input must not.
                return sorted(items, key=repr) if isinstance(value, set | frozenset) else items
            case dict():
                return {
                    str(self._export(key, otherwise, depth + 1)): self._export(
                        each, otherwise, depth + 1
                    )
                    for key, each in value.items()
                }
            case monty.MontyClassProxy():
                return self._export(value.attributes, otherwise, depth + 1)
            case datetime.date() | datetime.time():
                return value.isoformat()
            case decimal.Decimal():
                return str(value)
        return otherwise(value)


async def _on_thread(fn: Callable[[], T]) -> T:
    """Call `fn` on a thread. A cancellation abandons the thread.

    Between two calls, most scripts compute for less time than it takes Trio to sleep and wake. So
    this blocks for a moment first, which makes a call about an eighth cheaper.
    """
    await trio.lowlevel.checkpoint_if_cancelled()
    outcomes: queue.SimpleQueue[Any] = queue.SimpleQueue()
    trio.lowlevel.start_thread_soon(fn, outcomes.put)
    try:
        outcome = outcomes.get(timeout=_BRIEF_WAIT)
    except queue.Empty:
        outcome = None
    outcome = outcome or await trio.to_thread.run_sync(outcomes.get, abandon_on_cancel=True)
    result: T = outcome.unwrap()
    return result


def _refuse_argument(function: str, value: Any) -> str:
    raise TypeError(f"the arguments of {function}() must be JSON values, and {value!r:.80} is not")


def _reading(snapshot: monty.FunctionSnapshot, now: float) -> float | datetime.date:
    """The time `now`, in the form that the script asked for. Its local time is UTC."""
    moment = datetime.datetime.fromtimestamp(now, datetime.UTC)
    if snapshot.function_name == "datetime.now":
        zone = snapshot.args[0]
        return moment.replace(tzinfo=None) if zone is None else moment.astimezone(zone)
    return moment.date() if snapshot.function_name == "date.today" else now


@contextlib.contextmanager
def _killed_if_we_die(pid: int) -> Iterator[None]:
    """On Linux, have the kernel kill process `pid` as soon as this process ends.

    An interpreter that is computing does not notice that its parent has gone. So we hold both ends
    of a pipe, and each end is set to send `pid` a SIGKILL when the other end closes. Monty starts
    the process itself, so `open_process` and its watchdog cannot be used.
    """
    with contextlib.ExitStack() as stack:
        if sys.platform == "linux":
            import fcntl

            ends = os.pipe()
            for end in ends:
                stack.callback(os.close, end)
            for end in ends:
                fcntl.fcntl(end, fcntl.F_SETOWN, pid)
                fcntl.fcntl(end, fcntl.F_SETSIG, signal.SIGKILL)
                fcntl.fcntl(end, fcntl.F_SETFL, os.O_ASYNC)
        yield
