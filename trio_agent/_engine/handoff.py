"""`Handoff`: the tool by which a model passes its conversation to another agent."""

from collections.abc import Callable, Sequence
from typing import Any, Generic

import attrs

from .._core.messages import Message
from .._tools.callbacks import invoke, with_second
from .._tools.checks import check_type
from .._tools.context import Deps_contra, ToolContext
from .._tools.definition import CallCallback, Tool, tool_id


@attrs.frozen(eq=False)
class Handoff(Generic[Deps_contra]):
    """An agent in `handoffs`, with more say over how the conversation is handed to it."""

    agent: Any
    """The `Agent` that takes over."""
    description: str | None = attrs.field(default=None, kw_only=True)
    """Tells the model when to hand over."""
    input_schema: Any = attrs.field(default=None, kw_only=True)
    """A type or validator for arguments that the model must give, such as a reason."""
    on_handoff: CallCallback[Deps_contra] | None = attrs.field(default=None, kw_only=True)
    """`fn(input)` or `fn(input, context)`, called first. A `ToolError` refuses the handoff."""
    filter_history: Callable[[Sequence[Message]], Sequence[Message]] | None = attrs.field(
        default=None, kw_only=True
    )
    """Chooses what the new agent sees of the messages before the handoff. It is a plain function,
    and is called for each of that agent's requests."""

    def __attrs_post_init__(self) -> None:
        check_type("description", self.description, str | None, "a string")
        for name in ("on_handoff", "filter_history"):
            check_type(name, getattr(self, name), Callable | None, "a function")


def handoff_tool(handoff: Handoff) -> Tool:
    """The handoff itself is journalled with this tool's result; see `CallEnded.hands_to`."""
    agent_id = handoff.agent.id
    callback = None if handoff.on_handoff is None else with_second(handoff.on_handoff, "on_handoff")

    async def hand_off(input: Any, context: ToolContext[Any]) -> str:
        if callback is not None:
            await invoke(callback, input, context)
        return f"{agent_id} has the conversation now."

    default = f"Hand the conversation to the agent {agent_id!r}, which answers from then on."
    return Tool(
        id=tool_id(f"transfer_to_{agent_id}"),
        description=handoff.description or default,
        input_schema=handoff.input_schema,
        execute=hand_off,
        idempotent=callback is None,
    )
