"""Validates the arguments of calls, so that the model's mistakes never reach a tool."""

from collections.abc import Mapping
from typing import Any

import trio

from .._core.errors import ModelError, SchemaValidationError
from .._core.history import with_unique_ids
from .._core.internal import internal
from .._core.jsontext import deeper_than, dumps, loads, same_json, shorten, valid_json_text
from .._core.messages import ToolCall
from .._core.model import ModelResponse
from .._core.record import CallRecord
from .._schema.schema import Invalid
from .._schema.values import to_json
from .._tools.definition import Tool
from .options import Limits, Options

_CHECKED_AT_ONCE = 16  # a tool's first check also compiles its schema, which takes milliseconds


@internal
class CheckedCall:
    """A call as the history will carry it. It has either an `input` or a `mistake`."""

    call: ToolCall
    input: Any = None
    mistake: SchemaValidationError | None = None


async def check_calls(
    response: ModelResponse, tools: Mapping[str, Tool], agent: Options, taken_ids: set[str]
) -> dict[str, CheckedCall]:
    """Each call of a reply, checked, by its id. Raises `ModelError` if there are too many."""
    count, limit = len(response.tool_calls), agent.limits.max_calls_per_turn
    if count > limit:
        raise ModelError(
            f"the model made {count:,} calls in one turn, and "
            f"Limits.max_calls_per_turn is {limit:,}"
        )
    checked: dict[str, CheckedCall] = {}
    cut_off = response.finish_reason in ("length", "incomplete")
    for call in with_unique_ids(response.tool_calls, taken_ids):
        if count > _CHECKED_AT_ONCE and not len(checked) % _CHECKED_AT_ONCE:
            await trio.lowlevel.cancel_shielded_checkpoint()  # a cancellation would lose the reply
        tool, repair = tools.get(call.name), agent.repair_arguments
        checked[call.id] = check_call(
            call, tool, agent.limits, tools, repair=repair, cut_off=cut_off
        )
    return checked


def check_call(
    call: ToolCall,
    tool: Tool | None,
    limits: Limits,
    offered: Mapping[str, Tool] | None = None,
    *,
    repair: bool = False,
    cut_off: bool = False,
) -> CheckedCall:
    problem: Invalid | None = None
    try:
        arguments, value = parse_arguments(call.arguments, limits)
        if repair and tool is not None:
            from .._schema.repair import repair_arguments

            if (repaired := dumps(repair_arguments(value, tool.parameters))) != dumps(value):
                arguments, value = parse_arguments(repaired, limits)
    except Invalid as unreadable:
        arguments, problem = "{}", Invalid(str(unreadable))
    if arguments != call.arguments:
        call = ToolCall(call.id, call.name, arguments)

    if tool is None:
        names = ", ".join(offered or ()) or "none"
        text = f"there is no tool named {shorten(call.name, 200)!r}. The tools are: {names}"
        mistake = SchemaValidationError(text, tool_name=call.name, tool_call_id=call.id)
        return CheckedCall(call, mistake=mistake)
    if cut_off:
        problem = Invalid("the reply was cut off before its end, so the call was not run")
    if problem is not None:
        return CheckedCall(call, mistake=tool.compiled.error("tool_input", call.id, problem))
    try:
        return CheckedCall(call, tool.compiled.check_input(value))
    except Invalid as invalid:
        return CheckedCall(call, mistake=tool.compiled.error("tool_input", call.id, invalid))


def parse_arguments(text: str, limits: Limits) -> tuple[str, dict[str, Any]]:
    """Valid text for the arguments, and their value. Raises `Invalid`."""
    most = limits.max_argument_bytes
    if len(text) > most or (not text.isascii() and len(text.encode(errors="surrogatepass")) > most):
        raise Invalid(f"they are over the limit of {most:,} bytes (max_argument_bytes)")
    text = valid_json_text(text)
    try:
        value = loads(text) if text and not text.isspace() else None
    except ValueError as error:
        if "too deeply" in str(error):
            raise _too_deep(limits) from None
        raise Invalid(f"they are not valid JSON ({error}): {shorten(text, 200)}") from None
    if value is None:
        return "{}", {}
    if type(value) is not dict:
        raise Invalid(f"they must be a JSON object, not {shorten(text, 200)}")
    if deeper_than(limits.max_argument_depth, value, text):
        raise _too_deep(limits)
    return text, value


def _too_deep(limits: Limits) -> Invalid:
    most = limits.max_argument_depth
    return Invalid(f"they nest more than {most} levels deep (max_argument_depth)")


def approval_input(call: ToolCall, tool: Tool, input: Any) -> Any:
    """What an approval covers: the validated `input` as JSON, with its defaults filled in."""
    try:
        covered = to_json(input)
    except Invalid:  # a validator may give any object
        covered = _json_parts(input, call.input)
    if not isinstance(covered, dict):
        return covered
    # A JSON Schema's defaults are applied by whatever stands behind the tool, such as a server.
    properties = tool.parameters.get("properties")
    for name, schema in properties.items() if isinstance(properties, Mapping) else ():
        if isinstance(schema, Mapping) and "default" in schema:
            covered.setdefault(name, schema["default"])
    return covered


def filled_defaults(call: ToolCall, tool: Tool, input: Any) -> dict[str, Any] | None:
    """The parameters that `call` left out, with the values that they have in `input`."""
    given, properties = call.input, tool.parameters.get("properties")
    left_out = [name for name in properties or () if name not in given]
    if not left_out or not isinstance(covered := approval_input(call, tool, input), dict):
        return None
    return {name: covered[name] for name in left_out if name in covered} or None


def check_as_started(record: CallRecord, tool: Tool | None, limits: Limits) -> CheckedCall:
    """Check a call that has started, with the defaults that it had then. A deploy may have changed
    one, and a default such as `uuid4()` differs every time."""
    call, checked = record.call, check_call(record.call, tool, limits)
    saved = record.started.defaults if record.started else None
    if not saved or tool is None or checked.mistake is not None:
        return checked
    now = filled_defaults(call, tool, checked.input) or {}
    changed = {name: old for name, old in saved.items() if not same_json(now.get(name, old), old)}
    if not changed:
        return checked
    as_started = check_call(ToolCall(call.id, call.name, call.input | changed), tool, limits)
    return checked if as_started.mistake else CheckedCall(call, as_started.input)


def _json_parts(input: Any, arguments: dict[str, Any]) -> dict[str, Any]:
    """`arguments`, updated with each part of `input` that is JSON."""
    for name, value in input.items() if isinstance(input, dict) else ():
        try:
            arguments[name] = to_json(value)
        except Invalid:
            continue
    return arguments
