"""An agent's answer that is one of several classes, which the model chooses by name.

The model is asked for `{"result": {"kind": "Flight", "data": {...}}}`. The outer object is there
because providers enforce a schema only if its root is an object, and not a union.
"""

import re
import types
import typing
from collections.abc import Iterator, Sequence
from typing import Annotated, Any, get_args, get_origin

from msgspec import UNSET

from .python_types import TypeReader
from .schema import Invalid, Schema, clip, show
from .shapes import Shape


class NamedUnion(Schema):
    """A compiled union, whose answers come in a wrapper that names the member."""

    __slots__ = ()

    @staticmethod
    def member_in(answer: Any) -> Any:
        """The JSON inside a wrapper, which may be incomplete. `UNSET` if it has none yet."""
        if isinstance(answer, dict) and answer.keys() <= {"result"}:
            inner = answer.get("result", {})
            if isinstance(inner, dict) and inner.keys() <= {"kind", "data"}:
                return inner.get("data", UNSET)
        return answer


def compile_named_union(hint: Any) -> Schema | None:
    """Compile `hint`, or return `None` unless it is a union of two or more structured types.

    Raises `TypeError` if a member is not supported.
    """
    hints = list(_members(hint))
    if len(hints) < 2:
        return None
    reader = TypeReader({})
    shapes = reader.read_members(hints)
    if sum(not shape.is_scalar for shape in shapes) < 2:
        return None
    members: dict[str, Shape] = {}
    for member, shape in zip(hints, shapes, strict=True):
        name = _name(member)
        while name in members:
            name += "_"
        members[name] = shape
    choices = [
        _object(kind={"type": "string", "const": n}, data=members[n].schema) for n in members
    ]
    shown = reader.compile(Shape(_object(result={"anyOf": choices}))).json_schema
    schemas = {name: reader.compile(shape) for name, shape in members.items()}

    def validate(value: Any) -> Any:
        match value:
            case {"result": {"kind": str(name), "data": data, **inner}, **outer} if (
                name in schemas and not inner and not outer
            ):
                try:
                    return schemas[name].validate(data)
                except Invalid as error:
                    raise Invalid(f"$.result.data{str(error)[1:]}") from error.__cause__
        return _validate_unnamed(schemas, value)

    return NamedUnion(validate, shown, lambda value: any(s.is_instance(value) for s in shapes))


def _validate_unnamed(schemas: dict[str, Schema], value: Any) -> Any:
    """Accept an answer that names no member if it fits exactly one."""
    fits, faults = {}, []
    for name, schema in schemas.items():
        try:
            fits[name] = schema.validate(value)
        except Invalid as error:
            faults.append(f"As {name}, {clip(str(error), 400)}")
    if len(fits) == 1:
        return next(iter(fits.values()))
    problem = f"This answer could be {' or '.join(fits)}" if fits else ". ".join(faults)
    raise Invalid(
        '$: expected {"result": {"kind": KIND, "data": ...}}, where KIND is one of '
        f"{show(list(schemas), 1000)}. {clip(problem, 2000)}"
    )


def _members(hint: Any, aliases: Sequence[Any] = ()) -> Iterator[Any]:
    """Yield the members of a union, looking through descriptions and type aliases."""
    origin, arguments = get_origin(hint), get_args(hint)
    if origin is typing.Union or origin is types.UnionType:
        for member in arguments:
            yield from _members(member, aliases)
        return
    inside = []
    if origin is Annotated and all(isinstance(note, str) for note in arguments[1:]):
        inside = list(_members(arguments[0], aliases))
    elif type(hint).__name__ == "TypeAliasType" and hint not in aliases:
        inside = list(_members(hint.__value__, [*aliases, hint]))
    yield from inside if len(inside) > 1 else [hint]


def _name(hint: Any) -> str:
    """Return a type's name as it is written in code, such as `Flight` or `list[Flight]`."""
    if get_origin(hint) is Annotated:
        return _name(get_args(hint)[0])
    if hint is type(None):
        return "None"
    if not get_args(hint) and hasattr(hint, "__name__"):
        return str(hint.__name__)
    return re.sub(r"[\w<>]+\.", "", repr(hint))


def _object(**properties: dict[str, Any]) -> dict[str, Any]:
    return {
        "type": "object",
        "properties": properties,
        "required": list(properties),
        "additionalProperties": False,
    }
