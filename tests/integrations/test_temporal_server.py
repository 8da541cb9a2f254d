"""Runs on Temporal's dev server, with the workflow sandbox on."""

import asyncio
import contextlib
import os
import signal
import sqlite3
from datetime import timedelta

import attrs
import pytest
from temporalio.client import WorkflowExecutionStatus, WorkflowUpdateFailedError
from temporalio.worker import Replayer

from trio_agent import (
    AgentError,
    Image,
    MaxStepsError,
    RunConflictError,
    SchemaValidationError,
    ToolFailedError,
    Usage,
)
from trio_agent.integrations.temporal import (
    AgentWorkflow,
    Decisions,
    RunHandle,
    continue_run,
    start_run,
    workflow_runner,
)
from trio_agent.testing import ScriptedClient
from trio_agent.toolsets import code_mode, tool_search

from ..stores.postgres import Server as Postgres
from .asyncio_support import on_asyncio, until
from .temporal_parent import Parent
from .temporal_support import (
    AGENT,
    SHORT_HISTORY,
    Planned,
    Site,
    call,
    charge,
    dev_server,
    fetch,
    refund,
    reserve,
)

pytestmark = pytest.mark.server

QUICK = {"heartbeat_timeout": 3, "task_timeout": timedelta(seconds=3)}


@pytest.fixture(scope="module")
def address():
    with dev_server() as address:
        yield address


@pytest.fixture
def site(address, tmp_path):
    return Site(address, tmp_path)


def pending(status):
    return [(each.call.id, each.kind) for each in status.pause.pending_tool_calls]


async def histories(site, handle):
    """Of each execution in the run's chain, oldest first. Each must replay."""
    found, execution = [], None
    while not found or execution:
        each = site.temporal.get_workflow_handle(handle.run_id, run_id=execution)
        found.insert(0, await each.fetch_history())
        started = found[0].events[0].workflow_execution_started_event_attributes
        execution = started.continued_execution_run_id
    replayer = Replayer(workflows=[AgentWorkflow], workflow_runner=workflow_runner())
    for history in found:
        await replayer.replay_workflow(history)
    return found


def activities(history):
    return sum(
        event.HasField("activity_task_scheduled_event_attributes") for event in history.events
    )


@on_asyncio
async def test_a_run_takes_one_activity_for_each_step(site):
    async with site.working():
        plan = [call("charge")], [call("fetch"), call("charge")], "done"
        handle = await site.start(*plan, state={"n": 1}, metadata={"team": "eu"})
        status = await handle.result()
        assert (status.status, status.output, status.steps) == ("completed", "done", 3)
        assert (status.usage, await handle.status()) == (Usage(30, 3), status)
        run = await site.load(handle)
        assert (run.status, run.state, run.metadata["team"]) == ("completed", {"n": 1}, "eu")
        assert site.ledger.names() == ["charge", "fetch", "charge"]
        assert [activities(each) for each in await histories(site, handle)] == [3]
        with pytest.raises(RunConflictError, match="has a workflow already"):
            await site.start("again", run_id=handle.run_id)
        with pytest.raises(RunConflictError, match="no open workflow"):
            await handle.decide(approvals=["0.0"])


@on_asyncio
async def test_what_a_search_found_and_a_script_did_holds_on_another_worker(site):
    def new_agent():
        return attrs.evolve(AGENT, tools=[tool_search([fetch, code_mode([charge, refund])])])

    searches = [call("search_tools", query=name) for name in ("fetch", "charge", "refund")]
    script = call("run_code", code="[await charge(), await refund(), await charge()]")
    uncached = {"max_cached_workflows": 0}
    async with site.working(new_agent(), **uncached):
        handle = await site.start(searches, [script], [call("fetch")], "done")
        assert pending(await handle.wait(0.05)) == [("1.0/refund:1", "approval")]
    async with site.working(new_agent(), **uncached):
        handle = RunHandle(site.temporal, handle.run_id)
        await handle.decide(approvals=["1.0/refund:1"])
        assert (await handle.result()).output == "done"
        run = await site.load(handle)
    assert run.steps[1].tool_results[0].result == ["charge", "refund", "charge"]
    assert site.ledger.names() == ["charge", "refund", "charge", "fetch"]


@on_asyncio
async def test_cancelling_a_workflow_undoes_the_calls_of_its_paused_script(site):
    async with site.working(attrs.evolve(AGENT, tools=[code_mode([reserve, refund])])):
        handle = await site.start([call("run_code", code="await reserve()\nawait refund()")])
        await handle.wait(0.05)
        await handle.cancel()
        assert (await handle.result()).status == "cancelled"
    assert site.ledger.names() == ["reserve", "release"]


@on_asyncio
async def test_a_wrong_decision_is_refused_with_its_cause_and_changes_nothing(site):
    async with site.working():
        handle = await site.start([call("refund"), call("refund")], "done")
        paused, stored = await handle.wait(0.05), await site.load(handle)
        assert pending(paused) == [("0.0", "approval"), ("0.1", "approval")]
        for kind, cause, wrong in [
            (ValueError, "'nope' is not waiting", {"approvals": ["0.0", "nope"]}),
            (ValueError, "belongs in approvals", {"tool_outputs": {"0.0": 1}}),
            (SchemaValidationError, "hold", {"edits": {"0.0": {"hold": "yes"}}}),
            (TypeError, "list of call ids", {"approvals": "0.0"}),
            (TypeError, "edits must be JSON", {"edits": {"0.0": object()}}),
            (ValueError, "over 1,048,576 bytes", {"human_input": "x" * 2**20}),
        ]:
            with pytest.raises(kind, match=cause):
                await handle.decide(**wrong)
            assert (await handle.status(), await site.load(handle)) == (paused, stored)
        with pytest.raises(WorkflowUpdateFailedError):  # the workflow checks the size too
            await handle.workflow.execute_update("decide", Decisions(by="x" * 2**20))

        assert pending(await handle.decide(approvals={"0.0"}, by="ana")) == [("0.1", "approval")]
        await handle.decide(rejections={"0.1": "once is enough"})
        assert (await handle.result()).output == "done"
        assert site.ledger.names() == ["refund"]
        await histories(site, handle)


@on_asyncio
async def test_of_eight_approvals_at_once_one_wins(site):
    async with site.working():
        handle = await site.start([call("refund")], [call("charge", hold=True)], "done")
        await handle.wait(0.05)
        tries = [handle.decide(approvals=["0.0"]) for _ in range(8)]
        outcomes = await asyncio.gather(*tries, return_exceptions=True)
        assert sum(isinstance(each, RunConflictError) for each in outcomes) == 7
        site.ledger.gate.touch()
        assert (await handle.result()).output == "done"
        assert site.ledger.names() == ["refund", "charge"]


@on_asyncio
async def test_cancelling_reaches_the_tool_and_the_run_can_be_continued(site):
    async with site.working():
        handle = await site.start([call("refund", hold=True)], "done")
        await handle.wait(0.05)
        deciding = asyncio.create_task(handle.decide(approvals=["0.0"]))
        await until(site.ledger.names)
        assert (await handle.status()).status == "running"
        await handle.cancel()
        assert (await handle.result()).status == (await deciding).status == "cancelled"
        assert site.ledger.names() == ["refund", "refund:cleaned"]
        assert (await site.load(handle)).status == "cancelled"
        assert (await handle.workflow.describe()).status is WorkflowExecutionStatus.CANCELED
        await histories(site, handle)

        handle = await continue_run(site.temporal, AGENT, handle.run_id, task_queue=site.queue)
        assert pending(await handle.wait(0.05)) == [("0.0", "interrupted")]
        await handle.decide(tool_outputs={"0.0": "it went through"})
        assert (await handle.result()).output == "done"
        assert site.ledger.names() == ["refund", "refund:cleaned"]


@on_asyncio
async def test_cancelling_the_wait_for_a_decision_is_a_cancellation_and_leaves_the_run_going(site):
    async with site.working():
        handle = await site.start([call("refund", hold=True)], "done")
        await handle.wait(0.05)
        deciding = asyncio.create_task(handle.decide(approvals=["0.0"]))
        await until(site.ledger.names)
        deciding.cancel()
        with pytest.raises(asyncio.CancelledError):
            await deciding
        site.ledger.gate.touch()
        assert (await handle.result()).output == "done"


@on_asyncio
async def test_a_cancellation_is_not_lost_when_steps_finish_before_they_hear_of_it(site):
    async with site.working(attrs.evolve(AGENT, max_steps=10_000)):
        handle = await site.start([call("fetch")])
        await until(lambda: len(site.ledger.names()) > 2)
        await handle.cancel()
        assert (await handle.result()).status == (await site.load(handle)).status == "cancelled"
        await histories(site, handle)


@on_asyncio
async def test_a_paused_run_can_be_cancelled_and_a_terminated_one_is_not_shown_as_alive(site):
    async with site.working():
        first, second = [await site.start([call("refund")]) for _ in range(2)]
        await asyncio.gather(first.wait(0.05), second.wait(0.05))
        await first.cancel()
        assert (await first.result()).status == (await site.load(first)).status == "cancelled"
        await second.workflow.terminate()
        assert "TERMINATED" in (await second.wait()).error
        with pytest.raises(AgentError, match="Terminated"):
            await second.result()


@on_asyncio
async def test_a_failure_keeps_its_class_and_is_not_retried(site):
    async with site.working():
        handle = await site.start([call("charge"), call("explode")])
        with pytest.raises(ToolFailedError, match="boom"):
            await handle.result()
        assert (await handle.status()).error == (await site.load(handle)).error
        assert site.ledger.names() == ["charge"]

        handle = await start_run(site.temporal, "nobody", "hi", task_queue=site.queue)
        with pytest.raises(ValueError, match=r"no agent 'nobody'.*clerk"):
            await handle.result()
        handle = await continue_run(site.temporal, AGENT, "unknown", task_queue=site.queue)
        with pytest.raises(ValueError, match="has no run 'unknown'"):
            await handle.result()


@on_asyncio
async def test_a_long_run_with_big_results_keeps_its_history_small_and_its_bound(site):
    async with site.working():
        handle = await site.start([call("dump", size=3_000_000)], [call("dump", size=50_000)])
        with pytest.raises(MaxStepsError, match="made 40 requests"):
            await handle.result()
        run = await site.load(handle)
        assert (len(run.steps), len(run.steps[0].tool_results[0].result)) == (40, 3_000_000)
        chain = await histories(site, handle)
        assert sum(map(activities, chain)) == 40
        assert max(len(each.events) for each in chain) < SHORT_HISTORY + 20
        assert max(event.ByteSize() for each in chain for event in each.events) < 2000


@on_asyncio
async def test_a_pause_outlasts_continuing_as_new(site):
    async with site.working():
        handle = await site.start([call("refund")], "done")
        await handle.wait(0.05)
        for _ in range(SHORT_HISTORY // 5):
            with pytest.raises(ValueError, match="nope"):
                await handle.decide(approvals=["nope"])
        await handle.decide(approvals=["0.0"])
        assert (await handle.result()).output == "done"
        assert len(await histories(site, handle)) > 1


@on_asyncio
async def test_an_answer_too_big_for_temporal_is_in_the_store(site):
    client = ScriptedClient("x" * 5_000_000)
    async with site.working(client=client):
        image = Image(b"\x89PNG\x00\xff", "image/png")
        handle = await start_run(site.temporal, AGENT, ["see", image], task_queue=site.queue)
        status = await handle.result()
        with pytest.raises(LookupError, match=r"store\.load"):
            _ = status.output
        assert len((await site.load(handle)).output) == 5_000_000
    [message] = client.requests[0].messages
    assert (message.text, message.attachments) == ("see", (image,))


@on_asyncio
async def test_a_run_that_paused_outside_temporal_is_taken_over(site):
    async with site.working():
        options = {"client": Planned(), "store": site.store}
        run = await site.bridge.run(AGENT, [[call("refund")], "done"], **options)
        clash = await site.start("another", run_id=run.id)
        with pytest.raises(RunConflictError, match="exists already"):
            await clash.result()
        handle = await continue_run(site.temporal, AGENT, run.id, task_queue=site.queue)
        assert (await handle.wait(0.05)).pause == run.pause
        assert await site.load(handle) == run
        await handle.decide(approvals=["0.0"])
        assert (await handle.result()).output == "done"


@on_asyncio
async def test_another_workflow_runs_an_agent_as_its_child(site):
    async with site.working(workflows=[Parent]):
        answer = await site.temporal.execute_workflow(
            Parent.run, [[call("charge")], "done"], id=site.queue, task_queue=site.queue
        )
    assert (answer, site.ledger.names()) == ("done", ["charge"])


@on_asyncio
async def test_a_worker_that_shuts_down_lets_its_step_finish(site):
    async with site.connected():
        async with site.worker():
            handle = await site.start([call("charge", hold=True)], "done")
            await until(site.ledger.names)
            asyncio.get_running_loop().call_later(0.5, site.ledger.gate.touch)
        async with site.worker():
            assert (await handle.result()).output == "done"
    assert site.ledger.names() == ["charge"]


@on_asyncio
async def test_a_step_that_a_shutdown_cancels_undoes_nothing_and_goes_on_elsewhere(site):
    async with site.connected():
        async with site.worker(graceful_shutdown_timeout=timedelta()):
            handle = await site.start([call("book", hold=True, nap=0)], "done")
            await until(lambda: "fetch" in site.ledger.names())
        site.ledger.gate.touch()
        async with site.worker():
            assert (await handle.result()).output == "done"
    assert site.ledger.names() == ["reserve", "fetch", "fetch:cleaned", "fetch"]


@on_asyncio
async def test_timers_end_a_sleep_a_wait_and_a_pause_that_nobody_decides(site):
    agent = attrs.evolve(AGENT, pause_timeout=1, on_tool_error="return-to-model")
    async with site.working(agent):
        calls = call("book", nap=1), call("book", within=1), call("refund")
        handles = [await site.start([each], "done") for each in calls]
        assert [(await each.result()).output for each in handles] == ["done"] * 3
        results = [(await site.load(each)).steps[0].tool_results[0] for each in handles]
        assert [each.outcome for each in results] == ["completed", "failed", "rejected"]
        assert sorted(site.ledger.names()) == ["release", "reserve", "reserve"]
        for handle in handles:
            await histories(site, handle)


@on_asyncio
async def test_a_delivery_wakes_a_waiting_run_or_comes_early(site):
    async with site.working():
        handle = await site.start([call("book", within=1e12)], "done")
        status = await handle.wait(0.05)
        assert (status.status, pending(status)) == ("waiting", [("0.0/ticket", "delivery")])
        assert status.wake_at == (await site.load(handle)).wake_at
        with pytest.raises(TypeError, match="name must be a string"):
            await handle.deliver(5)
        assert [await handle.deliver("other", n) for n in range(2)] == [True, False]
        assert await handle.status() == status
        assert await handle.deliver("ticket", {"seat": 4})
        assert (await handle.wait(0.05)).output == "done"
        assert (await site.load(handle)).steps[0].tool_results[0].result == {"seat": 4}
        with pytest.raises(RunConflictError):
            await handle.deliver("late")
        await histories(site, handle)

        early = await site.start([call("book")], "done")
        assert await early.deliver("ticket")
        assert (await early.result()).output == "done"
        await histories(site, early)


@on_asyncio
async def test_a_paused_workflow_notices_what_is_done_through_the_store(site):
    async with site.working():
        calls = call("book"), call("book"), call("refund")
        handles = [await site.start([each], "done") for each in calls]
        for handle in handles:
            await handle.wait(0.05)
        await site.bridge.call(site.store.deliver, handles[0].run_id, "ticket")
        for handle in handles[1:]:
            await site.bridge.call(site.store.cancel, handle.run_id, "fraud")
        endings = [await handle.result() for handle in handles]
        assert [(each.status, each.stop_reason) for each in endings] == [
            ("completed", None), ("cancelled", "fraud"), ("cancelled", "fraud"),
        ]  # fmt: skip
        assert site.ledger.names() == ["reserve", "reserve", "release"]


@pytest.mark.parametrize("hold", [False, True])
@on_asyncio
async def test_cancelling_undoes_a_durable_call_that_is_waiting_or_running(site, hold):
    async with site.working():
        handle = await site.start([call("book", hold=hold)])
        await (until(lambda: "fetch" in site.ledger.names()) if hold else handle.wait(0.05))
        await handle.cancel()
        assert (await handle.result()).status == (await site.load(handle)).status == "cancelled"
        assert (site.ledger.names().count("release"), site.ledger.names()[-1]) == (1, "release")
        await histories(site, handle)


@on_asyncio
async def test_a_terminated_run_is_undone_when_its_conversation_goes_on(site):
    async with site.working():
        handle = await site.start([call("book")], "done", conversation="c")
        await handle.wait(0.05)
        with pytest.raises(RunConflictError, match="durable call"):
            await (await site.start("hello", conversation="c")).result()
        await handle.workflow.terminate()
        assert (await (await site.start("hello", conversation="c")).result()).output == "done"
        assert site.ledger.names() == ["reserve", "release"]


async def strike(site, workers, name, number):
    """Signal the worker that is in the middle of the call `name`."""
    await until(lambda: name in site.ledger.names())
    pid = int(dict(site.ledger.rows())[name])
    workers[pid].send_signal(number)
    await asyncio.to_thread(os.waitid, os.P_PID, pid, os.WEXITED | os.WSTOPPED | os.WNOWAIT)
    site.ledger.gate.touch()
    return workers[pid]


@on_asyncio
async def test_after_sigkill_in_an_approved_call_neither_it_nor_its_approval_repeats(site):
    with site.processes(2) as workers:
        async with site.connected():
            plan = [call("charge")], [call("refund", hold=True)], "done"
            handle = await site.start(*plan, **QUICK)
            await handle.wait(0.05)
            deciding = asyncio.create_task(handle.decide(approvals=["1.0"], by="ana"))
            await strike(site, workers, "refund", signal.SIGKILL)
            assert pending(await deciding) == [("1.0", "interrupted")]
            assert site.ledger.names() == ["charge", "refund"]
            assert (await site.load(handle)).to_json().count('"decided"') == 1

            await handle.decide(reruns=["1.0"])
            assert (await handle.result()).output == "done"
            assert site.ledger.names() == ["charge", "refund", "refund"]
            await histories(site, handle)


@on_asyncio
async def test_after_sigkill_on_postgres_only_the_idempotent_call_runs_again(address, tmp_path):
    with Postgres() as postgres:
        site = Site(address, tmp_path, postgres.url())
        with site.processes(2) as workers:
            async with site.connected():
                plan = [call("charge"), call("fetch", hold=True)], "done"
                handle = await site.start(*plan, **QUICK)
                killed = await strike(site, workers, "fetch", signal.SIGKILL)
                assert (await handle.result()).output == "done"
    assert site.ledger.names() == ["charge", "fetch", "fetch"]
    assert int(site.ledger.rows()[-1][1]) != killed.pid


@on_asyncio
async def test_a_frozen_worker_that_wakes_after_its_step_was_taken_over_starts_nothing(site):
    with site.processes(2) as workers:
        async with site.connected():
            plan = [call("fetch", hold=True), call("charge")], "done"
            handle = await site.start(*plan, **QUICK)
            await until(site.ledger.names)
            with contextlib.closing(sqlite3.connect(site.folder / "runs.db", 60)) as database:
                database.execute("BEGIN IMMEDIATE")  # so that it does not freeze with this lock
                frozen = await strike(site, workers, "fetch", signal.SIGSTOP)
            assert (await handle.result()).output == "done"
            run = await site.load(handle)
            frozen.send_signal(signal.SIGCONT)
            frozen.terminate()
            assert await asyncio.to_thread(frozen.wait, 60) == 0
            assert await site.load(handle) == run
    assert site.ledger.names().count("charge") == 1
