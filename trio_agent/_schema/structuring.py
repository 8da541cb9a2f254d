"""Running cattrs on JSON that has passed its schema, and reporting where it fails.

cattrs coerces (`int("5")`), which is why it only ever sees JSON that has been validated. It is
given `int`, `float`, `Any`, and a `Custom` for every other type.
"""

import functools
import operator
import types
from collections.abc import Callable, Container, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import attrs

from .schema import Invalid, json_path, reason, show

if TYPE_CHECKING:
    from cattrs import BaseConverter

Hook = Callable[[Any, Any], Any]
"""A cattrs structure hook. It takes JSON and a type, and returns an instance of the type."""


@attrs.frozen(eq=False, repr=False)
class Custom:
    """Stands for a type in a hint for cattrs, and makes the hook for that type when asked."""

    make_hook: Callable[["BaseConverter"], Hook]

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
            raise first_failure(error, items[index], index) from None

    return hook


def record_hook(
    converter: "BaseConverter",
    cls: Any,
    hints: Mapping[str, Any],
    required: Container[str],
    keywords: Mapping[str, str],
) -> Hook:
    """Have cattrs generate the hook that calls `cls` with the properties of an object."""
    from cattrs.gen import make_dict_structure_fn_from_attrs, override

    # cattrs writes names into source code, and a key or a class's name can be any text.
    names = {key: f"_{key.encode().hex()}" for key in hints}
    construct: Any = functools.partial(cls)
    construct.__name__ = construct.__qualname__ = "record"
    fields = [
        attribute(
            names[key],
            alias=keywords.get(key, key).encode("unicode_escape").decode().replace("'", r"\'"),
            type=hint,
            default=attrs.NOTHING if key in required else None,
        )
        for key, hint in hints.items()
    ]
    renamed: dict[str, Any] = {name: override(rename=key) for key, name in names.items()}
    return make_dict_structure_fn_from_attrs(
        fields,
        construct,
        converter,
        _cattrs_detailed_validation=True,  # which notes the field that failed
        _cattrs_use_linecache=False,
        **renamed,
    )


def attribute(name: str, **options: Any) -> "attrs.Attribute[Any]":
    """Describe a field to cattrs. attrs has no public constructor for this, so one is copied."""
    field: attrs.Attribute[Any] = attrs.fields(Custom).make_hook
    return field.evolve(name=name, **options)


def first_failure(error: Exception, value: Any, *steps: str | int) -> BuildError:
    """Find the first failure in what a hook raised for `value`, which is at the path `steps`."""
    from cattrs.errors import AttributeValidationNote, ClassValidationError

    path = list(steps)
    while isinstance(error, ClassValidationError):
        construct: Any = error.cl
        error = error.exceptions[0]
        note = getattr(error, "__notes__", [None])[-1]
        if not isinstance(note, AttributeValidationNote):
            return refused_by_class(construct.func.__name__, value, error, path)
        path.append(key := bytes.fromhex(note.name[1:]).decode())
        value = value[key]
    if isinstance(error, BuildError):
        return BuildError(error.problem, error.cause, [*path, *error.path])
    if isinstance(error, OverflowError):
        return BuildError(f"expected a number that fits a float, got {show(value)}", error, path)
    if isinstance(error, RecursionError):
        return BuildError("nested too deeply to be built", None, path)
    return BuildError(reason(error), error, path)


def refused_by_class(
    name: str, value: Any, error: Exception, path: Sequence[str | int] = ()
) -> BuildError:
    """The error for a value that a class's own validators refuse."""
    return BuildError(f"expected a valid {name} ({reason(error)}), got {show(value)}", error, path)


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
            failure = first_failure(error, value)
        raise Invalid(f"{json_path(failure.path)}: {failure.problem}") from failure.cause

    @functools.cached_property
    def _hook(self) -> Hook:
        import cattrs

        # Detailed validation would go on after a failure, and keep an exception for every item.
        converter = cattrs.BaseConverter(detailed_validation=False)
        converter.register_structure_hook_factory(
            lambda hint: isinstance(hint, Custom), lambda custom: custom.make_hook(converter)
        )
        return converter.get_structure_hook(self._hint)
