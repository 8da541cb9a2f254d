"""The type by which checkers find the `ToolContext` among a function's parameters."""

from collections.abc import Callable
from typing import Any, Concatenate, Protocol, TypeAlias

from .context import Deps, Deps_contra, ToolContext


class _ByName(Protocol[Deps_contra]):
    def __call__(self, *args: Any, context: ToolContext[Deps_contra], **kwargs: Any) -> object: ...


# The type system cannot say "a context in any position", so the positions are written out.
_ByPosition: TypeAlias = (
    Callable[Concatenate[ToolContext[Deps], ...], object]
    | Callable[Concatenate[Any, ToolContext[Deps], ...], object]
    | Callable[Concatenate[Any, Any, ToolContext[Deps], ...], object]
    | Callable[Concatenate[Any, Any, Any, ToolContext[Deps], ...], object]
    | Callable[Concatenate[Any, Any, Any, Any, ToolContext[Deps], ...], object]
    | Callable[Concatenate[Any, Any, Any, Any, Any, ToolContext[Deps], ...], object]
    | Callable[Concatenate[Any, Any, Any, Any, Any, Any, ToolContext[Deps], ...], object]
    | Callable[Concatenate[Any, Any, Any, Any, Any, Any, Any, ToolContext[Deps], ...], object]
)

MYPY = False
if MYPY:  # It infers nothing from `_ByName`, and may then discard what the positions told it.
    TakesContext: TypeAlias = _ByPosition[Deps]
    """A function with a `ToolContext[Deps]` parameter, for typing decorators like `tool`."""
else:
    TakesContext: TypeAlias = _ByPosition[Deps] | _ByName[Deps]
