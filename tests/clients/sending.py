"""A client on a mock transport, for tests of what is sent and how a reply is read."""

import contextlib
import json

import httpx2

from trio_agent.clients import Price, open_client

from . import replies
from .server import Collector, sse

FREE = Price(0, 0)
PATHS = {"completions": "chat", "responses": "responses", "messages": "messages"}


@contextlib.asynccontextmanager
async def mocked(model, *script, **options):
    """Yield a client, and the list of bodies that it sends.

    Each reply in `script` is a body, a list of events, an `httpx2.Response`, or the text of an
    ordinary answer in the protocol that was used. The last one repeats.
    """
    bodies, script = [], list(script or [replies.TEXT])

    def respond(request):
        bodies.append(json.loads(request.content))
        reply = script.pop(0) if len(script) > 1 else script[0]
        if isinstance(reply, str):
            write = replies.events if bodies[-1]["stream"] else replies.body
            reply = write(PATHS[request.url.path.rpartition("/")[2]], reply)
        if isinstance(reply, list):
            headers = {"content-type": "text/event-stream"}
            return httpx2.Response(200, content=sse(*reply), headers=headers)
        return httpx2.Response(200, json=reply) if isinstance(reply, dict) else reply

    # Any price spares the client from loading the table of prices.
    options = {"prices": FREE, "transport": httpx2.MockTransport(respond), **options}
    async with open_client(model, "http://127.0.0.1/v1", "not-a-key", **options) as client:
        yield client, bodies


async def sent(model, request, streaming=False, **options):
    """Return the body that is sent for `request`."""
    async with mocked(model, **options) as (client, bodies):
        await client.generate(request, Collector() if streaming else None)
    return bodies[0]
