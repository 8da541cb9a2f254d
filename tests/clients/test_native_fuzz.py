"""No reply from Gemini or Bedrock, however odd, raises anything but a `ModelError`."""

import contextlib
import json

import pytest

from trio_agent import Message, ModelError, ModelRequest
from trio_agent.clients._converse import ConverseCodec
from trio_agent.clients._converse_reply import EventStream
from trio_agent.clients._endpoint import locate
from trio_agent.clients._gemini import GeminiCodec
from trio_agent.clients._providers import PROVIDERS
from trio_agent.clients._reply import native

from .native import converse, delta, frames, gemini, start
from .server import HELLO, Collector
from .test_converse import BLOCKS, EVENTS
from .test_gemini import CALLS, add

SEGMENT = {"startIndex": 0, "endIndex": 1, "text": "a"}
GEMINI = gemini(
    *CALLS,
    {"text": "a"},
    {"toolCall": {"id": "h", "toolType": "URL_CONTEXT"}},
    {"toolResponse": {"id": "h", "response": {}}},
    groundingMetadata={
        "webSearchQueries": ["q"],
        "groundingChunks": [{"web": {"uri": "u"}}],
        "groundingSupports": [{"segment": SEGMENT, "groundingChunkIndices": [0]}],
    },
    citationMetadata={"citationSources": [{"uri": "u"}]},
)
HOSTED = {"toolUseId": "h", "name": "n", "type": "server_tool_use"}
CITATION = {"location": {"web": {"url": "u"}}, "sourceContent": [{"text": "q"}]}
CONVERSE = converse(
    *BLOCKS,
    {"toolUse": HOSTED},
    {"toolResult": {"toolUseId": "h", "content": []}},
    {"citationsContent": {"content": [{"text": "a"}], "citations": [CITATION]}},
)
STREAM = [
    start(7, toolUse=HOSTED),
    start(8, toolResult={"toolUseId": "h"}),
    delta(8, toolResult=[{"text": "a"}]),
    delta(9, citation=CITATION),
    *EVENTS,
]


def variants(value):
    """Yield copies of `value` with one place changed to each other JSON type."""
    yield from (None, 1, "x", [], [1], {}, {"x": None})
    if isinstance(value, dict):
        for key, item in value.items():
            yield from ({**value, key: other} for other in variants(item))
    elif isinstance(value, list):
        for at, item in enumerate(value):
            yield from ([*value[:at], other, *value[at + 1 :]] for other in variants(item))


def streams():
    for at, (name, event) in enumerate(STREAM):
        yield from ([*STREAM[:at], (name, other), *STREAM[at + 1 :]] for other in variants(event))


@pytest.mark.parametrize(
    ("provider", "codec_type", "replies"),
    [
        ("gemini", GeminiCodec, lambda: filter(None, variants(GEMINI))),
        ("bedrock", ConverseCodec, lambda: filter(None, variants(CONVERSE))),
        ("bedrock", ConverseCodec, lambda: map(tuple, streams())),
    ],
    ids=["gemini", "converse", "converse stream"],
)
def test_a_reply_with_any_wrong_type_is_refused_or_can_be_sent_back(provider, codec_type, replies):
    codec, accepted = codec_type(locate(PROVIDERS[provider], None), {}, True), 0
    for value in replies():
        reply = codec.reply(HELLO, "m", Collector())
        try:
            if isinstance(value, dict):
                reply.read_body(value)
            for name, event in value if isinstance(value, tuple) else ():
                reply.read_event(name.encode(), json.dumps(event).encode())
            content = reply.finish()
        except ModelError:
            continue
        own = native(codec.origin, content)
        turn = Message("assistant", content.text, content.calls, native=own)
        assert json.loads(codec.body(ModelRequest(messages=[turn], tools=[add]), "m", False))
        accepted += 1
    assert accepted > 100


def test_a_frame_with_any_damaged_byte_gives_no_event():
    (frame,) = frames(delta(0, text="abc"))
    for at in range(len(frame)):
        with contextlib.suppress(ModelError):
            damaged = frame[:at] + bytes([frame[at] ^ 0x10]) + frame[at + 1 :]
            assert list(EventStream().feed(damaged)) == []
