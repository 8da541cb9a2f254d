"""The run's state machine: the fold of its journal.

Rules:
- Only `apply` changes a `Record`, so replaying the journal rebuilds it exactly.
- `phase`, which says what happens next, depends on the record alone.
- Only the last step can be open. Its results join `messages` together, in call order, once each of
  its calls is closed. So `messages` can be sent to a model whenever the phase is "ask".

Calls form a tree. A step holds the calls that the model made. A durable call holds the `calls`
that its tool made, and a sub-agent's call holds a whole `child` record. Every call in the tree
goes through the same transitions.
"""

import copy
from collections.abc import Callable, Iterable, Sequence, Set
from typing import Any, Literal

import attrs
from msgspec import UNSET, Struct, field
from msgspec.structs import replace

from . import journal as j
from .jsontext import dumps, shorten
from .messages import Message, ToolCall
from .model import NO_USAGE, ModelResponse, Usage
from .patches import apply_patch

# What happens next: ask the model, review its reply, run its calls, or take its answer.
Phase = Literal["ask", "review", "calls", "answer"]

UNDO = "(undo)"  # a call's undo is kept among the calls inside it, under this key
SLEEP, WAIT_FOR = (
    "context.sleep",
    "context.wait_for",
)  # no tool can have a wait's name


# These are structs, like the entries in them, because structs are made and copied in C.
class CallRecord(Struct, eq=False):
    """Everything that is known about one call."""

    call: ToolCall
    original: ToolCall | None = None  # as it was asked for, if a person has edited it since
    waits: j.CallWaits | None = None
    decided: j.Decided | None = None
    permitted: bool = False  # a decision allows one start
    approved_input: Any = UNSET
    started: j.CallStarted | None = None
    started_at: float | None = None  # entering a durable tool again does not change this
    ended: j.CallEnded | None = None
    end_order: int = 0  # where `ended` is in the journal of the whole tree
    closed: bool = False  # its caller has been told how it ended
    message: Message | None = None  # what the model was told
    before_start: "CallRecord | None" = None  # for `CallWithdrawn`

    # The rest is for durable calls.
    calls: "dict[str, CallRecord]" = field(default_factory=dict)
    child: "Record | None" = None
    advanced: j.CallAdvanced | None = None
    progress: tuple[tuple[float, Any], ...] = ()  # from before its pauses
    worked: float = 0
    undoing: j.CallEnded | None = None
    undone: bool = False
    restarts: int = 0
    used_deliveries: frozenset[str] = frozenset()  # the names that served it before a restart

    @property
    def durable(self) -> bool:
        """Whether the call has started, and keeps its effects in the calls inside it."""
        return self.child is not None or (self.started is not None and self.started.durable)

    @property
    def waits_for(self) -> j.WaitKind | None:
        if self.waits is None:
            return None
        return "nested" if self.waits.kind == "sub_agent" else self.waits.kind


class StepRecord(Struct, eq=False):
    """One reply of the model, and its calls."""

    reply: j.Replied
    position: int  # of the reply, in `Record.messages`
    state: Any  # as it was when the model replied
    agent_id: str
    calls: dict[str, CallRecord]
    open_count: int
    needs_review: bool
    request: dict[str, Any] | None
    lead_up: tuple[j.RequestFailed | j.Spent, ...]  # the other requests since the step before
    review: j.Reviewed | None = None
    steers: bool = False  # one of its calls has `next_turn_params`

    @property
    def held(self) -> j.Reviewed | None:
        """The review that keeps this reply waiting for a person, if there is one."""
        return self.review if self.needs_review else None

    @property
    def withheld(self) -> bool:
        """Whether this reply has yet to pass its review, or was refused."""
        return self.needs_review or (self.review is not None and self.review.refused)


class HandoffRecord(Struct, frozen=True):
    by: str | None
    position: int  # the number of messages that came before the new agent's first request


class Record:
    """Everything that is known about a run."""

    __slots__ = (
        "active_agent_id", "began", "call_ids", "elapsed", "ended", "forked_from", "handoff",
        "inherited", "input_index", "journal", "latest_start", "lead_up", "messages", "notes",
        "orphanings", "queued", "released", "spent", "state", "step_views", "steps", "unpriced",
    )  # fmt: skip

    def __init__(
        self, began: j.Began, inherited: Sequence[Message] = (), call_ids: Set[str] | None = None
    ) -> None:
        """`call_ids` are those in `inherited`. Giving them saves a search of every message."""
        self.began = began
        self.latest_start: j.Began | j.Resumed = began
        self.inherited = inherited  # from the earlier runs of a stored conversation
        self.journal: list[j.Entry] = [began]
        self.messages = [*inherited, *began.history]
        self.input_index = len(self.messages)  # where this run's own messages begin
        unsearched = self.messages if call_ids is None else began.history
        self.call_ids = set(call_ids or ())
        self.call_ids.update([call.id for message in unsearched for call in message.tool_calls])
        self.queued: list[j.InputGiven] = []
        self.steps: list[StepRecord] = []
        self.step_views: list[Any] = []  # a cache, of the steps that can no longer change
        self.lead_up: tuple[j.RequestFailed | j.Spent, ...] = ()
        self.notes: dict[str, Any] = {}
        self.state = began.state
        self.spent: list[Usage] = []
        self.unpriced = False
        self.elapsed = 0.0
        self.ended: j.Ended | None = None
        self.released = False
        self.orphanings = 0  # owners that have died since the run last made progress
        self.active_agent_id = began.agent_id
        self.handoff: HandoffRecord | None = None
        self.forked_from: str | None = None

    @classmethod
    def replay(cls, entries: Iterable[j.Entry], inherited: Sequence[Message] = ()) -> "Record":
        """Fold a journal that was read from outside. Raises `ValueError` if it makes no sense."""
        entries = iter(entries)
        if not isinstance(began := next(entries, None), j.Began):
            raise ValueError("this run is damaged: its journal has no beginning")
        record = cls(began, inherited)
        for number, entry in enumerate(entries, 1):
            try:
                record.apply(entry)
            except LookupError:
                raise ValueError(
                    f"this run is damaged: entry {number} does not follow from those before it"
                ) from None
        return record

    def apply(self, entry: j.Entry, order: int = 0) -> None:
        """Add one fact. Raises `LookupError` if it is about something that never happened.

        A sub-agent's record is given the entry's `order` in the journal of the whole tree.
        """
        kind = type(entry)
        if transition := _RUN_TRANSITIONS.get(kind):
            transition(self, entry)
        else:
            _apply_to_step(self, entry, order or len(self.journal))
        if kind in _MAY_SPEND and (usage := usage_of(entry)) is not None:
            self.spent.append(usage)
            self.unpriced |= usage.cost is None
        if self.orphanings and _is_progress(j.innermost(entry)):
            self.orphanings = 0
        self.journal.append(entry)

    def copy(self, changing_steps: int = 1) -> "Record":
        """A copy to continue. It shares all but the last `changing_steps` steps with this one."""
        other = copy.copy(self)
        for name in ("journal", "messages", "call_ids", "queued", "notes", "spent", "step_views"):
            setattr(other, name, getattr(self, name).copy())
        other.steps = self.steps[:-changing_steps] + [
            replace(step, calls=_copy_calls(step.calls)) for step in self.steps[-changing_steps:]
        ]
        return other

    @property
    def usage(self) -> Usage:
        """The total of `spent`, which is added up only when someone asks."""
        if len(self.spent) != 1:
            self.spent = [sum(self.spent, NO_USAGE)]
        return self.spent[0]

    @property
    def phase(self) -> Phase:
        if not self.steps:
            return "ask"
        step = self.steps[-1]
        if step.needs_review:
            return "review"
        if step.open_count:
            return "calls"
        if self.queued or len(self.messages) > step.position + 1:
            return "ask"
        return "answer"

    @property
    def has_input(self) -> bool:
        """False until the run's first message has passed its guardrails."""
        return self.began.without_input or len(self.messages) + len(self.queued) > self.input_index

    def open_calls(self) -> list[CallRecord]:
        """The last step's calls that have no result yet, in call order."""
        calls = self.steps[-1].calls.values() if self.steps else ()
        return [call for call in calls if not call.closed]


def _copy_calls(calls: dict[str, CallRecord]) -> dict[str, CallRecord]:
    # An undo can reach any step of a sub-agent, so all of those are copied.
    return {
        key: replace(
            call,
            calls=_copy_calls(call.calls),
            child=call.child and call.child.copy(len(call.child.steps) + 1),
        )
        for key, call in calls.items()
    }


_MAY_SPEND = frozenset({j.Replied, j.Spent, j.Within, j.Nested})


def usage_of(entry: j.Entry) -> Usage | None:
    """What `entry` adds to the run's usage, if anything."""
    entry = j.innermost(entry)
    if isinstance(entry, j.Replied) and entry.response.finish_reason != "cancelled":
        return entry.response.usage
    return entry.usage if isinstance(entry, j.Spent) else None


def _is_progress(entry: j.Entry) -> bool:
    return isinstance(entry, j.Replied) or (isinstance(entry, j.CallEnded) and entry.told)


# Transitions of the run


def _resume(record: Record, entry: j.Resumed) -> None:
    record.orphanings += record.ended is None and not record.released
    record.ended, record.released, record.latest_start = None, False, entry


def _release(record: Record, entry: j.Released) -> None:
    record.released, record.elapsed = True, entry.elapsed


def _end(record: Record, entry: j.Ended) -> None:
    if entry.answered and not record.steps:
        raise LookupError("an answer needs a reply")
    record.ended, record.elapsed, record.orphanings = entry, entry.elapsed, 0


def _fork(record: Record, entry: j.Forked) -> None:
    record.forked_from = entry.run_id
    for call in record.open_calls():
        call.waits, call.decided, call.permitted, call.approved_input = None, None, False, UNSET
        step = record.steps[-1]
        step.needs_review, step.review = step.reply.needs_review, None


def _set_state(record: Record, entry: j.StateSet) -> None:
    record.state = entry.state


def _patch_state(record: Record, entry: j.StatePatched) -> None:
    record.state = apply_patch(record.state, entry.patch)


def _note(record: Record, entry: j.Noted) -> None:
    record.notes[entry.key] = entry.value


def _hand_off(record: Record, entry: j.HandedOff) -> None:
    record.active_agent_id = entry.agent_id
    record.handoff = HandoffRecord(entry.by, len(record.messages))


def _next_message_id(record: Record) -> str:
    return f"{record.began.run_id}:{len(record.journal)}"


def _add_messages(record: Record, messages: Iterable[Message]) -> None:
    if record.steps and record.steps[-1].open_count:
        raise LookupError("calls are still open")
    record.messages += messages


def _give_input(record: Record, entry: j.InputGiven) -> None:
    if entry.message.id is None:  # format 1 had no ids
        message = attrs.evolve(entry.message, id=_next_message_id(record), created_at=entry.at)
        entry = replace(entry, message=message)
    if entry.queued or entry.unchecked:
        record.queued.append(entry)
    else:
        _add_messages(record, (entry.message,))


def _take_input(record: Record, entry: j.InputTaken) -> None:
    taken = [given.message for given in record.queued[: entry.count]]
    _add_messages(record, taken if entry.instead is None else entry.instead)
    del record.queued[: entry.count]


def _refuse_input(record: Record, entry: j.InputRefused) -> None:
    del record.queued[entry.position]


def _note_request(record: Record, entry: j.RequestFailed | j.Spent) -> None:
    if entry.at is not None:
        record.lead_up += (entry,)


def _open_step(record: Record, reply: j.Replied) -> None:
    response, request = reply.response, reply.request
    if isinstance(request, list):
        before = record.steps[-1].request
        request = apply_patch(before, request) if request else before
    step = StepRecord(
        reply,
        position=len(record.messages),
        state=record.state,
        agent_id=record.active_agent_id,
        calls={call.id: CallRecord(call) for call in response.tool_calls},
        open_count=len(response.tool_calls),
        needs_review=reply.needs_review,
        request=request,
        lead_up=record.lead_up,
    )
    message = Message(
        "assistant",
        response.text,
        response.tool_calls,
        native=response.native,
        id=_next_message_id(record),
        created_at=reply.at,
    )
    _add_messages(record, (message,))
    record.call_ids.update(step.calls)
    record.steps.append(step)
    record.lead_up = ()


def _open_step_without_model(record: Record, entry: j.CallRequested) -> None:
    response = ModelResponse(tool_calls=[entry.call])
    _open_step(record, j.Replied(response, entry.at, entry.at, attempts=0))


def _review(record: Record, entry: j.Reviewed) -> None:
    step = record.steps[-1]
    step.review, step.needs_review = entry, entry.reason is not None


# `Began` is not here: it makes a record, and can never be applied to one.
_RUN_TRANSITIONS: dict[type[j.Entry], Callable[[Record, Any], None]] = {
    j.Resumed: _resume,
    j.Released: _release,
    j.Ended: _end,
    j.Forked: _fork,
    j.StateSet: _set_state,
    j.StatePatched: _patch_state,
    j.Noted: _note,
    j.HandedOff: _hand_off,
    j.InputGiven: _give_input,
    j.InputTaken: _take_input,
    j.InputRefused: _refuse_input,
    j.RequestFailed: _note_request,
    j.Spent: _note_request,
    j.Replied: _open_step,
    j.CallRequested: _open_step_without_model,
    j.Reviewed: _review,
}


# Transitions of calls


def _apply_to_step(record: Record, entry: Any, order: int) -> None:
    """Apply an entry about one of the model's calls, and keep the messages in line with it."""
    if (kind := type(entry)) is j.Began:
        raise LookupError("the run has begun already")
    step = record.steps[-1]
    if entry.call_id not in step.calls:  # an undo can be for a call of an earlier step
        step = next((each for each in record.steps if entry.call_id in each.calls), step)
    call = _apply_to_call(step.calls, entry, order)
    if kind is j.CallEnded and entry.told:
        _give_result_to_model(record, step, call, entry)
    elif kind is j.Decided and entry.arguments is not None:
        # The history shows the edited call, which is the one that runs. No request has had it yet.
        calls = [each.call for each in step.calls.values()]
        message = record.messages[step.position]
        record.messages[step.position] = attrs.evolve(message, tool_calls=calls)


def _give_result_to_model(
    record: Record, step: StepRecord, call: CallRecord, entry: j.CallEnded
) -> None:
    failed = entry.outcome != "completed"
    shown = (entry.told_instead or entry.error) if failed else entry.result
    call.message = Message(
        "tool",
        shorten(shown if isinstance(shown, str) else dumps(shown), entry.max_chars),
        tool_call_id=entry.call_id,
        is_error=failed,
        attachments=entry.attachments,
        id=_next_message_id(record),
        created_at=entry.at,
        pinned=entry.pinned,
    )
    step.open_count -= 1
    step.steers |= entry.steers
    if entry.hands_to is not None:
        record.active_agent_id = entry.hands_to
        record.handoff = HandoffRecord(step.agent_id, step.position + 1 + len(step.calls))
    if not step.open_count:
        record.messages += [each.message for each in step.calls.values() if each.message]


def _apply_to_call(calls: dict[str, CallRecord], entry: Any, order: int) -> CallRecord:
    if transition := _CALL_TRANSITIONS.get(type(entry)):
        if (call := calls[entry.call_id]).closed:
            raise LookupError("the call has its result")
        transition(call, entry)
        if entry is call.ended:
            call.end_order = order
    elif isinstance(entry, j.CallRequested):
        if entry.call.id in calls:
            raise LookupError("the call has been requested already")
        call = calls[entry.call.id] = CallRecord(entry.call)
    elif isinstance(entry, j.Within):
        _apply_to_call((call := calls[entry.call_id]).calls, entry.entry, order)
    else:
        _apply_to_child(call := calls[entry.call_id], entry.entry, order)
    return call


def _apply_to_child(call: CallRecord, entry: j.Entry, order: int) -> None:
    if call.child is not None:
        call.child.apply(entry, order)
    elif isinstance(entry, j.Began) and not call.closed:
        call.child = Record(entry)
    else:
        raise LookupError("the sub-agent has not begun")


def _wait(call: CallRecord, entry: j.CallWaits) -> None:
    call.waits, call.permitted = entry, False
    call.worked += entry.worked
    call.progress += entry.progress


def _decide(call: CallRecord, entry: j.Decided) -> None:
    if entry.decision == "approval" and call.waits is not None:
        call.approved_input = call.waits.input
    elif entry.arguments is not None:
        call.original = call.original or call.call
        call.call = ToolCall(call.call.id, call.call.name, entry.arguments)
        call.approved_input = entry.input
    elif entry.decision == "rerun" and call.durable and call.ended and not entry.goes_on:
        # It starts again from nothing, where entering it again would go on from its last call.
        call.used_deliveries = _used_deliveries(call)
        call.calls, call.child, call.advanced, call.progress = {}, None, None, ()
        call.ended = replace(call.ended, progress=(), progress_dropped=0)
        call.undone, call.restarts = False, call.restarts + 1
    call.decided, call.waits = entry, None
    call.permitted = entry.decision in ("approval", "edit", "rerun")


def _used_deliveries(call: CallRecord) -> frozenset[str]:
    was_served = call.ended is not None and call.ended.outcome == "completed" and not call.decided
    if call.call.name == WAIT_FOR and was_served:
        return frozenset([call.call.id])
    steps = call.child.steps if call.child else ()
    inside = [*call.calls.values(), *(each for step in steps for each in step.calls.values())]
    return call.used_deliveries.union(*map(_used_deliveries, inside))


def _start(call: CallRecord, entry: j.CallStarted) -> None:
    call.before_start = replace(call, before_start=None)
    if call.started_at is None or not entry.durable or call.permitted:
        call.started_at = entry.at
    if entry.durable and call.ended is not None:  # it was cut off, and will not repeat its progress
        call.progress = call.ended.progress
    call.started, call.ended, call.waits, call.permitted = entry, None, None, False


def _withdraw(call: CallRecord, _entry: j.CallWithdrawn) -> None:
    if (before := call.before_start) is None:
        raise LookupError("the call has not started")
    call.started, call.started_at, call.ended = before.started, before.started_at, before.ended
    call.waits, call.permitted, call.before_start = before.waits, before.permitted, None


def _advance(call: CallRecord, entry: j.CallAdvanced) -> None:
    call.advanced = entry


def _begin_undo(call: CallRecord, entry: j.UndoBegan) -> None:
    call.undoing, call.waits = entry.ending, None


def _end_call(call: CallRecord, entry: j.CallEnded) -> None:
    call.ended, call.closed, call.waits, call.before_start = entry, entry.told, None, None
    call.undone |= call.undoing is not None
    call.undoing, call.worked = None, 0


_CALL_TRANSITIONS: dict[type[j.Entry], Callable[[CallRecord, Any], None]] = {
    j.CallWaits: _wait,
    j.Decided: _decide,
    j.CallStarted: _start,
    j.CallWithdrawn: _withdraw,
    j.CallAdvanced: _advance,
    j.UndoBegan: _begin_undo,
    j.CallEnded: _end_call,
}
