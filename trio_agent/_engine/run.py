"""One run or continuation, from its first event to its last, however it ends.

`loop.py` takes the steps. This adds what surrounds them: the tasks that save the journal, check
messages and call `on_event`; run middleware; and an ending that no cancellation can skip.
"""

import contextlib
import functools
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

import trio
from msgspec import UNSET

from .._core import events as e, journal as j
from .._core.errors import (
    AgentError,
    RunConflictError,
    describe,
    logger,
    raise_as_it_was,
    ungroup,
)
from .._core.messages import Message
from .._core.run import Run, RunStatus
from .._core.tree import owes_undos
from .._schema.schema import Invalid
from .._schema.values import to_json
from .._tools.callbacks import invoke
from .._tools.signal import watch_for_cancellation
from .durable import FoundCall, undo_and_end
from .failures import prevailing
from .hooks import RunMiddleware
from .inbox import Inbox
from .listener import Listener, OnEvent
from .loop import Ending, Loop
from .parts import RunParts
from .request import error_details
from .settings import StepSettings
from .writer import StoreWriter

_LAST_EVENT = {
    "waiting_for_human": e.RunWaitingForHumanEvent,
    "waiting": e.RunWaitingEvent,
    "completed": e.RunCompletedEvent,
    "stopped": e.RunStoppedEvent,
    "failed": e.RunFailedEvent,
    "cancelled": e.RunCancelledEvent,
}
_CANCELLED = Ending("cancelled")
_SETTINGS_SECONDS = 60  # the longest that per-turn options may take while a run is being cancelled


class Runner:
    """`previous_status` is that of the run that is continued, or `None` for a new one."""

    def __init__(
        self,
        parts: RunParts,
        previous_status: RunStatus | None = None,
        on_event: OnEvent | None = None,
    ) -> None:
        self.parts = parts
        self.inbox = Inbox(parts)
        self.loop = Loop(parts, self.inbox, previous_status)
        self.opening_events: tuple[Callable[[], None], ...] = ()  # these follow the first event
        self.on_end: Callable[[Run[Any]], None] | None = None
        self.unchanged: Run[Any] | None = None  # set for a run that is not due yet
        self._previous_status = previous_status
        self._on_event = on_event
        self._is_root = parts.depth == 0
        self._takes_messages = True
        self._error: BaseException | None = None

    def send(self, message: Message, interrupt: bool) -> None:
        if not self._takes_messages or self.unchanged is not None:
            run_id = self.parts.record.began.run_id
            raise RunConflictError(f"run {run_id} has ended, so the message was not sent")
        self.inbox.submit(message)
        if interrupt:
            self.loop.interrupt()

    def cancel(self, reason: str | None) -> None:
        self.parts.control.cancel(reason)
        if self.parts.record.ended is not None and self.parts.publisher.listener is not None:
            self.parts.publisher.listener.hurry()  # `on_event` is all that is left to wait for

    @trio.lowlevel.enable_ki_protection
    async def run(self) -> Run[Any]:
        """Raises one `AgentError`, or whatever cancelled or interrupted the run."""
        parts = self.parts
        needs_tasks = (
            self._on_event is not None
            or isinstance(parts.writer, StoreWriter)
            or self.inbox.busy
            or parts.publisher.feed is not None
            or parts.control.on_cancel != "end"
        )
        if needs_tasks:
            run = await self._run_with_tasks()
        else:
            steps, first_new = parts.record.steps, len(parts.record.steps)
            run = await self._run_to_end(None)
            if len(steps) == first_new or not steps[first_new].calls:
                await trio.lowlevel.cancel_shielded_checkpoint()  # nothing else may have yielded
        self._take_outside_error()
        if self._error is None:
            return run
        if isinstance(self._error, AgentError):
            for error in (self._error, *self._error.others):
                error.run = run
            del error
        try:
            raise_as_it_was(self._error)
        finally:
            self._error = None  # its traceback refers to this runner, which would make a cycle

    async def _run_with_tasks(self) -> Run[Any]:
        parts, publisher = self.parts, self.parts.publisher
        run: Run[Any] | None = None
        watching = trio.CancelScope()

        @trio.lowlevel.enable_ki_protection
        async def work(nursery: trio.Nursery) -> None:
            nonlocal run
            run = await self._run_to_end(nursery)
            watching.cancel()
            try:
                await publisher.catch_up()
            finally:
                if publisher.listener is not None:
                    publisher.listener.hurry()

        try:
            async with trio.open_nursery() as nursery:
                if isinstance(parts.writer, StoreWriter):
                    on_saved = functools.partial(publisher.emit, e.CheckpointSavedEvent)
                    nursery.start_soon(parts.writer.keep_saving, on_saved)
                if self._on_event is not None:
                    publisher.add_listener(Listener(self._on_event, nursery, self._listener_failed))
                if self._is_root and parts.control.on_cancel != "end":
                    note = parts.control.note_outer_cancellation
                    nursery.start_soon(watch_for_cancellation, watching, note)
                    # Trio gives Ctrl-C to the main task. Were the run in that task, its calls would
                    # be cancelled, and undone, before anyone knew that this is a shutdown.
                    nursery.start_soon(work, nursery)
                else:
                    await work(nursery)
        except BaseException as error:
            if run is None:
                raise
            # The run has ended, so a cancellation is too late for it. The next checkpoint gets it.
            if not isinstance(ungroup(error), trio.Cancelled):
                self._fail(error)
        finally:
            publisher.remove_listener()
        assert run is not None
        return run

    async def _run_to_end(self, nursery: trio.Nursery | None) -> Run[Any]:
        publisher, control = self.parts.publisher, self.parts.control
        if self._previous_status is None:
            publisher.emit(e.RunStartedEvent)
        else:
            publisher.emit(e.RunResumedEvent, self._previous_status)
        if self.unchanged is not None:
            publisher.emit(e.RunWaitingEvent, self.unchanged)
            return self.unchanged
        for emit in self.opening_events:
            emit()
        self.opening_events = ()
        if nursery is not None:
            self.inbox.open(nursery)

        ending = _CANCELLED
        try:
            with control.scope if self._is_root else contextlib.nullcontext():
                middleware = self._middleware()
                ending = await (self._through(middleware) if middleware else self.loop.run())
        except BaseException as error:
            self._fail(error)
        self._takes_messages = False
        await self._finish(self._settle_open_work, ending)
        ending = self._write_end(ending)
        if isinstance(writer := self.parts.writer, StoreWriter):
            await self._finish(writer.close)
            if writer.error is not None and ending.status != "failed":
                ending = self._write_end(ending)
        run = writer.as_run(ending.output)
        if self.on_end is not None:
            self.on_end(run)
        publisher.emit_items(ended=run)
        publisher.emit(_LAST_EVENT[ending.status], run)
        return run

    def _middleware(self) -> Sequence[RunMiddleware]:
        record = self.parts.record
        agent_id = record.steps[-1].agent_id if record.steps else record.active_agent_id
        return self.parts.role(agent_id).hooks.run_middleware

    async def _through(self, middleware: Sequence[RunMiddleware]) -> Ending:
        turn, endings = self.parts.turn(len(self.parts.record.steps)), []

        @trio.lowlevel.enable_ki_protection
        async def innermost() -> None:
            self._takes_messages = True
            endings.append(await self.loop.run())
            self._takes_messages = False

        call_next: Callable[[], Awaitable[None]] = innermost
        for each in reversed(middleware):
            call_next = functools.partial(invoke, each, turn, call_next)
        await call_next()
        if not endings:
            raise AgentError("run middleware must await call_next(), and let its errors through")
        return endings[-1]

    # Ending

    async def _finish(self, fn: Callable[..., Awaitable[None]], *args: Any) -> None:
        """Do a part of the ending. No shield keeps Ctrl-C out, so then it is tried once more."""
        for _ in range(2):
            try:
                await fn(*args)
                break
            except BaseException as error:
                self._fail(error)
                if not isinstance(ungroup(error), KeyboardInterrupt):
                    break

    async def _settle_open_work(self, ending: Ending) -> None:
        control, listener = self.parts.control, self.parts.publisher.listener
        if self._is_root and self._error is not None and not isinstance(self._error, Exception):
            control.note_outer_cancellation()
        self._take_outside_error()
        cancelled = self._final(ending).status == "cancelled"
        if listener is not None and (cancelled or control.scope.cancel_called):
            listener.hurry()
        if self.inbox.busy:
            await self.inbox.close()
        if self.inbox.error is not None:
            self._fail(self.inbox.error)
            self.inbox.error = None
        if self._is_root and cancelled and control.undoes:
            await self._undo_paused_calls()

    async def _undo_paused_calls(self) -> None:
        """A call that was at work has undone itself. This is for those that were not."""
        parts = self.parts
        if not (owing := list(filter(owes_undos, parts.record.open_calls()))):
            return
        index, now = len(parts.record.steps) - 1, parts.sources.now()
        site = parts.site(index, parts.role(parts.record.steps[index].agent_id))
        # Shielded, because the run has been cancelled. Each undo has a deadline of its own.
        with trio.CancelScope(shield=True):
            with trio.fail_after(_SETTINGS_SECONDS):
                tools = (await StepSettings(parts).of_step(index)).tools
            for call in reversed(owing):
                if call.undoing is None:
                    error = "The call was cancelled, as its run was."
                    ending = j.CallEnded(call.call.id, "cancelled", now, error=error, told=False)
                    site.write(j.UndoBegan(call.call.id, ending))
                await undo_and_end(FoundCall(site, call, tools.get(call.call.name)))

    def _write_end(self, ending: Ending) -> Ending:
        parts, control = self.parts, self.parts.control
        self._take_outside_error()
        ending, now, elapsed = self._final(ending), parts.sources.now(), parts.budget.elapsed()
        parts.state.flush()
        releases = control.on_cancel == "release" and isinstance(parts.writer, StoreWriter)
        if ending.status == "cancelled" and control.shutting_down and releases:
            parts.writer.write(j.Released(now, elapsed))
            return ending
        failure = self._error if ending.status == "failed" else None
        answered, output = ending.output is not UNSET, UNSET
        if answered and ending.output is not parts.record.steps[-1].reply.response.text:
            with contextlib.suppress(Invalid):  # the text stands for it, and `load` parses that
                output = to_json(ending.output)
        reason = control.cancel_reason if ending.status == "cancelled" else ending.reason
        error, details = None if failure is None else describe(failure), error_details(failure)
        parts.writer.write(
            j.Ended(ending.status, now, elapsed, reason, error, answered, output, details)
        )
        return ending

    def _final(self, ending: Ending) -> Ending:
        if self._error is None:
            return ending
        return Ending("failed" if isinstance(self._error, Exception) else "cancelled")

    def _fail(self, error: BaseException) -> None:
        self._take_outside_error()
        self._error = prevailing(self._error, error)

    def _take_outside_error(self) -> None:
        """An error of the store or of `on_event` belongs to the outermost run."""
        control = self.parts.control
        if self._is_root and control.error is not None:
            self._error, control.error = prevailing(self._error, control.error), None

    def _listener_failed(self, error: BaseException) -> None:
        record = self.parts.record
        if (record.ended is not None or record.released) and isinstance(error, Exception):
            logger.error(
                "on_event raised after run %s had ended", record.began.run_id, exc_info=error
            )
        else:
            self.parts.control.fail(error)
