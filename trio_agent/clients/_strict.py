"""The subsets of JSON Schema that providers can enforce while their model writes. No I/O.

A provider refuses the whole request over one keyword that it does not support, so these subsets
are cautious. A constraint that is left out goes into a description, and the engine still
validates the answer against the original schema.
"""

import re
from collections.abc import Mapping
from typing import Any

import attrs

from .._core.jsontext import dumps
from ._fields import Json
from ._schemas import ANNOTATIONS, any_of, describe, normalized, subschemas, types_of

_KEYWORDS = frozenset(
    {"type", "properties", "required", "additionalProperties", "items", "enum", "const", "anyOf"}
    | {"$ref", "description", "title", "format"}
)
_FORMATS = ("date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid")
# Lookarounds, back references and word boundaries.
_BEYOND_GRAMMARS = re.compile(r"\(\?[^:]|\\[1-9bBk]")
_TYPE_OF = {str: "string", int: "integer", float: "number", bool: "boolean", type(None): "null"}
# OpenAI's limits. Anthropic publishes none on size, and says so when a schema is too large.
_MAX_DEPTH, _MAX_SIZE, _MAX_ENUM_VALUES = 10, 5000, 1000


@attrs.frozen
class Dialect:
    """The schemas that a provider's strict mode accepts."""

    keywords: frozenset[str]
    recursion: bool
    max_optional: int
    max_unions: int


OPENAI = Dialect(
    _KEYWORDS
    | {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"}
    | {"minItems", "maxItems", "pattern"},
    recursion=True,
    max_optional=0,
    max_unions=_MAX_SIZE,
)
# Anthropic limits optional and union parameters over a whole request. The output gets them all.
ANTHROPIC_TOOL = Dialect(_KEYWORDS, recursion=False, max_optional=0, max_unions=0)
ANTHROPIC_OUTPUT = Dialect(_KEYWORDS | {"default"}, recursion=False, max_optional=24, max_unions=16)


@attrs.frozen
class StrictOutput:
    """An output schema in a provider's dialect, and how its answers differ from the original's."""

    schema: Json
    # The one property of the object that was put around a list, a union or a scalar.
    wrapper: str | None = None
    # Optional properties that had to be required. The model writes `null` to leave one out.
    omitted_if_null: frozenset[str] = frozenset()


class _Inexpressible(Exception):
    pass


def _require(condition: object) -> None:
    if not condition:
        raise _Inexpressible


def _is_plain(literal: object) -> bool:
    """Whether a value or name can be part of a grammar. OpenAI refuses text that needs escapes."""
    if isinstance(literal, str):
        return literal.isprintable() and '"' not in literal and "\\" not in literal
    return isinstance(literal, int | float | None)


def _may_be_null(node: Any, definitions: Json, depth: int = 0) -> bool:
    if not isinstance(node, dict) or depth > _MAX_DEPTH:
        return True
    if "type" in node:
        return "null" in types_of(node)
    if "enum" in node or "const" in node:
        return None in node.get("enum", [node.get("const")])
    if "$ref" in node:
        options = [definitions[node["$ref"].removeprefix("#/$defs/")]]
    else:
        options = node.get("anyOf") or node.get("oneOf") or node.get("allOf") or [True]
    return any(_may_be_null(option, definitions, depth + 1) for option in options)


class _Translator:
    """Rewrites one normalized schema in a dialect, or raises `_Inexpressible`."""

    def __init__(self, root: Json, dialect: Dialect) -> None:
        self.omitted_if_null: set[str] = set()
        self._root = {key: value for key, value in root.items() if key != "$defs"}
        self._definitions: Json = root.get("$defs", {})
        self._dialect = dialect
        self._nullable_names = {
            name
            for node in subschemas(root)
            for name, schema in node.get("properties", {}).items()
            if _may_be_null(schema, self._definitions)
        }
        self._translated: Json = {}
        self._used: list[str] = []
        self._size = self._enum_values = self._optional = self._unions = 0

    def run(self) -> Json:
        result = self._node(self._root, 0)
        for name in self._used:  # The list grows as definitions refer to others.
            self._translated[name] = self._translated[name] or self._node(
                self._definitions[name], 1
            )
        return {**result, "$defs": self._translated} if self._translated else result

    def _node(self, schema: Any, depth: int) -> Json:
        self._size += 1
        _require(isinstance(schema, dict) and depth <= _MAX_DEPTH and self._size <= _MAX_SIZE)
        node = self._supported(schema)
        types = types_of(node)
        self._unions += len(types) > 1 or "anyOf" in node
        self._enum_values += len(node.get("enum", ()))
        _require(self._unions <= self._dialect.max_unions)
        _require(self._enum_values <= _MAX_ENUM_VALUES)
        if "$ref" in node:
            self._use(node["$ref"].removeprefix("#/$defs/"), depth)
        elif "anyOf" in node:
            node["anyOf"] = [self._node(option, depth + 1) for option in node["anyOf"]]
        else:
            _require(types)
        if "array" in types:
            node["items"] = self._node(node["items"], depth + 1)
        if "object" in types:
            self._close(node, depth)
        return node

    def _supported(self, schema: Json) -> Json:
        """Return one node with only the dialect's keywords. Its children are not changed."""
        node = dict(schema)
        if len(node.get("allOf", ())) == 1:
            (inner,) = node.pop("allOf")
            _require(isinstance(inner, dict) and (inner.keys() & node.keys()) <= {*ANNOTATIONS})
            return self._supported(inner | node)
        # Closing the object would forbid the properties that these describe.
        _require(node.keys().isdisjoint(("allOf", "patternProperties", "dependentSchemas", "if")))
        _require(node.get("unevaluatedProperties", False) is False)
        if "oneOf" in node:
            node.setdefault("anyOf", node.pop("oneOf"))
        if "prefixItems" in node:
            _require(node.get("items") and node.get("maxItems") == len(node["prefixItems"]))
            node["items"] = any_of(node["prefixItems"])
        if "enum" in node or "const" in node:
            _type_literals(node)
        unsupported = node.keys() - self._dialect.keywords
        if node.get("format", "date") not in _FORMATS:
            unsupported.add("format")
        if _BEYOND_GRAMMARS.search(node.get("pattern", "")):
            unsupported.add("pattern")
        if "$ref" in node or "anyOf" in node:
            _require("properties" not in node)
            node.pop("type", None)
            unsupported |= node.keys() - {"$ref", "anyOf", "title", "description"}
        describe(node, {key: node.pop(key) for key in list(node) if key in unsupported})
        if "$ref" in node and len(node) > 1:  # Nothing may stand beside a reference.
            _require("anyOf" not in node)
            node["anyOf"] = [{"$ref": node.pop("$ref")}]
        return node

    def _use(self, name: str, depth: int) -> None:
        if name not in self._translated:
            self._translated[name] = None
            self._used.append(name)
        if not self._dialect.recursion:  # Each use counts, and a cycle reaches the depth limit.
            self._translated[name] = self._node(self._definitions[name], depth + 1)

    def _close(self, node: Json, depth: int) -> None:
        fields, required = dict(node.get("properties", {})), set(node.get("required", ()))
        _require(required <= fields.keys() and all(map(_is_plain, fields)))
        _require(node.setdefault("additionalProperties", not fields) is False)
        optional = [name for name in fields if name not in required]
        if self._dialect.max_optional:
            self._optional += len(optional)
            _require(self._optional <= self._dialect.max_optional)
            # Claude may skip an optional property that is listed before a required one.
            fields = dict(sorted(fields.items(), key=lambda field: field[0] not in required))
        elif optional:
            fields |= {name: self._made_required(name, fields[name]) for name in optional}
            node["required"] = list(fields)
        node["properties"] = {name: self._node(each, depth + 1) for name, each in fields.items()}

    def _made_required(self, name: str, schema: Any) -> Any:
        """Return a schema with which the model can say, in effect, that it has no value."""
        _require(isinstance(schema, dict))
        if name not in self._nullable_names:
            self.omitted_if_null.add(name)
            return {"anyOf": [schema, {"type": "null"}]}
        # Here or elsewhere in the schema, `null` is a real value for this name, so it must stay.
        _require("default" in schema or _may_be_null(schema, self._definitions))
        return schema


def _type_literals(node: Json) -> None:
    """Give an `enum` or `const` exactly one type, which is what Anthropic demands."""
    values = [node["const"]] if "const" in node else node["enum"]
    _require(values and all(map(_is_plain, values)))
    if len(types_of(node)) == 1:
        return
    by_type: dict[str, list[Any]] = {}
    for value in values:
        by_type.setdefault(_TYPE_OF[type(value)], []).append(value)
    if len(by_type) == 1:
        (node["type"],) = by_type
    else:
        del node["enum"]
        node["anyOf"] = [{"type": name, "enum": each} for name, each in by_type.items()]


def is_plain_object(schema: Mapping[str, Any]) -> bool:
    """Whether `schema` may be the root of a structured output."""
    return schema.get("type") == "object" and schema.keys().isdisjoint(
        ("$ref", "allOf", "anyOf", "oneOf", "enum", "const", "not")
    )


def strict_output(schema: Mapping[str, Any], dialect: Dialect) -> StrictOutput | None:
    """Return `schema` in `dialect`, or `None` if that would make a useful answer impossible."""
    root = normalized(schema)
    definitions = {"$defs": root.pop("$defs")} if "$defs" in root else {}
    if root.keys() == {"$ref"}:
        target = definitions["$defs"][root["$ref"].removeprefix("#/$defs/")]
        root = target if isinstance(target, dict) else root
    wrapper = None
    if not is_plain_object(root):
        # An unused name shows whether an answer is wrapped, even if the server ignored the schema.
        wrapper, text = "value", dumps([root, definitions])
        while f'"{wrapper}"' in text:
            wrapper += "_"
        root = {"type": "object", "properties": {wrapper: root}, "required": [wrapper]}
    translator = _Translator(root | definitions, dialect)
    try:
        return StrictOutput(translator.run(), wrapper, frozenset(translator.omitted_if_null))
    except _Inexpressible:
        return None


def is_strict(schema: Json, dialect: Dialect) -> bool:
    """Whether `dialect` accepts a normalized schema exactly as it is."""
    try:
        return is_plain_object(schema) and _Translator(schema, dialect).run() == schema
    except _Inexpressible:
        return False
