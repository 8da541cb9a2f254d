import functools
import json
from pathlib import Path

import pytest
import trio

from trio_agent import (
    ContextWindowError,
    Image,
    ModelError,
    ModelRequest,
    ModelResponse,
    Native,
    ToolArgumentsDeltaEvent,
    ToolCall,
    Usage,
    create_agent,
    tool,
)
from trio_agent.clients import open_client
from trio_agent.testing import (
    Reasoning,
    RecordingClient,
    ReplayClient,
    ScriptedClient,
    Streamed,
    run_seeded,
)


@tool(read_only=True)
async def echo(text: str):
    return text


AGENT = create_agent(id="a", instructions="Be brief.", tools=[echo], max_steps=1000)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "recordings" / "run.json"


async def streamed(client, input="hi", **options):
    async with AGENT.stream(input, client=client, **options) as stream:
        return [event async for event in stream.events()]


@pytest.mark.parametrize("eager", [False, True])
def test_a_replay_gives_the_same_events(path, eager):
    real = ScriptedClient(
        ModelError("busy", status=429, retryable=True, retry_after=7),
        Streamed(
            Reasoning("hm"), "é", "h", ToolCall("1", "echo", {"text": "x"}), usage=Usage(3, 4)
        ),
        ModelResponse(tool_calls=[ToolCall("2", "echo")], native=Native("p", ({"a": 1},))),
        "done",
    )
    input = ["look", Image(b"\x89PNG", "image/png")]
    with RecordingClient(real, path) as client:
        recorded = run_seeded(lambda: streamed(client, input, eager_tools=eager))
    replay = ReplayClient(path)
    assert replay.unused == 4
    assert run_seeded(lambda: streamed(replay, input, eager_tools=eager)) == recorded
    assert replay.unused == 0


async def test_a_real_clients_traffic_is_replayed_with_no_server(path, nursery):
    call = {
        "id": "c",
        "type": "function",
        "function": {"name": "echo", "arguments": '{"text":"x"}'},
    }
    messages = [{"tool_calls": [call], "reasoning_content": "hm"}, {"content": "done"}]

    async def serve(stream):
        received = b""
        while not received.endswith(b"}"):
            received += await stream.receive_some()
        body = json.dumps({"choices": [{"message": messages.pop(0), "finish_reason": "stop"}]})
        head = "HTTP/1.1 200 OK\r\nconnection: close\r\ncontent-type: application/json"
        await stream.send_all(f"{head}\r\ncontent-length: {len(body)}\r\n\r\n{body}".encode())

    [listener] = await nursery.start(functools.partial(trio.serve_tcp, serve, 0, host="127.0.0.1"))
    url = f"http://127.0.0.1:{listener.socket.getsockname()[1]}/v1"
    async with open_client("chat:m", base_url=url, api_key="sk-0123456789") as real:
        with RecordingClient(real, path) as client:
            recorded = await AGENT.run("hi", client=client)
    replayed = await AGENT.run("hi", client=ReplayClient(path))
    assert (replayed.output, replayed.messages) == ("done", recorded.messages)
    assert replayed.steps == recorded.steps
    assert "sk-0123456789" not in path.read_text()


async def test_concurrent_runs_are_matched_by_their_requests(path):
    with RecordingClient(ScriptedClient("one", "two"), path) as client:
        await AGENT.run("1", client=client)
        await AGENT.run("2", client=client)
    replay = ReplayClient(path)
    assert [(await AGENT.run(text, client=replay)).output for text in "21"] == ["two", "one"]
    with pytest.raises(ModelError, match="no more requests"):
        await AGENT.run("1", client=replay)


async def test_a_request_that_no_longer_matches_shows_the_difference(path):
    with RecordingClient(ScriptedClient("done"), path) as client:
        await AGENT.run("hi", client=client)
    with pytest.raises(ModelError, match=r'\n- +"instructions": "Be brief.",\n\+ .*"Be kind."'):
        await AGENT.run("hi", client=ReplayClient(path), instructions="Be kind.")


async def test_no_key_reaches_the_file_by_any_route(path, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", key := "sk-0123456789")
    other = 'pass"word'
    real = ScriptedClient(
        ModelError(f"bad key {key}", retryable=True, retry_after=0, diagnostics={key: key}),
        Streamed("sk-012", "3456789", ToolCall("1", "echo", {"text": other})),
        "done",
    )
    with RecordingClient(real, path, secrets=[other]) as client:
        await streamed(client, f"my key is {key}")
    text = path.read_text()
    assert "my key is [redacted]" in text
    assert [part for part in ("sk-012", "3456789", "word") if part in text] == []
    events = await streamed(ReplayClient(path, secrets=[other]), f"my key is {key}")
    assert events[-1].run.output == "done"


async def test_errors_and_cancellations_are_replayed(path, autojump_clock):
    async def both(client):
        with pytest.raises(ContextWindowError, match="too long"):
            await client.generate(ModelRequest(), None)
        with pytest.raises(trio.TooSlowError), trio.fail_after(1):
            await client.generate(ModelRequest(), None)

    real = ScriptedClient(ContextWindowError("too long"), Streamed(60, "late"))
    with RecordingClient(real, path) as client:
        await both(client)
    await both(ReplayClient(path))


async def test_the_file_holds_each_message_and_setting_once(path):
    calls = [ToolCall(str(n), "echo", {"text": f"text {n}."}) for n in range(50)]
    with RecordingClient(ScriptedClient(*calls, "done"), path) as client:
        await AGENT.run("the input", client=client)
    text = path.read_text()
    assert (text.count("the input"), text.count("Be brief."), text.count("text 0.")) == (1, 1, 3)


async def test_a_recorder_that_would_lose_its_work_and_a_damaged_file_are_refused(path):
    with pytest.raises(RuntimeError, match="`with` block"):
        await RecordingClient(ScriptedClient("a"), path).generate(ModelRequest(), None)
    with RecordingClient(ScriptedClient(), path):
        path.write_text("{}")
    assert path.read_text() == "{}"
    with pytest.raises(ValueError, match="not a recording"):
        ReplayClient(path)


def test_a_recording_from_the_first_release_still_replays():
    client = ReplayClient(Path(__file__).with_name("recording-0.1.0.json"))
    events = run_seeded(streamed, client, ["look", Image(b"\x89PNG", "image/png")])
    assert (events[-1].run.output, events[-1].run.usage, client.unused) == ("done", Usage(3, 4), 0)


def test_extra_body_is_neither_recorded_nor_compared(path):
    with RecordingClient(ScriptedClient("done"), path) as client:
        AGENT.run_sync("hi", client=client, extra_body={"token": "hunter2"})
    assert "hunter2" not in path.read_text()
    assert AGENT.run_sync("hi", client=ReplayClient(path), extra_body={"token": ""}).text == "done"


def test_arguments_are_streamed_in_pieces_and_a_secret_in_them_is_not_recorded(path):
    call = ToolCall("1", "echo", {"text": "a secret that spans several pieces"})
    with RecordingClient(
        ScriptedClient(call, "done"), path, secrets=[call.input["text"]]
    ) as client:
        events = run_seeded(streamed, client)
    deltas = [event.delta for event in events if isinstance(event, ToolArgumentsDeltaEvent)]
    assert (len(deltas), "".join(deltas)) == (3, call.arguments)
    assert "several" not in path.read_text()
    assert "secret" not in path.read_text()
