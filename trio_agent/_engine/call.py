"""One start of one call: its limiters, its work, its cleanup, and what it reports.

`turn.py` drives a call through `start`, `work` and `finish`. `conclusion.py` says what the result
of all that means. A `Call` is also the engine's side of the tool's `ToolContext`.
"""

import contextlib
import contextvars
import functools
import inspect
import math
import threading
from collections.abc import Awaitable, Callable, Iterator, Sequence
from types import AsyncGeneratorType, GeneratorType
from typing import Any

import attrs
import trio
from msgspec.structs import replace

from .._core import events as e, journal as j
from .._core.errors import AgentError, ToolCancelled, describe, logger, ungroup
from .._core.internal import internal
from .._core.model import Usage
from .._core.record import CallRecord
from .._core.steps import ToolResult, latest_results
from .._schema.schema import Invalid
from .._tools.callbacks import invoke
from .._tools.checks import check_seconds, check_type
from .._tools.context import NestedCalls, ToolContext
from .._tools.definition import Body, Final, Tool
from .._tools.generators import Yields
from .._tools.signal import SignalSource
from .._tools.threads import ToolThread, tool_thread_limiter
from .arguments import filled_defaults
from .conclusion import Conclusion, Observations, Suspended, conclude, log_errors
from .hooks import ToolMiddleware
from .parts import Site
from .progress import Recent, size_of_json

ENCLOSING_CALL = contextvars.ContextVar["Call | None"]("enclosing call", default=None)
_HELD = contextvars.ContextVar[tuple[trio.CapacityLimiter, ...]]("held limiters", default=())

_NO_SCOPE = contextlib.nullcontext()
_LEAST_UNSENT = 1024  # values of progress that may wait for the collector, whatever the limits say
_THREAD_BATCH = 64  # a thread publishes this many values, and then lets Trio catch up
_THREAD_PATIENCE = 5.0


async def take_token(limiter: trio.CapacityLimiter, borrower: object) -> None:
    """Acquire a token. If one is free this does not yield, so calls can start as one batch."""
    try:
        limiter.acquire_on_behalf_of_nowait(borrower)
    except trio.WouldBlock:
        await limiter.acquire_on_behalf_of(borrower)


class Call:
    def __init__(self, site: Site, record: CallRecord, tool: Tool, input: Any) -> None:
        self.site = site
        self.record = record
        self.tool = tool
        self.input = input
        self.tool_call = site.shown(record.call)
        self.signal = SignalSource()
        self.seen = Observations()
        self.middleware: Sequence[ToolMiddleware] = site.role.hooks.tool_middleware
        self.hands_to: str | None = None
        self.timeout = math.inf
        self._send: Callable[[Report], None] | None = None
        self._started = self._announced = self._closed = False
        self._deferred: list[tuple[Callable[..., object], tuple[Any, ...]]] | None = None
        self._limiter: trio.CapacityLimiter | None = None
        self._thread_limiter: trio.CapacityLimiter | None = None
        self._thread: ToolThread | None = None
        self._yields: Yields | None = None
        self._progress: Recent[tuple[float, Any]] | None = None
        self._progress_count = self._unsent_count = self._count_from_threads = 0

    @property
    def sees_signal(self) -> bool:
        body = self.tool.compiled.body
        return bool(self.middleware or (body and body.takes_context))

    @property
    def has_cleanup(self) -> bool:
        return bool(self._deferred) or self.tool.durable

    @property
    def may_overtake(self) -> bool:
        """Whether it may run while an earlier call of a sequential turn waits for consent."""
        return self.tool.read_only or (self.record.durable and not self.record.permitted)

    # The life of the call

    async def start(self, send: Callable[["Report"], None]) -> bool:
        """Take the tool's limiters, and save the call's start. Returns whether it may go ahead."""
        try:
            if self.signal.cause is None:
                with self.signal.new_scope() if self._may_wait_to_start() else _NO_SCOPE:
                    await trio.lowlevel.checkpoint_if_cancelled()
                    await self._prepare()
                    if await self._write_ahead():
                        self._started, self._send = True, send
        except BaseException as error:
            self.seen.caught(error)
        # A tool with `on_tool_called` may pause without having done anything.
        if self._started and self.site.parts.publisher.active and not self.tool.on_tool_called:
            send(Started(self))
        return self._started

    async def work(self) -> None:
        """Run the tool inside its middleware, and keep the result."""
        self._deferred = []
        context: ToolContext[Any] = ToolContext(self)
        token = ENCLOSING_CALL.set(self)
        try:
            self.seen.result = await self._through_middleware(0, context, self.input)
            self.seen.returned = True
        finally:
            ENCLOSING_CALL.reset(token)

    def stop_clock(self) -> None:
        """The tool has returned or raised. Fix the signal's reason, and validate the result."""
        seen, signal = self.seen, self.signal
        self.input = None  # it may be large, and the turn long
        if type(seen.interruption) is trio.Cancelled:
            signal.note("cancelled")
        callback_errors = signal.finish()
        seen.cancel_reason = signal.cause
        if seen.cancel_reason is None and isinstance(seen.interruption, ToolCancelled):
            seen.errors.append(RuntimeError("ToolCancelled was raised, but not by the signal"))
        if seen.cancel_reason == "timeout" and trio.current_time() < signal.deadline:
            seen.timeout = None
        for error in callback_errors:
            seen.caught(error)
        seen.abandoned = self._thread is not None and self._thread.running
        if seen.returned:
            self._validate_result(seen.result)
        elif self._yields is not None and self._yields.final is not None:
            self._validate_result(self._yields.final)  # it was cut short after yielding its result

    def conclusion(self) -> Conclusion:
        """How the call would end, going by what has happened so far."""
        if not self._started and not self.seen.errors:
            return Conclusion(None, interruption=self.seen.interruption)
        if self._progress is not None:
            kept = self._progress.latest(self.site.role.agent.limits.max_preliminary_results)
            self.seen.progress = tuple([timed for timed, _size in kept])
            self.seen.progress_dropped = self._progress_count - len(kept)
        conclusion = conclude(self.seen, self.tool, self.record.call, self.site)
        entry = conclusion.entry
        if self.hands_to and isinstance(entry, j.CallEnded) and entry.outcome == "completed":
            return attrs.evolve(conclusion, entry=replace(entry, hands_to=self.hands_to))
        return conclusion

    async def finish(self) -> Conclusion:
        """Run what was deferred, give the limiters back, and conclude."""
        if self._thread_limiter is not None:
            self._thread_limiter.release_on_behalf_of(self)
        if self._thread is not None and self._thread.running:
            logger.warning("abandoned the thread of tool %r, which is still running", self.tool.id)
            spawn = trio.lowlevel.spawn_system_task
            self._thread.when_done = functools.partial(spawn, self._clean_up_late, self._thread)
        else:
            await self._clean_up()
        self._closed = True
        conclusion = self.conclusion()
        if self.seen.errors and not conclusion.failures:
            log_errors(self.seen, self.tool, self.site)
        # Tracebacks refer to this call, and such a cycle would keep the whole run in memory.
        self.seen.forget_errors()
        self._send, self._thread, self._yields = None, None, None
        return conclusion

    def _may_wait_to_start(self) -> bool:
        """If not, there is no need for a cancel scope, which is a large part of a call's cost."""
        tool = self.tool
        waits = tool.limiter is not None or callable(tool.timeout) or tool.compiled.in_thread
        return waits or self.site.writer.is_stored

    async def _prepare(self) -> None:
        """Work out the timeout and take the limiters. The call's clock has not started yet."""
        tool, callbacks = self.tool, self.tool.compiled.callbacks
        timeout, limiter = tool.timeout, tool.limiter
        if callable(timeout):
            timeout = await invoke(callbacks["timeout"], self.input, ToolContext(self))
            if timeout is not None:
                check_seconds("the result of timeout", timeout, zero=True)
        if timeout is not None:
            self.seen.timeout, self.timeout = timeout, max(timeout - self.record.worked, 0)
        if callable(limiter):
            limiter = await invoke(callbacks["limiter"], self.input, ToolContext(self))
            check_type("the result of limiter", limiter, trio.CapacityLimiter | None, "a limiter")
        if limiter is not None:
            if limiter in _HELD.get():
                raise RuntimeError("an enclosing call holds this limiter, so it could deadlock")
            await take_token(limiter, self)
            self._limiter = limiter
            _HELD.set((*_HELD.get(), limiter))
        if tool.compiled.in_thread:
            await take_token(threads := tool_thread_limiter(), self)
            self._thread_limiter = threads

    async def _write_ahead(self) -> bool:
        site, tool, call_id = self.site, self.tool, self.record.call.id
        repeatable, undoable = tool.idempotent or tool.read_only, tool.undo is not None
        defaults = None
        if tool.durable or undoable:
            defaults = filled_defaults(self.record.call, tool, self.input)
        site.write(j.CallStarted(call_id, site.now(), repeatable, tool.durable, undoable, defaults))
        try:
            await site.save()
            await trio.lowlevel.checkpoint_if_cancelled()
        except BaseException as error:
            site.write(j.CallWithdrawn(call_id))
            if isinstance(error, AgentError):  # the store's: it fails the run, and not this call
                return False
            raise
        return True

    def _through_middleware(
        self, depth: int, context: ToolContext[Any], input: Any
    ) -> Awaitable[Any]:
        if depth == len(self.middleware):
            return self._enter_tool(input, context)
        call_next = functools.partial(self._through_middleware, depth + 1, context)
        return invoke(self.middleware[depth], input, context, call_next)

    @trio.lowlevel.disable_ki_protection
    async def _enter_tool(self, input: Any, context: ToolContext[Any]) -> Any:
        tool, body = self.tool, self.tool.compiled.body
        assert body is not None
        try:
            if body.is_async:
                value = body.call(input, context)
            elif tool.isolation:
                from .._tools.isolation import run_isolated

                value = await run_isolated(tool, body, input)
            else:
                value = await self._run_in_thread(body, input, context)
            if inspect.isawaitable(value):
                value = await value
            if isinstance(value, AsyncGeneratorType):
                self._yields = Yields(context, self.signal)
                value = await self._yields.drive_async(value)
        finally:
            # What middleware does with the signal afterwards says nothing about the tool's work.
            self.seen.saw_signal = self.signal.observed
        if value is None and tool.on_tool_called is not None:
            raise Suspended("hitl")
        return value

    async def _run_in_thread(self, body: Body, input: Any, context: ToolContext[Any]) -> Any:
        yields = self._yields = Yields(context, self.signal)

        def work() -> Any:
            value = body.call(input, context)
            if isinstance(value, GeneratorType):
                value = yields.drive(value)
            if not isinstance(value, Awaitable | AsyncGeneratorType):
                # If a cancellation comes before Trio hears of this, there is nothing to interrupt.
                self.signal.drop_callbacks()
            return value

        # The turn tells the signal of every cause but one: a scope that middleware opened.
        self._thread = ToolThread("timeout" if self.middleware else "cancelled")
        return await self._thread.run(
            work, self.signal, self.cleanup_timeout, self.site.parts.sources
        )

    def _validate_result(self, value: Any) -> None:
        seen, seen.result = self.seen, None
        try:
            value = value.value if type(value) is Final else value
            seen.result, seen.attachments = self.tool.compiled.check_result(value)
        except Invalid as problem:
            seen.invalid_result = problem
        except BaseException as error:  # a validator that exits must not skip the cleanup
            seen.returned = False
            seen.caught(error)

    async def _clean_up(self) -> None:
        while self._deferred:
            fn, args = self._deferred.pop()
            # Shielded, because cleanup matters most when the call has been cancelled.
            with trio.move_on_after(self.cleanup_timeout, shield=True) as scope:
                try:
                    # Not through `invoke`, which would let Ctrl-C cut it short.
                    if inspect.isawaitable(result := fn(*args)):
                        await result
                except BaseException as error:
                    if isinstance(ungroup(error), trio.Cancelled) and scope.cancel_called:
                        logger.warning("cleanup of tool %r ran past cleanup_timeout", self.tool.id)
                    else:
                        self.seen.caught(error)
        self._deferred = None
        if self._limiter is not None:
            self._limiter.release_on_behalf_of(self)

    async def _clean_up_late(self, thread: ToolThread) -> None:
        """An abandoned thread has ended at last. Nobody is left to raise its errors to."""
        if isinstance(thread.error, Exception):
            self.seen.caught(thread.error)
        await self._clean_up()
        for error in self.seen.errors:
            logger.error("abandoned tool %r: %s", self.tool.id, describe(error), exc_info=error)

    # What the collector does with its reports

    def publish_start(self) -> None:
        if not self._announced:
            self._announced = True
            self._emit(e.ToolStartedEvent, self.tool_call)

    def publish_progress(self) -> None:
        self.publish_start()
        if self._progress is not None and self._unsent_count:
            site, unsent = self.site, self._progress.latest(self._unsent_count)
            self._unsent_count, limits = 0, site.role.agent.limits
            site.parts.publisher.emit_progress(site.step_index, self.tool_call, unsent, limits)

    def publish_end(self, entry: j.CallEnded | j.CallWaits | None) -> None:
        site = self.site
        if entry is not None:
            site.parts.state.flush()
            site.write(entry)
            site.writer.save_soon()
        if not site.parts.publisher.active:
            return
        if not isinstance(entry, j.CallEnded):
            if self._announced:
                self._emit(e.ToolCancelledEvent, "paused" if entry else "cancelled")
            return
        self.publish_start()
        if entry.outcome == "completed":
            self._emit(e.ToolCompletedEvent, entry.result)
        elif entry.outcome == "failed" or self.signal.cause == "timeout":
            self._emit(e.ToolFailedEvent, entry.outcome, entry.error)
        else:
            self._emit(e.ToolCancelledEvent, entry.outcome)
        site.parts.publisher.emit_items()

    def _emit(self, kind: type[e.ToolEvent], *fields: Any) -> None:
        call = self.tool_call
        self.site.parts.publisher.emit(kind, self.site.step_index, call.id, call.name, *fields)

    # The engine's side of `ToolContext`. These may be called from the tool's threads.

    @property
    def run_id(self) -> str:
        return self.site.parts.record.began.run_id

    @property
    def agent_id(self) -> str:
        return self.site.role.agent.id

    @property
    def step_index(self) -> int:
        return self.site.step_index

    @property
    def deps(self) -> Any:
        return self.site.parts.deps

    @property
    def idempotency_key(self) -> str:
        return self.site.idempotency_key(self.record)

    @property
    def state(self) -> Any:
        return self.site.parts.state.value

    @property
    def cleanup_timeout(self) -> float:
        return self.tool.cleanup_timeout

    def defer(self, fn: Callable[..., object], args: tuple[Any, ...]) -> None:
        if self._deferred is None:
            raise RuntimeError("defer works only while the tool is running")
        self._deferred.append((fn, args))

    def nested_calls(self, method: str) -> NestedCalls:
        raise RuntimeError(
            f"context.{method} works only inside a tool that has durable=True, and "
            f"{self.tool.id!r} does not"
        )

    def earlier_results(self) -> Iterator[ToolResult]:
        record = self.site.parts.record
        if self._closed or (token := self.signal.token) is None:
            return latest_results(record)
        return trio.from_thread.run_sync(latest_results, record, trio_token=token)

    def change_state(self, fn: Callable[[], Any]) -> None:
        if self._closed or (token := self.signal.token) is None:
            self._change_state(fn)
        else:
            trio.from_thread.run_sync(self._change_state, fn, trio_token=token)

    def emit_progress(self, value: Any) -> None:
        if self._closed:
            return
        try:
            value = self.tool.compiled.check_progress(value)
        except Invalid as problem:
            error = self.tool.compiled.error("tool_event", self.tool_call.id, problem)
            self.seen.invalid_progress = error
            raise error from error.__cause__
        if not self.signal.live:
            return
        if (token := self.signal.token) is None:
            self._keep_progress(value)
            return
        token.run_sync_soon(self._keep_progress, value)
        self._count_from_threads += 1
        if not self._count_from_threads % _THREAD_BATCH:
            token.run_sync_soon((caught_up := threading.Event()).set)
            caught_up.wait(_THREAD_PATIENCE)

    def _change_state(self, fn: Callable[[], Any]) -> None:
        if not self._closed:
            self.site.parts.state.value = fn()

    def _keep_progress(self, value: Any) -> None:
        if self._closed:
            return
        self._remember_progress(self.site.now(), value)
        self._progress_count += 1
        if self._unsent_count:  # it joins the report that is waiting to be collected
            self._unsent_count += 1
        elif self._send is not None and self.site.parts.publisher.wants_progress:
            self._unsent_count = 1
            self._send(Progressed(self))

    def _remember_progress(self, at: float, value: Any) -> None:
        if self._progress is None:
            limits = self.site.role.agent.limits
            count = max(limits.max_preliminary_results, _LEAST_UNSENT)
            self._progress = Recent(count, limits.max_progress_bytes)
        self._progress.add((at, value), size_of_json(value))

    # For a run that the tool makes itself, with `agent.run`

    def exhausted_budget(self) -> str | None:
        return None if self._closed else self.site.parts.budget.exhausted()

    def add_usage(self, usage: Usage) -> None:
        if self._closed:
            return
        if (token := self.signal.token) is None:
            self.site.parts.writer.write(j.Spent(usage))
        else:
            token.run_sync_soon(self.add_usage, usage)


@internal
class Started:
    call: Call

    def publish(self) -> None:
        self.call.publish_start()


@internal
class Progressed:
    call: Call

    def publish(self) -> None:
        self.call.publish_progress()


@internal
class Ended:
    call: Call
    conclusion: Conclusion

    def publish(self) -> None:
        self.call.publish_end(self.conclusion.entry)


Report = Started | Progressed | Ended
