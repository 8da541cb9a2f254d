"""The scripted model that the demo uses when it is given no `--model`."""

import json
from collections import defaultdict
from typing import Any

import trio

from trio_agent import ModelRequest, ModelResponse, Sink, ToolCall

PROMPT = "Find out what is behind ticket T-42, and tell whoever is on call."

_CHECKOUT = {"service": "checkout"}
_TURNS: list[tuple[str, dict[str, Any]]] = [
    ("First I'll fetch the ticket over HTTP.", {"fetch-ticket": {"ticketId": "T-42"}}),
    ("Now I'll index the code. The tool reports as it goes.", {"index-repository": {"path": "."}}),
    (
        "Three lookups run at once. A fourth call waits for a free slot.",
        {
            "fetch-docs": _CHECKOUT,
            "fetch-status": _CHECKOUT,
            "fetch-incidents": _CHECKOUT,
            "search-index": {"word": "timeout"},
        },
    ),
    ("The logs next. That server stalls, and the tool has 0.6 s.", {"download-logs": _CHECKOUT}),
    (
        "Paging is a manual tool: the run pauses while the application does it.",
        {"page-on-call": {"summary": "Checkout is degraded"}},
    ),
]


class Script:
    """A `ModelClient` whose calls are fixed. Its answer quotes what the tools really returned."""

    async def generate(self, request: ModelRequest, sink: Sink | None, /) -> ModelResponse:
        turn = sum(message.role == "assistant" for message in request.messages)
        text, calls = _TURNS[turn] if turn < len(_TURNS) else (_answer(request), {})
        for start in range(0, len(text), 12):
            await trio.sleep(0.02)  # at a pace that can be watched
            if sink is not None:
                sink.text(text[start : start + 12])
        return ModelResponse(
            text,
            [ToolCall(name, name, input) for name, input in calls.items()],
            finish_reason="tool_calls" if calls else "stop",
            model="scripted",
        )


def _answer(request: ModelRequest) -> str:
    found: dict[str, Any] = defaultdict(lambda: defaultdict(lambda: "unknown"))
    for message in request.messages:
        if message.tool_call_id and not message.is_error:
            found[message.tool_call_id] = json.loads(message.text)
    incident = found["fetch-incidents"]
    return (
        f"Checkout is {found['fetch-status']['state']} since {incident['since']} "
        f"({incident['open']}), so I paged "
        f"{found['page-on-call']['paged']}.\n"
        f"The runbook says: {found['fetch-docs']['runbook']}"
    )
