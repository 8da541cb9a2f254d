import copy
import functools
import itertools

import pytest
import trio

from tests.scripts import calls, failure, sleeper, told
from trio_agent import Message, Run, RunConflictError, StoreError, create_agent
from trio_agent.stores import MemoryStore
from trio_agent.testing import ScriptedClient


class Flaky:
    """A store whose nth commit fails or hangs, either before or after it has landed."""

    def __init__(self, nth, lands, hangs):
        self.store, self.left, self.lands, self.hangs = MemoryStore(), nth, lands, hangs

    def __getattr__(self, name):
        return getattr(self.store, name)

    async def commit(self, commit):
        self.left -= 1
        if self.left or self.lands:
            await self.store.commit(commit)
        if not self.left:
            await trio.sleep(1000 if self.hangs else 0)
            raise OSError("connection lost")


@pytest.mark.parametrize("hangs", [False, True])
@pytest.mark.parametrize("lands", [False, True])
@pytest.mark.parametrize("nth", range(1, 7))
async def test_whichever_commit_fails_the_run_goes_on_and_pays_once(
    autojump_clock, nth, lands, hangs
):
    log, store = [], Flaky(nth, lands, hangs)
    agent = create_agent(id="a", tools=[sleeper("pay", log=log, require_approval=True)])
    client = ScriptedClient(calls("pay"), "done")

    async def finish(run=None):
        run = run or await agent.run("go", client=client, store=store)
        while run.status != "completed":
            approvals = ["c1"] if run.pause else []
            run = await agent.continue_run(run, client=client, store=store, approvals=approvals)
        return run

    error = await failure(finish(), StoreError, "timeout" if hangs else "connection lost")
    assert (error.run.status, trio.current_time()) == ("failed", 10 if hangs else 0)
    run = await finish(Run.from_json(error.run.to_json()))
    assert (log.count("pay started"), told(run)) == (1, ["pay"])
    assert await store.load(run.id) == run


async def test_a_run_made_without_a_store_can_move_into_one_once():
    agent, store = create_agent(id="a", tools=[sleeper("t", require_approval=True)]), MemoryStore()
    saved = (await agent.run("go", client=ScriptedClient(calls("t")))).to_json()

    def approve(run):
        return agent.continue_run(run, client=ScriptedClient("x"), store=store, approvals=["c1"])

    assert await approve(Run.from_json(saved)) == await store.load(Run.from_json(saved).id)
    await failure(approve(Run.from_json(saved)), RunConflictError, "continued since")
    await failure(approve("unknown"), ValueError, "no run 'unknown'")


async def test_only_a_new_conversation_can_be_given_a_history():
    options = {"store": MemoryStore(), "conversation": "c", "history": [Message("user", "before")]}
    agent, client = create_agent(id="a"), ScriptedClient("ok", repeat=True)
    assert len((await agent.run("go", client=client, **options)).messages) == 3
    await failure(agent.run("go", client=client, **options), ValueError, "history= cannot be used")


async def test_unsaved_results_survive_several_tries_while_the_store_is_down(autojump_clock):
    log, store = [], Flaky(3, lands=False, hangs=False)
    agent, client = (
        create_agent(id="a", tools=[sleeper("pay", log=log)]),
        ScriptedClient(calls("pay"), "done"),
    )
    run = (await failure(agent.run("go", client=client, store=store), StoreError)).run
    for lands in (False, True, False):
        store.left, store.lands = 1, lands
        run = (await failure(agent.continue_run(run, client=client, store=store), StoreError)).run
    run = await agent.continue_run(run, client=client, store=store)
    assert (run.output, told(run), log.count("pay started")) == ("done", ["pay"], 1)


async def test_a_repeated_request_leaves_the_pause_of_its_conversation_alone():
    agent = create_agent(id="a", tools=[sleeper("t", require_approval=True)])
    options = {"client": ScriptedClient(calls("t"), "done"), "store": MemoryStore()}
    await agent.run("go", conversation="c", run_id="r", **options)
    await failure(agent.run("go", conversation="c", run_id="r", **options), RunConflictError)
    assert (await agent.continue_run("r", approvals=["c1"], **options)).output == "done"


@pytest.mark.parametrize("conversation", [None, "c"])
@pytest.mark.parametrize("lands", [False, True])
@pytest.mark.parametrize("nth", [1, 2, 3])
async def test_the_run_of_a_store_error_goes_on_in_its_store(
    autojump_clock, nth, lands, conversation
):
    log, store = [], Flaky(-1, lands, hangs=False)
    agent = create_agent(id="a", tools=[sleeper("pay", log=log)])
    options = {"store": store, "conversation": conversation}
    await agent.run("before", client=ScriptedClient("ok"), **options)
    store.left, client = nth, ScriptedClient(calls("pay"), "done")
    error = await failure(agent.run("go", client=client, **options), StoreError)
    run = await agent.continue_run(error.run, client=client)
    assert (await store.load(run.id)).messages == run.messages
    assert (run.output, log.count("pay started")) == ("done", 1)


async def test_a_run_that_was_never_saved_cannot_join_a_conversation_that_has_gone_on():
    agent, client = create_agent(id="a"), ScriptedClient("ok", repeat=True)
    options = {"client": client, "store": Flaky(1, lands=False, hangs=False), "conversation": "c"}
    error = await failure(agent.run("lost", **options), StoreError)
    await agent.run("next", **options)
    await failure(agent.continue_run(error.run, client=client), RunConflictError, "conversation")


async def test_a_run_that_was_taken_over_cannot_go_on_outside_its_store(autojump_clock):
    async def take_over(event):
        if event.type == "tool.started":
            await store.delete("r")

    store, client = MemoryStore(), ScriptedClient(calls("t"), "done")
    agent = create_agent(id="a", tools=[sleeper("t")])
    lost = agent.run("go", client=client, store=store, run_id="r", on_event=take_over)
    error = await failure(lost, RunConflictError)
    await failure(agent.continue_run(error.run, client=client), ValueError, "no run 'r'")


async def test_a_run_that_has_moved_into_a_store_gives_no_copy_that_is_free_of_it():
    agent = create_agent(id="a", tools=[sleeper("t", require_approval=True)])
    client = ScriptedClient(calls("t"), "done")
    run = await agent.run("go", client=client)
    await agent.continue_run(run, client=client, store=MemoryStore())
    for _ in range(2):
        again = agent.continue_run(run, client=client, approvals=["c1"])
        run = (await failure(again, RunConflictError)).run


class Switched(MemoryStore):
    down = False

    async def commit(self, commit):
        await trio.sleep(1)
        if self.down:
            raise OSError("gone")
        await super().commit(commit)


async def stranded(store, log):
    """The run of a store that went down in its first call, and what goes on to its second."""

    def go_down(event):
        store.down |= event.type == "tool.completed"

    agent = create_agent(id="a", tools=[sleeper("look"), sleeper("pay", log=log)])
    run = agent.run(
        "go", client=ScriptedClient(calls("look", "pay")), store=store, on_event=go_down
    )
    error = await failure(run, StoreError)
    return error.run, functools.partial(agent.continue_run, client=ScriptedClient("done"))


@pytest.mark.parametrize("by_id", [False, True])
async def test_an_approval_that_the_store_never_granted_does_not_go_on_unsaved(
    autojump_clock, by_id
):
    log, store, client = [], Switched(), ScriptedClient(calls("pay"), "done")
    agent = create_agent(id="a", tools=[sleeper("pay", log=log, require_approval=True)])
    paused = await agent.run("go", client=client, store=store)
    store.down = True
    run, given = (paused.id, store) if by_id else (paused, None)
    approve = agent.continue_run(run, client=client, store=given, approvals=["c1"])
    run = (await failure(approve, StoreError)).run
    run = (await failure(agent.continue_run(run, client=client), StoreError)).run
    assert log == []
    store.down = False
    assert (await agent.continue_run(run, client=client)).output == "done"
    assert log.count("pay started") == 1


async def test_a_run_that_lost_its_lease_does_not_go_on_unsaved(autojump_clock):
    class Lost(Switched):
        async def commit(self, commit):
            if commit.position and not self.down:
                raise RunConflictError("taken over")
            await super().commit(commit)

    log, store, client = [], Lost(), ScriptedClient(calls("pay"), "done")
    agent = create_agent(id="a", tools=[sleeper("pay", log=log)])
    error = await failure(agent.run("go", client=client, store=store), RunConflictError)
    store.down = True
    await failure(agent.continue_run(error.run, client=client), StoreError)
    assert log == []


async def test_a_shielded_run_does_not_wait_for_ever_on_a_store_that_has_failed(autojump_clock):
    async def shielded(turn, call_next):
        with trio.CancelScope(shield=True):
            await call_next()

    log, store = [], Flaky(2, lands=False, hangs=False)
    agent = create_agent(id="a", tools=[sleeper("pay", log=log)], run_middleware=shielded)
    run = agent.run("go", client=ScriptedClient(calls("pay")), store=store)
    error = await failure(run, match="connection lost")
    assert (type(error), log, trio.current_time()) == (StoreError, [], 0)


async def test_a_long_conversation_is_folded_whole():
    agent, client = create_agent(id="a"), ScriptedClient("ok", repeat=True)
    options = {"client": client, "store": MemoryStore(), "conversation": "c"}
    for number in range(130):
        await agent.run(str(number), **options)
    assert [each.text for each in client.requests[-1].messages[::2]] == list(map(str, range(130)))


async def test_a_run_that_an_outage_cut_off_never_goes_on_unsaved(autojump_clock):
    log, store = [], Switched()
    run, go_on = await stranded(store, log)
    for given in (None, store):
        run = (await failure(go_on(run, store=given), StoreError)).run
    assert log == []
    store.down = False
    finished = await go_on(run)
    assert (await store.load(run.id), log.count("pay started")) == (finished, 1)


@pytest.mark.parametrize("order", list(itertools.permutations(range(3), 2)))
async def test_only_one_of_the_runs_that_failed_tries_gave_can_go_on(autojump_clock, order):
    log, store = [], Switched()
    run, go_on = await stranded(store, log)
    runs = [run]
    for _ in range(2):
        runs.append((await failure(go_on(runs[-1], store=store), StoreError)).run)
    store.down = False
    assert (await go_on(runs[order[0]])).output == "done"
    await failure(go_on(runs[order[1]]), RunConflictError)
    assert log.count("pay started") == 1


async def test_a_run_that_its_store_never_heard_of_waits_for_that_store(autojump_clock):
    agent, client, store = create_agent(id="a"), ScriptedClient("done"), Switched()
    store.down = True
    error = await failure(agent.run("go", client=client, store=store), StoreError)
    await failure(agent.continue_run(error.run, client=client), StoreError)
    assert client.requests == []
    store.down = False
    assert await agent.continue_run(error.run, client=client) == await store.load(error.run.id)


@pytest.mark.parametrize(
    "duplicate",
    [copy.copy, copy.deepcopy, lambda run: Run.from_json(run.to_json())],
    ids=["copy", "deepcopy", "json"],
)
async def test_a_copy_of_a_stored_run_needs_its_store(duplicate):
    log, store, client = [], MemoryStore(), ScriptedClient(calls("pay"), "done")
    agent = create_agent(id="a", tools=[sleeper("pay", log=log, require_approval=True)])
    run = duplicate(duplicate(await agent.run("go", client=client, store=store)))
    approve = functools.partial(agent.continue_run, run, client=client, approvals=["c1"])
    await failure(approve(), ValueError, "store=")
    assert (await approve(store=store)).output == "done"
    await failure(approve(store=store), RunConflictError)
    assert log.count("pay started") == 1
