"""Questions about a record's tree of calls: what is open, what waits, and what must be undone."""

from collections.abc import Iterable, Iterator
from typing import Any

import attrs
from msgspec.structs import replace

from . import journal as j
from .history import INTERRUPTED, NOT_RUN, REVIEW_ID
from .internal import internal
from .jsontext import shorten
from .messages import Message
from .record import UNDO, WAIT_FOR, CallRecord, Record, StepRecord

_MOST_REPORTED = 50  # calls that a report names under one heading


@attrs.frozen
class Address:
    """Where in the tree a step's calls, or a durable call's calls, are kept."""

    hops: tuple[tuple[type[j.Within | j.Nested], str], ...] = ()

    @property
    def prefix(self) -> str:
        """What makes the ids of those calls unique in the tree, such as `"outer/"`."""
        return "".join(f"{call_id}/" for _, call_id in self.hops)

    def inside(self, call: CallRecord) -> "Address":
        """The address of the calls that the durable `call` makes."""
        return Address((*self.hops, (j.Within, call.call.id)))

    def child_of(self, call: CallRecord) -> "Address":
        """The address of the sub-agent that `call` runs."""
        return Address((*self.hops, (j.Nested, call.call.id)))

    def wrap(self, entry: Any) -> Any:
        """`entry`, in the form that the journal at the root of the tree holds it."""
        for wrapper, call_id in reversed(self.hops):
            entry = wrapper(call_id, entry)
        return entry


ROOT = Address()


@internal
class OpenCall:
    call: CallRecord
    address: Address

    @property
    def id(self) -> str:
        return self.address.prefix + self.call.call.id


@internal
class HeldStep:
    """A step whose reply waits for a person's review."""

    record: Record
    review: j.Reviewed
    address: Address

    @property
    def step(self) -> StepRecord:
        return self.record.steps[-1]

    @property
    def id(self) -> str:
        return f"{self.address.prefix}{REVIEW_ID}{len(self.record.steps) - 1}"


def open_calls(calls: Iterable[CallRecord], address: Address = ROOT) -> Iterator[OpenCall]:
    """Each of `calls` that is open, followed by the open calls that it is waiting for."""
    for call in calls:
        if call.closed:
            continue
        yield OpenCall(call, address)
        if not _goes_on(call):
            continue
        if call.child is not None:
            yield from open_calls(call.child.open_calls(), address.child_of(call))
        # A tool may have given up on a call, as when two waits race. Its pause names the others.
        keys = call.waits.on if call.waits else [key for key in call.calls if key != UNDO]
        yield from open_calls([call.calls[key] for key in keys], address.inside(call))


def _goes_on(call: CallRecord) -> bool:
    return call.durable and not (call.undone or call.undoing) and call.waits_for in (None, "nested")


def held_steps(record: Record) -> Iterator[HeldStep]:
    """The replies that reviews hold, in this run and its sub-agents."""
    if record.steps and (review := record.steps[-1].held):
        yield HeldStep(record, review, ROOT)
    yield from _held_inside(record.open_calls())


def _held_inside(calls: Iterable[CallRecord]) -> Iterator[HeldStep]:
    for each in open_calls(calls):
        child = each.call.child if _goes_on(each.call) else None
        if child is not None and child.steps and (review := child.steps[-1].held):
            yield HeldStep(child, review, each.address.child_of(each.call))


def holds_up_others(call: CallRecord) -> bool:
    """Whether `call`, or a call inside it, waits for consent. Sequential calls wait behind it."""
    kinds = (each.call.waits_for for each in open_calls([call]))
    return any(kind in ("approval", "interrupted") for kind in kinds) or any(_held_inside([call]))


def wake_time(record: Record) -> float | None:
    """The earliest deadline among the things that the run waits for."""
    waits = [each.call.waits for each in open_calls(record.open_calls())]
    reviews = [held.review for held in held_steps(record)]
    deadlines = [each.until for each in (*waits, *reviews) if each and each.until is not None]
    return min(deadlines, default=None)


def awaited_names(record: Record) -> list[str]:
    """The names of the deliveries that the run waits for."""
    calls = (each.call for each in open_calls(record.open_calls()))
    return [call.call.input["name"] for call in calls if call.waits_for == "delivery"]


def calls_inside(call: CallRecord) -> list[CallRecord]:
    """The calls that `call` has made itself, or that its sub-agent has."""
    steps = call.child.steps if call.child else ()
    own = [each for key, each in call.calls.items() if key != UNDO]
    return own + [each for step in steps for each in step.calls.values()]


def descendants(calls: Iterable[CallRecord]) -> Iterator[CallRecord]:
    """Each of `calls`, and every call inside it at any depth."""
    for call in calls:
        yield call
        yield from descendants(calls_inside(call))


def returned(call: CallRecord) -> bool:
    return call.ended is not None and (call.ended.outcome == "completed" or call.ended.late)


def needs_undo(call: CallRecord) -> bool:
    """Whether `call` returned a result, has an `undo`, and that has not run to its end."""
    undo = call.calls.get(UNDO)
    undoable = call.started is not None and call.started.undoable
    return undoable and returned(call) and (undo is None or undo.ended is None)


def owes_undos(call: CallRecord) -> bool:
    """Whether there would be anything to undo if the durable `call` failed now."""
    return call.undoing is not None or any(map(needs_undo, descendants(calls_inside(call))))


def report_on(call: CallRecord) -> str:
    """What became of the calls inside `call`, for the model. It is empty if there are none."""
    groups: dict[str, list[str]] = {}
    for each in descendants(calls_inside(call)):
        if fate := _fate(each):
            # Arguments that a durable tool chose may hold what the model should not see.
            by_model = each.message is not None or (call.child is not None and not each.closed)
            detail = shorten(each.call.arguments, 200) if by_model else each.call.id
            groups.setdefault(fate, []).append(f"{each.call.name} ({detail})")
    sentences = []
    for fate, names in groups.items():
        more = f", and {len(names) - _MOST_REPORTED} more" if len(names) > _MOST_REPORTED else ""
        sentences.append(f"{fate}: {', '.join(names[:_MOST_REPORTED])}{more}.")
    for each in descendants([call]):
        if each.child is not None:
            unread = _unread_messages(each.child)
            sentences += [
                f"A person's message that its agent never read: {text}" for text in unread
            ]
    return " ".join(sentences)


def _unread_messages(record: Record) -> list[str]:
    """What people have said to a sub-agent, in answer to a review, since its last reply."""
    if not record.steps:
        return []
    since = record.messages[record.steps[-1].position :] + [each.message for each in record.queued]
    return [each.text for each in since if each.role == "user" and not each.from_library]


def _fate(call: CallRecord) -> str | None:
    undo = call.calls.get(UNDO)
    if undo is not None and undo.ended is not None:
        done = undo.ended.outcome == "completed"
        return "Undone" if done else "Ran, and its undo failed, so it may still stand"
    is_supplied = call.decided is not None and returned(call) and call.call.name != WAIT_FOR
    if not (_has_started(call) or is_supplied) or (call.durable and calls_inside(call)):
        return None  # the calls inside a durable call speak for it
    if returned(call):
        return "Ran, and still stands"
    return "Failed" if call.ended and call.ended.error_kind == "tool_error" else "May have happened"


def _has_started(call: CallRecord) -> bool:
    return call.started is not None and call.waits_for != "hitl"


def what_happened(call: CallRecord) -> str:
    """The truth about a call that has no result."""
    return INTERRUPTED if _has_started(call) else NOT_RUN


def with_report(ending: j.CallEnded, call: CallRecord) -> j.CallEnded:
    """`ending`, with `report_on(call)` added to its error."""
    if not (report := report_on(call)):
        return ending
    told_instead = ending.told_instead and followed_by(ending.told_instead, report)
    return replace(ending, error=followed_by(ending.error or "", report), told_instead=told_instead)


def followed_by(text: str, sentence: str) -> str:
    """`text`, with a full stop if its last line lacks one, and then `sentence`."""
    if not text or text.endswith("\n"):
        return text + sentence
    return f"{text}{'' if text.endswith(('.', '!', '?')) else '.'} {sentence}"


def closing_entry(call: CallRecord, ending: j.CallEnded) -> j.CallEnded | j.UndoBegan:
    """The entry that ends a call which is not at work, undoing what it owes first."""
    return j.UndoBegan(ending.call_id, ending) if owes_undos(call) else with_report(ending, call)


def transcript(record: Record, start: int = 0) -> list[Message]:
    """`record.messages[start:]`, with the results and the input that are waiting to join them."""
    messages = record.messages[start:]
    if still_open := record.open_calls():
        step = record.steps[-1]
        unanswered = tuple(
            (call.call.id, f"{what_happened(call)} {report_on(call)}".rstrip())
            for call in still_open
        )
        reply = step.position - start
        messages[reply] = attrs.evolve(messages[reply], unanswered=unanswered)
        messages += [call.message for call in step.calls.values() if call.message]
    return messages + [given.message for given in record.queued if not given.unchecked]
