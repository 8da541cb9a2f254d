"""The coding agent and the researcher, as their users would meet them."""

import json
import runpy
import sys
from pathlib import Path

import pytest
import trio

from tests.clients.server import serve, sse, whole
from trio_agent import ToolCall
from trio_agent.stores import MemoryStore
from trio_agent.testing import ScriptedClient

EXAMPLES = Path(__file__).parents[2] / "docs" / "examples"


@pytest.fixture
def project(tmp_path):
    (tmp_path / "outside.txt").write_text("private")
    (folder := tmp_path / "project").mkdir()
    (folder / "link.txt").symlink_to(tmp_path / "outside.txt")
    (folder / "a.txt").write_bytes(b"one\r\ntwo\r\n")
    return folder.resolve()


async def code(folder, name, answer="y", **arguments):
    work = runpy.run_path(EXAMPLES / "coding_agent.py")["work"]
    client = ScriptedClient(ToolCall("1", name, arguments), "done")
    run = await work("go", lambda _: answer, client=client, deps=folder, store=MemoryStore())
    return run.messages[2].text


async def test_the_coding_agents_files_are_confined_to_its_folder(project):
    for path in ("../outside.txt", "link.txt", str(project.parent / "outside.txt")):
        assert "is outside" in await code(project, "read", path=path)
        assert "is outside" in await code(project, "edit", path=path, old="private", new="x")
    assert "is outside" in await code(project, "edit", path="../new.txt", old="", new="x")


async def test_an_edit_changes_only_what_was_approved(project):
    (file := project / "a.txt").chmod(0o750)
    assert "leave it" in await code(project, "edit", "leave it", path="a.txt", old="one", new="1")
    assert "2 times" in await code(project, "edit", path="a.txt", old="o", new="0")
    assert "exists" in await code(project, "edit", path="a.txt", old="", new="gone")
    await code(project, "edit", path="a.txt", old="two", new="2")
    assert (file.read_bytes(), file.stat().st_mode & 0o777) == (b"one\r\n2\r\n", 0o750)


async def test_a_command_is_shown_as_it_is_and_runs_only_if_approved(project, capsys):
    await code(project, "shell", "", command="touch made # \x1b[2K\rls")
    assert r"$ touch made # \x1b[2K\rls" in capsys.readouterr().out
    assert not (project / "made").exists()
    told = await code(project, "shell", command="seq 100000; exit 3")
    assert told.startswith("[The first 558,895 bytes were cut]")
    assert told.endswith("100000\n\n[Exit status 3]")


def chat_model(decide):
    """A Chat Completions server's reply: the last result if there is one, or else a call."""

    async def reply(_stream, received):
        body = received.json
        message, reason = {"content": f"Saw {body['messages'][-1]['content']}"}, "stop"
        if body["messages"][-1]["role"] != "tool":
            name, arguments = decide(body["tools"][0]["function"]["name"])
            function = {"name": name, "arguments": json.dumps(arguments)}
            call = {"index": 0, "id": "c", "type": "function", "function": function}
            message, reason = {"tool_calls": [call]}, "tool_calls"
        choice = {"index": 0, "message": message, "delta": message, "finish_reason": reason}
        if body.get("stream"):
            events = sse({"choices": [choice]}, "[DONE]")
            return whole(events, headers={"content-type": "text/event-stream"})
        return whole({"choices": [choice]})

    return reply


async def run_example(name, decide, *arguments, typed=b""):
    async with serve(chat_model(decide)) as server:
        command = [sys.executable, EXAMPLES / name, "--model", "chat:m", "--base-url", server.url]
        done = await trio.run_process([*command, *arguments], stdin=typed, capture_stdout=True)
    return done.stdout.decode()


async def test_the_coding_agent_talks_to_a_model_and_asks_at_the_terminal(project):
    call = "shell", {"command": "cat a.txt"}
    arguments = "--folder", project, "Look."
    assert "Saw one" in await run_example(
        "coding_agent.py", lambda _: call, *arguments, typed=b"y\n"
    )


async def test_the_researcher_cites_notes_from_inside_its_folder(project):
    def decide(offered):
        return offered, {"input": "Look."} if offered == "investigate" else {"words": "two private"}

    said = await run_example("researcher.py", decide, "--folder", project, "What is two?")
    assert said == 'Saw Saw ["a.txt:2: two"]\n'
