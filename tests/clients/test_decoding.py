"""The codecs' readers, without a socket."""

import copy
import json
import typing

import pytest
from hypothesis import given, settings, strategies as st

from trio_agent import ModelError, ToolCall, Usage
from trio_agent.clients._calls import short_id
from trio_agent.clients._chat_reply import ChatReply
from trio_agent.clients._messages_reply import MessagesReply
from trio_agent.clients._phaseo import PhaseoReply
from trio_agent.clients._responses_reply import ResponsesReply
from trio_agent.clients._sse import EventParser

from .replies import CALLS, PROTOCOLS, TEXT, body, chat_delta, events
from .server import Collector, sse

READERS = {
    "chat": ChatReply,
    "responses": ResponsesReply,
    "messages": MessagesReply,
    "phaseo": PhaseoReply,
}
each_protocol = pytest.mark.parametrize("protocol", PROTOCOLS)


def decode(protocol, *chunks):
    sink, announced, parser = Collector(), [], EventParser()
    reply = READERS[protocol](sink, announced.append)
    for event in [event for chunk in chunks for event in parser.feed(chunk)] + parser.close():
        reply.read_event(*event)
    content = reply.finish()
    assert all(type(piece) is str for piece in sink.said + sink.thought)
    assert announced == content.calls[: len(announced)]
    return content, reply, sink, announced


def read(protocol, value):
    reply = READERS[protocol](None, None)
    reply.read_body(value)
    return reply.finish(), reply


@each_protocol
def test_a_stream_gives_the_same_reply_as_a_plain_body(protocol):
    content, reply, sink, announced = decode(protocol, sse(*events(protocol, calls=CALLS)))
    assert content == read(protocol, body(protocol, calls=CALLS))[0]
    assert ("".join(sink.said), "".join(sink.thought)) == (TEXT, "Hmm")
    assert tuple((call.id, call.name, call.input) for call in announced) == CALLS
    assert (reply.usage, reply.finish_reason) == (Usage(10, 5), "tool_calls")
    assert set(content.positions) == {"message", "reasoning", "call:0", "call:1"}


@each_protocol
@settings(derandomize=True, deadline=None, max_examples=60)
@given(data=st.data(), newline=st.sampled_from([b"\n", b"\r\n", b"\r"]))
def test_any_cutting_of_the_bytes_gives_the_same_reply(protocol, data, newline):
    plain = sse(*events(protocol, calls=CALLS))
    stream = (b"\xef\xbb\xbf" + plain.replace(b"\n\n", b"\n\n: ping\n\n")).replace(b"\n", newline)
    cuts = sorted(data.draw(st.lists(st.integers(0, len(stream)), max_size=40)))
    chunks = [stream[a:b] for a, b in zip([0, *cuts], [*cuts, len(stream)], strict=True)]
    assert decode(protocol, *chunks)[0] == decode(protocol, plain)[0]


@each_protocol
def test_an_emoji_survives_arriving_a_byte_at_a_time_with_crlf(protocol):
    stream = sse(*events(protocol)).replace(b"\n", b"\r\n")
    assert decode(protocol, *(bytes([byte]) for byte in stream))[0].text == TEXT


@each_protocol
def test_a_stream_cut_anywhere_before_its_last_event_is_an_error(protocol):
    stream = sse(*events(protocol, calls=CALLS)).rstrip()
    for length in range(0, len(stream), 7):
        with pytest.raises(ModelError) as caught:
            decode(protocol, stream[:length])
        assert caught.value.retryable


def places(value):
    for key in list(value) if isinstance(value, dict) else range(len(value)):
        yield value, key
        if isinstance(value[key], dict | list):
            yield from places(value[key])


ODD = [None, True, -1, 1.5, 10**30, "", "x", "error", [], [1], [{}], {}, {"type": []}]


@pytest.mark.parametrize("reader", READERS)
@pytest.mark.parametrize("streaming", [False, True])
def test_any_one_wrong_or_missing_value_raises_nothing_but_model_error(reader, streaming):
    protocol = reader if reader in PROTOCOLS else "responses"
    reply = json.loads(json.dumps((events if streaming else body)(protocol, calls=CALLS[:1])))
    refused = 0
    for parent, key in list(places(reply)):
        before = copy.copy(parent)
        for value in [*ODD, ...]:
            if value is ...:
                del parent[key]
            else:
                parent[key] = value
            try:
                decode(reader, sse(*reply)) if streaming else read(reader, copy.deepcopy(reply))
            except ModelError:
                refused += 1
        parent.clear()
        (parent.update if isinstance(parent, dict) else parent.extend)(before)
    assert refused > 20


@each_protocol
@settings(derandomize=True, deadline=None, max_examples=100)
@given(data=st.data())
def test_shuffled_and_damaged_streams_raise_nothing_but_model_error(protocol, data):
    *pool, last = events(protocol, calls=CALLS)
    stream = bytearray(sse(*data.draw(st.lists(st.sampled_from(pool), max_size=15)), last))
    for _ in range(data.draw(st.integers(0, 2))):
        stream[data.draw(st.integers(0, len(stream) - 1))] = data.draw(st.integers(0, 255))
    try:
        content = decode(protocol, bytes(stream))[0]
    except ModelError:
        return
    json.dumps([content.text, content.parts], ensure_ascii=False).encode()


@each_protocol
def test_a_call_is_announced_before_the_next_one_is_whole(protocol):
    announced = []
    reply = READERS[protocol](Collector(), announced.append)
    for name, data in EventParser().feed(sse(*events(protocol, calls=CALLS))):
        reply.read_event(name, data)
        if b"call_b" in data:
            break
    assert [call.id for call in announced] == ["call_a"]


def fragment(index=0, id=None, name=None, arguments=None):
    function = {"name": name, "arguments": arguments}
    return chat_delta(tool_calls=[{"index": index, "id": id, "function": function}])


@pytest.mark.parametrize(
    ("fragments", "ids"),
    [
        ([fragment(0, "a", "f", '{"n":1}'), fragment(0, "b", "f", '{"n":2}')], ["a", "b"]),
        ([fragment(None, "a", "f", '{"n":1}'), fragment(None, "b", "f", '{"n":2}')], ["a", "b"]),
        (
            [
                fragment(0, "a", "f", '{"n"'),
                fragment(0, "a new id for each fragment", arguments=":1}"),
                fragment(1, "b", "f", '{"n":2}'),
            ],
            ["a", "b"],
        ),
        (
            [fragment(0, "", "f", '{"n":1}'), fragment(0, "", "f", '{"n":2}')],
            [short_id("/0"), short_id("/1")],
        ),
        (
            [
                fragment(0, "a", "f"),
                fragment(1, "b", "f", '{"n":'),
                fragment(0, "a", "f", '{"n":1}'),
                fragment(1, arguments="2}"),
            ],
            ["a", "b"],
        ),
    ],
)
def test_streamed_calls_stay_apart_whatever_their_indexes(fragments, ids):
    content, _, _, announced = decode("chat", sse(*fragments, "[DONE]"))
    wanted = [ToolCall(ids[0], "f", '{"n":1}'), ToolCall(ids[1], "f", '{"n":2}')]
    assert content.calls == announced == wanted


def test_a_call_cut_off_by_the_token_limit_is_not_announced():
    stream = sse(fragment(0, "a", "f", "{}"), chat_delta("length"), "[DONE]")
    content, reply, _, announced = decode("chat", stream)
    assert (len(content.calls), announced, reply.finish_reason) == (1, [], "length")


def test_half_a_surrogate_pair_is_replaced():
    stream = b'data: {"choices":[{"delta":{"content":"a\\ud83d"}}]}\n\ndata: [DONE]\n\n'
    assert decode("chat", stream)[0].text == "a\ufffd"


def escaped(*events):
    return [f"data: {e if e == '[DONE]' else json.dumps(e)}\n\n".encode() for e in events]


@each_protocol
@pytest.mark.parametrize("between", [b"", b": ping\n\n", b"event: ping\ndata: {}\n\n"])
def test_a_surrogate_pair_split_between_deltas_is_one_character(protocol, between):
    stream = between.join(escaped(*events(protocol, "a\ud83c\udf0db")))
    content, _, sink, _ = decode(protocol, stream)
    assert (content.text, sink.said) == ("a🌍b", ["a🌍", "b"])


@settings(derandomize=True, deadline=None, max_examples=200)
@given(text=st.text('🌍😀\\"ud83c', min_size=1), data=st.data())
def test_text_reasoning_and_arguments_survive_any_cutting_in_utf_16(text, data):
    def pieces(text):
        units = text.encode("utf-16-le")
        cuts = sorted(data.draw(st.sets(st.sampled_from(range(0, len(units), 2)))) | {0})
        ends = zip(cuts, [*cuts[1:], None], strict=True)
        return [units[a:b].decode("utf-16-le", "surrogatepass") for a, b in ends]

    stream = escaped(
        *(chat_delta(reasoning=p, reasoning_details=[{"text": p}]) for p in pieces(text)),
        *(chat_delta(content=piece) for piece in pieces(text)),
        fragment(0, "a", "f"),
        *(fragment(arguments=p) for p in pieces(json.dumps({"t": text}, ensure_ascii=False))),
        "[DONE]",
    )
    content = decode("chat", *stream)[0]
    assert (content.reasoning, content.text, content.calls[0].input) == (text, text, {"t": text})
    assert content.parts[0]["reasoning_details"] == [{"text": text}]


def test_a_reply_that_failed_anthropics_schema_enforcement_is_discarded():
    value = {**body("messages", calls=CALLS), "stop_reason": "schema_enforcement_failed"}
    with pytest.raises(ModelError, match="schema_enforcement_failed") as caught:
        read("messages", value)
    assert caught.value.retryable


def test_a_streamed_compaction_keeps_its_encrypted_content():
    fields = {"content": "So far", "encrypted_content": "x"}
    stream = sse(
        {"type": "content_block_start", "content_block": {"type": "compaction", "content": None}},
        {"type": "content_block_delta", "delta": {"type": "compaction_delta", **fields}},
        {"type": "message_stop"},
    )
    assert decode("messages", stream)[0].parts == [{"type": "compaction", **fields}]


def test_of_the_failures_that_openai_lists_only_passing_ones_are_retried():
    from openai.types.responses import ResponseError

    retried = set()
    for code in typing.get_args(ResponseError.model_fields["code"].annotation):
        with pytest.raises(ModelError) as caught:
            read("responses", {"status": "failed", "error": {"code": code}})
        if caught.value.retryable:
            retried.add(code)
    assert retried == {"server_error", "rate_limit_exceeded", "vector_store_timeout"}


REFUSAL = {"type": "message", "content": [{"type": "refusal", "refusal": "No"}]}


@pytest.mark.parametrize(
    ("protocol", "changes", "reason"),
    [
        ("chat", {"choices": [{"message": {"refusal": "No"}, "finish_reason": "stop"}]}, "refusal"),
        ("chat", {"choices": [{"message": {}, "finish_reason": "model_length"}]}, "length"),
        ("chat", {"choices": [{"message": {}, "finish_reason": "repetition"}]}, "length"),
        ("chat", {"choices": [{"finish_reason": "content_filter"}]}, "content_filter"),
        ("chat", {"choices": [{"finish_reason": "content_filter: OTHER"}]}, "content_filter"),
        ("responses", {"output": [{"type": "function_call", "status": "incomplete"}]}, "length"),
        ("responses", {"output": [REFUSAL]}, "refusal"),
        ("responses", {"status": "incomplete"}, "length"),
        (
            "responses",
            {"status": "incomplete", "incomplete_details": {"reason": "content_filter"}},
            "content_filter",
        ),
        ("messages", {"stop_reason": "max_tokens"}, "length"),
        ("messages", {"stop_reason": "model_context_window_exceeded"}, "length"),
        ("messages", {"stop_reason": "refusal"}, "refusal"),
    ],
)
def test_an_answer_that_was_cut_short_says_why(protocol, changes, reason):
    assert read(protocol, {**body(protocol), **changes})[1].finish_reason == reason


@pytest.mark.parametrize("reason", ["abort", "function_call_filter: MALFORMED_FUNCTION_CALL"])
def test_a_model_that_broke_down_has_not_answered(reason):
    with pytest.raises(ModelError, match=reason) as caught:
        decode("chat", sse(chat_delta(content="Half"), chat_delta(reason), "[DONE]"))
    assert caught.value.retryable


BESIDE_TEXT = [
    chat_delta(content="b", reasoning="r"),
    chat_delta(content="b", reasoning_content=""),
    chat_delta(content="b", reasoning_details=[{"text": "r"}]),
    chat_delta(content="b", refusal="No"),
    chat_delta(content="b", extra_content={"google": {}}),
    chat_delta(content="b", tool_calls=[{"function": {"name": "f"}}]),
    chat_delta("length", content="b"),
    {**chat_delta(content="b"), "usage": {"prompt_tokens": 1}},
    {**chat_delta(content="b"), "x_groq": {"usage": {"prompt_tokens": 1}}},
    {**chat_delta(content="b"), "error": {"message": "Oops"}},
    {**chat_delta(content="b"), "object": "error"},
    {"choices": [{"delta": {"content": "b"}, "error": {"message": "Oops"}}]},
    {"choices": [{"delta": {"content": "b"}, "index": 1}]},
    chat_delta(content="b", function_call={"name": "f"}),
    chat_delta(content="b", annotations=[{"type": "url_citation", "url": "u"}]),
    chat_delta(content="b", executed_tools=[{"type": "search"}]),
]


@pytest.mark.parametrize("event", BESIDE_TEXT)
def test_what_comes_beside_a_piece_of_text_is_not_overlooked(event):
    def outcome(second):
        try:
            content, reply, *_ = decode("chat", sse(chat_delta(content="a"), second, "[DONE]"))
        except ModelError:
            return None
        return content, reply.usage, reply.finish_reason

    assert outcome(event) != outcome(chat_delta(content="b"))


def test_a_block_that_anthropic_marks_incomplete_is_dropped():
    stream = events("messages", calls=CALLS)
    stream[-3]["incomplete"] = True
    assert [call.id for call in decode("messages", sse(*stream))[0].calls] == ["call_a"]


def test_a_hosted_call_that_the_token_limit_cut_off_is_not_kept():
    value = {"content": [{"type": "server_tool_use", "id": "s"}], "stop_reason": "max_tokens"}
    assert read("messages", value)[0].parts == []


def test_a_stream_that_phaseo_translated_is_built_from_its_deltas():
    usage = {"input_tokens": 3, "output_tokens": 2, "pricing_breakdown": {"total_nanos": 2500}}
    call = {"type": "function_call", "call_id": "c", "name": "f"}
    stream = "".join(
        f"event: response.{name}\ndata: {json.dumps(data)}\n\n"
        for name, data in [
            ("reasoning.delta", {"delta": "Hmm", "output_index": 0}),
            ("output_text.delta", {"delta": "Hel", "output_index": 0}),
            ("output_text.delta", {"delta": "lo", "output_index": 0}),
            ("output_item.added", {"item": call, "output_index": 1}),
            ("function_call_arguments.delta", {"delta": '{"n":1}', "item_id": "c"}),
            ("completed", {"response": {"id": "G-1", "nativeResponseId": "n1", "provider": "p"}}),
            ("completed", {"response": {"usage": usage}}),
        ]
    )
    content, reply, _, _ = decode("phaseo", stream.encode())
    assert (content.text, content.reasoning) == ("Hello", "Hmm")
    assert content.calls == [ToolCall("c", "f", '{"n":1}')]
    assert (reply.request_id, reply.id, reply.provider) == ("G-1", "n1", "p")
    assert reply.usage == Usage(3, 2, cost=2.5e-6)


def test_phaseos_reasoning_is_not_text_and_its_cost_is_in_nanos():
    items = [
        {"type": kind, "content": [{"type": "output_text", "text": kind}]}
        for kind in ("reasoning", "message")
    ]
    value = {"output_items": items, "cost_nanos": 7e6, "cost_cents": 0, "meta": {"latency_ms": 9}}
    content, reply = read("phaseo", value)
    assert (content.text, content.reasoning) == ("message", "reasoning")
    assert (reply.usage.cost, reply.meta) == (0.007, {"latency_ms": 9})
