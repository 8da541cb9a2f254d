"""Reading a Python type: the JSON Schema that describes it, and the target that builds it."""

import collections
import enum
import functools
import re
import sys
import types
import typing
from collections import abc
from collections.abc import Iterable, Mapping
from typing import Annotated, Any, Literal, TypeVar, get_args, get_origin

import attrs
import typing_extensions

from .._core.jsontext import dumps, encode
from . import builders
from .builders import Build, Misfit, Step, builder
from .dialect import subschemas
from .hints import NO_DEFAULT, Field, fields_of, is_named_tuple, is_record, resolve, substitute
from .json_schema import Checker
from .scalars import scalar
from .schema import Invalid, Schema, clip, reason, show
from .values import is_pydantic, to_json

_ARRAYS: dict[Any, Any] = {
    **dict.fromkeys((list, abc.Sequence, abc.MutableSequence, abc.Collection, abc.Iterable), list),
    **dict.fromkeys((set, abc.Set, abc.MutableSet), set),
    frozenset: frozenset,
    collections.deque: collections.deque,
}
_OBJECTS = (dict, abc.Mapping, abc.MutableMapping)
_JSON_TYPES = {
    str: "string", bool: "boolean", int: "integer", float: "number", type(None): "null",
    list: "array", dict: "object",
}  # fmt: skip


@attrs.frozen
class Shape:
    schema: dict[str, Any]
    target: Any = Any  # see `builders`

    def noting(self, **keywords: Any) -> "Shape":
        return Shape(self.schema | keywords, self.target)


def is_supported_class(cls: Any) -> bool:
    """Whether `cls` is a kind of class that `compile_type` reads."""
    return isinstance(cls, type) and (
        cls in (object, Any, tuple, *_ARRAYS, *_OBJECTS)
        or issubclass(cls, enum.Enum)
        or is_record(cls)
        or is_pydantic(cls)
        or scalar(cls) is not None
    )


def compile_type(hint: Any) -> Schema:
    """Raises `TypeError` if `hint`, or a type inside it, is not supported."""
    reader = TypeReader()
    shape = reader.read(hint)
    schema = reader.document(shape)
    check = Checker(to_json(schema)).validate
    build = builders.reporting(builder(shape.target))
    return Schema(lambda value: build(check(value)), schema)


class TypeReader:
    """Reads the types of one schema. Only a type that contains itself goes into `$defs`."""

    def __init__(self, known: Mapping[str, Any] = types.MappingProxyType({})) -> None:
        self._known = known  # names from the scope that uses the types
        self._defs: dict[str, Any] = {}
        self._open: list[_Named] = []
        self._done: list[_Named] = []

    def document(self, shape: Shape) -> dict[str, Any]:
        """The whole schema. Providers want no `$ref` at its root."""
        schema = dict(shape.schema)
        if "$ref" in schema:
            schema = self._defs[schema.pop("$ref").rpartition("/")[2]] | schema
        document: dict[str, Any] = to_json(schema | {"$defs": self._defs} if self._defs else schema)
        return document

    def read(self, hint: Any) -> Shape:
        """Raises `TypeError` if `hint`, or a type inside it, is not supported."""
        origin, arguments = get_origin(hint) or hint, get_args(hint)
        if found := scalar(type(None) if hint is None else hint):
            return Shape(*found)
        if hint is Any or hint is object:
            return Shape({})
        if origin is Annotated:
            return self._annotated(hint)
        if origin is typing.Union or origin is types.UnionType:
            return self._union(arguments)
        if origin is Literal:
            return _choice(arguments)
        if isinstance(hint, TypeVar):
            constraints = hint.__constraints__
            return self._union(constraints) if constraints else self.read(hint.__bound__ or Any)
        if isinstance(hint, typing.NewType):
            return self.read(hint.__supertype__)
        if hint is typing.LiteralString:
            return self.read(str)
        if type(origin).__name__ == "TypeAliasType":
            return self._named(hint, self._alias)
        if isinstance(origin, type):
            if issubclass(origin, enum.Enum):
                return _enumeration(origin)
            if is_pydantic(origin):
                return self._pydantic(hint)
            if is_record(origin):
                return self._named(hint, self._record)
            if origin is tuple:
                return self._tuple(hint)
            if origin in _ARRAYS:
                return self._array(_ARRAYS[origin], *arguments or [Any])
            if origin in _OBJECTS:
                return self._mapping(*arguments or [str, Any])
        raise TypeError(f"{clip(repr(hint))} is not a type that can be read from JSON")

    def read_object(self, fields: Iterable[Field], label: str) -> Shape:
        """An object with just these properties. Its target is a `Step` that builds a dict."""
        shapes, required = {}, []
        for field in fields:
            try:
                shape = self.read(field.hint)
            except TypeError as error:
                raise TypeError(f"{label} {field.name!r}: {error}") from error.__cause__
            if field.description and "description" not in shape.schema:
                shape = shape.noting(description=field.description)
            if field.default is not NO_DEFAULT:
                shape = _with_default(shape, field.default)
            if field.required:
                required.append(field.name)
            shapes[field.name] = shape
        schema = {
            "type": "object",
            "properties": {name: shape.schema for name, shape in shapes.items()},
            "required": required,
            "additionalProperties": False,
        }
        targets = {name: shape.target for name, shape in shapes.items()}
        return Shape(schema, Step(builders.properties(targets)))

    def _annotated(self, hint: Any) -> Shape:
        inner, *notes = get_args(hint)
        libraries = {type(note).__module__.partition(".")[0] for note in notes}
        constrained = not libraries.isdisjoint(("pydantic", "annotated_types"))
        shape = self._pydantic(hint) if constrained else self.read(inner)
        texts = [note for note in notes if isinstance(note, str)]
        texts += [note.documentation for note in notes if isinstance(note, typing_extensions.Doc)]
        return shape.noting(description=texts[-1]) if texts else shape

    def _array(self, cls: Any, item_hint: Any) -> Shape:
        item = self.read(item_hint)
        schema: dict[str, Any] = {"type": "array", "items": item.schema}
        if cls in (set, frozenset):
            if getattr(get_origin(item_hint) or item_hint, "__hash__", True) is None:
                raise TypeError(f"a set cannot hold {item_hint!r}, which is not hashable")
            schema["uniqueItems"] = True
        return Shape(schema, Any if cls is list and item.target is Any else cls[item.target])

    def _tuple(self, hint: Any) -> Shape:
        arguments = (Any, ...) if hint in (tuple, typing.Tuple) else get_args(hint)  # noqa: UP006
        if arguments[1:] == (...,):
            item = self.read(arguments[0])
            target = types.GenericAlias(tuple, (item.target, ...))
            return Shape({"type": "array", "items": item.schema}, target)
        items = [self.read(each) for each in arguments]
        targets = tuple(item.target for item in items)
        return Shape(
            _positions([item.schema for item in items], len(items)),
            types.GenericAlias(tuple, targets) if items else Step(tuple),
        )

    def _mapping(self, key_hint: Any, value_hint: Any) -> Shape:
        key, value = _as_key(self.read(key_hint), key_hint), self.read(value_hint)
        schema = {"type": "object", "additionalProperties": value.schema or True}
        if key.schema not in ({}, {"type": "string"}):
            schema["propertyNames"] = key.schema
        if key.target is Any and value.target is Any:
            return Shape(schema)
        build = builder(types.GenericAlias(dict, (key.target, value.target)))

        def without_loss(data: dict[str, Any]) -> Any:
            if len(built := build(data)) < len(data):
                raise Misfit(f"expected keys that all differ, got {show(list(data))}", [], None)
            return built

        return Shape(schema, Step(without_loss))

    def _union(self, hints: Iterable[Any]) -> Shape:
        shapes = [self.read(hint) for hint in hints]
        schema = {"anyOf": [shape.schema for shape in shapes]}
        if all(shape.target is Any for shape in shapes):
            return Shape(schema)

        @functools.cache
        def candidates(kind: str) -> list[tuple[Shape, Build]]:
            kinds = {kind, "integer", "number"} if kind in ("integer", "number") else {kind}
            found = [shape for shape in shapes if shape.schema.get("type", kind) in kinds]
            # Of int and float, the one that the number was written as comes first.
            found.sort(key=lambda shape: shape.schema.get("type", kind) != kind)
            return [(shape, builder(shape.target)) for shape in found]

        checkers: dict[int, Checker] = {}

        def matches(shape: Shape, value: Any) -> bool:
            if id(shape) not in checkers:
                checkers[id(shape)] = Checker(self.document(shape))
            return checkers[id(shape)].accepts(value)

        def members(value: Any) -> list[Build]:
            found = candidates(_JSON_TYPES[type(value)])
            return [build for shape, build in found if len(found) == 1 or matches(shape, value)]

        return Shape(schema, builders.first_fit(members))

    def _named(self, hint: Any, read: abc.Callable[[Any], Shape]) -> Shape:
        """Read a class or alias once. If it turns up inside itself, refer to it by name."""
        for named in self._done:
            if named.hint == hint:
                return named.shape
        for named in self._open:
            if named.hint == hint:
                named.name = named.name or self._reserve(hint.__name__)
                return Shape({"$ref": f"#/$defs/{named.name}"}, Step(named.build))
        if len(self._open) >= 50:
            raise TypeError(f"{hint.__name__} nests types more than 50 levels deep")
        self._open.append(named := _Named(hint))
        named.shape = read(hint)
        self._done.append(self._open.pop())
        named.built_by = builder(named.shape.target)
        if named.name:
            self._defs[named.name] = named.shape.schema
            named.shape = Shape({"$ref": f"#/$defs/{named.name}"}, named.shape.target)
        return named.shape

    def _reserve(self, name: str) -> str:
        name = re.sub(r"\W", "_", name, flags=re.ASCII)
        while name in self._defs:
            name += "_"
        self._defs[name] = {}
        return name

    def _alias(self, hint: Any) -> Shape:
        alias = get_origin(hint) or hint
        module = getattr(sys.modules.get(alias.__module__), "__dict__", {})
        try:
            value = resolve(alias.__value__, module, {**self._known, alias.__name__: alias})
        except Exception as error:
            raise TypeError(f"cannot resolve the alias {alias.__name__}: {error}") from error
        arguments = dict(zip(alias.__type_params__, get_args(hint), strict=False))
        return self.read(substitute(value, arguments))

    def _record(self, hint: Any) -> Shape:
        cls = get_origin(hint) or hint
        around = {named.hint.__name__: get_origin(named.hint) or named.hint for named in self._open}
        fields = list(fields_of(hint, {**self._known, **around}))
        shape = self.read_object(fields, f"{cls.__name__} field")
        if typing_extensions.is_typeddict(cls):
            return shape
        schema, by_name = shape.schema, builder(shape.target)
        keywords = {field.name: field.keyword or field.name for field in fields}
        if not is_named_tuple(cls):
            return Shape(schema, builders.instance(cls, by_name, keywords))

        def by_position(items: list[Any]) -> Any:
            try:
                return by_name(dict(zip(keywords, items, strict=False)))
            except Misfit as misfit:
                misfit.path[0] = cls._fields.index(misfit.path[0])
                raise

        items = [{"title": name} | each for name, each in schema["properties"].items()]
        schema = _positions(items, len(schema["required"]))
        return Shape(schema, builders.instance(cls, by_position, keywords))

    def _pydantic(self, hint: Any) -> Shape:
        try:
            import pydantic
        except ImportError:
            raise TypeError(f"the constraints of {hint!r} need pydantic, to be enforced") from None
        try:
            adapter = pydantic.TypeAdapter(hint)
            schema = adapter.json_schema()
        except Exception as error:
            raise TypeError(f"pydantic cannot describe {hint!r}: {reason(error)}") from error
        names = {name: self._reserve(name) for name in schema.get("$defs", ())}
        for each in subschemas(schema):
            each.pop("discriminator", None)  # an OpenAPI note, which repeats the old names
            if (name := each.get("$ref", "").removeprefix("#/$defs/")) in names:
                each["$ref"] = f"#/$defs/{names[name]}"
        self._defs |= {names[name]: each for name, each in schema.pop("$defs", {}).items()}

        def build(value: Any) -> Any:
            try:
                return adapter.validate_json(encode(value))
            except pydantic.ValidationError as error:
                first = error.errors()[0]
                complaint = f"{clip(first['msg'], 1000)}, got {clip(repr(first['input']))}"
                raise Misfit(complaint, list(first["loc"]), error) from None
            except Exception as error:
                raise Misfit(reason(error), [], error) from None

        return Shape(schema, Step(build))


@attrs.define
class _Named:
    hint: Any
    name: str | None = None
    shape: Shape = attrs.field(init=False)
    built_by: Build = attrs.field(init=False)

    def build(self, value: Any) -> Any:
        return self.built_by(value)


def _with_default(shape: Shape, default: object) -> Shape:
    try:
        return shape.noting(default=to_json(default))
    except Invalid:
        return shape  # a sentinel, say: it applies, but cannot be shown


def _positions(items: list[dict[str, Any]], required: int) -> dict[str, Any]:
    schema = {"type": "array", "minItems": required, "maxItems": len(items)}
    return schema | {"prefixItems": items} if items else schema


def _enumeration(cls: type[enum.Enum]) -> Shape:
    if issubclass(cls, enum.Flag):
        return Shape({"type": "integer"}, builders.parsed(lambda n: cls(int(n)), cls.__name__))
    return _choice(list(cls))


def _choice(options: abc.Sequence[Any]) -> Shape:
    try:
        values = to_json(list(options))
    except Invalid as error:
        raise TypeError(f"the choices {clip(repr(options))} are not all JSON: {error}") from None
    if not values:
        raise TypeError("an enumeration needs at least one member")
    kinds = {_JSON_TYPES[type(value)] for value in values}
    schema: dict[str, Any] = {"type": kinds.pop()} if len(kinds) == 1 else {}
    schema["enum"] = values
    if all(option is None or type(option) in (str, bool) for option in options):
        return Shape(schema)
    by_value = {_identity(value): option for value, option in zip(values, options, strict=True)}
    return Shape(schema, Step(lambda value: by_value[_identity(value)]))


def _identity(value: Any) -> abc.Hashable:
    """A key that is equal just when JSON Schema holds two values equal: 1 and 1.0, not true."""
    if type(value) is list:
        return tuple(map(_identity, value))
    if type(value) is dict:
        return frozenset((key, _identity(each)) for key, each in value.items())
    return type(value) is bool, value


def _as_key(shape: Shape, hint: Any) -> Shape:
    """The shape of a mapping's keys, which JSON writes as strings."""
    schema = shape.schema
    members = schema.get("anyOf", [schema])
    if not schema or all(each.get("type") == "string" for each in members):
        return shape
    if schema.get("type") != "integer":
        raise TypeError(f"{hint!r} cannot be the key of a JSON object")
    build = builder(shape.target)
    target = builders.parsed(lambda text: build(int(text)), "an integer key")
    if "enum" in schema:
        return Shape({"enum": [dumps(value) for value in schema["enum"]]}, target)
    return Shape({"pattern": "^(0|-?[1-9][0-9]*)$"}, target)
