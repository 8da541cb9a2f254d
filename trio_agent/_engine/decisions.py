"""Checks what a person decided, and journals it.

The entries go to a copy of the record that nobody else can see yet, so an error changes nothing.
Nothing that waits for a person goes on without a decision that names it.
"""

import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from .._core import events as e, journal as j, tree
from .._core.errors import LateDecisionError
from .._core.history import NOT_RUN, REVIEW_ID
from .._core.internal import internal
from .._core.jsontext import dumps, valid_text
from .._core.messages import Message, ToolCall
from .._core.record import CallRecord
from .._core.tree import HeldStep, OpenCall
from .._schema.schema import Invalid
from .._schema.values import to_json
from .._tools.callbacks import invoke
from .._tools.checks import check_type
from .._tools.context import ToolContext, as_json
from .arguments import approval_input, check_call
from .call import Call
from .conclusion import Observations, conclude
from .durable import FoundCall, calls_of_steps, calls_within
from .inbox import input_entry, remark
from .parts import RunParts
from .plan import SubAgentBody, can_enter_again, rejection
from .request import publish_reviewed_reply

_ARGUMENT: dict[j.Decision, str] = {
    "approval": "approvals",
    "edit": "edits",
    "rerun": "reruns",
    "output": "tool_outputs",
    "rejection": "rejections",
}
# The decisions that each kind of pending call accepts. Any open call can be rejected.
_ACCEPTS: dict[str | None, tuple[j.Decision, ...]] = {
    "approval": ("approval", "edit", "rejection"),
    "manual": ("output", "rejection"),
    "hitl": ("output", "rejection"),
    "delivery": ("output", "rejection"),
    "interrupted": ("rerun", "output", "rejection"),
}
_EXPIRED = "it expired, since nobody decided in time."


@internal
class Decision:
    kind: j.Decision
    value: Any = None


def gather(arguments: Mapping[str, Any]) -> dict[str, Decision]:
    """One decision for each id, from the arguments of `continue_run`."""
    decisions: dict[str, Decision] = {}
    for kind, name in _ARGUMENT.items():
        if (values := arguments.get(name)) is None:
            continue
        if kind in ("edit", "output"):
            check_type(name, values, Mapping, "a dict from call ids")
        elif isinstance(values, str) or (kind != "rejection" and isinstance(values, Mapping)):
            raise TypeError(f"{name} must be a list of call ids, not {type(values).__name__}")
        for id in values:
            check_type(f"each id in {name}", id, str, "a string")
            if id in decisions:
                raise ValueError(f"there are two decisions for call {id!r}")
            decisions[id] = Decision(kind, values[id] if isinstance(values, Mapping) else None)
            if kind == "rejection":
                check_type(
                    f"the reason for rejecting {id!r}", decisions[id].value, str | None, "a string"
                )
    return decisions


class Decider:
    """Applies one continuation's decisions. `events` are to be sent after its first event."""

    def __init__(self, parts: RunParts, by: str | None) -> None:
        self.events: list[Callable[[], None]] = []
        self._parts = parts
        self._by = by
        self._now = parts.sources.now()

    async def apply(self, decisions: dict[str, Decision], message: Message | None) -> None:
        """Raises `ValueError`, or `SchemaValidationError` for a value that fails its schema."""
        record = self._parts.record
        calls = {each.id: each for each in tree.open_calls(record.open_calls())}
        reviews = {held.id: held for held in tree.held_steps(record)}
        decisions = _with_delivery_ids(decisions, calls)
        for id, decision in decisions.items():
            self._check(id, decision.kind, calls, reviews)
        rejected = {id for id, each in decisions.items() if each.kind == "rejection"}
        await self._check_tools(await self._open_calls_of_run(), "", rejected)

        # Inner things come first, since a decision on an outer call may close them all. Within one
        # step the calls come first, since refusing a review rejects those that are left.
        things: list[OpenCall | HeldStep] = [*calls.values(), *reviews.values()]
        message_is_used = False
        for thing in sorted(things, key=lambda each: -len(each.address.hops)):
            if isinstance(thing, OpenCall):
                await self._settle_call(thing, decisions.get(thing.id), skip=message is not None)
            else:
                message_is_used |= self._settle_review(thing, decisions.get(thing.id), message)
        if message is not None and not message_is_used:
            self._parts.writer.write(input_entry(record, message, self._parts.sources))

    # Checks

    def _check(
        self, id: str, kind: j.Decision, calls: dict[str, OpenCall], reviews: dict[str, HeldStep]
    ) -> None:
        if id in reviews:
            if self._has_expired(reviews[id].review.until):
                raise LateDecisionError(f"review {id!r} has expired (pause_timeout)")
            if kind not in ("approval", "rejection"):
                raise ValueError(f"{id!r} is a review, so it belongs in approvals or rejections")
            return
        call = calls[id].call if id in calls else None
        if call is not None and self._call_has_expired(call):
            raise LateDecisionError(f"call {id!r} has expired, so it can no longer be decided")
        if call is not None and kind == "rejection" and call.undoing is None:
            return
        if call is None or (pending := _pending_kind(call)) is None:
            waiting = [*(id for id in calls if _pending_kind(calls[id].call)), *reviews]
            root = id.partition("/")[0]
            known = root in self._parts.record.call_ids or root.startswith(REVIEW_ID)
            raise (LateDecisionError if known else ValueError)(
                f"{id!r} is not waiting for a decision; those that are: {waiting or 'none'}"
            )
        if kind not in _ACCEPTS[pending]:
            late = call.started is not None and kind in ("approval", "edit")
            raise (LateDecisionError if late else ValueError)(
                f"call {id!r} is pending as {pending!r}, so it belongs in "
                + " or ".join(_ARGUMENT[each] for each in _ACCEPTS[pending])
            )

    async def _check_tools(
        self, level: Iterable[FoundCall], prefix: str, rejected: set[str]
    ) -> None:
        """A paused call whose tool has gone is most likely being continued by the wrong code."""
        for found in level:
            record, tool, id = found.record, found.tool, prefix + found.record.call.id
            if id in rejected or self._call_has_expired(record):
                continue
            if record.child is not None and tool is not None and can_enter_again(record, tool):
                await self._check_tools(await calls_within(found, _is_open), f"{id}/", rejected)
            elif record.waits_for in (None, "interrupted"):
                continue
            elif record.child and tool and isinstance(tool.execute, SubAgentBody):
                raise ValueError(
                    f"call {id!r} belongs to agent {record.child.began.agent_id!r}, "
                    f"but its tool now runs {tool.execute.agent_id!r}"
                )
            elif tool is None or record.child is not None:
                raise _no_such_tool(id, found)

    def _has_expired(self, until: float | None) -> bool:
        return until is not None and until <= self._now

    def _call_has_expired(self, call: CallRecord) -> bool:
        return call.waits is not None and self._has_expired(call.waits.until)

    async def _open_calls_of_run(self) -> list[FoundCall]:
        steps = range(len(self._parts.record.steps))
        return await calls_of_steps(self._parts, steps[-1:], _is_open)

    async def _find(self, wanted: OpenCall) -> FoundCall:
        level = await self._open_calls_of_run()
        for _, call_id in wanted.address.hops:
            outer = next(found for found in level if found.record.call.id == call_id)
            level = await calls_within(outer, _is_open)
        return next(found for found in level if found.record is wanted.call)

    # Writing

    def _write(self, thing: OpenCall | HeldStep, entry: j.Entry) -> None:
        self._parts.writer.write(thing.address.wrap(entry))

    def _settle_review(
        self, held: HeldStep, decision: Decision | None, message: Message | None
    ) -> bool:
        """Returns whether `message` was the answer to this review."""
        parts = self._parts
        if decision is not None and decision.kind == "approval":
            self._write(held, j.Reviewed(at=self._now, by=self._by))
            if held.record is parts.record:
                self.events.append(functools.partial(publish_reviewed_reply, parts))
            return False
        if decision is not None:
            why = (
                f"a person refused it: {decision.value}"
                if decision.value
                else "a person refused it."
            )
        elif self._has_expired(held.review.until):
            why, message = _EXPIRED, None
        elif message is not None:
            why = "a person replied instead."
        else:
            return False

        self._write(held, j.Reviewed(at=self._now, by=self._by, refused=True))
        open_calls = held.record.open_calls()
        for call in open_calls:
            self._write(held, rejection(call, valid_text(f"Not run: {why}"), self._now))
        if not open_calls and (message is None or (decision is not None and decision.value)):
            text = f"Your last reply was not sent, as {why} Answer again."
            self._write(held, remark(text, held.record, parts.sources))
        if message is not None:
            self._write(held, input_entry(held.record, message, parts.sources))
        return message is not None

    async def _settle_call(self, each: OpenCall, decision: Decision | None, skip: bool) -> None:
        call, call_id = each.call, each.call.call.id
        if decision is None:
            # The tool that waits for time or a delivery sees to that deadline itself.
            if self._call_has_expired(call) and call.waits_for not in ("sleep", "delivery"):
                self._write(each, rejection(call, f"The call was rejected: {_EXPIRED}", self._now))
            elif skip and self._is_queued(each):
                why = f"Skipped, because a person sent a message first. {NOT_RUN}"
                self._write(each, rejection(call, why, self._now))
            return

        # Starting afresh would do again, and forget, whatever has not been undone.
        goes_on = decision.kind == "rerun" and tree.owes_undos(call)
        decided = j.Decided(call_id, decision.kind, self._by, at=self._now, goes_on=goes_on)
        if decision.kind == "rejection":
            reason = decision.value and valid_text(decision.value)
            why = f"The call was rejected: {reason}" if reason else "The call was rejected."
            ending = rejection(call, why, self._now)
            self._write(each, decided)
            self._write(each, ending)
        elif decision.kind == "edit":
            self._write(each, self._edit(each.id, await self._find(each), decision.value))
        elif decision.kind == "output":
            ending = await self._output(each, decision.value)
            self._write(each, decided)
            self._write(each, ending)
        else:
            self._write(each, decided)

    def _is_queued(self, each: OpenCall) -> bool:
        """Whether a model made this call, and it is neither started nor held nor waiting."""
        by_model = not each.address.hops or each.address.hops[-1][0] is j.Nested
        held = any(step.address == each.address for step in tree.held_steps(self._parts.record))
        return by_model and not held and each.call.started is None and each.call.waits is None

    def _edit(self, id: str, found: FoundCall, value: Any) -> j.Decided:
        call, tool = found.record.call, found.tool
        if tool is None:
            raise _no_such_tool(id, found)
        if found.record.durable:
            raise ValueError(f"call {id!r} has made calls with its input, so that cannot be edited")
        try:
            call = ToolCall(call.id, call.name, dumps(to_json(value)))
        except Invalid as problem:
            raise tool.compiled.error("tool_input", id, problem) from problem.__cause__
        checked = check_call(call, tool, found.site.role.agent.limits)
        if checked.mistake is not None:
            raise checked.mistake
        covered = approval_input(checked.call, tool, checked.input)
        return j.Decided(call.id, "edit", self._by, checked.call.arguments, covered, self._now)

    async def _output(self, each: OpenCall, value: Any) -> j.CallEnded:
        record = each.call
        found = None if record.waits_for == "delivery" else await self._find(each)
        if found is None or found.tool is None:  # there is no schema to check it against
            result = as_json(value, f"the output for {each.id!r}")
            return j.CallEnded(record.call.id, "completed", self._now, result)

        site, tool, seen = found.site, found.tool, Observations(returned=True)
        call = Call(site, record, tool, None)
        try:
            if (transform := tool.compiled.callbacks.get("on_response_received")) is not None:
                value = await invoke(transform, value, ToolContext(call))
            seen.result, seen.attachments = tool.compiled.check_result(value)
        except Exception as problem:
            error = tool.compiled.error("tool_output", each.id, problem)
            raise error from error.__cause__
        site.parts.state.flush()
        if record.started is None and tool.undo is not None:  # so that a manual call is undone too
            self._write(each, j.CallStarted(record.call.id, self._now, undoable=True))
        emit, about = site.parts.publisher.emit, (site.step_index, call.tool_call.id, tool.id)
        self.events.append(functools.partial(emit, e.ToolStartedEvent, *about, call.tool_call))
        self.events.append(functools.partial(emit, e.ToolCompletedEvent, *about, seen.result))
        entry = conclude(seen, tool, record.call, site).entry
        assert isinstance(entry, j.CallEnded)
        return entry


def _is_open(call: CallRecord) -> bool:
    return not call.closed


def _pending_kind(call: CallRecord) -> str | None:
    """What the call is pending as, even if its run ended before it could say so."""
    if call.permitted or call.undoing is not None or call.waits_for in ("nested", "sleep"):
        return None
    if call.waits_for is not None:
        return call.waits_for
    cut_off = call.ended is not None and not tree.owes_undos(call) if call.durable else call.started
    return "interrupted" if cut_off else None


def _with_delivery_ids(
    decisions: dict[str, Decision], calls: dict[str, OpenCall]
) -> dict[str, Decision]:
    """A wait for a delivery can be named by the delivery's name alone."""
    ids = {each.call.call.id: id for id, each in calls.items() if each.call.waits_for == "delivery"}
    return {id if id in calls else ids.get(id, id): each for id, each in decisions.items()}


def _no_such_tool(id: str, found: FoundCall) -> ValueError:
    return ValueError(
        f"call {id!r} is to the tool {found.record.call.name!r}, which agent "
        f"{found.site.role.agent.id!r} no longer has: restore the tool, or reject the call"
    )
