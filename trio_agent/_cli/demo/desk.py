"""A small support desk, served over HTTP on loopback for the demo's tools to call."""

import contextlib
import json
from collections.abc import AsyncIterator
from typing import Any
from urllib.parse import quote

import h11
import httpcore2
import trio

from trio_agent import ToolError

# For each path: how many seconds the answer takes, and the answer.
_PAGES: dict[str, tuple[float, Any]] = {
    "/tickets/T-42": (0.15, {"subject": "Timeouts", "service": "checkout"}),
    "/docs/checkout": (0.5, {"runbook": "Roll back the latest deploy."}),
    "/status/checkout": (0.25, {"state": "degraded", "p99_ms": 8200}),
    "/incidents/checkout": (0.4, {"open": "INC-7", "since": "deploy 311"}),
    "/on-call": (0.3, {"paged": "the on-call"}),
}
_STALLS = "/logs/checkout"
_FIRST_LOG_LINES = b"checkout: upstream took too long\n" * 64


class Desk:
    """The desk's client. It talks to loopback directly, whatever proxies are set."""

    def __init__(self, url: str, pool: httpcore2.AsyncConnectionPool) -> None:
        self.url = url
        self._pool = pool

    @property
    def requests_open(self) -> int:
        return sum(not (each.is_idle() or each.is_closed()) for each in self._pool.connections)

    @contextlib.asynccontextmanager
    async def open(self, *path: str) -> AsyncIterator[httpcore2.Response]:
        """Raises `ToolError`, for the model to read, if the desk has no such page."""
        target = "".join(f"/{quote(part, safe='')}" for part in path)
        async with self._pool.stream("GET", self.url + target) as response:
            if response.status != 200:
                raise ToolError("Not found. The desk has ticket T-42 and the service 'checkout'.")
            yield response

    async def get(self, *path: str) -> Any:
        async with self.open(*path) as response:
            return json.loads(await response.aread())


@contextlib.asynccontextmanager
async def open_desk() -> AsyncIterator[Desk]:
    async with trio.open_nursery() as nursery:
        [listener] = await trio.open_tcp_listeners(0, host="127.0.0.1")
        await nursery.start(trio.serve_listeners, _serve, [listener])
        async with httpcore2.AsyncConnectionPool() as pool:
            yield Desk(f"http://127.0.0.1:{listener.socket.getsockname()[1]}", pool)
        nursery.cancel_scope.cancel()


async def _serve(stream: trio.SocketStream) -> None:
    """Answer one request. The log download begins, and then stalls until the client hangs up."""
    connection = h11.Connection(h11.SERVER)

    async def respond(status: int, body: bytes) -> None:
        head = h11.Response(status_code=status, headers=[("connection", "close")])
        await stream.send_all(connection.send(head) + connection.send(h11.Data(body)))

    with contextlib.suppress(trio.BrokenResourceError, h11.ProtocolError):
        while (request := connection.next_event()) is h11.NEED_DATA:
            connection.receive_data(bytes(await stream.receive_some()))
        if not isinstance(request, h11.Request):
            return
        if (path := request.target.decode()) == _STALLS:
            await respond(200, _FIRST_LOG_LINES)
            await stream.receive_some()
            return
        delay, page = _PAGES.get(path, (0, None))
        await trio.sleep(delay)
        await respond(200 if page else 404, json.dumps(page).encode())
        await stream.send_all(connection.send(h11.EndOfMessage()))
