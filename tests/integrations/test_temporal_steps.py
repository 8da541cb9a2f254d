"""What the activities do when they are attempted again, with no server and on virtual time."""

from dataclasses import replace

import attrs
import pytest
import trio

from trio_agent import (
    AgentError,
    GuardrailError,
    ModelResponse,
    Review,
    StoreError,
    ToolCall,
    create_agent,
    max_tokens_used,
    step_count_is,
)
from trio_agent._core import steps as views
from trio_agent.integrations.temporal import Decisions, Delivery, Start, _journals
from trio_agent.integrations.temporal._messages import Order
from trio_agent.integrations.temporal._steps import MARK, NothingNew, Steps
from trio_agent.stores import MemoryStore, recover_runs
from trio_agent.testing import ScriptedClient, seeded_clock

from .temporal_support import AGENT, Ledger, Planned, call


@pytest.fixture
def ledger(tmp_path):
    return Ledger(tmp_path)


@pytest.fixture
def clock():
    return seeded_clock()


@pytest.fixture
def closed():
    """The ids of the workflows that have closed."""
    return set()


@pytest.fixture
def steps(ledger, closed):
    async def is_open(workflow_id):
        return workflow_id not in closed

    return Steps({"clerk": AGENT}, Planned(), MemoryStore(), ledger, None, is_open)


def first(*plan, run_id="r", **start):
    return Order("clerk", run_id, 0, 0, "workflow-1", Start(plan, **start))


def following(report, **decisions):
    status, given = report.status, Decisions(**decisions) if decisions else None
    return Order("clerk", status.run_id, status.position, 0, "workflow-1", None, given)


async def twice(steps, order):
    """As when a worker's report is lost: the second attempt must only report again."""
    report = await steps.step(order, 1)
    assert await steps.step(order, 2) == report
    return report


CUT_OFF = ModelResponse("half", finish_reason="length")
REFUSED = ModelResponse(tool_calls=[ToolCall("1", "fetch")], finish_reason="refusal")
GOOD, BAD = [call("fetch")], [call("nope")]


@pytest.mark.parametrize(
    ("plan", "options", "status"),
    [
        ([GOOD, GOOD, "done"], {"max_steps": 3}, "completed"),
        ([GOOD], {"max_steps": 3}, "failed"),
        ([GOOD, BAD, GOOD, BAD], {"max_steps": 4}, "failed"),
        ([GOOD, "not a number"], {"max_steps": 2, "output_schema": int}, "failed"),
        ([GOOD, "not a number"], {"output_schema": int}, "failed"),
        ([GOOD, "not a number", "5"], {"output_schema": int}, "completed"),
        ([GOOD, BAD], {}, "failed"),
        ([BAD, BAD, GOOD, BAD, BAD, "done"], {}, "completed"),
        ([GOOD], {"stop_when": step_count_is(3)}, "stopped"),
        ([GOOD, "done"], {"stop_when": max_tokens_used(20)}, "stopped"),
        ([GOOD, [call("explode")]], {}, "failed"),
        ([[call("explode")], GOOD, "done"], {"on_tool_error": "return-to-model"}, "completed"),
        ([GOOD, "done"], {"human_review": lambda _: Review("look", {"a": 1})}, "waiting_for_human"),
        ([""], {"client": ScriptedClient(CUT_OFF, repeat=True)}, "stopped"),
        ([""], {"client": ScriptedClient(REFUSED, repeat=True)}, "stopped"),
    ],
)
async def test_a_run_in_steps_ends_as_it_would_in_one_piece(steps, plan, options, status):
    try:
        whole = await AGENT.run(plan, **{"client": Planned(), "deps": steps.deps} | options)
    except AgentError as error:
        whole = error.run
    steps = attrs.evolve(steps, options=lambda run: options)
    report = await twice(steps, first(*plan))
    while report.status.status == "running":
        report = await twice(steps, following(report))
    got = report.status
    assert (await steps.store.load("r")).messages == whole.messages
    assert got.status == whole.status == status
    assert (got.output, got.stop_reason, got.pause) == (
        whole.output,
        whole.stop_reason,
        whole.pause,
    )
    assert str(got.error).split(":")[0] == str(whole.error).split(":")[0]


@pytest.mark.parametrize("approvals", [["0.0"], []])
async def test_a_retry_adds_a_persons_message_once(steps, approvals):
    paused = await twice(steps, first([call("refund")], "done"))
    order = following(paused, approvals=approvals, human_input="hurry", by="ana")
    assert (await twice(steps, order)).refusal is None
    run = await steps.store.load("r")
    assert [message.text for message in run.messages].count("hurry") == 1
    assert steps.deps.names() == ["refund"] * len(approvals)


async def test_a_message_that_a_guardrail_refuses_is_refused_to_its_sender(steps):
    def guardrail(text):
        if text == "rude":
            raise GuardrailError("no")

    steps = attrs.evolve(steps, options=lambda _: {"input_guardrails": [guardrail]})
    paused = await steps.step(first([call("refund")], "done"), 1)
    report = await steps.step(following(paused, human_input="rude"), 1)
    assert (report.refusal.type, report.status) == ("GuardrailError", paused.status)


async def test_a_retry_knows_its_own_decision_about_a_sub_agents_call(steps):
    boss = create_agent(id="clerk", tools=[AGENT.as_tool(id="ask")])
    steps = attrs.evolve(steps, agents={"clerk": boss})
    paused = await twice(steps, first([call("ask", input='[[["refund", {}]], "ok"]')], "done"))
    assert (await twice(steps, following(paused, approvals=["0.0/0.0"]))).refusal is None
    assert steps.deps.names() == ["refund"]


@pytest.mark.parametrize("attempt", [1, 2])
@pytest.mark.parametrize("decisions", [{"approvals": ["0.0"]}, {"human_input": "hurry"}])
async def test_a_decision_is_refused_if_someone_outside_temporal_decided_first(
    steps, attempt, decisions
):
    paused = await steps.step(first([call("refund")], "done"), 1)
    await AGENT.continue_run("r", client=Planned(), store=steps.store, rejections=["0.0"])
    report = await steps.step(following(paused, **decisions), attempt)
    assert (report.refusal.type, report.status.status) == ("RunConflictError", "completed")
    assert steps.deps.names() == []


async def test_an_attempt_waits_for_an_earlier_one_that_is_still_at_work(steps, clock, ledger):
    order, reports = first([call("charge", hold=True)], "done"), []

    async def attempt(number):
        await trio.sleep(number)
        reports.append(await steps.step(order, number))

    async with trio.open_nursery() as nursery:
        nursery.start_soon(attempt, 1)
        nursery.start_soon(attempt, 2)
        await trio.sleep(5)
        ledger.gate.touch()
    assert reports[0] == reports[1]
    assert (reports[0].status.steps, ledger.names()) == (1, ["charge"])


async def test_a_result_that_the_store_missed_is_saved_when_it_comes_back(steps, clock, ledger):
    class Flaky(MemoryStore):
        async def commit(self, commit):
            if ledger.names() and trio.current_time() < 100:
                raise StoreError("down")
            await super().commit(commit)

    steps, order = attrs.evolve(steps, store=Flaky()), first([call("charge")], "done")
    report = await steps.step(order, 1)
    assert trio.current_time() >= 100
    assert (await steps.step(following(report), 1)).status.output == "done"
    assert ledger.names() == ["charge"]


async def test_no_run_joins_a_conversation_between_the_steps_of_another(steps):
    between = await steps.step(first(GOOD, "done", conversation="c"), 1)
    second = first("hello", run_id="r2", conversation="c")
    assert (await steps.step(second, 1)).refusal.type == "RunConflictError"
    assert (await steps.halt(following(between), 1)).status.status == "cancelled"
    assert (await steps.step(second, 1)).status.status == "completed"


async def test_another_workflows_run_is_neither_continued_nor_cancelled(steps):
    order = first(GOOD, "done")
    await steps.step(order, 1)
    run, other = await steps.store.load("r"), replace(order, creator="workflow-2")
    assert (await steps.step(other, 2)).refusal.type == "RunConflictError"
    await steps.halt(other, 1)
    assert await steps.store.load("r") == run


async def test_a_worker_without_the_agent_leaves_a_begun_run_for_another(steps):
    between = await steps.step(first(GOOD, "done"), 1)
    with pytest.raises(ValueError, match="no agent 'clerk'"):
        await attrs.evolve(steps, agents={}).step(following(between), 1)


async def test_options_are_given_the_runs_metadata_at_every_step(steps):
    seen = []

    async def options(run):
        seen.append((run.id, run.agent_id, run.metadata["user"]))
        return {}

    steps = attrs.evolve(steps, options=options)
    await steps.step(following(await steps.step(first(GOOD, "done", metadata={"user": 7}), 1)), 1)
    assert seen == [("r", "clerk", 7)] * 2


async def test_a_retry_never_accepts_a_review_that_nobody_has_seen(steps, clock, ledger):
    reviewed = attrs.evolve(AGENT, human_review=lambda _: Review("look"))
    boss = create_agent(
        id="clerk", tools=[reviewed.as_tool(id="ask"), *AGENT.tools], tool_concurrency=2
    )
    steps = attrs.evolve(steps, agents={"clerk": boss})
    order = first([call("ask", input='[[["charge", {}]]]'), call("fetch", hold=True)])
    with trio.move_on_after(1):
        await steps.step(order, 1)
    ledger.gate.touch()
    assert (await steps.step(order, 2)).status.pause.reason == "look"
    assert "charge" not in ledger.names()


class Counting(MemoryStore):
    count = 0

    async def read(self, run_id, start=0):
        stored = await super().read(run_id, start)
        self.count += len(stored.entries) if stored else 0
        return stored


async def test_two_workers_that_take_turns_read_each_entry_a_bounded_number_of_times(steps):
    store = Counting()
    workers = [attrs.evolve(steps, store=store) for _ in range(2)]
    report = await workers[0].step(first(*[GOOD] * 38, "done"), 1)
    while report.status.status == "running":
        report = await workers[report.status.steps % 2].step(following(report), 1)
    assert report.status.output == "done"
    assert store.count < 6 * report.status.position


async def test_a_worker_does_not_take_a_new_run_for_a_deleted_one_of_the_same_id(steps):
    await steps.step(first(GOOD, "old"), 1)
    await steps.store.delete("r")
    other = attrs.evolve(steps)
    between = await other.step(replace(first(GOOD, "new"), creator="workflow-2"), 1)
    assert (await steps.step(following(between), 1)).status.output == "new"


async def test_each_step_is_viewed_a_bounded_number_of_times(steps, monkeypatch):
    viewed, view = [], views.view_step
    monkeypatch.setattr(views, "view_step", lambda *args: viewed.append(1) or view(*args))
    report = await steps.step(first(*[GOOD] * 38, "done"), 1)
    while report.status.status == "running":
        report = await steps.step(following(report), 1)
    assert 39 < len(viewed) < 10 * 39


@pytest.mark.parametrize(("room", "reads_again"), [(10**6, False), (10**4, True)])
async def test_a_worker_forgets_runs_only_when_they_are_both_many_and_large(
    steps, monkeypatch, room, reads_again
):
    monkeypatch.setattr(_journals, "_REMEMBERED_RUNS", 2)
    monkeypatch.setattr(_journals, "_REMEMBERED_BYTES", room)
    steps = attrs.evolve(steps, store=Counting())
    reports = [await steps.step(first(GOOD, run_id=run_id), 1) for run_id in "abc"]
    for _ in range(20):
        reports = [await steps.step(following(report), 1) for report in reports]
    assert (steps.store.count > 4 * 3 * reports[0].status.position) == reads_again


async def test_a_cancelled_pause_waits_for_nobody_and_its_review_is_not_accepted(steps):
    steps = attrs.evolve(steps, options=lambda _: {"human_review": lambda _: Review("look")})
    paused = await steps.step(first([call("charge")], "done"), 1)
    cancelled = await steps.halt(following(paused), 1)
    assert cancelled == await steps.halt(following(paused), 2)
    assert [each.status for each in await steps.store.list()] == ["cancelled"]
    assert (await steps.step(following(cancelled), 1)).status.pause.reason == "look"
    assert steps.deps.names() == []


async def test_cancelling_a_run_that_its_conversation_has_left_behind_is_not_retried(steps):
    between = await steps.step(first(GOOD, "done", conversation="c"), 1)
    await AGENT.run("hi", client=ScriptedClient("ok"), store=steps.store, conversation="c")
    assert await steps.halt(following(between), 1) == between


async def test_stepping_saves_no_option_so_the_run_can_be_continued_anywhere(steps):
    await steps.step(first(GOOD, GOOD, GOOD, "done"), 1)
    run = await AGENT.continue_run("r", client=Planned(), store=steps.store, deps=steps.deps)
    assert run.output == "done"


@pytest.mark.parametrize(
    ("option", "ending"),
    [({"max_steps": 3}, "failed"), ({"stop_when": step_count_is(3)}, "stopped")],
)
async def test_a_run_from_outside_keeps_its_own_limits_and_is_marked(steps, option, ending):
    options = {"client": Planned(), "store": steps.store, "run_id": "r"}
    await AGENT.run([[call("refund")], GOOD], **options, **option)
    paused = await steps.look(Order("clerk", "r", 0, 0, "workflow-1"), 1)
    assert [each.name for each in (await steps.store.read("r")).deliveries] == [MARK]
    reports = [await steps.step(following(paused, approvals=["0.0"]), 1)]
    while reports[-1].status.status == "running":
        reports.append(await steps.step(following(reports[-1]), 1))
    assert [report.status.steps for report in reports] == [1, 2, 3]
    assert reports[-1].status.status == ending


async def test_recover_runs_does_not_wake_a_workflows_run(steps, clock):
    await steps.step(first([call("book", nap=5)], "done"), 1)
    with trio.move_on_after(100):
        await recover_runs(steps.store, AGENT, client=Planned(), deps=steps.deps)
    assert (await steps.store.load("r")).status == "waiting"


async def test_recover_runs_does_not_wake_a_run_that_a_workflow_took_over(steps, clock):
    options = {"client": Planned(), "deps": steps.deps}
    await AGENT.run([[call("book", nap=5)], "done"], store=steps.store, run_id="r", **options)
    await steps.look(Order("clerk", "r", 0, 0, "workflow-1"), 1)
    with trio.move_on_after(100):
        await recover_runs(steps.store, AGENT, **options)
    assert (await steps.store.load("r")).status == "waiting"


async def test_cancelling_the_workflow_reaches_a_run_that_is_being_continued_outside(steps, clock):
    async def outside():
        plan = [[call("book", hold=True)], [call("charge")]]
        await AGENT.run(plan, client=Planned(), store=steps.store, deps=steps.deps, run_id="r")

    async with trio.open_nursery() as nursery:
        nursery.start_soon(outside)
        await trio.sleep(1)
        report = await steps.halt(Order("clerk", "r", 0, 0, "workflow-1"), 1)
    assert report.status.status == "cancelled"
    assert steps.deps.names() == ["reserve", "fetch", "fetch:cleaned", "release"]


async def test_a_sleeping_run_goes_on_only_once_it_is_due(steps, clock):
    asleep = await twice(steps, first([call("book", nap=30 * 86400)], "done"))
    assert (asleep.status.status, asleep.status.pause.reason) == ("waiting", "sleep")
    assert asleep.status.wake_at == (await steps.store.load("r")).wake_at
    assert await steps.step(following(asleep), 1) == asleep
    await trio.sleep(30 * 86400)
    between = await twice(steps, following(asleep))
    assert (await steps.step(following(between), 1)).status.output == "done"
    assert steps.deps.names() == ["reserve"]


def delivering(order, name, value=None):
    return replace(order, delivery=Delivery(name, value))


async def test_a_delivery_is_saved_once_and_wakes_only_a_run_that_waits_for_it(steps):
    start = first([call("book")], "done")
    assert (await steps.deliver(delivering(start, "ticket"), 1)).too_early
    order = following(await steps.step(start, 1))
    other = await steps.deliver(delivering(order, "other"), 1)
    assert (other.is_first, other.wakes) == (True, False)
    with pytest.raises(NothingNew):
        await steps.watch(order, 1)
    assert (await steps.deliver(delivering(order, ""), 1)).refusal.type == "ValueError"

    for attempt, value, is_first in (1, "T-1", True), (2, "T-1", True), (1, "T-2", False):
        receipt = await steps.deliver(delivering(order, "ticket", value), attempt)
        assert (receipt.is_first, receipt.wakes) == (is_first, True)
    await steps.watch(order, 1)
    await steps.step(order, 1)
    assert (await steps.store.load("r")).messages[-1].text == "T-1"


@pytest.mark.parametrize(
    ("reply", "effects"), [(GOOD, ["fetch"]), ([call("book")], ["reserve", "release"])]
)
async def test_a_run_that_is_cancelled_in_the_store_is_not_continued(steps, reply, effects):
    order = following(await steps.step(first(reply, GOOD), 1))
    await steps.store.cancel("r", "fraud")
    await steps.watch(order, 1)
    status = (await twice(steps, order)).status
    assert (status.status, status.stop_reason) == ("cancelled", "fraud")
    assert steps.deps.names() == effects


@pytest.mark.parametrize("cancelled", [False, True])
async def test_a_step_that_is_cut_off_undoes_nothing_until_the_workflow_halts(
    steps, clock, cancelled
):
    order = first([call("book", hold=True, nap=0)], "done")
    with trio.move_on_after(1):
        await steps.step(order, 1)
    assert steps.deps.names() == ["reserve", "fetch", "fetch:cleaned"]
    steps.deps.gate.touch()
    report = await (steps.halt if cancelled else steps.step)(order, 2)
    assert report.status.status == ("cancelled" if cancelled else "running")
    assert steps.deps.names()[3:] == ["release" if cancelled else "fetch"]


@pytest.mark.parametrize(
    ("reply", "effects"), [(GOOD, ["fetch"]), ([call("book")], ["reserve", "release"])]
)
async def test_a_run_whose_workflow_has_closed_does_not_lock_its_conversation(
    steps, closed, reply, effects
):
    await steps.step(first(reply, "done", conversation="c"), 1)
    second = first("hello", run_id="r2", conversation="c")
    assert (await steps.step(second, 1)).refusal.type == "RunConflictError"
    closed.add("r")
    assert (await steps.step(second, 1)).status.status == "completed"
    assert ((await steps.store.load("r")).status, steps.deps.names()) == ("cancelled", effects)


async def test_a_child_workflow_with_an_id_of_its_own_is_not_taken_for_a_closed_one(steps, closed):
    closed.add("r")
    await steps.step(replace(first(GOOD, "done", conversation="c"), workflow_id="child"), 1)
    second = first("hello", run_id="r2", conversation="c")
    assert (await steps.step(second, 1)).refusal.type == "RunConflictError"


async def test_a_waiting_run_that_is_not_temporals_is_never_cancelled_for_a_new_one(steps, closed):
    closed.add("r")
    options = {"client": Planned(), "store": steps.store, "deps": steps.deps, "conversation": "c"}
    run = await AGENT.run([[call("book")]], run_id="r", **options)
    second = first("hello", run_id="r2", conversation="c")
    assert (await steps.step(second, 1)).refusal.type == "RunConflictError"
    assert await steps.store.load("r") == run


async def test_a_due_run_whose_tool_is_gone_waits_for_a_worker_that_has_it(steps, clock):
    asleep = await steps.step(first([call("book", nap=5)], "done"), 1)
    await trio.sleep(5)
    broken = attrs.evolve(steps, agents={"clerk": create_agent(id="clerk")})
    with pytest.raises(ValueError, match="no longer has"):
        await broken.step(following(asleep), 1)
    assert (await steps.step(following(asleep), 2)).status.status == "running"


async def test_a_run_that_kills_three_workers_in_a_row_fails(steps, clock):
    class Mortal(MemoryStore):
        dead = False

        async def commit(self, commit):
            if not self.dead:
                await super().commit(commit)

    steps = attrs.evolve(steps, store=(store := Mortal()))
    order = first([call("fetch", hold=True)])
    for attempt in 1, 2, 3:
        store.dead = False
        async with trio.open_nursery() as nursery:
            nursery.start_soon(steps.step, order, attempt)
            await trio.sleep(store.lease * 2)
            store.dead = True
            nursery.cancel_scope.cancel()
    store.dead = False
    status = (await steps.step(order, 4)).status
    assert (status.status, steps.deps.names().count("fetch")) == ("failed", 3)
    assert "died 3 times" in status.error
