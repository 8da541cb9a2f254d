"""What happened in a run, and when: a read-only view of a journal, for those who look back.

`run.steps` says how things ended. A timeline also says how they got there: each wait, decision and
attempt, the calls that are still open, what sub-agents did, and the times when nobody ran the run.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal

import attrs
from msgspec import UNSET

from . import journal as j, tree
from .attachments import Attachment
from .copies import copied_on_read
from .messages import Message, ToolCall
from .model import Usage
from .pauses import PendingReview, view_review
from .record import UNDO, Record
from .requests import OutlineReader, RequestOutline
from .steps import FailedAttempt, SideRequest, Step, view_attempt, view_side_request, view_step

PeriodKind = Literal[j.Outcome, "queued", "waiting", "running", "paused", "interrupted", "undoing"]


@attrs.frozen
class CallPeriod:
    """A stretch of time that a call spent in one way."""

    kind: PeriodKind
    """`queued`, `waiting`, or `undoing` the calls inside it. Time spent in the tool is named for
    how it ended: an outcome, `paused`, `interrupted` by a crash, or still `running`. A call that
    got its outcome outside the tool, such as a rejected one, ends with a period of no length."""
    start: float
    """When it began, in seconds since the epoch."""
    end: float | None = None
    """When it ended, or `None` if it has not."""
    waits_for: j.WaitKind | None = None
    """While `waiting`: a pending call's kind, `sleep`, or `nested` for the calls inside it."""
    until: float | None = None
    """The deadline of that wait, if it has one."""
    error: str | None = None
    """What went wrong, if `kind` is an outcome other than `completed`."""


@attrs.frozen
class CallDecision:
    """What a continuation decided about a call."""

    decision: j.Decision
    """`approval`, `edit`, `rerun`, `rejection` or `output`."""
    by: str | None
    """The `by` of that continuation."""
    at: float
    """When it was decided, in seconds since the epoch."""
    arguments: str | None = None
    """The arguments that an edit gave the call, as JSON text."""


@copied_on_read("result", "progress")
@attrs.frozen
class CallHistory:
    """Everything that has happened to one call, whether or not it has ended."""

    call: ToolCall
    """The call as it was asked for. A wait is named `context.sleep` or `context.wait_for`."""
    periods: tuple[CallPeriod, ...]
    """How it spent its time, in order."""
    attempts: int
    """How many times its tool was started. Going on after a pause is not a new start."""
    decisions: tuple[CallDecision, ...]
    """Each decision about it, in order."""
    result: Any
    """What it last returned or was given as its result, as JSON values."""
    attachments: tuple[Attachment, ...]
    """The images and files that came with that result."""
    progress: tuple[tuple[float, Any], ...]
    """The time and value of each report that has been saved."""
    progress_dropped: int
    """How many earlier reports did not fit the limits."""
    calls: "tuple[CallHistory, ...]"
    """The calls and waits inside a durable tool."""
    sub_agents: "tuple[Timeline, ...]"
    """What its sub-agent did. There are several if a rerun started it again."""
    undo: "CallHistory | None"
    """Its undo, if that was begun."""


@attrs.frozen
class Break:
    """A time when nobody was running the run: after it ended or paused, or its owner went."""

    status: Literal[j.Ending, "released", "lost", "forked"]
    """The run's status, or `released` after a shutdown, `lost` after a crash, or `forked` for the
    time between the steps that a fork copied and the fork itself."""
    start: float
    """When it began, in seconds since the epoch. For `lost`, the last time that was saved."""
    reason: str | None = None
    """The run's `stop_reason` at that time."""
    error: str | None = None
    """The run's `error` at that time."""
    end: float | None = None
    """When the run was continued, or `None` if it has not been."""
    by: str | None = None
    """The `by` of that continuation."""


@attrs.frozen
class HeldReply:
    """A reply that `human_review` held, and what became of it."""

    review: PendingReview
    """What the person was asked about."""
    accepted: bool | None = None
    """Whether the reply was accepted, or `None` if it is still held."""
    by: str | None = None
    """Who decided."""
    decided_at: float | None = None
    """When they did, in seconds since the epoch."""


TimelinePart = Message | FailedAttempt | SideRequest | Step | HeldReply | Break | Usage
"""One thing that happened in a run, as `Timeline.parts` lists them."""


@copied_on_read("output")
@attrs.frozen
class Timeline:
    """What one agent's run did, in order."""

    agent_id: str
    """The agent that began the run."""
    active_agent_id: str
    """The agent that has the conversation now."""
    started_at: float
    """The earliest time in it, in seconds since the epoch. A fork keeps its original's times."""
    updated_at: float
    """The latest time in it."""
    parts: tuple[TimelinePart, ...]
    """What happened. A `Message` is input. A `Usage` was spent outside any step, by a run inside
    a tool or on a reply that a guardrail refused."""
    calls: Mapping[str, CallHistory]
    """The history of each call in the steps' `tool_calls`, by its id."""
    messages: tuple[Message, ...]
    """The conversation, as in `run.messages`."""
    requests: Mapping[int, RequestOutline]
    """By step index, each request that was kept. Reading all of these takes time in proportion to
    the run, where each `step.request` holds the whole conversation again."""
    usage: Usage
    """The total, as in `run.usage`."""
    cost_is_known: bool
    """False if any request had no price."""
    output: Any
    """The final answer as JSON values, or `None` if there is none."""


def view_timeline(record: Record) -> Timeline:
    builder = _RunBuilder(record.began, record.inherited)
    for entry in record.journal[1:]:
        builder.apply(entry)
    return builder.build()


class _RunBuilder:
    """Follows the journal of one agent. A sub-agent has a builder of its own."""

    def __init__(self, began: j.Began, inherited: Sequence[Message] = ()) -> None:
        self._record = Record(began, inherited)
        self._parts: list[TimelinePart | int] = []  # a step's index stands for it until the end
        self._calls: dict[str, _CallBuilder] = {}
        self._seen_input: set[str | None] = set()
        self._open_break: int | None = None  # these two are indexes into `_parts`
        self._open_review: int | None = None
        self._started_at = began.at
        self._latest: float | None = None  # in a fork, the entries are older than `began`

    @property
    def _now(self) -> float:
        return self._started_at if self._latest is None else self._latest

    def apply(self, entry: j.Entry) -> None:
        record, before, count = self._record, self._now, len(self._record.messages)
        record.apply(entry)
        if (at := getattr(j.innermost(entry), "at", None)) is not None:
            self._started_at = min(self._started_at, at)
            self._latest = max(self._now, at)
        match entry:
            case j.InputGiven(unchecked=False):
                self._add_input(
                    [record.queued[-1].message if entry.queued else record.messages[-1]]
                )
            case j.InputTaken():
                self._add_input(record.messages[count:])
            case j.RequestFailed():
                self._parts.append(view_attempt(entry))
            case j.Spent():
                self._parts.append(entry.usage if entry.at is None else view_side_request(entry))
            case j.Replied() | j.CallRequested():
                self._parts.append(len(record.steps) - 1)
                for call_id, call in record.steps[-1].calls.items():
                    self._calls[call_id] = _CallBuilder(call.call, self._now)
            case j.Reviewed():
                self._review(entry)
            case j.Ended():
                self._begin_break(Break(entry.status, entry.at, entry.reason, entry.error))
            case j.Released():
                self._begin_break(Break("released", entry.at))
            case j.Forked():
                self._begin_break(Break("forked", self._now))
            case j.Resumed():
                self._resume(entry, before)
            case _ if isinstance(entry, j.CallEntry):
                self._calls[entry.call_id].apply(entry, self._now)

    def _add_input(self, messages: Iterable[Message]) -> None:
        for message in messages:
            if message.id is None or message.id not in self._seen_input:
                self._seen_input.add(message.id)
                self._parts.append(attrs.evolve(message, created_at=self._now))

    def _review(self, entry: j.Reviewed) -> None:
        if entry.reason is not None:
            review = view_review(tree.HeldStep(self._record, entry, tree.ROOT))
            self._open_review = len(self._parts)
            self._parts.append(HeldReply(review))
        elif self._open_review is not None:
            self._amend(
                self._open_review, accepted=not entry.refused, by=entry.by, decided_at=self._now
            )
            self._open_review = None

    def _amend(self, index: int, **changes: Any) -> None:
        part: Any = self._parts[index]
        self._parts[index] = attrs.evolve(part, **changes)

    def _begin_break(self, pause: Break) -> None:
        self._end_break(pause.start, None)
        self._open_break = len(self._parts)
        self._parts.append(pause)
        self.stop_calls(pause.start)

    def _end_break(self, at: float, by: str | None) -> None:
        if self._open_break is not None:
            self._amend(self._open_break, end=at, by=by)
            self._open_break = None

    def _resume(self, entry: j.Resumed, last_saved: float) -> None:
        if self._open_break is None:
            self._begin_break(Break("lost", last_saved))
        self._end_break(entry.at, entry.by)
        for call in self._record.open_calls():
            self._calls[call.call.id].queue(entry.at)

    def stop_calls(self, at: float) -> None:
        for call in self._record.open_calls():
            self._calls[call.call.id].stop(at)

    def end_waits(self, at: float) -> None:
        for call in self._record.open_calls():
            self._calls[call.call.id].end_waits(at)

    def build(self) -> Timeline:
        record, reader = (
            self._record,
            OutlineReader(self._record.messages, self._record.input_index),
        )
        requests = {
            index: outline
            for index, step in enumerate(record.steps)
            if step.request and (outline := reader.read(step.request, step.position))
        }
        output = None
        if record.ended and record.ended.answered:
            text = record.steps[-1].reply.response.text
            output = text if record.ended.output is UNSET else record.ended.output
        return Timeline(
            record.began.agent_id,
            record.active_agent_id,
            self._started_at,
            self._now,
            tuple(view_step(record, p) if isinstance(p, int) else p for p in self._parts),
            {call_id: call.build() for call_id, call in self._calls.items()},
            tuple(tree.transcript(record)),
            requests,
            record.usage,
            not record.unpriced,
            output,
        )


class _CallBuilder:
    """Follows the entries of one call. Only its last period can be open."""

    def __init__(self, call: ToolCall, at: float) -> None:
        self._call = call
        self._periods = [CallPeriod("queued", at)]
        self._attempts = 0
        self._goes_on = False  # the next start continues the last one
        self._before_start = (list(self._periods), 0, False)  # for `CallWithdrawn`
        self._decisions: list[CallDecision] = []
        self._ended: j.CallEnded | None = None
        self._progress: tuple[tuple[float, Any], ...] = ()
        self._calls: list[_CallBuilder] = []  # a rerun may use a key again
        self._by_key: dict[str, _CallBuilder] = {}
        self._sub_agents: list[_RunBuilder] = []

    @property
    def _state(self) -> PeriodKind | None:
        return self._periods[-1].kind if self._periods[-1].end is None else None

    def apply(self, entry: j.CallEntry, latest: float) -> None:
        """`latest` is the latest time in the journal so far, for entries that have none."""
        now = getattr(entry, "at", None) or latest
        match entry:
            case j.CallStarted():
                self._before_start = (self._periods[-1:], self._attempts, self._goes_on)
                self._attempts += not self._goes_on
                self._goes_on = entry.durable
                self._begin(CallPeriod("running", now))
            case j.CallWithdrawn():
                self._periods[-2:], self._attempts, self._goes_on = self._before_start
            case j.CallWaits():
                self._goes_on |= self._state == "running"
                self._progress += entry.progress
                kind: j.WaitKind = "nested" if entry.kind == "sub_agent" else entry.kind
                self._begin(CallPeriod("waiting", now, waits_for=kind, until=entry.until))
            case j.Decided():
                self._decisions.append(CallDecision(entry.decision, entry.by, now, entry.arguments))
                self._goes_on &= entry.decision != "rerun"
                self._begin(CallPeriod("queued", now))
            case j.UndoBegan():
                now = max(now, entry.ending.at)
                self._close(now, running_as=entry.ending.outcome)
                self._periods.append(CallPeriod("undoing", now))
            case j.CallEnded():
                # The ending of a call that is undone was dated before its undos.
                self._end(entry, latest if self._state == "undoing" else now)
            case j.Within(entry=j.CallRequested(call=call, at=at)):
                self._by_key[call.id] = _CallBuilder(call, at)
                self._calls.append(self._by_key[call.id])
            case j.Within(entry=inner) if not isinstance(inner, j.CallRequested):
                self._by_key[inner.call_id].apply(inner, now)
            case j.Nested(entry=j.Began() as began):
                self._sub_agents.append(_RunBuilder(began))
            case j.Nested():
                self._sub_agents[-1].apply(entry.entry)

    def _close(self, at: float, running_as: PeriodKind) -> None:
        if (state := self._state) is not None:
            last, kind = self._periods[-1], running_as if state == "running" else state
            self._periods[-1] = attrs.evolve(last, kind=kind, end=max(at, last.start))

    def _begin(self, period: CallPeriod) -> None:
        self._close(period.start, running_as="paused")
        self._periods.append(period)

    def _end(self, entry: j.CallEnded, at: float) -> None:
        if self._state != "running":
            self._begin(CallPeriod("running", at))
        self._close(at, running_as=entry.outcome)
        self._periods[-1] = attrs.evolve(self._periods[-1], error=entry.error)
        self._ended, self._progress = entry, entry.progress or self._progress
        if entry.told:
            self.end_waits(at)

    def queue(self, at: float) -> None:
        """The run goes on, so a call that has never started is waiting for its turn again."""
        if self._state is None and self._periods[-1].kind == "queued":
            self._periods.append(CallPeriod("queued", at))

    def stop(self, at: float) -> None:
        """Nobody runs the run after `at`. Only waits go on."""
        if self._state != "waiting":
            self._close(at, running_as="interrupted")
        for call in self._by_key.values():
            call.stop(at)
        for sub_agent in self._sub_agents[-1:]:
            sub_agent.stop_calls(at)

    def end_waits(self, at: float) -> None:
        """The call is over, so nothing inside it is waited for any more."""
        self._close(at, running_as="interrupted")
        for call in self._by_key.values():
            call.end_waits(at)
        for sub_agent in self._sub_agents[-1:]:
            sub_agent.end_waits(at)

    def build(self) -> CallHistory:
        undo, ended = self._by_key.get(UNDO), self._ended
        return CallHistory(
            self._call,
            tuple(
                each for each in self._periods if each.kind != "queued" or each.end != each.start
            ),
            self._attempts,
            tuple(self._decisions),
            ended.result if ended else None,
            ended.attachments if ended else (),
            self._progress,
            ended.progress_dropped if ended else 0,
            tuple(call.build() for call in self._calls if call is not undo),
            tuple(sub_agent.build() for sub_agent in self._sub_agents),
            undo.build() if undo else None,
        )
