"""Making Python values out of JSON that has already passed its schema.

Where a builder is `None`, the JSON is the value. cattrs makes the collections, but is never shown
a `str`, a `bool` or a union, since it would coerce to those.
"""

import functools
import threading
import types
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any

from .schema import Invalid, json_path, reason, show

if TYPE_CHECKING:
    import cattrs

Build = Callable[[Any], Any]


class Misfit(Exception):
    """A value that could not be built. `path` grows as this passes outwards."""

    def __init__(self, complaint: str, cause: BaseException | None = None) -> None:
        self.complaint, self.cause = complaint, cause
        self.path: list[str | int] = []
        self.item: object = None  # what the collection around it was building


def unchanged(value: Any) -> Any:
    return value


def reporting(build: Build) -> Build:
    """`build`, but raising `Invalid`."""

    def run(value: Any) -> Any:
        try:
            return build(value)
        except Misfit as misfit:
            raise Invalid(f"{json_path(misfit.path)}: {misfit.complaint}") from misfit.cause
        except RecursionError:
            raise Invalid("$: nested too deeply to be built") from None

    return run


def failing_once(build: Build) -> Build:
    """`build`, which may be recursive, but not retried on a part that it has refused.

    Otherwise one bad leaf is tried by every member of a union, at every level above it.
    """
    outermost = threading.local()

    def run(value: Any) -> Any:
        refused: dict[int, tuple[Misfit, int]] | None = vars(outermost).get("refused")
        if refused is None:
            outermost.refused = {}
            try:
                return build(value)
            finally:
                del outermost.refused
        if id(value) in refused:
            earlier, depth = refused[id(value)]
            again = Misfit(earlier.complaint, earlier.cause)
            again.path = earlier.path[len(earlier.path) - depth :]
            raise again
        try:
            return build(value)
        except Misfit as misfit:
            refused[id(value)] = misfit, len(misfit.path)
            raise

    return run


def parsed(parse: Build, expected: str) -> Build:
    """A scalar, such as a date, that `parse` may yet refuse."""

    def build(value: Any) -> Any:
        try:
            return parse(value)
        except (ValueError, ArithmeticError) as error:
            raise Misfit(f"expected {expected}, got {show(value)}", error) from None

    return build


integer = parsed(int, "an integer")
number = parsed(float, "a number that fits a float")
_LEAVES_ALONE: dict[Build, set[type]] = {integer: {int}, number: {float}}


def _are_built(items: Iterable[Any], build: Build | None) -> bool:
    """Whether `build` has nothing to do, which spares most collections of numbers any work."""
    if build is None:
        return True
    return build in _LEAVES_ALONE and _LEAVES_ALONE[build].issuperset(map(type, items))


def array(cls: Any, build_item: Build | None) -> Build:
    """A list, set, frozenset, deque or tuple, with items of one type."""
    hint: Any = types.GenericAlias(cls, (_Item, ...) if cls is tuple else _Item)
    converter = functools.cache(lambda: _converter(None, build_item))

    def build(items: list[Any]) -> Any:
        try:
            if _are_built(items, build_item):
                return cls(items)
            return converter().structure(items, hint)
        except Misfit as misfit:
            misfit.path.insert(0, next(i for i, item in enumerate(items) if item is misfit.item))
            raise
        except TypeError as error:
            raise Misfit(f"expected items that a set can hold, got {show(items)}", error) from None

    return build


def mapping(build_key: Build | None, build_value: Build | None) -> Build:
    converter = functools.cache(lambda: _converter(build_key, build_value))

    def build(data: dict[str, Any]) -> Any:
        if build_key is None and _are_built(data.values(), build_value):
            return data
        try:
            built = converter().structure(data, dict[_Key, _Item])
        except Misfit as misfit:
            item = misfit.item
            misfit.path.insert(0, next(k for k, v in data.items() if k is item or v is item))
            raise
        if len(built) < len(data):
            raise Misfit(f"expected keys that all differ once read, got {show(list(data))}")
        return built

    return build


class _Key:
    """Stands, in a hint for cattrs, for whatever a mapping's keys are."""


class _Item:
    """Stands, in a hint for cattrs, for whatever a collection holds."""


def _converter(build_key: Build | None, build_item: Build | None) -> "cattrs.BaseConverter":
    import cattrs

    def hook(build: Build, item: Any, _: type) -> Any:
        try:
            return build(item)
        except Misfit as misfit:
            misfit.item = item
            raise

    # Detailed validation would go on after a failure, and keep an exception for every item.
    converter = cattrs.BaseConverter(detailed_validation=False)
    for cls, build in ((_Key, build_key), (_Item, build_item)):
        converter.register_structure_hook(cls, functools.partial(hook, build or unchanged))
    return converter


def parts(builds: Mapping[Any, Build | None]) -> Build:
    """A copy of an object or array, with each part that is present built in its own way."""
    needed = [(place, build) for place, build in builds.items() if build is not None]

    def build(value: Any) -> Any:
        built = value.copy()
        present = value if type(value) is dict else range(len(value))
        for place, build_part in needed:
            if place in present:
                try:
                    built[place] = build_part(value[place])
                except Misfit as misfit:
                    misfit.path.insert(0, place)
                    raise
        return built

    return build


def instance(name: str, build_parts: Build, construct: Build) -> Build:
    """An instance of a class, whose own validators may refuse its parts."""

    def build(value: Any) -> Any:
        built = build_parts(value)
        try:
            return construct(built)
        except Exception as error:
            complaint = f"expected a valid {name} ({reason(error)}), got {show(value)}"
            raise Misfit(complaint, error) from None

    return build
