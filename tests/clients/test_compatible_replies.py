"""Replies in the dialects of compatible servers. No call is dropped or run twice."""

import json
import re
from unittest import mock

import attrs
import pytest
from hypothesis import given, settings, strategies as st

from trio_agent import Citation, HostedCall, Message, ModelError, ToolCall, create_agent, tool
from trio_agent.clients._calls import Arguments
from trio_agent.clients._text_filters import AnswerFilter

from .replies import CALLS, PROTOCOLS, body, chat_delta, events
from .sending import mocked
from .server import HELLO, Collector

each_protocol = pytest.mark.parametrize("protocol", PROTOCOLS)
FIG, PEAR = '{"item": "fig"}', '{"item": "pear"}'


@tool
async def buy_fruit(item: str):
    """Buy."""
    return f"bought {item}"


@tool
async def pay():
    """Pay."""


async def reply_to(model, script, request=HELLO, **options):
    """Return the response, having checked that what was published agrees with it."""
    sink, announced, pieces = Collector(), [], {}
    request = attrs.evolve(
        request,
        tools=[buy_fruit, pay],
        on_tool_call=announced.append,
        on_tool_arguments=lambda id, name, piece: pieces.setdefault((id, name), []).append(piece),
    )
    streams = isinstance(script, list)
    async with mocked(model, script, **options) as (client, _):
        response = await client.generate(request, sink if streams else None)
    if streams:
        assert ("".join(sink.said), "".join(sink.thought)) == (response.text, response.reasoning)
        assert tuple(announced) == response.tool_calls
        shown = {key: json.loads("".join(each)) for key, each in pieces.items()}
        wanted = {(call.id, call.name): call.input for call in response.tool_calls}
        assert shown == {key: value for key, value in wanted.items() if value or key in shown}
    return response


def piece(arguments=None, name=None, id=None, index=0):
    return {"index": index, "id": id, "function": {"name": name, "arguments": arguments}}


def first(arguments=None, id="a", index=0):
    return piece(arguments, "buy_fruit", id, index)


def chat_stream(*fragments):
    return [*(chat_delta(tool_calls=[each]) for each in fragments), chat_delta("stop"), "[DONE]"]


def choices(*messages):
    return {"choices": [{"index": n, "message": each} for n, each in enumerate(messages)]}


ONE_CALL = {
    "growing snapshots": [first('{"item"'), piece(FIG)],
    "three snapshots": [first("{"), piece('{"item": "f'), piece(FIG)],
    "restated with the name": [first('{"item"'), piece(': "fig"}'), first(FIG, None)],
    "restated with the id": [first(FIG), first('{"item":"fig"}')],
    "restated with neither": [first(FIG), piece(FIG)],
    "restated in pieces": [first(FIG), first('{"item"', None), piece(': "fig"}')],
    "restated at another index": [first(FIG), first(FIG, None, 1)],
    "restated with its id at another index": [first(FIG), first(FIG, "a", 1)],
    "restated, with no id ever": [first('{"item"', None), piece(': "fig"}'), first(FIG, None)],
    "an empty object first": [first("{}"), piece('{"item"'), piece(': "fig"}')],
    "an empty object last": [first(FIG), first("{}")],
    "the name with every piece": [first('{"item"'), first(': "fig"}')],
    "the name in pieces": [piece(None, "buy_", "a"), piece(None, "fruit"), piece(FIG)],
    "the name in snapshots": [piece(None, "buy", "a"), piece(FIG, "buy_fruit")],
    "the name last": [piece(FIG, id="a"), piece(None, "buy_fruit")],
    "the id and name in pieces": [piece(None, "buy_", "c"), piece(None, "fruit", "1"), piece(FIG)],
    "an index as text": [first('{"item"', index="0"), piece(': "fig"}')],
    "a new index for each piece": [first('{"item"'), piece(': "fig"}', index=1)],
    "a number as the id": [first(FIG, 7)],
    "parsed arguments": [first({"item": "fig"})],
    "arguments encoded twice": [first(json.dumps(FIG))],
    "a function as text": [{"function": json.dumps({"name": "buy_fruit", "arguments": FIG})}],
    "no function object": [{"id": "a", "name": "buy_fruit", "arguments": FIG}],
}


@pytest.mark.parametrize("fragments", ONE_CALL.values(), ids=ONE_CALL)
async def test_a_call_in_any_dialect_with_one_meaning_is_one_call(fragments):
    if fragments == ONE_CALL["arguments encoded twice"]:  # Its pieces are shown as they came.
        script = choices({"tool_calls": fragments})
    else:
        script = chat_stream(*fragments)
    (call,) = (await reply_to("chat:m", script)).tool_calls
    assert (call.name, call.input) == ("buy_fruit", {"item": "fig"})


@pytest.mark.parametrize(
    ("fragments", "wanted"),
    [
        ([first(FIG), first(FIG, "b")], ["fig", "fig"]),
        ([first(FIG, None), first(FIG, None, 1)], ["fig", "fig"]),
        ([first(FIG), piece(None, "pay", "b")], ["fig", "pay"]),
        ([piece(None, "pay"), first(FIG, None)], ["pay", "fig"]),
        (
            [first(FIG), first(PEAR, "b", 1), first(FIG, None), first(PEAR, None, 1)],
            ["fig", "pear"],
        ),
        ([first('{"item":'), piece('{"item": 1}'), piece("}")], [{"item": 1}]),
    ],
)
async def test_calls_that_only_look_like_repeats_are_all_kept(fragments, wanted):
    calls = (await reply_to("chat:m", chat_stream(*fragments))).tool_calls
    assert [call.input.get("item", call.name) for call in calls] == wanted


@pytest.mark.parametrize(
    "script",
    [
        chat_stream(first(FIG), piece(PEAR)),
        chat_stream(first(FIG), first(PEAR)),
        chat_stream(first(FIG, None), first(FIG, None)),
        choices({"tool_calls": [first(FIG)]}, {"tool_calls": [first(FIG, "b")]}),
        choices({"content": "One"}, {"content": "Another", "tool_calls": [first(FIG)]}),
    ],
)
async def test_a_reply_with_two_meanings_fails_and_says_why(script):
    with pytest.raises(ModelError, match=r"ambiguous: \w+"):
        await reply_to("chat:m", script)


@settings(derandomize=True, deadline=None, max_examples=100)
@given(st.lists(st.dictionaries(st.just("a"), st.text('{}"\\a', max_size=6))), st.integers(1, 7))
def test_ordinary_pieces_are_joined_without_being_parsed_on_the_way(rows, size):
    text, arguments = json.dumps({"a": rows}), Arguments()
    with mock.patch("trio_agent.clients._calls.loads", side_effect=AssertionError):
        for at in range(0, len(text), size):
            arguments.add(text[at : at + size])
    assert (arguments.text(), arguments.is_whole()) == (text, True)


async def test_a_reply_that_announces_a_call_and_holds_none_is_no_answer():
    with pytest.raises(ModelError, match="announces a tool call"):
        await reply_to("chat:m", [chat_delta("tool_calls", content="Buying"), "[DONE]"])


@pytest.mark.parametrize(
    "script",
    [
        choices({"content": "Buying"}, {"tool_calls": [first(FIG)]}),
        choices({"tool_calls": [first(FIG)]}, {"content": "Buying"}),
        choices({"content": "Buying", "tool_calls": first(FIG)}),
        choices({"content": "Buying", "tool_calls": [first(FIG), first(FIG)]}),
        choices({"content": "Buying", "function_call": first(FIG)["function"]}),
        [
            chat_delta("stop", content="Buying"),
            {"choices": [{"index": 1, "delta": {"tool_calls": [first(FIG)]}}]},
            "[DONE]",
        ],
        [
            chat_delta(content="Buying", tool_calls=[first(FIG)]),
            choices({"content": "Buying", "tool_calls": [first(FIG)]}),
            "[DONE]",
        ],
    ],
)
async def test_a_call_runs_once_wherever_in_the_reply_it_is(script):
    async with mocked("chat:m", script, "Done") as (client, _):
        run = await create_agent(id="a", tools=[buy_fruit]).run("Buy", client=client)
    assert [message.text for message in run.messages] == ["Buy", "Buying", "bought fig", "Done"]


async def test_of_alternatives_that_were_asked_for_only_the_first_is_used():
    script = choices({"tool_calls": [first(FIG)]}, {"tool_calls": [first(PEAR, "b")]})
    response = await reply_to("chat:m", script, extra_body={"n": 2})
    assert response.tool_calls == (ToolCall("a", "buy_fruit", FIG),)


@pytest.mark.parametrize("protocol", ["responses", "messages"])
async def test_snapshots_and_repeats_are_one_call_on_the_other_protocols(protocol):
    call = ("a", "buy_fruit", {"item": "fig"})
    script = events(protocol, calls=[call])
    *_, one, two = (each for each in script if "delta" in each["type"] and "usage" not in each)
    if protocol == "messages":
        two["delta"]["partial_json"] = one["delta"]["partial_json"] + two["delta"]["partial_json"]
    else:
        two["delta"] = one["delta"] + two["delta"]
    for each in (script, body(protocol, calls=[call, call])):
        response = await reply_to(f"{protocol}:m", each)
        assert [call.input for call in response.tool_calls] == [{"item": "fig"}]


@each_protocol
async def test_each_piece_of_the_arguments_is_published_with_the_calls_id_and_name(protocol):
    pieces = []
    request = attrs.evolve(HELLO, on_tool_arguments=lambda *piece: pieces.append(piece))
    async with mocked(f"{protocol}:m", events(protocol, calls=CALLS)) as (client, _):
        await client.generate(request, Collector())
    assert [piece[:2] for piece in pieces] == [("call_a", "add")] * 2 + [("call_b", "add")] * 2
    assert json.loads(pieces[2][2] + pieces[3][2]) == {"a": 3, "b": 4}


async def test_ids_that_we_invent_have_nine_letters_or_digits_and_differ():
    script = choices({"tool_calls": [first(FIG, None), first(PEAR, "")]})
    async with mocked("chat:my-alias", script, script, "Done") as (client, bodies):
        await create_agent(id="a", tools=[buy_fruit]).run("Buy", client=client)
    ids = {each["tool_call_id"] for each in bodies[-1]["messages"] if each["role"] == "tool"}
    assert len(ids) == 4
    assert all(re.fullmatch("[a-zA-Z0-9]{9}", each) for each in ids)


@each_protocol
@pytest.mark.parametrize("write", [body, events])
async def test_a_leading_think_block_is_reasoning_and_goes_back_as_it_came(protocol, write):
    text = '\n<think>Ripe?</think>\n\n{"fresh": true}'
    async with mocked(f"{protocol}:m", write(protocol, text)) as (client, bodies):
        sink = Collector() if write is events else None
        response = await client.generate(HELLO, sink)
        turn = Message("assistant", response.text, native=response.native)
        await client.generate(attrs.evolve(HELLO, messages=[*HELLO.messages, turn]))
    assert (response.text, response.reasoning) == ('{"fresh": true}', "HmmRipe?")
    assert not sink or ("".join(sink.said), "".join(sink.thought)) == (response.text, "HmmRipe?")
    assert json.dumps(text) in json.dumps(bodies[1])


@settings(derandomize=True, deadline=None, max_examples=200)
@given(
    st.lists(st.sampled_from(["<think>", "</think>", "<", "</th", " ", "a", "EN", "END"])),
    st.integers(1, 5),
)
def test_think_blocks_and_stop_sequences_are_found_however_the_text_is_cut(words, size):
    text, thought = "".join(words), []
    answer = AnswerFilter(thought.append, ["END"], None)
    said = "".join(answer.feed(text[at : at + size]) for at in range(0, len(text), size))
    reasoning, rest = "", text
    if text.lstrip().startswith("<think>"):
        reasoning, _, rest = text.lstrip().removeprefix("<think>").partition("</think>")
        rest = rest.lstrip()
    assert (said + answer.close(), "".join(thought)) == (rest.partition("END")[0], reasoning)


@pytest.mark.parametrize("model", ["ollama:qwen3", "vllm:m", "cerebras:gpt-oss-120b", "groq:m"])
@pytest.mark.parametrize("field", ["reasoning", "reasoning_content"])
async def test_reasoning_beside_a_call_goes_back_with_that_turn(model, field):
    script = choices({field: "Figs are ripe", "tool_calls": [first(FIG)]})
    async with mocked(model, script, "Done") as (client, bodies):
        await create_agent(id="a", tools=[buy_fruit]).run("Buy", client=client)
    turn = bodies[1]["messages"][1]
    assert {key: turn[key] for key in turn if "reasoning" in key} == {field: "Figs are ripe"}


def chat_ending(reason):
    return {"choices": [{"message": {"content": "Half"}, "finish_reason": reason}]}


@pytest.mark.parametrize(
    ("protocol", "changes", "reason"),
    [
        *(
            ("messages", {"stop_reason": word}, "incomplete")
            for word in ("server_timeout", "compaction", "brand_new", "tool_use")
        ),
        ("messages", {"stop_reason": "stop_sequence"}, "stop"),
        ("chat", chat_ending("timeout"), "incomplete"),
        ("chat", chat_ending("MAX_TOKENS"), "length"),
        ("chat", chat_ending("SAFETY"), "content_filter"),
        ("chat", chat_ending("eos_token"), "stop"),
        ("responses", {"status": "paused"}, "incomplete"),
        ("responses", {"finish_reason": "server_timeout"}, "incomplete"),
        ("responses", {"output": [{"type": "mcp_approval_request", "id": "m"}]}, "incomplete"),
        (
            "responses",
            {"status": "incomplete", "incomplete_details": {"reason": "max_messages"}},
            "incomplete",
        ),
    ],
)
async def test_only_a_known_ending_counts_as_an_answer(protocol, changes, reason):
    response = await reply_to(f"{protocol}:m", {**body(protocol), **changes})
    assert response.finish_reason == reason


SEARCH = {"type": "function_call", "call_id": "ws", "name": "phaseo_web_search", "arguments": "{}"}
ANSWER = {"type": "message", "content": [{"type": "output_text", "text": "A gateway."}]}
LOCAL = {"type": "function_call", "call_id": "a", "name": "buy_fruit", "arguments": FIG}


def item_events(items):
    done = [{"type": "response.output_item.done", "item": item} for item in items]
    return [*done, {"type": "response.completed", "response": {}}]


@pytest.mark.parametrize("write", [item_events, lambda items: {"output": items}])
@pytest.mark.parametrize(
    ("items", "output"),
    [
        ([{**SEARCH, "output": "found"}], "found"),
        ([{**SEARCH, "status": "failed", "error": {"message": "No"}}], {"message": "No"}),
        ([SEARCH, {"type": "function_call_output", "call_id": "ws", "output": "found"}], "found"),
    ],
)
async def test_a_call_that_phaseo_ran_is_hosted_and_the_answer_follows(write, items, output):
    response = await reply_to("phaseo:m", write([*items, ANSWER]))
    assert (response.text, response.tool_calls, response.finish_reason) == (
        "A gateway.",
        (),
        "stop",
    )
    assert response.hosted_calls == (HostedCall("ws", "phaseo_web_search", {}, output),)


async def test_a_run_whose_only_call_phaseo_ran_takes_one_request():
    async with mocked("phaseo:m", {"output": [{**SEARCH, "output": "[]"}, ANSWER]}) as (
        client,
        sent,
    ):
        run = await create_agent(id="a").run("What is Phaseo?", client=client)
    assert (run.output, len(sent)) == ("A gateway.", 1)


@pytest.mark.parametrize("search", [SEARCH, {**SEARCH, "output": "found"}])
async def test_phaseos_own_call_beside_a_local_one_is_neither_run_nor_sent_back(search):
    response = await reply_to("phaseo:m", item_events([search, LOCAL]))
    assert (len(response.hosted_calls), len(response.tool_calls)) == (1, 1)
    async with mocked("phaseo:m", {"output": [search, LOCAL]}, "Done") as (client, bodies):
        await create_agent(id="a", tools=[buy_fruit]).run("Buy", client=client)
    assert [item["call_id"] for item in bodies[1]["input"][1:]] == ["a", "a"]


async def test_a_phaseo_stream_whose_events_have_no_types_is_read_by_their_fields():
    script = [
        {"response": {"id": "r", "status": "in_progress"}},
        {"item_id": "ws", "item": {**SEARCH, "status": "completed", "output": "found"}},
        {"delta": "A gateway.", "output_index": 0},
        {"response": {"id": "r", "status": "completed"}},
    ]
    response = await reply_to("phaseo:m", script)
    assert (response.text, len(response.hosted_calls), response.tool_calls) == ("A gateway.", 1, ())


async def test_a_gateway_call_that_nothing_will_run_is_not_taken_for_an_answer():
    response = await reply_to("phaseo:m", {"output": [SEARCH]})
    assert [call.name for call in response.tool_calls] == ["phaseo_web_search"]


async def test_openais_hosted_calls_and_citations_are_read():
    note = {"type": "url_citation", "url": "u", "title": "t", "start_index": 0, "end_index": 4}
    cited = {"type": "message", "content": [{"text": "Figs grow", "annotations": [note]}]}
    action = {"type": "search", "query": "figs"}
    items = [
        ANSWER,
        {"type": "web_search_call", "id": "ws", "action": action},
        {"type": "code_interpreter_call", "id": "ci", "code": "1+1", "outputs": [{"logs": "2"}]},
        {"type": "mcp_call", "id": "m", "name": "ask", "arguments": FIG, "output": "yes"},
        cited,
    ]
    for script in ({"output": items}, item_events(items)):
        response = await reply_to("openai:gpt-5.5", script)
        assert response.hosted_calls == (
            HostedCall("ws", "web_search", action),
            HostedCall("ci", "code_interpreter", "1+1", [{"logs": "2"}]),
            HostedCall("m", "ask", {"item": "fig"}, "yes"),
        )
        assert response.citations == (Citation("u", "t", None, 12, 16),)
        assert response.text[12:16] == "Figs"


async def test_anthropics_hosted_calls_and_citations_are_read():
    note = {"type": "web_search_result_location", "url": "u", "title": "t", "cited_text": "q"}
    content = [
        {"type": "text", "text": "Looking."},
        {"type": "server_tool_use", "id": "s", "name": "web_search", "input": {"query": "figs"}},
        {"type": "web_search_tool_result", "tool_use_id": "s", "content": [{"url": "u"}]},
        {"type": "text", "text": "So: "},
        {"type": "text", "text": "figs grow", "citations": [note]},
    ]
    response = await reply_to("messages:m", {"content": content, "stop_reason": "end_turn"})
    assert response.hosted_calls == (
        HostedCall("s", "web_search", {"query": "figs"}, [{"url": "u"}]),
    )
    assert response.citations == (Citation("u", "t", "q", 14, 23),)
    assert response.text[14:23] == "figs grow"


async def test_hosted_calls_and_citations_are_read_on_chat_completions():
    note = {"type": "url_citation", "url_citation": {"url": "u", "start_index": 0, "end_index": 4}}
    search = {"index": 0, "type": "search", "arguments": FIG}
    script = [
        chat_delta(executed_tools=[search]),
        chat_delta(executed_tools=[{**search, "output": "found"}]),
        chat_delta(content="Figs"),
        chat_delta("stop", content="", annotations=[note]),
    ]
    response = await reply_to("groq:m", script)
    assert response.hosted_calls == (HostedCall("search_0", "search", {"item": "fig"}, "found"),)
    assert response.citations == (Citation("u", None, None, 0, 4),)
