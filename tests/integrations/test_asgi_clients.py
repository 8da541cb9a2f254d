"""Both protocols, driven by their official JavaScript clients, in FastAPI under uvicorn."""

import asyncio
import collections
import contextlib
import os
from pathlib import Path

import pytest
import trio
from fastapi import FastAPI

from tests.servers import CACHE
from trio_agent import (
    ModelError,
    ModelResponse,
    Review,
    ToolCall,
    ToolContext,
    create_agent,
    tool,
)
from trio_agent.integrations.asgi import Caller, create_app
from trio_agent.integrations.asyncio import Bridge
from trio_agent.stores import open_store

from .asyncio_support import on_asyncio, on_uvicorn

pytestmark = pytest.mark.server

CLIENTS = CACHE / "web-clients"
CALLS = {
    "email": [("email", '{"to":"Ada"}')],
    "pay": [("pay", "{}")],
    "pay and email": [("pay", "{}"), ("email", '{"to":"Ada"}')],
    "delegate": [("helper", '{"input":"pay"}')],
    **{name: [(name, "{}")] for name in ("hang", "locate", "remind")},
}


@tool
async def email(to: str, context: ToolContext):
    context.emit_progress("sending")
    context.deps.append("email")
    return "sent"


@tool(require_approval=True)
async def pay(context: ToolContext):
    context.deps.append("pay")
    context.set_state((context.state or {}) | {"paid": True})
    return "paid"


@tool
async def hang(context: ToolContext):
    context.emit_progress("hanging")
    try:
        await trio.sleep_forever()
    finally:
        context.deps.append("hang cancelled")


@tool(durable=True, require_approval=True)
async def remind(context: ToolContext):
    await context.sleep(3600)


class Model:
    """Makes the calls that a message names, and then says which messages it has heard."""

    failed = False

    async def generate(self, request, sink):
        await trio.lowlevel.checkpoint()
        last = request.messages[-1]
        if last.text == "fail once" and not self.failed:
            self.failed = True
            raise ModelError("down")
        if last.role == "user" and last.text in CALLS:
            calls = [
                ToolCall(f"c{len(request.messages)}{name}", name, arguments)
                for name, arguments in CALLS[last.text]
            ]
            for call in calls:
                for piece in (call.arguments[:1], call.arguments[1:]):
                    sink.arguments(call.id, call.name, piece)
            return ModelResponse(tool_calls=calls)
        heard = ", ".join(each.text for each in request.messages if each.role == "user")
        return ModelResponse(f"heard {heard}")


def make_site(store_url):
    effects = collections.defaultdict(list)
    tools = [email, pay, hang, remind, create_agent(id="helper", tools=[pay]).as_tool()]
    agent = create_agent(id="a", tools=tools)

    def review(request):
        return Review("Check it") if "promise" in request.response.text else None

    async def identify(request):
        body = await request.json() if request.method == "POST" else request.path_params
        held = "promise" in str(body)
        thread = body.get("threadId") or body["id"]
        return Caller("ada", effects[thread], options={"human_review": review} if held else {})

    @contextlib.asynccontextmanager
    async def lifespan(site):
        async with Bridge() as bridge:
            store = await bridge.enter(open_store(store_url, timeout=60))
            chat = create_app(
                agent,
                client=Model(),
                store=store,
                identify=identify,
                frontend_tools=True,
                shared_state=True,
            )
            site.mount("/agent", await chat.on_bridge(bridge))
            yield

    site = FastAPI(lifespan=lifespan)

    @site.middleware("http")
    async def passthrough(request, call_next):
        return await call_next(request)

    @site.get("/agent/effects/{thread}")
    async def read_effects(thread: str):
        return effects[thread]

    return site


@pytest.mark.parametrize(
    ("program", "package"), [("agui", "@ag-ui/client"), ("aisdk", "ai"), ("aisdk", "ai6")]
)
@on_asyncio
async def test_the_official_client_passes_its_scenarios(program, package, tmp_path):
    if not (CLIENTS / "installed").exists():
        pytest.fail("run .ci/install-web-clients first")
    async with on_uvicorn(make_site(f"sqlite:///{tmp_path}/runs.db")) as (host, port):
        process = await asyncio.create_subprocess_exec(
            CLIENTS / "node/bin/node",
            "--test-reporter=tap",
            Path(__file__).with_name("asgi_programs") / f"{program}.cjs",
            stdout=asyncio.subprocess.PIPE,
            stderr=asyncio.subprocess.STDOUT,
            env={
                "PATH": os.defpath,
                "NODE_PATH": str(CLIENTS / "node_modules"),
                "APP_URL": f"http://{host}:{port}/agent/",
                "CLIENT_PACKAGE": package,
            },
        )
        try:
            output = (await process.communicate())[0].decode()
        finally:
            if process.returncode is None:
                process.kill()
                await process.wait()
    assert (process.returncode, "\nok 10 " in output) == (0, True), output
