"""Builds a Temporal worker, whose activities run the engine across a `Bridge`."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Iterable
from datetime import timedelta
from typing import Any

import trio
from temporalio import activity
from temporalio.client import Client, WorkflowExecutionStatus
from temporalio.exceptions import ApplicationError, ApplicationErrorCategory
from temporalio.service import RPCError, RPCStatusCode
from temporalio.worker import Worker
from temporalio.worker.workflow_sandbox import SandboxedWorkflowRunner, SandboxRestrictions

from trio_agent import Agent, ModelClient, Store
from trio_agent.integrations.asyncio import Bridge, BridgeClosedError, call_asyncio

from ._messages import DELIVER, HALT, LOOK, STEP, WATCH, Order
from ._steps import NothingNew, Options, Steps
from ._workflow import AgentWorkflow

_HEARTBEAT = 1.0  # seconds. An activity learns of its cancellation from the reply to a heartbeat.


def workflow_runner(
    restrictions: SandboxRestrictions = SandboxRestrictions.default,
) -> SandboxedWorkflowRunner:
    """Temporal's sandbox, told not to import this package again for every workflow.

    `create_worker` uses it. Give it to a `Replayer`, or to a worker whose workflows import ours.

    Args:
        restrictions: The sandbox's restrictions, to which this package is added.
    """
    return SandboxedWorkflowRunner(restrictions.with_passthrough_modules("trio_agent"))


def create_worker(
    temporal: Client,
    agents: Agent[Any] | Iterable[Agent[Any]],
    *,
    task_queue: str,
    bridge: Bridge,
    client: ModelClient,
    store: Store,
    deps: Any = None,
    options: Options | None = None,
    **worker_options: Any,
) -> Worker:
    """Make a worker that runs `agents`. Use it with `async with`, or await its `run()`.

    On shutdown, a step has `graceful_shutdown_timeout` (by default 30 seconds) to finish. Then it
    is cancelled, nothing is undone, and another worker continues it.

    Args:
        temporal: A client of the Temporal server.
        agents: The agents that this worker can run, each with an id of its own.
        task_queue: The queue to take work from.
        bridge: Runs the engine. `client` and `store` must have been entered on it.
        client: The model.
        store: Where runs are saved. All the workers of a task queue must share one database.
        deps: Given to every run.
        options: A plain or async function that takes a `RunInfo`, and returns further arguments
            for that run, such as its own `deps`, `client` or `on_event`. It is called at each step.
        **worker_options: Passed on to Temporal's `Worker`.

    Raises:
        TypeError: An argument has the wrong type.
        ValueError: There is no agent, or two have the same id.
    """
    listed = [agents] if isinstance(agents, Agent) else list(agents)
    if not all(isinstance(agent, Agent) for agent in listed):
        raise TypeError("agents must come from create_agent")
    by_id = {agent.id: agent for agent in listed}
    if not listed or len(by_id) < len(listed):
        raise ValueError(f"give at least one agent, each with an id of its own, not {listed}")
    if not isinstance(bridge, Bridge):
        raise TypeError(f"bridge must be a Bridge, not {type(bridge).__name__}")
    for name, value, method in (("client", client, "generate"), ("store", store, "commit")):
        if not hasattr(value, method):
            raise TypeError(
                f"{name} has no {method} method: use await bridge.enter(open_{name}(...))"
            )

    async def is_open(workflow_id: str) -> bool:
        return await call_asyncio(_is_open, temporal, workflow_id)

    steps = Steps(by_id, client, store, deps, options, is_open)
    work: dict[str, Callable[[Order, int], Awaitable[Any]]] = {
        STEP: steps.step,
        LOOK: steps.look,
        HALT: steps.halt,
        WATCH: steps.watch,
        DELIVER: steps.deliver,
    }
    settings: dict[str, Any] = {
        "workflow_runner": workflow_runner(),
        "graceful_shutdown_timeout": timedelta(seconds=30),
        "max_heartbeat_throttle_interval": timedelta(seconds=_HEARTBEAT),
        **worker_options,
        "workflows": [AgentWorkflow, *worker_options.get("workflows", ())],
        "activities": [
            *(_activity(name, fn, bridge) for name, fn in work.items()),
            *worker_options.get("activities", ()),
        ],
    }
    return Worker(temporal, task_queue=task_queue, **settings)


async def _is_open(temporal: Client, workflow_id: str) -> bool:
    try:
        description = await temporal.get_workflow_handle(workflow_id).describe()
    except RPCError as error:
        if error.status != RPCStatusCode.NOT_FOUND:
            raise
        return False
    return description.status in (
        WorkflowExecutionStatus.RUNNING,
        WorkflowExecutionStatus.CONTINUED_AS_NEW,
    )


def _activity(
    name: str, work: Callable[[Order, int], Awaitable[Any]], bridge: Bridge
) -> Callable[[Order], Awaitable[Any]]:
    @activity.defn(name=name)
    async def run(order: Order) -> Any:
        beating = asyncio.create_task(_beat(bridge))  # it goes on while a cancelled step cleans up
        try:
            return await bridge.call(work, order, activity.info().attempt)
        except NothingNew:
            benign = ApplicationErrorCategory.BENIGN  # so that it is neither logged nor counted
            raise ApplicationError("the run is still paused", category=benign) from None
        finally:
            beating.cancel()

    return run


async def _beat(bridge: Bridge) -> None:
    timeout = activity.info().heartbeat_timeout
    interval = min(_HEARTBEAT, timeout.total_seconds() / 4) if timeout else _HEARTBEAT
    with contextlib.suppress(BridgeClosedError):
        while True:
            # We sleep on Trio's side, so that heartbeats stop if either event loop is stuck.
            await bridge.call(trio.sleep, interval)
            activity.heartbeat()
