"""What a protocol must be able to say to a browser. `_narrator.py` decides when to say it."""

from collections.abc import Sequence
from typing import Any, Literal, Protocol

import attrs

from trio_agent import Run, ToolCall, ToolResult

from ._caller import Caller
from ._questions import Question
from ._request import ChatRequest
from ._sse import Headers, Json, Outbox
from ._transcript import Line

Secret = Literal["state", "errors", "reasoning"]
"""Something that browsers see only if it is named in `reveal`."""

Channel = Literal["text", "reasoning"]

_FAILURES = {
    "failed": "The call failed.",
    "timed_out": "The call timed out.",
    "rejected": "The call was rejected.",
    "cancelled": "The call was cancelled.",
    "abandoned": "The call was abandoned, and may still happen.",
}


@attrs.frozen
class SubAgent:
    """One sub-agent's run, within one response."""

    id: str
    name: str
    call_id: str  # the call that runs it, as the browser knows it
    parent: "SubAgent | None"


@attrs.frozen
class Result:
    """A call's result, as the browser may see it."""

    message_id: str
    call_id: str
    outcome: str
    value: Any  # for a call that did not complete, a sentence that says so

    @classmethod
    def of(cls, result: ToolResult, reply_id: str, reveal: frozenset[str]) -> "Result":
        value = result.result
        if result.outcome != "completed":
            value = ("errors" in reveal and result.error) or _FAILURES[result.outcome]
        call_id = result.tool_call_id
        return cls(f"{reply_id}:{call_id}", call_id, result.outcome, value)


def json_output(run: Run[Any]) -> Any:
    return run.output if isinstance(run.output, str) else Run.from_json(run.to_json()).output


def unfinished_metadata(run: Run[Any]) -> Json:
    """Says why a run that has neither an answer nor a question is not at work."""
    if run.status == "waiting":
        return {"stopReason": "waiting"} | ({} if run.wake_at is None else {"wakeAt": run.wake_at})
    return {"stopReason": run.stop_reason or "cancelled"}


class Encoder(Protocol):
    """Writes one response. In each method, `by` is `None` for the agent that the user talks to."""

    outbox: Outbox
    headers: Headers

    def open(self) -> None: ...

    def catch_up(self, lines: Sequence[Line]) -> Sequence[Line]:
        """Bring the browser's copy of the thread up to date. Returns the lines still to tell."""
        ...

    def start_step(self) -> None: ...
    def start_text(self, channel: Channel, id: str, by: SubAgent | None) -> None: ...
    def add_text(self, id: str, delta: str) -> None: ...
    def end_text(self, channel: Channel, id: str, by: SubAgent | None) -> None: ...
    def start_call(self, id: str, name: str, reply_id: str, by: SubAgent | None) -> None: ...
    def add_arguments(self, id: str, delta: str) -> None: ...
    def end_call(self, call: ToolCall, by: SubAgent | None) -> None: ...
    def result(self, result: Result, by: SubAgent | None) -> None: ...

    def activity(self, kind: Literal["progress", "step"], id: str, content: Json) -> None:
        """News from inside a call. It replaces earlier news that has the same `id`."""
        ...

    def start_sub_agent(self, agent: SubAgent) -> None: ...
    def end_sub_agent(self, agent: SubAgent, status: str) -> None: ...
    def state(self, value: Any) -> None: ...

    def finish(self, run: Run[Any] | None, asked: Sequence[Question]) -> None:
        """The last event, for a run that has not failed. `run` is `None` in an empty thread."""
        ...

    def fail(self, code: str, message: str) -> None:
        """The last event, for a failure or a refusal."""
        ...


class Incoming(Protocol):
    """A request that one of the protocols has read."""

    @property
    def request(self) -> ChatRequest: ...
    def encoder(self, caller: Caller, reveal: frozenset[str]) -> Encoder: ...
