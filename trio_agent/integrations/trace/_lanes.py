"""From a run's timeline to the lanes of the page. Times become seconds since the run began."""

import json
from typing import Literal

import attrs

from trio_agent import (
    Break,
    CallHistory,
    CallPeriod,
    FailedAttempt,
    HeldReply,
    Message,
    SideRequest,
    Step,
    Timeline,
    Usage,
)

from ._details import Details, describe_attachments, describe_message
from ._requests import Conversation, Library

WAITS = {
    "approval": "approval",
    "hitl": "a person's answer",
    "manual": "a result from the application",
    "interrupted": "a decision, since it was interrupted and may have happened",
    "delivery": "a delivery",
    "sleep": "a timer",
    "nested": "the calls inside it",
}
_DECISIONS = {
    "approval": "approved",
    "edit": "approved with an edit",
    "rerun": "run again",
    "rejection": "rejected",
    "output": "result supplied",
}
_BREAKS = {
    "waiting_for_human": "paused",
    "waiting": "waiting",
    "lost": "process lost",
    "released": "shut down",
    "forked": "until the fork",
}
_NOTICEABLE = 0.005  # a shorter wait for a slot is the engine's own bookkeeping
_HINT_LENGTH = 200


@attrs.frozen
class Span:
    """A stretch of a lane. `kind` is an outcome, or what was being waited for."""

    kind: str
    start: float
    end: float
    note: str = ""


@attrs.define
class Lane:
    """One row of the page. `tag` is shown if its status is not worth a badge."""

    kind: Literal["message", "model", "call", "wait", "undo", "pause", "event"]
    name: str
    hint: str = ""
    status: str = ""
    tag: str = ""
    spans: list[Span] = attrs.Factory(list)
    progress: list[tuple[float, str]] = attrs.Factory(list)
    request: int | None = None  # an index into `Library.requests`
    details: Details = attrs.Factory(Details)
    children: list["Lane"] = attrs.Factory(list)


@attrs.frozen
class Clock:
    """Turns the times of a run into those of the page."""

    origin: float
    latest: float

    def read(self, timestamp: float | None) -> float:
        """Seconds since the run began. `None` stands for the latest time that is known."""
        return max(round((self.latest if timestamp is None else timestamp) - self.origin, 6), 0)


def draw_lanes(timeline: Timeline, clock: Clock, library: Library) -> list[Lane]:
    """The lanes of a whole run. Its conversation becomes the first of `library`."""
    return _AgentLanes(timeline, clock, library, nested=False).draw()


class _AgentLanes:
    """Draws what one agent did. A sub-agent has its own, whose lanes go under its call."""

    def __init__(self, timeline: Timeline, clock: Clock, library: Library, nested: bool) -> None:
        self._timeline, self._clock, self._library, self._nested = timeline, clock, library, nested
        self._conversation = Conversation(timeline, library)
        self._lanes: list[Lane] = []
        self._failures: list[FailedAttempt] = []  # those that have no lane yet
        self._agent_id = timeline.agent_id
        self._steps = 0

    def draw(self) -> list[Lane]:
        for part in self._timeline.parts:
            match part:
                case Message():
                    self._draw_input(part)
                case FailedAttempt():
                    self._failures.append(part)
                case SideRequest():
                    self._draw_side_request(part)
                case Step():
                    self._draw_step(part)
                case HeldReply():
                    self._draw_review(part)
                case Break():
                    self._draw_break(part)
                case Usage():
                    hint = "a run inside a tool, or a refused reply"
                    self._mark("other usage", hint, self._latest()).details.add_usage(part)
        self._draw_unanswered_request()
        self._draw_handoff(self._timeline.active_agent_id)
        return self._lanes

    def _latest(self) -> float:
        """When the last lane, or the last of its calls, ended."""
        lanes = [lane for last in self._lanes[-1:] for lane in (last, *last.children)]
        ends = [span.end for lane in lanes for span in lane.spans]
        return max(ends, default=self._clock.read(self._timeline.started_at))

    def _mark(self, name: str, hint: str, at: float) -> Lane:
        lane = Lane("event", name, hint[:_HINT_LENGTH], spans=[Span("moment", at, at)])
        self._lanes.append(lane)
        return lane

    def _draw_input(self, message: Message) -> None:
        name = "correction" if message.from_library else "input"
        lane = self._mark(name, message.text, self._clock.read(message.created_at))
        lane.kind = "message"
        lane.details.add_text("Message", describe_message(message))

    def _draw_handoff(self, agent_id: str) -> None:
        if agent_id != self._agent_id:
            self._agent_id = agent_id
            self._mark("handoff", f"to {agent_id}", self._latest())

    def _draw_review(self, held: HeldReply) -> None:
        review = held.review
        start = self._latest() if review.since is None else self._clock.read(review.since)
        lane = self._mark("review", review.reason, start)
        lane.spans = [Span("waiting", start, max(start, self._clock.read(held.decided_at)))]
        lane.status = {None: "waiting", True: "completed", False: "rejected"}[held.accepted]
        if held.accepted is not None:
            decision = "accepted" if held.accepted else "refused"
            lane.details.add_fact("Decision", decision + _by(held.by))
        lane.details.add_text("Reason", review.reason)
        lane.details.add_text("Payload", review.payload)
        lane.details.add_text("Held reply", describe_message(review.reply))

    def _draw_break(self, pause: Break) -> None:
        self._draw_unanswered_request()
        start = self._clock.read(pause.start)
        if pause.status in ("stopped", "failed", "cancelled"):
            lane = self._mark(self._agent_id, pause.error or pause.reason or "", start)
            lane.status = pause.status
            lane.details.add_text("Error", pause.error)
            lane.details.add_text("Reason", pause.reason)
        if pause.end is not None and not self._nested:
            span = Span("pause", start, max(start, self._clock.read(pause.end)))
            hint = f"continued{_by(pause.by)}" if pause.by else "then continued"
            name = _BREAKS.get(pause.status, "not running")
            self._lanes.append(Lane("pause", name, hint, spans=[span]))

    # Requests

    def _request_lane(self, name: str, failures: list[FailedAttempt]) -> Lane:
        self._lanes.append(lane := Lane("model", name))
        lane.details.add_fact("Agent", self._agent_id)
        for failure in failures:
            kind = "cancelled" if failure.error == "cancelled" else "failed"
            about = [
                failure.model,
                failure.status and f"status {failure.status}",
                failure.request_id and f"request id {failure.request_id}",
                failure.error if kind == "failed" else None,
            ]
            note = " · ".join(each for each in about if each)
            self._add_attempt(lane, kind, failure.requested_at, failure.failed_at, note)
            lane.hint = failure.model or lane.hint
        return lane

    def _add_attempt(
        self, lane: Lane, kind: str, start: float | None, end: float | None, note: str = ""
    ) -> None:
        begins = self._clock.read(start)
        if lane.spans and begins > lane.spans[-1].end:
            lane.spans.append(Span("backoff", lane.spans[-1].end, begins))
        lane.spans.append(Span(kind, begins, max(begins, self._clock.read(end)), note))
        lane.status = kind
        if (attempts := sum(span.kind != "backoff" for span in lane.spans)) > 1:
            lane.tag = f"{attempts} attempts"

    def _step_lane(self) -> Lane:
        failures, self._failures = self._failures, []
        return self._request_lane(f"step {self._steps + 1}", failures)

    def _draw_unanswered_request(self) -> None:
        if self._failures:
            self._step_lane()

    def _draw_side_request(self, side: SideRequest) -> None:
        # A request that was too long is the step's own: it is why a summary was asked for.
        own = [each for each in self._failures if not each.error.startswith("ContextWindowError")]
        self._failures = [each for each in self._failures if each not in own]
        lane = self._request_lane("summary", own)
        self._add_attempt(lane, "replied", side.requested_at, side.replied_at)
        lane.hint = f"for step {self._steps + 1}"
        lane.details.add_usage(side.usage)
        lane.details.add_text("Reply", side.text)
        if side.request is not None:
            lane.request = self._conversation.add_side_request(side.request)

    def _draw_step(self, step: Step) -> None:
        self._draw_handoff(step.agent_id)
        calls = [self._draw_call(self._timeline.calls[call.id]) for call in step.tool_calls]
        if not step.model_attempts and not step.text:  # the application made the call itself
            self._lanes += calls
            return
        cancelled = step.finish_reason == "cancelled"
        if cancelled and self._failures and self._failures[-1].error == "cancelled":
            self._failures.pop()  # it is this attempt, whose text so far was kept
        lane = self._step_lane()
        kind = "cancelled" if cancelled else "replied"
        self._add_attempt(lane, kind, step.requested_at, step.replied_at, step.model or "")
        lane.hint, lane.children = step.model or lane.hint, calls
        _describe_reply(step, lane.details)
        if outline := self._timeline.requests.get(step.index):
            lane.request = self._conversation.add_step_request(outline)
        else:
            lane.details.add_fact("Request", "not kept with this run")
        self._steps = step.index + 1

    # Calls

    def _draw_call(self, history: CallHistory) -> Lane:
        call = history.call
        arguments = next(
            (each.arguments for each in reversed(history.decisions) if each.arguments),
            call.arguments,
        )
        lane = Lane("call", call.name, "" if arguments == "{}" else arguments[:_HINT_LENGTH])
        if call.name in ("context.sleep", "context.wait_for"):
            lane.kind, lane.name = "wait", call.name.removeprefix("context.")
        spans = map(self._span, history.periods)
        lane.spans = [s for s in spans if s.kind != "queued" or s.end - s.start >= _NOTICEABLE]
        lane.status, lane.tag = _status(history), _tag(history)
        lane.progress = [
            (self._clock.read(at), json.dumps(value, ensure_ascii=False))
            for at, value in history.progress
        ]
        _describe_call(history, lane.details)

        lane.children = [self._draw_call(inner) for inner in history.calls]
        for sub_agent in history.sub_agents:
            lane.children += _AgentLanes(sub_agent, self._clock, self._library, nested=True).draw()
            lane.details.add_usage(sub_agent.usage, sub_agent.cost_is_known)
        if history.undo is not None:
            lane.children.append(undo := self._draw_call(history.undo))
            undo.kind, undo.name, undo.hint = "undo", f"undo {call.name}", ""
        return lane

    def _span(self, period: CallPeriod) -> Span:
        start = self._clock.read(period.start)
        note = f"for {WAITS[period.waits_for]}" if period.waits_for else ""
        return Span(period.kind, start, max(start, self._clock.read(period.end)), note)


def _by(person: str | None) -> str:
    return f" by {person}" if person else ""


def _status(history: CallHistory) -> str:
    """What the call is doing, or how it ended."""
    periods = [each for each in history.periods if each.kind != "queued"]
    if not periods or (not history.attempts and periods[-1].kind == "waiting" and periods[-1].end):
        return "not_started"
    last = periods[-1]
    if last.end is not None and last.kind in ("waiting", "paused", "undoing"):
        return "interrupted"
    return last.kind


def _tag(history: CallHistory) -> str:
    if history.undo is not None:
        outcome = _status(history.undo)
        return "undone" if outcome == "completed" else f"undo {outcome.replace('_', ' ')}"
    if history.attempts > 1:
        return f"{history.attempts} attempts"
    if history.decisions and history.decisions[-1].decision == "output":
        return _DECISIONS["output"]
    return "sub-agent" if history.sub_agents else "durable" if history.calls else ""


def _describe_call(history: CallHistory, details: Details) -> None:
    details.add_fact("Call id", history.call.id)
    details.add_json("Input", history.call.arguments)
    for each in history.decisions:
        details.add_fact("Decision", _DECISIONS[each.decision] + _by(each.by))
        if each.arguments is not None:
            details.add_json("Edited input", each.arguments)
    if history.progress_dropped:
        details.add_fact("Earlier progress", f"{history.progress_dropped:,} reports not kept")
    for period in history.periods:
        details.add_text(
            "Error" if period is history.periods[-1] else "Earlier error", period.error
        )
    details.add_text("Result", history.result)
    details.add_text("Attachments", describe_attachments(history.attachments) or None)


def _describe_reply(step: Step, details: Details) -> None:
    details.add_fact("Provider", step.provider)
    details.add_fact("Finish reason", step.finish_reason)
    details.add_fact("Request id", step.request_id)
    details.add_usage(step.usage)
    details.add_text("Reasoning", step.reasoning or None)
    reply = describe_message(Message("assistant", step.text, step.tool_calls))
    details.add_text("Reply", reply or None)
    for hosted in step.hosted_calls:
        exchange = {"input": hosted.input, "output": hosted.output}
        details.add_text(f"{hosted.name}, run by the provider", exchange)
    sources = [" ".join(filter(None, [each.title, each.url])) for each in step.citations]
    details.add_text("Sources", "\n".join(sources) or None)
