"""Making Python values out of JSON that has already passed its schema.

A *target* says what to make: `Any` for the JSON as it is, a `Step`, or a collection of targets
such as `list[Step(...)]`, which cattrs builds. cattrs is never shown a bare `str`, `bool` or
union, since it would coerce to those.
"""

from collections.abc import Callable, Mapping
from typing import Any

import attrs

from .schema import Invalid, json_path, reason, show

Build = Callable[[Any], Any]


@attrs.frozen(eq=False)
class Step:
    """A target that is made by calling `build`."""

    build: Build


class Misfit(Exception):
    """A value that could not be built. `path` grows as this passes outwards."""

    def __init__(self, complaint: str, path: list[str | int], cause: BaseException | None) -> None:
        self.complaint, self.path, self.cause = complaint, path, cause


def builder(target: Any) -> Build:
    """The function that makes `target`. It raises `Misfit`."""
    if target is Any:
        return lambda value: value
    if isinstance(target, Step):
        return target.build
    hook: Callable[[Any, Any], Any] | None = None

    def build(value: Any) -> Any:
        nonlocal hook
        hook = hook or _collection_hook(target)
        try:
            return hook(value, target)
        except Exception as error:
            raise _first_misfit(error) from None

    return build


def _collection_hook(target: Any) -> Callable[[Any, Any], Any]:
    import cattrs

    converter = cattrs.Converter()
    converter.register_structure_hook_func(
        lambda each: isinstance(each, Step), lambda value, step: step.build(value)
    )
    return converter.get_structure_hook(target)


def _first_misfit(error: BaseException) -> Misfit:
    """Read the place of the first failure out of the groups that cattrs raises."""
    path = []
    while isinstance(error, ExceptionGroup):
        error = error.exceptions[0]
        notes = vars(error).pop("__notes__", ())
        path += [note.index for note in notes if isinstance(note.index, int | str)]
    if isinstance(error, Misfit):
        return Misfit(error.complaint, path + error.path, error.cause)
    return Misfit(reason(error), path, error)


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


def parsed(parse: Build, expected: str) -> Step:
    """A scalar, such as a date, that `parse` may yet refuse."""

    def build(value: Any) -> Any:
        try:
            return parse(value)
        except (ValueError, ArithmeticError) as error:
            raise Misfit(f"expected {expected}, got {show(value)}", [], error) from None

    return Step(build)


def properties(targets: Mapping[str, Any]) -> Build:
    """A new dict, with each property that is present built by its own target."""
    builds = [(name, builder(target)) for name, target in targets.items() if target is not Any]

    def build(value: dict[str, Any]) -> dict[str, Any]:
        built = value.copy()
        for name, build_one in builds:
            if name in built:
                try:
                    built[name] = build_one(built[name])
                except Misfit as misfit:
                    misfit.path.insert(0, name)
                    raise
        return built

    return build


def instance(cls: type, arguments: Build, keywords: Mapping[str, str]) -> Step:
    """An instance of `cls`, whose validators may refuse what `arguments` makes."""

    def build(value: Any) -> Any:
        built = arguments(value)
        try:
            return cls(**{keywords[name]: each for name, each in built.items()})
        except Exception as error:
            complaint = f"expected a valid {cls.__name__} ({reason(error)}), got {show(value)}"
            raise Misfit(complaint, [], error) from None

    return Step(build)


def first_fit(members: Callable[[Any], list[Build]]) -> Step:
    """A union: the first of the `members` that a value matches which can be built from it."""

    def build(value: Any) -> Any:
        misfits = []
        for build_member in members(value):
            try:
                return build_member(value)
            except Misfit as misfit:
                misfits.append(misfit)
        raise misfits[0]

    return Step(build)
