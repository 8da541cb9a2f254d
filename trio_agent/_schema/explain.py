"""Wording a refusal by jsonschema-rs: where, what was expected, and what came."""

from typing import TYPE_CHECKING, Any

from .schema import clip, json_path, reason, show

if TYPE_CHECKING:
    from jsonschema_rs import ValidationError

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
    "additionalProperties": "an object without {}",
    "unevaluatedProperties": "an object without {}",
    "uniqueItems": "items that all differ",
    "falseSchema": "no value here",
}


def explain(error: Exception, value: Any) -> str:
    """The message for an exception that came of validating `value`."""
    from jsonschema_rs import ValidationError

    if not isinstance(error, ValidationError):
        return f"$: cannot be validated: {reason(error)}"
    causes = _causes(error)
    by_place: dict[str, list[ValidationError]] = {}
    for cause in causes:
        by_place.setdefault(json_path(cause.instance_path), []).append(cause)
    return "; or ".join(
        f"{place}: {_complaint(errors)}" for place, errors in list(by_place.items())[:3]
    )


def _causes(error: "ValidationError") -> "list[ValidationError]":
    """Errors of which one must be put right. For a union, those of its nearest members."""
    members = getattr(error.kind, "context", None)
    if not members or not all(members):
        return [error]

    def nearness(errors: "list[ValidationError]") -> tuple[bool, bool, int]:
        """A member of another type, or with another tag, is not what was meant."""
        return (
            not any(
                e.kind.name == "type" and e.instance_path == error.instance_path for e in errors
            ),
            not any(
                e.kind.name == "const" and e.instance_path != error.instance_path for e in errors
            ),
            -len(errors),
        )

    best = max(map(nearness, members))
    return [cause for each in members if nearness(each) == best for cause in _causes(each[0])]


def _complaint(errors: "list[ValidationError]") -> str:
    expected = " or ".join(dict.fromkeys(map(_expected, errors)))
    return f"expected {clip(expected, 700)}, got {show(errors[0].instance)}"


def _expected(error: "ValidationError") -> str:
    kind = error.kind
    detail = next(iter(kind.as_dict().values()), None)
    if kind.name == "type":
        return " or ".join(detail or ())
    if kind.name == "propertyNames":
        return f"other property names ({clip(getattr(detail, 'message', ''))})"
    if kind.name == "oneOf":
        return "a value that matches exactly one schema of oneOf"
    if kind.name in _EXPECTED:
        return _EXPECTED[kind.name].format(show(detail, 500))
    return f"a value that satisfies {kind.name} (schema path {json_path(error.schema_path)})"
