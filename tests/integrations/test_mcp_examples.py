"""The coding agent and the researcher, as their users would meet them."""

import json
import sys
from pathlib import Path

import pytest
import trio

from tests.clients.server import serve, sse, whole

EXAMPLES = Path(__file__).parents[2] / "docs" / "examples"


@pytest.fixture
def project(tmp_path):
    (tmp_path / "outside.txt").write_text("private")
    (folder := tmp_path / "project").mkdir()
    (folder / "link.txt").symlink_to(tmp_path / "outside.txt")
    (folder / "a.txt").write_bytes(b"one\r\ntwo\r\n")
    return folder.resolve()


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


@pytest.mark.slow
async def test_the_researcher_cites_notes_from_inside_its_folder(project):
    def decide(offered):
        return offered, {"input": "Look."} if offered == "investigate" else {"words": "two private"}

    said = await run_example("researcher.py", decide, "--folder", project, "What is two?")
    assert said == 'Saw Saw ["a.txt:2: two"]\n'
