"""Decides what becomes of each open call: it runs now, it waits, or it is told that it is wrong.

The journal is believed first. A call that has started is finished, repeatable or `interrupted`,
whatever today's tools and validators say of it.
"""

import abc
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from msgspec import UNSET
from msgspec.structs import replace

from .._core import journal as j
from .._core.jsontext import dumps, same_json, valid_text
from .._core.messages import ToolCall
from .._core.record import CallRecord
from .._core.tree import closing_entry, followed_by, holds_up_others, what_happened
from .._tools.callbacks import invoke
from .._tools.context import ToolContext
from .._tools.definition import Tool
from .arguments import CheckedCall, approval_input, check_as_started, check_call
from .call import Call
from .conclusion import log_errors
from .failures import add_others
from .handoff import Handoff
from .parts import RunParts, Site

NewCall = Callable[[Site, CallRecord, Tool, Any], Call]


class SubAgentBody(abc.ABC):
    """The `execute` of a durable tool whose calls are chosen by a model. See `teams.py`."""

    agent_id: str

    async def __call__(self, input: Any, context: ToolContext[Any]) -> Any:
        raise TypeError("a sub-agent's tool runs only inside a run: use agent.run for the agent")

    @abc.abstractmethod
    async def run(self, call: Call, input: Any) -> Any:
        """Begin or continue the sub-agent of `call`, and return its output."""

    @abc.abstractmethod
    def parts_of(self, site: Site, record: CallRecord) -> RunParts:
        """The parts of the sub-agent of a call that is not at work."""


async def plan(
    site: Site,
    records: Iterable[CallRecord],
    tools: Mapping[str, Tool],
    new_call: NewCall,
    checked: Mapping[str, CheckedCall],
    handoffs: Mapping[str, Handoff],
) -> list[Call]:
    """Journal the calls that must wait or are mistaken, and return the rest in call order.

    `checked` has the calls that were validated a moment ago, when their reply came.
    """
    calls, held_up = [], False
    sequential = site.role.agent.tool_concurrency == 1
    for record in records:
        handoff = handoffs.get(record.call.name)
        if handoff is not None and _refuse_second_handoff(site, record, handoffs):
            continue
        if not record.closed and record.waits_for in (None, "nested"):
            verdict = await _decide(site, record, tools, new_call, checked.get(record.call.id))
            if isinstance(verdict, Call):
                verdict.hands_to = None if handoff is None else handoff.agent.id
                calls += [verdict] if not held_up or verdict.may_overtake else []
                continue
            site.write(verdict)
        held_up |= sequential and holds_up_others(record)
    return calls


async def _decide(
    site: Site,
    record: CallRecord,
    tools: Mapping[str, Tool],
    new_call: NewCall,
    checked: CheckedCall | None,
) -> Call | j.CallWaits | j.CallEnded:
    """The call to run, or the entry that says why it does not."""
    tool = tools.get(record.call.name)
    if record.started and not record.permitted and not _is_repeatable(record, tool):
        return _waits(site, record, "interrupted")
    if record.durable:
        checked = check_as_started(record, tool, site.role.agent.limits)
    checked = checked or check_call(record.call, tool, site.role.agent.limits, tools)
    if checked.mistake is not None or tool is None:
        if record.started:
            return _waits(site, record, "interrupted")
        return mistake_entry(checked, site.now())

    input = checked.input
    if record.approved_input is not UNSET:
        input = _as_approved(site, record, tool, input)
    if input is UNSET:
        return _waits(site, record, "approval", approval_input(record.call, tool, checked.input))
    call = new_call(site, record, tool, input)
    entering_again = record.durable
    if not (record.permitted or entering_again) and may_need_approval(site, tool):
        try:
            needs_approval = await _needs_approval(call)
        except Exception as error:
            return _failure_before_start(call, error)
        if needs_approval:
            return _waits(site, record, "approval", approval_input(record.call, tool, input))
    return call if tool.compiled.body is not None else _waits(site, record, "manual")


def _is_repeatable(record: CallRecord, tool: Tool | None) -> bool:
    """Whether a call that has started may run again without anyone's say. It takes both the tool
    as it was then and the tool as it is now."""
    if tool is None or record.started is None:
        return False
    if record.durable:
        return not record.undone and can_enter_again(record, tool)
    abandoned = record.ended is not None and record.ended.outcome == "abandoned"
    return record.started.repeatable and (tool.idempotent or tool.read_only) and not abandoned


def can_enter_again(record: CallRecord, tool: Tool) -> bool:
    if record.child is None:
        return tool.durable and not (record.calls and isinstance(tool.execute, SubAgentBody))
    body = tool.execute
    return isinstance(body, SubAgentBody) and body.agent_id == record.child.began.agent_id


def _as_approved(site: Site, record: CallRecord, tool: Tool, input: Any) -> Any:
    """The input to run an approved call with, or `UNSET` if it is no longer what was approved."""
    call, limits = record.call, site.role.agent.limits
    covered = approval_input(call, tool, input)
    if same_json(covered, record.approved_input):
        return input
    # A default such as `uuid4()` differs every time, with no deploy. Use the one that was shown.
    if not same_json(covered, approval_input(call, tool, check_call(call, tool, limits).input)):
        shown = check_call(ToolCall(call.id, call.name, dumps(record.approved_input)), tool, limits)
        if shown.mistake is None and same_json(
            approval_input(call, tool, shown.input), record.approved_input
        ):
            return shown.input
        if record.decided is not None and record.permitted:
            return input  # asking again could never end
    return UNSET


def may_need_approval(site: Site, tool: Tool) -> bool:
    return tool.require_approval is not False or bool(site.role.hooks.approvers)


async def _needs_approval(call: Call) -> bool:
    context: ToolContext[Any] = ToolContext(call)
    own = call.tool.compiled.callbacks.get("require_approval")
    if call.tool.require_approval is True or (own and await invoke(own, call.input, context)):
        return True
    for approver in call.site.role.hooks.approvers:
        if await invoke(approver, call.tool_call, context):
            return True
    return False


def _waits(site: Site, record: CallRecord, kind: j.PendingKind, input: Any = UNSET) -> j.CallWaits:
    now = site.now()
    return j.CallWaits(record.call.id, kind, now, site.role.hooks.pause_deadline(now), input)


def _failure_before_start(call: Call, error: Exception) -> j.CallEnded:
    """An approval check that raises never lets its call run."""
    call.seen.caught(error)
    conclusion = call.conclusion()
    assert isinstance(conclusion.entry, j.CallEnded)
    if conclusion.failures:
        call.site.write(conclusion.entry)
        raise add_others(conclusion.failures[0], conclusion.failures[1:])
    log_errors(call.seen, call.tool, call.site)
    return conclusion.entry


def mistake_entry(checked: CheckedCall, now: float) -> j.CallEnded:
    error = valid_text(str(checked.mistake))
    return j.CallEnded(checked.call.id, "failed", now, error=error, error_kind="tool_input")


def _refuse_second_handoff(site: Site, record: CallRecord, handoffs: Mapping[str, Handoff]) -> bool:
    """Of two handoffs in one reply, the first stands."""
    for other in site.parts.record.steps[-1].calls.values():
        failed = other.closed and other.ended is not None and other.ended.outcome != "completed"
        if other is record or record.started:
            break
        if other.call.name in handoffs and other.call.name != record.call.name and not failed:
            taker = handoffs[other.call.name].agent.id
            error = f"The conversation has already been handed to {taker}."
            site.write(j.CallEnded(record.call.id, "failed", site.now(), error=error))
            return True
    return False


def rejection(record: CallRecord, why: str, now: float) -> j.CallEnded | j.UndoBegan:
    """The entry that ends an open call for the reason `why`, and tells its caller the truth."""
    error = followed_by(why, what_happened(record)) if record.started else why
    ending = record.ended or j.CallEnded(record.call.id, "rejected", now)
    ending = replace(ending, outcome="rejected", at=now, error=error, told=True, told_instead=None)
    return closing_entry(record, ending)
