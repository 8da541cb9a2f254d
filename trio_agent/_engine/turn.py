"""One turn's calls: a nursery, a limiter, a timeout for each call, and an ordered collector.

    run ----awaits the limiter, in call order----> one task for each call
                                                     |  its timeout scope is its `context.signal`
                                                     |  start, progress and end go into the channel
                                                     v
    results, in call order <------------------- the collector: journal, events, and the next slot

A call sends its reports without ever waiting, so no cancellation can come between a result and its
report. The first failure cancels the other calls, and no queued call starts after it.

The timeout scope is `move_on_after`, because `fail_after` raises nothing if a tool swallows its
cancellation. The signal remembers the timeout, and `conclusion.py` raises the error for it.

Every call in the library goes through here: the model's, a durable tool's, and each undo.
"""

from collections import deque
from collections.abc import AsyncIterable, Iterable
from math import inf
from typing import Self

import trio

from .._core.errors import ToolCancelled, raise_as_it_was, ungroup
from .._core.tree import holds_up_others
from .._tools.signal import CancelReason, watch_for_cancellation
from .call import Call, Ended, Report, take_token
from .conclusion import Conclusion
from .failures import add_others, prevailing


@trio.lowlevel.enable_ki_protection
async def run_turn(
    calls: Iterable[Call] | AsyncIterable[Call], concurrency: int = 1
) -> list[Conclusion]:
    """Run `calls`, and return how those that were started ended, in call order.

    Once every call has been cleaned up, this raises the first failure that fails the run, or else
    whatever cancelled or interrupted the turn.
    """
    source = calls if isinstance(calls, AsyncIterable) else _Listed(calls)
    return await _Turn(concurrency).run(source)


class _Turn:
    def __init__(self, concurrency: int) -> None:
        self._concurrency = concurrency
        self._limiter = trio.CapacityLimiter(concurrency)
        self._results: dict[Call, Conclusion | None] = {}  # in call order. None while it runs.
        self._admitted: deque[Call] = deque()  # these have a slot, and their task has yet to begin
        self._failed_call: Call | None = None
        self._interruption: BaseException | None = None
        self._stopped = False
        self._held_up = False  # a call of a sequential turn has paused for a person's consent
        self._watcher: trio.CancelScope | None = None

    async def run(self, calls: AsyncIterable[Call]) -> list[Conclusion]:
        send: trio.MemorySendChannel[Report]
        send, receive = trio.open_memory_channel(inf)
        try:
            async with trio.open_nursery() as nursery:
                nursery.start_soon(self._collect, receive)
                with send:
                    async for call in calls:
                        if await self._wait_for_slot(call):
                            self._watch_for(call, nursery)
                            nursery.start_soon(self._run_next_call, send.clone(), nursery)
        except BaseException as error:
            self._interrupt(ungroup(error))
        self._collect_waiting(receive)  # what the calls reported after a cancellation
        return self._results_in_order()

    @trio.lowlevel.enable_ki_protection
    async def _run_next_call(
        self, send: trio.MemorySendChannel[Report], nursery: trio.Nursery
    ) -> None:
        # Trio starts tasks in no fixed order, so each task takes whichever call is next in line.
        call = self._admitted.popleft()
        with send:
            if await call.start(send.send_nowait):
                await self._work_within_timeout(call, nursery)
                if call.has_cleanup:  # which may be slow, so a failure stops the others first
                    self._stop_if_failed(call, call.conclusion())
            conclusion = await call.finish()
            self._stop_if_failed(call, conclusion)
            send.send_nowait(Ended(call, conclusion))
            del conclusion  # its errors' tracebacks refer to this frame, which would make a cycle

    @staticmethod
    async def _work_within_timeout(call: Call, nursery: trio.Nursery) -> None:
        outer_deadline = trio.current_effective_deadline()
        try:
            with trio.move_on_after(call.timeout) as scope:
                call.signal.start(scope, nursery, outer_deadline)
                await call.work()
        except BaseException as error:
            call.seen.caught(error)  # `call.finish` works out what it means
        call.stop_clock()

    @trio.lowlevel.enable_ki_protection
    async def _collect(self, receive: trio.MemoryReceiveChannel[Report]) -> None:
        try:
            while self._collect_waiting(receive):
                self._take(await receive.receive())
        except trio.EndOfChannel:
            pass
        except BaseException:
            self._stop("cancelled")
            raise
        finally:
            if self._watcher is not None:
                self._watcher.cancel()

    def _collect_waiting(self, receive: trio.MemoryReceiveChannel[Report]) -> bool:
        """Take the reports that have arrived, and return whether more may come."""
        while True:
            try:
                report = receive.receive_nowait()
            except trio.WouldBlock:
                return True
            except trio.EndOfChannel:
                return False
            self._take(report)

    def _take(self, report: Report) -> None:
        """Journal and announce a report at once. A result takes its call's place in the order."""
        call = report.call
        call.site.publish(report.publish)  # held back only if the call began before its reply
        if isinstance(report, Ended):
            self._results[call] = report.conclusion
            self._held_up |= (
                self._concurrency == 1 and not call.record.closed and holds_up_others(call.record)
            )
            self._give_back_slot(call)

    # Slots

    async def _wait_for_slot(self, call: Call) -> bool:
        """Wait for the limiter, and return whether the call may start."""
        if not call.tool.parallel_safe:
            self._limiter.total_tokens = 1  # so it waits until no other call is running
        await take_token(self._limiter, call)  # the collector releases it
        if self._stopped or (self._held_up and not call.may_overtake):  # it stays queued
            self._give_back_slot(call)
            return False
        if not call.tool.parallel_safe:
            self._limiter.total_tokens = 1  # the call before may have put it back
        self._results[call] = None
        self._admitted.append(call)
        return True

    def _give_back_slot(self, call: Call) -> None:
        self._limiter.release_on_behalf_of(call)
        if not call.tool.parallel_safe:
            self._limiter.total_tokens = self._concurrency

    # Failures and cancellations

    def _watch_for(self, call: Call, nursery: trio.Nursery) -> None:
        """A tool that can read its signal must find the right reason there the moment it wakes."""
        if self._watcher is None and call.sees_signal:
            self._watcher = trio.CancelScope()
            nursery.start_soon(watch_for_cancellation, self._watcher, self._note_cancellation)

    def _note_cancellation(self) -> None:
        for call in self._results:
            call.signal.note("cancelled")

    def _stop_if_failed(self, call: Call, conclusion: Conclusion) -> None:
        if conclusion.interruption is not None:
            self._interrupt(conclusion.interruption)
        if conclusion.failures:
            self._failed_call = self._failed_call or call
            self._stop("sibling_failed")

    def _interrupt(self, error: BaseException) -> None:
        if isinstance(error, ToolCancelled):
            return
        if self._interruption is None or isinstance(self._interruption, trio.Cancelled):
            self._interruption = error
        if not isinstance(error, trio.Cancelled):
            self._stop("cancelled")

    def _stop(self, reason: CancelReason) -> None:
        self._stopped = True
        for call, result in list(self._results.items()):
            if result is None:
                call.signal.cancel(reason)

    def _results_in_order(self) -> list[Conclusion]:
        results = [result for result in self._results.values() if result is not None]
        first = self._results[self._failed_call] if self._failed_call else None
        error = self._interruption
        # Errors' tracebacks refer to this turn, so keeping them here would make a cycle.
        self._results, self._interruption = {}, None
        if first is not None and first.failures:
            failure = add_others(first.failures[0], [e for r in results for e in r.failures])
            error = failure if error is None else prevailing(failure, error)
            del failure
        if error is None:
            return results
        try:
            raise_as_it_was(error)
        finally:  # and the same goes for this frame
            del error, first, results


class _Listed:
    """Calls that are all known at the start, in the form of those that arrive over time."""

    def __init__(self, calls: Iterable[Call]) -> None:
        self._calls = iter(calls)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Call:
        if (call := next(self._calls, None)) is None:
            raise StopAsyncIteration
        return call
