"""The part of JSON Schema that fastjsonschema gets right.

It is wrong about patterns (it uses Python's dialect), about `multipleOf` with floats, and about
`$id` and the siblings of `$ref`. It lacks the keywords of 2020-12, and takes exponential time over
a recursive union. `reduce_to_subset` rules out all of those, and the test suite compares what is
left with jsonschema-rs.
"""

from collections.abc import Callable
from typing import Any

from .dialect import DRAFT_7, DRAFT_2020, JSON_TYPES

# fastjsonschema generates Python, which allows only so many nested blocks and is slow to compile.
_MAX_DEPTH = 16
_MAX_SIZE = 1000  # subschemas and constants

_ONE_SCHEMA = frozenset(
    {"additionalProperties", "contains", "else", "if", "items", "not", "propertyNames", "then"}
)
_DEFINITIONS = ("$defs", "definitions")
_TYPES = frozenset(JSON_TYPES.values())


class _OutsideSubset(Exception):
    pass


def reduce_to_subset(schema: dict[str, Any]) -> dict[str, Any] | bool | None:
    """Return what fastjsonschema should compile for `schema`, or `None` if it cannot be trusted.

    The result has no annotations, and has each `$ref` replaced by its target, so fastjsonschema
    never resolves an address. A schema that has a result is also known to be well formed.
    """
    try:
        return _Reducer(schema).reduce(schema, 0)
    except _OutsideSubset:
        return None


class _Reducer:
    def __init__(self, root: dict[str, Any]) -> None:
        self._root = root
        self._size = 0

    def reduce(self, schema: Any, depth: int) -> dict[str, Any] | bool:
        if type(schema) is bool:
            return schema
        self._size += 1
        if type(schema) is not dict or depth > _MAX_DEPTH or self._size > _MAX_SIZE:
            raise _OutsideSubset
        reduced: dict[str, Any] = {}
        for keyword, value in schema.items():
            if keyword in _ASSERTIONS and _ASSERTIONS[keyword](value):
                reduced[keyword] = value
                self._size += len(value) if keyword == "enum" else 0
            elif keyword == "const" and _is_constant(value) and "enum" not in schema:
                reduced["enum"] = [value]  # its `const` needs `detailed_exceptions`, which is slow
            elif keyword in _ANNOTATIONS and _ANNOTATIONS[keyword](value):
                pass
            elif keyword == "properties" and type(value) is dict:
                reduced[keyword] = {name: self.reduce(value[name], depth + 1) for name in value}
            elif keyword in _ONE_SCHEMA:
                reduced[keyword] = self.reduce(value, depth + 1)
            elif keyword in ("allOf", "anyOf", "oneOf") and type(value) is list and value:
                reduced[keyword] = [self.reduce(each, depth + 1) for each in value]
            elif keyword in _DEFINITIONS and type(value) is dict:
                for each in value.values():  # even one that is never used must be well formed
                    self.reduce(each, depth + 1)
            elif keyword != "$ref" and not keyword.startswith("x-"):
                raise _OutsideSubset
        if self._size > _MAX_SIZE or ("$ref" in schema and reduced):
            raise _OutsideSubset
        if "$ref" in schema:
            return self.reduce(self._target(schema["$ref"]), depth + 1)
        # fastjsonschema mishandles `{}` in some places, such as `additionalProperties`.
        return _merge_optional(reduced) or True

    def _target(self, reference: object) -> Any:
        root, *names = str(reference).split("/")
        if root != "#" or not {"%", "~"}.isdisjoint(str(reference)):
            raise _OutsideSubset
        target: Any = self._root
        for name in names:
            if type(target) is not dict or name not in target:
                raise _OutsideSubset
            target = target[name]
        return target


def _merge_optional(schema: dict[str, Any]) -> dict[str, Any]:
    """Write `T | None` as a list of types, since a failed `anyOf` member costs an exception."""
    match schema:
        case {"anyOf": [{"type": str(kind)} as member, other], **rest} if (
            not rest and other == {"type": "null"} and _APPLY_TO_NULL.isdisjoint(member)
        ):
            return {**member, "type": [kind, "null"]}
    return schema


_APPLY_TO_NULL = frozenset({"allOf", "anyOf", "enum", "if", "not", "oneOf"})


def _is_text(value: object) -> bool:
    return type(value) is str


def _is_flag(value: object) -> bool:
    return type(value) is bool


def _is_count(value: object) -> bool:
    return type(value) is int and 0 <= value < 2**53


def _is_number(value: Any) -> bool:
    return type(value) in (int, float) and abs(value) < 2**53


def _is_constant(value: Any) -> bool:
    return value is None or type(value) in (str, bool) or _is_number(value)


def _are_distinct_names(names: object) -> bool:
    return type(names) is list and all(map(_is_text, names)) and len(set(names)) == len(names)


def _is_type(value: Any) -> bool:
    if type(value) is str:
        return value in _TYPES
    return bool(value) and _are_distinct_names(value) and _TYPES.issuperset(value)


# For each keyword that holds no schema, the values that it may have.
_ASSERTIONS: dict[str, Callable[[Any], bool]] = {
    "type": _is_type,
    "required": _are_distinct_names,
    "enum": lambda values: type(values) is list and bool(values) and all(map(_is_constant, values)),
    "uniqueItems": _is_flag,
    **dict.fromkeys(("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"), _is_number),
    **dict.fromkeys(("minLength", "minItems", "minProperties"), _is_count),
    **dict.fromkeys(("maxLength", "maxItems", "maxProperties"), _is_count),
}
_ANNOTATIONS: dict[str, Callable[[Any], bool]] = {
    "$schema": lambda address: address in (DRAFT_7, DRAFT_2020),
    "examples": lambda values: type(values) is list,
    "nullable": lambda value: value is False,
    **dict.fromkeys(("default", "discriminator", "example"), lambda value: True),
    **dict.fromkeys(("$comment", "description", "format", "title"), _is_text),
    **dict.fromkeys(("deprecated", "readOnly", "writeOnly"), _is_flag),
}
