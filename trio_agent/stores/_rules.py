"""What the built-in stores share: argument checks, metadata matching and error messages."""

import hashlib
import json
import math
from collections.abc import Mapping
from typing import Any

from .._core.commits import Commit
from .._core.errors import RunConflictError
from .._core.run import RunStatus
from .._tools.checks import check_count, check_seconds, check_type


def check_finite_seconds(name: str, value: float) -> float:
    if check_seconds(name, value) == math.inf:
        raise ValueError(f"{name} must be a finite number of seconds, not {value}")
    return value


def check_text(name: str, value: str) -> str:
    check_type(name, value, str, "a str")
    return value


def check_filters(
    status: str | None,
    agent_id: str | None,
    conversation: str | None,
    updated_before: float | None,
    due_by: float | None,
    limit: int | None,
) -> None:
    """Check the arguments of `Store.list`."""
    if status not in (None, *RunStatus):
        raise ValueError(f"status must be one of {', '.join(RunStatus)}, not {status!r}")
    check_type("agent_id", agent_id, str | None, "a str")
    check_type("conversation", conversation, str | None, "a str")
    for name, time in ("updated_before", updated_before), ("due_by", due_by):
        if isinstance(time, bool) or not isinstance(time, int | float | None):
            raise TypeError(f"{name} must be seconds since the epoch, not {type(time).__name__}")
        if time is not None and math.isnan(time):
            raise ValueError(f"{name} must be seconds since the epoch, not NaN")
    if limit is not None:
        check_count("limit", limit, least=0)


def labels(metadata: Mapping[str, Any] | None) -> set[str]:
    """A short digest of each key with its value. Values that are equal as JSON give the same."""
    if metadata is None:
        return set()
    if not isinstance(metadata, Mapping):
        raise TypeError(f"metadata must be a mapping, not {type(metadata).__name__}")
    plain = json.loads(json.dumps(dict(metadata), allow_nan=False), parse_float=_number)
    return {digest(json.dumps(pair, sort_keys=True)) for pair in plain.items()}


def _number(text: str) -> float:
    return int(number) if (number := float(text)).is_integer() else number


def digest(text: str) -> str:
    return hashlib.blake2b(text.encode(), digest_size=16).hexdigest()


def no_such_run(run_id: str) -> ValueError:
    return ValueError(f"this store has no run {run_id!r}")


def run_is_over(run_id: str, status: str) -> RunConflictError:
    ended = status in ("completed", "cancelled")
    why = f"it is {status}" if ended else "its conversation has continued without it"
    return RunConflictError(f"run {run_id!r} is over: {why}")


def conflict(commit: Commit) -> RunConflictError:
    """The error for a commit that was refused."""
    if commit.position == 0:
        why = "exists already"
        if commit.conversation is not None:
            why += (
                f", or another run is at work in conversation {commit.conversation!r} or has just "
                "added to it: try again when that run has ended"
            )
    elif commit.claim:
        why = (
            "cannot be continued: someone else is running it or has changed it, its conversation "
            "has a later run, or it was deleted. Load it again to see its status"
        )
    else:
        why = "cannot be saved: its lease lapsed, another process took it over, or it was deleted"
    return RunConflictError(f"run {commit.run_id!r} {why}")
