"""Write a stored run in each format: `python -m tests.stores.write_fixtures`.

Each file is named for its format's version. Once a version is released, its files must not change.
"""

import contextlib
import re
import subprocess
import tempfile
from pathlib import Path

import trio

from trio_agent import (
    GuardrailError,
    Image,
    ModelError,
    ModelResponse,
    RetryPolicy,
    Review,
    ToolCall,
    Usage,
    create_agent,
    define_tool,
)
from trio_agent._core import journal
from trio_agent.stores import MemoryStore, _tables, open_store
from trio_agent.testing import ScriptedClient

from .postgres import Server
from .scenes import connect

FOLDER = Path(__file__).with_name("fixtures")


def guard(text):
    if text == "rude":
        raise GuardrailError("be polite")


async def shape(view):
    if view.messages[-1].text == "Pay, please" and view.recall("summary") is None:
        view.remember("summary", (await view.generate(view.request)).text)
    return view.messages


async def look(input, context):
    context.emit_progress("half")
    context.set_state({"seen": "a\0b"})
    return {"total": 12}


def review(review):
    return Review("check it") if review.response.text == "Handing over." else None


payer = create_agent(
    id="payer", tools=[define_tool(id="pay", execute=lambda input: input, require_approval=True)]
)
AGENT = create_agent(
    id="desk",
    tools=[define_tool(id="look", execute=look), define_tool(id="sign", execute=False)],
    handoffs=[create_agent(id="billing", tools=[payer.as_tool(id="payer")])],
    input_guardrails=[guard],
    shape_history=shape,
    human_review=review,
    model_retry=RetryPolicy(backoff=0),
)


class CancelsFirstStart:
    """A store that cancels `scope` while the first start of a call is being saved."""

    def __init__(self, store):
        self.store, self.scope = store, trio.CancelScope()

    def __getattr__(self, name):
        return getattr(self.store, name)

    async def commit(self, commit):
        if any(b"call_started" in entry for entry in commit.entries):
            self.scope.cancel()
        await self.store.commit(commit)


async def play(store):
    """A conversation whose second run has every kind of entry, and waits for an approval."""
    usage = Usage(10, 2, cost=0.5)
    client = ScriptedClient(
        "Hello.",
        "A summary.",
        ModelError("busy", retryable=True),
        ModelResponse("", [ToolCall("a", "look", "{}"), ToolCall("b", "sign", "{}")], usage),
        ModelResponse("Handing over.", [ToolCall("c", "transfer_to_billing", "{}")]),
        [ToolCall("d", "payer", '{"input": "pay it"}')],
        [ToolCall("e", "pay", '{"amount": 12}')],
    )
    given = {"client": client, "store": store}
    await AGENT.run(["Hi", Image(b"\x89PNG", "image/png")], run_id="one", conversation="c", **given)
    with contextlib.suppress(GuardrailError):
        await AGENT.run("rude", run_id="two", conversation="c", metadata={"team": "é"}, **given)
    cancelling = CancelsFirstStart(store)
    with cancelling.scope:
        await AGENT.continue_run("two", client=client, store=cancelling, human_input="Pay, please")
    await AGENT.continue_run("two", **given)
    await AGENT.continue_run("two", tool_outputs={"b": "signed"}, by="manager", **given)
    return await AGENT.continue_run("two", **given)


async def play_in(url):
    async with open_store(url) as store:
        await play(store)


def main():
    FOLDER.mkdir(exist_ok=True)
    version = f"{_tables.FORMAT}.{journal.FORMAT}"
    run = trio.run(play, MemoryStore())
    (FOLDER / f"run-{journal.FORMAT}.json").write_text(run.to_json() + "\n", "utf-8")

    with tempfile.TemporaryDirectory() as folder:
        trio.run(play_in, url := f"sqlite:///{folder}/runs.db")
        with connect(url) as connection:
            text = "\n".join(connection.iterdump())
    (FOLDER / f"sqlite-{version}.sql").write_text(text + "\n", "utf-8")

    with Server() as server:
        trio.run(play_in, url := server.new_database())
        text = subprocess.check_output([server.bin / "pg_dump", "--inserts", "-O", url], text=True)
    # Comments, settings and psql's own commands differ from one release of PostgreSQL to the next.
    text = re.sub(r"(?m)^(--.*|SET .*;|\\.*|)\n", "", text)
    (FOLDER / f"postgres-{version}.sql").write_text(text, "utf-8")


if __name__ == "__main__":
    main()
