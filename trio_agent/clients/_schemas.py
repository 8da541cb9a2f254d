"""Rewriting a JSON Schema into a form that providers accept. No I/O.

A provider refuses the whole request over one schema that it dislikes. The engine validates
against the original, so what is sent may allow more than the original does, but never less.
"""

import re
import warnings
from collections.abc import Iterator, Mapping
from typing import Any
from urllib.parse import unquote

import attrs

from .._core.jsontext import dumps, loads
from ._fields import Json
from ._overlay import encode

_ONE_SCHEMA = frozenset(
    {"additionalProperties", "contains", "else", "if", "items", "not", "propertyNames", "then"}
    | {"unevaluatedItems", "unevaluatedProperties"}
)
_SCHEMA_LIST = frozenset({"allOf", "anyOf", "oneOf", "prefixItems"})
_SCHEMA_MAP = frozenset({"dependentSchemas", "patternProperties", "properties"})
# These say nothing to a model, or nothing once every reference points into the root's `$defs`.
_DROPPED = frozenset(
    {"$anchor", "$comment", "$defs", "$dynamicAnchor", "$id", "$schema", "definitions"}
    | {"discriminator"}
)
# Loosening a schema inside one of these can make the whole stricter.
_INVERTING = ("not", "if", "then", "else", "maxContains")
_UNEVALUATED = ("unevaluatedItems", "unevaluatedProperties")
_REFUSED_AT_ROOT = ("allOf", "anyOf", "oneOf", "enum", "const", "not", "$ref")
_TYPES = ("array", "boolean", "integer", "null", "number", "object", "string")
_VALUE_TYPES: dict[str, Any] = {
    **dict.fromkeys(("$ref", "description", "format", "pattern", "title"), str),
    **dict.fromkeys(("enum", "examples"), list),
    **dict.fromkeys(("maximum", "minimum", "maxItems", "minItems"), int | float),
    **dict.fromkeys(_SCHEMA_MAP, dict),
}
ANNOTATIONS = ("title", "description", "default", "examples", "deprecated")


def subschemas(schema: Any) -> Iterator[Json]:
    """Yield a normalized schema and every schema inside it, except `true` and `false`."""
    pending = [schema]
    while pending:
        if isinstance(node := pending.pop(), dict):
            yield node
            for keyword, value in node.items():
                if keyword in _ONE_SCHEMA:
                    pending.append(value)
                elif keyword in _SCHEMA_LIST:
                    pending += value
                elif keyword in _SCHEMA_MAP or keyword == "$defs":
                    pending += value.values()


def types_of(node: Mapping[str, Any]) -> list[str]:
    types = node.get("type", [])
    return [types] if isinstance(types, str) else list(types)


def any_of(options: list[Any]) -> Any:
    """Return a schema that allows what any of `options` allows."""
    distinct = list({dumps(option): option for option in options}.values())
    if not distinct or {} in distinct or True in distinct:
        return {}
    return distinct[0] if len(distinct) == 1 else {"anyOf": distinct}


def describe(node: Json, rules: Json) -> None:
    """Add keywords that cannot be sent to the node's description, where the model reads them."""
    if rules:
        node["description"] = f"{node.get('description', '')} {dumps(rules)}".lstrip()


def normalized(schema: Mapping[str, Any]) -> Json:
    """Return `schema` in plain draft 2020-12.

    Every array has `items`, and every reference has the form `#/$defs/name`.
    """
    root = loads(encode(schema))
    normalizer = _Normalizer(root, monotonic=False)
    result = normalizer.run()
    return _Normalizer(root, monotonic=True).run() if normalizer.loosened else result


class _Normalizer:
    """With `monotonic`, also removes the keywords under which loosening is not safe."""

    def __init__(self, root: Json, monotonic: bool) -> None:
        self.loosened = False
        self._root = root
        self._monotonic = monotonic
        self._refs_hide_siblings = "draft-0" in str(root.get("$schema"))
        self._names: dict[int, str] = {}
        self._definitions: Json = {}
        self._pending: list[tuple[str, Any, Any]] = []

    def run(self) -> Json:
        result: Json = self._node(self._root, self._root)
        while self._pending:
            name, target, base = self._pending.pop()
            self._definitions[name] = self._node(target, base)
        return {**result, "$defs": self._definitions} if self._definitions else result

    def _node(self, schema: Any, base: Any) -> Any:
        if not isinstance(schema, dict):
            return schema if isinstance(schema, bool) else {}
        if str(schema.get("$id", "#"))[:1] != "#":
            base = schema
        source = {key: value for key, value in schema.items() if _is_kept(key, value)}
        if "$ref" in source and self._refs_hide_siblings:
            source = {key: source[key] for key in ("$ref", *ANNOTATIONS) if key in source}
        _upgrade(source)
        node: Json = {}
        for keyword, value in source.items():
            if keyword in _ONE_SCHEMA:
                node[keyword] = self._node(value, base)
            elif keyword in _SCHEMA_LIST:
                node[keyword] = [self._node(each, base) for each in value]
            elif keyword in _SCHEMA_MAP:
                node[keyword] = {name: self._node(each, base) for name, each in value.items()}
            elif keyword == "$ref" and (name := self._define(value, base)):
                node[keyword] = f"#/$defs/{name}"
            elif keyword in ("$ref", "$dynamicRef", "$recursiveRef", "dependencies"):
                self.loosened = True
            else:
                node[keyword] = value
        # OpenAI checks that each pattern compiles, in a syntax that is not JavaScript's.
        if "pattern" in node and not _compiles(node["pattern"]):
            describe(node, {"pattern": node.pop("pattern")})
            self.loosened = True
        if "array" in types_of(node):
            _give_items(node)
        if self._monotonic:
            describe(node, {key: node.pop(key) for key in _INVERTING if key in node})
            for keyword in _UNEVALUATED:
                node.pop(keyword, None)
            if "oneOf" in node:
                node.setdefault("anyOf", node.pop("oneOf"))
        return node

    def _define(self, reference: str, base: Any) -> str | None:
        """Return the name in `$defs` for what `reference` points to, if it is a JSON pointer."""
        fragment, *steps = unquote(reference).split("/")
        if fragment != "#":
            return None
        target = base
        try:
            for step in steps:
                step = step.replace("~1", "/").replace("~0", "~")
                target = target[step] if isinstance(target, dict) else target[int(step)]
        except (LookupError, TypeError, ValueError):
            return None
        if id(target) not in self._names:
            name = re.sub(r"[^\w.-]", "_", steps[-1], flags=re.ASCII) if steps else "Root"
            while not name or name in self._definitions:
                name += f"_{len(self._definitions)}"
            self._names[id(target)] = name
            self._definitions[name] = None
            self._pending.append((name, target, base))
        return self._names[id(target)]


def _is_kept(keyword: str, value: object) -> bool:
    """Whether a keyword is of use to the model, and well formed enough for a provider."""
    if keyword == "type":
        types = value if isinstance(value, list) else [value]
        return bool(types) and all(each in _TYPES for each in types)
    if keyword == "required":
        return isinstance(value, list) and all(isinstance(name, str) for name in value)
    if keyword in _SCHEMA_LIST:
        return isinstance(value, list) and bool(value)
    return keyword not in _DROPPED and isinstance(value, _VALUE_TYPES.get(keyword, object))


def _upgrade(node: Json) -> None:
    """Replace the forms of older drafts and of OpenAPI."""
    if isinstance(node.get("items"), list):
        node["prefixItems"], node["items"] = node["items"], node.get("additionalItems", True)
    node.pop("additionalItems", None)
    for exclusive, bound in (("exclusiveMinimum", "minimum"), ("exclusiveMaximum", "maximum")):
        if isinstance(node.get(exclusive), bool) and node.pop(exclusive) and bound in node:
            node[exclusive] = node.pop(bound)
    if "required" in node:
        node["required"] = list(dict.fromkeys(node["required"]))
    if node.pop("nullable", None) is True:
        if "type" in node and "null" not in types_of(node):
            node["type"] = [*types_of(node), "null"]
        if "enum" in node and None not in node["enum"]:
            node["enum"] = [*node["enum"], None]
        if inner := {
            key: node.pop(key) for key in ("$ref", "allOf", "anyOf", "oneOf") if key in node
        }:
            node["anyOf"] = [inner, {"type": "null"}]


def _give_items(node: Json) -> None:
    """OpenAI refuses an array unless its `items` is an object."""
    prefix, items = node.get("prefixItems", []), node.get("items", node.get("unevaluatedItems"))
    if items is False:
        node["maxItems"] = min(len(prefix), node.get("maxItems", len(prefix)))
    if isinstance(items, dict):
        node["items"] = items
    elif node.get("maxItems", len(prefix) + 1) <= len(prefix):
        # No item follows the prefix. A reader that ignores `prefixItems` still learns the types.
        node["items"] = any_of([each for each in prefix if each is not False])
    else:
        node["items"] = {}


def _compiles(pattern: str) -> bool:
    try:
        with warnings.catch_warnings(action="ignore"):
            re.compile(pattern)
    except (re.error, OverflowError):
        return False
    return True


def tool_parameters(schema: Mapping[str, Any], property_names: str = r"(?s).*") -> Json:
    """Return a tool's schema, normalized, with a plain object at its root.

    Args:
        schema: The tool's own schema.
        property_names: A pattern for the only parameter names that the provider accepts.
    """
    root = normalized(schema)
    if any(keyword in root for keyword in _REFUSED_AT_ROOT):
        root = _flattened(root)
    root["type"] = "object"
    properties = root.setdefault("properties", {})
    for name in [name for name in properties if not re.fullmatch(property_names, name)]:
        # This means the same as a property, but the provider does not check the name.
        pattern = "^" + re.sub(r"[$()*+.?\[\\\]^{|}]", r"\\\g<0>", name) + "$"
        root.setdefault("patternProperties", {})[pattern] = properties.pop(name)
        root["description"] = f"{root.get('description', '')} Also takes {dumps(name)}.".lstrip()
    return root


def _flattened(root: Json) -> Json:
    """Replace the root's alternatives by one object that has the properties of all of them."""
    definitions = root.get("$defs", {})
    members = _members(root, definitions, {})
    flat: Json = {key: root[key] for key in ("title", "description", "$defs") if key in root}
    # The merged properties lose the rules about which of them go together.
    parts = [root, definitions.get(root.get("$ref", "").removeprefix("#/$defs/"))]
    for part in parts:
        if isinstance(part, dict):
            rules = ("anyOf", "oneOf", "enum", "const", "not", "if", "then", "else")
            describe(flat, {key: part[key] for key in rules if key in part})
    flat["properties"] = members.properties
    if members.required:
        flat["required"] = list(members.required)
    return flat


@attrs.frozen
class _Members:
    """What a schema says about an object's properties."""

    properties: Json = attrs.Factory(dict)
    required: tuple[str, ...] = ()
    closed: bool = False


def _members(node: Any, definitions: Json, known: dict[str, _Members]) -> _Members:
    if not isinstance(node, dict):
        return _Members(closed=not node)
    closed = node.get("additionalProperties") is False and "patternProperties" not in node
    parts = [_Members(node.get("properties", {}), tuple(node.get("required", ())), closed)]
    if name := node.get("$ref", "").removeprefix("#/$defs/"):
        if name not in known:
            known[name] = _Members()  # This ends a cycle.
            known[name] = _members(definitions[name], definitions, known)
        parts.append(known[name])
    parts += [_members(each, definitions, known) for each in node.get("allOf", ())]
    for keyword in ("anyOf", "oneOf"):
        if options := node.get(keyword):
            parts.append(_either([_members(each, definitions, known) for each in options]))
    properties: Json = {}
    for part in parts:  # A value satisfies all of the parts, so any one of them allows it.
        for name, schema in part.properties.items():
            if properties.get(name) in (None, {}, True):
                properties[name] = schema
    required = dict.fromkeys(name for part in parts for name in part.required)
    return _Members(properties, tuple(required), any(part.closed for part in parts))


def _either(options: list[_Members]) -> _Members:
    schemas: dict[str, list[Any]] = {}
    for option in options:
        for name, schema in option.properties.items():
            schemas.setdefault(name, []).append(schema)
    open_options = [option for option in options if not option.closed]
    properties = {name: any_of(each) for name, each in schemas.items()}
    for name, schema in properties.items():
        # An open alternative allows any value for a name that it does not list. The model
        # still needs to see the usual type.
        if schema and any(name not in option.properties for option in open_options):
            properties[name] = {"anyOf": [schema, {}]}
    required = [n for n in options[0].required if all(n in each.required for each in options)]
    return _Members(properties, tuple(required), closed=not open_options)
