"""Checks on options, so that a mistake in a definition fails at once and by name."""

from collections.abc import Iterable
from typing import Any, Literal, get_args

OnError = Literal["fail-run", "return-to-model"]
"""What becomes of a tool's exception."""

# What other agent libraries call our options. The nearest spelling would often be the wrong one.
_OTHER_NAMES = {
    "context": "deps",
    "max_tokens": "max_output_tokens",
    "max_turns": "max_steps",
    "message_history": "history",
    "retries": "max_repairs",
    "session": "conversation",
    "system_prompt": "instructions",
    "toolsets": "tools",
}


def check_seconds(name: str, value: Any, *, zero: bool = False) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float):
        raise TypeError(f"{name} must be a number of seconds, not {value!r}")
    if not (value > 0 or (zero and value == 0)):
        raise ValueError(f"{name} must be {'0 or more' if zero else 'more than 0'}, not {value}")
    return value


def check_count(name: str, value: Any, least: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, int):
        raise TypeError(f"{name} must be an integer, not {value!r}")
    if value < least:
        raise ValueError(f"{name} must be at least {least}, not {value}")
    return value


def check_type(name: str, value: Any, kind: Any, wanted: str) -> None:
    if not isinstance(value, kind):
        raise TypeError(f"{name} must be {wanted}, not {type(value).__name__}")


def check_client(client: object) -> None:
    if not hasattr(client, "generate"):
        raise TypeError(
            f"client must have a generate method, and {type(client).__name__} has none; "
            '`async with open_client("provider:model") as client` gives one'
        )


def check_on_error(name: str, value: Any) -> None:
    if value not in get_args(OnError):
        raise ValueError(f"{name} must be 'fail-run' or 'return-to-model', not {value!r}")


def check_options(given: Iterable[str], known: Iterable[str]) -> None:
    """Raise `TypeError` for an option that is not `known`, suggesting the nearest that is."""
    known = list(known)
    for name in given:
        if name not in known:
            import difflib

            meant = _OTHER_NAMES.get(name)
            nearest = [meant] if meant in known else difflib.get_close_matches(name, known, n=1)
            hint = f" (did you mean {nearest[0]}?)" if nearest else ""
            raise TypeError(f"unexpected option: {name}{hint}")
