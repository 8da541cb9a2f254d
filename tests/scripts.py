"""Short ways to write a model's part, and to read what a run did."""

import pytest
import trio

from trio_agent import AgentError, ToolCall, create_agent, define_tool
from trio_agent.testing import ScriptedClient


def calls(*names):
    """One call to each tool, with the ids c1, c2 and so on."""
    return [ToolCall(f"c{number}", name) for number, name in enumerate(names, 1)]


def sleeper(id, seconds=0, result=None, log=None, **options):
    """A tool that sleeps, then returns `result`, or raises it if it is an exception."""
    log = [] if log is None else log

    async def execute(input):
        log.append(f"{id} started")
        try:
            await trio.sleep(seconds)
        finally:
            log.append(f"{id} cleaned up")
        if isinstance(result, BaseException):
            raise result
        return id if result is None else result

    return define_tool(id=id, execute=execute, **options)


async def run_calls(*tools, arguments="{}", on_event=None, **options):
    """Run an agent whose model calls each of `tools` once, and then says "done"."""
    turn = [ToolCall(f"c{n}", tool.id, arguments) for n, tool in enumerate(tools, 1)]
    agent = create_agent(id="agent", tools=dict.fromkeys(tools), **options)
    return await agent.run("go", client=ScriptedClient(turn, "done"), on_event=on_event)


async def failure(awaitable, kind=AgentError, match=None):
    with pytest.raises(kind, match=match) as caught:
        await awaitable
    return caught.value


def told(run):
    """What the model was told of each call."""
    return [message.text for message in run.messages if message.role == "tool"]


def outcomes(run, step=0):
    return [result.outcome for result in run.steps[step].tool_results]


def pending(run):
    return [(each.call.id, each.kind) for each in run.pause.pending_tool_calls]


def types(events, prefix=""):
    return [event.type for event in events if event.type.startswith(prefix)]
