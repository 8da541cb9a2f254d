"""Finds cleanup that a cancellation cut short, because it awaits without a shield.

In a cancelled scope every await raises `Cancelled`, including one in a `finally` block. That second
`Cancelled` has the first as its context. It is reported only if work was lost: `aclose` and its
kind are meant to be called in a cancelled scope, and they finish their work before they raise.
"""

import ast
import functools
import itertools
import linecache
import traceback
from collections.abc import Iterator

import trio

from .._core.errors import ungroup
from ._leaks import Leak
from ._places import Line, owner_of

_CLOSING = ("aclose", "close", "__aexit__")


def skipped_cleanup(error: BaseException) -> Iterator[Leak]:
    """`error` is what a tool or the scenario raised."""
    todo, seen = [error], set()
    while todo:
        if id(error := todo.pop()) in seen:
            continue
        seen.add(id(error))
        todo += error.exceptions if isinstance(error, BaseExceptionGroup) else ()
        todo += [error.__context__] if error.__context__ else []
        if isinstance(error, trio.Cancelled) and (leak := _inspect(error)):
            yield leak


def _inspect(second: trio.Cancelled) -> Leak | None:
    first = second.__context__
    if first is None or first.__traceback__ is None:
        return None
    if not isinstance(ungroup(first), trio.Cancelled):
        return None
    handler, stack = first.__traceback__.tb_frame, list(traceback.walk_tb(second.__traceback__))
    frames = [frame for frame, _ in stack]
    if owner_of(handler) != "application" or handler not in frames:
        return None
    stack = stack[frames.index(handler) :]
    own = [Line(frame.f_code, line) for frame, line in stack if owner_of(frame) == "application"]
    others = [frame for frame, _ in stack if owner_of(frame) != "application"]
    skips_a_statement = any(line.number in _lines_with_more(line.code.co_filename) for line in own)
    skips_a_call = (
        bool(others)
        and owner_of(others[0]) != "trio"
        and not any(frame.f_code.co_name in _CLOSING for frame, _ in stack[1:])
    )
    if not (skips_a_statement or skips_a_call):
        return None
    what = "cleanup undone, because it awaits without a shield (context.defer gives one)"
    return Leak("cleanup", what, tuple(reversed(own)), "fault")


@functools.lru_cache(64)
def _lines_with_more(filename: str) -> set[int]:
    """The lines of the simple statements that are followed by more work in their block."""
    try:
        tree = ast.parse("".join(linecache.getlines(filename)))
    except SyntaxError:
        return set()
    lines: set[int] = set()
    for node in ast.walk(tree):
        for name in ("body", "orelse", "finalbody"):
            block = getattr(node, name, None)
            if not isinstance(block, list):
                continue
            for statement, following in itertools.pairwise(block):
                is_simple = isinstance(statement, ast.Expr | ast.Assign | ast.AnnAssign)
                if is_simple and not isinstance(following, ast.Raise | ast.Return | ast.Pass):
                    lines.update(range(statement.lineno, (statement.end_lineno or 0) + 1))
    return lines
