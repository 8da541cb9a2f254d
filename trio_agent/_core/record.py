"""The run's state machine: the fold of its journal.

Rules:
- Nothing changes a `Record` but `apply`, so replaying the journal rebuilds it exactly.
- `phase`, which says what happens next, depends on the record alone.
- Only the last step can be open. Its results join `messages` together, in call order, when the
  last of them has been told to the model; so `messages` is sendable whenever the phase is "ask".
"""

import copy
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Literal

import attrs
from msgspec import Struct
from msgspec.structs import replace

from . import journal as j
from .jsontext import dumps, shorten
from .messages import Message, ToolCall
from .model import NO_USAGE, Usage

# What happens next: ask the model, review its reply, run its calls, or take its answer.
Phase = Literal["ask", "review", "calls", "answer"]


# Structs, like the entries in them, because those are made and copied without running any Python.
class CallRecord(Struct, eq=False):
    call: ToolCall
    waits: str | None = None
    permitted: bool = False  # a decision allows one start
    started: j.CallStarted | None = None
    ended: j.CallEnded | None = None
    message: Message | None = None  # the result, once it stands
    child: "Record | None" = None
    before_start: "CallRecord | None" = None

    @property
    def kind(self) -> str | None:
        """The kind of decision that the call would accept now, if any."""
        if self.message is not None or self.permitted or self.child is not None:
            return None
        return self.waits or ("interrupted" if self.started else None)


class StepRecord(Struct, eq=False):
    reply: j.Replied
    position: int  # of the reply, in `Record.messages`
    state: Any  # as it was when the model replied
    agent_id: str
    calls: dict[str, CallRecord]
    open_calls: int
    needs_review: bool
    held: j.Reviewed | None = None
    steers: bool = False  # one of its calls has `next_turn_params`


_MUTABLE = ("journal", "messages", "call_ids", "inbox", "steps", "notes", "spent", "views")


class Record:
    """Everything that is known about a run."""

    __slots__ = (
        "active_agent_id", "began", "call_ids", "elapsed", "ended", "inbox", "inherited",
        "journal", "messages", "notes", "overrides", "owner", "spent", "state", "steps",
        "unpriced", "views",
    )  # fmt: skip

    def __init__(self, began: j.Began, inherited: Sequence[Message] = ()) -> None:
        self.began = began
        self.inherited = inherited  # from the earlier runs of a stored conversation
        self.journal: list[j.Entry] = [began]
        self.messages = [*inherited, *began.history]
        self.call_ids = {call.id for message in self.messages for call in message.tool_calls}
        self.inbox: list[j.InputGiven] = []
        self.steps: list[StepRecord] = []
        self.notes: dict[str, Any] = {}
        self.state = began.state
        self.spent: list[Usage] = []
        self.unpriced = False
        self.views: list[Any] = []  # a cache of the steps that can no longer change
        self.elapsed = 0.0
        self.ended: j.Ended | None = None
        self.owner = began.owner
        self.overrides = began.overrides
        self.active_agent_id = began.agent_id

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

    def fork(self) -> "Record":
        """A copy to continue, which shares all that can no longer change."""
        other = copy.copy(self)
        for name in _MUTABLE:
            setattr(other, name, getattr(self, name).copy())
        if self.steps:
            calls = {
                call_id: replace(call, child=call.child and call.child.fork())
                for call_id, call in self.steps[-1].calls.items()
            }
            other.steps[-1] = replace(self.steps[-1], calls=calls)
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
        if step.open_calls:
            return "calls"
        if self.inbox or len(self.messages) > step.position + 1:
            return "ask"
        return "answer"

    def open_calls(self) -> list[CallRecord]:
        """The last step's calls that have no result yet, in call order."""
        calls = self.steps[-1].calls.values() if self.steps else ()
        return [call for call in calls if call.message is None]

    def open_tree(self, prefix: str = "") -> Iterator[tuple[str, CallRecord]]:
        """Every open call, those of sub-agents too, under an id that is unique in the tree."""
        for call in self.open_calls():
            yield prefix + call.call.id, call
            if call.child is not None:
                yield from call.child.open_tree(f"{prefix}{call.call.id}/")

    def held_step(self) -> StepRecord | None:
        """The step that a review holds: this run's, or else its first sub-agent's to have one."""
        for record in (self, *(call.child for _, call in self.open_tree())):
            if record is not None and record.steps and record.steps[-1].held:
                return record.steps[-1]
        return None

    def transcript(self) -> list[Message]:
        """`messages`, with what waits to join them: results so far, and checked input."""
        waiting = [entry.message for entry in self.inbox if not entry.unchecked]
        if self.steps and self.steps[-1].open_calls:
            waiting[:0] = [call.message for call in self.steps[-1].calls.values() if call.message]
        return self.messages + waiting

    def apply(self, entry: j.Entry) -> None:
        """Add one fact. Raises `LookupError` if it is about something that never happened."""
        _TRANSITIONS[type(entry)](self, entry)
        self.journal.append(entry)


def _open_call(record: Record, call_id: str) -> CallRecord:
    call = record.steps[-1].calls[call_id]
    if call.message is not None:
        raise LookupError("the call has its result")
    return call


def _add_messages(record: Record, messages: Iterable[Message]) -> None:
    if record.steps and record.steps[-1].open_calls:
        raise LookupError("calls are still open")
    record.messages += messages


def _spend(record: Record, entry: j.Replied | j.Spent) -> None:
    if type(entry) is j.Spent:
        usage = entry.usage
    elif type(entry) is j.Replied and entry.response.finish_reason != "cancelled":
        usage = entry.response.usage
    else:
        return  # the provider never reported on it
    record.spent.append(usage)
    if usage.cost is None:
        record.unpriced = True


def _resume(record: Record, entry: j.Resumed) -> None:
    record.ended, record.owner, record.overrides = None, entry.owner, entry.overrides


def _give_input(record: Record, entry: j.InputGiven) -> None:
    if entry.queued or entry.unchecked:
        record.inbox.append(entry)
    else:
        _add_messages(record, (entry.message,))


def _take_input(record: Record, entry: j.InputTaken) -> None:
    taken = [given.message for given in record.inbox[: entry.count]]
    _add_messages(record, taken if entry.instead is None else entry.instead)
    del record.inbox[: entry.count]


def _open_step(record: Record, reply: j.Replied) -> None:
    response, position = reply.response, len(record.messages)
    message = Message(
        "assistant", response.text, response.tool_calls, None, False, (), response.native
    )
    _add_messages(record, (message,))
    calls = {}
    for call in response.tool_calls:
        calls[call.id] = CallRecord(call)
        record.call_ids.add(call.id)
    record.steps.append(
        StepRecord(
            reply, position, record.state, record.active_agent_id,
            calls, len(calls), reply.needs_review,
        )
    )  # fmt: skip
    _spend(record, reply)


def _review(record: Record, entry: j.Reviewed) -> None:
    step = record.steps[-1]
    step.needs_review = entry.reason is not None
    step.held = entry if step.needs_review else None


def _hold_call(record: Record, entry: j.CallWaits) -> None:
    call = _open_call(record, entry.call_id)
    call.waits, call.permitted = entry.kind, False


def _decide(record: Record, entry: j.Decided) -> None:
    call = _open_call(record, entry.call_id)
    call.waits, call.permitted = None, entry.decision in ("approval", "edit", "rerun")
    if entry.arguments is not None:
        # The history shows the call that really ran. No request has carried it yet.
        call.call = ToolCall(call.call.id, call.call.name, entry.arguments)
        step = record.steps[-1]
        record.messages[step.position] = attrs.evolve(
            record.messages[step.position], tool_calls=[each.call for each in step.calls.values()]
        )


def _start_call(record: Record, entry: j.CallStarted) -> None:
    call = _open_call(record, entry.call_id)
    call.before_start = replace(call) if call.started or call.permitted else None
    call.started, call.ended, call.waits, call.permitted = entry, None, None, False


def _withdraw_call(record: Record, entry: j.CallWithdrawn) -> None:
    call = _open_call(record, entry.call_id)
    before = call.before_start or CallRecord(call.call)
    record.steps[-1].calls[entry.call_id] = replace(before, child=call.child)


def _end_call(record: Record, entry: j.CallEnded) -> None:
    call = _open_call(record, entry.call_id)
    call.ended, call.waits = entry, None
    if not entry.told:
        return
    failed = entry.outcome != "completed"
    shown = (entry.told_instead or entry.error) if failed else entry.result
    text = shorten(shown if isinstance(shown, str) else dumps(shown), entry.max_chars)
    call.message = Message("tool", text, (), entry.call_id, failed, entry.attachments)
    step = record.steps[-1]
    step.open_calls -= 1
    step.steers |= entry.steers
    if not step.open_calls:
        record.messages += [call.message for call in step.calls.values() if call.message]


def _nest(record: Record, nested: j.Nested) -> None:
    call, entry = _open_call(record, nested.call_id), nested.entry
    if call.child is not None:
        call.child.apply(entry)
    elif isinstance(entry, j.Began):
        call.child = Record(entry)
    else:
        raise LookupError("the sub-agent has not begun")
    while isinstance(entry, j.Nested):
        entry = entry.entry
    if isinstance(entry, j.Replied | j.Spent):
        _spend(record, entry)


def _end(record: Record, entry: j.Ended) -> None:
    if entry.answered and not record.steps:
        raise LookupError("an answer needs a reply")
    record.ended, record.elapsed = entry, entry.elapsed


# `Began` is not here: it makes a record, and can never be applied to one.
_TRANSITIONS: dict[type[j.Entry], Callable[[Record, Any], object]] = {
    j.Resumed: _resume,
    j.InputGiven: _give_input,
    j.InputTaken: _take_input,
    j.InputRefused: lambda record, entry: record.inbox.pop(entry.position),
    j.RequestFailed: lambda record, entry: None,
    j.Replied: _open_step,
    j.Spent: _spend,
    j.Reviewed: _review,
    j.CallWaits: _hold_call,
    j.Decided: _decide,
    j.CallStarted: _start_call,
    j.CallWithdrawn: _withdraw_call,
    j.CallEnded: _end_call,
    j.StateSet: lambda record, entry: setattr(record, "state", entry.state),
    j.Noted: lambda record, entry: record.notes.update({entry.key: entry.value}),
    j.HandedOff: lambda record, entry: setattr(record, "active_agent_id", entry.agent_id),
    j.Nested: _nest,
    j.Ended: _end,
}
