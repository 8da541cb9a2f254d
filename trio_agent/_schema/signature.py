"""Reading a tool out of a Python callable: its name, its docstring and its type hints."""

import ast
import contextlib
import functools
import inspect
import sys
import types
import typing
from collections.abc import Callable, Mapping
from inspect import Parameter
from typing import Annotated, Any, get_args, get_origin

from msgspec import Struct

from .docstrings import split_docstring
from .hints import Field, enclosing_names, resolve
from .python_types import TypeReader
from .structuring import Builder


class Signature(Struct, frozen=True, eq=False):
    """What a callable takes, and how to call it."""

    name: str | None
    """The callable's name. A lambda has none."""

    description: str
    """The docstring, without its parameter sections."""

    parameters: dict[str, Any]
    """The JSON Schema of the arguments. It shares parts with other schemas: do not change it."""

    build: Callable[[dict[str, Any]], dict[str, Any]]
    """Turns JSON that has passed `parameters` into arguments, with defaults. Raises `Invalid`."""

    call: Callable[[dict[str, Any], Any], Any]
    """Calls the callable, given what `build` returned and the context."""

    takes_context: bool
    """Whether any parameter receives the context."""


def read_signature(fn: Callable[..., Any], is_context: Callable[[Any], bool]) -> Signature:
    """Read `fn`. Parameters whose hint satisfies `is_context` get the context, and are hidden.

    Raises `TypeError`, naming the parameter, for a hint that is unresolvable or unsupported.
    """
    try:
        signature = inspect.signature(fn)
    except ValueError as error:
        raise TypeError(f"cannot read the parameters of {fn!r}: {error}") from None
    origin = _Origin.of(fn)
    description, described = split_docstring(origin.docstring)

    fields, contexts = [], []
    for name, parameter in signature.parameters.items():
        if name in origin.bound:
            continue
        if parameter.kind in (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD):
            continue  # the model is offered named parameters only
        hint = _hint(parameter, origin, is_context)
        if _wants_context(hint, is_context):
            contexts.append(name)
            continue
        default = parameter.default
        if type(default).__module__ == "pydantic.fields":
            raise TypeError(
                f"parameter {name!r}: put Field(...) in Annotated[...], not in the default"
            )
        fields.append(Field(name, hint, default is Parameter.empty, default, described.get(name)))

    reader = TypeReader(origin.names)
    defaults = {field.name: field.default for field in fields if not field.required}
    shape = reader.read_object(dict, "parameter", fields)
    build = Builder(shape.hint).build
    positional = [p.name for p in signature.parameters.values() if p.kind is p.POSITIONAL_ONLY]

    def call(input: dict[str, Any], context: Any) -> Any:
        if not (contexts or positional):
            return fn(**input)
        keywords = input | dict.fromkeys(contexts, context)
        return fn(*[keywords.pop(name) for name in positional], **keywords)

    return Signature(
        origin.name,
        description,
        reader.document(shape),
        lambda input: defaults | build(input),
        call,
        bool(contexts),
    )


class _Origin(Struct, frozen=True, eq=False):
    """The function behind a callable's wrappers: its name, its docstring and its scopes."""

    name: str | None
    docstring: str | None
    bound: frozenset[str]  # keywords that a partial has fixed, which the model may not replace
    module: dict[str, Any]
    names: Mapping[str, Any]

    @classmethod
    def of(cls, fn: Any) -> "_Origin":
        name = docstring = None
        bound: set[str] = set()
        owner: dict[str, Any] = {}
        while True:
            name = name or getattr(fn, "__name__", None)
            if not isinstance(fn, functools.partial) or "__doc__" in vars(fn):
                docstring = docstring or _docstring(fn)
            if isinstance(fn, functools.partial):
                bound.update(fn.keywords)
                fn = fn.func
            elif inspect.ismethod(fn):
                owner = _nested_classes(fn.__self__)
                fn = fn.__func__
            elif hasattr(fn, "__wrapped__"):
                fn = fn.__wrapped__
            elif isinstance(fn, type) and inspect.isfunction(fn.__init__):  # type: ignore[misc]
                fn = fn.__init__  # type: ignore[misc]
            elif inspect.isfunction(type(fn).__call__):
                name = name or type(fn).__name__
                docstring = type(fn).__call__.__doc__ or docstring
                fn = fn.__call__
            else:
                break
        home = sys.modules.get(getattr(fn, "__module__", None) or "")
        module = getattr(fn, "__globals__", None) or getattr(home, "__dict__", {})
        names = enclosing_names(fn) | _closure(fn) | owner
        return cls(None if name == "<lambda>" else name, docstring, frozenset(bound), module, names)


def _docstring(fn: Any) -> str | None:
    own: str | None = fn.__doc__
    return inspect.getdoc(fn) if own is None and inspect.ismethod(fn) else own


def _nested_classes(instance: object) -> dict[str, Any]:
    cls = instance if isinstance(instance, type) else type(instance)
    members = (item for base in reversed(cls.__mro__) for item in vars(base).items())
    return {name: member for name, member in members if isinstance(member, type)}


def _closure(fn: Any) -> dict[str, Any]:
    names = {}
    if inspect.isfunction(fn):
        for name, cell in zip(fn.__code__.co_freevars, fn.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):  # not assigned yet
                names[name] = cell.cell_contents
    return names


def _hint(parameter: Parameter, origin: _Origin, is_context: Callable[[Any], bool]) -> Any:
    annotation = parameter.annotation
    if annotation is Parameter.empty:
        return Any
    try:
        return resolve(annotation, origin.module, origin.names)
    except Exception as error:
        # A context's type arguments are for type checkers, and need not exist at run time.
        with contextlib.suppress(Exception):
            if _wants_context(hint := _without_arguments(annotation, origin), is_context):
                return hint
        raise TypeError(
            f"parameter {parameter.name!r}: cannot resolve the hint {annotation!r}: {error}"
        ) from error


def _without_arguments(annotation: Any, origin: _Origin) -> Any:
    """Resolve `annotation` with `Any` for the arguments of every generic class."""
    if isinstance(annotation, typing.ForwardRef):
        annotation = annotation.__forward_arg__
    if get_origin(annotation) is Annotated:
        return _without_arguments(get_args(annotation)[0], origin)
    if not isinstance(annotation, str):
        return annotation

    def evaluate(node: ast.expr) -> Any:
        match node:
            case ast.Constant(str(text)):
                return _without_arguments(text, origin)
            case ast.BinOp(left, ast.BitOr(), right):
                return typing.Union[evaluate(left), evaluate(right)]  # noqa: UP007
            case ast.Subscript(value, inside):
                generic = eval(ast.unparse(value), origin.module, dict(origin.names))
                parts = inside.elts if isinstance(inside, ast.Tuple) else [inside]
                if generic is typing.Union:
                    return generic[tuple(map(evaluate, parts))]
                return evaluate(parts[0]) if generic in (typing.Optional, Annotated) else generic
        return resolve(ast.unparse(node), origin.module, origin.names)

    return evaluate(ast.parse(annotation, mode="eval").body)


def _wants_context(hint: Any, is_context: Callable[[Any], bool]) -> bool:
    origin, arguments = get_origin(hint), get_args(hint)
    if origin is Annotated:
        return _wants_context(arguments[0], is_context)
    if origin is typing.Union or origin is types.UnionType:
        members = (each for each in arguments if each is not type(None))
        return all(_wants_context(each, is_context) for each in members)
    if type(origin or hint).__name__ == "TypeAliasType":
        with contextlib.suppress(NameError, RecursionError):  # reading the type reports these
            return _wants_context((origin or hint).__value__, is_context)
    return is_context(hint)
