"""Checking what a person decided, and journalling it.

The entries go to a fork of the record that nobody else can see yet, so an error changes nothing.
"""

import functools
from collections.abc import Iterable, Mapping
from typing import Any, Literal

import attrs

from .._core import events as e, journal as j
from .._core.errors import RunConflictError
from .._core.jsontext import dumps, valid_text
from .._core.record import CallRecord
from .._schema.schema import Invalid
from .._schema.values import to_json
from .._tools.call import Call
from .._tools.callbacks import invoke
from .._tools.checks import check_type
from .._tools.conclusion import conclude
from .._tools.context import ToolContext
from .._tools.definition import Tool
from .execution import Execution
from .inputs import user_message
from .intake import parse_arguments, reject_open_calls
from .settings import settings_for
from .subagents import SubAgent

Kind = Literal["approval", "edit", "rerun", "rejection", "output"]
_ACCEPTS: dict[str | None, dict[Kind, str]] = {
    "approval": {"approval": "approvals", "edit": "edits", "rejection": "rejections"},
    "manual": {"output": "tool_outputs", "rejection": "rejections"},
    "hitl": {"output": "tool_outputs", "rejection": "rejections"},
    "interrupted": {"rerun": "reruns", "output": "tool_outputs", "rejection": "rejections"},
}


class _AlreadyDecided(RunConflictError, ValueError):
    """Either someone else got there first, or the caller has the wrong id."""


@attrs.frozen
class _Open:
    x: Execution
    call: CallRecord
    tool: Tool | None


def gather(
    approvals: Iterable[str] | None,
    rejections: Mapping[str, str | None] | Iterable[str] | None,
    edits: Mapping[str, Any] | None,
    tool_outputs: Mapping[str, Any] | None,
    reruns: Iterable[str] | None,
) -> dict[str, tuple[Kind, Any]]:
    """One decision for each id."""
    decisions: dict[str, tuple[Kind, Any]] = {}
    given: tuple[tuple[str, Kind, Any, Any], ...] = (
        ("approvals", "approval", approvals, None),
        ("rejections", "rejection", rejections, object),
        ("edits", "edit", edits, Mapping),
        ("tool_outputs", "output", tool_outputs, Mapping),
        ("reruns", "rerun", reruns, None),
    )
    for name, kind, values, mapping in given:
        if values is None:
            continue
        if mapping is Mapping:
            check_type(name, values, Mapping, "a dict from call ids")
        elif isinstance(values, str) or (mapping is None and isinstance(values, Mapping)):
            raise TypeError(f"{name} must be a list of call ids, not {type(values).__name__}")
        for call_id in values:
            check_type(f"each id in {name}", call_id, str, "a string")
            if call_id in decisions:
                raise ValueError(f"there are two decisions for call {call_id!r}")
            decisions[call_id] = kind, values[call_id] if isinstance(values, Mapping) else None
    return decisions


async def decide(
    root: Execution, decisions: dict[str, tuple[Kind, Any]], human_input: object, by: str | None
) -> None:
    """Raises `ValueError`, or `SchemaValidationError` for a value that fails its schema."""
    calls: dict[str, _Open] = {}
    executions = await _walk(root, "", calls)
    for call_id, (kind, _) in decisions.items():
        _check_kind(root, call_id, kind, calls)
    for call_id, each in calls.items():
        decision = decisions.get(call_id)
        if each.tool is None and (decision is None or decision[0] != "rejection"):
            raise ValueError(
                f"call {call_id!r} is to the tool {each.call.call.name!r}, which agent "
                f"{each.x.agent_id!r} no longer has: restore the tool, or reject the call"
            )
        if decision is not None:
            await _write_decision(each, *decision, by)

    # A review that was held by a run that did not get to pause has been shown to nobody.
    shown = executions if root.previous_status == "waiting_for_human" else ()
    reviewed = next((x for x in shown if x.record.steps and x.record.steps[-1].held), None)
    if reviewed is not None:
        reviewed.log.write(j.Reviewed())
        if human_input is not None:
            reject_open_calls(reviewed, "Not run: a person replied instead.")
    if human_input is not None:
        (reviewed or root).write_input(user_message(human_input))


async def _walk(x: Execution, prefix: str, calls: dict[str, _Open]) -> list[Execution]:
    """Fill `calls` with the open calls of the whole tree, and return its executions."""
    executions = [x]
    for call in x.record.open_calls():
        tool = (await settings_for(x, len(x.record.steps) - 1)).by_name.get(call.call.name)
        if call.child is not None:
            if tool is not None and isinstance(tool.execute, SubAgent):
                child = tool.execute.execution(x, call.call.id)
                executions += await _walk(child, f"{prefix}{call.call.id}/", calls)
            else:
                tool = None
        calls[prefix + call.call.id] = _Open(x, call, tool)
    return executions


def _check_kind(root: Execution, call_id: str, kind: Kind, calls: dict[str, _Open]) -> None:
    found = calls.get(call_id)
    if found is not None and found.tool is None and kind == "rejection":
        return
    if found is None or found.call.kind is None:
        waiting = [each for each in calls if calls[each].call.kind]
        known = call_id.partition("/")[0] in root.record.call_ids
        raise (_AlreadyDecided if known else ValueError)(
            f"call {call_id!r} is not waiting for a decision; those that are: {waiting or 'none'}"
        )
    accepted = _ACCEPTS[found.call.kind]
    if kind not in accepted:
        taken = found.call.started is not None and kind in ("approval", "edit")
        raise (_AlreadyDecided if taken else ValueError)(
            f"call {call_id!r} is pending as {found.call.kind!r}, "
            f"so it belongs in {' or '.join(accepted.values())}"
        )


async def _write_decision(each: _Open, kind: Kind, value: Any, by: str | None) -> None:
    x, tool, call_id = each.x, each.tool, each.call.call.id
    arguments = _edited(x, tool, call_id, value) if kind == "edit" and tool else None
    x.log.write(j.Decided(call_id, kind, by, arguments))
    if kind == "rejection":
        check_type(f"the reason for rejecting {call_id!r}", value, str | None, "a string")
        error = f"The call was rejected: {valid_text(value)}" if value else "The call was rejected."
        x.log.write(j.CallEnded(call_id, "rejected", x.sources.now(), error=error))
    elif kind == "output" and tool:
        await _write_output(x, each.call, tool, value)


def _edited(x: Execution, tool: Tool, call_id: str, value: Any) -> str:
    try:
        arguments, input = parse_arguments(dumps(to_json(value)), x.agent.limits)
        tool._check_input(input)
    except Invalid as problem:
        raise tool._refusal("tool_input", call_id, problem) from problem.__cause__
    return arguments


async def _write_output(x: Execution, open_call: CallRecord, tool: Tool, value: Any) -> None:
    index, tool_call = len(x.record.steps) - 1, open_call.call
    call = Call(tool, None, ToolContext(x, tool, tool_call, index))
    try:
        if (transform := tool._hooks.get("on_response_received")) is not None:
            value = await invoke(transform, value, call.context)
        call.result, call.returned = tool._check_result(value), True
    except Exception as problem:
        error = tool._refusal("tool_output", tool_call.id, problem)
        raise error from error.__cause__
    x.write_state()
    x.log.write(conclude(call, "fail-run", x.sources.now())[0])
    about = (index, tool_call.id, tool_call.name)
    x.opening_events += (
        functools.partial(x.emit, e.ToolStartedEvent, *about, tool_call),
        functools.partial(x.emit, e.ToolCompletedEvent, *about, call.result[0]),
    )
