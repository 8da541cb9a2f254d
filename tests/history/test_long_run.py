"""A long run over HTTP, against a server with a small context window."""

import itertools

import pytest

from tests.clients.server import connected, whole
from trio_agent import (
    clear_tool_results,
    combine_strategies,
    create_agent,
    summarize_history,
    tool,
    trim_history,
)

TURNS = 500
WINDOW = 4096  # tokens, at three bytes each: denser than the strategies' own estimate


@tool
async def read_page(number: int):
    return f"page {number}: " + "lorem ipsum " * 30


class SmallModel:
    """Speaks Chat Completions, and knows which page is next only from the request."""

    def __init__(self):
        self.accepted = []
        self.refusals = 0

    async def answer(self, _stream, received):
        body, tokens = received.json, len(received.raw) // 3
        if tokens > WINDOW:
            self.refusals += 1
            return whole({"error": {"code": "context_length_exceeded", "message": "No."}}, 400)
        message = {"role": "assistant", "content": "Pages were read."}
        if "tools" in body:
            self.accepted.append(messages := body["messages"])
            last = messages[-1]
            page = int(last["content"].split(":")[0][5:]) + 1 if last["role"] == "tool" else 1
            if page < TURNS:
                function = {"name": "read_page", "arguments": f'{{"number": {page}}}'}
                call = {"id": f"call_{page}", "type": "function", "function": function}
                message = {"role": "assistant", "content": None, "tool_calls": [call]}
        reason = "tool_calls" if "tool_calls" in message else "stop"
        choice = {"index": 0, "message": message, "finish_reason": reason}
        usage = {"prompt_tokens": tokens, "completion_tokens": 10}
        return whole({"id": "r", "model": "small", "choices": [choice], "usage": usage})


@pytest.mark.parametrize(
    ("strategy", "budgets", "overflows"),
    [
        (trim_history(3800), 1, False),
        (combine_strategies(clear_tool_results(1500), summarize_history(3800)), 2, False),
        (summarize_history(100_000), 1, True),
    ],
    ids=["trim", "clear and summarize", "budget too large"],
)
@pytest.mark.slow
async def test_a_run_of_500_turns_fits_a_small_window(strategy, budgets, overflows):
    model = SmallModel()
    agent = create_agent(id="reader", tools=[read_page], max_steps=TURNS, shape_history=strategy)
    async with connected("chat:small", model.answer) as (client, _):
        run = await agent.run("Read every page.", client=client)

    assert (run.status, len(run.steps), len(run.messages)) == ("completed", TURNS, 2 * TURNS)
    for messages in model.accepted:
        assert messages[0]["content"].startswith("Read every page.")
        calls = [call["id"] for each in messages for call in each.get("tool_calls", ())]
        assert calls == [each["tool_call_id"] for each in messages if each["role"] == "tool"]
    pairs = itertools.pairwise(model.accepted)
    changes = sum(after[: len(before)] != before for before, after in pairs)
    # Half of either budget holds about eight turns, and each budget makes its own cuts.
    assert changes <= budgets * TURNS / 8
    assert model.refusals == (changes if overflows else 0)
