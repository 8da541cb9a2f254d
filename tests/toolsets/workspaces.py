"""What the workspace's tests share."""

import contextlib
import itertools
from pathlib import Path

import trio

from trio_agent import ToolCall, create_agent
from trio_agent.testing import ScriptedClient, call_tool
from trio_agent.toolsets import open_workspace

_ids = itertools.count()


def call(name, /, **input):
    return ToolCall(f"c{next(_ids)}", name, input)


def told(run):
    """What the model was told about each call of the conversation."""
    return [message.text for message in run.messages if message.role == "tool"]


def waiting(run):
    return [each.call.id for each in run.pause.pending_tool_calls]


async def use(workspace, name, **input):
    """What one call gives, or its error."""
    called = await call_tool(workspace[name], input)
    return called.error or called.result


@contextlib.asynccontextmanager
async def new_process(folder, **options):
    """An agent with a workspace that remembers nothing, as after a restart."""
    async with open_workspace(folder, **options) as workspace:
        yield create_agent(id="coder", tools=[workspace])


async def run_in(folder, *replies, require_approval=False, **options):
    async with new_process(folder, require_approval=require_approval) as agent:
        return await agent.run("go", client=ScriptedClient(*replies), **options)


def running(marker):
    """The live processes whose command line holds `marker`."""
    found = []
    for process in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            if marker.encode() in (process / "cmdline").read_bytes():
                found.append(process.name)
    return found


async def until(condition):
    with trio.fail_after(60):
        while not condition():  # noqa: ASYNC110
            await trio.sleep(0.01)
