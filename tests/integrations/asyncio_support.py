"""What the bridge's tests share."""

import asyncio
import contextlib
import functools
import socket
import threading

import trio
import uvicorn

from trio_agent import ModelResponse, ToolCall, create_agent, define_tool
from trio_agent.testing import ScriptedClient


def on_asyncio(test):
    """Run an async test on asyncio, where pytest would run it on Trio."""

    @functools.wraps(test)
    def run(*args, **kwargs):
        asyncio.run(asyncio.wait_for(test(*args, **kwargs), 120))

    return run


async def until(condition):
    async with asyncio.timeout(60):
        while not condition():  # noqa: ASYNC110
            await asyncio.sleep(0.01)


@contextlib.asynccontextmanager
async def on_uvicorn(app):
    """Serve `app` on a free port of loopback, and yield its address."""
    server = uvicorn.Server(uvicorn.Config(app, log_config=None, ws="none"))
    with socket.create_server(("127.0.0.1", 0), backlog=256) as listener:
        serving = asyncio.create_task(server.serve([listener]))
        await until(lambda: server.started)
        try:
            yield listener.getsockname()
        finally:
            server.should_exit = True
            await serving


def calling(name, **arguments):
    return ScriptedClient(ToolCall("c1", name, arguments), "done")


class Stuck:
    """An agent whose tool waits for ever, and whose cleanup lasts until `may_finish` is set."""

    def __init__(self, *, slow_cleanup=False, cleanup_error=None):
        self.started, self.cleaning, self.cleaned, self.may_finish = (
            threading.Event() for _ in range(4)
        )
        if not slow_cleanup:
            self.may_finish.set()
        self.cleanup_error = cleanup_error
        self.agent = create_agent(id="stuck", tools=[define_tool(id="wait", execute=self.wait)])
        self.client = calling("wait")

    async def wait(self, _input):
        self.started.set()
        try:
            await trio.sleep_forever()
        finally:
            self.cleaning.set()
            with trio.CancelScope(shield=True):
                await trio.sleep(0.02)
                await trio.to_thread.run_sync(self.may_finish.wait, 60)
            self.cleaned.set()
            if self.cleanup_error:
                raise self.cleanup_error


class Talker:
    """A model that streams `deltas`, and then awaits `then`."""

    def __init__(self, deltas, then=trio.lowlevel.checkpoint):
        self.deltas, self.then = deltas, then

    async def generate(self, request, sink):
        for delta in self.deltas:
            if sink:
                sink.text(delta)
            await trio.lowlevel.checkpoint()
        await self.then()
        return ModelResponse("".join(self.deltas), finish_reason="stop")
