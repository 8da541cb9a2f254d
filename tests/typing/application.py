"""An application that must type-check with no casts. It is never run."""

from collections.abc import AsyncIterator
from typing import Any, assert_type

import attrs

from trio_agent import (
    Agent,
    AgentError,
    Event,
    Final,
    MessageItem,
    ModelRequest,
    ModelResponse,
    Progress,
    Run,
    RunEndedEvent,
    Sink,
    Tool,
    ToolCall,
    ToolCompletedEvent,
    ToolContext,
    Turn,
    create_agent,
    define_tool,
    max_cost,
    tool,
)
from trio_agent.clients import open_client
from trio_agent.stores import MemoryStore, open_store
from trio_agent.testing import ScriptedClient


@attrs.frozen
class Deps:
    user: str


@attrs.frozen
class Triage:
    priority: int


@tool
async def whoami(context: ToolContext[Deps]) -> str:
    assert_type(context.deps, Deps)
    assert_type(context.signal.remaining, float)
    context.defer(print, "done")
    return context.deps.user


@tool(timeout=3, require_approval=True)
async def index(path: str) -> AsyncIterator[str | Final[int]]:
    yield path
    yield Final(1)


async def execute(input: dict[str, Any], context: ToolContext[Deps]) -> str:
    return context.deps.user


def instructions(turn: Turn[Deps]) -> str:
    return f"Help {turn.deps.user}."


def enough(progress: Progress) -> bool:
    return progress.usage.total_tokens > 5


def on_event(event: Event) -> None:
    match event:
        case ToolCompletedEvent(tool_name=name):
            assert_type(name, str)
        case RunEndedEvent(run=run):
            assert_type(run.id, str)
        case _:
            assert_type(event.seq, int)


class OwnClient:
    async def generate(self, request: ModelRequest, sink: Sink | None) -> ModelResponse:
        return ModelResponse(tool_calls=[ToolCall("1", request.tools[0].id, {"a": 1})])


async def parse(text: str) -> float:
    return float(text)


assert_type(index, Tool)
assert_type(create_agent(id="a"), Agent[str])
assert_type(create_agent(id="a", parse_output=len), Agent[int])
assert_type(create_agent(id="a", parse_output=parse), Agent[float])
assert_type(create_agent(id="a", output_schema=list[int]), Agent[list[int]])
assert_type(create_agent(id="a", output_schema={"type": "object"}), Agent[Any])
agent = create_agent(
    id="a",
    tools=[whoami, index, define_tool(id="t", execute=execute)],
    instructions=instructions,
    temperature=lambda turn: turn.step_index / 10,
    stop_when=[max_cost(1), enough],
    output_schema=Triage,
)


async def main() -> None:
    async with open_client("openai:gpt-5") as client, open_store("sqlite:///runs.db") as store:
        run = await agent.run("go", client=client, deps=Deps("a"), store=store, on_event=on_event)
        assert_type(run, Run[Triage])
        assert_type(run.output, Triage | None)
        assert_type(run.require_output(), Triage)
        assert_type(await agent.load(run.id, store=MemoryStore()), Run[Triage] | None)
    try:
        run = await agent.continue_run(run, client=OwnClient(), approvals=["1"], max_steps=3)
    except AgentError as error:
        run = await agent.continue_run(error.run, client=ScriptedClient("done"))
    async with agent.stream("go", client=OwnClient(), history=run.messages) as stream:
        async for delta in stream.text():
            assert_type(delta, str)
        async for item in stream.items():
            if item.type == "message":
                assert_type(item, MessageItem)
        assert_type(await stream.result(), Run[Triage])

    # Each of these is a mistake that both checkers must see, or the ignore is itself an error.
    await agent.run("go", client=OwnClient(), max_step=3)  # type: ignore
    await agent.run("go", client="openai:gpt-5")  # type: ignore
    print(run.require_output().urgent)  # type: ignore
