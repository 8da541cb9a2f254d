"""Reading JSON Schemas as they are written in practice: with no draft named, or a mix of drafts."""

from collections.abc import Iterator
from typing import Any

from .._core.jsontext import encode, loads
from .patterns import strict_pattern

DRAFT_7 = "http://json-schema.org/draft-07/schema#"
DRAFT_2020 = "https://json-schema.org/draft/2020-12/schema"

ADVISORY = "Other forms may be accepted: the tool's own validator checks this value."
"""The `$comment` of a subschema that is shown to the model but not enforced."""

_HOLD_SCHEMAS = frozenset({
    "additionalItems", "additionalProperties", "allOf", "anyOf", "contains", "else", "if", "items",
    "not", "oneOf", "prefixItems", "propertyNames", "then", "unevaluatedItems",
    "unevaluatedProperties",
})  # fmt: skip
_NAME_SCHEMAS = frozenset({
    "$defs", "definitions", "dependencies", "dependentSchemas", "patternProperties", "properties",
})  # fmt: skip
_ONLY_2020 = frozenset({
    "$anchor", "$dynamicAnchor", "$dynamicRef", "dependentRequired", "dependentSchemas",
    "maxContains", "minContains", "prefixItems", "unevaluatedItems", "unevaluatedProperties",
})  # fmt: skip
_MAY_REFUSE_NULL = ("$ref", "allOf", "anyOf", "const", "else", "if", "not", "oneOf", "then")

JSON_TYPES = {
    str: "string", bool: "boolean", int: "integer", float: "number", type(None): "null",
    list: "array", dict: "object",
}  # fmt: skip
"""JSON Schema's name for each class that parsed JSON is made of."""


def pointer_to(parent: str, name: str) -> str:
    """Return the JSON pointer to the member `name` of the object at `parent`."""
    return f"{parent}/{name.replace('~', '~0').replace('/', '~1')}"


def located(schema: object) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield `schema` and each schema inside it, except boolean ones, with their JSON pointers.

    The caller may change a schema in place. What it then contains is visited next.
    """
    pending = [("#", schema)]
    while pending:
        pointer, each = pending.pop()
        if type(each) is not dict:
            continue
        yield pointer, each
        for keyword, value in each.items():
            if keyword in _HOLD_SCHEMAS and type(value) is list:
                pending += [(f"{pointer}/{keyword}/{i}", inner) for i, inner in enumerate(value)]
            elif keyword in _HOLD_SCHEMAS:
                pending.append((f"{pointer}/{keyword}", value))
            elif keyword in _NAME_SCHEMAS and type(value) is dict:
                parent = f"{pointer}/{keyword}"
                pending += [(pointer_to(parent, name), inner) for name, inner in value.items()]


def subschemas(schema: object) -> Iterator[dict[str, Any]]:
    """Like `located`, without the pointers."""
    return (each for _, each in located(schema))


def standardize(schema: dict[str, Any]) -> dict[str, Any]:
    """Return a copy that names its draft, and that any validator reads as its author meant it."""
    schema = dict(loads(encode(schema)))
    schema.setdefault("$schema", DRAFT_7 if _is_draft_7(schema) else DRAFT_2020)
    upgrade_bounds(schema)
    for each in subschemas(schema):
        # Draft 7 lets a validator choose whether to enforce these two. Later drafts do not.
        each.pop("contentEncoding", None)
        each.pop("contentMediaType", None)
        if type(each.get("pattern")) is str:
            each["pattern"] = strict_pattern(each["pattern"])
        if type(patterns := each.get("patternProperties")) is dict:
            each["patternProperties"] = {strict_pattern(key): patterns[key] for key in patterns}
        if each.pop("nullable", None) is True:
            _allow_null(each)
    return schema


def upgrade_bounds(schema: dict[str, Any]) -> None:
    """Rewrite, in place, the boolean `exclusiveMinimum` of draft 4 and OpenAPI 3.0 as a number."""
    if "draft-04" in str(schema.get("$schema")):
        return
    for each in subschemas(schema):
        for flag, bound in (("exclusiveMinimum", "minimum"), ("exclusiveMaximum", "maximum")):
            if type(each.get(flag)) is bool and each.pop(flag) and bound in each:
                each[flag] = each.pop(bound)


def without_advisory_parts(schema: dict[str, Any]) -> dict[str, Any]:
    """Return a copy in which each subschema that is marked `ADVISORY` accepts anything."""
    schema = dict(loads(encode(schema)))
    for each in subschemas(schema):
        if each.get("$comment") == ADVISORY:
            for keyword in each.keys() - {"$defs"}:
                del each[keyword]
    return schema


def _is_draft_7(schema: dict[str, Any]) -> bool:
    """Whether a schema with no `$schema` uses forms that only draft 7 has, and none of 2020-12."""
    found = False
    for each in subschemas(schema):
        if not _ONLY_2020.isdisjoint(each):
            return False
        found = found or (
            type(each.get("items")) is list
            or "additionalItems" in each
            or "dependencies" in each
            or "#" in str(each.get("$id", "")).removesuffix("#")
            or DRAFT_7.removesuffix("#") in str((each.get("$schema"), each.get("$ref")))
        )
    return found


def _allow_null(schema: dict[str, Any]) -> None:
    """Apply OpenAPI's `nullable: true`."""
    kinds = [schema["type"]] if type(schema.get("type")) is str else schema.get("type")
    if type(kinds) is list and "null" not in kinds:
        schema["type"] = [*kinds, "null"]
    if type(schema.get("enum")) is list and None not in schema["enum"]:
        schema["enum"].append(None)
    if rest := {keyword: schema.pop(keyword) for keyword in _MAY_REFUSE_NULL if keyword in schema}:
        schema["anyOf"] = [rest, {"type": "null"}]
