"""`@tool`: a tool from a function's name, docstring and type hints."""

import functools
from collections.abc import Callable
from typing import Any, Protocol, Unpack, get_origin, overload

from .._schema.compile import compile_schema
from .._schema.schema import Schema
from .callbacks import is_async, show_options
from .context import Deps, ToolContext
from .definition import TOOL_FIELDS, Body, Tool, ToolOptions, new_tool
from .function_types import TakesContext


class ToolDecorator(Protocol):
    """What `tool(...)` returns when it is given only options."""

    @overload
    def __call__(self, fn: TakesContext[Deps], /) -> Tool[Deps]: ...
    @overload
    def __call__(self, fn: Callable[..., Any], /) -> Tool: ...


@overload
def tool(
    fn: TakesContext[Deps], /, *, id: str | None = None, **options: Unpack[ToolOptions]
) -> Tool[Deps]: ...
@overload
def tool(
    fn: Callable[..., Any], /, *, id: str | None = None, **options: Unpack[ToolOptions]
) -> Tool: ...
@overload
def tool(*, id: str | None = None, **options: Unpack[ToolOptions]) -> ToolDecorator: ...
def tool(
    fn: Callable[..., Any] | None = None, /, *, id: str | None = None, **options: Any
) -> Tool | ToolDecorator:
    """Make a tool of any callable, as `@tool`, `@tool(timeout=3)` or `tool(service.method)`.

    The model's arguments are validated against the type hints, without coercion, and then built
    into those types. A parameter annotated `ToolContext` is passed, and hidden from the model.
    Callbacks such as `require_approval` get the built arguments as a dict.

    Args:
        fn: An async function or generator, which runs in a task, or a plain one, in a thread.
        id: The name that the model calls it by. By default, the function's name.
        **options: The other fields of `Tool`, which describes each.

    Raises:
        TypeError: A type hint is not supported, or an option is unknown or has the wrong type.
        ValueError: An option has a wrong value.
    """
    if fn is None:
        return functools.partial(tool, id=id, **options)
    if isinstance(fn, Tool):
        raise TypeError(f"{fn!r} is a tool already: change its options with attrs.evolve")
    if not callable(fn):
        raise TypeError(f"@tool takes a function, not {fn!r}; to name it, write @tool(id=...)")
    if isinstance(schema := options.get("input_schema"), type) and not issubclass(schema, dict):
        raise TypeError(
            f"with @tool, input_schema must give a dict of arguments, not a {schema.__name__}: "
            "annotate a parameter with that class, or use define_tool"
        )
    from .._schema.signature import read_signature

    signature = read_signature(fn, lambda hint: (get_origin(hint) or hint) is ToolContext)
    if (id := signature.name if id is None else id) is None:
        raise TypeError(f"{fn!r} has no name: give its tool an id")
    if next(iter(signature.parameters.get("properties", ())), None) in ("self", "cls"):
        raise TypeError(f"tool {id!r} is an unbound method: write tool(instance.{signature.name})")
    shape, build = compile_schema(signature.parameters), signature.build
    derived: dict[str, Any] = {
        "description": signature.description,
        "input_schema": Schema(lambda value: build(shape.validate(value)), shape.json_schema),
        "execute": Body(signature.call, is_async(fn), signature.takes_context, fn),
    }
    return new_tool(id=id, **(derived | options))


show_options(tool, [field for field in TOOL_FIELDS if field.name in ToolOptions.__optional_keys__])
