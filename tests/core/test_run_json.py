import codecs
import json
import pickle

import pytest
import trio
from hypothesis import given, settings, strategies as st

from tests.scripts import calls, sleeper
from trio_agent import Message, ModelResponse, Native, Run, ToolCall, Usage, create_agent
from trio_agent._core.history import sendable
from trio_agent.testing import ScriptedClient

seeded = settings(derandomize=True, deadline=None, max_examples=200, database=None)


@pytest.fixture(scope="module")
def run():
    async def make():
        child = create_agent(id="child", tools=[sleeper("pay", require_approval=True)])
        agent = create_agent(id="a", tools=[sleeper("t", 0, {"n": 10**30}), child.as_tool()])
        native = Native("p", ({"signature": "s"},), {"reasoning": 0})
        turn = [ToolCall("a", "t"), ToolCall("b", "child", {"input": "x"})]
        client = ScriptedClient(
            ModelResponse("", turn, Usage(1, cost=0), native=native), calls("pay")
        )
        return await agent.run("a\x00b 😀", client=client, state={"k": [1.5]}, metadata={"m": 1})

    return trio.run(make)


def everything(run):
    names = "id agent_id status output messages steps items usage state metadata pause error"
    return [getattr(run, name) for name in names.split()]


def test_a_run_reads_back_whole_however_its_file_was_saved(run):
    text = run.to_json()
    pretty = json.dumps(json.loads(text), indent=2, sort_keys=True).replace("\n", "\r\n") + "\r\n"
    for saved in (text, text.encode(), pretty, "\ufeff" + text, codecs.BOM_UTF8 + text.encode()):
        assert everything(Run.from_json(saved)) == everything(run)
    assert everything(pickle.loads(pickle.dumps(run))) == everything(run)


@pytest.mark.parametrize(
    ("damage", "said"),
    [
        (lambda text: text[:-20], "damaged"),
        (lambda text: "", "damaged"),
        (lambda text: "[]", "Expected `object`"),
        (lambda text: "{}", "format"),
        (lambda text: '{"format": 1, "journal": []}', "no beginning"),
        (lambda text: '{"format": 99, "anything": 1}', "version 99.*upgrade"),
        (lambda text: text.replace('"call_id":"a"', '"call_id":"z"'), "does not follow"),
        (lambda text: text.replace('"outcome":"completed"', '"outcome":5'), r"\.outcome"),
    ],
)
def test_damaged_or_newer_json_is_refused_with_the_cause(run, damage, said):
    with pytest.raises(ValueError, match=said):
        Run.from_json(damage(run.to_json()))


@seeded
@given(st.data())
def test_a_shuffled_or_mutated_journal_is_refused_or_can_be_read(run, data):
    document = json.loads(run.to_json())
    first, *rest = document["journal"]
    document["journal"] = [first, *data.draw(st.lists(st.sampled_from(rest), max_size=12))]
    text = json.dumps(document)
    for _ in range(data.draw(st.integers(0, 2))):
        at = data.draw(st.integers(0, len(text) - 1))
        text = text[:at] + data.draw(st.sampled_from(['"', "1", "x", "", "-"])) + text[at + 1 :]
    try:
        damaged = Run.from_json(text)
    except ValueError:
        return
    assert everything(Run.from_json(damaged.to_json())) == everything(damaged)


ids = st.sampled_from(["", "a", "b", "call_1"])
texts = st.sampled_from(["", "x", "\ud800"])
arguments = st.sampled_from(["", "{}", '{"a": 1}', '{"a', "[]", '{"a": "\\ud800"}'])
messages = (
    st.builds(Message, st.just("user"), texts)
    | st.builds(Message, st.just("tool"), texts, tool_call_id=ids)
    | st.builds(
        Message, st.just("assistant"), texts, st.lists(st.builds(ToolCall, ids, texts, arguments))
    )
)


@seeded
@given(st.lists(messages, max_size=8))
def test_any_history_is_made_sendable_and_then_left_alone(history):
    mended = sendable(history)
    expected, seen = [], []
    for message in mended:
        message.text.encode()
        assert message.tool_call_id == (expected.pop(0) if expected else None)
        expected += [call.id for call in message.tool_calls]
        seen += [call.id for call in message.tool_calls]
        assert all(isinstance(json.loads(call.arguments), dict) for call in message.tool_calls)
    assert not expected
    assert len({*seen, ""}) == len(seen) + 1
    assert all(a is b for a, b in zip(sendable(mended), mended, strict=True))


def test_usage_adds_and_an_unknown_cost_stays_unknown():
    total = Usage(1, 2, 3, None, 4, 5) + Usage(1, 2, 3, 0.5, 4, 5)
    assert (total, total.total_tokens) == (Usage(2, 4, 6, 0.5, 8, 10), 6)
    assert (Usage(1) + Usage(1)).cost is None
