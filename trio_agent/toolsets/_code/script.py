"""Runs one script as the body of a durable tool.

After a pause or a crash the script runs again from its first line, and the calls that have ended
give the same results without running. For that, it must ask for the same calls in the same order,
however long each one takes. So it runs in rounds: every call that the script is waiting for ends
before the script gets any of their results. The time comes from a call too.
"""

import contextvars
import itertools
import json
import logging
import time
import weakref
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

import attrs
import trio

from trio_agent import (
    SchemaValidationError,
    Tool,
    ToolCall,
    ToolContext,
    ToolError,
    ToolFailedError,
    ToolTimeoutError,
    define_tool,
    tool,
)

from .sandbox import CLOCK, Finished, Request, ScriptError, ScriptLimits, open_sandbox
from .stubs import Function, functions_for

logger = logging.getLogger("trio_agent")

_MOST_LISTED = 20  # how many of a failed script's calls the model is shown
_EXCERPT = 200  # characters of each one's arguments and result
_EDIT_EXCERPT = 2000  # characters of the arguments that a person gave a call
_MOST_ATTACHMENTS = 10

_script_limiter = contextvars.ContextVar[trio.CapacityLimiter]("script limiter")
_limited_tools = weakref.WeakKeyDictionary[Tool, Tool]()


@tool(read_only=True)
async def script_clock(seconds: float) -> float:
    """Sleep for a script, and tell it the time."""
    await trio.sleep(seconds)
    return time.time()


@attrs.define
class _Call:
    request: Request
    tool: Tool
    input: dict[str, Any]
    key: str
    answer: Any = None  # the result, or the exception that the script gets


async def run_script(
    code: str,
    context: ToolContext[Any],
    functions: Mapping[str, Function],
    limits: ScriptLimits,
    max_concurrency: int,
) -> Any:
    """The script's result. If it fails, this raises a `ToolError` that undoes nothing."""
    counts: Counter[str] = Counter()
    made: list[_Call] = []
    functions = {**functions_for(_stand_ins(context.calls_made(), functions)), **functions}

    def call_for(request: Request) -> _Call:
        function = functions.get(request.name) or Function(CLOCK, script_clock, {})
        input = {function.parameters.get(name, name): v for name, v in request.arguments.items()}
        counts[id := function.tool.id] += 1
        return _Call(request, function.tool, input, f"{id}:{counts[id]}")

    async with open_sandbox(code, functions, limits, seed=context.idempotency_key) as sandbox:
        try:
            step = await sandbox.advance({})
            while not isinstance(step, Finished):
                calls = [call_for(request) for request in step]
                await _run_round(calls, context, max_concurrency)
                made += calls
                step = await sandbox.advance({call.request.number: call.answer for call in calls})
        except ScriptError as error:
            report = _report(_cut(str(error), limits.max_output_chars), sandbox.printed, made)
            raise ToolError(report + _edits(made, context), undo=False) from None
    result = step.result
    if len(text := _as_text(result)) > limits.max_output_chars:
        result = _cut(text, limits.max_output_chars)
    attachments = [each for call in made for each in context.attachments_of(call.key)]
    printed = sandbox.printed + _edits(made, context)
    for name in step.never_awaited:
        printed += f"[A call of {name}() was never awaited, so it did not run]\n"
    if (extra := len(attachments) - _MOST_ATTACHMENTS) > 0:
        printed += f"[The first {extra} images and files that the calls gave are not shown]"
    result = {"printed": printed, "result": result} if printed else result
    return [result, *attachments[-_MOST_ATTACHMENTS:]] if attachments else result


def _stand_ins(earlier: Sequence[ToolCall], functions: Mapping[str, Function]) -> list[Tool]:
    """A tool for each that the script called before a pause, and that is no longer offered.

    Without them the script would take another path, and miss the results that it has had.
    """
    offered = {script_clock.id, *(each.tool.id for each in functions.values())} if earlier else ()
    properties: dict[str, dict[str, Any]] = {}
    for call in earlier:
        if call.name not in offered:
            properties.setdefault(call.name, {}).update({name: {} for name in call.input})
    return [
        define_tool(
            id=id,
            parameters={"type": "object", "properties": names},
            input_schema=_refuse_input,
            execute=False,
        )
        for id, names in properties.items()
    ]


def _refuse_input(_input: Any) -> NoReturn:
    raise ValueError("the tool is no longer offered, so this call did not run")


def _edits(made: Sequence[_Call], context: ToolContext[Any]) -> str:
    """A line for each call that a person edited, since the model sees only its own script."""
    saved, lines = {call.id: call for call in context.calls_made()}, []
    for call in made:
        if call.key in saved and saved[call.key].input != call.input:
            now = _cut(saved[call.key].arguments, _EDIT_EXCERPT)
            lines.append(f"[A person changed the arguments of {_as_written(call)} to {now}]\n")
    return "".join(lines)


async def _run_round(calls: Sequence[_Call], context: ToolContext[Any], most: int) -> None:
    for parallel, group in itertools.groupby(calls, lambda call: call.tool.parallel_safe):
        batch = list(group)
        if parallel and len(batch) > 1:
            await _make_at_once(batch, context, most)
        else:
            for call in batch:
                await _make(call, call.tool, context)


async def _make_at_once(calls: Sequence[_Call], context: ToolContext[Any], most: int) -> None:
    _script_limiter.set(trio.CapacityLimiter(most))
    queue = iter(calls)

    async def make_next() -> None:
        call = next(queue)  # Trio starts tasks in no fixed order, so each takes the next in line
        await _make(call, _limited(call.tool) if len(calls) > most else call.tool, context)

    async with trio.open_nursery() as nursery:
        for _ in calls:
            nursery.start_soon(make_next)


def _limited(tool: Tool) -> Tool:
    """`tool` under the script's limiter, unless it has its own.

    The engine takes a tool's limiter only once the call may run. A limiter around `context.call`
    would be held by calls that wait for approval, and a pause would not list those behind them.
    """
    if tool.limiter is not None:
        return tool
    if tool not in _limited_tools:
        _limited_tools[tool] = attrs.evolve(tool, limiter=lambda _input: _script_limiter.get())
    return _limited_tools[tool]


async def _make(call: _Call, tool: Tool, context: ToolContext[Any]) -> None:
    try:
        call.answer = await context.call(tool, call.input, call.key)
    except ToolError as error:
        call.answer = RuntimeError(str(error))
    except SchemaValidationError as error:
        call.answer = ValueError(str(error))
    except ToolTimeoutError:
        call.answer = TimeoutError(f"tool {tool.id!r} timed out. Its work may have happened.")
    except ToolFailedError as error:
        if error.__cause__ is not None:  # which it is not when the failure is replayed
            logger.warning("a script's call failed in run %s", context.run_id, exc_info=error)
        call.answer = RuntimeError(error.for_model)


def _report(error: str, printed: str, made: Sequence[_Call]) -> str:
    lines = [error, *([f"Printed:\n{printed.rstrip()}"] if printed else [])]
    calls = [call for call in made if call.request.name != CLOCK]
    if not calls:
        return "\n".join([*lines, "No tool was called."])
    some = f" (the last {_MOST_LISTED} of {len(calls)})" if len(calls) > _MOST_LISTED else ""
    lines.append(f"Calls already made{some}, which a new script would make again:")
    for call in calls[-_MOST_LISTED:]:
        verb = "raised" if isinstance(call.answer, Exception) else "gave"
        outcome = f"{verb} {_cut(repr(call.answer), _EXCERPT)}"
        lines.append(f"- {_as_written(call)} {outcome}")
    return "\n".join(lines) + "\n"


def _as_written(call: _Call) -> str:
    arguments = ", ".join(f"{name}={v!r}" for name, v in call.request.arguments.items())
    return f"{call.request.name}({_cut(arguments, _EXCERPT)})"


def _as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _cut(text: str, size: int) -> str:
    if len(text) <= size:
        return text
    half = max(size // 2, 1)
    return f"{text[:half]}[{len(text) - 2 * half} characters cut]{text[-half:]}"
