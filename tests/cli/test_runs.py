import json
import re
import subprocess
from importlib.metadata import version
from pathlib import Path

import pytest
import trio

from trio_agent import Run
from trio_agent.integrations.trace import render_trace
from trio_agent.stores import open_store

from ..stores.conftest import DATABASES, new_url, postgres  # noqa: F401
from ..stores.postgres import PASSWORD
from .conftest import COMMAND, Outcome, call, done


@pytest.fixture(params=DATABASES)
def store(request):
    return "--store", new_url(request)


@pytest.fixture
def resume(cli, model, store):
    return lambda run, *args, agent="app:agent": cli(
        "resume", run, agent, *store, *model.args, *args
    )


def test_runs_are_listed_newest_first_and_can_be_filtered(cli, store, stored):
    old, new = stored(["ok"]), stored([call("refund", amount=5)])
    rows = [line.split()[:3] for line in cli("runs", *store).out.splitlines()[1:]]
    assert rows == [[new, "shop", "waiting_for_human"], [old, "shop", "completed"]]
    found = json.loads(cli("runs", *store, "--json", "--status", "completed").out)
    assert [(run["id"], run["status"]) for run in found] == [(old, "completed")]
    assert cli("runs", *store, "--agent", "other").out == "No runs.\n"


def test_show_gives_the_conversation_and_what_the_run_waits_for(cli, store, stored):
    run = stored([call("count")], ["Paying.", call("refund", "c2", amount=5)])
    assert cli("show", run, *store).out.replace(run, "RUN").splitlines() == [
        "RUN of shop: waiting_for_human, 2 steps",
        *("", "user", "  go"),
        *("", "assistant", "  → count [c1] {}"),
        *("", "count [c1]", "  1"),
        *("", "assistant", "  Paying.", '  → refund [c2] {"amount": 5}'),
        *("", "refund [c2] needs approval", "  {", '    "note": "",', '    "amount": 5', "  }"),
    ]


async def load(url, run_id):
    async with open_store(url) as store:
        return await store.load(run_id)


def test_trace_writes_the_page_of_the_run_and_may_replace_an_earlier_one(cli, store, stored):
    for run in stored(["one"]), stored(["two"]):
        assert cli("trace", run, *store, "--output", "t.html").status == 0
        page = render_trace(trio.run(load, store[1], run))
        assert Path("t.html").read_text(encoding="utf-8") == page


def test_resume_takes_every_kind_of_decision_and_leaves_the_rest_waiting(
    cli, store, stored, resume, model
):
    run = stored([*(call("refund", f"r{n}", amount=n) for n in range(3)), call("weigh", "w")])
    first = resume(run, "--approve", "r0", "--edit", "r1", '{"amount": 9}', "--by", "manager")
    assert (first.status, done()) == (0, ["refund 0", "refund 9"])
    assert "weigh [w] needs its result" in first.out

    model.replies.append(["All done."])
    last = resume(run, "--reject", "r2", "--reason", "no", "--result", "w", "3", "--message", "ta")
    assert last.out.endswith(f"All done.\n\n{run}: completed, 2 steps\n")
    told = [message["content"] for message in model.requests[-1][-3:]]
    assert told == ["Error: The call was rejected: no", "3", "ta"]
    assert '"by": "manager"' in cli("show", run, *store, "--json").out


def test_a_failed_call_runs_again_only_when_asked(stored, resume):
    run = stored([call("echo", text="boom", then="raise")])
    assert "echo [c1] was interrupted" in resume(run).out
    assert "RuntimeError: boom" in resume(run, "--rerun", "c1").complaint


def test_a_reply_under_review_is_not_accepted_without_saying_so(stored, resume):
    run = stored(["ok"], agent="app:reviewed")
    assert "none was given" in resume(run, agent="app:reviewed").complaint
    assert "not waiting" in resume(run, "--approve", "c1", agent="app:reviewed").complaint
    assert "completed" in resume(run, "--accept", agent="app:reviewed").out


def test_a_review_is_shown_with_its_id_and_decided_by_it(cli, store, stored, resume, model):
    run = stored(["draft"], agent="app:reviewed")
    [first] = re.findall(r"The reply \[(.*)\] needs a review", cli("show", run, *store).out)
    model.replies.append(["better"])
    out = resume(run, "--reject", first, "--reason", "rude", agent="app:reviewed").out
    assert "rude" in model.requests[-1][-1]["content"]
    [second] = re.findall(r"The reply \[(.*)\] needs a review: Look first\n  better", out)
    assert "completed" in resume(run, "--approve", second, agent="app:reviewed").out


def test_a_waiting_run_goes_on_once_it_has_its_delivery(cli, store, stored, resume, model):
    run = stored([call("book", nap=0)])
    assert "ticket [c1/ticket] waits for a delivery" in cli("show", run, *store).out
    assert resume(run).out.endswith(f"{run}: waiting, 1 step\n")

    assert "not JSON" in cli("deliver", run, "ticket", "T-1", *store).complaint
    assert "no run 'other'" in cli("deliver", "other", "ticket", *store).complaint
    assert cli("deliver", run, "ticket", '"T-1"', *store).status == 0
    assert "the first stands" in cli("deliver", run, "ticket", '"T-2"', *store).complaint
    assert cli("runs", *store).out.split()[4] == "DUE"
    model.replies.append(["Booked."])
    assert "for ticket is over" in resume(run).out
    assert (model.requests[-1][-1]["content"], done()) == ("T-1", ["held"])
    assert "completed" in cli("cancel", run, *store).complaint


def test_a_run_with_nothing_to_undo_is_cancelled_at_once(cli, store, stored):
    run = stored([call("refund", amount=5)])
    result = cli("cancel", run, *store, "--reason", "fraud")
    assert (result.status, result.out) == (0, f"{run}: cancelled (fraud), 1 step\n")


def test_resume_does_the_undos_of_a_cancelled_run(cli, store, stored, resume):
    run = stored([call("book", pay=True)])
    assert "The request is saved" in cli("cancel", run, *store).out
    result = resume(run)
    assert (result.status, done()) == (0, ["held", "released"])
    assert "↳ undo_hold" in result.out
    assert "  ↳ hold [hold:1] completed, then undone" in cli("show", run, *store).out


def test_a_wrong_decision_is_one_line_and_changes_nothing(cli, store, stored, resume):
    run = stored([call("refund", amount=5)])
    before = cli("show", run, *store, "--json").out
    for args, expected in [
        (("--approve", "c9"), "those that are: ['c1']"),
        (("--edit", "c1", "{amount: 1}"), "--edit c1: that is not JSON"),
        (("--edit", "c1", '{"amount": "1"}'), "amount"),
        (("--edit", "c1", "{}", "--edit", "c1", "{}"), "two decisions"),
        (("--approve", "c1", "--reject", "c1"), "two decisions"),
        (("--approve", "c1", "--reason", "no"), "--reason goes with --reject"),
        (("--accept",), "no reply under review"),
        (("--result", "c1", "1"), "pending as 'approval'"),
    ]:
        assert expected in resume(run, *args).complaint
    assert "belongs to agent 'shop'" in resume(run, "--approve", "c1", agent="app:boss").complaint
    assert (cli("show", run, *store, "--json").out, done()) == (before, [])


def test_a_chat_keeps_its_turns_as_one_conversation(cli, store, chat):
    assert chat("first\nsecond\n", ["One."], ["Two."], args=store).status == 0
    last, _ = json.loads(cli("runs", *store, "--json").out)
    run = Run.from_json(cli("show", last["id"], *store, "--json").out)
    assert [message.text for message in run.messages] == ["first", "One.", "second", "Two."]


@pytest.mark.server
@pytest.mark.parametrize("store", ["postgres"], indirect=True)
def test_trouble_with_postgres_is_one_line_without_the_password(store):
    _, url = store

    def complaint(*args):
        result = subprocess.run([COMMAND, *args], input="", capture_output=True, text=True)
        assert PASSWORD not in result.stderr
        return Outcome(result.returncode, result.stdout, result.stderr).complaint

    assert "no trio-agent store" in complaint("runs", "--store", url)
    assert "does not exist" in complaint("runs", "--store", url + "missing")
    assert "authentication" in complaint("runs", "--store", url.replace(PASSWORD, PASSWORD + "x"))
    assert "unrecognized" in complaint("runs", "--store", "sqlite:///runs.db", url)
    assert "invalid choice" in complaint("--store", url, "runs")


def test_the_version_is_that_of_the_package(cli):
    outcome = cli("--version")
    assert (outcome.status, outcome.out) == (0, f"trio-agent {version('trio-agent')}\n")
