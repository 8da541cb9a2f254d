"""The tools and toolsets that another toolset wraps."""

import inspect
from collections.abc import Awaitable, Callable, Iterable
from typing import Any, TypeVar

import attrs

from trio_agent import Offer, Tool, Toolset, Turn

T = TypeVar("T")

Member = Tool | Toolset


@attrs.frozen
class DirectOnly:
    """The `execute` of a tool that code mode must leave outside of scripts."""

    function: Callable[[Any], Awaitable[Any]]

    async def __call__(self, input: Any) -> Any:
        return await self.function(input)


def as_members(tools: Iterable[Member] | Member) -> tuple[Member, ...]:
    """Check the `tools` argument of a toolset. Raises `TypeError` or `ValueError`."""
    # A toolset may be iterable too, but that would give only the tools that it has now.
    single = isinstance(tools, Tool | Toolset | str) or not isinstance(tools, Iterable)
    members: tuple[Any, ...] = (tools,) if single else tuple(tools)  # type: ignore[arg-type]
    for each in members:
        if not isinstance(each, Tool) and not isinstance(each, Toolset):
            raise TypeError(
                f"tools must be made by @tool or define_tool, or be toolsets, and {each!r} is not"
            )
    by_id(each for each in members if isinstance(each, Tool))
    return members


def by_id(tools: Iterable[Tool]) -> dict[str, Tool]:
    found: dict[str, Tool] = {}
    for tool in tools:
        if tool.id in found:
            raise ValueError(f"two tools have the id {tool.id!r}")
        found[tool.id] = tool
    return found


async def combined_offer(members: Iterable[Member], turn: Turn[Any]) -> Offer:
    """Everything that `members` offer for `turn`."""
    tools: list[Tool] = []
    offers: list[Offer] = []
    for member in members:
        if isinstance(member, Tool):
            tools.append(member)
            continue
        offer = await awaited(member.offer(turn))
        if not isinstance(offer, Offer):
            raise TypeError(f"a toolset's offer must return an Offer, not {type(offer).__name__}")
        tools += offer.tools
        offers.append(offer)
    loads = [offer.loaded_tools for offer in offers if offer.loaded_tools is not None]
    return Offer(
        tools,
        "\n\n".join(offer.instructions for offer in offers if offer.instructions) or None,
        {call_id: ids for each in loads for call_id, ids in each.items()} if loads else None,
    )


async def awaited(value: T | Awaitable[T]) -> T:
    return await value if inspect.isawaitable(value) else value


def check_count(name: str, value: int) -> None:
    if isinstance(value, bool) or not isinstance(value, int):
        raise TypeError(f"{name} must be an integer, not {type(value).__name__}")
    if value < 1:
        raise ValueError(f"{name} must be at least 1, not {value}")
