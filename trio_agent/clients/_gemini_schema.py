"""Rewrites a normalized JSON Schema with only the keywords that Gemini documents. No I/O.

The rules are those of `response_json_schema` in google-genai 3.12. The result allows at least
what the original does. A rule that Gemini has no keyword for moves into the description.
"""

from typing import Any

from ._fields import Json
from ._schemas import describe, subschemas

_KEPT = ("type", "description", "minimum", "maximum", "minItems", "maxItems")
_FORMATS = ("date-time", "date", "time")
# A title can make the model call a tool by that name (python-genai, issue 1732).
_DROPPED = ("title", "$defs")


def gemini_schema(schema: Json) -> Json:
    definitions = schema.get("$defs", {})
    reachable = _reachable(definitions)
    result = _Rewriter(set()).rewrite(schema, optional=False)
    if definitions:
        result["$defs"] = {}
        for name, definition in definitions.items():
            cyclic = {other for other in reachable[name] if name in reachable[other]}
            result["$defs"][name] = _Rewriter(cyclic).rewrite(definition, optional=False)
    return result


def _references(schema: Any) -> set[str]:
    return {node["$ref"].removeprefix("#/$defs/") for node in subschemas(schema) if "$ref" in node}


def _reachable(definitions: Json) -> dict[str, set[str]]:
    """Return, for each definition, all that it refers to directly or through others."""
    direct = {name: _references(schema) for name, schema in definitions.items()}
    reachable: dict[str, set[str]] = {}
    for name in definitions:
        found = reachable[name] = set()
        pending = [name]
        while pending:
            pending += (new := direct[pending.pop()] - found)
            found |= new
    return reachable


class _Rewriter:
    """Rewrites one definition. `cyclic` names the definitions that lead back to it."""

    def __init__(self, cyclic: set[str]) -> None:
        self._cyclic = cyclic

    def rewrite(self, schema: Any, optional: bool) -> Json:
        """`optional` says that `schema` is inside a property that is not required."""
        if not isinstance(schema, dict):
            return {} if schema else {"description": "No value is allowed here."}
        rest = {key: value for key, value in schema.items() if key not in _DROPPED}
        node = {key: rest.pop(key) for key in _KEPT if key in rest}
        if rest.get("format") in _FORMATS:
            node["format"] = rest.pop("format")
        for exclusive, bound in (("exclusiveMinimum", "minimum"), ("exclusiveMaximum", "maximum")):
            if exclusive in rest:
                node.setdefault(bound, rest[exclusive])
        node |= _enum(rest, node) | self._object(rest, optional) | self._array(rest, optional)
        for keyword in ("anyOf", "oneOf"):
            if keyword in rest and "anyOf" not in node:
                node["anyOf"] = [self.rewrite(each, optional) for each in rest.pop(keyword)]
        members = [self.rewrite(each, optional) for each in rest.pop("allOf", ())]
        if "$ref" in rest:
            members.append(self._reference(rest.pop("$ref"), optional))
        if not node and not rest and len(members) == 1:
            return members[0]
        for member in members:
            _add_member(node, member)
        describe(node, rest)
        return node

    def _reference(self, reference: str, optional: bool) -> Json:
        # Gemini unrolls a cycle, and so needs an optional property at which it can stop.
        if reference.removeprefix("#/$defs/") in self._cyclic and not optional:
            return {"description": f"Has the schema {reference}."}
        return {"$ref": reference}

    def _object(self, rest: Json, optional: bool) -> Json:
        node: Json = {}
        # Gemini refuses a required name that is not among the properties.
        properties = dict(rest.get("properties", {}))
        properties |= {name: {} for name in rest.get("required", ()) if name not in properties}
        wanted = rest.pop("required", ())
        required = [name for name in wanted if not _references(properties[name]) & self._cyclic]
        if rest.pop("properties", None) is not None or properties:
            node["properties"] = {
                name: self.rewrite(each, optional or name not in required)
                for name, each in properties.items()
            }
        if required:
            node["required"] = required
        if len(required) < len(wanted):
            rest["required"] = wanted
        # Without the patterns, `additionalProperties` would also apply to the names they match.
        if "additionalProperties" in rest and "patternProperties" not in rest:
            others = rest.pop("additionalProperties")
            is_flag = isinstance(others, bool)
            node["additionalProperties"] = others if is_flag else self.rewrite(others, optional)
        return node

    def _array(self, rest: Json, optional: bool) -> Json:
        node: Json = {}
        if "prefixItems" in rest:
            node["prefixItems"] = [self.rewrite(each, optional) for each in rest.pop("prefixItems")]
        if "items" in rest:
            node["items"] = self.rewrite(rest.pop("items"), optional)
        return node


def _enum(rest: Json, node: Json) -> Json:
    """Gemini's enums hold numbers, or strings that are not empty."""
    keyword = "const" if "const" in rest else "enum"
    values = [rest["const"]] if keyword == "const" else rest.get("enum", [])
    kinds = {type(value) for value in values}
    if not kinds or not (kinds <= {int, float} or (kinds == {str} and all(values))):
        return {}
    del rest[keyword]
    kind = "string" if str in kinds else "number" if float in kinds else "integer"
    return {"type": node.get("type", kind), "enum": list(values)}


def _add_member(node: Json, member: Json) -> None:
    """Add what a member of `allOf` says to `node`. Where the two disagree, `node` stands."""
    if "$ref" in member:  # A reference may have no other keyword beside it.
        member = {"anyOf": [member]}
    has_items = not node.keys().isdisjoint(("items", "prefixItems"))
    unused: Json = {}
    for keyword, value in member.items():
        if keyword == "properties":
            own = {name: each for name, each in node.get(keyword, {}).items() if each}
            node[keyword] = node.get(keyword, {}) | value | own
        elif keyword == "required":
            node[keyword] = list(dict.fromkeys([*node.get(keyword, ()), *value]))
        elif keyword in node or (has_items and keyword in ("items", "prefixItems")):
            unused |= {} if node.get(keyword) == value else {keyword: value}
        else:
            node[keyword] = value
    describe(node, unused)
