"""Running cattrs on JSON that has passed its schema, and reporting where it fails.

cattrs coerces (`int("5")`), which is why it only ever sees JSON that has been validated. It is
given `int`, `float`, `Any`, collections of these, and a `Custom` for every other type.
"""

import functools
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


_FIELD = attrs.fields(Custom).make_hook  # attrs has no public constructor for an `Attribute`


class BuildError(Exception):
    """JSON that matches its schema could not be built. `path` leads to the part at fault."""

    def __init__(
        self, problem: str, cause: BaseException | None = None, path: Sequence[str | int] = ()
    ) -> None:
        self.problem, self.cause, self.path = problem, cause, path


def record_hook(
    converter: "BaseConverter",
    cls: Any,
    hints: Mapping[str, Any],
    required: Container[str],
    keywords: Mapping[str, str],
) -> Hook:
    """Have cattrs generate the hook that calls `cls` with the properties of an object."""
    from cattrs.gen import make_dict_structure_fn_from_attrs, override

    # cattrs writes names into source code. A key can be any text, so it is given in hexadecimal.
    names = {key: f"_{key.encode().hex()}" for key in hints}
    fields = [
        _FIELD.evolve(
            name=names[key],
            alias=keywords.get(key, key).encode("unicode_escape").decode().replace("'", r"\'"),
            type=hint,
            default=attrs.NOTHING if key in required else None,
        )
        for key, hint in hints.items()
    ]
    options: dict[str, Any] = {name: override(rename=key) for key, name in names.items()}
    # The hints have had their type variables replaced, but cattrs wants a value for each.
    variables = {each.__name__: object for each in getattr(cls, "__parameters__", ())}
    if not cls.__name__.isidentifier():
        cls = functools.partial(cls)
        cls.__name__ = cls.__qualname__ = "object"
    return make_dict_structure_fn_from_attrs(
        fields, cls, converter, variables, _cattrs_use_linecache=False, **options
    )


def first_failure(error: Exception, value: Any) -> BuildError:
    """Find the first failure in what cattrs raised for `value`, by following its notes."""
    from cattrs.errors import AttributeValidationNote, BaseValidationError, IterableValidationNote

    path: list[str | int] = []
    while isinstance(error, BaseValidationError):
        cls: Any = error.cl
        error = error.exceptions[0]
        note = getattr(error, "__notes__", [None])[-1]
        if isinstance(note, IterableValidationNote):
            step = note.index
        elif isinstance(note, AttributeValidationNote):
            step = bytes.fromhex(note.name[1:]).decode()
        else:
            return refused_by_class(cls.__name__, value, error, path)
        path.append(step)
        value = value[step]
    if isinstance(error, BuildError):
        return BuildError(error.problem, error.cause, [*path, *error.path])
    if isinstance(error, RecursionError):
        return BuildError("nested too deeply to be built")
    # What is left failed in cattrs itself, as `float(10**400)` and `set.add([])` do.
    if isinstance(error, OverflowError):
        return BuildError(f"expected a number that fits a float, got {show(value)}", error, path)
    if isinstance(error, TypeError) and "unhashable" in str(error):
        return BuildError(f"expected items that a set can hold, got {show(value)}", error, path)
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

        converter = cattrs.BaseConverter()
        converter.register_structure_hook_factory(
            lambda hint: isinstance(hint, Custom), lambda custom: custom.make_hook(converter)
        )
        return converter.get_structure_hook(self._hint)
