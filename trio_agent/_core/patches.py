"""The difference between two JSON values, so that the journal stores only what changed.

A patch is a list of edits. Each edit is `[action, path, value]`, where `path` is the keys and
indexes that lead to the part that it changes:

    "set"       the part becomes `value`
    "delete"    the part, which is in a dict, is removed
    "splice"    `value` is `[start, stop, new]`, and `new` replaces that slice of a list or a string
"""

import os
from collections.abc import Iterator
from typing import Any

from .jsontext import encode

Edit = tuple[str, list[str | int], Any]

_SMALL = 200  # bytes. A value that is no larger than this is cheaper to store whole.


def make_patch(old: Any, new: Any) -> list[Edit]:
    """The edits that turn `old` into `new`."""
    return list(_edits(old, new, []))


def apply_patch(value: Any, patch: list[Edit]) -> Any:
    """A new value with the edits made. It shares its unchanged parts with `value`.

    Raises `LookupError` if the patch was not made for this value.
    """
    try:
        for action, path, change in patch:
            value = _edit(value, action, path, change)
    except (TypeError, ValueError, AttributeError) as error:
        raise LookupError(f"the patch does not fit: {error}") from None
    return value


def _same(old: Any, new: Any) -> bool:
    # `==` alone would take 1 for True, and would ignore the order of keys.
    return old is new or (old == new and encode(old) == encode(new))


def _edits(old: Any, new: Any, path: list[str | int]) -> Iterator[Edit]:
    if _same(old, new):
        return
    # The whole value is not measured, since that would encode all that has not changed.
    kind = type(new) if type(old) is type(new) and (not path or len(encode(new)) > _SMALL) else None
    if kind is dict and _keeps_order(old, new):
        yield from (("delete", [*path, key], None) for key in old if key not in new)
        for key, value in new.items():
            if key in old:
                yield from _edits(old[key], value, [*path, key])
            else:
                yield "set", [*path, key], value
    elif kind is list:
        yield from _list_edits(old, new, path)
    elif kind is str and (start := len(os.path.commonprefix([old, new]))):  # noqa: RUF071
        yield "splice", path, [start, len(old), new[start:]]
    else:
        yield "set", path, new


def _keeps_order(old: dict[str, Any], new: dict[str, Any]) -> bool:
    """Whether deleting keys, and adding others at the end, would give the order of `new`."""
    kept = [key for key in old if key in new]
    return kept == list(new)[: len(kept)]


def _list_edits(old: list[Any], new: list[Any], path: list[str | int]) -> Iterator[Edit]:
    shortest = min(len(old), len(new))
    if _same(old, new[:shortest]):  # the usual case, found without a loop in Python
        start = shortest
    else:
        start = next((i for i in range(shortest) if not _same(old[i], new[i])), shortest)
    most = shortest - start
    end = next((i for i in range(most) if not _same(old[-1 - i], new[-1 - i])), most)
    if len(old) == len(new):
        for index in range(start, len(new) - end):
            yield from _edits(old[index], new[index], [*path, index])
    else:
        yield "splice", path, [start, len(old) - end, new[start : len(new) - end]]


def _edit(value: Any, action: str, path: list[str | int], change: Any) -> Any:
    if not path:
        if action == "set":
            return change
        start, stop, new = change
        return value[:start] + new + value[stop:]
    key, *rest = path
    edited = value.copy()
    if rest or action == "splice":
        edited[key] = _edit(value[key], action, rest, change)
    elif action == "set":
        edited[key] = change
    else:
        del edited[key]
    return edited
