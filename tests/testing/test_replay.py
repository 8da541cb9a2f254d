import dataclasses

import attrs
import pytest
import trio

from trio_agent import (
    AgentError,
    ContextWindowError,
    Message,
    ModelError,
    ModelResponse,
    Run,
    StepStartedEvent,
    ToolCall,
    ToolContext,
    Usage,
    create_agent,
    max_tokens_used,
    step_count_is,
    summarize_history,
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


async def test_a_run_replays_if_an_interruption_took_it_past_its_stop_condition():
    @tool
    async def wait():
        stream.send("Stop.", interrupt=True)
        await trio.sleep_forever()

    agent = create_agent(id="a", tools=[wait], stop_when=step_count_is(1))
    async with agent.stream("Go.", client=ScriptedClient(ToolCall("c", "wait"), "Ok.")) as stream:
        run = await stream.result()
    assert (await replay(agent, run)).text == "Ok."


async def test_a_sub_agent_that_is_run_again_counts_its_steps_afresh():
    @tool(undo=lambda input, result, context: None)
    async def hold():
        return "held"

    helper = create_agent(id="helper", tools=[hold], max_steps=1)
    agent = create_agent(id="a", tools=[helper.as_tool(id="help", description="Help.")])
    calls = ToolCall("c", "help", {"input": "Go."}), ToolCall("h", "hold")
    client = ScriptedClient(*calls, "Helped.", "Done.")
    with pytest.raises(AgentError, match="MaxStepsError") as failure:
        await agent.run("Go.", client=client)
    run = await agent.continue_run(failure.value.run, client=client, reruns=["c"])
    assert (await replay(agent, run)).output == "Done."


BUSY, TOO_LONG = ModelError("busy", retryable=True), ContextWindowError("too long")


async def test_a_request_replays_if_it_was_retried_and_then_overflowed(autojump_clock):
    agent = create_agent(id="a", tools=[read_page], shape_history=trim_history(9000))
    client = ScriptedClient(reads(1), reads(2), BUSY, TOO_LONG, "Done.")
    assert (await replay(agent, await agent.run("Read.", client=client))).output == "Done."


async def test_a_request_replays_if_it_was_interrupted_and_then_overflowed():
    async def interrupt(request):
        stream.send("Stop.", interrupt=True)
        await trio.sleep_forever()

    agent = create_agent(id="a", tools=[read_page], shape_history=trim_history(9000))
    client = ScriptedClient(reads(1), reads(2), interrupt, TOO_LONG, "Done.")
    async with agent.stream("Read.", client=client) as stream:
        run = await stream.result()
    assert (await replay(agent, run)).output == "Done."


async def test_a_hooks_request_from_before_a_failure_does_not_answer_its_later_one():
    async def with_note(view):
        asked = attrs.evolve(view.request, instructions="Make a note.")
        return [*view.messages, Message("user", (await view.generate(asked)).text)]

    agent = create_agent(id="a", shape_history=with_note)
    client = ScriptedClient("First note.", ModelError("down"), "Second note.", "Done.")
    with pytest.raises(ModelError) as failure:
        await agent.run("Go.", client=client)
    run = await agent.continue_run(failure.value.run, client=client)
    assert (await replay(agent, run)).output == "Done."


async def test_the_providers_count_still_applies_after_an_interrupted_request_that_was_trimmed():
    agent = create_agent(id="a", tools=[read_page], shape_history=trim_history(2000))

    async def interrupt_at_length(request):
        stream.send("Stop. " * 400, interrupt=True)
        await trio.sleep_forever()

    script = reads(1), reads(2), reads(3), reads(4, input_tokens=1900)
    client = ScriptedClient(*script, interrupt_at_length, "Done.")
    async with agent.stream("Read.", client=client) as stream:
        run = await stream.result()
    assert (await replay(agent, run)).output == "Done."


NOTES = ModelResponse("Notes.", usage=Usage(input_tokens=500), finish_reason="stop")


async def test_a_summary_does_not_count_towards_the_budget_before_its_own_request():
    def read_on(request):
        if any(each.from_library for each in request.messages):
            stream.send("Go on.")
        return reads(len(client.requests))

    history = summarize_history(1500, client=ScriptedClient(NOTES, repeat=True))
    agent = create_agent(
        id="a", tools=[read_page], shape_history=history, stop_when=max_tokens_used(500)
    )
    client = ScriptedClient(read_on, repeat=True)
    async with agent.stream("Read.", client=client) as stream:
        run = await stream.result()
    assert (await replay(agent, run)).stop_reason == "max_tokens:500"


async def test_a_summary_that_was_made_beside_parallel_guardrails_replays(autojump_clock):
    async def guard(text):
        await trio.sleep(3)

    history = summarize_history(500, client=ScriptedClient(NOTES, repeat=True, latency=2))
    agent = create_agent(id="a", shape_history=history, parallel_guardrails=[guard])
    earlier = [Message(role, "words " * 100) for role in ("user", "assistant") * 3]
    run = await agent.run("Go.", client=ScriptedClient("Done."), history=earlier)
    assert [side.request is None for side in run.steps[0].side_requests] == [True, False]
    assert (await replay(agent, run)).output == "Done."


async def test_a_run_replays_if_a_request_was_interrupted_before_it_was_sent(autojump_clock):
    async def slow_listener(event):
        if isinstance(event, StepStartedEvent) and event.step_index == 4:
            await trio.sleep(2)

    agent = create_agent(id="a", tools=[read_page], shape_history=trim_history(2000))
    client = ScriptedClient(reads(1), reads(2), reads(3), reads(4, input_tokens=2500), "Done.")
    run = await agent.run("Read.", client=client, stop_when=step_count_is(4))
    async with agent.continue_stream(run, client=client, on_event=slow_listener) as stream:
        await trio.sleep(1)
        stream.send("Stop.", interrupt=True)
        run = await stream.result()
    assert len(client.requests[-1].messages) == 10
    assert (await replay(agent, run)).text == "Done."
