"""Repairing the mistakes in a model's arguments that can mean only one thing."""

import functools
import urllib.parse
from collections.abc import Mapping
from typing import Any

from .._core.jsontext import encode, loads
from .dialect import JSON_TYPES, located, pointer_to, standardize


def repair_arguments(value: dict[str, Any], json_schema: Mapping[str, Any]) -> dict[str, Any]:
    """Repair a call's arguments before they are validated. Never raises, or changes `value`.

    At any depth, JSON text such as `"5"`, `"true"` or `"[1]"` is parsed where the schema refuses
    it as a string, and a `null` that the schema refuses is removed if the property is optional.
    Whatever is valid already, or could be repaired in two ways, is left as it is.
    """
    try:
        repaired: dict[str, Any] = _Repairer(encode(dict(json_schema))).repair(value, "#")
    except Exception:  # validation comes next, and reports what is wrong
        return value
    return repaired


@functools.lru_cache(256)
def _compile(schema_text: bytes) -> tuple[dict[str, dict[str, Any]], Any]:
    """Return every part of a schema, and a validator for each, by JSON pointer."""
    import jsonschema_rs

    schema = standardize(loads(schema_text))
    validators = jsonschema_rs.validator_map_for(schema, validate_formats=False, offline=True)
    return dict(located(schema)), validators


class _Repairer:
    """Repairs one value. Parts of the schema are named by their JSON pointers."""

    def __init__(self, schema_text: bytes) -> None:
        self._schemas, self._validators = _compile(schema_text)
        # Without this, a recursive union would be searched once for every path through it.
        # Each entry holds the original value too, so that its id is not reused.
        self._done: dict[tuple[int, str], tuple[Any, Any]] = {}

    def repair(self, value: Any, pointer: str) -> Any:
        if pointer not in self._schemas or self._is_valid(value, pointer):
            return value
        if (key := (id(value), pointer)) not in self._done:
            self._done[key] = value, value  # ends a cycle of references
            self._done[key] = value, self._repair_invalid(value, pointer)
        return self._done[key][1]

    def _is_valid(self, value: Any, pointer: str) -> bool:
        return bool(self._validators[pointer].is_valid(value))

    def _repair_invalid(self, value: Any, pointer: str) -> Any:
        schema = self._schemas[pointer]
        if type(value) is str:
            value = self._parse(value, pointer)
        if "$ref" in schema:
            value = self.repair(value, self._target(schema["$ref"]))
        for index in range(len(schema.get("allOf", ()))):
            value = self.repair(value, f"{pointer}/allOf/{index}")
        if type(value) is dict:
            value = self._repair_object(value, pointer)
        elif type(value) is list:
            value = self._repair_array(value, pointer)
        for keyword in ("anyOf", "oneOf"):
            members = [f"{pointer}/{keyword}/{i}" for i in range(len(schema.get(keyword, ())))]
            value = self._repair_union(value, members)
        return value

    def _target(self, reference: str) -> str:
        reference = urllib.parse.unquote(reference)
        if reference in self._schemas:
            return reference
        for pointer, schema in self._schemas.items():
            if reference in (schema.get("$id"), f"#{schema.get('$anchor')}"):
                return pointer
        return reference

    def _parse(self, text: str, pointer: str) -> Any:
        try:
            parsed = loads(text)
        except ValueError:
            return text
        wanted = self._schemas[pointer].get("type", ())
        if type(parsed) is str or "string" in wanted:
            return text
        fits = JSON_TYPES[type(parsed)] in wanted or (type(parsed) is int and "number" in wanted)
        return parsed if fits or self._is_valid(parsed, pointer) else text

    def _repair_object(self, value: dict[str, Any], pointer: str) -> dict[str, Any]:
        schema, repaired = self._schemas[pointer], {}
        for name, item in value.items():
            if name in schema.get("properties", ()):
                inner = pointer_to(f"{pointer}/properties", name)
                optional = name not in schema.get("required", ())
                if item is None and optional and not self._is_valid(None, inner):
                    continue
                item = self.repair(item, inner)
            else:
                places = [
                    pointer_to(f"{pointer}/patternProperties", pattern)
                    for pattern in schema.get("patternProperties", ())
                    if _matches(pattern, name)
                ]
                for inner in places or [f"{pointer}/additionalProperties"]:
                    item = self.repair(item, inner)
            repaired[name] = item
        return repaired

    def _repair_array(self, value: list[Any], pointer: str) -> list[Any]:
        schema = self._schemas[pointer]
        draft_7 = type(schema.get("items")) is list
        first, rest = ("items", "additionalItems") if draft_7 else ("prefixItems", "items")
        fixed = len(schema.get(first, ()))
        return [
            self.repair(item, f"{pointer}/{first}/{i}" if i < fixed else f"{pointer}/{rest}")
            for i, item in enumerate(value)
        ]

    def _repair_union(self, value: Any, members: list[str]) -> Any:
        if any(self._is_valid(value, member) for member in members):
            return value
        readings = [
            reading
            for member in members
            if self._is_valid(reading := self.repair(value, member), member)
        ]
        return readings[0] if len(set(map(encode, readings))) == 1 else value


def _matches(pattern: str, name: str) -> bool:
    valid: bool = _compile(encode({"pattern": pattern}))[1]["#"].is_valid(name)
    return valid
