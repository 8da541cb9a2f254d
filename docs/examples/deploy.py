"""A deploy that waits for approval in a SQLite store, and is approved after a restart.

python deploy.py    # the model's part is scripted
"""

import tempfile
from typing import Literal

import trio

from trio_agent import ToolCall, ToolContext, create_agent, tool
from trio_agent.stores import open_store
from trio_agent.testing import ScriptedClient


@tool(timeout=600, require_approval=lambda input: input["environment"] == "production")
async def deploy(
    version: str, environment: Literal["staging", "production"], context: ToolContext
) -> str:
    """Deploy a version."""
    print(f"deploying {version} to {environment}, with key {context.idempotency_key}")
    return "healthy"


agent = create_agent(id="release", instructions="Deploy to staging first.", tools=[deploy])

SCRIPT = ScriptedClient(
    [ToolCall("1", "deploy", {"version": "2.4.0", "environment": "staging"})],
    [ToolCall("2", "deploy", {"version": "2.4.0", "environment": "production"})],
    "2.4.0 is live. (This answer is scripted.)",
)


async def request(url: str) -> None:
    async with open_store(url) as store:
        run = await agent.run("Release 2.4.0.", client=SCRIPT, store=store, run_id="release-2.4.0")
    print(run.status)


async def approve(url: str) -> None:
    async with open_store(url) as store:
        run = await agent.load("release-2.4.0", store=store)
        assert run is not None
        assert run.pause is not None
        calls = [pending.call for pending in run.pause.pending_tool_calls]
        for call in calls:
            print("approving", call.name, call.arguments)
        run = await agent.continue_run(
            run, client=SCRIPT, store=store, approvals=[call.id for call in calls], by="on-call"
        )
    print(run.require_output())


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        trio.run(request, f"sqlite:///{folder}/runs.db")
        trio.run(approve, f"sqlite:///{folder}/runs.db")
