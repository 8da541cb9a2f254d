"""`result_schema`: describes what a tool returns, for those who call it from code."""

import dataclasses
import sys
import typing
import weakref
from collections.abc import Mapping
from typing import Any

from trio_agent import Tool, define_tool

_known = weakref.WeakKeyDictionary[Tool, Mapping[str, Any] | None]()


def result_schema(tool: Tool) -> Mapping[str, Any] | None:
    """The JSON Schema of a tool's result, as `code_mode` and an MCP server show it.

    Args:
        tool: The tool. Its `output_schema` is used, or else its function's return hint.

    Returns:
        A schema, which must not be changed. `None` if the result could be anything.
    """
    if tool not in _known:
        try:
            _known[tool] = _schema_of(_declared_result(tool)) or None
        except (TypeError, ValueError, NameError):  # such as a validator, which has no schema
            _known[tool] = None
    return _known[tool]


def _declared_result(tool: Tool) -> Any:
    if tool.output_schema is not None:
        return tool.output_schema
    return typing.get_type_hints(tool.function).get("return", Any)


def _schema_of(hint: Any) -> Mapping[str, Any] | None:
    if isinstance(hint, Mapping):
        return hint
    if hint is Any:
        return None
    if _has_pydantic_model(hint):  # whose aliases and serializers can change it on the way out
        import pydantic

        try:
            return pydantic.TypeAdapter(hint).json_schema(mode="serialization")
        except pydantic.PydanticUserError:
            return None
    holder = dataclasses.make_dataclass("Holder", [("result", hint)])
    shown = define_tool(id="holder", execute=False, input_schema=holder).parameters
    definitions = {"$defs": shown["$defs"]} if "$defs" in shown else {}
    return {**shown["properties"]["result"], **definitions}


def _has_pydantic_model(hint: Any) -> bool:
    if typing.get_origin(hint) is not None:
        return any(map(_has_pydantic_model, typing.get_args(hint)))
    pydantic = sys.modules.get("pydantic")
    return pydantic is not None and isinstance(hint, type) and issubclass(hint, pydantic.BaseModel)
