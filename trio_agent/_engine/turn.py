"""One turn's calls: a nursery, a limiter, a timeout for each call, and an ordered collector.

    calls ----await the limiter, in call order----> one task for each call
                                                      |  its timeout scope is its `context.signal`
                                                      |  start, progress and end go into the channel
                                                      v
    results, in call order <-------------------- the collector: journal, events, and the next slot

A call sends its reports without ever waiting, so no cancellation can come between a result and its
report. The first failure cancels the other calls, and no queued call starts after it.

The timeout scope is `move_on_after`, because `fail_after` raises nothing if a tool swallows its
cancellation. The signal remembers the timeout, and `conclusion.py` raises the error for it.

Every call in the library goes through here: the model's, a durable tool's, and each undo.
"""

from collections import deque
from collections.abc import AsyncIterable
from math import inf

import trio

from .._core.errors import ToolCancelled, raise_as_it_was, ungroup
from .._core.tree import holds_up_others
from .._tools.signal import CancelReason, watch_for_cancellation
from .call import Call, Ended, Report, take_token
from .conclusion import Conclusion
from .failures import add_others, prevailing

Calls = list[Call] | AsyncIterable[Call]  # the second is for a reply that is still arriving


@trio.lowlevel.enable_ki_protection
async def run_turn(calls: Calls, concurrency: int = 1) -> list[Conclusion]:
    """Run `calls`, and return how those that were started ended, in call order.

    Once every call has been cleaned up, this raises the first failure that fails the run, or else
    whatever cancelled or interrupted the turn.
    """
    return await _Turn(concurrency).run(calls)


class _Turn:
    def __init__(self, concurrency: int) -> None:
        self._concurrency = concurrency
        self._limiter = trio.CapacityLimiter(concurrency)
        self._send: trio.MemorySendChannel[Report]
        self._send, self._receive = trio.open_memory_channel(inf)
        self._results: dict[Call, Conclusion | None] = {}  # in call order. None while it runs.
        self._admitted: deque[Call] = deque()  # these have a slot, and their task has yet to begin
        self._running = 0  # the calls whose end has yet to be collected
        self._more_to_start = True
        self._failed_call: Call | None = None
        self._interruption: BaseException | None = None
        self._stopped = False
        self._held_up = False  # a call of a sequential turn has paused for a person's consent
        self._watcher: trio.CancelScope | None = None

    async def run(self, calls: Calls) -> list[Conclusion]:
        try:
            async with trio.open_nursery() as nursery:
                if self._can_start_together(calls):
                    await self._start_calls(calls, nursery)
                else:  # they wait for slots, which the collector must be free to give back
                    nursery.start_soon(self._start_calls, calls, nursery)
                await self._collect()
        except BaseException as error:
            self._interrupt(ungroup(error))
            self._collect_waiting()  # what the calls reported after the cancellation
        return self._results_in_order()

    @trio.lowlevel.enable_ki_protection
    async def _start_calls(self, calls: Calls, nursery: trio.Nursery) -> None:
        if isinstance(calls, list):
            for call in calls:
                await self._start_call(call, nursery)
        else:
            async for call in calls:
                await self._start_call(call, nursery)
        self._more_to_start = False
        if not self._running:
            self._send.close()  # so that the collector stops waiting

    @trio.lowlevel.enable_ki_protection
    async def _run_next_call(self, nursery: trio.Nursery) -> None:
        # Trio starts tasks in no fixed order, so each task takes whichever call is next in line.
        call = self._admitted.popleft()
        if await call.start(self._send.send_nowait):
            outer_deadline = trio.current_effective_deadline()
            try:
                with trio.move_on_after(call.timeout) as scope:
                    call.signal.start(scope, nursery, outer_deadline)
                    await call.work()
            except BaseException as error:
                call.seen.caught(error)  # `call.finish` works out what it means
            call.stop_clock()
            if call.has_cleanup:  # which may be slow, so a failure stops the others first
                self._stop_if_failed(call, call.conclusion())
        conclusion = await call.finish()
        self._stop_if_failed(call, conclusion)
        self._send.send_nowait(Ended(call, conclusion))
        del conclusion  # its errors' tracebacks refer to this frame, which would make a cycle

    async def _collect(self) -> None:
        try:
            while self._running or self._more_to_start:
                self._take(await self._receive.receive())
                self._collect_waiting()
        except trio.EndOfChannel:
            pass
        except BaseException:
            self._stop("cancelled")
            raise
        finally:
            if self._watcher is not None:
                self._watcher.cancel()

    def _collect_waiting(self) -> None:
        """Take the reports that have arrived. Awaiting each would let other tasks run between."""
        while self._running:
            try:
                report = self._receive.receive_nowait()
            except trio.WouldBlock:
                return
            self._take(report)

    def _take(self, report: Report) -> None:
        """Journal and announce a report at once. A result takes its call's place in the order."""
        call = report.call
        call.site.publish(report.publish)  # held back only if the call began before its reply
        if isinstance(report, Ended):
            self._results[call] = report.conclusion
            self._running -= 1
            self._held_up |= (
                self._concurrency == 1 and not call.record.closed and holds_up_others(call.record)
            )
            self._give_back_slot(call)

    # Slots

    def _can_start_together(self, calls: Calls) -> bool:
        if not isinstance(calls, list) or len(calls) > self._concurrency:
            return False
        return len(calls) == 1 or all(call.tool.parallel_safe for call in calls)

    async def _start_call(self, call: Call, nursery: trio.Nursery) -> None:
        if not call.tool.parallel_safe:
            self._limiter.total_tokens = 1  # so it waits until no other call is running
        await take_token(self._limiter, call)  # the collector releases it
        if self._stopped or (self._held_up and not call.may_overtake):  # it stays queued
            self._give_back_slot(call)
            return
        if not call.tool.parallel_safe:
            self._limiter.total_tokens = 1  # the call before may have put it back
        self._results[call] = None
        self._running += 1
        self._admitted.append(call)
        if self._watcher is None and call.sees_signal:
            # A tool that can read its signal must find the right reason there the moment it wakes.
            self._watcher = trio.CancelScope()
            nursery.start_soon(watch_for_cancellation, self._watcher, self._note_cancellation)
        nursery.start_soon(self._run_next_call, nursery)

    def _give_back_slot(self, call: Call) -> None:
        self._limiter.release_on_behalf_of(call)
        if not call.tool.parallel_safe:
            self._limiter.total_tokens = self._concurrency

    # Failures and cancellations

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
