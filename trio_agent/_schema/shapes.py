"""What JSON makes of a Python type, for the types that are composed of other types."""

import functools
import threading
from collections import deque
from collections.abc import Callable, Hashable, Mapping, Sequence, Set
from typing import TYPE_CHECKING, Any

from msgspec import Struct

from .dialect import ADVISORY, JSON_TYPES
from .json_schema import Checker
from .schema import Invalid, Schema, clip, show
from .structuring import (
    BuildError,
    Custom,
    Hook,
    collection_hook,
    failure_of,
    record_hook,
)
from .values import to_json

if TYPE_CHECKING:
    from cattrs import BaseConverter


class Shape(Struct, frozen=True, eq=False):
    """How one Python type is described to a model, built from JSON, and recognised."""

    schema: dict[str, Any]
    """The JSON Schema of the type."""

    hint: Any = Any
    """What cattrs structures valid JSON as. `Any` means that the JSON is the value already."""

    is_instance: Callable[[Any], bool] = lambda value: True
    """Whether a Python value is of this type, all the way down."""

    @property
    def is_scalar(self) -> bool:
        """Whether the JSON is never an array or an object."""
        return all(
            "enum" in each or each.get("type", "object") not in ("array", "object")
            for each in self.schema.get("anyOf", [self.schema])
        )

    def with_keywords(self, **keywords: Any) -> "Shape":
        return Shape(self.schema | keywords, self.hint, self.is_instance)


def document(shape: Shape, defs: dict[str, Any]) -> dict[str, Any]:
    """Return a complete schema, with no `$ref` at its root, since providers refuse that."""
    schema = dict(shape.schema)
    if "$ref" in schema:
        schema = defs[schema.pop("$ref").rpartition("/")[2]] | schema
    return schema | {"$defs": defs} if defs else schema


def parsed(parse: Callable[[Any], Any], expected: str) -> Custom:
    """A scalar, such as a date, that `parse` can refuse although it matches its schema."""

    def hook(value: Any, _: Any) -> Any:
        try:
            return parse(value)
        except (ValueError, ArithmeticError) as error:
            raise BuildError(f"expected {expected}, got {show(value)}", error) from None

    return Custom(lambda converter: hook)


def array(declared: Any, cls: Any, item: Shape) -> Shape:
    """A collection with one type of item. `cls` is built for a `declared` such as `Sequence`."""
    schema: dict[str, Any] = {"type": "array", "items": item.schema}
    if issubclass(cls, Set):
        schema["uniqueItems"] = True
    hint = Custom(lambda converter: collection_hook(converter, cls, item.hint))
    return Shape(
        schema,
        Any if cls is list and item.hint is Any else hint,
        lambda value: (
            isinstance(value, declared)
            and isinstance(value, list | tuple | Set | deque)
            and all(map(item.is_instance, value))
        ),
    )


def record(
    cls: Any,
    parts: Mapping[str, Shape],
    required: list[str],
    keywords: Mapping[str, str],
    compile: Callable[[Shape], Schema],
) -> Shape:
    """An object with exactly these properties, which are the keyword arguments of `cls`.

    `keywords` has the properties that `cls` takes under another name.
    """
    schema = {
        "type": "object",
        "properties": {key: part.schema for key, part in parts.items()},
        "required": required,
        "additionalProperties": False,
    }
    hints = {key: part.hint for key, part in parts.items()}

    validator = functools.cache(compile)

    def fits(part: Shape, item: Any) -> bool:
        """Whether a field is an instance, or is JSON that validation would leave unchanged."""
        try:
            return part.is_instance(item) or (
                to_json(validator(part).validate(data := to_json(item))) == data
            )
        except Invalid:
            return False

    def is_instance(value: Any) -> bool:
        if not isinstance(value, cls):
            return False
        if cls is dict:
            return set(required) <= value.keys() <= parts.keys() and all(
                parts[key].is_instance(item) for key, item in value.items()
            )
        # An `InitVar` is a property that the instance does not keep.
        return all(fits(parts[key], getattr(value, key)) for key in parts if hasattr(value, key))

    if cls is dict and all(hint is Any for hint in hints.values()):
        return Shape(schema, Any, is_instance)
    custom = Custom(lambda converter: record_hook(converter, cls, hints, keywords), cls.__name__)
    return Shape(schema, custom, is_instance)


def positions(cls: Any, items: Sequence[Shape], required: int) -> Shape:
    """A tuple or named tuple, in which each position has its own type."""
    schemas = [item.schema for item in items]
    schema: dict[str, Any] = {"type": "array", "minItems": required, "maxItems": len(items)}
    if any(each != schemas[0] for each in schemas):
        schema["prefixItems"] = schemas
    elif schemas:
        schema["items"] = schemas[0]

    def make_hook(converter: "BaseConverter") -> Hook:
        def hook(values: list[Any], _: Any) -> Any:
            built = []
            for index, (item, value) in enumerate(zip(items, values, strict=False)):
                try:
                    built.append(converter.structure(value, item.hint))
                except Exception as error:
                    raise failure_of(error, item.hint, value, index) from None
            return tuple(built) if cls is tuple else cls(*built)

        return hook

    def is_instance(value: Any) -> bool:
        return (
            isinstance(value, cls)
            and len(value) == len(items)
            and all(item.is_instance(each) for item, each in zip(items, value, strict=True))
        )

    return Shape(schema, Custom(make_hook, cls.__name__), is_instance)


def mapping(key: Shape, value: Shape) -> Shape:
    """A dict. Raises `TypeError` unless its keys are written as strings or integers."""
    key = _as_key(key)
    schema = {"type": "object", "additionalProperties": value.schema or True}
    if key.schema not in ({}, {"type": "string"}):
        schema["propertyNames"] = key.schema

    def make_hook(converter: "BaseConverter") -> Hook:
        build_keys = collection_hook(converter, list, key.hint)
        build_values = collection_hook(converter, list, value.hint)

        def hook(data: dict[str, Any], _: Any) -> Any:
            keys, values = list(data), list(data.values())
            try:
                built = dict(zip(build_keys(keys, list), build_values(values, list), strict=True))
            except BuildError as error:
                index, *rest = error.path
                raise BuildError(error.problem, error.cause, [keys[int(index)], *rest]) from None
            if len(built) < len(data):
                raise BuildError(f"expected keys that all differ once read, got {show(keys)}")
            return built

        return hook

    def is_instance(data: Any) -> bool:
        return (
            isinstance(data, dict)
            and all(map(key.is_instance, data))
            and all(map(value.is_instance, data.values()))
        )

    is_plain = key.hint is Any and value.hint is Any
    return Shape(schema, Any if is_plain else Custom(make_hook), is_instance)


def _as_key(shape: Shape) -> Shape:
    schema = shape.schema
    if not schema or all(each.get("type") == "string" for each in schema.get("anyOf", [schema])):
        return shape
    if schema.get("type") != "integer":
        raise TypeError("the keys of a mapping must be written as strings or as integers")

    def make_hook(converter: "BaseConverter") -> Hook:
        to_int = parsed(int, "an integer key").make_hook(converter)
        return lambda text, _: converter.structure(to_int(text, int), shape.hint)

    if "enum" in schema:
        as_text: dict[str, Any] = {"enum": [str(value) for value in schema["enum"]]}
    else:
        as_text = {"pattern": "^(0|-?[1-9][0-9]*)$"}
    return Shape(as_text, Custom(make_hook), shape.is_instance)


def union(members: Sequence[Shape], defs: dict[str, Any]) -> Shape:
    """A value is built as the first member that it matches, and that can be built from it."""

    @functools.cache
    def checker(member: Shape) -> Checker:
        return Checker(document(member, defs))

    def make_hook(converter: "BaseConverter") -> Hook:
        hooks = {member: converter.get_structure_hook(member.hint) for member in members}
        candidates = {cls: _candidates(members, kind) for cls, kind in JSON_TYPES.items()}

        def hook(value: Any, _: Any) -> Any:
            found, failure = candidates[type(value)], None
            for member in found:
                if len(found) == 1 or checker(member).accepts(value):
                    try:
                        return hooks[member](value, member.hint)
                    except Exception as error:
                        failure = failure or failure_of(error, member.hint, value)
            raise failure or BuildError("expected a value that matches a member of the union")

        return hook

    return Shape(
        {"anyOf": [member.schema for member in members]},
        Any if all(member.hint is Any for member in members) else Custom(make_hook),
        lambda value: any(member.is_instance(value) for member in members),
    )


def _candidates(members: Sequence[Shape], kind: str) -> list[Shape]:
    """Return the members that can match JSON of this kind, in the order in which to try them.

    `1` prefers `int` and `1.0` prefers `float`. Members that convert their input come last.
    """
    exact, numeric, converting = [], [], []
    for member in members:
        wanted = member.schema.get("type")
        if member.schema.get("$comment") == ADVISORY:
            converting.append(member)
        elif wanted == kind or type(wanted) is not str:
            exact.append(member)
        elif {wanted, kind} == {"integer", "number"}:
            numeric.append(member)
    return exact + numeric + converting


def reference(name: str, target: Callable[[], Shape]) -> Shape:
    """A type that contains itself. Its schema is in `$defs`, and `target` returns its shape."""
    building = threading.local()

    def make_hook(converter: "BaseConverter") -> Hook:
        # Failures are remembered until the outermost value is done. Otherwise one bad leaf would
        # be tried by every member of a union at every level above it, in exponential time.
        def hook(value: Any, _: Any) -> Any:
            outermost = not hasattr(building, "failures")
            if outermost:
                building.failures = {}
            try:
                if id(value) not in building.failures:
                    hint = target().hint
                    try:
                        return converter.get_structure_hook(hint)(value, hint)
                    except Exception as error:
                        building.failures[id(value)] = value, failure_of(error, hint, value)
                failure = building.failures[id(value)][1]
                raise BuildError(failure.problem, failure.cause, failure.path)
            finally:
                if outermost:
                    del building.failures

        return hook

    return Shape(
        {"$ref": f"#/$defs/{name}"}, Custom(make_hook), lambda value: target().is_instance(value)
    )


def choice(options: Sequence[Any]) -> Shape:
    """A `Literal` or an `Enum`. Raises `TypeError` unless every option has a JSON form."""
    try:
        values = to_json(list(options))
    except Invalid as error:
        raise TypeError(f"the choices {clip(repr(options))} are not all JSON: {error}") from None
    if not values:
        raise TypeError("an enumeration needs at least one member")
    kinds = {JSON_TYPES[type(value)] for value in values}
    schema: dict[str, Any] = {"type": kinds.pop()} if len(kinds) == 1 else {}
    schema["enum"] = values
    by_value = {_identity(value): option for value, option in zip(values, options, strict=True)}
    is_plain = all(option is None or type(option) in (str, bool) for option in options)
    return Shape(
        schema,
        Any if is_plain else Custom.of(lambda value: by_value[_identity(value)]),
        lambda value: any(type(value) is type(each) and value == each for each in options),
    )


def _identity(value: Any) -> Hashable:
    """Return a key that compares as JSON Schema does: 1 equals 1.0, but not true."""
    if type(value) is str:
        return value
    if type(value) is list:
        return tuple(map(_identity, value))
    if type(value) is dict:
        return frozenset((key, _identity(each)) for key, each in value.items())
    return type(value) is bool, value
