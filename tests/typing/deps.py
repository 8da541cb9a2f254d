"""How `deps` and union outputs are typed. It is never run.

Each ignored line is a mistake that both checkers must see, or the ignore is itself an error.
"""

from typing import Any, Literal, assert_type

import attrs

from trio_agent import (
    Agent,
    Handoff,
    HistoryView,
    Message,
    ModelClient,
    Offer,
    ReviewRequest,
    Run,
    Tool,
    ToolCall,
    ToolContext,
    Turn,
    create_agent,
    define_tool,
    tool,
    trim_history,
)
from trio_agent.integrations.asyncio import Bridge, asyncio_tool


@attrs.frozen
class User:
    name: str


@attrs.frozen
class Deps(User):
    admin: bool


@attrs.frozen
class Other:
    size: int


@tool
async def greet(context: ToolContext[User], greeting: str) -> str:
    return f"{greeting}, {context.deps.name}"


@tool(timeout=3)
def erase(path: str, force: bool, ctx: ToolContext[Deps], tries: int = 1) -> bool:
    return ctx.deps.admin


@tool
async def measure(context: ToolContext[Other]) -> int:
    return context.deps.size


@tool
async def by_name(path: str, *, context: ToolContext[Deps]) -> str:
    return path


@tool
async def add(a: int, b: int) -> int:
    return a + b


async def execute(input: dict[str, Any], context: ToolContext[Other]) -> int:
    return context.deps.size


class OtherTools:
    def offer(self, turn: Turn[Other]) -> Offer:
        return Offer([measure])


class AnyTools:
    def offer(self, turn: Turn) -> Offer:
        return Offer([add])


def size(context: ToolContext[Other]) -> int:
    return context.deps.size


def note(input: object, context: ToolContext[Other]) -> None: ...


def describe(turn: Turn[Other]) -> str:
    return str(turn.deps.size)


def check(value: str, turn: Turn[Other]) -> str:
    return value


def approve(call: ToolCall, context: ToolContext[Other]) -> bool:
    return True


def review(request: ReviewRequest[Other]) -> None:
    assert_type(request.deps, Other)


def shape(view: HistoryView[Other]) -> tuple[Message, ...]:
    return view.messages[-view.deps.size :]


assert_type(greet, Tool[User])
assert_type(erase, Tool[Deps])
assert_type(measure, Tool[Other])
assert_type(add, Tool)
assert_type(define_tool(id="t", execute=execute), Tool[Other])
any_tools: list[Tool] = [greet, measure, by_name, add]

# Inferred, declared, or left unsaid.
assert_type(create_agent(id="a", tools=[add, greet, erase, AnyTools()]), Agent[str, Deps])
assert_type(create_agent(id="a", tools=OtherTools()), Agent[str, Other])
assert_type(create_agent(id="a", instructions=describe), Agent[str, Other])
assert_type(
    create_agent(id="a", deps_type=Deps, shape_history=trim_history(max_tokens=9)), Agent[str, Deps]
)
assert_type(create_agent(id="a", deps_type=Deps, tools=[greet, add]), Agent[str, Deps])
assert_type(create_agent(id="a", deps_type=Deps | None), Agent[str, Deps | None])
assert_type(create_agent(id="a", tools=any_tools), Agent[str])
untyped = create_agent(id="a", tools=[add], instructions=lambda turn: turn.deps.anything)
typed = create_agent(id="a", deps_type=Deps, instructions=lambda turn: turn.deps.name)
other = create_agent(id="b", tools=[measure])
output_only: Agent[str] = typed
assert_type(untyped, Agent[str])
assert_type(attrs.evolve(typed, max_steps=3), Agent[str, Deps])
assert_type(create_agent(id="a", deps_type=Deps, handoffs=[untyped, typed]), Agent[str, Deps])
assert_type(create_agent(id="a", deps_type=Deps, handoffs=lambda: [untyped]), Agent[str, Deps])
assert_type(create_agent(id="a", deps_type=Deps, tools=[add]), Agent[str, Deps])
assert_type(typed.as_tool(), Tool[Deps])
assert_type(other.as_tool(deps=Other(1)), Tool)

# Tools and handoffs can be made in place.
assert_type(create_agent(id="a", tools=[add, tool(size)]), Agent[str, Other])
assert_type(create_agent(id="a", tools=[define_tool(id="t", execute=note)]), Agent[str, Other])
assert_type(create_agent(id="a", handoffs=[Handoff(other, on_handoff=note)]), Agent[str, Other])
create_agent(id="a", deps_type=Other, tools=[tool(size), define_tool(id="t", execute=note)])
create_agent(id="a", deps_type=Other, handoffs=[Handoff(other, on_handoff=note), Handoff(other)])
create_agent(id="a", tools=lambda turn: [add, define_tool(id="t", execute=note)])
create_agent(id="a", tools=[*any_tools, define_tool(id="t", execute=note)])
define_tool(id="t", execute=lambda _, context: context.deps.anything)
create_agent(id="a", validate_output=lambda value: value, input_guardrails=[lambda text, _: text])

create_agent(id="a", deps_type=Deps, instructions=lambda turn: turn.deps.nope)  # type: ignore
create_agent(id="a", instructions=lambda turn: turn.deps.nope, tools=[add, erase])  # type: ignore
create_agent(id="a", deps_type=Deps, tools=[add, measure])  # type: ignore
create_agent(id="a", deps_type=User, tools=[erase])  # type: ignore
create_agent(id="a", deps_type=Deps, tools=[OtherTools()])  # type: ignore
create_agent(id="a", deps_type=Deps, tools=[other.as_tool()])  # type: ignore
create_agent(id="a", deps_type=Deps, handoffs=[other])  # type: ignore
create_agent(id="a", deps_type=Deps, handoffs=[Handoff(typed, on_handoff=execute)])  # type: ignore
create_agent(id="a", deps_type=Deps, instructions=describe)  # type: ignore
create_agent(id="a", deps_type=Deps, validate_output=check)  # type: ignore
create_agent(id="a", deps_type=Deps, input_guardrails=[check])  # type: ignore
create_agent(id="a", deps_type=Deps, require_approval=approve)  # type: ignore
create_agent(id="a", deps_type=Deps, human_review=review)  # type: ignore
create_agent(id="a", deps_type=Deps, shape_history=shape)  # type: ignore
other.as_tool(deps=42)  # type: ignore


@tool(durable=True)
async def both(context: ToolContext[Deps]) -> None:
    await context.call(greet, {"greeting": "Hi"})
    await context.call(add, {"a": 1, "b": 2})
    assert_type(await context.run(typed, "go"), str)
    await context.call(measure)  # type: ignore
    await context.run(other, "go")  # type: ignore


async def main(client: ModelClient, deps: Deps) -> None:
    run = await typed.run("go", client=client, deps=deps, model=lambda turn: turn.deps.name)
    assert_type(await typed.continue_run(run, client=client, deps=deps), Run[str])
    await untyped.run("go", client=client, tools=[define_tool(id="t", execute=note), tool(size)])
    await other.run("go", client=client, tools=[define_tool(id="t", execute=note), tool(size)])
    await untyped.run("go", client=client, deps=42)
    await output_only.run("go", client=client, deps=42)

    await typed.run("go", client=client, deps=42)  # type: ignore
    await typed.run("go", client=client, deps=deps, tools=[measure])  # type: ignore
    await typed.run("go", client=client, model=lambda turn: turn.deps.nope)  # type: ignore
    await typed.continue_run(run, client=client, deps=42)  # type: ignore
    typed.run_sync("go", client=client, deps=42)  # type: ignore
    typed.stream("go", client=client, deps=42)  # type: ignore
    typed.continue_stream(run, client=client, deps=42)  # type: ignore


@asyncio_tool(timeout=3)
async def fetch(url: str, context: ToolContext[Deps]) -> str:
    return url


async def on_asyncio(bridge: Bridge, client: ModelClient, deps: Deps) -> None:
    assert_type(fetch, Tool[Deps])
    assert_type(await bridge.run(typed, "go", client=client, deps=deps), Run[str])
    await bridge.run(untyped, "go", client=client, deps=42)
    await bridge.run(typed, "go", client=client, deps=42)  # type: ignore
    bridge.stream(typed, "go", client=client, deps=42)  # type: ignore


assert_type(create_agent(id="a", output_schema=User | Other), Agent[User | Other])
assert_type(create_agent(id="a", output_schema=list[User] | None), Agent[list[User] | None])
assert_type(create_agent(id="a", output_schema=Literal["a", "b"]), Agent[Literal["a", "b"]])
assert_type(
    create_agent(id="a", output_schema=User | Other, tools=[erase]), Agent[User | Other, Deps]
)
