"""The protocol for a group of tools that can change from turn to turn."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Never, Protocol, TypeAlias, runtime_checkable

import attrs

from .._tools.callbacks import MaybeAwaitable
from .._tools.context import Deps, Deps_contra
from .._tools.definition import Tool
from .hooks import Turn


def _as_tools(tools: Iterable[Tool]) -> tuple[Tool, ...]:
    return tuple(tools)


@attrs.frozen
class Offer:
    """What a toolset gives the model for one turn."""

    tools: tuple[Tool, ...] = attrs.field(converter=_as_tools)
    """The tools that the model may call."""
    instructions: str | None = None
    """Text that is added after the agent's own instructions."""
    loaded_tools: Mapping[str, Sequence[str]] | None = None
    """For a toolset whose tools appear as the model asks for them: the ids of the tools that each
    call has added, by that call's id. See `ModelRequest.loaded_tools`."""


@runtime_checkable
class Toolset(Protocol[Deps_contra]):
    """Anything with an `offer` method. It goes in an agent's `tools`, beside single tools."""

    def offer(self, turn: Turn[Deps_contra], /) -> MaybeAwaitable[Offer]:
        """The tools and instructions for `turn`. This may be a plain or an async method.

        A continuation asks again for the step that it takes up, perhaps in another process. So
        what a toolset must remember should come from `turn.messages` or `turn.state`.
        """
        ...


# An agent's `tools`: a list of tools and toolsets, or one toolset. Each checker needs a different
# hint to infer `Deps` from a list in which some tools say nothing about it.
MYPY = False
if MYPY:
    # mypy keeps the items' types apart only if it expects a recursive type. Nothing is that tuple.
    Tools: TypeAlias = (
        Iterable[Tool[Deps] | Toolset[Deps]] | Toolset[Deps] | tuple[Never, "Tools[Deps]"]
    )
else:
    # pyright matches those tools with `object`, and so ignores them.
    Tools: TypeAlias = (
        Iterable[Tool[Deps] | Toolset[Deps] | Tool[object] | Toolset[object]] | Toolset[Deps]
    )
