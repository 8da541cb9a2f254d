"""A support desk on one page.

    python main.py --serve 127.0.0.1:8000       serve it, and print its address
    python main.py                              play a refund through a restart, and exit

Needs `trio-agent[asgi]`. Add `--model provider:model` for a real model.
"""

import argparse
import contextlib
import functools
import http.client
import json
import secrets
import signal
import tempfile
from collections.abc import AsyncIterator
from pathlib import Path

import hypercorn.trio
import trio
from desk import RuleModel, create_desk
from hypercorn.config import Config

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
        app = create_desk(client, store, folder, key)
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


def post(url: str, headers: dict[str, str], **fields: object) -> dict:
    """Send one AG-UI request, print the answer, and return the last event."""
    body = json.dumps({"threadId": "tour", "runId": secrets.token_hex(), "messages": []} | fields)
    with contextlib.closing(http.client.HTTPConnection(url.removeprefix("http://"))) as connection:
        connection.request("POST", "/agent/", body, headers)
        lines = list(connection.getresponse())
    events = [json.loads(line[5:]) for line in lines if line.startswith(b"data:")]
    for event in events:
        if event["type"] in ("TEXT_MESSAGE_CONTENT", "TEXT_MESSAGE_END"):
            print(event.get("delta", "\n"), end="")
    return events[-1]


async def tour(folder: Path) -> None:
    async with serving("127.0.0.1:0", folder) as url:
        messages = [{"id": "1", "role": "user", "content": "Please refund order 1042"}]
        ask = functools.partial(post, url, {"cookie": "session=tour"}, messages=messages)
        (question,) = (await trio.to_thread.run_sync(ask))["outcome"]["interrupts"]

    print("(The server restarts, and a manager approves.)")
    async with open_store(f"sqlite:///{folder / 'runs.db'}") as store:
        (waiting,) = await store.list(status="waiting_for_human")
    async with serving("127.0.0.1:0", folder) as url:
        headers = {"authorization": manager_key(folder), "x-customer": waiting.metadata["user"]}
        yes = {"interruptId": question["id"], "status": "resolved", "payload": {"approved": True}}
        await trio.to_thread.run_sync(functools.partial(post, url, headers, resume=[yes]))
    print("Recorded:", await trio.Path(folder / "refund-1042.json").read_text())
    print("For the page itself, run this with --serve 127.0.0.1:8000")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="A support desk on one page.")
    parser.add_argument("--serve", metavar="HOST:PORT", help="serve the page until Ctrl-C")
    parser.add_argument("--data", type=Path, default=Path("desk-data"), help="where runs are kept")
    parser.add_argument("--model", help="provider:model; by default, a few rules answer")
    options = parser.parse_args()
    if options.serve:
        trio.run(serve, options.serve, options.data, options.model)
    else:
        with tempfile.TemporaryDirectory() as scratch:
            trio.run(tour, Path(scratch))
