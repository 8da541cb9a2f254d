"""Runs that something else starts: a web server, asyncio, Temporal or the command line."""

import sys

import trio

from trio_agent import tool

from ... import workloads as w
from ...hosting import on_hypercorn
from ...runtimes import Asyncio
from ...tools import weather
from .loop import Adapter


class Served(Adapter):
    def tools(self):
        return [tool(weather, timeout=30)]

    async def connect(self):
        from trio_agent.integrations.asgi import Caller, create_app

        await super().connect()
        app = create_app(self.agent, identify=lambda request: Caller("user"), **self.run_options)
        self.address = await self.stack.enter_async_context(on_hypercorn(app)) + "/"


class Bridged(Adapter):
    runtime = Asyncio

    async def connect(self):
        from trio_agent.integrations.asyncio import Bridge

        self.bridge = await self.stack.enter_async_context(Bridge())

    async def run(self):
        return (await self.bridge.run(self.agent, w.PROMPT, **self.run_options)).output

    async def stream(self, on_delta):
        async with self.bridge.stream(self.agent, w.PROMPT, **self.run_options) as stream:
            async for delta in stream.text():
                on_delta(delta)


class Temporal(Bridged):
    async def connect(self):
        from temporalio.client import Client

        from trio_agent.integrations.temporal import create_worker
        from trio_agent.stores import open_store

        await super().connect()
        self.client = await Client.connect(self.temporal)
        store = await self.bridge.enter(open_store(self.database))
        parts = {"bridge": self.bridge, "store": store, **self.run_options}
        worker = create_worker(self.client, [self.agent], task_queue="bench", **parts)
        await self.stack.enter_async_context(worker)

    async def run(self):
        from trio_agent.integrations.temporal import start_run

        handle = await start_run(self.client, "bench", w.PROMPT, task_queue="bench")
        return (await handle.result()).output


class CommandLine(Adapter):
    async def connect(self):
        await super().connect()
        self.run_id = (await self.whole_run()).id

    async def show_run(self):
        main = "from trio_agent._cli.main import main; raise SystemExit(main())"
        command = [sys.executable, "-c", main, "show", self.run_id, "--store", self.database]
        return (await trio.run_process(command, capture_stdout=True)).stdout.decode()
