"""Enforcing a JSON Schema.

jsonschema-rs is the judge: it knows every keyword, and words every refusal. A simple schema, as
most tools have, is checked at definition without it, and fastjsonschema passes its valid values.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from .dialect import is_draft_7, is_simple, subschemas
from .explain import explain
from .schema import Invalid, Schema, clip, json_path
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

    __slots__ = ("_judge", "_schema", "accepts")

    def __init__(self, schema: dict[str, Any]) -> None:
        self._schema = schema
        self._judge = None if is_simple(schema) else _compile_judge(schema)
        self.accepts: Callable[[Any], bool] = (
            self._compile_and_accept if self._judge is None else self._judge.is_valid
        )

    def validate(self, value: Any) -> Any:
        """Return `value`, or raise `Invalid`."""
        try:
            if self.accepts(value):
                return value
            self._judge = self._judge or _compile_judge(self._schema)
            self._judge.validate(value)
        except (ValueError, RecursionError) as error:
            raise Invalid(explain(error, value)) from None
        return value

    def _compile_and_accept(self, value: Any) -> bool:
        self.accepts = _compile_simple(self._schema)
        return self.accepts(value)


def _compile_simple(schema: dict[str, Any]) -> Callable[[Any], bool]:
    import fastjsonschema

    # It looks for "$ref" and "$id" even inside a default, so it is shown only what is enforced.
    bare = to_json(schema)
    for each in subschemas(bare):
        for keyword in ("$schema", "default", "examples", "format"):
            each.pop(keyword, None)
    check = fastjsonschema.compile(bare, use_default=False, detailed_exceptions=False)
    refusal = fastjsonschema.JsonSchemaValueException

    def accepts(value: Any) -> bool:
        try:
            check(value)
        except refusal:
            return False
        return True

    return accepts


def _compile_judge(schema: dict[str, Any]) -> "Validator":
    import jsonschema_rs

    old = "$schema" not in schema and is_draft_7(schema)
    build = jsonschema_rs.Draft7Validator if old else jsonschema_rs.validator_for
    try:
        return build(schema, validate_formats=False, offline=True)
    except jsonschema_rs.ValidationError as error:
        where = json_path(error.instance_path)
        raise ValueError(f"invalid JSON Schema: {where}: {clip(error.message, 500)}") from None
