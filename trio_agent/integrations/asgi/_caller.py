"""Who is behind a request, and what they may do."""

from collections.abc import Iterable, Mapping
from typing import Any, Literal, get_args

import attrs

from trio_agent import ModelClient

Power = Literal["approval", "edit", "hitl", "manual", "interrupted", "review"]
"""A kind of decision that a `Caller` may be allowed to make."""

# The app sets these itself, or takes them from the other fields of `Caller`.
_RESERVED_OPTIONS = frozenset(
    {"client", "deps", "state", "store", "history", "conversation", "run_id", "on_cancel"}
    | {"approvals", "rejections", "edits", "tool_outputs", "reruns", "human_input", "by"}
    | {"keep_state"}
)


def choices(name: str, given: Iterable[str], kind: Any) -> frozenset[str]:
    """Check that each of `given` is a member of the `Literal` type `kind`."""
    if isinstance(given, str):
        raise TypeError(f"{name} must be a list or set, not a string")
    chosen = frozenset(given)
    if unknown := chosen.difference(get_args(kind)):
        raise ValueError(f"{name} takes {', '.join(get_args(kind))}; not {min(unknown)!r}")
    return chosen


def check_client(client: object) -> None:
    if not hasattr(client, "generate"):
        raise TypeError("client needs a generate method; open_client is used with `async with`")


def _powers(given: Iterable[Power]) -> frozenset[str]:
    return choices("decides", given, Power)


@attrs.frozen
class Caller:
    """What the `identify` hook returns for a request.

    Raises:
        TypeError: A field has the wrong type.
        ValueError: `user` is empty, or `decides` or `options` has a name that is not allowed.
    """

    user: str
    """Whose threads the request can reach."""
    deps: Any = attrs.field(default=None, repr=False)
    """The `deps` of the run or continuation that the request starts."""
    state: Any = attrs.field(default=None, repr=False, kw_only=True)
    """The state of a new run. By default, it is what the thread's last run left. With
    `shared_state`, it also takes the place of state that is posted with answers."""
    decides: frozenset[str] = attrs.field(
        default=("approval", "hitl", "review"), converter=_powers, kw_only=True
    )
    """The kinds of decision that the caller may make. Anyone in a thread may decline."""
    by: str | None = attrs.field(default=None, kw_only=True)
    """Who is recorded as deciding, if that is not the user."""
    client: ModelClient | None = attrs.field(default=None, repr=False, kw_only=True)
    """The model client to use, such as a tenant's own. By default, the app's."""
    options: Mapping[str, Any] = attrs.field(factory=dict, repr=False, kw_only=True, hash=False)
    """More arguments for `agent.run`, such as `model`, `stop_when` or `metadata`."""

    def __attrs_post_init__(self) -> None:
        if not isinstance(self.user, str):
            raise TypeError(f"a Caller's user must be a string, not {type(self.user).__name__}")
        if not self.user:
            raise ValueError("a Caller's user must not be empty; return None to refuse a request")
        if self.client is not None:
            check_client(self.client)
        if not isinstance(self.options, Mapping):
            raise TypeError(f"a Caller's options must be a dict, not {type(self.options).__name__}")
        if reserved := _RESERVED_OPTIONS.intersection(self.options):
            raise ValueError(f"{min(reserved)!r} cannot be in a Caller's options: the app sets it")
