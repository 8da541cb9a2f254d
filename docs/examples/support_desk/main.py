"""A support desk in the browser.

    python main.py --serve 127.0.0.1:8000       serve it, and print its address
    python main.py                              play a refund through a restart, and exit

Needs `trio-agent[asgi]`. Add `--model provider:model` for a real model.
"""

import argparse
import contextlib
import functools
import json
import secrets
import signal
import tempfile
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Any

import httpx2
import hypercorn.trio
import trio
from desk import Desk
from hypercorn.config import Config
from rules import RuleModel

from trio_agent.clients import open_client
from trio_agent.stores import open_store


def manager_key(folder: Path) -> str:
    folder.mkdir(mode=0o700, exist_ok=True)
    if not (file := folder / "manager.key").exists():
        file.write_text(secrets.token_urlsafe())
    return file.read_text()


@contextlib.asynccontextmanager
async def serving(bind: str, folder: Path, model: str | None = None) -> AsyncIterator[str]:
    """Serve the desk for the length of the block, which is given its URL."""
    key, stop = manager_key(folder), trio.Event()
    async with (
        open_client(model) if model else contextlib.nullcontext(RuleModel()) as client,
        open_store(f"sqlite:///{folder / 'runs.db'}") as store,
        trio.open_nursery() as nursery,
    ):
        app = Desk(client, store, folder / "shop.db", key).create_app()
        config = Config.from_mapping(bind=[bind], loglevel="warning")
        serve = functools.partial(hypercorn.trio.serve, app, config, shutdown_trigger=stop.wait)
        (url,) = await nursery.start(serve)
        yield url
        stop.set()


async def serve(bind: str, folder: Path, model: str | None) -> None:
    with trio.open_signal_receiver(signal.SIGINT, signal.SIGTERM) as signals:
        async with serving(bind, folder, model) as url:
            print(f"Open {url}/#{manager_key(folder)}", flush=True)
            await anext(signals)


async def post(http: httpx2.AsyncClient, url: str, **fields: object) -> Any:
    """Send one AG-UI request, print the answer, and return the last event."""
    body = {"threadId": "tour", "runId": secrets.token_hex(), "messages": []} | fields
    lines = (await http.post(f"{url}/agent/", json=body)).raise_for_status().iter_lines()
    events = [json.loads(line[5:]) for line in lines if line.startswith("data:")]
    for event in events:
        if event["type"] in ("TEXT_MESSAGE_CONTENT", "TEXT_MESSAGE_END"):
            print(event.get("delta", "\n"), end="")
    return events[-1]


async def tour(folder: Path) -> None:
    async with serving("127.0.0.1:0", folder) as url, httpx2.AsyncClient(trust_env=False) as http:
        await http.post(f"{url}/account")
        messages = [{"id": "1", "role": "user", "content": "Please refund order 1042"}]
        (question,) = (await post(http, url, messages=messages))["outcome"]["interrupts"]

    print(
        "(The server restarts. A manager approves this:", question["metadata"]["input"], end=")\n"
    )
    async with serving("127.0.0.1:0", folder) as url, httpx2.AsyncClient(trust_env=False) as http:
        http.headers["authorization"] = f"Bearer {manager_key(folder)}"
        (waiting,) = (await http.get(f"{url}/queue")).json()
        http.headers["x-customer"] = waiting["customer"]
        yes = {"interruptId": question["id"], "status": "resolved", "payload": {"approved": True}}
        await post(http, url, resume=[yes])
    print("For the page itself, run this with --serve 127.0.0.1:8000")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="A support desk in the browser.")
    parser.add_argument("--serve", metavar="HOST:PORT", help="serve the page until Ctrl-C")
    parser.add_argument("--data", type=Path, default=Path("desk-data"), help="where runs are kept")
    parser.add_argument("--model", help="provider:model; by default, a few rules answer")
    options = parser.parse_args()
    if options.serve:
        trio.run(serve, options.serve, options.data, options.model)
    else:
        with tempfile.TemporaryDirectory() as scratch:
            trio.run(tour, Path(scratch))
