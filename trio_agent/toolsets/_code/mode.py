"""`code_mode`: the model calls tools from a Python script."""

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import attrs

from trio_agent import Offer, Tool, ToolContext, Toolset, Turn, define_tool

from .._members import DirectOnly, Member, as_members, by_id, check_count, combined_offer
from .stubs import functions_for, stubs

_DESCRIPTION = """\
Run a Python script. The value of its last expression is the result, along with anything printed.
Do a whole job in one script where you can, and return only what you need.

- Call the functions below with `await` and keyword arguments. They take and give JSON values.
- `await asyncio.gather(...)` runs calls at once. It has no `return_exceptions`.
- A call that fails raises RuntimeError, ValueError or TimeoutError, which you can catch.
- There are no files, network, generators or third-party packages. You can import json, re, math,
  datetime, collections, itertools, statistics and a few more.
- Nothing is kept from one script to the next.
- A script may make {max_calls} calls, and compute for {max_seconds:g} seconds.

```python
{stubs}
```"""
_PARAMETERS = {
    "type": "object",
    "properties": {"code": {"type": "string", "description": "The script."}},
    "required": ["code"],
    "additionalProperties": False,
}
_CATALOGS = 64  # how many different lists of tools keep their `run_code` tool


class CodeMode:
    """The toolset that `code_mode` gives. Agents and runs can share one."""

    members: tuple[Tool | Toolset, ...]
    """The tools and toolsets that it was given."""

    def __init__(
        self, members: tuple[Member, ...], make_tool: Callable[[tuple[Tool, ...]], Tool]
    ) -> None:
        self.members = members
        self._make_tool = functools.lru_cache(_CATALOGS)(make_tool)

    async def offer(self, turn: Turn[Any]) -> Offer:
        """Give an agent `run_code`, for the tools that there are at `turn`. The agent calls this.

        Args:
            turn: The turn that is about to be asked.

        Raises:
            ValueError: Two of the tools have the same id.
        """
        offer = await combined_offer(self.members, turn)
        return attrs.evolve(offer, tools=self.tools_for(offer.tools))

    def tools_for(self, tools: Sequence[Tool]) -> list[Tool]:
        """What to offer in place of `tools`: `run_code`, and those that a script cannot call.

        Args:
            tools: Some or all of the tools of `members`.
        """
        direct = [tool for tool in tools if _must_be_direct(tool)]
        return [self._make_tool(tuple(tool for tool in tools if tool not in direct)), *direct]


def _must_be_direct(tool: Tool) -> bool:
    """Whether the tool works only if its own result is in the conversation."""
    return tool.pinned or bool(tool.next_turn_params) or isinstance(tool.execute, DirectOnly)


def code_mode(
    tools: Iterable[Tool | Toolset] | Toolset,
    *,
    max_seconds: float = 10,
    max_memory: int = 128 * 2**20,
    max_calls: int = 1000,
    max_concurrency: int = 16,
    max_output_chars: int = 50_000,
    id: str = "run_code",
) -> CodeMode:
    """Offer the model `run_code(code)`, which runs Python in which each tool is an async function.

    The script has no files, network or environment. Each of its calls is a `context.call`: it is
    validated, approved and journalled, and it is not repeated after a pause or a crash. A
    cancellation kills the script, cancels its calls, and undoes those that have an `undo`. The
    script's own errors go to the model, and undo nothing.

    Args:
        tools: Tools and toolsets. A toolset is asked again on each turn, so it may change. A tool
            that has `pinned` or `next_turn_params` is offered beside `run_code`, and not inside it.
        max_seconds: How long a script may compute, and also how long it may sleep. The time that
            its calls take does not count.
        max_memory: The bytes of memory that a script may use.
        max_calls: How many calls a script may make.
        max_concurrency: How many gathered calls run at once. A tool that has its own `limiter` is
            bounded by that instead.
        max_output_chars: How much of a script's result, and of what it prints, the model gets.
        id: The id of the tool that runs scripts.

    Raises:
        ImportError: The `code` extra is not installed.
        TypeError: An argument has the wrong type.
        ValueError: Two tools have the same id, or a limit is not positive.
    """
    try:
        from .sandbox import ScriptLimits
        from .script import run_script
    except ModuleNotFoundError as error:
        raise ImportError("code_mode needs an extra: pip install 'trio-agent[code]'") from error

    if isinstance(max_seconds, bool) or not isinstance(max_seconds, int | float):
        raise TypeError(f"max_seconds must be a number, not {type(max_seconds).__name__}")
    if not 0 < max_seconds < math.inf:
        raise ValueError(f"max_seconds must be positive and finite, not {max_seconds}")
    check_count("max_memory", max_memory)
    check_count("max_calls", max_calls)
    check_count("max_concurrency", max_concurrency)
    check_count("max_output_chars", max_output_chars)
    limits = ScriptLimits(max_seconds, max_memory, max_calls, max_output_chars)
    # `run_script` does its own cutting, and JSON's escapes can make that text several times longer.
    template = define_tool(
        id=id,
        parameters=_PARAMETERS,
        execute=False,
        max_result_chars=20 * max_output_chars + 20_000,
    )

    def make_tool(tools: tuple[Tool, ...]) -> Tool:
        functions = functions_for(by_id(tools).values())

        async def run_code(input: dict[str, str], context: ToolContext[Any]) -> Any:
            return await run_script(input["code"], context, functions, limits, max_concurrency)

        text = stubs(functions.values()) or "# There are no functions yet."
        description = _DESCRIPTION.format(max_calls=max_calls, max_seconds=max_seconds, stubs=text)
        return attrs.evolve(template, description=description, execute=run_code, durable=True)

    return CodeMode(as_members(tools), make_tool)
