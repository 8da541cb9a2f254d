"""`tool_search`: the model sees one tool, and finds the others with it.

The toolset keeps no state for a run. What has been found is read from the results of `search_tools`
in the conversation, so it lasts exactly as long as the conversation does.
"""

import functools
import itertools
import json
from collections.abc import Awaitable, Callable, Iterable, Sequence
from typing import Any

import attrs

from trio_agent import Message, Offer, Tool, Toolset, Turn, define_tool

from ._code.mode import CodeMode
from ._index import KeywordIndex
from ._members import DirectOnly, Member, as_members, awaited, by_id, check_count, combined_offer

Ranking = Callable[[str, Sequence[Tool]], Iterable[Tool | str] | Awaitable[Iterable[Tool | str]]]
"""`fn(query, tools)`, plain or async. It gives the tools that match, or their ids, best first."""

_DESCRIPTION = (
    "Find more tools. You have many that are not shown yet, so search before you decide that "
    "something cannot be done, and for any that your instructions name. The tools that this "
    "names are yours to use from then on."
)
_PARAMETERS = {
    "type": "object",
    "properties": {
        "query": {
            "type": "string",
            "description": "One thing to do, in keywords, or a tool's name.",
        }
    },
    "required": ["query"],
    "additionalProperties": False,
}
_CATALOGS = 16  # how many different lists of tools keep their index


class ToolSearch:
    """The toolset that `tool_search` gives. Agents and runs can share one."""

    def __init__(
        self,
        members: Sequence[Member],
        rank: Ranking | None,
        max_results: int,
        id: str,
        description: str,
    ) -> None:
        self._direct = [each for each in members if not isinstance(each, CodeMode)]
        self._code_modes = [each for each in members if isinstance(each, CodeMode)]
        template = define_tool(
            id=id, description=description, parameters=_PARAMETERS, execute=False, read_only=True
        )
        self._id = id
        self._search_tool = functools.lru_cache(_CATALOGS)(
            functools.partial(_search_tool, template, rank, max_results)
        )

    async def offer(self, turn: Turn[Any]) -> Offer:
        """Give an agent the search tool, and the tools found before `turn`. The agent calls this.

        Args:
            turn: The turn that is about to be asked.

        Raises:
            ValueError: Two of the tools have the same id.
        """
        offers = [await combined_offer(self._direct, turn)]
        offers += [await combined_offer(mode.members, turn) for mode in self._code_modes]
        catalog = tuple(tool for offer in offers for tool in offer.tools)
        searches = _searches(turn.messages, self._id)
        # In the order of finding, so that the list of tools only ever grows at its end.
        found = dict.fromkeys(name for names in searches.values() for name in names)
        direct, *in_scripts = (
            [tools[name] for name in found if name in tools]
            for tools in (by_id(offer.tools) for offer in offers)
        )
        tools = [self._search_tool(catalog)]
        for mode, functions in zip(self._code_modes, in_scripts, strict=True):
            tools += mode.tools_for(functions)
        instructions = "\n\n".join(offer.instructions for offer in offers if offer.instructions)
        return Offer([*tools, *direct], instructions or None, searches)


def tool_search(
    tools: Iterable[Tool | Toolset] | Toolset,
    *,
    rank: Ranking | None = None,
    max_results: int = 5,
    id: str = "search_tools",
    description: str = _DESCRIPTION,
) -> ToolSearch:
    """Offer the model `search_tools(query)` instead of `tools`, and then the tools that it finds.

    What was found stays on offer for the rest of the conversation, also after a pause, a crash or
    trimming. Where the provider has deferred loading, finding a tool keeps its prompt cache warm.

    Args:
        tools: Tools and toolsets. A toolset is asked again on each turn, so it may change.
        rank: A ranking of your own. By default, tools are ranked by keywords, with BM25.
        max_results: How many tools one search names.
        id: The search tool's id.
        description: The search tool's description. It helps to say what kinds of tools there are.

    Raises:
        TypeError: An argument has the wrong type.
        ValueError: Two tools have the same id, or `max_results` is not positive.
    """
    check_count("max_results", max_results)
    if rank is not None and not callable(rank):
        raise TypeError(f"rank must be a function, not {type(rank).__name__}")
    return ToolSearch(as_members(tools), rank, max_results, id, description)


def _search_tool(
    template: Tool, rank: Ranking | None, max_results: int, tools: tuple[Tool, ...]
) -> Tool:
    known, index = by_id((template, *tools)), KeywordIndex(tools)

    async def search(input: dict[str, str]) -> list[str] | str:
        query = input["query"]
        ranked: Iterable[Tool | str]
        ranked = await (index.rank(query) if rank is None else awaited(rank(query, tools)))
        best = itertools.islice(ranked, max_results)
        names = list(dict.fromkeys(each.id if isinstance(each, Tool) else each for each in best))
        if unknown := [name for name in names if name not in known]:
            raise ValueError(
                f"rank gave {unknown[0]!r}, which is not one of the tools or their ids"
            )
        return names or "No tool matches. Try other words."

    return attrs.evolve(template, execute=DirectOnly(search))


def _searches(messages: Sequence[Message], search_id: str) -> dict[str, tuple[str, ...]]:
    """The names that each search of the conversation gave, by the id of its call."""
    calls = {call.id for each in messages for call in each.tool_calls if call.name == search_id}
    results = (each for each in messages if each.tool_call_id in calls and not each.is_error)
    return {each.tool_call_id or "": _names_in(each.text) for each in results}


def _names_in(result: str) -> tuple[str, ...]:
    try:
        names = json.loads(result)
    except ValueError:
        return ()
    return tuple(each for each in names if isinstance(each, str)) if isinstance(names, list) else ()
