"""Calls a tool with generated inputs, to find one that fails the run."""

import contextlib
import dis
import inspect
import math
import random
import traceback
import warnings
from collections.abc import Iterator, Mapping
from types import CodeType
from typing import Any

import trio

from .._core.errors import AgentError, SchemaValidationError, describe
from .._core.jsontext import dumps
from .._tools.checks import check_count, check_type
from .._tools.definition import Tool
from ._asyncio import SteppedLoop
from ._places import Line, Place, owner_of, show
from .calling import ToolPausedError, call_tool
from .clock import seeded_clock

_MAX_RECURSION = 3  # how often a type may hold itself
_SCHEMAS = (
    "items", "additionalProperties", "propertyNames", "contains", "not", "if", "then", "else",
)  # fmt: skip
_LISTS_OF_SCHEMAS = ("anyOf", "oneOf", "allOf", "prefixItems")
_MAPS_OF_SCHEMAS = ("properties", "patternProperties")


def fuzz_tool(
    tool: Tool, deps: Any = None, *, state: Any = None, seed: int = 0, max_examples: int = 200
) -> int:
    """Call `tool` with inputs that its schema allows, and look for one that fails the run.

    If those all pass, a second round tries the numbers in the tool's own code and their neighbours,
    since mistakes gather at the limits that it checks.

    The calls are real, so give the tool `deps` that are safe to damage. A `ToolError` is not a
    failure, and nor is an input that the tool's validators refuse, since both go to the model. Each
    call is a `trio.run` on a `seeded_clock`, so call this from a test that is not async.

    Args:
        tool: The tool.
        deps: Live objects for the tool. All the calls share them.
        state: The JSON state that each call starts with.
        seed: Fixes the inputs.
        max_examples: How many inputs to try in each round.

    Returns:
        The number of inputs that reached the tool.

    Raises:
        AssertionError: An input fails the run. The message has the smallest one that was found,
            and the line that raised.
        ValueError: No input could be made that the tool accepts, so nothing was tested.
        ImportError: The `fuzz` extra is not installed.
    """
    __tracebackhide__ = True
    check_type("tool", tool, Tool, "made by @tool or define_tool")
    check_type("seed", seed, int, "an integer")
    check_count("max_examples", max_examples)
    if trio.lowlevel.in_trio_run():
        raise RuntimeError("fuzz_tool calls trio.run itself: use it in a test that is not async")
    if tool.compiled.body is None:
        raise ValueError(f"tool {tool.id!r} has no function to call")
    try:
        import hypothesis
        from hypothesis_jsonschema import from_schema
    except ImportError as error:
        raise ImportError("fuzz_tool needs an extra: pip install 'trio-agent[fuzz]'") from error

    failures: dict[str, AgentError] = {}
    accepted: set[str] = set()

    async def call(input: Any) -> None:
        loop.install()
        await call_tool(tool, input, deps=deps, state=state)

    def fails(input: Any) -> bool:
        # Each input runs once, because a tool with effects may not fail the same way twice.
        if (text := dumps(input)) in accepted:
            return text in failures
        try:
            trio.run(call, input, clock=seeded_clock(seed))
        except AgentError as error:
            if isinstance(error, SchemaValidationError) and error.target == "tool_input":
                return False
            failures[text] = error
        except ToolPausedError:
            pass
        accepted.add(text)
        return text in failures

    settings = hypothesis.settings(
        max_examples=max_examples,
        database=None,
        deadline=None,
        derandomize=False,
        phases=[hypothesis.Phase.generate, hypothesis.Phase.shrink],
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    schema = {**_as_draft_7(tool.parameters, tool.parameters, ()), "type": "object"}
    formats = {"uuid": hypothesis.strategies.uuids().map(str)}
    with contextlib.closing(SteppedLoop()) as loop, warnings.catch_warnings():
        warnings.simplefilter("ignore", hypothesis.errors.HypothesisWarning)
        near_limits = _with_numbers(schema, _numbers_near_limits(tool.compiled.body.function))
        for each in [schema] if near_limits == schema else [schema, near_limits]:
            try:
                inputs, rng = from_schema(each, custom_formats=formats), random.Random(seed)
                smallest = hypothesis.find(inputs, fails, settings=settings, random=rng)
            except (hypothesis.errors.NoSuchExample, hypothesis.errors.Unsatisfiable):
                continue
            cause = failures[dumps(smallest)]
            raise AssertionError(
                f"tool {tool.id!r} fails the run with the input {smallest!r}\n"
                f"{describe(cause)}{show(_place_of_error(cause))}\n"
                f"To repeat this, pass seed={seed}."
            ) from cause
    if not accepted:
        raise ValueError(
            f"no input was found that tool {tool.id!r} accepts, so nothing was tested: "
            "put what its validators demand in its schema"
        )
    return len(accepted)


def _place_of_error(error: AgentError) -> Place:
    """The application's lines that the tool's own exception passed through."""
    stack = traceback.walk_tb(error.__cause__.__traceback__ if error.__cause__ else None)
    own = [Line(frame.f_code, line) for frame, line in stack if owner_of(frame) == "application"]
    return tuple(reversed(own))


def _numbers_near_limits(function: Any) -> list[float]:
    """The numbers in a function's code, each with its neighbours, the smallest first."""

    def constants(value: object) -> Iterator[float]:
        if isinstance(value, CodeType):
            yield from constants(value.co_consts)
            # From Python 3.14, small integers are in the instructions instead.
            instructions = dis.get_instructions(value)
            yield from (each.argval for each in instructions if each.opname == "LOAD_SMALL_INT")
        elif isinstance(value, tuple | frozenset):
            for each in value:
                yield from constants(each)
        elif type(value) is int or (type(value) is float and math.isfinite(value)):
            yield value

    found = constants(getattr(inspect.unwrap(function), "__code__", None))
    return sorted({n + step for n in found for step in (-1, 0, 1)}, key=lambda n: (abs(n), n))


def _with_numbers(schema: Any, numbers: list[float]) -> Any:
    """A draft 7 `schema` in which the numbers are always given, and are some of `numbers`."""
    if isinstance(schema, list):
        return [_with_numbers(each, numbers) for each in schema]
    if not isinstance(schema, Mapping) or "enum" in schema or "const" in schema:
        return schema
    if (kind := schema.get("type")) in ("integer", "number"):
        low, high = schema.get("minimum", -math.inf), schema.get("maximum", math.inf)
        fitting = [n for n in numbers if low <= n <= high and (kind == "number" or type(n) is int)]
        return {**schema, "enum": fitting} if fitting else schema
    result = dict(schema)
    for key in schema.keys() & {"items", "additionalProperties", *_LISTS_OF_SCHEMAS}:
        result[key] = _with_numbers(schema[key], numbers)
    if before := schema.get("properties"):
        after = {name: _with_numbers(each, numbers) for name, each in before.items()}
        if changed := [name for name in after if after[name] != before[name]]:
            required = dict.fromkeys([*schema.get("required", ()), *changed])
            result.update(properties=after, required=list(required))
    return result


def _as_draft_7(schema: Any, root: Mapping[str, Any], inside: tuple[str, ...]) -> Any:
    """hypothesis-jsonschema reads draft 7 of JSON Schema, and cannot follow a recursive `$ref`."""
    if not isinstance(schema, Mapping):
        return schema
    result = {
        k: v for k, v in schema.items() if k not in ("$ref", "$defs", "definitions", "$schema")
    }
    for key, value in result.items():
        if key in _MAPS_OF_SCHEMAS:
            result[key] = {name: _as_draft_7(each, root, inside) for name, each in value.items()}
        elif key in (*_SCHEMAS, *_LISTS_OF_SCHEMAS) and isinstance(value, list | tuple):
            result[key] = [_as_draft_7(each, root, inside) for each in value]
        elif key in _SCHEMAS:
            result[key] = _as_draft_7(value, root, inside)
    if "prefixItems" in result:
        result["additionalItems"] = result.get("items", True)
        result["items"] = result.pop("prefixItems")
    if (reference := schema.get("$ref")) is None:
        return result
    if inside.count(reference) >= _MAX_RECURSION:
        return False
    if not (reference == "#" or reference.startswith("#/")):
        raise ValueError(f"fuzz_tool can follow a $ref only if it is a JSON pointer: {reference!r}")
    target: Any = root
    for part in reference.split("/")[1:]:
        key = part.replace("~1", "/").replace("~0", "~")
        target = target[int(key) if isinstance(target, list) else key]
    target = _as_draft_7(target, root, (*inside, reference))
    return {"allOf": [target, result]} if result else target
