"""A type as JSON sees it, and the shapes that are made out of other shapes."""

import functools
from collections.abc import Hashable, Sequence
from typing import Any

import attrs

from . import builders
from .builders import Build, Misfit
from .json_schema import Checker
from .schema import Invalid, clip
from .values import to_json

_JSON_TYPES = {
    str: "string", bool: "boolean", int: "integer", float: "number", type(None): "null",
    list: "array", dict: "object",
}  # fmt: skip


@attrs.frozen(eq=False)
class Shape:
    """The JSON Schema of a type, and what builds a value of it from JSON that has passed."""

    schema: dict[str, Any]
    build: Build | None = None

    def noting(self, **keywords: Any) -> "Shape":
        return Shape(self.schema | keywords, self.build)


def document(shape: Shape, defs: dict[str, Any]) -> dict[str, Any]:
    """A whole schema, which shares nothing. Providers want no `$ref` at its root."""
    schema = dict(shape.schema)
    if "$ref" in schema:
        schema = defs[schema.pop("$ref").rpartition("/")[2]] | schema
    whole: dict[str, Any] = to_json(schema | {"$defs": defs} if defs else schema)
    return whole


def array(cls: type, item: Shape) -> Shape:
    schema: dict[str, Any] = {"type": "array", "items": item.schema}
    if cls in (set, frozenset):
        schema["uniqueItems"] = True
    plain = cls is list and item.build is None
    return Shape(schema, None if plain else builders.array(cls, item.build))


def positions(name: str, items: Sequence[Shape], required: int, construct: Build) -> Shape:
    """An array in which each place has its own type."""
    schemas = [item.schema for item in items]
    schema: dict[str, Any] = {"type": "array", "minItems": required, "maxItems": len(items)}
    if any(each != schemas[0] for each in schemas):
        schema["prefixItems"] = schemas
    elif schemas:
        schema["items"] = schemas[0]
    build_parts = builders.parts({index: item.build for index, item in enumerate(items)})
    return Shape(schema, builders.instance(name, build_parts, construct))


def mapping(key: Shape, value: Shape) -> Shape:
    """Raises `TypeError` unless the keys are strings or integers."""
    key = _as_key(key)
    schema = {"type": "object", "additionalProperties": value.schema or True}
    if key.schema not in ({}, {"type": "string"}):
        schema["propertyNames"] = key.schema
    plain = key.build is None and value.build is None
    return Shape(schema, None if plain else builders.mapping(key.build, value.build))


def _as_key(shape: Shape) -> Shape:
    schema = shape.schema
    if not schema or all(each.get("type") == "string" for each in schema.get("anyOf", [schema])):
        return shape
    if schema.get("type") != "integer":
        raise TypeError("the keys of a mapping must be written as strings or as integers")
    build = shape.build or builders.unchanged
    from_text = builders.parsed(lambda text: build(int(text)), "an integer key")
    if "enum" in schema:
        return Shape({"enum": [str(value) for value in schema["enum"]]}, from_text)
    return Shape({"pattern": "^(0|-?[1-9][0-9]*)$"}, from_text)


def union(members: Sequence[Shape], defs: dict[str, Any]) -> Shape:
    """A value is built as the first member that it matches, and that can be built from it."""
    schema = {"anyOf": [member.schema for member in members]}
    if all(member.build is None for member in members):
        return Shape(schema)

    @functools.cache
    def candidates(kind: str) -> list[Shape]:
        kinds = ("integer", "number") if kind in ("integer", "number") else (kind,)
        found = [each for each in members if _kind(each.schema, kind) in kinds]
        # Of int and float, the one that the number was written as comes first.
        return sorted(found, key=lambda each: _kind(each.schema, kind) != kind)

    @functools.cache
    def checker(member: Shape) -> Checker:
        return Checker(document(member, defs))

    def build(value: Any) -> Any:
        found = candidates(_JSON_TYPES[type(value)])
        first: Misfit | None = None
        for member in found:
            if len(found) == 1 or checker(member).accepts(value):
                try:
                    return value if member.build is None else member.build(value)
                except Misfit as misfit:
                    first = first or misfit
        raise first or Misfit("expected a value that matches a member of the union")

    return Shape(schema, build)


def _kind(schema: dict[str, Any], otherwise: str) -> str:
    kind = schema.get("type")
    return kind if isinstance(kind, str) else otherwise


def choice(options: Sequence[Any]) -> Shape:
    """One of some constants or Enum members. Raises `TypeError` unless all have a JSON form."""
    try:
        values = to_json(list(options))
    except Invalid as error:
        raise TypeError(f"the choices {clip(repr(options))} are not all JSON: {error}") from None
    if not values:
        raise TypeError("an enumeration needs at least one member")
    kinds = {_JSON_TYPES[type(value)] for value in values}
    schema: dict[str, Any] = {"type": kinds.pop()} if len(kinds) == 1 else {}
    schema["enum"] = values
    if all(option is None or type(option) in (str, bool) for option in options):
        return Shape(schema)
    by_value = {_identity(value): option for value, option in zip(values, options, strict=True)}
    return Shape(schema, lambda value: by_value[_identity(value)])


def _identity(value: Any) -> Hashable:
    """A key that is equal just when JSON Schema holds two values equal: 1 and 1.0, not true."""
    if type(value) is list:
        return tuple(map(_identity, value))
    if type(value) is dict:
        return frozenset((key, _identity(each)) for key, each in value.items())
    return type(value) is bool, value
