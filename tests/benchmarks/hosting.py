"""Serving a peer's ASGI app."""

import asyncio
import contextlib
import socket

import uvicorn


@contextlib.asynccontextmanager
async def on_uvicorn(app):
    """Serve `app` on loopback, and give its address."""
    server = uvicorn.Server(uvicorn.Config(app, log_level="error"))
    with socket.create_server(("127.0.0.1", 0), backlog=2048) as listener:
        serving = asyncio.create_task(server.serve([listener]))
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            server.should_exit = True
            await serving
