"""Reading a Python type: the JSON Schema that describes it, and how its values are built."""

import collections
import contextlib
import enum
import functools
import re
import sys
import types
import typing
from collections import abc
from collections.abc import Callable, Mapping, Sequence
from typing import Annotated, Any, Literal, TypeVar, get_args, get_origin

import typing_extensions
from msgspec import Struct

from . import shapes
from .dialect import ADVISORY, subschemas
from .hints import NO_DEFAULT, Field, fields_of, is_named_tuple, is_record, resolve, substitute
from .json_schema import Checker
from .pydantic_types import PydanticType, is_constraint, is_pydantic
from .scalars import scalar
from .schema import Invalid, Schema, clip
from .shapes import Shape
from .structuring import Builder, Custom
from .values import to_json

_ARRAYS: dict[Any, type] = {
    **dict.fromkeys((list, abc.Sequence, abc.MutableSequence, abc.Collection, abc.Iterable), list),
    **dict.fromkeys((set, abc.Set, abc.MutableSet), set),
    frozenset: frozenset,
    collections.deque: collections.deque,
}
_OBJECTS = (dict, abc.Mapping, abc.MutableMapping)
_MAX_NESTED_CLASSES = 50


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
    reader = TypeReader({})
    return reader.compile(reader.read(hint))


class _Named(Struct, eq=False):
    """A class or alias that has been read, or is being read."""

    hint: Any
    in_union: bool
    shape: Shape = Shape({})  # until it has been read
    reference: Shape | None = None  # set only if it contains itself, and so goes into `$defs`


class TypeReader:
    """Reads the types of one schema. `known` has the names of the scope that uses them."""

    def __init__(self, known: Mapping[str, Any]) -> None:
        self._known = known
        self._defs: dict[str, Any] = {}
        self._open: list[_Named] = []
        self._done: list[_Named] = []
        self._in_union = False  # see `PydanticType`

    def document(self, shape: Shape) -> dict[str, Any]:
        """Return the complete JSON Schema of a shape that this reader has read."""
        return shapes.document(shape, self._defs)

    def compile(self, shape: Shape) -> Schema:
        """Return the validator of a shape that this reader has read."""
        schema = to_json(self.document(shape))
        check, build = Checker(schema).validate, Builder(shape.hint).build
        for each in subschemas(schema):
            if each.get("$comment") == ADVISORY:  # only the checker needs it
                del each["$comment"]
        return Schema(lambda value: build(check(value)), schema, shape.is_instance)

    def read(self, hint: Any) -> Shape:
        """Raises `TypeError` if `hint`, or a type inside it, is not supported."""
        if found := scalar(type(None) if hint is None else hint):
            return found
        origin, arguments = get_origin(hint) or hint, get_args(hint)
        if hint is Any or hint is object:
            return Shape({})
        if origin is Annotated:
            return self._annotated(hint)
        if origin is typing.Union or origin is types.UnionType:
            return self._union(arguments)
        if origin is Literal:
            return shapes.choice(arguments)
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
            if origin is tuple:
                return self._tuple(hint)
            if origin in _ARRAYS and len(arguments) in (0, 1):
                return self._array(origin, *arguments or [Any])
            if origin in _OBJECTS and len(arguments) in (0, 2):
                return shapes.mapping(*map(self.read, arguments or (str, Any)))
            if issubclass(origin, enum.Flag):
                flags = shapes.parsed(lambda bits: origin(int(bits)), f"flags of {origin.__name__}")
                return Shape({"type": "integer", "minimum": 0}, flags, lambda v: type(v) is origin)
            if issubclass(origin, enum.Enum):
                return shapes.choice(list(origin))
            if is_pydantic(origin):
                return self._pydantic(hint)
            if is_record(origin):
                return self._named(hint, self._record)
        raise TypeError(f"{clip(repr(hint))} is not a type that can be read from JSON")

    def read_object(self, cls: type, label: str, fields: Sequence[Field]) -> Shape:
        """Read an object with exactly these fields. Errors call a field a `label`."""
        parts = {field.name: self._field(field, label) for field in fields}
        required = [field.name for field in fields if field.required]
        keywords = {field.name: field.keyword for field in fields if field.keyword}
        return shapes.record(cls, parts, required, keywords, self.compile)

    def read_members(self, hints: Sequence[Any]) -> list[Shape]:
        """Read the members of a union."""
        outer = self._in_union
        self._in_union = outer or sum(map(_may_hold_object, hints)) > 1
        try:
            return [self.read(hint) for hint in hints]
        finally:
            self._in_union = outer

    def _field(self, field: Field, label: str) -> Shape:
        try:
            shape = self.read(field.hint)
        except TypeError as error:
            raise TypeError(f"{label} {field.name!r}: {error}") from error.__cause__
        own = "description" in shape.schema and get_origin(field.hint) is Annotated
        if field.description and not own:
            shape = shape.with_keywords(description=field.description)
        if field.default is not NO_DEFAULT:
            with contextlib.suppress(Invalid):  # a default with no JSON form is not shown
                shape = shape.with_keywords(default=to_json(field.default))
        return shape

    def _annotated(self, hint: Any) -> Shape:
        inner, *notes = get_args(hint)
        if any(type(note).__module__ == "msgspec" for note in notes):
            raise TypeError(f"the msgspec constraints of {hint!r} would not be enforced")
        shape = self._pydantic(hint) if any(map(is_constraint, notes)) else self.read(inner)
        texts = [note for note in notes if isinstance(note, str)]
        texts += [note.documentation for note in notes if isinstance(note, typing_extensions.Doc)]
        return shape.with_keywords(description=texts[-1]) if texts else shape

    def _union(self, hints: Sequence[Any]) -> Shape:
        return shapes.union(self.read_members(hints), self._defs)

    def _pydantic(self, hint: Any) -> Shape:
        read = PydanticType(hint, in_union=self._in_union)
        schema = read.describe(self._defs, self._reserve)
        return Shape(schema, Custom.of(read.build), read.is_instance)

    def _array(self, declared: type, item: Any) -> Shape:
        cls = _ARRAYS.get(declared, declared)
        if cls in (set, frozenset) and (get_origin(item) or item).__hash__ is None:
            raise TypeError(f"a set cannot hold {item!r}, which is not hashable")
        return shapes.array(declared, cls, self.read(item))

    def _tuple(self, hint: Any) -> Shape:
        arguments = (Any, ...) if hint in (tuple, typing.Tuple) else get_args(hint)  # noqa: UP006
        if arguments[1:] == (...,):
            return self._array(tuple, arguments[0])
        return shapes.positions(tuple, list(map(self.read, arguments)), len(arguments))

    def _named(self, hint: Any, read: Callable[[Any], Shape]) -> Shape:
        """Read a class or alias once. If it occurs inside itself, refer to it by name."""
        for named in (*self._done, *self._open):
            if named.hint == hint and named.in_union == self._in_union:
                if named in self._open and named.reference is None:
                    target = functools.partial(getattr, named, "shape")
                    named.reference = shapes.reference(self._reserve(hint.__name__), target)
                return named.reference or named.shape
        if len(self._open) >= _MAX_NESTED_CLASSES:
            raise TypeError(f"classes are nested more than {_MAX_NESTED_CLASSES} deep")
        self._open.append(named := _Named(hint, self._in_union))
        named.shape = read(hint)
        self._done.append(self._open.pop())
        if named.reference:
            self._defs[named.reference.schema["$ref"].rpartition("/")[2]] = named.shape.schema
        return named.reference or named.shape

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
        label = f"{cls.__name__} field"
        around = {named.hint.__name__: get_origin(named.hint) or named.hint for named in self._open}
        fields = list(fields_of(hint, {**self._known, **around}))
        if is_named_tuple(cls):
            items = [self._field(field, label).with_keywords(title=field.name) for field in fields]
            required = sum(field.required for field in fields)
            return shapes.positions(cls, items, required)
        return self.read_object(dict if typing_extensions.is_typeddict(cls) else cls, label, fields)


def _may_hold_object(hint: Any) -> bool:
    if get_origin(hint) is Annotated:
        return _may_hold_object(get_args(hint)[0])
    is_enum = isinstance(hint, type) and issubclass(hint, enum.Enum)
    return not (is_enum or get_origin(hint) is Literal or scalar(hint))
