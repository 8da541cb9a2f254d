"""Resolving annotations, and listing the fields of a class."""

import dataclasses
import functools
import inspect
import sys
import types
import typing
from collections import ChainMap
from collections.abc import Iterator, Mapping
from typing import Annotated, Any, TypeVar, get_args, get_origin

import attrs
import typing_extensions
from msgspec import Struct

NO_DEFAULT: Any = inspect.Parameter.empty

_QUALIFIERS = (typing.Required, typing.NotRequired, typing_extensions.ReadOnly, typing.Final)


class Field(Struct, frozen=True, eq=False):
    """A parameter of a function, or a field of a class."""

    name: str
    hint: Any
    required: bool
    default: Any = NO_DEFAULT
    description: str | None = None
    keyword: str | None = None  # its name in the class's __init__, if that is not `name`


def resolve(hint: Any, module: dict[str, Any], local: Mapping[str, Any]) -> Any:
    """Evaluate the strings in `hint`. Raises what evaluating them raises, usually `NameError`."""
    if isinstance(hint, str):
        hint = eval(_compiled(hint), module, local)  # as typing would, in a fraction of the time
    if not _is_postponed(hint):
        return hint
    holder = types.SimpleNamespace(__annotations__={"hint": hint})
    # With locals that are not the globals, typing does not reuse another module's answer.
    return typing.get_type_hints(holder, module, ChainMap({}, local), include_extras=True)["hint"]  # type: ignore[arg-type]


@functools.lru_cache(1024)
def _compiled(hint: str) -> types.CodeType:
    """Most hints are the same few words. The cache holds no types, so it keeps none alive."""
    return compile(hint, "<hint>", "eval")


def _is_postponed(hint: Any) -> bool:
    """Whether there is a string in `hint`."""
    if type(hint) is type:
        return False
    if isinstance(hint, str | typing.ForwardRef):
        return True
    return get_origin(hint) is not typing.Literal and any(
        map(_is_postponed, getattr(hint, "__args__", ()))
    )


def enclosing_names(definition: Any) -> dict[str, Any]:
    """Return the locals of the functions around a definition that are still running."""
    names = {each.__name__: each for each in getattr(definition, "__type_params__", ())}
    scope = getattr(definition, "__qualname__", "").rpartition(".")[0]
    frame: types.FrameType | None = sys._getframe() if scope else None
    while frame is not None:
        name = frame.f_code.co_qualname
        if frame.f_globals.get("__name__") == definition.__module__ and (
            scope == name or scope.startswith(f"{name}.<locals>")
        ):
            names = {**frame.f_locals, **names}
        frame = frame.f_back
    return names


def is_named_tuple(cls: object) -> bool:
    return isinstance(cls, type) and issubclass(cls, tuple) and hasattr(cls, "_fields")


def is_record(cls: object) -> bool:
    """Whether `fields_of` knows this kind of class."""
    return isinstance(cls, type) and (
        attrs.has(cls)
        or dataclasses.is_dataclass(cls)
        or typing_extensions.is_typeddict(cls)
        or is_named_tuple(cls)
    )


def fields_of(hint: Any, known: Mapping[str, Any]) -> Iterator[Field]:
    """Yield the fields that the constructor of a record class takes, with their hints resolved.

    `known` has names to try when the class's own scopes lack one. Raises `TypeError` for a hint
    that cannot be resolved.
    """
    cls = get_origin(hint) or hint
    arguments = dict(_type_arguments(hint)) if hasattr(cls, "__orig_bases__") else {}
    scopes: dict[type, tuple[dict[str, Any], Mapping[str, Any]]] = {}
    for field in _declared_fields(cls):
        resolved = field.hint
        if _is_postponed(resolved):
            if (owner := _owner(cls, field.name)) not in scopes:
                scopes[owner] = _scope(owner, cls, known)
            try:
                resolved = resolve(resolved, *scopes[owner])
            except Exception as error:
                raise TypeError(
                    f"cannot resolve the hint of {cls.__name__}.{field.name}: {error}"
                ) from error
        if isinstance(resolved, dataclasses.InitVar):
            resolved = resolved.type
        resolved, required = _unqualified(resolved, field.required)
        if arguments:
            resolved = substitute(resolved, arguments.get(_owner(cls, field.name), {}))
        if resolved is field.hint:
            yield field
        else:
            yield Field(field.name, resolved, required, field.default, keyword=field.keyword)


def _owner(cls: type, name: str) -> type:
    """Return the class, or the base class, that declares a field."""
    return next((each for each in cls.__mro__ if name in inspect.get_annotations(each)), cls)


def _scope(
    owner: type, cls: type, known: Mapping[str, Any]
) -> tuple[dict[str, Any], Mapping[str, Any]]:
    """Return the globals and locals for the hints that were written in the body of `owner`."""
    module = getattr(sys.modules.get(owner.__module__), "__dict__", {})
    fields = inspect.get_annotations(cls)
    nested = {
        name: each
        for name, each in vars(owner).items()
        if not (name in fields or name.startswith("__"))
        and (isinstance(each, type) or get_origin(each) is not None)
    }
    return module, ChainMap(nested, {owner.__name__: owner}, enclosing_names(owner), module, known)  # type: ignore[arg-type]


def _declared_fields(cls: Any) -> Iterator[Field]:
    if attrs.has(cls):
        for a in attrs.fields(cls):
            if a.init:
                required = a.default is attrs.NOTHING
                constant = not required and not isinstance(a.default, attrs.Factory)  # type: ignore[arg-type]
                default = a.default if constant else NO_DEFAULT
                yield Field(a.name, a.type or Any, required, default, keyword=a.alias)
    elif dataclasses.is_dataclass(cls):
        real = dataclasses.fields(cls)
        for f in cls.__dataclass_fields__.values():  # unlike fields(), this has each InitVar
            if f.init and (f in real or f.name in inspect.signature(cls).parameters):  # type: ignore[arg-type]
                default = NO_DEFAULT if f.default is dataclasses.MISSING else f.default
                required = default is NO_DEFAULT and f.default_factory is dataclasses.MISSING
                yield Field(f.name, f.type, required, default)
    elif is_named_tuple(cls):
        hints = ChainMap(*map(inspect.get_annotations, cls.__mro__))
        for name in cls._fields:
            default = cls._field_defaults.get(name, NO_DEFAULT)
            yield Field(name, hints.get(name, Any), default is NO_DEFAULT, default)
    else:
        for name, hint in cls.__annotations__.items():
            yield Field(name, hint, name in cls.__required_keys__)


def _unqualified(hint: Any, required: bool) -> tuple[Any, bool]:
    """Remove qualifiers such as `NotRequired`, which TypedDict misses in postponed hints."""
    origin = None if type(hint) is type else get_origin(hint)
    if origin is Annotated:
        inner, required = _unqualified(hint.__origin__, required)
        return Annotated[(inner, *hint.__metadata__)], required
    if origin in _QUALIFIERS:
        required = origin is typing.Required or (required and origin is not typing.NotRequired)
        return _unqualified(get_args(hint)[0], required)
    return hint, required


def _type_arguments(hint: Any) -> Iterator[tuple[type, dict[Any, Any]]]:
    """Yield the values of the type variables of a class, and of each of its generic bases."""
    cls = get_origin(hint) or hint
    own = dict(zip(getattr(cls, "__parameters__", ()), get_args(hint), strict=False))
    for base in vars(cls).get("__orig_bases__", cls.__bases__):
        if is_record(get_origin(base) or base):
            for ancestor, inherited in _type_arguments(substitute(base, own)):
                yield ancestor, inherited
                if typing_extensions.is_typeddict(cls):  # it declares its bases' fields again
                    own = inherited | own
    yield cls, own


def substitute(hint: Any, arguments: Mapping[Any, Any]) -> Any:
    """Replace the type variables in `hint` with their values."""
    if isinstance(hint, TypeVar):
        return arguments.get(hint, hint)
    if arguments and get_origin(hint) and (variables := getattr(hint, "__parameters__", ())):
        return hint[tuple(arguments.get(each, each) for each in variables)]
    return hint
