"""Explaining why a value fails its schema: where, what was expected, and what was given.

When asked why a union failed, jsonschema-rs collects every error of every member. That takes
seconds for a long array, and doubles with each level of a recursive type. So each union is
rewritten to fail with a single marker, and its members are examined here, within a budget.
"""

import functools
import urllib.parse
from collections import deque
from typing import Any

import attrs
import jsonschema_rs

from .._core.jsontext import encode
from .dialect import located, standardize
from .schema import clip, json_path, show

_MARK = "trio-agent:union"
_SMALL = 4_000  # for a value of more bytes than this, only each member's first error is found
_BUDGET = 4_000_000  # bytes of JSON to look through for one message
_MAX_PLACES = 3

_EXPECTED = {
    "const": "{}",
    "enum": "one of {}",
    "exclusiveMaximum": "a number below {}",
    "exclusiveMinimum": "a number above {}",
    "maximum": "at most {}",
    "minimum": "at least {}",
    "multipleOf": "a multiple of {}",
    "maxLength": "at most {} characters",
    "minLength": "at least {} characters",
    "maxItems": "at most {} items",
    "minItems": "at least {} items",
    "additionalItems": "at most {} items",
    "maxProperties": "at most {} properties",
    "minProperties": "at least {} properties",
    "pattern": "a string that matches {}",
    "not": "a value that does not match {}",
    "required": "the required property {}",
    "additionalProperties": "no additional properties such as {}",
    "unevaluatedProperties": "no additional properties such as {}",
    "unevaluatedItems": "no further items",
    "uniqueItems": "items that all differ",
    "contains": 'as many matching items as "contains" asks for',
    "falseSchema": "no value here",
}


@attrs.frozen
class _Fault:
    """One failed keyword. `union` is set for the marker of a union, and is its index."""

    path: tuple[str | int, ...]
    keyword: str
    detail: Any
    value: Any
    union: int | None = None

    @classmethod
    def of(cls, error: jsonschema_rs.ValidationError, base: tuple[str | int, ...]) -> "_Fault":
        keyword, detail = error.kind.name, next(iter(error.kind.as_dict().values()), None)
        path = (*base, *error.instance_path)
        if keyword == "const" and isinstance(detail, dict) and _MARK in detail:
            return cls(path, detail["keyword"], None, error.instance, detail[_MARK])
        return cls(path, keyword, detail, error.instance)

    @property
    def expected(self) -> str:
        if self.keyword == "type":
            return " or ".join(self.detail)
        if self.keyword == "propertyNames":
            return f"property names of the kind in the schema, unlike {show(self.detail.instance)}"
        if self.keyword in _EXPECTED:
            return _EXPECTED[self.keyword].format(show(self.detail, 500))
        if self.keyword == "oneOf":
            return 'a value that matches exactly one schema of "oneOf"'
        return f'a value that satisfies "{self.keyword}"'


class Explainer:
    """Explains why values fail a schema."""

    def __init__(self, schema: dict[str, Any]) -> None:
        self._schema = standardize(schema)
        self._unions = _mark_unions(self._schema)

    def explain(self, value: Any) -> str:
        try:
            faults = self._causes(self._faults("#", value, (), every=False))
        except (KeyError, ValueError):
            faults = []  # rewriting the unions broke a reference, so give a general message
        places: dict[tuple[str | int, ...], list[_Fault]] = {}
        for fault in faults:
            places.setdefault(fault.path, []).append(fault)
        complaints = []
        for path, here in list(places.items())[:_MAX_PLACES]:
            expected = clip(" or ".join(dict.fromkeys(fault.expected for fault in here)), 700)
            complaints.append(f"{json_path(path)}: expected {expected}, got {show(here[0].value)}")
        return "; or ".join(complaints) or f"$: expected a match for the schema, got {show(value)}"

    def _causes(self, faults: list[_Fault]) -> list[_Fault]:
        """Replace each failed union with the faults of the members that match best."""
        pending, causes, seen, budget = deque(faults), [], set(), _BUDGET
        while pending:
            fault = pending.popleft()
            if fault.union is None or budget <= 0:
                causes.append(fault)
            elif (fault.union, fault.path) not in seen:
                seen.add((fault.union, fault.path))
                size = len(encode(fault.value))
                members = [
                    self._faults(pointer, fault.value, fault.path, every=size <= _SMALL)
                    for pointer in self._unions[fault.union]
                ]
                budget -= max(size, _SMALL) * len(members)
                if all(members):
                    best = max(_nearness(each, fault) for each in members)
                    pending += [each[0] for each in members if _nearness(each, fault) == best]
                else:
                    causes.append(fault)  # a oneOf with several matches
        return causes

    @functools.cached_property
    def _validators(self) -> jsonschema_rs.ValidatorMap:
        return jsonschema_rs.validator_map_for(self._schema, validate_formats=False, offline=True)

    def _faults(
        self, pointer: str, value: Any, path: tuple[str | int, ...], *, every: bool
    ) -> list[_Fault]:
        validator = self._validators[pointer]
        if every:
            return [_Fault.of(each, path) for each in validator.iter_errors(value)]
        try:
            validator.validate(value)
        except jsonschema_rs.ValidationError as error:
            return [_Fault.of(error, path)]
        return []


def _nearness(faults: list[_Fault], union: _Fault) -> tuple[bool, bool, int]:
    """Rank a member of a union. One with the wrong type or tag is unlikely to be the one meant."""
    wrong_type = any(f.keyword == "type" and f.path == union.path for f in faults)
    wrong_tag = any(
        len(f.path) == len(union.path) + 1
        and (f.keyword == "const" or (f.keyword == "enum" and len(f.detail) == 1))
        for f in faults
    )
    return not wrong_type, not wrong_tag, -len(faults)


def _mark_unions(schema: dict[str, Any]) -> list[list[str]]:
    """Rewrite the unions of `schema` in place. Return the pointers to the members of each."""
    if "draft-04" in schema["$schema"] or "draft-06" in schema["$schema"]:
        return []  # the marker needs "if", which these drafts lack
    before = dict(located(schema))
    unions: dict[int, tuple[dict[str, Any], str]] = {}
    for each in before.values():
        for keyword in ("anyOf", "oneOf"):
            if keyword in each:
                union: dict[str, Any] = {keyword: each.pop(keyword)}
                mark = {"const": {_MARK: len(unions), "keyword": keyword}}
                each.setdefault("allOf", []).append({"if": union, "else": mark})
                unions[id(union)] = union, keyword
    after = {id(each): pointer for pointer, each in located(schema)}
    for each in before.values():
        old = urllib.parse.unquote(each.get("$ref", ""))
        if old in before and after[id(before[old])] != old:
            each["$ref"] = urllib.parse.quote(after[id(before[old])], safe="#/$")
    return [
        [f"{after[key]}/{keyword}/{index}" for index in range(len(union[keyword]))]
        for key, (union, keyword) in unions.items()
    ]
