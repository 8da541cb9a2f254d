"""Speed, guarded by counts: the benchmark measures the times that these stand for."""

import gc
import subprocess
import sys

import attrs
import pytest
import trio

from trio_agent import Final, ModelResponse, ToolCall, ToolContext, create_agent, tool
from trio_agent.stores import MemoryStore


@tool(timeout=30)
async def lookup(query: str) -> dict:
    return {"found": query}


@tool
async def count_up(query: str):
    for done in range(640):
        yield done
    yield Final(query)


QUERY = '{"query": "q"}'
AGENT = create_agent(id="a", tools=[lookup, count_up], tool_concurrency=16, max_steps=1000)


@attrs.define
class Model:
    """Makes `width` calls in each of `turns` turns, and never waits."""

    turns: int = 1
    width: int = 1
    name: str = "lookup"
    deltas: int = 0

    async def generate(self, request, sink):
        self.turns -= 1
        if self.turns < 0:
            for _ in range(self.deltas):
                sink.text("x")
            return ModelResponse("done")
        ids = [f"c{self.turns}_{n}" for n in range(self.width)]
        return ModelResponse("", [ToolCall(id, self.name, QUERY) for id in ids])


@attrs.define(eq=False)
class Scheduling(trio.abc.Instrument):
    tasks: int = 0
    steps: int = 0

    def task_spawned(self, task):
        self.tasks += 1

    def before_task_step(self, task):
        self.steps += 1


async def scheduling(awaitable):
    await trio.testing.wait_all_tasks_blocked()
    trio.lowlevel.add_instrument(counts := Scheduling())
    try:
        await awaitable
    finally:
        trio.lowlevel.remove_instrument(counts)
    return counts


async def python_calls(awaitable):
    calls = 0

    def count(frame, event, argument):
        nonlocal calls
        calls += event == "call"

    earlier = sys.getprofile()
    sys.setprofile(count)
    try:
        await awaitable
    finally:
        sys.setprofile(earlier)
    return calls


async def test_a_reader_yields_to_the_scheduler_once_in_64_deltas():
    async def read(deltas):
        async with AGENT.stream("go", client=Model(0, deltas=deltas)) as stream:
            assert len([delta async for delta in stream.text()]) == deltas

    assert 100 <= (await scheduling(read(6400))).steps <= 110


async def test_progress_that_comes_all_at_once_is_delivered_in_batches(mock_clock):
    seen = []
    run = AGENT.run("go", client=Model(name="count_up"), on_event=seen.append)
    assert (await scheduling(run)).steps <= 2 * 640 // 64 + 6
    assert sum(event.type == "tool.preliminary_result" for event in seen) == 640


@pytest.mark.parametrize("stored", [False, True])
@pytest.mark.parametrize("size", ["turns", "width"])
async def test_ten_times_the_work_takes_about_ten_times_the_function_calls(size, stored):
    async def cost(amount):
        store = MemoryStore() if stored else None
        return await python_calls(AGENT.run("go", client=Model(**{size: amount}), store=store))

    await cost(1)  # compiles the tool's schema
    assert await cost(160) <= 10.5 * await cost(16)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"on_event": lambda event: None},
        {"run_middleware": [lambda turn, call_next: call_next()]},
    ],
)
@pytest.mark.parametrize("name", ["lookup", "count_up"])
@pytest.mark.slow
async def test_a_run_leaves_nothing_for_the_garbage_collector(name, options):
    agent = attrs.evolve(AGENT, **{key: options[key] for key in options.keys() - {"on_event"}})

    async def run():
        await agent.run("go", client=Model(name=name), on_event=options.get("on_event"))

    await run()
    gc.collect()
    gc.disable()
    try:
        await run()
        assert gc.collect() == 0
    finally:
        gc.enable()


class CountingStore(MemoryStore):
    commits = 0

    async def commit(self, commit):
        self.commits += 1
        await trio.sleep(0.001)
        await super().commit(commit)


async def test_a_stored_step_of_one_call_takes_two_commits(autojump_clock):
    await AGENT.run("go", client=Model(50), store=(store := CountingStore()))
    assert store.commits == 2 * 50 + 2


async def test_calls_that_start_or_end_together_share_their_commits(autojump_clock):
    await AGENT.run("go", client=Model(50, 16), store=(store := CountingStore()))
    assert store.commits <= 4 * 50 + 2  # Trio's order may split the starts in two, and the ends


async def test_a_nested_calls_end_shares_a_commit_with_the_next_start(autojump_clock):
    @tool(durable=True)
    async def many(query: str, context: ToolContext):
        for _ in range(50):
            await context.call(lookup, {"query": query})

    store = CountingStore()
    await attrs.evolve(AGENT, tools=[many]).run("go", client=Model(name="many"), store=store)
    assert store.commits <= 50 + 4


async def test_a_nested_calls_end_is_saved_while_its_durable_tool_waits(autojump_clock):
    @tool(durable=True)
    async def slow(query: str, context: ToolContext):
        await context.call(lookup, {"query": query})
        await trio.sleep(0.01)
        saved = await store.load(context.run_id)
        return saved.timeline.calls["c0_0"].calls[0].result

    store = CountingStore()
    run = await attrs.evolve(AGENT, tools=[slow]).run("go", client=Model(name="slow"), store=store)
    assert run.steps[0].tool_results[0].result == {"found": "q"}


def test_defining_an_agent_imports_none_of_the_slow_libraries():
    program = """
import sys
from trio_agent import create_agent, tool
from trio_agent.clients import open_client

@tool
async def lookup(query: str, limit: int = 3):
    "Look it up."

create_agent(id="a", tools=[lookup])
open_client("chat:m", "http://127.0.0.1:1", "key")
print(*sys.modules)
"""
    imported = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    slow = {"asyncio", "cattrs", "docstring_parser", "fastjsonschema", "jsonschema_rs", "pydantic"}
    assert "trio_agent" in imported
    assert slow.isdisjoint(imported)
