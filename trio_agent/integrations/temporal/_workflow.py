"""The workflow: it orders one step after another, and waits whenever the run pauses.

Temporal replays it from its history, so it does no I/O and never touches the engine. Any change to
the order of its commands needs `workflow.patched`. The tests replay recorded histories to check.
"""

import asyncio
import contextlib
from dataclasses import replace
from datetime import timedelta
from typing import Any

from temporalio import workflow
from temporalio.common import RetryPolicy
from temporalio.exceptions import ActivityError, ApplicationError

from ._messages import (
    DELIVER,
    HALT,
    LOOK,
    NOT_PAUSED,
    PAUSED,
    STEP,
    UNFINISHED,
    WATCH,
    Decisions,
    Delivery,
    Failure,
    Order,
    Receipt,
    Report,
    RunRequest,
    Start,
    Status,
    check_sendable,
)

# Temporal requires some limit. Tools and requests have their own, and heartbeats find dead workers.
_STEP_TIMEOUT = timedelta(days=365)
_STORE_TIMEOUT = timedelta(seconds=30)  # for an activity that only reads or writes the store
_RETRY = RetryPolicy(maximum_interval=timedelta(seconds=30))
# The bounds of one timer, in seconds. If a worker's clock is behind Temporal's, it finds that the
# run is not due yet, and the lower bound keeps the workflow from asking again at once.
_SHORTEST_TIMER, _LONGEST_TIMER = 0.25, 365 * 86400
_FIRST_POLL = 0.5  # seconds
_POLL_GROWTH = 1.2  # so each interval is about a fifth of the time that the run has been paused


@workflow.defn(name="trio_agent.run")
class AgentWorkflow:
    """One run. `start_run` starts it, or another workflow can start it as a child."""

    @workflow.init
    def __init__(self, request: RunRequest) -> None:
        self._request = request
        self._status = request.status or Status(request.run_id)
        self._first_step = request.first_step
        self._decisions: Decisions | None = None  # accepted, and waiting for their step's report
        self._verdict: asyncio.Future[Report] | None = None
        self._delivered = False  # a delivery has come since the latest step was ordered
        self._ended = False

    @workflow.run
    async def run(self, request: RunRequest) -> Status:
        """Take the run to its end. Cancelling the workflow cancels the run, and undoes its calls.

        Args:
            request: The run to begin or continue.

        Returns:
            The run's last status.

        Raises:
            ApplicationError: The run failed. The error's `type` names the run's own error.
        """
        try:
            if request.status is None:
                await self._open()
            while self._status.status in UNFINISHED:
                await self._advance()
        except asyncio.CancelledError:
            await self._halt()
            if self._status.status == "cancelled":
                await self._finish_updates()
                raise
        # Not in a `finally`, which would also run when a stopped worker discards this coroutine.
        await self._finish_updates()
        if self._status.status == "failed":
            kind, _, message = (self._status.error or "").partition(": ")
            raise _as_error(Failure(kind, message))
        return self._status

    @workflow.query
    def status(self) -> Status:
        """Where the run stands."""
        if self._decisions is not None or (self._delivered and self._status.status in PAUSED):
            return _running(self._status)
        return self._status

    @workflow.update
    async def decide(self, decisions: Decisions) -> Status:
        """Apply decisions to the pause. `RunHandle.decide` describes this and its errors.

        Args:
            decisions: What a person decided.

        Returns:
            The status after the step that the decisions release.
        """
        self.check_decisions(decisions)  # another may have been accepted since the validator ran
        self._decisions, self._verdict = decisions, asyncio.Future()
        report = await self._verdict
        if report.refusal is not None:
            raise _as_error(report.refusal)
        assert report.status is not None
        return report.status

    @decide.validator
    def check_decisions(self, decisions: Decisions) -> None:
        """Refuse `decisions` if that needs no store, which keeps them out of the history."""
        if (now := self.status().status) not in PAUSED:
            message = f"run {self._request.run_id} is {now}, not waiting for a decision"
            raise _as_error(Failure("RunConflictError", message), NOT_PAUSED)
        _check_sendable(decisions)

    @workflow.update
    async def deliver(self, delivery: Delivery) -> bool:
        """Save a delivery, and wake the run. `RunHandle.deliver` describes this and its errors.

        Args:
            delivery: Its name and value.

        Returns:
            False if the run already had a delivery of that name.
        """
        while not self._ended:
            order = self._new_order()  # its input may be large, and is not needed
            receipt: Receipt = await workflow.execute_activity(
                DELIVER,
                replace(
                    order, start=order.start and Start(None), decisions=None, delivery=delivery
                ),
                result_type=Receipt,
                start_to_close_timeout=_STORE_TIMEOUT,
                retry_policy=_RETRY,
            )
            if receipt.refusal is not None:
                raise _as_error(receipt.refusal)
            if not receipt.too_early:
                self._delivered |= receipt.wakes
                return receipt.is_first
            await workflow.sleep(_FIRST_POLL)
        raise _as_error(Failure("RunConflictError", "the workflow has ended"))

    @deliver.validator
    def check_delivery(self, delivery: Delivery) -> None:
        """Refuse a `delivery` that is too large to pass on to an activity."""
        _check_sendable(delivery)

    async def _open(self) -> None:
        if self._request.start is None:
            self._take(await self._order(LOOK))
            self._first_step = self._status.steps
            if self._status.status not in ("completed", *PAUSED):
                self._status = _running(self._status)
        else:
            self._take(await self._order(STEP))
            self._request = replace(self._request, start=None)

    async def _advance(self) -> None:
        if workflow.info().is_continue_as_new_suggested():
            await workflow.wait_condition(
                lambda: self._decisions is not None or workflow.all_handlers_finished()
            )
            if self._decisions is None:
                workflow.continue_as_new(
                    replace(self._request, status=self.status(), first_step=self._first_step)
                )
        if self._status.status in PAUSED:
            await self._wait_until_due()
            self._first_step = self._status.steps  # each continuation has `max_steps` of its own
        if self._decisions is None:
            self._status = _running(self._status)
            self._take(await self._order(STEP))
            return
        report = await self._order(STEP)
        self._take(Report(report.status) if report.status else report)  # a refusal is the caller's
        self._settle(report)

    async def _wait_until_due(self) -> None:
        """Wait for a decision, a delivery, the pause's deadline or a change in the store."""
        wake_at, seconds, watch = self._status.wake_at, None, None
        if wake_at is not None:
            seconds = min(max(wake_at - workflow.time(), _SHORTEST_TIMER), _LONGEST_TIMER)
        # The first release did not watch the store, and had no status `waiting`.
        if self._status.status == "waiting" or workflow.patched("watch-the-store"):
            watch = self._start_watching()
        try:
            with contextlib.suppress(TimeoutError):
                await workflow.wait_condition(
                    lambda: self.status().status == "running" or bool(watch and watch.done()),
                    timeout=seconds,
                )
        finally:
            if watch is not None:
                watch.cancel()
                watch.add_done_callback(lambda task: task.cancelled() or task.exception())

    def _start_watching(self) -> asyncio.Task[None]:
        """Poll the store with an activity's retries, which add nothing to the history."""
        longest = self._request.poll_interval
        return workflow.start_activity(
            WATCH,
            replace(self._new_order(), decisions=None),
            start_to_close_timeout=_STORE_TIMEOUT,
            retry_policy=RetryPolicy(
                initial_interval=timedelta(seconds=min(_FIRST_POLL, longest)),
                backoff_coefficient=_POLL_GROWTH,
                maximum_interval=timedelta(seconds=longest),
            ),
        )

    async def _finish_updates(self) -> None:
        self._ended = True
        self._settle(Report(refusal=Failure("RunConflictError", "the workflow has ended")))
        await workflow.wait_condition(workflow.all_handlers_finished)

    async def _halt(self) -> None:
        before = self._status.position
        self._status = (await self._order(HALT)).status or self._status
        if self._status.status in UNFINISHED or (
            self._status.position == before and self._status.status != "completed"
        ):
            self._status = replace(self._status, status="cancelled", details={}, wake_at=None)
        if self._status.position > before:
            self._settle(Report(self._status))

    def _new_order(self) -> Order:
        request, info = self._request, workflow.info()
        return Order(
            request.agent_id, request.run_id, self._status.position, self._first_step,
            info.first_execution_run_id, request.start, self._decisions,
            workflow_id=None if info.workflow_id == request.run_id else info.workflow_id,
        )  # fmt: skip

    async def _order(self, name: str) -> Report:
        self._delivered = False
        activity: asyncio.Task[Report] = workflow.start_activity(
            name,
            self._new_order(),
            result_type=Report,
            start_to_close_timeout=_STEP_TIMEOUT,
            heartbeat_timeout=timedelta(seconds=self._request.heartbeat_timeout),
            retry_policy=_RETRY,
            cancellation_type=workflow.ActivityCancellationType.WAIT_CANCELLATION_COMPLETED,
        )
        try:
            # If we awaited the activity itself and it finished anyway, we would miss the cancel.
            await workflow.wait_condition(activity.done)
        except asyncio.CancelledError:
            activity.cancel()
            with contextlib.suppress(ActivityError, asyncio.CancelledError):
                await activity
            raise
        return activity.result()

    def _take(self, report: Report) -> None:
        self._status = report.status or self._status
        if (refusal := report.refusal) is not None:
            error = f"{refusal.type}: {refusal.message}"
            self._status = replace(self._status, status="failed", error=error, details={})

    def _settle(self, report: Report) -> None:
        if self._verdict is not None:
            self._verdict.set_result(report)
        self._decisions = self._verdict = None


def _running(status: Status) -> Status:
    return replace(status, status="running", details={}, wake_at=None)


def _check_sendable(message: Decisions | Delivery) -> None:
    try:
        check_sendable(message)
    except (TypeError, ValueError) as error:
        raise _as_error(Failure.of(error)) from None


def _as_error(failure: Failure, *details: Any) -> ApplicationError:
    return ApplicationError(failure.message, *details, type=failure.type, non_retryable=True)
