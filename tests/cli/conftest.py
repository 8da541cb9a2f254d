import io
import json
import logging
import os
import shutil
import sys
import sysconfig
import tempfile
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import attrs
import pytest

from trio_agent._cli.main import main

COMMAND = str(Path(sysconfig.get_path("scripts"), "trio-agent"))
STORE = ("--store", "sqlite:///runs.db")
STALL = object()


def call(name, /, id="c1", **input):
    return {
        "id": id,
        "type": "function",
        "function": {"name": name, "arguments": json.dumps(input)},
    }


class Model(BaseHTTPRequestHandler):
    """Chat Completions. A reply is a status, or a list of text pieces, calls and `STALL`."""

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["content-length"])))
        self.server.requests.append(body["messages"])
        self.server.keys.append(self.headers["authorization"])
        reply = self.server.replies.pop(0)
        self.send_response(reply if isinstance(reply, int) else 200)
        self.send_header("content-type", "text/event-stream")
        self.end_headers()
        if isinstance(reply, int):
            return
        calls = [piece for piece in reply if isinstance(piece, dict)]
        for piece in reply:
            if piece is STALL:
                self.rfile.read()
                return
            if isinstance(piece, str):
                self.send({"content": piece})
            else:
                self.send({"tool_calls": [piece | {"index": calls.index(piece)}]})
        self.send({}, "tool_calls" if calls else "stop")
        if self.server.usage:
            event = {"choices": [], "usage": self.server.usage}
            self.wfile.write(f"data: {json.dumps(event)}\n\n".encode())
        self.wfile.write(b"data: [DONE]\n\n")

    def send(self, delta, finish_reason=None):
        event = {"choices": [{"index": 0, "delta": delta, "finish_reason": finish_reason}]}
        self.wfile.write(f"data: {json.dumps(event)}\n\n".encode())

    def log_message(self, *args):
        pass


@pytest.fixture
def model():
    with ThreadingHTTPServer(("127.0.0.1", 0), Model) as server:
        server.replies, server.requests, server.keys, server.usage = [], [], [], None
        server.args = ("--model", "chat:m", "--base-url", f"http://127.0.0.1:{server.server_port}")
        thread = threading.Thread(target=server.serve_forever, args=(0.005,))
        thread.start()
        yield server
        server.shutdown()
        thread.join()


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch, store):
    """The user's folder, with their `app.py`, in an environment with no keys and no proxies.

    It comes after `store`, whose server could not use this temporary folder.
    """
    folder, temporary = tmp_path / "project", tmp_path / "tmp"
    folder.mkdir()
    temporary.mkdir()
    shutil.copy(Path(__file__).with_name("app.py"), folder)
    monkeypatch.chdir(folder)
    for name in list(os.environ):
        if name.upper().endswith(("_PROXY", "_API_KEY", "_BASE_URL")):
            monkeypatch.delenv(name)
    monkeypatch.setenv("COLUMNS", "100")
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    monkeypatch.setenv("TMPDIR", str(temporary))
    monkeypatch.setattr(tempfile, "tempdir", None)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    monkeypatch.setattr(logging, "lastResort", logging.lastResort)
    yield folder
    sys.modules.pop("app", None)


def done():
    """What the tools of `app.py` have recorded."""
    path = Path("done.txt")
    return path.read_text().splitlines() if path.exists() else []


@attrs.frozen
class Outcome:
    status: int
    out: str
    err: str

    @property
    def complaint(self):
        """The one line that a failed command must leave."""
        assert self.status != 0
        [line] = self.err.splitlines()
        return line.removeprefix("trio-agent: ")


@pytest.fixture
def cli(capsys, monkeypatch):
    """Runs the command line in this process, with `typed` piped to it."""

    def cli(*args, typed=""):
        data = typed if isinstance(typed, bytes) else typed.encode()
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(data)))
        try:
            status = main(args)
        except SystemExit as exit:
            status = exit.code
        return Outcome(status, *capsys.readouterr())

    return cli


@pytest.fixture
def chat(cli, model):
    def chat(typed, *replies, agent="app:agent", args=()):
        model.replies += replies
        return cli("chat", agent, *model.args, *args, typed=typed)

    return chat


@pytest.fixture
def store():
    return STORE


@pytest.fixture
def stored(cli, chat, store):
    """Leaves a run in the store, and gives its id."""

    def stored(*replies, agent="app:agent", typed="go\n"):
        chat(typed, *replies, agent=agent, args=store)
        return json.loads(cli("runs", *store, "--json").out)[0]["id"]

    return stored
