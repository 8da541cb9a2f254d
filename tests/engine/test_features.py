"""Toolsets, handoffs with options, typed answers, nested events and the smaller options."""

import asyncio
import contextlib
import inspect

import attrs
import pytest
import trio

from tests.engine.test_stream import read
from tests.engine.test_teams import delegate, team
from tests.scripts import calls, failure, outcomes, run_calls, sleeper, told, types
from trio_agent import (
    Citation,
    Handoff,
    HostedCall,
    Message,
    ModelError,
    ModelResponse,
    Offer,
    RetryPolicy,
    Run,
    SchemaValidationError,
    ToolCall,
    ToolError,
    ToolFailedError,
    create_agent,
    define_tool,
    run_tool,
    tool,
)
from trio_agent.stores import MemoryStore
from trio_agent.testing import ScriptedClient, Streamed


class Growing:
    async def offer(self, turn):
        return Offer([sleeper(f"t{n}") for n in range(turn.number_of_turns)], "Use them.")


async def test_a_toolset_offers_tools_and_instructions_for_each_turn():
    agent = create_agent(id="a", instructions="Help.", tools=[sleeper("own"), Growing()])
    client = ScriptedClient(calls("t0"), calls("t1"), "done")
    assert told(await agent.run("go", client=client)) == ["t0", "t1"]
    assert [each.id for each in client.requests[1].tools] == ["own", "t0", "t1"]
    assert client.requests[0].instructions == "Help.\n\nUse them."
    await failure(
        agent.run("go", client=client, tools=[sleeper("t0"), Growing()]), match="two tools"
    )


async def test_only_active_tools_are_offered_or_run():
    agent = create_agent(id="a", tools=[sleeper("x"), sleeper("y")], active_tools=["x"])
    run = await agent.run("go", client=ScriptedClient(calls("x", "y"), "done"))
    assert told(run) == ["x", "there is no tool named 'y'. The tools are: x"]
    with pytest.raises(ValueError, match="'z'"):
        attrs.evolve(agent, active_tools=["z"])


async def test_a_call_that_is_not_parallel_safe_runs_alone(autojump_clock):
    began = []

    async def note(input):
        began.append(trio.current_time())
        await trio.sleep(1)

    shared, alone = (
        define_tool(id=f"t{safe}", execute=note, parallel_safe=safe) for safe in (True, False)
    )
    await run_calls(shared, shared, alone, alone, shared, shared, tool_concurrency=4)
    assert began == [0, 0, 1, 2, 3, 3]


async def test_retry_on_decides_what_is_retried(autojump_clock):
    agent = create_agent(
        id="a", model_retry=RetryPolicy(retry_on=lambda error: error.status == 400)
    )
    client = ScriptedClient(ModelError("odd", status=400), ModelError("busy", retryable=True))
    await failure(agent.run("go", client=client), ModelError, "busy")


async def test_request_settings_reach_the_client():
    options = {"parallel_tool_calls": False, "stop": ("END",), "seed": 7, "extra_body": {"a": 1}}
    client = ScriptedClient("done")
    await create_agent(id="a", **options).run("go", client=client)
    assert {name: getattr(client.requests[0], name) for name in options} == options


@attrs.frozen
class Reason:
    why: str


async def test_a_handoff_has_a_description_typed_input_a_callback_and_a_filter():
    reasons = []

    def note(reason, context):
        reasons.append(reason)
        if reason.why == "bored":
            raise ToolError("That is no reason.")

    billing = create_agent(id="billing", tools=[sleeper("t", require_approval=True)])
    handoff = Handoff(
        billing,
        description="For bills.",
        input_schema=Reason,
        on_handoff=note,
        filter_history=lambda messages: [each for each in messages if each.role == "user"],
    )
    tries = [ToolCall(why, "transfer_to_billing", {"why": why}) for why in ("bored", "a bill")]
    agent, client = (
        create_agent(id="a", handoffs=[handoff]),
        ScriptedClient(*tries, calls("t"), "ok"),
    )
    run = Run.from_json((await agent.run("go", client=client)).to_json())
    run = await agent.continue_run(run, client=client, approvals=["c1"])
    assert client.requests[0].tools[0].description == "For bills."
    assert reasons == [Reason("bored"), Reason("a bill")]
    assert [each.text for each in client.requests[-1].messages] == ["go", "", "t"]
    assert [step.agent_id for step in run.steps] == ["a", "a", "billing", "billing"]


async def test_a_conversation_can_go_on_with_its_last_agent_and_state_under_the_same_rules():
    billing = create_agent(id="billing", instructions="Bill.")
    desk = create_agent(id="desk", handoffs=[billing], input_guardrails=str.upper)
    client = ScriptedClient(calls("transfer_to_billing"), "ok", repeat=True)
    options = {"client": client, "store": MemoryStore(), "conversation": "c"}
    for text, state in (("one", [1]), ("two", None), ("three", None)):
        run = await desk.run(text, state=state, keep_agent=True, keep_state=True, **options)
    assert (run.active_agent_id, run.state, run.messages[-2].text) == ("billing", [1], "THREE")
    assert (await desk.run("four", **options)).active_agent_id == "desk"
    await failure(desk.run("x", client=client, keep_state=True), ValueError, "conversation=")


async def test_a_run_can_start_from_its_history_alone():
    agent, question = create_agent(id="a"), Message("user", "Hi")
    run = await agent.run(client=ScriptedClient("Hello."), history=[question], store=MemoryStore())
    assert [each.text for each in run.messages] == ["Hi", "Hello."]
    await failure(agent.run(client=ScriptedClient(), history=run.messages), ValueError, "must end")
    chat = [{"role": "user", "content": "Hi"}]
    await failure(agent.run(chat, client=ScriptedClient()), TypeError, "history=")


async def test_validate_output_sees_the_deps_and_its_value_is_the_one_that_is_kept():
    async def check(reason, turn):
        if reason.why not in turn.deps:
            raise ToolError("no such reason")
        return Reason(turn.deps[reason.why])

    agent = create_agent(id="a", output_schema=Reason, validate_output=check)
    client = ScriptedClient('{"why": "x"}', '{"why": "b"}')
    run = await agent.run("go", client=client, deps={"b": "bills"})
    assert (
        run.output == (await agent.restore(Run.from_json(run.to_json()))).output == Reason("bills")
    )
    assert [each.from_library for each in run.messages] == [False, False, True, False]


async def test_an_empty_answer_is_asked_for_again_unless_a_tool_has_run():
    agent = create_agent(id="a", tools=[sleeper("t")])
    assert (await agent.run("go", client=ScriptedClient("", "hi"))).output == "hi"
    assert (await agent.run("go", client=ScriptedClient(calls("t"), ""))).output == ""
    await failure(agent.run("go", client=ScriptedClient("", repeat=True)), SchemaValidationError)


@tool
async def double(n: int, tags: list[str] = ()) -> int:
    return 2 * n


@pytest.mark.parametrize("repair", [False, True])
async def test_arguments_are_repaired_only_if_asked_and_the_history_shows_what_ran(repair):
    run = await run_calls(double, arguments={"n": "5", "tags": '["a"]'}, repair_arguments=repair)
    assert outcomes(run) == ["completed" if repair else "failed"]
    assert (run.messages[1].tool_calls[0].input == {"n": 5, "tags": ["a"]}) == repair


async def test_a_decorated_function_can_still_be_called():
    assert await double(4) == 8
    with pytest.raises(TypeError, match="no function"):
        define_tool(id="t", execute=False)()


def test_help_shows_every_option():
    assert inspect.signature(create_agent).parameters["max_steps"].default == 12
    assert inspect.signature(tool).parameters["durable"].default is False


def test_a_script_needs_no_event_loop():
    @contextlib.asynccontextmanager
    async def opening():
        yield ScriptedClient("hi")

    agent = create_agent(id="a")
    assert agent.run_sync("go", client=opening()).output == "hi"

    async def inside_trio():
        agent.run_sync("go", client=ScriptedClient())

    with pytest.raises(RuntimeError, match="await agent.run"):  # noqa: RUF043
        trio.run(inside_trio)


async def test_awaiting_asyncio_in_a_tool_says_what_to_do():
    async def execute(input):
        await asyncio.sleep(1)

    await failure(run_calls(define_tool(id="t", execute=execute)), ToolFailedError, "call_asyncio")


async def test_run_tool_runs_one_call_with_no_model():
    events = []
    run = await run_tool(double, {"n": 2}, on_event=events.append)
    assert (run.steps[0].tool_results[0].result, types(events, "model")) == (4, [])
    assert Run.from_json(run.to_json()) == run
    await failure(run_tool(double, {"n": "2"}), SchemaValidationError)
    await failure(run_tool(create_agent(id="b").as_tool(), {"input": "hi"}), match="pass client=")


async def test_hosted_calls_and_citations_are_items():
    search, source = HostedCall("h", "web_search", {"q": "x"}), Citation("https://example.com")
    client = ScriptedClient(ModelResponse("Yes.", hosted_calls=(search,), citations=(source,)))
    async with create_agent(id="a").stream("go", client=client) as stream:
        hosted, message, _ = await read(stream.items())
    assert (hosted.call, message.citations) == (search, (source,))
    assert Run.from_json((await stream.result()).to_json()).steps[0].citations == (source,)


async def test_a_calls_arguments_are_streamed_even_if_the_client_gives_them_whole():
    class Whole:
        async def generate(self, request, sink):
            return ModelResponse(
                "ok", [] if request.messages[1:] else [ToolCall("1", "double", {"n": 1})]
            )

    async with create_agent(id="a", tools=[double]).stream("go", client=Whole()) as stream:
        [event] = [e for e in await read(stream.events()) if "arguments" in e.type]
    assert (event.tool_call_id, event.tool_name, event.delta) == ("1", "double", '{"n":1}')


async def test_a_sub_agents_events_are_in_the_stream_only_if_asked_for(autojump_clock):
    cut = Streamed("Hm", ModelError("cut", retryable=True))
    client = ScriptedClient(delegate("p"), calls("t"), cut, "inner", "outer")
    async with team(sleeper("t")).stream("go", client=client) as stream:
        assert await read(stream.text()) == ["outer"]
    events = await read(stream.events(nested=True))
    inner = [event for event in events if event.path]
    assert [event for event in events if not event.path] == await read(stream.events())
    assert {(event.path, event.agent_id) for event in inner} == {("p", "child")}
    assert [e.delta for e in inner if e.type == "response.output_text.delta"] == ["Hm", "inner"]
    assert types(inner, "tool") == ["tool.started", "tool.completed"]
