"""What any release has stored, every later one must open and continue."""

import re
import typing

import pytest

from trio_agent import Run
from trio_agent._core import journal
from trio_agent.stores import open_store
from trio_agent.testing import ScriptedClient

from .scenes import connect
from .write_fixtures import AGENT, FOLDER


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


def test_the_fixture_of_this_format_holds_every_kind_of_entry():
    text = (FOLDER / f"run-{journal.FORMAT}.json").read_text("utf-8")
    kinds = {entry.__struct_config__.tag for entry in typing.get_args(journal.Entry)}
    assert kinds - set(re.findall(r'"type":"(\w+)"', text)) == set()
