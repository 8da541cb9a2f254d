"""The parts of one run or continuation, and the places in it where calls are made.

Both are frozen bundles. Each part keeps its own state, and knows nothing of the steps that use it.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import attrs

from .._core import journal as j
from .._core.copies import copy_json
from .._core.internal import internal
from .._core.messages import Message, ToolCall
from .._core.model import ModelClient
from .._core.record import CallRecord, Record
from .._core.sources import Sources
from .._tools.definition import Tool
from .control import Control
from .hooks import Hooks, Turn
from .options import Options, find_agent
from .publisher import Publisher
from .settings import SettingsRecipe
from .stop import Budget
from .writer import InnerWriter, State, Writer


@internal
class Role:
    """The agent that has the conversation, and the hooks that bind it."""

    agent: Options
    hooks: Hooks


@internal(kw_only=True)
class RunParts:
    agent: Options  # the one that began the run. Its limits and policies hold throughout.
    client: ModelClient
    deps: Any
    sources: Sources
    control: Control
    record: Record
    writer: Writer
    state: State
    publisher: Publisher
    budget: Budget
    # The tools that durable calls have used in this process, which saves looking for them again.
    nested_tools: dict[CallRecord, Tool]
    # For a sub-agent:
    inherited_hooks: Hooks | None = None
    depth: int = 0
    _first_role: Role = attrs.field(init=False)

    @_first_role.default
    def _bind_first_agent(self) -> Role:
        return self._bind(self.agent, self.agent.compiled.hooks)

    def __attrs_post_init__(self) -> None:
        self.publisher.set_observers(self._first_role.hooks.observers)

    def role(self, agent_id: str) -> Role:
        """Raises `ValueError` if handoffs no longer lead to that agent."""
        if agent_id == self.agent.id:
            return self._first_role
        agent = find_agent(self.agent, agent_id)
        return self._bind(agent, self.agent.compiled.hooks.for_handoff(agent.compiled.hooks))

    def _bind(self, agent: Options, hooks: Hooks) -> Role:
        inherited = self.inherited_hooks
        return Role(agent, hooks if inherited is None else inherited.for_sub_agent(hooks))

    def recipe(self, agent_id: str) -> SettingsRecipe:
        return self.role(agent_id).agent.compiled.recipe

    def turn(self, index: int, pending: Sequence[Message] = ()) -> Turn[Any]:
        """The turn of step `index`, as it was before that step's reply."""
        record = self.record
        messages, state, agent_id = record.messages, self.state.value, record.active_agent_id
        if index < len(record.steps):
            step = record.steps[index]
            messages, state, agent_id = messages[: step.position], step.state, step.agent_id
        earlier = (record.steps[before].calls for before in range(index - 1, -1, -1))
        calls = next(filter(None, earlier), None)
        return Turn(
            record.began.run_id,
            agent_id,
            index,
            (*messages, *pending),
            copy_json(state),
            self.deps,
            last_tool_call=next(reversed(calls.values())).call if calls else None,
            conversation=record.began.conversation,
        )

    def site(self, index: int, role: Role) -> "Site":
        """The place where the calls of step `index` are made."""
        return Site(self, role, index, self.writer, "", f"{self.record.began.run_id}:", self.depth)


@internal
class Site:
    """A place where calls are made: a step, or the inside of a durable call."""

    parts: RunParts
    role: Role
    step_index: int
    writer: Writer
    id_prefix: str  # "" in a step, and "outer/" inside a call
    key_prefix: str  # the start of its calls' idempotency keys
    depth: int
    # If this is set, what the calls write and report goes here, and is not done or saved. Early
    # calls keep it for later. A tool that is only being recalled has it thrown away.
    divert: Callable[[Callable[[], None]], None] | None = None

    @property
    def is_nested(self) -> bool:
        return bool(self.id_prefix)

    @property
    def is_live(self) -> bool:
        return self.divert is None

    def inside(self, call: CallRecord, wrapper: type[j.Within | j.Nested] = j.Within) -> "Site":
        """The place where the durable `call` makes its own calls."""
        return Site(
            self.parts,
            self.role,
            self.step_index,
            InnerWriter(self.writer, wrapper, call.call.id, self.parts.record),
            f"{self.id_prefix}{call.call.id}/",
            f"{self.idempotency_key(call)}/",
            self.depth + 1,
            self.divert,
        )

    def silenced(self) -> "Site":
        return attrs.evolve(self, divert=lambda _action: None)

    def idempotency_key(self, call: CallRecord) -> str:
        return self.key_prefix + call.call.id + (f"~{call.restarts}" if call.restarts else "")

    def shown(self, call: ToolCall) -> ToolCall:
        """`call`, with the id that tools and events see."""
        if not self.id_prefix:
            return call
        return ToolCall(self.id_prefix + call.id, call.name, call.arguments)

    def now(self) -> float:
        return self.parts.sources.now()

    def publish(self, action: Callable[[], None]) -> None:
        """Do something that the rest of the run can see."""
        if self.divert is None:
            action()
        else:
            self.divert(action)

    def write(self, entry: j.CallEntry) -> None:
        if self.divert is None:
            self.writer.write(entry)
        else:
            self.divert(functools.partial(self.writer.write, entry))

    async def save(self) -> None:
        if self.divert is None:
            await self.writer.save()
