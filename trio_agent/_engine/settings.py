"""What one request is made with: the agent's options, as they stand for that turn."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

import attrs

from .._core.copies import copy_json
from .._core.internal import internal
from .._core.jsontext import valid_text
from .._core.messages import Message
from .._core.model import ModelRequest
from .._core.record import Record
from .._core.requests import stored_settings
from .._tools.callbacks import invoke
from .._tools.checks import check_type
from .._tools.definition import Tool
from .handoff import Handoff, handoff_tool
from .hooks import Turn
from .toolset import Offer, Toolset

Check = Callable[[str, Any], Any]  # takes an option's name and value, and gives the value to use


@internal
class Settings:
    request: Mapping[str, Any]  # the fields of the `ModelRequest`, but for its messages
    tools: Mapping[str, Tool]  # by id
    handoffs: Mapping[str, Handoff]  # by the id of their tool
    fallback_models: Sequence[str]
    stored_tools: list[Any]  # the tools, as a journal keeps them

    @functools.cached_property
    def stored(self) -> dict[str, Any]:
        """`request` as a journal keeps it. Most agents have one `Settings` for all their runs."""
        # A client can change what it is given, so the journal shares no list or dict with that.
        stored: dict[str, Any] = copy_json(stored_settings(ModelRequest(**self.request)))
        return stored | {"tools": self.stored_tools}


class SettingsRecipe:
    """An agent's per-turn options. Each is a value, or a function of the turn."""

    def __init__(
        self,
        options: Mapping[str, Any],
        checks: Mapping[str, Check],
        handoffs: Sequence[Handoff],
        output_schema: Mapping[str, Any] | None,
    ) -> None:
        self._checks = checks
        self._functions = {name: value for name, value in options.items() if callable(value)}
        self._values = {
            name: checks[name](name, value)
            for name, value in options.items()
            if not callable(value)
        }
        self._handoffs = [(handoff_tool(handoff), handoff) for handoff in handoffs]
        self._output_schema = output_schema
        tools = [each for each in self._values.get("tools", ()) if isinstance(each, Tool)]
        varies = self._functions or len(tools) < len(self._values["tools"])
        # Built even if they vary, so that two tools with one id are refused at once.
        settings = self._build(
            {**self._values, "active_tools": None} if varies else self._values, tools
        )
        self.constant = None if varies else settings

    async def resolve(
        self, turn: Turn[Any], overrides: Mapping[str, Any], previous: Settings | None
    ) -> Settings:
        """The settings for `turn`. `overrides` come from tools' `next_turn_params`."""
        computed = {name: await invoke(fn, turn) for name, fn in self._functions.items()}
        values = self._values | {
            name: self._checks[name](name, value)
            for name, value in {**computed, **overrides}.items()
        }
        tools: list[Tool] = []
        instructions = [values["instructions"]]
        for each in values["tools"]:
            if isinstance(each, Tool):
                tools.append(each)
                continue
            offer = await _ask_for_offer(each, turn)
            tools += offer.tools
            instructions.append(offer.instructions and valid_text(offer.instructions))
            if offer.loaded_tools is not None:
                loaded = {call_id: list(ids) for call_id, ids in offer.loaded_tools.items()}
                values["loaded_tools"] = values.get("loaded_tools", {}) | loaded
        if any(instructions[1:]):
            values["instructions"] = "\n\n".join(filter(None, instructions))
        return self._build(values, tools, previous)

    def _build(
        self, values: Mapping[str, Any], tools: Sequence[Tool], previous: Settings | None = None
    ) -> Settings:
        request = dict(values)
        by_id: dict[str, Tool] = {}
        for tool in (*tools, *(tool for tool, _ in self._handoffs)):
            if tool.id in by_id:
                raise ValueError(f"two tools have the id {tool.id!r}")
            by_id[tool.id] = tool
        handoffs = {tool.id: handoff for tool, handoff in self._handoffs}
        if (active := request.pop("active_tools")) is not None:
            if unknown := [name for name in active if name not in by_id]:
                raise ValueError(f"active_tools names {unknown[0]!r}, which is not among the tools")
            by_id = {id: tool for id, tool in by_id.items() if id in active or id in handoffs}
        fallback_models = request.pop("models", ())
        offered = tuple(by_id.values())
        if previous is not None and offered == previous.request["tools"]:
            # Sharing these lets a journal see at a glance that hundreds of tools are unchanged.
            offered, stored_tools = previous.request["tools"], previous.stored_tools
        else:
            stored_tools = [[t.id, t.description, t.compiled.parameters] for t in offered]
        request.update(tools=offered, output_schema=self._output_schema)
        return Settings(request, by_id, handoffs, fallback_models, stored_tools)


async def _ask_for_offer(toolset: Toolset, turn: Turn[Any]) -> Offer:
    offer: Offer = await invoke(toolset.offer, turn)
    check_type("the result of a toolset's offer", offer, Offer, "an Offer")
    check_type("an offer's instructions", offer.instructions, str | None, "a string")
    for tool in offer.tools:
        check_type("each of an offer's tools", tool, Tool, "made by @tool or define_tool")
    return offer


class SettingsSource(Protocol):
    """What `StepSettings` needs of a run's parts."""

    @property
    def record(self) -> Record: ...
    def recipe(self, agent_id: str) -> SettingsRecipe: ...
    def turn(self, index: int, pending: Sequence[Message] = ()) -> Turn[Any]: ...


class StepSettings:
    """Works out the settings of a run's steps, and remembers the latest."""

    def __init__(self, run: SettingsSource) -> None:
        self._run = run
        self._steps = run.record.steps
        self._latest: Settings | None = None
        self._latest_index = -1

    async def of_step(self, index: int) -> Settings:
        """The settings that the step at `index`, which has its reply, was asked with."""
        if self._latest_index != index:
            await self._resolve(index, self._steps[index].agent_id, ())
        assert self._latest is not None
        return self._latest

    async def of_next_step(self, pending: Sequence[Message]) -> Settings:
        """The settings for a new request. `pending` messages are not in the record yet."""
        return await self._resolve(len(self._steps), self._run.record.active_agent_id, pending)

    async def _resolve(self, index: int, agent_id: str, pending: Sequence[Message]) -> Settings:
        # Settings depend on the step before if its tools steered this one, and so on backwards.
        first = index
        while first > 0 and self._steps[first - 1].steers and self._latest_index != first - 1:
            first -= 1
        for each in range(first, index):
            await self._resolve(each, self._steps[each].agent_id, ())

        recipe, steered = self._run.recipe(agent_id), index > 0 and self._steps[index - 1].steers
        if (settings := recipe.constant) is None or steered:
            turn = self._run.turn(index, pending)
            overrides = await self._next_turn_params(turn) if steered else {}
            settings = await recipe.resolve(turn, overrides, self._latest)
        self._latest, self._latest_index = settings, index
        return settings

    async def _next_turn_params(self, turn: Turn[Any]) -> dict[str, Any]:
        assert self._latest is not None
        overrides = {}
        for call in self._steps[turn.step_index - 1].calls.values():
            tool = self._latest.tools.get(call.call.name)
            if tool is None or call.ended is None or call.ended.outcome != "completed":
                continue
            for name, value in (tool.next_turn_params or {}).items():
                if callable(value):
                    value = await invoke(value, attrs.evolve(turn, last_tool_call=call.call))
                if value is not None:
                    overrides[name] = value
        return overrides
