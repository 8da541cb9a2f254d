import contextlib
import json
from typing import Literal

import attrs
import jiter
import pytest
import trio

from trio_agent import ModelError, Review, ToolCall, create_agent, step_count_is, tool
from trio_agent.testing import ScriptedClient, Streamed


@attrs.frozen
class Whale:
    name: str
    length: float = 0


@attrs.frozen
class Unknown:
    why: str


@tool
async def look() -> str:
    return "seen"


LOOK = ToolCall("1", "look")
WHALES = create_agent(id="whales", tools=[look], output_schema=list[Whale])


async def values(agent, *replies, **options):
    async with agent.stream("Go", client=ScriptedClient(*replies), **options) as stream:
        return [value async for value in stream.partial_output()]


async def test_each_value_arrives_with_its_piece_and_no_number_is_unfinished(autojump_clock):
    reply = Streamed('[{"name": "B', 1, "52", 1, '", "length": 2', 1, "9.5", 1, "}", 1, "]")
    async with WHALES.stream("Go", client=ScriptedClient(reply)) as stream:
        seen = [(trio.current_time(), value) async for value in stream.partial_output()]
    assert seen == [
        (0, [{"name": "B"}]),
        (1, [{"name": "B52"}]),
        (4, [{"name": "B52", "length": 29.5}]),
    ]
    assert [value async for value in stream.partial_output()] == [value for _, value in seen]


async def test_a_string_only_grows_wherever_it_is_cut():
    name = 'a "b" \\ 1\n é 🐋 2'
    seen = await values(WHALES, Streamed(*json.dumps([{"name": name}])))
    assert seen == [[], [{}], *([{"name": name[:size]}] for size in range(len(name) + 1))]


async def test_fences_and_text_beside_calls_are_skipped():
    first, second = Streamed("{", "I will look}", LOOK), Streamed(*'```json\n[{"name":"B"}]\n```')
    seen = await values(WHALES, first, second)
    assert seen == [[], [{}], [{"name": ""}], [{"name": "B"}]]


async def test_the_values_start_again_at_a_repair():
    seen = await values(WHALES, Streamed('[{"nam": 1}', "]"), Streamed("[", '{"name": "B"}]'))
    assert seen == [[{"nam": 1}], [], [{"name": "B"}]]


async def test_a_plain_agent_gives_its_text_so_far_even_if_that_looks_like_json():
    agent = create_agent(id="a", tools=[look])
    seen = await values(agent, Streamed("Wait", LOOK), Streamed('{"a"', ": 1}"))
    assert seen == ["Wait", '{"a"', '{"a": 1}']


@pytest.mark.parametrize(
    "text", ['{"result":{"kind":"Unknown","data":{"why":"no"}}}', '{"why":"no"}']
)
async def test_a_union_gives_its_member_without_the_wrapper(text):
    seen = await values(create_agent(id="a", output_schema=Whale | Unknown), Streamed(*text))
    assert seen[-3:] == [{"why": ""}, {"why": "n"}, {"why": "no"}]
    assert seen[:-3] in ([], [{}])


@pytest.mark.parametrize(
    ("options", "pieces", "expected"),
    [
        ({"output_schema": int}, ["1", "2"], [12]),
        ({"output_schema": int | None}, ["nu", "ll"], [None]),
        ({"output_schema": str}, ["1", "2"], ["1", "12"]),
        ({"output_schema": str}, ['"a', 'b"'], ["a", "ab"]),
        ({"output_schema": Literal["yes", 0]}, ["y", "es"], ["yes"]),
        ({"output_schema": {"type": "string"}}, ['"A" ', "it is"], ["A", '"A" it is']),
        ({"output_schema": list[int], "parse_output": lambda _: [1]}, ["[x", "]"], [[1]]),
        ({"parse_output": json.loads}, ["[1,", "2]"], [[1], [1, 2]]),
        ({"parse_output": str.split}, ["a ", "b"], ["a ", "a b"]),
        ({"parse_output": str.split, "output_schema": list[str]}, ["a ", "b"], [["a", "b"]]),
    ],
)
async def test_every_kind_of_output_ends_with_the_whole_answer(options, pieces, expected):
    assert await values(create_agent(id="a"), Streamed(*pieces), **options) == expected


async def test_after_a_handoff_the_new_agents_schema_holds():
    replies = Streamed("Over", ToolCall("1", "transfer_to_whales")), Streamed("[", "]")
    assert await values(create_agent(id="a", handoffs=[WHALES]), *replies) == ["Over", []]


async def test_a_sub_agents_answer_is_left_out():
    agent = attrs.evolve(WHALES, id="outer", tools=[WHALES.as_tool()])
    replies = ToolCall("1", "whales", {"input": "x"}), '[{"name": "inner"}]', "[]"
    assert await values(agent, *replies) == [[]]


async def test_nothing_is_shown_before_a_guardrail_has_passed_it():
    guardrails = [lambda text: text.replace("secret", "*")]
    reply = Streamed('[{"name": "secret', '"}]')
    assert await values(WHALES, reply, output_guardrails=guardrails) == [[{"name": "*"}]]


async def test_a_held_answer_is_shown_only_by_the_continuation_that_accepts_it():
    agent = attrs.evolve(WHALES, human_review=lambda request: Review("check"))
    async with agent.stream("Go", client=ScriptedClient('[{"name": "B"}]')) as stream:
        assert [value async for value in stream.partial_output()] == []
    run = await stream.result()
    approvals = [run.pause.reviews[0].id]
    async with agent.continue_stream(run, client=ScriptedClient(), approvals=approvals) as stream:
        assert [value async for value in stream.partial_output()] == [[{"name": "B"}]]


async def test_a_continuation_that_asks_nothing_still_gives_the_answer():
    run = await WHALES.run("Go", client=ScriptedClient("[]"), stop_when=step_count_is(1))
    async with WHALES.continue_stream(run, client=ScriptedClient()) as stream:
        assert [value async for value in stream.partial_output()] == [[]]


async def test_a_failure_is_raised_after_the_last_value():
    client = ScriptedClient(Streamed("[", ModelError("cut")))
    async with WHALES.stream("Go", client=client) as stream:
        partials = stream.partial_output()
        assert await anext(partials) == []
        with pytest.raises(ModelError, match="cut"):
            await anext(partials)


async def test_the_bytes_that_are_parsed_are_linear_in_the_answer(monkeypatch):
    sizes, parse = [], jiter.from_json
    monkeypatch.setattr(
        jiter,
        "from_json",
        lambda text, **options: sizes.append(len(text)) or parse(text, **options),
    )
    rows = [{"name": f"{number:0100}"} for number in range(4000)]
    text = json.dumps(rows)
    reply = Streamed(*(text[start : start + 100] for start in range(0, len(text), 100)))
    seen = await values(WHALES, reply)
    assert seen[-1] == rows
    assert len(seen) > 200
    assert sum(sizes) < 66 * len(text)


async def test_a_cancelled_run_ends_with_what_had_arrived(autojump_clock):
    client = ScriptedClient(Streamed('[{"name": "' + "a" * 5000, "b", 1, '"}]'))
    async with (
        WHALES.stream("Go", client=client) as stream,
        contextlib.aclosing(stream.partial_output()) as partials,
    ):
        assert await anext(partials) == [{"name": "a" * 5000}]
        stream.cancel()
        assert [value async for value in partials] == [[{"name": "a" * 5000 + "b"}]]
