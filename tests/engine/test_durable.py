"""Calls within calls, and entering a durable tool again."""

import attrs
import pytest
import trio

from tests.engine.travel import (
    BROKEN,
    CHARGE,
    EMAIL,
    HOTEL,
    SEAT,
    SLOW,
    SOLD_OUT,
    Mortal,
    Trip,
    durable,
    effect,
    kill,
)
from tests.scripts import failure, pending, told
from trio_agent import (
    Image,
    Limits,
    Run,
    SchemaValidationError,
    ToolCall,
    ToolContext,
    ToolError,
    ToolFailedError,
    ToolTimeoutError,
    create_agent,
    define_tool,
    tool,
)
from trio_agent.stores import MemoryStore
from trio_agent.testing import ScriptedClient


async def test_a_nested_call_is_a_real_call(clock):
    seen = []

    async def log(input, context, call_next):
        seen.append((context.tool_call.id, context.idempotency_key))
        return await call_next(input)

    trip = Trip(
        durable(SEAT, SEAT, lambda c: c.call(HOTEL, {"n": 2}, key="h")), tool_middleware=log
    )
    run = await trip.start()
    ids = ["c1", "c1/seat:1", "c1/seat:2", "c1/h"]
    assert seen == [(id, f"r:{id}") for id in ids]
    assert [e.tool_call_id for e in trip.events if e.type == "tool.started"] == ids
    [result] = run.steps[0].tool_results
    assert result.result[2] == result.calls[2].result == {"did": "hotel", "n": 2}


@pytest.mark.parametrize("stored", [False, True])
async def test_a_nested_approval_pauses_the_run_and_nothing_is_repeated(clock, stored):
    trip = Trip(
        durable(SEAT, CHARGE, EMAIL, require_approval=True), store=Mortal() if stored else None
    )
    run = await trip.go_on(await trip.start(), approvals=["c1"])
    assert (pending(run), trip.ledger) == ([("c1/charge:1", "approval")], ["seat"])
    run = await trip.go_on(Run.from_json(run.to_json()), approvals=["c1/charge:1"], by="ada")
    assert (run.status, trip.ledger) == ("completed", ["seat", "charge", "email"])
    assert run.steps[0].tool_results[0].calls[1].decided_by == "ada"


@pytest.mark.parametrize(
    ("inner", "kind"),
    [
        (SOLD_OUT, ToolError),
        (BROKEN, ToolFailedError),
        (effect("late", 9, timeout=1), ToolTimeoutError),
        (effect("picky", parameters={"required": ["a"]}), SchemaValidationError),
        (effect("wrong", undo=False, output_schema=int), SchemaValidationError),
    ],
)
async def test_a_nested_error_can_be_caught_and_is_the_same_when_entered_again(clock, inner, kind):
    errors = []

    async def attempt(context):
        errors.append(await failure(context.call(inner), kind))

    trip = Trip(durable(attempt, CHARGE))
    await trip.go_on(await trip.start(), approvals=["c1/charge:1"])
    assert len({(type(each), str(each)) for each in errors}) == 1 < len(errors)
    assert trip.ledger.count("wrong") <= 1


async def test_a_rejected_nested_call_raises_tool_error(clock):
    trip = Trip(durable(CHARGE))
    run = await trip.go_on(await trip.start(), rejections={"c1/charge:1": "too dear"})
    assert (told(run), trip.ledger) == (["The call was rejected: too dear"], [])


async def test_a_nested_call_can_be_edited_or_given_its_output_and_both_are_validated(clock):
    gated = effect("pay", require_approval=True, input_schema={"properties": {"n": {"maximum": 5}}})
    manual = define_tool(id="sign", execute=False, output_schema=int)
    trip = Trip(durable(SEAT, lambda c: c.call(gated, {"n": 1}), manual))
    run = Run.from_json((await trip.start()).to_json())
    await failure(trip.go_on(run, edits={"c1/pay:1": {"n": 9}}), SchemaValidationError)
    run = await trip.go_on(run, edits={"c1/pay:1": {"n": 2}})
    await failure(trip.go_on(run, tool_outputs={"c1/sign:1": "x"}), SchemaValidationError)
    run = await trip.go_on(run, tool_outputs={"c1/sign:1": 7})
    assert run.steps[0].tool_results[0].result[1:] == [{"did": "pay", "n": 2}, 7]
    assert trip.ledger == ["seat", "pay"]


@pytest.mark.parametrize("idempotent", [False, True])
async def test_a_nested_call_that_a_kill_cut_off_follows_the_rule_for_any_call(clock, idempotent):
    trip = Trip(durable(SEAT, effect("slow", 9, idempotent=idempotent)), store=Mortal())
    await kill(trip, trip.start(), after=1)
    run = await trip.go_on()
    if not idempotent:
        assert pending(run) == [("c1/slow:1", "interrupted")]
        run = await trip.go_on(reruns=["c1/slow:1"])
    assert (run.status, trip.ledger) == ("completed", ["seat", "slow"])


async def test_entering_again_repeats_no_state_change_or_progress_but_runs_every_defer(clock):
    exits = []

    async def mark(context):
        context.defer(exits.append, "exit")
        context.update_state(lambda n: n + 1)
        context.emit_progress(context.state)

    trip = Trip(durable(mark, CHARGE, mark))
    run = await trip.go_on(await trip.start(state=0), approvals=["c1/charge:1"])
    assert [e.result for e in trip.events if e.type == "tool.preliminary_result"] == [1, 2]
    assert (run.state, run.steps[0].preliminary_results, len(exits)) == (2, {"c1": [1, 2]}, 3)


async def test_a_state_change_before_a_kill_is_made_once(clock):
    async def count(context):
        context.update_state(lambda n: n + 1)

    trip = Trip(durable(count, effect("slow", 9, idempotent=True), count), store=Mortal())
    await kill(trip, trip.start(state=0), after=1)
    assert (await trip.go_on()).state == 2


@pytest.mark.parametrize(("last", "status"), [(3, "completed"), (7, "timed_out")])
async def test_only_time_at_work_counts_towards_the_timeout(clock, last, status):
    book = durable(effect("a", 4), CHARGE, effect("b", last), timeout=10)
    trip = Trip(book, on_tool_error="return-to-model")
    run = await trip.start()
    await trio.sleep(1000)
    run = await trip.go_on(run, approvals=["c1/charge:1"])
    assert run.steps[0].tool_results[0].outcome == status


async def test_a_key_with_another_input_fails_the_run_undoes_nothing_and_can_be_put_right(clock):
    size = 1

    async def stubborn(context):
        try:
            await context.call(HOTEL, {"size": size})
        except Exception:
            await context.call(EMAIL)

    trip = Trip(durable(SEAT, stubborn, CHARGE), on_tool_error="return-to-model")
    run, size = await trip.start(), 2
    error = await failure(trip.go_on(run, approvals=["c1/charge:1"]), match="'hotel:1'.*another")
    assert (error.run.status, trip.ledger) == ("failed", ["seat", "hotel"])
    size = 1
    assert (await trip.go_on(error.run)).status == "completed"
    assert trip.ledger == ["seat", "hotel", "charge"]


def in_parallel(*tools):
    async def step(context):
        async with trio.open_nursery() as nursery:
            for number, each in enumerate(tools):
                nursery.start_soon(context.call, each, {}, f"k{number}")

    return step


async def test_parallel_calls_take_no_slots_and_one_pause_lists_all_that_wait(clock):
    trip = Trip(durable(in_parallel(CHARGE, effect("a", 5), CHARGE, effect("b", 5))))
    run = await trip.start()
    assert (sorted(pending(run)), trio.current_time()) == (
        [("c1/k0", "approval"), ("c1/k2", "approval")],
        5,
    )
    run = await trip.go_on(run, approvals=["c1/k2"])
    assert pending(run) == [("c1/k0", "approval")]
    await trip.go_on(run, approvals=["c1/k0"])
    assert sorted(trip.ledger) == ["a", "b", "charge", "charge"]


async def test_parallel_calls_share_their_tools_limiter(clock):
    limited = effect("a", 5, limiter=trio.CapacityLimiter(2))
    await Trip(durable(in_parallel(*[limited] * 4))).start()
    assert trio.current_time() == 10


@attrs.frozen
class Verdict:
    safe: bool


async def test_a_sub_agent_inside_takes_any_input_pauses_and_gives_its_typed_output(clock):
    judge = create_agent(id="the judge", tools=[CHARGE], output_schema=Verdict)
    picture, verdicts = Image(b"png", "image/png"), []

    async def ask(context):
        verdicts.append(await context.run(judge, ["Is it safe?", picture], key="j"))

    trip = Trip(durable(ask, CHARGE))
    client = ScriptedClient(trip.calls, ToolCall("x", "charge"), '{"safe": true}', "done")
    run = await trip.start(client=client)
    assert client.requests[1].messages[0].attachments == (picture,)
    run = await trip.go_on(run, client=client, approvals=["c1/j/x"])
    run = await trip.go_on(run, client=client, approvals=["c1/charge:1"])
    assert (run.output, verdicts) == ("done", [Verdict(True)] * 2)


async def test_the_agents_approval_rule_covers_nested_calls(clock):
    trip = Trip(durable(durable(SEAT, id="inner")), require_approval=lambda c: c.name == "seat")
    assert pending(await trip.start()) == [("c1/inner:1/seat:1", "approval")]


async def test_a_later_call_does_not_overtake_an_approval_inside_a_durable_call(clock):
    trip = Trip(durable(CHARGE), EMAIL)
    run = await trip.start()
    assert trip.ledger == []
    await trip.go_on(run, approvals=["c1/charge:1"])
    assert trip.ledger == ["charge", "email"]


async def test_a_durable_call_whose_tool_has_gone_after_a_kill_is_interrupted(clock):
    trip = Trip(durable(SEAT, SLOW), store=Mortal())
    await kill(trip, trip.start(), after=1)
    trip.agent = create_agent(id="desk")
    assert pending(await trip.go_on()) == [("c1", "interrupted")]
    [text] = told(await trip.go_on(rejections=["c1"]))
    assert "undo failed, so it may still stand: seat" in text
    assert "May have happened: slow" in text


@pytest.mark.parametrize(
    "use",
    [
        lambda c: c.call(SEAT),
        lambda c: c.run(create_agent(id="b"), "hi"),
        lambda c: c.sleep(1),
        lambda c: c.wait_for("x"),
    ],
)
async def test_these_methods_are_refused_in_a_tool_that_is_not_durable(clock, use):
    trip = Trip(attrs.evolve(durable(use), durable=False))
    await failure(trip.start(), ToolFailedError, "only inside a tool that has durable=True")
    assert trip.ledger == []


async def unkeyed_in_parallel(context):
    async with trio.open_nursery() as nursery:
        nursery.start_soon(context.call, SLOW)
        nursery.start_soon(context.call, SLOW)


@pytest.mark.parametrize(
    ("misuse", "said"),
    [
        (lambda c: c.call(SEAT, {"a": object()}), "invalid arguments"),
        (lambda c: c.call(SEAT, [1]), "dict of arguments"),
        (lambda c: c.call(SEAT, key="a/b"), "cannot hold '/'"),
        (lambda c: c.call(SEAT, key=""), "not empty"),
        (lambda c: c.call("seat"), "made by @tool"),
        (lambda c: c.run("judge", "hi"), "an Agent"),
        (lambda c: c.sleep(-1), "0 or more"),
        (lambda c: c.sleep(float("inf")), "finite"),
        (lambda c: c.wait_for("x", timeout="1h"), "number of seconds"),
        (unkeyed_in_parallel, "keys of their own"),
    ],
)
async def test_a_misuse_is_named_and_nothing_runs(clock, misuse, said):
    trip = Trip(durable(misuse))
    await failure(trip.start(), ToolFailedError, said)
    assert trip.ledger == []


async def test_nesting_past_the_limit_is_refused(clock):
    depths = []

    @tool(durable=True)
    async def recurse(context: ToolContext):
        depths.append(context.tool_call.id.count("/"))
        await context.call(recurse)

    trip = Trip(recurse, limits=Limits(max_nesting=3), store=MemoryStore())
    await failure(trip.start(), ToolFailedError, "max_nesting")
    assert depths == [0, 1, 2, 3]


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"execute": lambda input: 1, "durable": True}, "needs an async function"),
        ({"execute": False, "undo": lambda input: 1}, "three arguments"),
        ({"execute": False, "durabel": True}, "did you mean durable"),
    ],
)
def test_a_mistake_in_the_definition_is_named(options, said):
    with pytest.raises(TypeError, match=said):
        define_tool(id="t", **options)
