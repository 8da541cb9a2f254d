"""The support desk's agent, its web app, and a stand-in for a model."""

import hashlib
import json
import re
import secrets
from collections.abc import AsyncIterator
from pathlib import Path

import trio
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import FileResponse, JSONResponse, Response
from starlette.routing import Mount, Route

from trio_agent import (
    Final,
    ModelClient,
    ModelRequest,
    ModelResponse,
    Sink,
    Store,
    ToolCall,
    ToolContext,
    ToolError,
    create_agent,
    tool,
)
from trio_agent.integrations.asgi import Caller, create_app

ORDERS = {
    "1042": {"item": "stoneware teapot", "dollars": 48, "status": "delivered on Monday"},
    "1077": {"item": "linen apron", "dollars": 32, "status": "out for delivery"},
}


def find(order: str) -> dict:
    if order not in ORDERS:
        raise ToolError(f"There is no order {order}.")
    return {"order": order, **ORDERS[order]}


@tool(read_only=True, timeout=30)
async def look_up_order(order: str) -> AsyncIterator[object]:
    """Find an order, and ask the carrier where it is."""
    found = find(order)
    for number, doing in enumerate(["Finding the order", "Asking the carrier", "Reading scans"]):
        yield {"doing": doing, "fraction": (number + 1) / 4}
        await trio.sleep(0.4)
    yield Final(found)


@tool(require_approval=True, idempotent=True)
async def refund(order: str, context: ToolContext[Path]) -> dict:
    """Refund an order in full. A manager must approve."""
    found = find(order)
    await trio.Path(context.deps / f"refund-{order}.json").write_text(json.dumps(found))
    return {"refunded": found["dollars"]}


agent = create_agent(
    id="support-desk",
    instructions="You work at a kitchen shop's support desk. Look an order up before a refund.",
    tools=[look_up_order, refund],
)


def create_desk(client: ModelClient, store: Store, folder: Path, manager_key: str) -> Starlette:
    def is_manager(request: Request) -> bool:
        given = request.headers.get("authorization", "").removeprefix("Bearer ")
        return secrets.compare_digest(given.encode(), manager_key.encode())

    def identify(request: Request) -> Caller | None:
        if is_manager(request):
            return Caller(request.headers["x-customer"], folder, by="manager")
        if session := request.cookies.get("session"):
            # A customer may withdraw a request, but approve none.
            return Caller(hashlib.sha256(session.encode()).hexdigest()[:16], folder, decides=())
        return None

    async def page(request: Request) -> Response:
        response = FileResponse(Path(__file__).with_name("index.html"))
        if "session" not in request.cookies:
            response.set_cookie("session", secrets.token_urlsafe(), httponly=True)
        return response

    async def queue(request: Request) -> Response:
        if not is_manager(request):
            return Response(status_code=401)
        waiting = await store.list(status="waiting_for_human", agent_id=agent.id)
        return JSONResponse([{"key": f"{r.id}@{r.updated_at}", **r.metadata} for r in waiting])

    chat = create_app(agent, client=client, store=store, identify=identify)
    routes = [Route("/", page), Route("/queue", queue), Mount("/agent", chat)]
    return Starlette(routes=routes, lifespan=chat.lifespan)


class RuleModel:
    """Answers by a few rules, a word at a time, so that the desk works with no key."""

    async def generate(self, request: ModelRequest, sink: Sink | None) -> ModelResponse:
        text, tool_name, order = self.choose(request)
        for word in re.findall(r"\S+\s*", text):
            await trio.sleep(0.03)
            if sink is not None:
                sink.text(word)
        calls = [ToolCall("", tool_name, {"order": order})] if tool_name else []
        return ModelResponse(text, calls)

    def choose(self, request: ModelRequest) -> tuple[str, str | None, str | None]:
        last = request.messages[-1]
        asked = next(each.text for each in reversed(request.messages) if each.role == "user")
        order = match[0] if (match := re.search(r"\d{4}", asked)) else None
        if order is None:
            return "I can track an order or refund it. What is its number?", None, None
        if last.role == "user":
            return f"Let me look at order {order}.", "look_up_order", order
        if last.is_error:
            known = order in ORDERS
            return "I'm sorry, that refund was not approved." if known else last.text, None, None
        result = json.loads(last.text)
        if "refunded" in result:
            return f"Approved. ${result['refunded']} is on its way back to you.", None, None
        if "refund" in asked.lower():
            return f"I'll ask a manager to refund your {result['item']}.", "refund", order
        return f"Your {result['item']} is {result['status']}.", None, None
