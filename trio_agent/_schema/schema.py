"""What every kind of validator is compiled to, and the pieces of its error messages."""

from collections.abc import Callable, Iterable
from typing import Any

import attrs

from .._core.jsontext import dumps, valid_text


class Invalid(ValueError):
    """A value was refused. The message is short, and says where and why."""


@attrs.frozen
class Schema:
    """A compiled validator."""

    validate: Callable[[Any], Any]
    """Returns the value that replaces its argument, and raises only `Invalid`."""

    json_schema: dict[str, Any] | None = None
    """What a model is shown. If there is one, the argument of `validate` must be JSON."""

    is_instance: Callable[[Any], bool] | None = None
    """For a Python type, says whether a value is of that type already."""


def clip(text: str, limit: int = 200) -> str:
    """Return the start of `text`, as valid Unicode."""
    return valid_text(
        text if len(text) <= limit else f"{text[:limit]}... ({len(text):,} characters)"
    )


def show(value: object, limit: int = 200) -> str:
    """Return the start of a JSON value's text."""
    return clip(dumps(value), limit)


def json_path(steps: Iterable[str | int]) -> str:
    """Write keys and indexes as a path, such as `$.items[0]["odd key"]`."""
    path = "$" + "".join(
        f".{step}" if isinstance(step, str) and step.isidentifier() else f"[{dumps(step)}]"
        for step in steps
    )
    return path if len(path) <= 300 else f"{path[:150]}...{path[-150:]}"


def reason(error: object) -> str:
    """Return the message of an exception, or of any error object, from the user's code."""
    try:
        text = str(error)
    except Exception:
        text = ""
    if isinstance(error, BaseException) and not (text and isinstance(error, ValueError)):
        text = f"{type(error).__name__}: {text}".removesuffix(": ")
    return clip(text, 1000)
