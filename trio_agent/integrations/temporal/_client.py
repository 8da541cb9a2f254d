"""Starts and controls runs, from any process that has a Temporal client. This needs no store."""

import asyncio
import contextlib
import math
import uuid
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import msgspec
from temporalio.client import (
    Client,
    WorkflowExecutionStatus,
    WorkflowFailureError,
    WorkflowHandle,
    WorkflowQueryRejectedError,
    WorkflowUpdateFailedError,
    WorkflowUpdateRPCTimeoutOrCancelledError,
)
from temporalio.common import QueryRejectCondition, WorkflowIDReusePolicy
from temporalio.exceptions import ApplicationError, CancelledError, WorkflowAlreadyStartedError
from temporalio.service import RPCError, RPCStatusCode

from trio_agent import Agent, AgentError, File, Image, RunConflictError

from ._messages import (
    NOT_PAUSED,
    PAUSED,
    UNFINISHED,
    Decisions,
    Delivery,
    Failure,
    RunRequest,
    Start,
    Status,
    check_sendable,
)
from ._workflow import AgentWorkflow

# A query fails with one of these if no worker is polling, or the one that took it has died.
_NO_WORKER = (
    RPCStatusCode.FAILED_PRECONDITION,
    RPCStatusCode.DEADLINE_EXCEEDED,
    RPCStatusCode.CANCELLED,
)
_DECIDE_ATTEMPTS = 3


class RunHandle:
    """Controls one run from asyncio code. Cancelling one of its methods leaves the run going.

    Temporal's own errors, such as `RPCError`, pass through.

    Args:
        temporal: A client of the Temporal server.
        run_id: The run's id, which is also its workflow's.
    """

    def __init__(self, temporal: Client, run_id: str) -> None:
        self.run_id = run_id
        """The run's id."""
        self.workflow: WorkflowHandle[AgentWorkflow, Status] = temporal.get_workflow_handle_for(
            AgentWorkflow.run, run_id
        )
        """Temporal's own handle of the workflow."""

    def __repr__(self) -> str:
        return f"<RunHandle {self.run_id}>"

    async def status(self) -> Status:
        """Where the run stands now. A worker answers this."""
        try:
            return await self.workflow.query(
                AgentWorkflow.status, reject_condition=QueryRejectCondition.NOT_OPEN
            )
        except WorkflowQueryRejectedError as closed:
            how = closed.status
        if how is WorkflowExecutionStatus.CONTINUED_AS_NEW:
            return await self.status()
        last = await self._last_status()
        if last.status in UNFINISHED:  # the workflow was terminated, or timed out
            error = f"AgentError: the workflow ended as {how and how.name}"
            return replace(last, status="failed", error=error, details={}, wake_at=None)
        return last

    async def wait(self, interval: float = 0.5) -> Status:
        """Wait until the run pauses or ends, and return that status.

        This keeps asking while no worker can answer, as during a deploy or after a crash.

        Args:
            interval: The seconds between two queries.
        """
        while True:
            try:
                if (status := await self.status()).status != "running":
                    return status
            except RPCError as error:
                if error.status not in _NO_WORKER:
                    raise
            await asyncio.sleep(interval)

    async def result(self) -> Status:
        """Wait, through any pauses, until the run is completed, stopped or cancelled.

        Raises:
            AgentError: The run failed. The error has the original's class and message, but no
                `run`. If a worker refused the run's arguments, it is a `ValueError` or `TypeError`.
        """
        try:
            return await self.workflow.result()
        except WorkflowFailureError as error:
            if isinstance(error.cause, CancelledError):
                return await self._last_status()
            raise _rebuilt(error.cause) from error

    async def decide(
        self,
        *,
        approvals: Iterable[str] | None = None,
        rejections: Mapping[str, str | None] | Iterable[str] | None = None,
        edits: Mapping[str, Any] | None = None,
        tool_outputs: Mapping[str, Any] | None = None,
        reruns: Iterable[str] | None = None,
        human_input: object = None,
        by: str | None = None,
    ) -> Status:
        """Decide a pause, as `agent.continue_run` does, and return the status after that step.

        The arguments must be JSON, and at most 1 MiB in all. A wrong decision changes nothing.

        Args:
            approvals: The ids of calls to approve, and of held replies to accept.
            rejections: The ids of calls or held replies to reject, with reasons if you like.
            edits: New arguments for calls that wait for approval.
            tool_outputs: The results of calls that the application did itself.
            reruns: The ids of interrupted calls to run again.
            human_input: A user's message.
            by: Who decided.

        Raises:
            ValueError: A decision is wrong, or too large.
            TypeError: An argument has the wrong type, or is not JSON.
            SchemaValidationError: An edit or an output fails its schema.
            RunConflictError: The run is not paused. Of two callers at once, one wins.
        """
        decisions = Decisions(
            _plain(approvals), _plain(rejections), _plain(edits), _plain(tool_outputs),
            _plain(reruns), human_input, by,
        )  # fmt: skip
        check_sendable(decisions)
        attempts = 0
        while True:
            try:
                with self._update_errors():
                    return await self.workflow.execute_update(AgentWorkflow.decide, decisions)
            except RunConflictError as error:
                # If an update and the report of a pause reach the workflow together, Temporal
                # validates the update first. It is then refused, though the run has paused.
                attempts += 1
                if attempts == _DECIDE_ATTEMPTS or not _refused_as_not_paused(error):
                    raise
                if (await self.status()).status not in PAUSED:
                    raise

    async def deliver(self, name: str, value: Any = None) -> bool:
        """Give `value` to the run's `context.wait_for(name)`, even if it is not waiting yet.

        This returns once a worker has saved the delivery.

        Args:
            name: The name that the run's tool waits for.
            value: Any JSON value, up to 1 MiB.

        Returns:
            False if the run already has a delivery of that name. The first one stands.

        Raises:
            ValueError: The name is empty, or the value is too large.
            TypeError: The name is not a string, or the value is not JSON.
            RunConflictError: The run has ended.
        """
        check_sendable(delivery := Delivery(name, value))
        with self._update_errors():
            return await self.workflow.execute_update(AgentWorkflow.deliver, delivery)

    @contextlib.contextmanager
    def _update_errors(self) -> Iterator[None]:
        """Turn the SDK's errors for an update into this library's."""
        try:
            yield
        except WorkflowUpdateFailedError as error:
            raise _rebuilt(error.cause) from error
        except WorkflowUpdateRPCTimeoutOrCancelledError as error:
            # The SDK raises this for a cancellation too, which `asyncio.timeout` would not catch.
            if isinstance(error.__cause__, asyncio.CancelledError):
                raise error.__cause__ from None
            raise
        except RPCError as error:
            if error.status != RPCStatusCode.NOT_FOUND:
                raise
            raise RunConflictError(f"run {self.run_id} has no open workflow: {error}") from error

    async def cancel(self) -> None:
        """Ask to cancel the run. `result` returns once its cleanup and its undos are done."""
        await self.workflow.cancel()

    async def _last_status(self) -> Status:
        return await self.workflow.query(
            AgentWorkflow.status, reject_condition=QueryRejectCondition.NONE
        )


async def start_run(
    temporal: Client,
    agent: Agent[Any] | str,
    input: object,
    *,
    task_queue: str,
    run_id: str | None = None,
    state: Any = None,
    metadata: Mapping[str, Any] | None = None,
    conversation: str | None = None,
    heartbeat_timeout: float = 10,
    poll_interval: float = 60,
    **workflow_options: Any,
) -> RunHandle:
    """Start a run, in a workflow whose id is the run's.

    `input`, `state` and `metadata` must be at most 1 MiB in all. If a worker refuses the run,
    `result` raises that error. If this call is cancelled, the run may still have started.

    Args:
        temporal: A client of the Temporal server.
        agent: One of the workers' agents, or its id.
        input: As for `agent.run`.
        task_queue: The workers' queue.
        run_id: The run's id. By default it is random.
        state: As for `agent.run`.
        metadata: As for `agent.run`.
        conversation: As for `agent.run`.
        heartbeat_timeout: The seconds for which a worker may be silent before another takes over
            its step.
        poll_interval: While the run is paused, the most seconds that it takes to notice a
            `store.deliver` or a `store.cancel`.
        **workflow_options: Passed on to Temporal's `start_workflow`.

    Raises:
        RunConflictError: `run_id` has a workflow already.
        TypeError: An argument has the wrong type, or is not JSON.
        ValueError: An argument has a wrong value, or is too large.
    """
    parts = input if isinstance(input, list | tuple) else [input]
    if attachments := [msgspec.to_builtins(p) for p in parts if isinstance(p, Image | File)]:
        input = [part for part in parts if not isinstance(part, Image | File)]
    if not isinstance(metadata, Mapping | None):
        raise TypeError(f"metadata must be a dict, not {type(metadata).__name__}")
    if not isinstance(conversation, str | None):
        raise TypeError(f"conversation must be a string, not {type(conversation).__name__}")
    start = Start(input, state, _plain(metadata), conversation, attachments)
    check_sendable(start)
    run_id = f"run_{uuid.uuid4().hex}" if run_id is None else run_id
    options = {"id_reuse_policy": WorkflowIDReusePolicy.REJECT_DUPLICATE, **workflow_options}
    request = _request(agent, run_id, start, heartbeat_timeout, poll_interval)
    return await _launch(temporal, request, task_queue, options)


async def continue_run(
    temporal: Client,
    agent: Agent[Any] | str,
    run_id: str,
    *,
    task_queue: str,
    heartbeat_timeout: float = 10,
    poll_interval: float = 60,
    **workflow_options: Any,
) -> RunHandle:
    """Start a workflow for a run that is in the workers' store, wherever that run began.

    A stopped, failed, cancelled or orphaned run goes on. A paused one goes on waiting. If this
    call is cancelled, the workflow may still have started.

    Args:
        temporal: A client of the Temporal server.
        agent: The agent that began the run, or its id.
        run_id: The run's id.
        task_queue: The workers' queue.
        heartbeat_timeout: As for `start_run`.
        poll_interval: As for `start_run`.
        **workflow_options: Passed on to Temporal's `start_workflow`.

    Raises:
        RunConflictError: The run's workflow is still open.
        TypeError: An argument has the wrong type.
        ValueError: An argument has a wrong value.
    """
    request = _request(agent, run_id, None, heartbeat_timeout, poll_interval)
    return await _launch(temporal, request, task_queue, workflow_options)


def _request(
    agent: Agent[Any] | str,
    run_id: str,
    start: Start | None,
    heartbeat_timeout: float,
    poll_interval: float,
) -> RunRequest:
    agent_id = agent.id if isinstance(agent, Agent) else agent
    for name, value in (("agent", agent_id), ("run_id", run_id)):
        if not isinstance(value, str):
            raise TypeError(f"{name} must be an id, not {type(value).__name__}")
        if not value:
            raise ValueError(f"{name} must not be empty")
    for name, seconds in {
        "heartbeat_timeout": heartbeat_timeout,
        "poll_interval": poll_interval,
    }.items():
        if not 0 < seconds < math.inf:
            raise ValueError(f"{name} must be a positive number of seconds, not {seconds}")
    return RunRequest(agent_id, run_id, start, heartbeat_timeout, poll_interval=poll_interval)


async def _launch(
    temporal: Client, request: RunRequest, task_queue: str, options: dict[str, Any]
) -> RunHandle:
    try:
        await temporal.start_workflow(
            AgentWorkflow.run, request, id=request.run_id, task_queue=task_queue, **options
        )
    except WorkflowAlreadyStartedError as error:
        raise RunConflictError(f"run {request.run_id!r} has a workflow already") from error
    return RunHandle(temporal, request.run_id)


def _refused_as_not_paused(error: RunConflictError) -> bool:
    failure = error.__cause__
    cause = failure.cause if isinstance(failure, WorkflowUpdateFailedError) else None
    return isinstance(cause, ApplicationError) and NOT_PAUSED in cause.details


def _plain(value: object) -> Any:
    if isinstance(value, Mapping):
        return dict(value)
    return list(value) if isinstance(value, Iterable) and not isinstance(value, str) else value


def _rebuilt(cause: BaseException) -> Exception:
    if isinstance(cause, ApplicationError):
        return Failure(cause.type or "", cause.message).rebuild()
    return AgentError(f"the workflow ended with {type(cause).__name__}: {cause}")
