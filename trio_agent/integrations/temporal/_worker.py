"""A Temporal worker whose activities cross a bridge to the engine."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Iterable
from datetime import timedelta
from typing import Any

import trio
from temporalio import activity
from temporalio.client import Client
from temporalio.worker import Worker
from temporalio.worker.workflow_sandbox import SandboxedWorkflowRunner, SandboxRestrictions

from trio_agent import Agent, ModelClient, Store
from trio_agent.integrations.asyncio import Bridge, BridgeClosedError

from ._messages import HALT, LOOK, STEP, Order, Report
from ._steps import Options, Steps
from ._workflow import AgentWorkflow

_HEARTBEAT = 1.0  # seconds; a cancellation comes as the reply to one


def workflow_runner(
    restrictions: SandboxRestrictions = SandboxRestrictions.default,
) -> SandboxedWorkflowRunner:
    """Temporal's sandbox, told not to import this package again for every workflow.

    `create_worker` uses it. Give it to a `Replayer`, or to a worker whose workflows import ours.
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
    """A worker that runs `agents`. Use it with `async with`, or await its `run()`.

    `client` and `store` are entered on `bridge`, and all the workers of a task queue must share
    one database. `options(RunInfo)`, plain or async, gives further arguments for each step of that
    run, such as its own `deps`, `client` or `on_event`. The rest goes to Temporal's `Worker`.

    On shutdown a step has `graceful_shutdown_timeout`, here 30 seconds, before it is cancelled.
    Raises `TypeError` or `ValueError` for a bad argument.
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

    steps = Steps(by_id, client, store, deps, options)
    work = {STEP: steps.step, LOOK: steps.look, HALT: steps.halt}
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


def _activity(
    name: str, work: Callable[[Order, int], Awaitable[Report]], bridge: Bridge
) -> Callable[[Order], Awaitable[Report]]:
    @activity.defn(name=name)
    async def run(order: Order) -> Report:
        beating = asyncio.create_task(_beat(bridge))  # it goes on while a cancelled step cleans up
        try:
            return await bridge.call(work, order, activity.info().attempt)
        finally:
            beating.cancel()

    return run


async def _beat(bridge: Bridge) -> None:
    timeout = activity.info().heartbeat_timeout
    interval = min(_HEARTBEAT, timeout.total_seconds() / 4) if timeout else _HEARTBEAT
    with contextlib.suppress(BridgeClosedError):
        while True:
            # Waiting on Trio's side means that a heartbeat vouches for both event loops.
            await bridge.call(trio.sleep, interval)
            activity.heartbeat()
