"""Serving an ASGI app on loopback. Each server is imported only by the library that uses it."""

import contextlib

_BACKLOG = 2048


@contextlib.asynccontextmanager
async def on_hypercorn(app):
    """Serve `app` on Trio, and give its address."""
    import hypercorn.trio
    import trio

    config = hypercorn.Config.from_mapping(bind=["127.0.0.1:0"], backlog=_BACKLOG, loglevel="error")
    async with trio.open_nursery() as nursery:
        [address] = await nursery.start(hypercorn.trio.serve, app, config)
        yield address
        nursery.cancel_scope.cancel()


@contextlib.asynccontextmanager
async def on_uvicorn(app):
    """Serve `app` on asyncio, and give its address."""
    import asyncio
    import socket

    import uvicorn

    server = uvicorn.Server(uvicorn.Config(app, log_level="error"))
    with socket.create_server(("127.0.0.1", 0), backlog=_BACKLOG) as listener:
        serving = asyncio.create_task(server.serve([listener]))
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            server.should_exit = True
            await serving
