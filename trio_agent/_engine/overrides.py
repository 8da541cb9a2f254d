"""Options that are given to one run. They hold for its continuations too.

Plain values are saved with the run. Anything else is saved by name only, so that continuing
without it is an error, and never silently drops a policy.
"""

import math
from collections.abc import Mapping
from typing import Any

import attrs

from .._core import journal as j
from .._core.internal import internal
from .._core.jsontext import valid_text
from .hooks import chain
from .options import OPTIONS, Limits, Options, RetryPolicy
from .stop import BuiltInCondition

_PLAIN_CLASSES = {cls.__name__: cls for cls in (BuiltInCondition, Limits, RetryPolicy)}
_ALTERNATIVES = {"model": "preset", "preset": "model"}  # giving one of these unsets the other


@internal
class Overridden:
    agent: Options
    saved: dict[str, Any] | None = None
    unsaved: tuple[str, ...] = ()


class _NotPlain(Exception):
    pass


def override(
    agent: Options, given: Mapping[str, Any], earlier: j.Began | j.Resumed | None = None
) -> Overridden:
    """Apply the `given` options, on top of those that the run had at its `earlier` start.

    Raises `ValueError` if one of those could not be saved, and has not been given again.
    """
    if not given and (earlier is None or not (earlier.options or earlier.overrides)):
        return Overridden(agent)
    given = {_ALTERNATIVES[name]: None for name in given if name in _ALTERNATIVES} | dict(given)
    if earlier is not None:
        if missing := [name for name in earlier.overrides if name not in given]:
            names = " and ".join(f"{name}=" for name in missing)
            raise ValueError(
                f"this run was started with {names}, which cannot be saved: pass "
                f"{'it' if len(missing) == 1 else 'them'} again to continue"
            )
        given = saved_options(earlier) | given
    own = attrs.evolve(agent, **given)  # which checks the values, and turns lists into tuples
    saved, unsaved = {}, []
    for name in given:
        try:
            saved[name] = _to_plain(name, getattr(own, name))
        except _NotPlain:
            unsaved.append(name)
    added: dict[str, Any] = {
        name: chain(getattr(agent, name), getattr(own, name))
        for name in given
        if OPTIONS[name].metadata.get("adds") and getattr(agent, name)
    }
    return Overridden(attrs.evolve(own, **added) if added else own, saved or None, tuple(unsaved))


def saved_options(start: j.Began | j.Resumed) -> dict[str, Any]:
    return {name: _from_plain(value) for name, value in (start.options or {}).items()}


def _to_plain(name: str, value: Any) -> Any:
    match value:
        case None | bool() | int():
            return value
        case float() if math.isfinite(value):
            return value
        case float():
            return {"float": str(value)}
        case str():
            return valid_text(value)
        case tuple() | list():
            return [_to_plain(name, each) for each in value]
        case dict() if name != "extra_body":  # which may hold credentials
            return {"dict": {key: _to_plain(name, each) for key, each in value.items()}}
        case _ if type(value) in _PLAIN_CLASSES.values():
            return {type(value).__name__: _to_plain(name, attrs.asdict(value, recurse=False))}
    raise _NotPlain


def _from_plain(value: Any) -> Any:
    if isinstance(value, list):
        return [_from_plain(each) for each in value]
    if not isinstance(value, dict):
        return value
    [(kind, content)] = value.items()
    if kind == "dict":
        return {key: _from_plain(each) for key, each in content.items()}
    return float(content) if kind == "float" else _PLAIN_CLASSES[kind](**_from_plain(content))
