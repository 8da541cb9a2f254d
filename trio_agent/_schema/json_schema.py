"""Enforcing a JSON Schema.

A simple schema, as most tools have, is checked at definition in a few microseconds, and compiled
by fastjsonschema when it is first used. Any other goes to jsonschema-rs, which knows every keyword
and fetches nothing. It also finds the reason for every refusal, so that all read alike.
"""

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from .._core.jsontext import encode
from .dialect import DRAFT_7, DRAFT_2020, is_draft_7, is_simple, subschemas
from .explain import Explainer
from .schema import Invalid, Schema, clip, json_path, reason
from .values import to_json

if TYPE_CHECKING:
    from jsonschema_rs import Validator


def compile_json_schema(spec: dict[str, Any] | bool) -> Schema:
    """Raises `ValueError` if `spec` is not a valid schema, or refers to anything outside itself."""
    if isinstance(spec, bool):
        spec = {} if spec else {"not": {}}
    try:
        schema = to_json(spec)
    except Invalid as error:
        raise ValueError(f"invalid JSON Schema: {error}") from None
    return Schema(Checker(to_json(schema)).validate, schema)


class Checker:
    """A schema, which nobody else may change, and what has been compiled from it so far."""

    def __init__(self, schema: dict[str, Any]) -> None:
        self._schema = schema
        self.accepts: Callable[[Any], bool] = (
            self._compile_and_accept if is_simple(schema) else _compile_any(self._enforced).is_valid
        )

    def validate(self, value: Any) -> Any:
        """Return `value`, or raise `Invalid`."""
        try:
            if self.accepts(value):
                return value
            message = self._explainer.explain(value)
        except (TypeError, ValueError, RecursionError) as error:
            message = f"$: expected JSON: {reason(error)}"
        raise Invalid(message)

    def _compile_and_accept(self, value: Any) -> bool:
        self.accepts = _compile_simple(self._schema)
        return self.accepts(value)

    @functools.cached_property
    def _enforced(self) -> dict[str, Any]:
        """The schema with its draft named. Draft 7 leaves `content*` to the validator's choice."""
        schema = self._schema
        if "$schema" not in schema:
            schema = {"$schema": DRAFT_7 if is_draft_7(schema) else DRAFT_2020, **schema}
        if b'"content' in encode(schema):
            return _without(schema, "contentEncoding", "contentMediaType")
        return schema

    @functools.cached_property
    def _explainer(self) -> Explainer:
        return Explainer(self._enforced)


def _without(schema: dict[str, Any], *keywords: str) -> dict[str, Any]:
    copy: dict[str, Any] = to_json(schema)
    for each in subschemas(copy):
        for keyword in keywords:
            each.pop(keyword, None)
    return copy


def _compile_simple(schema: dict[str, Any]) -> Callable[[Any], bool]:
    import fastjsonschema

    # It looks for "$ref" and "$id" even inside a default, so it is shown only what is enforced.
    bare = _without(schema, "$schema", "default", "examples", "format")
    check = fastjsonschema.compile(bare, use_default=False, detailed_exceptions=False)
    refusal = fastjsonschema.JsonSchemaValueException

    def accepts(value: Any) -> bool:
        try:
            check(value)
        except refusal:
            return False
        return True

    return accepts


def _compile_any(schema: dict[str, Any]) -> "Validator":
    import jsonschema_rs

    try:
        return jsonschema_rs.validator_for(schema, validate_formats=False, offline=True)
    except jsonschema_rs.ValidationError as error:
        where = json_path(error.instance_path)
        raise ValueError(f"invalid JSON Schema: {where}: {clip(error.message, 500)}") from None
