"""Enforcing a JSON Schema.

fastjsonschema checks every schema whose keywords it gets right (see `fast_subset`), and
jsonschema-rs checks the rest. jsonschema-rs also explains every refusal, so that messages do not
depend on which library gave the verdict.
"""

import functools
from collections.abc import Callable
from typing import Any

from .._core.jsontext import encode, loads
from .dialect import ADVISORY, standardize, upgrade_bounds, without_advisory_parts
from .fast_subset import reduce_to_subset
from .schema import Invalid, Schema, clip, json_path, reason
from .values import to_json

_ADVISORY = encode(ADVISORY)


def compile_json_schema(spec: dict[str, Any] | bool) -> Schema:
    """Raises `ValueError` if `spec` is not a valid schema, or refers to another document."""
    if isinstance(spec, bool):
        spec = {} if spec else {"not": {}}
    try:
        schema = to_json(spec)
    except Invalid as error:
        raise ValueError(f"invalid JSON Schema: {error}") from None
    if b'"exclusiveM' in encode(schema):
        upgrade_bounds(schema)  # in what the model is shown too, where a boolean would be invalid
    return Schema(Checker(schema).validate, schema)


class Checker:
    """Checks values against a copy of a schema. Raises `ValueError` if the schema is invalid.

    A schema in fastjsonschema's subset is known to be valid, so it is compiled on first use: an
    agent with hundreds of tools pays only for those that are called.
    """

    def __init__(self, schema: dict[str, Any]) -> None:
        self._text = encode(schema)
        if _ADVISORY in self._text:
            self._text = encode(schema := without_advisory_parts(schema))
        if reduce_to_subset(schema) is None:
            self.accepts = _compile_any(schema)

    @functools.cached_property
    def accepts(self) -> Callable[[Any], bool]:
        """A function that says whether a JSON value matches."""
        return _compile_fast(loads(self._text))

    def validate(self, value: Any) -> Any:
        """Return `value`, or raise `Invalid`."""
        try:
            if self.accepts(value):
                return value
            message = self._explain(value)
        except (TypeError, ValueError, RecursionError) as error:
            message = f"$: expected JSON: {reason(error)}"
        raise Invalid(message)

    @functools.cached_property
    def _explain(self) -> Callable[[Any], str]:
        from .explain import Explainer  # which imports jsonschema-rs

        return Explainer(loads(self._text)).explain


def _compile_fast(schema: dict[str, Any]) -> Callable[[Any], bool]:
    import fastjsonschema

    subset: Any = reduce_to_subset(schema)
    try:
        check = fastjsonschema.compile(subset, use_default=False, detailed_exceptions=False)
    except (SyntaxError, fastjsonschema.JsonSchemaDefinitionException):
        # Its code nests too deeply for Python, or the schema requires a property that it forbids.
        return _compile_any(schema)
    refusal = fastjsonschema.JsonSchemaValueException

    def accepts(value: Any) -> bool:
        try:
            check(value)
        except refusal:
            return False
        return True

    return accepts


def _compile_any(schema: dict[str, Any]) -> Callable[[Any], bool]:
    import jsonschema_rs

    try:
        validator = jsonschema_rs.validator_for(
            standardize(schema), validate_formats=False, offline=True
        )
    except jsonschema_rs.ValidationError as error:
        where = json_path(error.instance_path)
        raise ValueError(f"invalid JSON Schema: {where}: {clip(error.message, 500)}") from None
    return validator.is_valid
