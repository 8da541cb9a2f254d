"""The bridge in a FastAPI app, served by uvicorn on loopback."""

import asyncio
import contextlib
import json

import httpx2
import trio
from fastapi import FastAPI
from fastapi.responses import StreamingResponse

from trio_agent import create_agent, tool
from trio_agent.integrations.asgi import create_app
from trio_agent.integrations.asyncio import Bridge, call_asyncio
from trio_agent.stores import open_store

from .asyncio_support import Stuck, Talker, calling, on_asyncio, on_uvicorn, until


@tool(require_approval=True)
async def refund():
    return await call_asyncio(asyncio.sleep, 0, "refunded")


agent = create_agent(id="a", tools=[refund])


def make_app(url):
    @contextlib.asynccontextmanager
    async def lifespan(app):
        async with bridge:
            app.state.store = await bridge.enter(open_store(url))
            yield

    app, bridge, client = FastAPI(lifespan=lifespan), Bridge(), calling("refund")
    app.state.bridge, app.state.ended = bridge, []

    @app.post("/ask")
    async def ask():
        run = await bridge.run(agent, "hi", client=client, store=app.state.store, run_id="r")
        return run.status

    @app.post("/approve")
    async def approve():
        run = await bridge.continue_run(
            agent, "r", client=client, store=app.state.store, approvals=["c1"]
        )
        return run.messages[-2].text

    @app.post("/talk")
    async def talk(endless: bool):
        def note(event):
            if event.type in ("run.completed", "run.cancelled"):
                app.state.ended.append(event.type)

        async def body():
            model = Talker(
                ["<one>", "<two>"], trio.sleep_forever if endless else trio.lowlevel.checkpoint
            )
            options = {"client": model, "store": app.state.store, "on_event": note}
            async with bridge.stream(agent, "hi", **options) as stream:
                async for delta in stream.text():
                    yield delta

        return StreamingResponse(body())

    return app


@contextlib.asynccontextmanager
async def serve(app):
    """Yields `post(path, until=None)`, which hangs up once it has read `until`."""

    async def post(path, until=None):
        reader, writer = await asyncio.open_connection(*address)
        writer.write(f"POST {path} HTTP/1.1\r\nHost: test\r\nConnection: close\r\n\r\n".encode())
        try:
            return await (reader.readuntil(until) if until else reader.read())
        finally:
            writer.close()
            await writer.wait_closed()

    async with on_uvicorn(app) as address:
        yield post


@on_asyncio
async def test_one_request_pauses_a_run_and_another_approves_it(tmp_path):
    async with serve(make_app(f"sqlite:///{tmp_path}/runs.db")) as post:
        assert (await post("/ask")).endswith(b'"waiting_for_human"')
        assert (await post("/approve")).endswith(b'"refunded"')


@on_asyncio
async def test_of_100_streams_those_whose_client_hangs_up_are_cancelled(tmp_path, caplog):
    async def count():
        return trio.lowlevel.current_statistics().tasks_living

    app = make_app(f"sqlite:///{tmp_path}/runs.db")
    async with serve(app) as post:
        bridge = app.state.bridge
        before = await bridge.call(count)
        whole = [post("/talk?endless=false") for _ in range(50)]
        dropped = [post("/talk?endless=true", until=b"<two>") for _ in range(50)]
        bodies = await asyncio.gather(*whole, *dropped)
        assert all(b"<one>" in body and b"<two>" in body for body in bodies)
        await until(lambda: len(app.state.ended) == 100)
        assert sorted(app.state.ended) == ["run.cancelled"] * 50 + ["run.completed"] * 50
        assert len(await bridge.call(app.state.store.list, status="cancelled")) == 50
        while await bridge.call(count) > before:  # noqa: ASYNC110
            await asyncio.sleep(0.01)
    assert caplog.text == ""


@on_asyncio
async def test_the_web_app_mounts_over_the_bridge_and_a_hang_up_reaches_it(caplog):
    @contextlib.asynccontextmanager
    async def lifespan(site):
        async with Bridge() as bridge:
            chat = create_app(stuck.agent, client=stuck.client, max_body_bytes=1000)
            site.mount("/agent", await chat.on_bridge(bridge))
            yield

    stuck = Stuck()
    body = {
        "threadId": "t",
        "runId": "r",
        "messages": [{"id": "1", "role": "user", "content": "Go"}],
    }
    async with (
        on_uvicorn(FastAPI(lifespan=lifespan)) as (host, port),
        httpx2.AsyncClient(base_url=f"http://{host}:{port}", trust_env=False) as http,
    ):
        async with http.stream("POST", "/agent/", json=body):
            await until(stuck.started.is_set)
        await until(stuck.cleaned.is_set)
        again = await http.post("/agent/", json=body, timeout=60)
        large = await http.post("/agent/", content=b" " * 2000, timeout=60)

    last = json.loads(again.text.rpartition("data: ")[2])
    assert (last["outcome"], large.status_code, caplog.text) == ({"type": "cancelled"}, 413, "")
