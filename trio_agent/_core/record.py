"""The run's state machine: the fold of its journal.

Rules:
- Nothing changes a `Record` but `apply`, so replaying the journal rebuilds it exactly.
- `phase`, which says what happens next, depends on the record alone.
- Only the last step can be open. Its results join `messages` together, in call order, when the
  last of them has been told to the model; so `messages` is sendable whenever the phase is `ASK`.
"""

import copy
import enum
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import attrs

from . import journal as j
from .jsontext import dumps, shorten
from .messages import Message, ToolCall
from .model import NO_USAGE


class Phase(enum.Enum):
    ASK = "ask the model"
    REVIEW = "review its reply"
    CALLS = "run its calls"
    ANSWER = "take its answer"


@attrs.define(eq=False)
class CallRecord:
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


@attrs.define(eq=False)
class StepRecord:
    reply: j.Replied
    position: int  # of the reply, in `Record.messages`
    state: Any  # as it was when the model replied
    agent_id: str
    calls: dict[str, CallRecord]
    open_calls: int
    needs_review: bool
    held: j.Reviewed | None = None


class Record:
    """Everything that is known about a run."""

    __slots__ = (
        "active_agent_id", "began", "call_ids", "elapsed", "ended", "inbox", "inherited",
        "journal", "messages", "notes", "overrides", "owner", "state", "steps", "unpriced", "usage",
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
        self.usage = NO_USAGE
        self.unpriced = False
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
        for name in ("journal", "messages", "call_ids", "inbox", "steps", "notes"):
            setattr(other, name, getattr(self, name).copy())
        if self.steps:
            calls = {
                call_id: attrs.evolve(call, child=call.child and call.child.fork())
                for call_id, call in self.steps[-1].calls.items()
            }
            other.steps[-1] = attrs.evolve(self.steps[-1], calls=calls)
        return other

    @property
    def phase(self) -> Phase:
        if not self.steps:
            return Phase.ASK
        step = self.steps[-1]
        if step.needs_review:
            return Phase.REVIEW
        if step.open_calls:
            return Phase.CALLS
        if self.inbox or len(self.messages) > step.position + 1:
            return Phase.ASK
        return Phase.ANSWER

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

    def held_review(self) -> j.Reviewed | None:
        """The review that this run, or else its first sub-agent to have one, waits for."""
        for record in (self, *(call.child for _, call in self.open_tree())):
            if record is not None and record.steps and record.steps[-1].held:
                return record.steps[-1].held
        return None

    def transcript(self) -> list[Message]:
        """`messages`, with what waits to join them: results so far, and checked input."""
        waiting = [entry.message for entry in self.inbox if not entry.unchecked]
        if self.steps and self.steps[-1].open_calls:
            waiting[:0] = [call.message for call in self.steps[-1].calls.values() if call.message]
        return self.messages + waiting

    def apply(self, entry: j.Entry) -> None:
        """Add one fact. Raises `LookupError` if it is about something that never happened."""
        match entry:
            case j.Replied():
                self._open_step(entry)
            case j.CallStarted():
                call = self._open_call(entry.call_id)
                fresh = not (call.started or call.permitted)
                call.before_start = None if fresh else copy.copy(call)
                call.started, call.ended, call.waits, call.permitted = entry, None, None, False
            case j.CallEnded():
                self._end_call(entry)
            case j.InputGiven() if entry.queued or entry.unchecked:
                self.inbox.append(entry)
            case j.InputGiven():
                self._require_results()
                self.messages.append(entry.message)
            case j.Ended():
                if entry.answered and not self.steps:
                    raise LookupError("an answer needs a reply")
                self.ended, self.elapsed = entry, entry.elapsed
            case j.InputTaken():
                self._require_results()
                taken = [given.message for given in self.inbox[: entry.count]]
                self.messages += taken if entry.instead is None else entry.instead
                del self.inbox[: entry.count]
            case j.InputRefused():
                del self.inbox[entry.position]
            case j.CallWaits():
                call = self._open_call(entry.call_id)
                call.waits, call.permitted = entry.kind, False
            case j.Decided():
                self._decide(entry)
            case j.CallWithdrawn():
                call = self._open_call(entry.call_id)
                self.steps[-1].calls[entry.call_id] = attrs.evolve(
                    call.before_start or CallRecord(call.call), child=call.child
                )
            case j.Reviewed():
                step = self.steps[-1]
                step.needs_review = entry.reason is not None
                step.held = entry if step.needs_review else None
            case j.Resumed():
                self.ended, self.owner, self.overrides = None, entry.owner, entry.overrides
            case j.StateSet():
                self.state = entry.state
            case j.Spent():
                self._spend(entry)
            case j.Noted():
                self.notes[entry.key] = entry.value
            case j.HandedOff():
                self.active_agent_id = entry.agent_id
            case j.Nested():
                self._nest(entry)
            case j.Began():
                raise LookupError("a run begins once")
        self.journal.append(entry)

    def _open_call(self, call_id: str) -> CallRecord:
        call = self.steps[-1].calls[call_id]
        if call.message is not None:
            raise LookupError("the call has its result")
        return call

    def _require_results(self) -> None:
        if self.steps and self.steps[-1].open_calls:
            raise LookupError("calls are still open")

    def _spend(self, entry: j.Replied | j.Spent) -> None:
        if isinstance(entry, j.Spent):
            usage = entry.usage
        elif entry.response.finish_reason == "cancelled":
            return  # the provider never reported on it
        else:
            usage = entry.response.usage
        if usage is not NO_USAGE:
            self.usage = usage if self.usage is NO_USAGE else self.usage + usage
        self.unpriced |= usage.cost is None

    def _open_step(self, reply: j.Replied) -> None:
        self._require_results()
        response = reply.response
        calls = {call.id: CallRecord(call) for call in response.tool_calls}
        self.steps.append(
            StepRecord(
                reply, len(self.messages), self.state, self.active_agent_id,
                calls, len(calls), reply.needs_review,
            )
        )  # fmt: skip
        self.messages.append(
            Message("assistant", response.text, response.tool_calls, native=response.native)
        )
        self.call_ids.update(calls)
        self._spend(reply)

    def _end_call(self, entry: j.CallEnded) -> None:
        call = self._open_call(entry.call_id)
        call.ended, call.waits = entry, None
        if not entry.told:
            return
        failed = entry.outcome != "completed"
        shown = (entry.told_instead or entry.error) if failed else entry.result
        text = shorten(shown if isinstance(shown, str) else dumps(shown), entry.max_chars)
        call.message = Message("tool", text, (), entry.call_id, failed, entry.attachments)
        step = self.steps[-1]
        step.open_calls -= 1
        if not step.open_calls:
            self.messages += [call.message for call in step.calls.values() if call.message]

    def _decide(self, entry: j.Decided) -> None:
        call = self._open_call(entry.call_id)
        call.waits, call.permitted = None, entry.decision in ("approval", "edit", "rerun")
        if entry.arguments is not None:
            # The history shows the call that really ran. No request has carried it yet.
            call.call = ToolCall(call.call.id, call.call.name, entry.arguments)
            step = self.steps[-1]
            self.messages[step.position] = attrs.evolve(
                self.messages[step.position], tool_calls=[each.call for each in step.calls.values()]
            )

    def _nest(self, nested: j.Nested) -> None:
        call, entry = self._open_call(nested.call_id), nested.entry
        if call.child is not None:
            call.child.apply(entry)
        elif isinstance(entry, j.Began):
            call.child = Record(entry)
        else:
            raise LookupError("the sub-agent has not begun")
        while isinstance(entry, j.Nested):
            entry = entry.entry
        if isinstance(entry, j.Replied | j.Spent):
            self._spend(entry)
