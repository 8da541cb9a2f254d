import dataclasses

import attrs
import pytest
import trio

from trio_agent import (
    ModelError,
    ModelResponse,
    Run,
    ToolCall,
    ToolContext,
    Usage,
    create_agent,
    step_count_is,
    tool,
    trim_history,
)
from trio_agent.stores import MemoryStore
from trio_agent.testing import ScriptedClient, replay
from trio_agent.toolsets import tool_search

ran = []


@dataclasses.dataclass
class Refund:
    cents: int


@tool(require_approval=True)
async def refund(cents: int, context: ToolContext):
    """Refund an order."""
    ran.append(cents)
    context.set_state("refunded")
    return "The money is on its way."


RESEARCHER = create_agent(id="researcher", instructions="Find the order.")
AGENT = create_agent(
    id="desk",
    instructions=lambda turn: f"Be kind.\nThe order is {turn.state}.",
    tools=[refund, RESEARCHER.as_tool()],
    output_schema=Refund,
    model="first",
    models=["second"],
)


@pytest.fixture
async def saved():
    client = ScriptedClient(
        ToolCall("1", "researcher", {"input": "order 7"}),
        "It cost 5.",
        ModelError("down"),
        ToolCall("2", "refund", {"cents": 500}),
        "not JSON",
        '{"cents": 5}',
    )
    store = MemoryStore()
    run = await AGENT.run("Refund me", client=client, store=store, state="open")
    await AGENT.continue_run(run, client=client, edits={"2": {"cents": 5}}, human_input="Hurry")
    ran.clear()
    return await store.load(run.id)


async def test_an_unchanged_agent_gives_the_same_run_and_runs_no_tool(saved):
    run = await replay(AGENT, Run.from_json(saved.to_json(requests=True)))
    assert (run.output, run.state, run.messages) == (Refund(5), "refunded", saved.messages)
    assert (run.status, run.usage, ran) == ("completed", saved.usage, [])


def refuse(value):
    raise ValueError("too little")


def tools(refund=refund, researcher=RESEARCHER):
    return {"tools": [refund, researcher.as_tool()]}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            {"instructions": lambda turn: "Be kind.\nThe order is open."},
            r"(?s)at step 2:.*\n-    The order is refunded.\n\+    The order is open.",
        ),
        (tools(attrs.evolve(refund, description="Pay.")), r"(?s)step 0:.*\+tool refund: Pay."),
        (tools(attrs.evolve(refund, max_result_chars=10)), r"(?s)step 2:.*-tool 2: The money"),
        (
            tools(researcher=attrs.evolve(RESEARCHER, instructions="Guess.")),
            r"(?s)step 0 of the sub-agent in call 1:.*\+instructions: Guess.",
        ),
        ({"models": ["third"]}, r"(?s)step 1:.*-model: second\n\+model: third"),
        ({"stop_when": step_count_is(1)}, "step 1: today's agent would have stopped"),
        ({"validate_output": refuse}, "step 3: today's agent refuses the answer.*too little"),
    ],
)
async def test_a_change_is_shown_where_it_first_makes_a_difference(saved, change, message):
    with pytest.raises(AssertionError, match=message):
        await replay(attrs.evolve(AGENT, **change), saved)


async def test_a_run_without_its_requests_gets_a_warning(saved):
    with pytest.warns(UserWarning, match="requests=True"):
        assert (await replay(AGENT, Run.from_json(saved.to_json()))).output == Refund(5)


async def test_a_history_hooks_requests_are_replayed_too():
    def summarizing(prompt):
        async def shape(view):
            if view.recall("summary") is None:
                request = attrs.evolve(view.request, instructions=prompt)
                view.remember("summary", (await view.generate(request, own)).text)
            return [attrs.evolve(view.messages[0], text=view.recall("summary"))]

        return create_agent(id="a", shape_history=shape)

    own = ScriptedClient("short")
    run = await summarizing("Sum up.").run("long", client=ScriptedClient("done"))
    assert (await replay(summarizing("Sum up."), run)).output == "done"
    with pytest.raises(AssertionError, match=r"\+instructions: Shorten."):
        await replay(summarizing("Shorten."), run)
    assert len(own.requests) == 1


async def test_options_that_could_not_be_saved_must_be_given_again():
    agent = create_agent(id="a")
    run = await agent.run(
        "hi", client=ScriptedClient(ToolCall("1", "refund", {"cents": 1})), **tools()
    )
    with pytest.raises(ValueError, match="tools="):
        await replay(agent, run)
    assert (await replay(agent, run, **tools())).pause == run.pause


async def test_a_conversation_with_a_handoff_a_search_and_a_short_history_replays():
    @tool
    async def look_up(order: int):
        """Look up an order."""
        return "words " * 500

    second = create_agent(id="b", tools=[tool_search([look_up])], shape_history=trim_history(1500))
    first, store = create_agent(id="a", handoffs=[second]), MemoryStore()
    client = ScriptedClient(
        "Hello.",
        lambda request: ToolCall("0", request.tools[0].id),
        ToolCall("1", "search_tools", {"query": "order"}),
        *(ToolCall(f"c{order}", "look_up", {"order": order}) for order in range(5)),
        "Found.",
    )
    for text in "Hi", "Find it":
        run = await first.run(text, client=client, store=store, conversation="c")
    assert len(client.requests[-1].messages) < len(run.messages) - 1
    assert (await replay(first, await store.load(run.id))).messages == run.messages


@tool
async def read_page(number: int):
    return "words " * 200


def reads(number, input_tokens=0):
    call = ToolCall(f"c{number}", "read_page", {"number": number})
    return ModelResponse("", [call], Usage(input_tokens=input_tokens))


async def test_a_trimmed_run_that_paused_replays_though_the_provider_counted_more_tokens():
    agent = create_agent(
        id="a", tools=[read_page], shape_history=trim_history(2000), stop_when=step_count_is(4)
    )
    client = ScriptedClient(reads(1), reads(2), reads(3), reads(4, input_tokens=1900), "Done.")
    run = await agent.run("Read.", client=client)
    run = await agent.continue_run(run, client=client)
    assert (await replay(agent, run)).output == "Done."


async def test_a_run_replays_if_a_request_that_was_trimmed_was_then_interrupted():
    def steer(request):
        stream.send("Read on.")
        return reads(1)

    async def read_until_trimmed(request):
        if not any(each.from_library for each in request.messages):
            return reads(len(client.requests))
        if request.messages[-1].text != "Stop.":
            stream.send("Stop.", interrupt=True)
            await trio.sleep_forever()
        return "Done."

    agent = create_agent(id="a", tools=[read_page], shape_history=trim_history(1500))
    client = ScriptedClient(steer, read_until_trimmed, repeat=True)
    async with agent.stream("Read.", client=client) as stream:
        run = await stream.result()
    assert (await replay(agent, run)).output == "Done."
