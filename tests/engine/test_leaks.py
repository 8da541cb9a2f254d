"""Nothing is lost, changed or leaked in silence, and everything is bounded."""

import os
import pathlib

import attrs
import pytest
import trio

from tests.engine.test_hooks import after, refuse_secrets
from tests.engine.test_stream import read
from tests.engine.travel import CHARGE, SLOW, Trip
from tests.scripts import calls, failure, run_calls, sleeper, told
from trio_agent import (
    AgentError,
    File,
    Final,
    GuardrailError,
    HostedCall,
    Limits,
    Message,
    ModelError,
    ModelResponse,
    Native,
    Review,
    Run,
    StoreError,
    ToolError,
    create_agent,
    define_tool,
    tool,
)
from trio_agent.stores import MemoryStore
from trio_agent.testing import ScriptedClient, call_tool


def vandalise(value):
    """Empty every list and dict that can be reached through public names."""
    if isinstance(value, dict | list | tuple):
        for each in value.values() if isinstance(value, dict) else value:
            vandalise(each)
        getattr(value, "clear", list)()
    elif isinstance(value, Run):
        for name in ("steps", "items", "messages", "pause", "state", "metadata", "output"):
            vandalise(getattr(value, name))
    elif attrs.has(type(value)):
        for name in [field.name for field in attrs.fields(type(value))] + ["request"]:
            if not name.startswith("_"):
                vandalise(getattr(value, name, None))


async def test_no_value_that_is_handed_out_can_change_the_journal(clock):
    async def lookup(input):
        yield {"step": [1]}
        yield Final({"card": [4000]})

    async def run(handle):
        extras = {"response_meta": {"a": [1]}, "native": Native("x", ({"b": [1]},), {"message": 0})}
        reply = ModelResponse("hi", calls("t"), hosted_calls=(HostedCall("h", "s", [1]),), **extras)
        agent = create_agent(
            id="a",
            tools=[define_tool(id="t", execute=lookup)],
            output_schema=list,
            stop_when=lambda progress: handle(progress),
            instructions=lambda turn: handle(turn),
            human_review=lambda r: handle(r) or (Review("?", [1]) if r.step_index else None),
        )
        options = {"client": ScriptedClient(reply, "[[1]]"), "on_event": handle}
        run = await agent.run("go", state=[1], metadata={"a": [1]}, **options)
        handle(run)
        run = await agent.continue_run(run, approvals=["review:1"], **options)
        handle(run)
        run = Run.from_json(run.to_json())
        handle(run)
        return run.steps, run.messages, run.state, run.metadata, run.output

    assert await run(vandalise) == await run(lambda value: None)


async def everything_kept(store, *runs):
    entries = [entry for run in runs for entry in (await store.read(run.id)).entries]
    return b"".join(entries).decode() + "".join(run.to_json(requests=True) for run in runs)


async def test_what_guardrails_rewrite_or_refuse_is_in_no_store_or_json(clock):
    checks = [after(1, refuse_secrets), lambda text: text.replace("4000", "[card]")]
    trip = Trip(SLOW, CHARGE, store=MemoryStore(), input_guardrails=checks)
    async with trip.agent.stream("first 4000", run_id="r", **trip.options) as stream:
        await trio.sleep(5)
        stream.send("second 4000")
    error = await failure(trip.go_on(human_input="a secret"), GuardrailError)
    run = await trip.go_on(error.run, human_input="third 4000")
    refused = (await failure(trip.agent.run("a secret", **trip.options), GuardrailError)).run
    kept = await everything_kept(trip.store, run, refused)
    assert ('4000"' in kept, 'a secret"' in kept) == (False, False)
    assert [m.text for m in run.messages if m.role == "user"] == [
        f"{nth} [card]" for nth in ("first", "second", "third")
    ]


@pytest.mark.parametrize("kind", ["input_guardrails", "parallel_guardrails"])
async def test_a_run_is_first_saved_together_with_its_checked_input(clock, kind):
    trip = Trip(SLOW, store=MemoryStore(), **{kind: [after(2)]})
    async with trip.stream():
        await trio.sleep(1)
        assert await trip.store.load("r") is None
        await trio.sleep(2)
        assert (await trip.store.load("r")).messages[0].text == "go"
        await failure(trip.start(), match="exists already")


@pytest.mark.parametrize(("takes", "ends", "kept"), [(3, 3, True), (999, 6, False)])
@pytest.mark.parametrize("continuing", [False, True])
async def test_a_cancellation_waits_a_bounded_time_for_a_check(
    clock, takes, ends, kept, continuing
):
    def check(text, turn):
        return after(takes if text == "hello" else 0)(text, turn)

    trip = Trip(CHARGE, store=MemoryStore(), input_guardrails=check)
    if continuing:
        await trip.start()
    with trio.move_on_after(1) as scope:
        if continuing:
            await trip.go_on(human_input="hello")
        else:
            await trip.agent.run("hello", run_id="r", **trip.options)
    texts = [each.text for each in (await trip.store.load("r")).messages]
    assert (scope.cancelled_caught, trio.current_time(), "hello" in texts) == (True, ends, kept)


@pytest.mark.parametrize("guardrails", [[], [after(1)]])
async def test_a_message_that_was_committed_reaches_the_conversations_next_run(clock, guardrails):
    trip = Trip(SLOW, store=MemoryStore(), input_guardrails=guardrails)
    async with trip.stream(conversation="c") as stream:
        await trio.sleep(5)
        stream.send("Not production!")
    await trip.agent.run("Carry on.", conversation="c", **trip.options)
    assert [m.text for m in trip.client.requests[-1].messages[-2:]] == [
        "Not production!",
        "Carry on.",
    ]


@pytest.mark.parametrize("option", ["parse_output", "validate_output"])
@pytest.mark.parametrize("kind", [ValueError, ToolError, ConnectionError])
async def test_only_a_value_error_or_a_tool_error_about_the_answer_goes_to_the_model(option, kind):
    async def check(text):
        if text == "bad":
            raise kind("postgresql://svc:hunter2@db is down")
        return text.upper()

    agent, client = create_agent(id="a", **{option: check}), ScriptedClient("bad", "good")
    if kind is ConnectionError:
        error = await failure(agent.run("go", client=client), AgentError, "ConnectionError")
        assert (len(client.requests), len(error.run.messages)) == (1, 2)
    else:
        assert (await agent.run("go", client=client)).output == "GOOD"
        assert "hunter2" in client.requests[1].messages[-1].text


@pytest.mark.parametrize("name", [pathlib.Path("report.pdf"), os.fsdecode(b"caf\xe9.pdf")])
async def test_any_file_name_can_be_stored(name):
    trip = Trip(
        sleeper("t", result=File(b"%PDF", "application/pdf", name=name)), store=MemoryStore()
    )
    assert await trip.start() == await trip.store.load("r")


async def test_native_parts_that_are_not_json_are_the_clients_error():
    reply = ModelResponse("hi", native=Native("x", (object(),)))
    run = create_agent(id="a").run("go", client=ScriptedClient(reply), store=MemoryStore())
    await failure(run, ModelError, "must be JSON")


@pytest.mark.parametrize(
    "message",
    [
        Message("user", "hi", attachments=("a.png",)),
        Message("assistant", "hi", native=Native("x", (object(),))),
        Message("user", "hi", id=5),
    ],
)
async def test_a_history_that_cannot_be_stored_is_refused_before_the_run(message):
    store = MemoryStore()
    run = create_agent(id="a").run("go", client=ScriptedClient(), history=[message], store=store)
    await failure(run, (TypeError, ValueError), "history")
    assert await store.list() == []


async def test_a_store_that_misbehaves_in_any_way_fails_the_run_and_hangs_nothing(clock):
    class Garbled(MemoryStore):
        async def read(self, run_id, start=0):
            return "nonsense"

    await failure(Trip(SLOW, store=Garbled()).start(), StoreError, "could not be saved")
    assert trio.current_time() == 10


def chatty(count, size=1):
    async def execute(input):
        for number in range(count):
            yield f"{number:{size}}"
        yield Final("ok")

    return define_tool(id="t", execute=execute)


@pytest.mark.parametrize(
    "limits", [Limits(max_preliminary_results=10), Limits(max_progress_bytes=1000)]
)
async def test_unread_progress_is_bounded_and_counted_and_the_oldest_goes(limits):
    agent = create_agent(id="a", tools=[chatty(500, 100)], limits=limits)
    async with agent.stream("go", client=ScriptedClient(calls("t"), "done")) as stream:
        run = await stream.result()
    kept = [e.result for e in await read(stream.tools()) if e.type == "tool.preliminary_result"]
    [result] = run.steps[0].tool_results
    assert list(map(int, kept)) == list(range(490, 500))
    assert (result.preliminary_results, result.preliminary_results_dropped) == (kept, 490)


async def test_a_slow_handler_is_behind_by_no_more_than_the_limit(autojump_clock):
    seen = []

    async def slow(event):
        seen.append(event)
        await trio.sleep(1)

    await run_calls(chatty(5000), on_event=slow, limits=Limits(max_preliminary_results=10))
    progress = [int(e.result) for e in seen if e.type == "tool.preliminary_result"]
    assert (progress, seen[-1].type) == (list(range(4990, 5000)), "run.completed")


async def test_a_prompt_handler_gets_all_of_a_threads_progress():
    def execute(input, context):
        for number in range(5000):
            context.emit_progress(number)

    seen = []
    await run_calls(define_tool(id="t", execute=execute), on_event=seen.append)
    assert [e.result for e in seen if e.type == "tool.preliminary_result"] == list(range(5000))


@attrs.frozen
class Old:
    a: int


@attrs.frozen
class New:
    b: str


@tool
async def decorated(a: int = 1):
    return a


@pytest.mark.parametrize("old", [define_tool(id="t", execute=repr, input_schema=Old), decorated])
async def test_evolving_a_tools_input_schema_changes_what_is_shown_and_checked(old):
    new = attrs.evolve(attrs.evolve(old, timeout=9), input_schema=New, execute=repr)
    assert list(new.parameters["properties"]) == ["b"]
    assert (await call_tool(new, {"b": "x"})).result == "New(b='x')"
    await failure(call_tool(new, {"a": 1}), ValueError)


async def test_a_sub_agent_that_is_cut_off_reports_the_calls_that_it_made():
    child = create_agent(id="child", tools=[sleeper("pay")])
    delegating = attrs.evolve(calls("child")[0], arguments={"input": "pay"})
    client = ScriptedClient(
        delegating, calls("pay"), ModelResponse("I", finish_reason="length"), "ok"
    )
    run = await create_agent(id="a", tools=[child.as_tool()]).run("go", client=client)
    assert told(run) == [
        "The agent stopped without an answer: length. Ran, and still stands: pay ({})."
    ]
