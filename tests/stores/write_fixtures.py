"""Write a stored run in each format: `python -m tests.stores.write_fixtures`.

Each file is named for its format's version. Once a version is released, its files must not change.
"""

import contextlib
import json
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
    ToolContext,
    ToolError,
    Usage,
    create_agent,
    define_tool,
    tool,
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
    """A conversation whose second run has many kinds of entry, and waits for an approval."""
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
    run = await AGENT.continue_run("two", tool_outputs={"b": "signed"}, by="manager", **given)
    return await AGENT.continue_run("two", approvals=[run.pause.reviews[0].id], **given)


LONG_TEXT = "A long text, which a store keeps apart from its entry. " * 50


@tool(undo=lambda input, result, context: None)
async def hold():
    return "held"


@tool(durable=True)
async def try_booking(context: ToolContext):
    context.update_state(lambda state: [*state, "tried"])
    await context.call(hold, {})
    raise ToolError("sold out")


@tool(durable=True)
async def await_ticket(context: ToolContext):
    return await context.wait_for("ticket")


SIGN = define_tool(id="sign", execute=False)
BOOKER = create_agent(id="booker", tools=[try_booking, SIGN, await_ticket], instructions=LONG_TEXT)
FRONT = create_agent(id="front", handoffs=[BOOKER])


async def play_durable(store):
    """A fork that was shut down and has undone a call. It is due, since it has its delivery."""
    client = ScriptedClient(ToolCall("a", "transfer_to_booker"), "Hello.", "Yes?")
    given = {"client": client, "store": store, "conversation": "d"}
    await FRONT.run("Hi", **given)
    run = await FRONT.run(LONG_TEXT, state=[LONG_TEXT], keep_agent=True, **given)
    run = await FRONT.fork(run, step=0, store=store)
    with trio.move_on_after(0.5):
        slow = ScriptedClient("Too late.", latency=60)
        await FRONT.continue_run(run, client=slow, on_cancel="release")
    client = ScriptedClient(*map(ToolCall, "bcd", ["try_booking", "sign", "await_ticket"]))
    run = await FRONT.continue_run(run.id, client=client, store=store)
    run = await FRONT.continue_run(run, client=client, tool_outputs={"c": "ok"}, human_input="Go")
    await store.deliver(run.id, "ticket", {"seat": 7})
    return run


async def play_in(url):
    async with open_store(url) as store:
        await play(store)
        await play_durable(store)


def main():
    FOLDER.mkdir(exist_ok=True)
    version = f"{_tables.FORMAT}.{journal.FORMAT}"
    document = json.loads(trio.run(play, MemoryStore()).to_json(requests=True))
    del document["stored"]  # so that it can be continued without that store
    text = json.dumps(document, ensure_ascii=False, separators=(",", ":"))
    (FOLDER / f"run-{journal.FORMAT}.json").write_text(text + "\n", "utf-8")

    text = trio.run(play_durable, MemoryStore()).to_json(requests=True)
    (FOLDER / f"durable-{journal.FORMAT}.json").write_text(text + "\n", "utf-8")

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
