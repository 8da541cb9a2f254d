"""From a run's journal, in its public JSON form, to the lanes of a timeline. No I/O.

Times are seconds since the run began. An entry without one happened at the latest time so far.
Values become text here, since JavaScript would round their large numbers.
"""

import json
from typing import Any, Literal

import attrs
import msgspec

from trio_agent import Run, Usage

from ._details import Details, describe_message, describe_reply, describe_usage

Entry = dict[str, Any]

_NOTICEABLE = 0.005  # a shorter wait for a slot is the engine's own bookkeeping
_DECISIONS = {
    "approval": "approved",
    "edit": "approved with an edit",
    "rerun": "run again",
    "rejection": "rejected",
    "output": "result supplied",
}


@attrs.define
class Span:
    """A stretch of a lane. `kind` is an outcome, or what was being waited for."""

    kind: str
    start: float
    end: float
    note: str = ""


@attrs.define
class Lane:
    kind: Literal["message", "model", "call", "pause", "event"]
    name: str
    hint: str = ""
    status: str = ""
    spans: list[Span] = attrs.Factory(list)
    progress: list[tuple[float, str]] = attrs.Factory(list)
    usage: Usage | None = None
    details: Details = attrs.Factory(Details)
    children: list["Lane"] = attrs.Factory(list)


@attrs.define
class Clock:
    origin: float
    now: float = 0

    def read(self, timestamp: float) -> float:
        at = max(round(timestamp - self.origin, 6), 0)
        self.now = max(self.now, at)
        return at


@attrs.define
class _Call:
    """A call that has no result yet. It has been in `state` `since` then."""

    lane: Lane
    since: float
    state: str = "queued"
    note: str = ""
    child: "_Fold | None" = None

    def move(self, state: str, at: float, note: str = "") -> None:
        """Draw the stretch that ends `at`, and begin the next."""
        if self.state != "queued" or at - self.since >= _NOTICEABLE:
            self.lane.spans.append(Span(self.state, self.since, max(at, self.since), self.note))
        self.state, self.since, self.note = state, at, note


class _Fold:
    """Draws the journal of one agent. A sub-agent has its own, which draws into its call's lane."""

    def __init__(self, lanes: list[Lane], clock: Clock, nested: bool = False) -> None:
        self._lanes = lanes
        self._clock = clock
        self._nested = nested
        self._calls: dict[str, _Call] = {}
        self._request: Lane | None = None  # a step whose attempts have all failed so far
        self._ended: Entry | None = None
        self._agent_id = ""
        self._steps = 0

    def apply(self, entry: Entry) -> None:
        before = self._clock.now
        at = self._clock.read(entry["at"]) if "at" in entry else before
        match entry["type"]:
            case "began" | "handed_off":
                self._agent_id = entry["agent_id"]
                if entry["type"] == "handed_off":
                    self._mark("event", "handoff", f"to {self._agent_id}", at)
            case "input":
                message = entry["message"]
                lane = self._mark("message", "input", message.get("text", ""), at)
                lane.details.texts.append(("Message", describe_message(message)))
            case "input_refused":
                self._mark("event", "guardrail", "refused the input", at).status = "rejected"
            case "spent":
                lane = self._mark("event", "other usage", "a summary, or a refused reply", at)
                lane.usage = Usage(**entry["usage"])
                lane.details.facts += describe_usage(lane.usage)
            case "reviewed" if "reason" in entry:
                lane = self._mark("event", "review", entry["reason"], at)
                lane.details.add_text("Payload", entry.get("payload"))
            case "request_failed":
                kind = "cancelled" if entry["error"] == "cancelled" else "failed"
                self._attempt(entry, entry["model"], kind, at, entry["error"])
            case "replied":
                self._reply(entry, at)
            case "ended":
                self._end(entry, at)
            case "resumed":
                self._resume(entry, before, at)
            case _ if "call_id" in entry:
                self._advance(self._calls[entry["call_id"]], entry, at)

    def finish(self) -> None:
        """Draw the calls that are still open."""
        for call in self._calls.values():
            self._close(call)

    def _close(self, call: _Call) -> None:
        unstarted = call.state in ("queued", "idle") and not call.lane.status
        if call.state in ("running", "waiting") or unstarted:
            call.lane.status = "not_started" if unstarted else call.state
        call.move("idle", self._clock.now)
        call.lane.spans = [span for span in call.lane.spans if span.kind != "idle"]
        if call.child is not None:
            call.child.finish()

    def _mark(self, kind: Literal["message", "event"], name: str, hint: str, at: float) -> Lane:
        self._lanes.append(lane := Lane(kind, name, hint[:200], spans=[Span("moment", at, at)]))
        return lane

    def _attempt(self, entry: Entry, model: str | None, kind: str, at: float, note: str) -> Lane:
        start = self._clock.read(entry["requested_at"])
        if self._request is None:
            self._request = Lane("model", f"step {self._steps + 1}")
            self._request.details.facts.append(("Agent", self._agent_id))
            self._lanes.append(self._request)
        lane = self._request
        if lane.spans and start > lane.spans[-1].end:
            lane.spans.append(Span("backoff", lane.spans[-1].end, start))
        if not (lane.spans and kind == "cancelled" == lane.status):  # the text so far, journalled
            lane.spans.append(Span(kind, start, max(at, start), note))
        lane.hint, lane.status = model or lane.hint, kind
        return lane

    def _reply(self, entry: Entry, at: float) -> None:
        response = entry["response"]
        kind = "cancelled" if response.get("finish_reason") == "cancelled" else "replied"
        lane = self._attempt(entry, response.get("model"), kind, at, "")
        lane.usage = Usage(**response.get("usage", {}))
        describe_reply(lane.details, response, lane.usage)
        self._request, self._steps = None, self._steps + 1
        for call in response.get("tool_calls", ()):
            arguments = call.get("arguments", "{}")
            child = Lane("call", call["name"], "" if arguments == "{}" else arguments[:200])
            child.details.facts.append(("Call id", call["id"]))
            child.details.add_json("Input", arguments)
            lane.children.append(child)
            self._calls[call["id"]] = _Call(child, at)

    def _advance(self, call: _Call, entry: Entry, at: float) -> None:
        match entry["type"]:
            case "call_started":
                call.move("running", at)
            case "call_withdrawn":
                call.state = "queued"
            case "call_waits":
                if call.state == "running":
                    call.state = "paused"
                call.move("waiting", at, entry["kind"].replace("_", "-"))
            case "decided":
                call.move("queued", at)
                who = f" by {entry['by']}" if entry.get("by") else ""
                call.lane.details.facts.append(("Decision", _DECISIONS[entry["decision"]] + who))
                if "arguments" in entry:
                    call.lane.hint = entry["arguments"][:200]
                    call.lane.details.add_json("Edited input", entry["arguments"])
            case "nested":
                call.child = call.child or _Fold(call.lane.children, self._clock, nested=True)
                call.child.apply(entry["entry"])
            case "call_ended":
                self._end_call(call, entry, at)

    def _end_call(self, call: _Call, entry: Entry, at: float) -> None:
        lane = call.lane
        if call.state != "running":  # it was decided by a person, or never reached its tool
            call.move("running", at)
        call.state = lane.status = entry["outcome"]
        call.move("idle", at)
        lane.progress += [
            (self._clock.read(when), json.dumps(value, ensure_ascii=False))
            for when, value in entry.get("progress", ())
        ]
        if dropped := entry.get("progress_dropped"):
            lane.details.facts.append(("Earlier progress", f"{dropped:,} reports not kept"))
        lane.details.add_text("Error", entry.get("error"))
        lane.details.add_text("Result", entry.get("result"))
        if attachments := entry.get("attachments"):
            lane.details.add_text("Attachments", describe_message({"attachments": attachments}))
        if agent_id := entry.get("hands_to"):
            self._agent_id = agent_id
            self._mark("event", "handoff", f"to {agent_id}", at)
        if entry.get("told", True):
            self._close(self._calls.pop(entry["call_id"]))

    def _end(self, entry: Entry, at: float) -> None:
        self._ended, self._request = entry, None
        for call in self._calls.values():
            if call.state == "queued":
                call.move("idle", at)
        if entry["status"] not in ("completed", "waiting_for_human"):
            why = entry.get("error") or entry.get("reason") or ""
            lane = self._mark("event", self._agent_id, why, at)
            lane.status = entry["status"]
            lane.details.add_text("Error" if "error" in entry else "Reason", why or None)

    def _resume(self, entry: Entry, before: float, at: float) -> None:
        ended, self._ended, self._request = self._ended, None, None
        if ended is None:
            self._lose(before)
        for call in self._calls.values():
            if call.state == "idle":
                call.move("queued", at)
        if not self._nested:
            waited = ended is not None and ended["status"] == "waiting_for_human"
            name = "paused" if waited else "not running" if ended else "process lost"
            by = f"continued by {entry['by']}" if entry.get("by") else "then continued"
            self._lanes.append(
                Lane("pause", name, by, spans=[Span("pause", before, max(at, before))])
            )

    def _lose(self, at: float) -> None:
        """The process died: nothing is known of its calls after the journal's last entry."""
        for call in self._calls.values():
            if call.state == "running":
                call.state = call.lane.status = "interrupted"
            if call.state in ("interrupted", "queued"):
                call.move("idle", at)
            if call.child is not None:
                call.child._lose(at)


def draw(run: Run[Any]) -> dict[str, Any]:
    """All that the page shows."""
    document = json.loads(run.to_json())
    began, last = document["journal"][0], document["journal"][-1]
    lanes: list[Lane] = []
    fold = _Fold(lanes, clock := Clock(began["at"]))
    for entry in document["journal"]:
        fold.apply(entry)
    fold.finish()

    details = Details([("Run id", run.id), *describe_usage(run.usage)])
    details.add_text("Error", run.error)
    details.add_text("Stop reason", run.stop_reason)
    if last.get("answered"):  # `run.output` may be an object of the application's own
        details.add_text("Output", last.get("output", run.text))
    details.add_text("State", run.state)
    details.add_text("Metadata", run.metadata or None)
    messages = msgspec.to_builtins([attrs.evolve(each, native=None) for each in run.messages])
    return {
        "id": run.id,
        "agent": run.agent_id,
        "status": run.status,
        "began": began["at"],
        "end": clock.now,
        "steps": len(run.steps),
        "usage": run.usage,
        "details": details,
        "messages": [(each["role"], describe_message(each)) for each in messages],
        "lanes": lanes,
    }
