"""What needs no server: replaying a recorded history, and refusing bad arguments."""

import contextlib
import json
import subprocess
import sys
from pathlib import Path
from unittest.mock import AsyncMock, Mock

import pytest
from temporalio import workflow
from temporalio.client import WorkflowHistory, WorkflowUpdateFailedError
from temporalio.exceptions import ApplicationError
from temporalio.service import RPCError, RPCStatusCode
from temporalio.worker import Replayer

from trio_agent import RunConflictError
from trio_agent.integrations.asyncio import Bridge
from trio_agent.integrations.temporal import (
    AgentWorkflow,
    Decisions,
    RunHandle,
    RunRequest,
    Status,
    create_worker,
    start_run,
    workflow_runner,
)
from trio_agent.stores import MemoryStore, open_store

from .asyncio_support import on_asyncio
from .temporal_support import AGENT, Planned

# Steps, a pause, a refused decision, an approval, and a cancellation in the middle of a call.
RECORDED = Path(__file__).with_name("temporal_history.json")
# A timer, a pause, a delivery, an approval, and a cancellation while the run waits.
RECORDED_WAITS = RECORDED.with_name("temporal_history_waits.json")


async def replay(history):
    replayer = Replayer(workflows=[AgentWorkflow], workflow_runner=workflow_runner())
    await replayer.replay_workflow(WorkflowHistory.from_json("recorded", history))


@pytest.mark.parametrize("path", [RECORDED, RECORDED_WAITS], ids=["0.1.0", "0.2.0"])
@on_asyncio
async def test_a_history_that_a_release_recorded_replays(path):
    history = json.loads(path.read_text())
    await replay(history)
    other = json.dumps(history).replace("trio_agent.halt", "trio_agent.step")
    with pytest.raises(workflow.NondeterminismError):
        await replay(other)


@pytest.mark.parametrize(
    ("arguments", "kind", "cause"),
    [
        ({"input": "x" * 2**20}, ValueError, "input takes the request over"),
        ({"state": {"a": float("nan")}}, ValueError, "state must be JSON"),
        ({"metadata": {"a": b""}}, TypeError, "metadata must be JSON"),
        ({"state": {1: "a", "b": 2}}, TypeError, "state must be JSON"),
        ({"metadata": ["a"]}, TypeError, "metadata must be a dict"),
        ({"conversation": 5}, TypeError, "conversation"),
        ({"run_id": ""}, ValueError, "run_id"),
        ({"agent": None}, TypeError, "agent"),
        ({"poll_interval": 0}, ValueError, "poll_interval"),
        ({"heartbeat_timeout": 0}, ValueError, "heartbeat_timeout"),
    ],
)
@on_asyncio
async def test_a_bad_start_is_refused_before_anything_is_sent(arguments, kind, cause):
    with pytest.raises(kind, match=cause):
        await start_run(None, **{"agent": AGENT, "input": "hi", "task_queue": "q"} | arguments)


@pytest.mark.parametrize(
    ("arguments", "kind", "cause"),
    [
        ({"agents": [AGENT, AGENT]}, ValueError, "an id of its own"),
        ({"agents": ["clerk"]}, TypeError, "create_agent"),
        ({"bridge": None}, TypeError, "Bridge"),
        ({"store": open_store("sqlite:///unopened.db")}, TypeError, r"bridge\.enter\(open_store"),
    ],
)
def test_a_bad_worker_is_refused(arguments, kind, cause):
    good = {"agents": AGENT, "bridge": Bridge(), "client": Planned(), "store": MemoryStore()}
    with pytest.raises(kind, match=cause):
        create_worker(None, task_queue="q", **good | arguments)


@on_asyncio
async def test_wait_outlasts_a_time_with_no_worker_but_not_a_missing_run():
    codes = ["FAILED_PRECONDITION", "DEADLINE_EXCEEDED", "CANCELLED", "NOT_FOUND"]
    temporal = Mock()
    temporal.get_workflow_handle_for.return_value.query = AsyncMock(
        side_effect=[RPCError(code, RPCStatusCode[code], b"") for code in codes]
    )
    with pytest.raises(RPCError, match="NOT_FOUND"):
        await RunHandle(temporal, "r").wait(0)


@pytest.mark.parametrize(("now", "updates"), [("waiting_for_human", 2), ("running", 1)])
@on_asyncio
async def test_a_decision_that_arrives_together_with_its_pause_is_sent_again(now, updates):
    with pytest.raises(ApplicationError) as early:
        AgentWorkflow(RunRequest("clerk", "r")).check_decisions(Decisions())
    temporal, done = Mock(), Status("r", "completed")
    handle = temporal.get_workflow_handle_for.return_value
    handle.execute_update = AsyncMock(side_effect=[WorkflowUpdateFailedError(early.value), done])
    handle.query = AsyncMock(return_value=Status("r", now))
    with pytest.raises(RunConflictError) if now == "running" else contextlib.nullcontext():
        assert await RunHandle(temporal, "r").decide(approvals=["1"]) == done
    assert handle.execute_update.await_count == updates


def test_without_the_extra_the_error_names_it():
    code = "import sys; sys.modules['temporalio'] = None; import trio_agent.integrations.temporal"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert "pip install 'trio-agent[temporal]'" in done.stderr
