"""Describes a served tool to MCP clients."""

import copy
import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any, get_args, get_origin

import attrs
import pydantic
from mcp import types

from trio_agent import Tool, define_tool

_SCHEMA_MAPS = ("properties", "patternProperties", "$defs", "definitions")
_DATA = ("const", "default", "enum", "examples")


@attrs.frozen
class Description:
    entry: types.Tool
    """The tool as it is listed."""
    wraps_result: bool
    """Its structured content is `{"result": value}`, because MCP allows only objects there."""


def describe(tool: Tool) -> Description:
    schema = _result_schema(tool.output_schema)
    if schema and _refers_to_object(schema):
        schema["type"] = "object"
    wraps = schema is not None and schema.get("type") != "object"
    entry = types.Tool(
        name=tool.id,
        description=tool.description,
        input_schema={**tool.parameters, "type": "object"},
        output_schema=_wrap(schema) if schema and wraps else schema,
        annotations=types.ToolAnnotations(
            read_only_hint=tool.read_only, idempotent_hint=tool.idempotent
        ),
    )
    return Description(entry, wraps)


def _result_schema(spec: Any) -> dict[str, Any] | None:
    """The JSON Schema of what an `output_schema` lets through. `None` if that is not known."""
    if isinstance(spec, Mapping):
        return dict(spec) or None
    if spec is None or not (isinstance(spec, type) or get_origin(spec)):
        return None
    try:
        if _has_model(spec):  # whose aliases and serializers can change its form on the way out
            return pydantic.TypeAdapter(spec).json_schema(mode="serialization")
        holder = dataclasses.make_dataclass("Holder", [("result", spec)])
        shown = define_tool(id="holder", execute=False, input_schema=holder).parameters
    except (TypeError, pydantic.PydanticUserError):  # such as a class that only has `parse`
        return None
    schema: dict[str, Any] = copy.deepcopy({**shown["properties"]["result"]})
    if "$defs" in shown:
        schema["$defs"] = copy.deepcopy(shown["$defs"])
    for each in _subschemas(schema):
        # A result can have more fields than its class takes as arguments.
        if each.get("additionalProperties") is False:
            del each["additionalProperties"]
    return schema or None


def _refers_to_object(schema: Mapping[str, Any]) -> bool:
    """A class that contains itself is described by a reference to its definition."""
    target = schema.get("$defs", {}).get(schema.get("$ref", "").removeprefix("#/$defs/"))
    return isinstance(target, dict) and target.get("type") == "object"


def _has_model(hint: Any) -> bool:
    if get_origin(hint) is None:
        return isinstance(hint, type) and issubclass(hint, pydantic.BaseModel)
    return any(map(_has_model, get_args(hint)))


def _wrap(schema: dict[str, Any]) -> dict[str, Any]:
    """The schema of `{"result": value}`, given that of the value."""
    inner = copy.deepcopy(schema)
    dialect = {"$schema": inner.pop("$schema")} if "$schema" in inner else {}
    for each in _subschemas(inner):
        if (target := each.get("$ref", "")) == "#" or target.startswith("#/"):
            each["$ref"] = f"#/properties/result{target[1:]}"
    return {**dialect, "type": "object", "properties": {"result": inner}, "required": ["result"]}


def _subschemas(schema: Any) -> Iterator[dict[str, Any]]:
    """Yield a schema and those in it, except under an `$id`, which starts another document."""
    if isinstance(schema, list):
        for each in schema:
            yield from _subschemas(each)
    elif isinstance(schema, dict) and "$id" not in schema:
        yield schema
        for key, value in schema.items():
            if key not in _DATA:
                yield from _subschemas(list(value.values()) if key in _SCHEMA_MAPS else value)
