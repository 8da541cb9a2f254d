"""A small support desk, served over HTTP on loopback for the demo's tools to call.

The demo must work with no extras, so the server is the standard library's, in threads.
"""

import contextlib
import http.server
import json
import socketserver
import threading
from collections.abc import AsyncIterator, Iterator
from typing import Any
from urllib.parse import quote

import httpx2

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
_POLL_SECONDS = 0.01  # how soon the server notices that it should stop


class Desk:
    """The desk's client."""

    def __init__(self, url: str, client: httpx2.AsyncClient) -> None:
        self.url = url
        self._client = client
        self._responses: list[httpx2.Response] = []

    @property
    def requests_open(self) -> int:
        """How many responses have begun and have not been closed."""
        return sum(not response.is_closed for response in self._responses)

    @contextlib.asynccontextmanager
    async def open(self, *path: str) -> AsyncIterator[httpx2.Response]:
        """Stream a page. Raises `ToolError`, for the model to read, if there is no such page."""
        target = "".join(f"/{quote(part, safe='')}" for part in path)
        async with self._client.stream("GET", self.url + target) as response:
            self._responses.append(response)
            if response.status_code != 200:
                raise ToolError("Not found. The desk has ticket T-42 and the service 'checkout'.")
            yield response

    async def get(self, *path: str) -> Any:
        """Fetch a page's JSON."""
        async with self.open(*path) as response:
            return json.loads(await response.aread())


@contextlib.asynccontextmanager
async def open_desk() -> AsyncIterator[Desk]:
    """Serve the desk for the length of the block."""
    with _serving() as url:
        # Loopback is reached directly, whatever proxies the environment names.
        async with httpx2.AsyncClient(trust_env=False) as client:
            yield Desk(url, client)


@contextlib.contextmanager
def _serving() -> Iterator[str]:
    """Leaving the block waits for the server's threads, which it first tells to stop."""
    with _Server() as server:
        thread = threading.Thread(target=server.serve_forever, args=[_POLL_SECONDS])
        thread.start()
        try:
            yield f"http://127.0.0.1:{server.server_address[1]}"
        finally:
            server.stopping.set()
            server.shutdown()
            thread.join()


class _Server(socketserver.ThreadingTCPServer):
    def __init__(self) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.stopping = threading.Event()


class _Handler(http.server.BaseHTTPRequestHandler):
    server: _Server
    timeout = 1  # so that a connection that sends nothing cannot hold up the exit

    def handle(self) -> None:
        with contextlib.suppress(ConnectionError):  # a cancelled tool hangs up
            super().handle()

    def do_GET(self) -> None:
        """Answer one request. The log download begins, and then stalls."""
        if self.path == _STALLS:
            self._respond(200, _FIRST_LOG_LINES)
            self.server.stopping.wait()
            return
        delay, page = _PAGES.get(self.path, (0, None))
        self.server.stopping.wait(delay)
        self._respond(200 if page else 404, json.dumps(page).encode())

    def _respond(self, status: int, body: bytes) -> None:
        self.send_response(status)
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, format: str, *args: Any) -> None:
        """Keep the demo's output free of an access log."""
