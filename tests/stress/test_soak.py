"""Many runs with random faults, over real sockets. TRIO_AGENT_SOAK_RUNS sets how many."""

import collections
import gc
import os
import random
import sys
import threading

import pytest
import trio

from tests.clients.replies import chat_delta
from tests.clients.server import STREAM_HEAD, chunk, connected, sse, streamed, whole
from trio_agent import AgentError, Final, RetryPolicy, Run, ToolContext, create_agent, tool
from trio_agent.stores import MemoryStore

RUNS = int(os.environ.get("TRIO_AGENT_SOAK_RUNS", "600"))
WORKERS = 10
chance = random.Random(1)


@tool(timeout=0.01)
async def unreliable(context: ToolContext):
    context.defer(trio.lowlevel.checkpoint)
    yield "working"
    await trio.sleep(chance.choice([0, 0, 0, 9]))
    yield Final(1 / chance.choice([0, 1, 1, 1]))


@tool(read_only=True)
def in_thread():
    return "x" * 1000


@tool(require_approval=True)
async def gated():
    return "approved"


AGENT = create_agent(
    id="soak",
    tools=[unreliable, in_thread, gated],
    tool_concurrency=2,
    model_retry=RetryPolicy(max_retries=1, backoff=0),
)


async def model(stream, received):
    fault, request = chance.random(), received.json
    if fault < 0.05:
        return whole({"error": {"message": "busy"}}, 503)
    if fault < 0.1:
        return await stream.send_all(STREAM_HEAD + chunk(sse(chat_delta(content="cut"))))
    message = {"content": "done"}
    if len(request["messages"]) == 1:
        names = chance.choices(["unreliable", "in_thread", "gated", "unknown"], k=3)
        message["tool_calls"] = [
            {"index": n, "id": f"c{n}", "function": {"name": name}} for n, name in enumerate(names)
        ]
    if request.get("stream"):
        return streamed(chat_delta("stop", **message), "[DONE]")
    return whole({"choices": [{"message": message, "finish_reason": "stop"}]})


async def one_run(client, store, run_id):
    options = {"client": client, "store": chance.choice([None, store])}
    with trio.move_on_after(chance.choice([0, 0.002, 0.01, 30, 30, 30])):
        try:
            if chance.random() < 0.5:
                run = await AGENT.run("go", run_id=run_id, **options)
            else:
                async with AGENT.stream("go", run_id=run_id, **options) as stream:
                    async for _ in stream.events():
                        if chance.random() < 0.03:
                            break
                run = await stream.result()
            if run.pause:
                ids = [pending.call.id for pending in run.pause.pending_tool_calls]
                run = Run.from_json(run.to_json())
                run = await AGENT.continue_run(run, approvals=ids, **options)
        except AgentError as error:
            return type(error).__name__
        return run.status
    return "interrupted"


def gauges():
    gc.collect()
    return {
        "tasks": trio.lowlevel.current_statistics().tasks_living,
        "descriptors": len(os.listdir("/dev/fd")),
        "threads": threading.active_count(),
        "blocks": sys.getallocatedblocks(),
    }


@pytest.mark.slow
async def test_random_faults_leave_memory_tasks_threads_and_sockets_flat():
    store, endings, readings = MemoryStore(), collections.Counter(), []

    async def work(worker, count):
        for _ in range(count):
            ending = await one_run(client, store, f"r{worker}")
            endings[ending] += 1
            await store.delete(f"r{worker}")
            server.requests.clear()

    async with connected("chat:m", model) as (client, server):
        for share in (RUNS // 3, RUNS - RUNS // 3):
            async with trio.open_nursery() as nursery:
                for worker in range(WORKERS):
                    nursery.start_soon(work, worker, -(-share // WORKERS))
            readings.append(gauges())
    early, late = readings
    print(dict(endings), early, late)

    assert endings.keys() >= {"completed", "interrupted", "ModelError", "ToolTimeoutError"}
    # Each worker may leave one idle thread, and one idle connection with its two ends.
    assert late["tasks"] - early["tasks"] <= WORKERS
    assert late["descriptors"] - early["descriptors"] <= 2 * WORKERS
    assert late["threads"] - early["threads"] <= 2 * WORKERS
    assert late["blocks"] - early["blocks"] < 5000
