"""Temporal's dev server on loopback, the agents that the tests run there, and their workers.

Run as a module, this is a worker process.
"""

import asyncio
import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import time
import uuid
from pathlib import Path

import trio
from temporalio.client import Client

from trio_agent import ModelResponse, ToolCall, ToolContext, Usage, create_agent, tool
from trio_agent.integrations.asyncio import Bridge
from trio_agent.integrations.temporal import create_worker, start_run
from trio_agent.stores import open_store

CACHE = Path(os.environ.get("TRIO_AGENT_CACHE") or Path.home() / ".cache/trio-agent")
ROOT = Path(__file__).parents[2]
SHORT_HISTORY = 60  # events, after which the server suggests continuing as new


@contextlib.contextmanager
def dev_server(history_events=SHORT_HISTORY):
    program = CACHE / "temporal/bin/temporal"
    if not program.exists():
        raise RuntimeError("Temporal is not installed: run .ci/install-temporal")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    address = f"127.0.0.1:{port}"
    start = f"server start-dev --headless --ip 127.0.0.1 --port {port} --log-level error".split()
    start += ["--dynamic-config-value", f"limit.historyCount.suggestContinueAsNew={history_events}"]
    ask = [program, "workflow", "list", "--address", address]
    env = os.environ | {"TEMPORAL_VERSION_CHECK_DISABLED": "1"}  # or it calls its makers
    for setting in ("Read", "Write"):  # one partition, so that a single poll finds every task
        start += ["--dynamic-config-value", f"matching.numTaskqueue{setting}Partitions=1"]
    with subprocess.Popen([program, *start], stdout=subprocess.DEVNULL, env=env) as server:
        try:
            deadline = time.monotonic() + 60
            while subprocess.run(ask, capture_output=True).returncode:
                if server.poll() is not None or time.monotonic() > deadline:
                    raise RuntimeError("Temporal's dev server did not start")
                time.sleep(0.1)
            yield address
        finally:
            server.kill()


class Planned:
    """A model that any process can stand in for: the input lists its replies, and the last repeats.

    A reply is a text, or a list of `[tool, arguments]`. Calls are named `step.number`.
    """

    async def generate(self, request, sink):
        await trio.lowlevel.checkpoint()
        plan = json.loads(request.messages[0].text)
        step = sum(message.role == "assistant" for message in request.messages)
        reply, usage = plan[min(step, len(plan) - 1)], Usage(10, 1)
        if isinstance(reply, str):
            return ModelResponse(reply, usage=usage, finish_reason="stop")
        calls = [ToolCall(f"{step}.{n}", *call) for n, call in enumerate(reply)]
        return ModelResponse(tool_calls=calls, usage=usage, finish_reason="tool_calls")


class Ledger:
    """The side effects, in a folder that outlives any worker. It is the tools' `deps`."""

    def __init__(self, folder):
        self.file, self.gate = Path(folder, "ledger"), Path(folder, "gate")
        self.file.touch()

    def add(self, name):
        with self.file.open("a") as file:
            print(name, os.getpid(), file=file)

    def rows(self):
        return [line.split() for line in self.file.read_text().splitlines()]

    def names(self):
        return [name for name, _ in self.rows()]

    async def work(self, name, hold):
        self.add(name)
        try:
            while hold and not self.gate.exists():  # noqa: ASYNC110
                await trio.sleep(0.02)
        except trio.Cancelled:
            with trio.CancelScope(shield=True):
                await trio.sleep(0.2)
            self.add(f"{name}:cleaned")
            raise
        return name


@tool
async def charge(context: ToolContext, hold: bool = False):
    return await context.deps.work("charge", hold)


@tool(idempotent=True)
async def fetch(context: ToolContext, hold: bool = False):
    return await context.deps.work("fetch", hold)


@tool(require_approval=True)
async def refund(context: ToolContext, hold: bool = False, note: str = ""):
    return await context.deps.work("refund", hold)


@tool
async def dump(size: int):
    return "x" * size


@tool
async def explode():
    raise KeyError("boom")


async def release(_input, _result, context):
    context.deps.add("release")


@tool(undo=release)
async def reserve(context: ToolContext):
    context.deps.add("reserve")


@tool(durable=True)
async def book(
    context: ToolContext, hold: bool = False, nap: float | None = None, within: float | None = None
):
    await context.call(reserve, {})
    if hold:
        await context.call(fetch, {"hold": True})
    if nap is not None:
        return await context.sleep(nap)
    return await context.wait_for("ticket", timeout=within)


TOOLS = [charge, fetch, refund, dump, explode, book]
AGENT = create_agent(id="clerk", tools=TOOLS, max_steps=40)


def call(name, **arguments):
    return [name, arguments]


class Site:
    """A task queue, a database and a ledger of one test's own."""

    def __init__(self, address, folder, url=None, queue=None):
        self.address, self.folder, self.ledger = address, folder, Ledger(folder)
        self.url = url or f"sqlite:///{folder}/runs.db"
        self.queue = queue or uuid.uuid4().hex

    @contextlib.asynccontextmanager
    async def connected(self, lease=30):
        self.temporal = await Client.connect(self.address)
        async with Bridge() as self.bridge:
            self.store = await self.bridge.enter(open_store(self.url, lease=lease))
            yield self

    def worker(self, agent=AGENT, **options):
        options = {"client": Planned(), "store": self.store, "deps": self.ledger} | options
        return create_worker(
            self.temporal, agent, task_queue=self.queue, bridge=self.bridge, **options
        )

    @contextlib.asynccontextmanager
    async def working(self, agent=AGENT, **options):
        async with self.connected(), self.worker(agent, **options):
            yield

    @contextlib.contextmanager
    def processes(self, count):
        command = [sys.executable, "-m", __name__, self.address, self.folder, self.url, self.queue]
        with contextlib.ExitStack() as stack:
            workers = {}
            for _ in range(count):
                worker = subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE)
                stack.enter_context(worker)
                stack.callback(worker.kill)
                workers[worker.pid] = worker
            for worker in workers.values():
                assert worker.stdout.readline() == b"ready\n"
            yield workers

    async def start(self, *plan, **options):
        return await start_run(self.temporal, AGENT, plan, task_queue=self.queue, **options)

    async def load(self, handle):
        return await self.bridge.call(self.store.load, handle.run_id)


async def serve(site):
    stop = asyncio.Event()
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, stop.set)
    # Each open poll of a frozen worker swallows a task until that times out, so keep them few.
    quick = {
        "max_cached_workflows": 0,
        "max_concurrent_workflow_task_polls": 1,
        "max_concurrent_activity_task_polls": 1,
    }
    async with site.connected(lease=3), site.worker(**quick):
        print("ready", flush=True)
        await stop.wait()


if __name__ == "__main__":
    asyncio.run(serve(Site(*sys.argv[1:])))
