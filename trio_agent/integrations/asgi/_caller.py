"""Who is behind a request, and what they may do."""

from collections.abc import Iterable
from typing import Any, Literal, get_args

import attrs

Power = Literal["approval", "edit", "hitl", "manual", "interrupted", "review"]


def choices(name: str, given: Iterable[str], kind: Any) -> frozenset[str]:
    """`given`, checked against the members of the `Literal` type `kind`."""
    if isinstance(given, str):
        raise TypeError(f"{name} must be a list or set, not a string")
    chosen = frozenset(given)
    if unknown := chosen.difference(get_args(kind)):
        raise ValueError(f"{name} takes {', '.join(get_args(kind))}; not {min(unknown)!r}")
    return chosen


def _powers(given: Iterable[Power]) -> frozenset[str]:
    return choices("decides", given, Power)


@attrs.frozen
class Caller:
    """What the `identify` hook returns for a request.

    The request reaches the threads of `user`, and no others. `deps` go to the run. `state`, unless
    it is `None`, is what a new run starts with. `by` is recorded with a decision, if it is not
    the user who makes it.

    `decides` names what the caller may answer: the kinds of pending call, a `"review"`, and an
    `"edit"` of a call's input. Anyone who reaches a thread may decline what it waits for.

    Raises `TypeError` or `ValueError` for an empty `user` or an unknown name in `decides`.
    """

    user: str
    deps: Any = attrs.field(default=None, repr=False)
    state: Any = attrs.field(default=None, repr=False, kw_only=True)
    decides: frozenset[str] = attrs.field(
        default=("approval", "hitl", "review"), converter=_powers, kw_only=True
    )
    by: str | None = attrs.field(default=None, kw_only=True)

    def __attrs_post_init__(self) -> None:
        if not isinstance(self.user, str):
            raise TypeError(f"a Caller's user must be a string, not {type(self.user).__name__}")
        if not self.user:
            raise ValueError("a Caller's user must not be empty; return None to refuse a request")
