"""`run.timeline`: the waits, attempts, decisions and pauses of a run, with their times."""

import json

import attrs
import pytest
import trio

from trio_agent import (
    AgentError,
    Break,
    FailedAttempt,
    HeldReply,
    Message,
    MessageRange,
    ModelError,
    Review,
    Run,
    ToolCall,
    Usage,
    create_agent,
    define_tool,
    trim_history,
)
from trio_agent.testing import ScriptedClient, run_seeded

from .travel import CHARGE, SEAT, SLOW, SOLD_OUT, Trip, durable, effect


def periods(run, history):
    def offset(time):
        return None if time is None else round(time - run.started_at, 3)

    return [(each.kind, offset(each.start), offset(each.end)) for each in history.periods]


def edited(run, edit):
    document = json.loads(run.to_json())
    return Run.from_json(json.dumps(document | {"journal": edit(document["journal"])}))


def killed_in_its_call(run):
    return edited(run, lambda all: all[: [e["type"] for e in all].index("call_started") + 1])


def test_a_durable_call_shows_its_calls_waits_decisions_and_undos():
    trip = Trip(durable(SEAT, CHARGE, lambda context: context.sleep(100), SOLD_OUT))

    async def scenario():
        paused = await trip.start()
        await trio.sleep(10)
        asleep = await trip.go_on(paused, approvals=["c1/charge:1"], by="Ada")
        await trio.sleep(100)
        return asleep, await trip.go_on(asleep)

    asleep, run = run_seeded(scenario)
    sleep = asleep.timeline.calls["c1"].calls[-1].periods[-1]
    assert (sleep.waits_for, sleep.end, sleep.until) == ("sleep", None, asleep.wake_at)

    book = run.timeline.calls["c1"]
    seat, charge, _, sold_out = book.calls
    assert book.attempts == 1
    assert periods(run, book)[-2:] == [("undoing", 110, 110.5), ("failed", 110.5, 110.5)]
    assert periods(run, charge) == [("waiting", 0, 10), ("completed", 10, 10)]
    assert [(each.decision, each.by) for each in charge.decisions] == [("approval", "Ada")]
    assert periods(run, seat.undo) == [("completed", 110.25, 110.5)]
    assert (sold_out.undo, sold_out.periods[-1].error) == (None, "sold out")
    breaks = [(part.status, part.by) for part in run.timeline.parts if isinstance(part, Break)]
    assert breaks == [("waiting_for_human", "Ada"), ("waiting", None), ("completed", None)]


def test_a_wait_that_lost_a_race_ends_with_its_tool():
    async def race(context):
        async with trio.open_nursery() as nursery:
            nursery.start_soon(context.wait_for, "never")
            await context.call(SLOW)
            nursery.cancel_scope.cancel()

    run = run_seeded(Trip(durable(race)).start)
    [wait] = [c for c in run.timeline.calls["c1"].calls if c.call.name == "context.wait_for"]
    assert periods(run, wait) == [("waiting", 0, 60)]


@pytest.mark.parametrize(
    ("decision", "attempts"), [({"reruns": ["c1"]}, 2), ({"tool_outputs": {"c1": "paid"}}, 1)]
)
def test_only_a_start_of_the_tool_is_an_attempt(decision, attempts):
    trip = Trip(effect("pay", 1))

    async def scenario():
        return await trip.go_on(killed_in_its_call(await trip.start()), **decision)

    timeline = run_seeded(scenario).timeline
    assert [each.kind for each in timeline.calls["c1"].periods] == ["interrupted", "completed"]
    assert timeline.calls["c1"].attempts == attempts
    assert [p.status for p in timeline.parts if isinstance(p, Break)] == ["lost", "completed"]


def test_a_start_that_was_withdrawn_leaves_the_call_queued():
    killed = killed_in_its_call(run_seeded(Trip(SEAT).start))
    run = edited(killed, lambda all: [*all, {"type": "call_withdrawn", "call_id": "c1"}])
    history = run.timeline.calls["c1"]
    assert (periods(run, history), history.attempts) == ([("queued", 0, None)], 0)


async def test_attempts_that_never_got_a_reply_are_kept():
    with pytest.raises(AgentError) as raised:
        await create_agent(id="a").run("go", client=ScriptedClient(ModelError("no", status=400)))
    parts = raised.value.run.timeline.parts
    assert [type(part) for part in parts] == [Message, FailedAttempt, Break]
    assert (parts[1].status, parts[2].status) == (400, "failed")


async def test_a_held_reply_keeps_its_reason_and_says_who_refused_it():
    agent = create_agent(id="a", human_review=lambda request: Review("check", 1))
    client = ScriptedClient("first", "second")
    paused = await agent.run("go", client=client)
    run = await agent.continue_run(paused, client=client, human_input="again", by="Ada")
    held = [part for part in run.timeline.parts if isinstance(part, HeldReply)]
    assert [(h.review.reply.text, h.review.reason, h.accepted, h.by) for h in held] == [
        ("first", "check", False, "Ada"),
        ("second", "check", None, None),
    ]
    assert [p.text for p in run.timeline.parts if isinstance(p, Message)] == ["go", "again"]


async def test_a_sub_agent_has_a_timeline_with_its_own_requests_and_output():
    child = create_agent(id="child", instructions="Be brief.")
    agent = create_agent(id="a", tools=[child.as_tool()])
    client = ScriptedClient(ToolCall("1", "child", {"input": "hi"}), "hello", "done")
    [inner] = (await agent.run("go", client=client)).timeline.calls["1"].sub_agents
    assert (inner.agent_id, inner.output) == ("child", "hello")
    assert inner.requests[0].settings.instructions == "Be brief."


async def test_what_a_run_inside_a_tool_spent_is_a_part():
    async def execute(input, context):
        await create_agent(id="inner").run("hi", client=ScriptedClient("hello"))

    agent = create_agent(id="a", tools=[define_tool(id="t", execute=execute)])
    run = await agent.run("go", client=ScriptedClient(ToolCall("1", "t"), "done"))
    assert sum(isinstance(part, Usage) for part in run.timeline.parts) == 1


async def test_each_outline_gives_its_steps_request_and_unchanged_settings_are_shared():
    read = define_tool(id="read", execute=lambda input, context: "x" * 900)
    agent = create_agent(id="a", tools=[read], shape_history=trim_history(1000))
    calls = [ToolCall(str(n), "read") for n in range(8)]
    run = await agent.run("go", client=ScriptedClient(*calls, "done"))
    timeline = run.timeline
    for step in run.steps:
        outline, sent = timeline.requests[step.index], []
        for part in outline.messages:
            ranged = isinstance(part, MessageRange)
            sent += timeline.messages[part.start : part.stop] if ranged else [part]
        assert attrs.evolve(outline.settings, messages=tuple(sent)) == step.request
        assert outline.settings is timeline.requests[0].settings
    assert len(sent) < outline.available
    assert Run.from_json(run.to_json()).timeline.requests == {}


async def test_changing_a_result_does_not_change_the_run():
    run = await Trip(SEAT).start()
    run.timeline.calls["c1"].result.clear()
    assert run.steps[0].tool_results[0].result == {"did": "seat"}


def test_the_time_before_a_fork_is_a_break():
    trip = Trip(SLOW)

    async def scenario():
        run = await trip.start()
        await trio.sleep(1000)
        return await trip.agent.fork(run, step=1)

    timeline = run_seeded(scenario).timeline
    gap = next(part for part in timeline.parts if isinstance(part, Break))
    offsets = [round(time - timeline.started_at) for time in (gap.start, gap.end)]
    assert (gap.status, offsets) == ("forked", [60, 1060])
