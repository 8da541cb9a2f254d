"""Whatever text a model gives as arguments, the tool gets valid input or none."""

import json

import pytest
import trio
from hypothesis import example, given, settings, strategies as st

from tests.scripts import run_calls
from trio_agent import Run, tool

PIECES = st.sampled_from([
    *'{}[]:," \\\0\ufeff\ud83d\ude00', "\\ud83d", "\\ude00", "\\u0000", '"n"', '"words"', "null",
    "true", "NaN", "1e999", "-0", "1.0", "1.5", "9" * 5000, "[" * 300, '{"n":1,', '"n":2}',
])  # fmt: skip
VALID = '{"n": 1, "words": ["a", "b"]}'


@st.composite
def arguments(draw):
    start = draw(st.integers(0, len(VALID)))
    end = draw(st.integers(start, min(start + 4, len(VALID))))
    return VALID[:start] + "".join(draw(st.lists(PIECES, max_size=3))) + VALID[end:]


@settings(derandomize=True, deadline=None, max_examples=600)
@given(arguments())
@example('{"n": 1.0, "words": ["\\ud83d", "\ude00"]}')
@pytest.mark.slow
def test_mangled_arguments_reach_the_tool_valid_or_go_back_to_the_model(text):
    received = []

    @tool
    async def take(n: int, words: list[str]):
        received.append({"n": n, "words": words})

    run = trio.run(lambda: run_calls(take, arguments=text))
    _, asked, told, _ = Run.from_json(run.to_json()).messages
    sent = json.loads(asked.tool_calls[0].arguments.encode())
    assert received == ([] if told.is_error else [sent])
    assert type(sent) is dict
    for each in received:
        assert type(each["n"]) is int
        assert all(word.encode().decode() == word for word in each["words"])
