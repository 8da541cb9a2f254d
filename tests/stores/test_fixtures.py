"""What any release has stored, every later one must open and continue."""

import json
import math
import re
import typing

import pytest

from trio_agent import Run
from trio_agent._core import journal
from trio_agent.stores import Commit, MemoryStore, open_store
from trio_agent.testing import ScriptedClient

from .scenes import connect
from .write_fixtures import AGENT, FOLDER, FRONT, LONG_TEXT


async def check_and_finish(run, store=None):
    assert (run.id, run.active_agent_id, run.conversation) == ("two", "billing", "c")
    assert (run.state, run.metadata) == ({"seen": "a\0b"}, {"team": "é"})
    assert run.usage.total_tokens == 12
    assert run.messages[0].attachments[0].data == b"\x89PNG"
    assert [each.text for each in run.messages[:6]] == [
        "Hi", "Hello.", "Pay, please", "", '{"total":12}', "signed",
    ]  # fmt: skip
    [pending] = run.pause.pending_tool_calls
    client = ScriptedClient("Paid.", "All done.")
    run = await AGENT.continue_run(run, client=client, store=store, approvals=[pending.call.id])
    assert client.requests[0].messages[-1].text == '{"amount":12}'
    assert run.output == "All done."


@pytest.mark.parametrize("path", sorted(FOLDER.glob("run-*.json")), ids=lambda path: path.name)
async def test_a_released_json_run_can_be_continued(path):
    await check_and_finish(Run.from_json(path.read_bytes()))


def dumps(kind, *marks):
    paths = sorted(FOLDER.glob(f"{kind}-*.sql"))
    assert paths
    return [pytest.param(kind, path, marks=marks, id=path.name) for path in paths]


@pytest.mark.parametrize(
    ("url", "path"), dumps("sqlite") + dumps("postgres", pytest.mark.server), indirect=["url"]
)
async def test_a_released_database_can_be_listed_and_continued(url, path):
    with connect(url) as connection:
        getattr(connection, "executescript", connection.execute)(path.read_text("utf-8"))
    async with open_store(url) as store:
        [summary] = await store.list(status="waiting_for_human", metadata={"team": "é"})
        await check_and_finish(await store.load(summary.id), store)
        await AGENT.run("Thanks", client=ScriptedClient("Welcome."), store=store, conversation="c")
        assert len(await store.list(status="completed", agent_id="desk")) == 3
        if not path.stem.endswith("-1.1"):
            [summary] = await store.list(due_by=math.inf)
            await finish_durable(await store.load(summary.id), store)


async def finish_durable(run, store):
    assert (run.status, run.state) == ("waiting", [LONG_TEXT, "tried"])
    assert run.steps[-1].request.instructions == LONG_TEXT
    assert run.steps[0].tool_results[0].calls[0].undo.outcome == "completed"
    client = ScriptedClient("Booked.")
    run = await FRONT.continue_run(run, client=client, store=store)
    assert (run.output, client.requests[0].messages[-1].text) == ("Booked.", '{"seat":7}')


@pytest.mark.parametrize("path", sorted(FOLDER.glob("durable-*.json")), ids=lambda path: path.name)
async def test_a_released_durable_run_can_be_continued(path):
    store, client = MemoryStore(), ScriptedClient()
    run = Run.from_json(path.read_bytes())
    entries = [json.dumps(each).encode() for each in json.loads(path.read_bytes())["journal"]]
    await store.commit(Commit(run.id, "owner", 0, entries, run.status))
    assert await FRONT.continue_run(run.id, client=client, store=store) == run  # it is not due yet
    await store.deliver(run.id, "ticket", {"seat": 7})
    await finish_durable(run, store)


def test_the_fixtures_hold_every_kind_of_entry():
    text = "".join(path.read_text("utf-8") for path in FOLDER.glob(f"*-{journal.FORMAT}.json"))
    kinds = {entry.__struct_config__.tag for entry in typing.get_args(journal.Entry)}
    assert kinds - set(re.findall(r'"type":"(\w+)"', text)) == {"input_refused"}
    assert '"type":"input_refused"' in (FOLDER / "run-1.json").read_text("utf-8")
