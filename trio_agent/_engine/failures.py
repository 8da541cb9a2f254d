"""Chooses which of several exceptions a run ends with, and keeps the rest on it."""

import functools
import traceback
from collections.abc import Sequence

import trio

from .._core.errors import AgentError, ToolCancelled, describe, ungroup


def prevailing(first: BaseException | None, error: BaseException) -> BaseException | None:
    """Ctrl-C outranks an error, and an error a cancellation. Of two errors, the first wins."""
    error = ungroup(error)
    if isinstance(error, ExceptionGroup) and all(
        isinstance(each, AgentError) for each in error.exceptions
    ):
        return functools.reduce(prevailing, error.exceptions, first)
    if isinstance(error, Exception):
        error = _own_error(error)
    if isinstance(first, AgentError) and isinstance(error, AgentError):
        return add_others(first, [error])
    if first is not None and _rank(error) <= _rank(first):
        return first
    if isinstance(first, AgentError):
        error.add_note(f"The run had already failed: {describe(first)}")
    return error


def _rank(error: BaseException) -> int:
    if isinstance(error, trio.Cancelled | ToolCancelled):
        return 0
    return 1 if isinstance(error, Exception) else 2


def _own_error(error: Exception) -> AgentError:
    """`error`, wrapped if it comes from a callback, or from another run inside a callback."""
    if isinstance(error, AgentError) and not error.has_run:
        return error
    wrapped = AgentError(f"a callback raised {describe(error)}")
    wrapped.__cause__ = error
    return wrapped


def add_others(first: AgentError, others: Sequence[AgentError]) -> AgentError:
    for other in others:
        if other is not first and other not in first.others:
            first.others += (other,)
            first.add_note("\nThere was also:\n" + "".join(traceback.format_exception(other)))
            first.others += tuple(each for each in other.others if each not in first.others)
    return first
