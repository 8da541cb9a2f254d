"""The workflow: it orders one step after another, and waits for decisions in between.

It is replayed from its history, so it does no I/O and never touches the engine. A change to the
order of its commands needs `workflow.patched`; a recorded history in the tests holds it to that.
"""

import asyncio
import contextlib
from dataclasses import replace
from datetime import timedelta

from temporalio import workflow
from temporalio.common import RetryPolicy
from temporalio.exceptions import ActivityError, ApplicationError

from ._messages import (
    HALT,
    LOOK,
    STEP,
    Decisions,
    Failure,
    Order,
    Report,
    RunRequest,
    Status,
    check_sendable,
)

# Temporal wants some limit. Tools and requests have their own, and heartbeats find a dead worker.
_STEP_TIMEOUT = timedelta(days=365)
_RETRY = RetryPolicy(maximum_interval=timedelta(seconds=30))


@workflow.defn(name="trio_agent.run")
class AgentWorkflow:
    """One run. `start_run` starts it; another workflow can start it as a child."""

    @workflow.init
    def __init__(self, request: RunRequest) -> None:
        self._request = request
        self._status = request.status or Status(request.run_id)
        self._first_step = request.first_step
        self._decisions: Decisions | None = None  # accepted, and not yet reported on
        self._verdict: asyncio.Future[Report] | None = None

    @workflow.run
    async def run(self, request: RunRequest) -> Status:
        """Return the last status. A failed run is an `ApplicationError` of its error's `type`."""
        try:
            if request.status is None:
                await self._open()
            while self._status.status in ("running", "waiting_for_human"):
                await self._advance()
        except asyncio.CancelledError:
            await self._halt()
            if self._status.status == "cancelled":
                raise
        finally:
            self._settle(Report(refusal=Failure("RunConflictError", "the workflow has ended")))
            await workflow.wait_condition(workflow.all_handlers_finished)
        if self._status.status == "failed":
            kind, _, message = (self._status.error or "").partition(": ")
            raise _as_error(Failure(kind, message))
        return self._status

    @workflow.query
    def status(self) -> Status:
        """Where the run stands."""
        if self._decisions is not None:
            return replace(self._status, status="running", details={})
        return self._status

    @workflow.update
    async def decide(self, decisions: Decisions) -> Status:
        """Apply decisions to the pause, and return once the step that they release has ended."""
        self.check_decisions(decisions)  # another may have been accepted since the validator ran
        self._decisions, self._verdict = decisions, asyncio.Future()
        report = await self._verdict
        if report.refusal is not None:
            raise _as_error(report.refusal)
        assert report.status is not None
        return report.status

    @decide.validator
    def check_decisions(self, decisions: Decisions) -> None:
        """Refuse what can be refused with no look at the store, so that it enters no history."""
        if (now := self.status().status) != "waiting_for_human":
            message = f"run {self._request.run_id} is {now}, not waiting for a decision"
            raise _as_error(Failure("RunConflictError", message))
        try:
            check_sendable(decisions)
        except (TypeError, ValueError) as error:
            raise _as_error(Failure.of(error)) from None

    async def _open(self) -> None:
        if self._request.start is None:
            self._take(await self._order(LOOK))
            self._first_step = self._status.steps
            if self._status.status not in ("completed", "waiting_for_human"):
                self._status = replace(self._status, status="running", details={})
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
                    replace(self._request, status=self._status, first_step=self._first_step)
                )
        if self._status.status == "running":
            self._take(await self._order(STEP))
            return
        await workflow.wait_condition(lambda: self._decisions is not None)
        self._first_step = self._status.steps  # as for any continuation, the count restarts
        report = await self._order(STEP)
        self._take(Report(report.status) if report.status else report)  # a refusal is the caller's
        self._settle(report)

    async def _halt(self) -> None:
        before = self._status.position
        self._status = (await self._order(HALT)).status or self._status
        if self._status.status in ("running", "waiting_for_human") or (
            self._status.position == before and self._status.status != "completed"
        ):
            self._status = replace(self._status, status="cancelled", details={})
        if self._status.position > before:
            self._settle(Report(self._status))

    async def _order(self, name: str) -> Report:
        request = self._request
        order = Order(
            request.agent_id, request.run_id, self._status.position, self._first_step,
            workflow.info().first_execution_run_id, request.start, self._decisions,
        )  # fmt: skip
        activity: asyncio.Task[Report] = workflow.start_activity(
            name,
            order,
            result_type=Report,
            start_to_close_timeout=_STEP_TIMEOUT,
            heartbeat_timeout=timedelta(seconds=request.heartbeat_timeout),
            retry_policy=_RETRY,
            cancellation_type=workflow.ActivityCancellationType.WAIT_CANCELLATION_COMPLETED,
        )
        try:
            # Awaited directly, an activity that finished regardless would swallow the cancellation.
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


def _as_error(failure: Failure) -> ApplicationError:
    return ApplicationError(failure.message, type=failure.type, non_retryable=True)
