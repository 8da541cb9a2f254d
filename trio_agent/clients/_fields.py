"""Typed reads of a provider's JSON. A missing or null field is empty; a wrong type is an error."""

from typing import Any

from .._core.errors import ModelError
from .._core.jsontext import loads

Json = dict[str, Any]


def malformed(what: str) -> ModelError:
    return ModelError(
        f"The reply is malformed: {what}. Try again; if it persists, check that base_url is an "
        "API that speaks this protocol, and that no proxy answers in its place.",
        retryable=True,
    )


def _wrong(expected: str, value: object) -> ModelError:
    return malformed(f"expected {expected}, got {type(value).__name__}")


def parse(data: bytes) -> Json:
    try:
        value = loads(data)
    except ValueError:
        error = malformed("it is not JSON")
        error.diagnostics["body"] = data.decode(errors="replace")
        raise error from None
    return table(value)


def string(value: object) -> str:
    if type(value) is str:
        return value
    if value is None:
        return ""
    raise _wrong("a string", value)


def table(value: object) -> Json:
    if type(value) is dict:
        return value
    if value is None:
        return {}
    raise _wrong("an object", value)


def tables(value: object) -> list[Json]:
    if value is None:
        return []
    if type(value) is not list:
        raise _wrong("an array", value)
    for item in value:
        if type(item) is not dict:
            raise _wrong("an object", item)
    return value


# The rest read usage, labels and citations, and never raise: an odd value there is no reason to
# discard an answer that has been paid for.


def amount(value: object) -> float | None:
    if (type(value) is int or type(value) is float) and 0 <= value < 2**63:
        return value
    return None


def count(value: object) -> int:
    return int(amount(value) or 0) if value else 0


def label(value: object) -> str | None:
    return value if value and type(value) is str else None


def details(value: object) -> Json:
    return value if type(value) is dict else {}


def without_nulls(value: Json) -> Json:
    """Drop the fields that are `null`. Some gateways write every unused member of a union so."""
    return {key: item for key, item in value.items() if item is not None}


def objects(value: object) -> list[Json]:
    return [item for item in value if type(item) is dict] if type(value) is list else []
