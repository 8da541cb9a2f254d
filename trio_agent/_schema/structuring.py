"""Running cattrs on JSON that has passed its schema, and reporting where it fails.

cattrs coerces (`int("5")`), which is why it only ever sees JSON that has been validated. It is
given `int`, `float`, `Any`, and a `Custom` for every other type.
"""

import functools
import operator
import types
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import attrs
from msgspec import Struct

from .schema import Invalid, Schema, json_path, reason, show

if TYPE_CHECKING:
    from cattrs import BaseConverter

Hook = Callable[[Any, Any], Any]
"""A cattrs structure hook. It takes JSON and a type, and returns an instance of the type."""


class Custom(Struct, frozen=True, eq=False):
    """Stands for a type in a hint for cattrs, and makes the hook for that type when asked."""

    make_hook: Callable[["BaseConverter"], Hook]
    class_name: str = ""  # if set, any error but a `BuildError` is that class's own refusal

    @classmethod
    def of(cls, build: Callable[[Any], Any]) -> "Custom":
        """A type whose values are built by a plain function."""
        return cls(lambda converter: lambda value, _: build(value))


class BuildError(Exception):
    """JSON that matches its schema could not be built. `path` leads to the part at fault."""

    def __init__(
        self, problem: str, cause: BaseException | None = None, path: Sequence[str | int] = ()
    ) -> None:
        self.problem, self.cause, self.path = problem, cause, path


def collection_hook(converter: "BaseConverter", cls: Any, item: Any) -> Hook:
    """Return cattrs' hook for a list, set, frozenset, deque or tuple, with paths in its errors."""
    hint: Any = types.GenericAlias(cls, (item, ...) if cls is tuple else item)
    structure = converter.get_structure_hook(hint)

    def hook(items: list[Any], _: Any) -> Any:
        rest = iter(items)
        try:
            return structure(rest, hint)
        except Exception as error:
            # cattrs stops at the first failure, so the items that are left tell which it was.
            index = len(items) - operator.length_hint(rest) - 1
            if isinstance(error, TypeError) and cls in (set, frozenset):
                problem = f"expected items that a set can hold, got {show(items)}"
                raise BuildError(problem, error) from None
            raise failure_of(error, item, items[index], index) from None

    return hook


def record_hook(
    converter: "BaseConverter", cls: Any, hints: Mapping[str, Any], keywords: Mapping[str, str]
) -> Hook:
    """Have cattrs generate the hook that calls `cls` with the properties of an object."""
    from cattrs.gen import make_dict_structure_fn_from_attrs, override

    # cattrs writes names into source code, and a key or a class's name can be any text.
    construct: Any = functools.partial(cls)
    construct.__name__ = construct.__qualname__ = "record"
    fields, overrides = [], dict[str, Any]()
    for index, (key, hint) in enumerate(hints.items()):
        field = attribute(
            f"_{index}",
            alias=keywords.get(key, key).encode("unicode_escape").decode().replace("'", r"\'"),
            type=hint,
            default=None,  # so that it is passed by keyword, and only if it is there
            converter=_unchanged if hint is Any else None,  # so that cattrs calls no hook for it
        )
        fields.append(field)
        hook = None if hint in (Any, int) else _field_hook(converter, key, hint)
        overrides[field.name] = override(rename=key, struct_hook=hook)
    return make_dict_structure_fn_from_attrs(
        fields,
        construct,
        converter,
        _cattrs_prefer_attrib_converters=True,
        _cattrs_use_linecache=False,
        **overrides,
    )


def _unchanged(value: Any) -> Any:
    return value


def _field_hook(converter: "BaseConverter", key: str, hint: Any) -> Hook:
    """Return the hook for a property that may fail to be built, with its key in its errors."""
    structure = converter.get_structure_hook(hint)

    def hook(value: Any, _: Any) -> Any:
        try:
            return structure(value, hint)
        except Exception as error:
            raise failure_of(error, hint, value, key) from None

    return hook


def attribute(name: str, **options: Any) -> "attrs.Attribute[Any]":
    """Describe a field to cattrs. attrs has no public constructor for this, so one is copied."""
    field: attrs.Attribute[Any] = attrs.fields(Schema).validate
    return field.evolve(name=name, **options)


def failure_of(error: Exception, hint: Any, value: Any, *path: str | int) -> BuildError:
    """Explain what the hook for `hint` raised when it was given `value`, which is at `path`."""
    if isinstance(error, BuildError):
        return BuildError(error.problem, error.cause, [*path, *error.path])
    if isinstance(error, RecursionError):
        return BuildError("nested too deeply to be built", None, path)
    if hint is float:
        return BuildError(f"expected a number that fits a float, got {show(value)}", error, path)
    if isinstance(hint, Custom) and hint.class_name:
        problem = f"expected a valid {hint.class_name} ({reason(error)}), got {show(value)}"
        return BuildError(problem, error, path)
    return BuildError(reason(error), error, path)


class Builder:
    """Builds the values of one type. Nothing is imported or generated until the first is built.

    Each has its own converter, since a converter keeps alive every type that it has seen.
    """

    def __init__(self, hint: Any) -> None:
        self._hint = hint

    def build(self, value: Any) -> Any:
        """Return the Python value for JSON that has passed its schema, or raise `Invalid`."""
        if self._hint is Any:
            return value
        try:
            return self._hook(value, self._hint)
        except Exception as error:
            failure = failure_of(error, self._hint, value)
        raise Invalid(f"{json_path(failure.path)}: {failure.problem}") from failure.cause

    @functools.cached_property
    def _hook(self) -> Hook:
        import cattrs

        # Detailed validation would go on after a failure, and keep an exception for every item. Its
        # code also takes twice as long to compile.
        converter = cattrs.BaseConverter(detailed_validation=False)
        converter.register_structure_hook_factory(
            lambda hint: isinstance(hint, Custom), lambda custom: custom.make_hook(converter)
        )
        return converter.get_structure_hook(self._hint)
