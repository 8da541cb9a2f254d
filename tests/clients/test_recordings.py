"""Real providers' recorded traffic, replayed over a socket."""

import json
from collections import defaultdict

import attrs
import pytest

from trio_agent import Message, ModelError, Native
from trio_agent.clients._providers import PROVIDERS

from .server import HELLO, Collector, connected, whole

pytestmark = pytest.mark.corpus
PROTOCOLS = {"chat": 140, "responses": 84, "messages": 66}


def recordings(corpus, protocol):
    paths = sorted((corpus / "wire" / protocol).glob("*.json"))
    assert len(paths) >= PROTOCOLS[protocol]
    return {path.stem: json.loads(path.read_bytes()) for path in paths}


def replay(recording):
    return whole(recording["body"], recording["status"], recording["headers"])


async def outcome(client, recording):
    sink, announced = Collector(), []
    request = attrs.evolve(HELLO, on_tool_call=announced.append)
    try:
        response = await client.generate(request, sink if recording["stream"] else None)
    except ModelError as error:
        return {"error_status": error.status, "error": str(error)}
    if recording["stream"]:
        assert "".join(sink.said) == response.text
        assert "".join(sink.thought) == response.reasoning
        assert tuple(announced) == response.tool_calls
    wanted = recording["expected"].get("tool_calls") or []
    invented = {number for number, call in enumerate(wanted) if not call["id"]}
    return {
        "text": response.text,
        "tool_calls": [
            {
                "id": "" if number in invented else call.id,
                "name": call.name,
                "arguments": call.input,
            }
            for number, call in enumerate(response.tool_calls)
        ],
        "input_tokens": response.usage.input_tokens,
        "output_tokens": response.usage.output_tokens,
    }


@pytest.mark.parametrize("protocol", PROTOCOLS)
async def test_every_recording_gives_its_expected_values(corpus, protocol):
    async with connected(f"{protocol}:m") as (client, server):
        for name, recording in recordings(corpus, protocol).items():
            server.replies = [replay(recording)]
            got, expected = await outcome(client, recording), recording["expected"]
            if expected.get("text", "").startswith("<think>"):
                expected["text"] = expected["text"].partition("</think>")[2].lstrip()
            assert {key: got.get(key) for key in expected} == expected, (name, got)


@pytest.mark.parametrize("protocol", ["responses", "messages"])
async def test_recorded_hosted_calls_and_citations_are_read(corpus, protocol):
    names, cited = set(), []
    async with connected(f"{protocol}:m") as (client, server):
        for recording in recordings(corpus, protocol).values():
            if "error_status" not in recording["expected"]:
                server.replies = [replay(recording)]
                reply = await client.generate(HELLO, Collector() if recording["stream"] else None)
                names |= {call.name for call in reply.hosted_calls if call.id and call.input}
                cited += [(c, reply.text[c.start : c.end]) for c in reply.citations if c.url]
    assert "web_search" in names
    assert len(names) > 1
    assert cited
    # OpenAI's range covers the link that it writes, and Anthropic's the passage before it.
    assert all(each.url in text if protocol == "responses" else text for each, text in cited)


def essentials(protocol, history):
    """What the assistant turns of a request say that a provider checks: calls and reasoning."""
    if protocol == "messages":
        turns = [turn["content"] for turn in history if turn["role"] == "assistant"]
        history = [block for turn in turns if isinstance(turn, list) for block in turn]
    elif protocol == "chat":
        history = [part for turn in history for part in (turn, *(turn.get("tool_calls") or ()))]
    for part in history:
        kind = part.get("type")
        if kind == "function":
            function = part["function"]
            yield part["id"], function["name"], json.loads(function["arguments"] or "{}")
        elif kind == "function_call":
            yield part["call_id"], part["name"], json.loads(part["arguments"])
        elif kind in ("tool_use", "server_tool_use"):
            yield part["id"], part["name"], part["input"]
        elif kind == "thinking":
            yield part["signature"], part["thinking"]
        elif kind == "redacted_thinking":
            yield (part["data"],)
        elif kind == "reasoning":
            yield (part["id"],)
        elif part.get("reasoning_content"):
            yield (part["reasoning_content"],)
        for detail in part.get("reasoning_details") or ():
            yield detail.get("signature") or detail.get("data"), detail.get("text")


@pytest.mark.parametrize(("protocol", "least"), [("chat", 15), ("responses", 15), ("messages", 12)])
async def test_a_reply_goes_back_as_the_next_recorded_request_sent_it(corpus, protocol, least):
    field = "input" if protocol == "responses" else "messages"
    conversations = defaultdict(dict)
    for name, recording in recordings(corpus, protocol).items():
        provider, cassette, index, _ = name.split("-", 3)
        conversations[provider, cassette][int(index)] = recording
    compared = 0
    for (provider, cassette), turns in conversations.items():
        name = provider if provider in PROVIDERS else protocol
        for index, first in turns.items():
            second = turns.get(index + 1)
            if not second or "error_status" in first["expected"]:
                continue
            recorded = second["request"][field]
            async with connected(f"{name}:m", replay(first), protocol=protocol) as (client, server):
                reply = await client.generate(HELLO, Collector() if first["stream"] else None)
                saved = Native(**json.loads(json.dumps(attrs.asdict(reply.native))))
                turn = Message("assistant", reply.text, reply.tool_calls, native=saved)
                await client.generate(attrs.evolve(HELLO, messages=[*HELLO.messages, turn]))
            ours = list(essentials(protocol, server.requests[1].json[field]))
            # Whatever the recorded client sent back of this reply, we must have sent the same.
            theirs = [
                fact
                for fact in essentials(protocol, recorded if isinstance(recorded, list) else [])
                if fact[0] and json.dumps(fact[0])[1:-1] in first["body"]
                if json.dumps(fact[0])[1:-1] not in json.dumps(first["request"])
            ]
            assert [fact for fact in ours if fact in theirs] == theirs, (provider, cassette, index)
            compared += bool(theirs)
    assert compared >= least
