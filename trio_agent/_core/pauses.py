"""What a paused run is waiting for: a read-only view of a record."""

from typing import Any

import attrs
from msgspec import UNSET

from .copies import copied_on_read
from .journal import PendingKind
from .messages import Message, ToolCall
from .record import Record
from .tree import HeldStep, held_steps, open_calls


@copied_on_read("input")
@attrs.frozen
class PendingToolCall:
    """A call that a continuation can decide."""

    call: ToolCall
    """The call. One that is inside a durable tool or a sub-agent has an id like `outer/inner`."""
    kind: PendingKind
    """`approval`, `hitl`, `manual`, `delivery`, or `interrupted` if its outcome is unknown."""
    input: Any = attrs.field(default=None, eq=False)
    """The arguments. For an approval they are validated, with their defaults filled in: this is
    what to show to the person, and what the approval covers."""
    since: float | None = attrs.field(default=None, eq=False)
    """When the call began to wait, in seconds since the epoch."""
    expires_at: float | None = attrs.field(default=None, eq=False)
    """When the wait times out, if it does."""


@copied_on_read("payload")
@attrs.frozen
class PendingReview:
    """A reply that `human_review` holds for a person."""

    id: str
    """Put this in `approvals` to accept the reply, or in `rejections` to refuse it."""
    reason: str
    """The `Review`'s reason."""
    payload: Any
    """The `Review`'s payload."""
    reply: Message
    """The text and the calls that go ahead if the reply is accepted."""
    since: float | None = attrs.field(default=None, eq=False)
    """When the reply was held, in seconds since the epoch."""
    expires_at: float | None = attrs.field(default=None, eq=False)
    """When `pause_timeout` refuses it, if that is set."""


@copied_on_read("payload")
@attrs.frozen
class Pause:
    """Everything that a run is waiting for."""

    reason: str
    """The first review's reason, else the first pending call's kind, else `sleep`."""
    payload: Any = None
    """The first review's payload."""
    pending_tool_calls: tuple[PendingToolCall, ...] = ()
    """The calls that wait for a decision or a delivery, in call order."""
    held_reply: Message | None = None
    """The first review's reply."""
    reviews: tuple[PendingReview, ...] = ()
    """The replies that wait for a person."""

    @property
    def needs_person(self) -> bool:
        """False if the run waits only for time or for deliveries."""
        return bool(self.reviews) or any(p.kind != "delivery" for p in self.pending_tool_calls)


def view_pause(record: Record) -> Pause | None:
    """What `record` is waiting for, or `None` if there is nothing."""
    pending, sleeping = [], False
    for each in open_calls(record.open_calls()):
        waits, kind, call = each.call.waits, each.call.waits_for, each.call.call
        sleeping |= kind == "sleep"
        if waits is not None and kind is not None and kind not in ("sleep", "nested"):
            input = call.input if waits.input is UNSET else waits.input
            call = ToolCall(each.id, call.name, call.arguments)
            pending.append(PendingToolCall(call, kind, input, waits.at, waits.until))
    if reviews := tuple(map(view_review, held_steps(record))):
        first = reviews[0]
        return Pause(first.reason, first.payload, tuple(pending), first.reply, reviews)
    if pending:
        for_people = [each for each in pending if each.kind != "delivery"]
        return Pause((for_people or pending)[0].kind, None, tuple(pending))
    return Pause("sleep") if sleeping else None


def view_review(held: HeldStep) -> PendingReview:
    calls = [call.call for call in held.record.open_calls()]
    review, reply = held.review, Message("assistant", held.step.reply.response.text, calls)
    return PendingReview(
        held.id, review.reason or "", review.payload, reply, review.at, review.until
    )
