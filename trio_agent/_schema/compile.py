"""Compiling each kind of validator that users can give."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any, get_origin

from .json_schema import compile_json_schema
from .output import compile_named_union
from .python_types import compile_type, is_supported_class
from .schema import Invalid, Schema, reason


def compile_schema(spec: object) -> Schema:
    """Compile a JSON Schema, a Python type, an object that parses, or a function.

    Raises `ValueError` for an invalid JSON Schema, and `TypeError` for an unsupported type, an
    async validator or anything else.
    """
    if isinstance(spec, Schema):
        return spec
    if isinstance(spec, dict | bool):
        return compile_json_schema(spec)
    if _is_hint(spec) or is_supported_class(spec):
        return compile_type(spec)
    for name in ("safe_parse", "safeParse", "parse"):
        if callable(method := getattr(spec, name, None)):
            parse = _guard(method)
            return Schema(parse if name == "parse" else _unwrap(parse))
    if isinstance(spec, type):
        return compile_type(spec)  # raises an error that names the unsupported type
    if callable(spec):
        return Schema(_guard(spec))
    raise TypeError(
        "a schema must be a JSON Schema dict, a Python type, a function, or an object with "
        f"parse() or safe_parse(), not {type(spec).__name__}"
    )


def compile_output_schema(spec: object) -> Schema:
    """Like `compile_schema`, for an agent's answer: the model names the member of a union.

    `validate` takes the model's JSON, and returns the member alone.
    """
    return (compile_named_union(spec) if _is_hint(spec) else None) or compile_schema(spec)


def _is_hint(spec: object) -> bool:
    return get_origin(spec) is not None or type(spec).__module__ in ("typing", "typing_extensions")


def _guard(fn: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """Check a user's validator function, and wrap it so that it raises only `Invalid`."""
    for each in (fn, type(fn).__call__):
        if inspect.iscoroutinefunction(each) or inspect.isasyncgenfunction(each):
            raise TypeError(f"a validator must be a plain function, but {fn!r} is async")
    try:
        signature = inspect.signature(fn, follow_wrapped=False)
    except ValueError:
        pass  # some built-in functions have no signature
    else:
        try:
            signature.bind(None)
        except TypeError as error:
            raise TypeError(f"a validator must take one value, but {fn!r}: {error}") from None

    def validate(value: Any) -> Any:
        try:
            result = fn(value)
        except Exception as error:
            raise Invalid(f"$: {reason(error)}") from error
        if inspect.iscoroutine(result):
            result.close()
            raise Invalid("$: the validator returned a coroutine; it must be a plain function")
        return result

    return validate


def _unwrap(safe_parse: Callable[[Any], Any]) -> Callable[[Any], Any]:
    def validate(value: Any) -> Any:
        outcome = safe_parse(value)
        try:
            if _part(outcome, "success", False) is True:
                return _part(outcome, "data", value)
            error = _part(outcome, "error", None)
        except Exception as unreadable:
            error = unreadable
        why = "safe_parse() did not report success" if error is None else reason(error)
        raise Invalid(f"$: {why}") from (error if isinstance(error, BaseException) else None)

    return validate


def _part(outcome: object, name: str, default: object) -> Any:
    if isinstance(outcome, Mapping):
        return outcome.get(name, default)
    return getattr(outcome, name, default)
