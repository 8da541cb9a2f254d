"""`@tool`: a tool from a function's name, docstring and type hints."""

import functools
from collections.abc import Callable
from typing import Any, Unpack, get_origin, overload

from .._schema.schema import Schema
from .callbacks import is_async
from .context import ToolContext
from .definition import Body, FunctionOptions, Tool


@overload
def tool(
    fn: Callable[..., Any], /, *, id: str | None = None, **options: Unpack[FunctionOptions]
) -> Tool: ...
@overload
def tool(
    *, id: str | None = None, **options: Unpack[FunctionOptions]
) -> Callable[[Callable[..., Any]], Tool]: ...
def tool(
    fn: Callable[..., Any] | None = None, /, *, id: str | None = None, **options: Any
) -> Tool | Callable[[Callable[..., Any]], Tool]:
    """Make a tool of any callable, as `@tool`, `@tool(timeout=3)` or `tool(service.method)`.

    The model's arguments are validated against the type hints, without coercion, and then built
    into those types. A parameter annotated `ToolContext` is passed, and hidden from the model.
    Callbacks such as `require_approval` get the built arguments as a dict.

    Raises `TypeError` or `ValueError` for a mistake in the definition.
    """
    if fn is None:
        return functools.partial(tool, id=id, **options)
    if not callable(fn):
        raise TypeError(f"@tool takes a function, not {fn!r}; to name it, write @tool(id=...)")
    from .._schema.signature import read_signature

    signature = read_signature(fn, lambda hint: (get_origin(hint) or hint) is ToolContext)
    if (id := signature.name if id is None else id) is None:
        raise TypeError(f"{fn!r} has no name: give its tool an id")
    if next(iter(signature.parameters.get("properties", ())), None) in ("self", "cls"):
        raise TypeError(f"tool {id!r} is an unbound method: write tool(instance.{signature.name})")
    derived: dict[str, Any] = {
        "description": signature.description,
        "parameters": signature.parameters,
        "input_schema": Schema(validate=signature.build, json_schema=None),
        "execute": Body(signature.call, is_async(fn), signature.takes_context),
    }
    return Tool(id=id, **(derived | options))
