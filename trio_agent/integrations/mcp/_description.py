"""Describes a served tool to MCP clients."""

import copy
from collections.abc import Iterator, Mapping
from typing import Any

import attrs
from mcp import types

from trio_agent import Tool
from trio_agent.toolsets import result_schema

_SCHEMA_MAPS = ("properties", "patternProperties", "$defs", "definitions")
_DATA = ("const", "default", "enum", "examples")


@attrs.frozen
class Description:
    entry: types.Tool
    """The tool as it is listed."""
    wraps_result: bool
    """Its structured content is `{"result": value}`, because MCP allows only objects there."""


def describe(tool: Tool) -> Description:
    schema = _output_schema(tool)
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


def _output_schema(tool: Tool) -> dict[str, Any] | None:
    """A client enforces this, so it cannot come from a return hint, which nothing checks."""
    if tool.output_schema is None or (known := result_schema(tool)) is None:
        return None
    schema = copy.deepcopy(dict(known))
    if not isinstance(tool.output_schema, Mapping):
        for each in _subschemas(schema):
            # A result can have more fields than its class takes as arguments.
            if each.get("additionalProperties") is False:
                del each["additionalProperties"]
    return schema | {"type": "object"} if _refers_to_object(schema) else schema


def _refers_to_object(schema: Mapping[str, Any]) -> bool:
    """A class that contains itself is described by a reference to its definition."""
    target = schema.get("$defs", {}).get(schema.get("$ref", "").removeprefix("#/$defs/"))
    return isinstance(target, dict) and target.get("type") == "object"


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
