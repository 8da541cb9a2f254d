"""Calling the application's functions, whichever way they were written."""

import contextlib
import functools
import inspect
from collections.abc import Awaitable, Callable, Iterable
from typing import Any, TypeAlias, TypeVar

import attrs
import trio

T = TypeVar("T")
MaybeAwaitable: TypeAlias = T | Awaitable[T]


@trio.lowlevel.disable_ki_protection
async def invoke(fn: Callable[..., Any], *args: Any) -> Any:
    """Call a plain or async callback. Ctrl-C can interrupt it, though not the engine around it."""
    result = fn(*args)
    return await result if inspect.isawaitable(result) else result


def is_async(fn: Callable[..., Any]) -> bool:
    """Whether `fn` is known to make a coroutine or an async generator."""
    while isinstance(fn, functools.partial):
        fn = fn.func
    return any(
        inspect.iscoroutinefunction(candidate) or inspect.isasyncgenfunction(candidate)
        for candidate in (fn, type(fn).__call__)
    )


def takes_second(fn: object, what: str, second: str = "context") -> bool:
    """Whether `fn` wants two arguments or one. Raises `TypeError` if it can take neither."""
    if not callable(fn):
        raise TypeError(f"{what} must be a function, not {type(fn).__name__}")
    try:
        signature = inspect.signature(fn)
    except ValueError:  # some built-ins have none
        return False
    accepted = [count for count in (1, 2) if _binds(signature, count)]
    if not accepted:
        raise TypeError(f"{what} must take one argument, or that and {second}, not {signature}")
    if len(accepted) == 1:
        return accepted == [2]
    # Either would do. A default such as `lambda input, n=n` is not a request for more.
    return any(
        parameter.kind is parameter.VAR_POSITIONAL or parameter.name in (second, "ctx")
        for parameter in list(signature.parameters.values())[:2]
    )


def check_takes_turn(name: str, fn: Callable[..., Any]) -> None:
    with contextlib.suppress(ValueError):  # some built-ins have no signature
        if not _binds(signature := inspect.signature(fn), 1):
            raise TypeError(f"a function for {name} must take one argument, not {signature}")


def with_second(fn: Any, what: str, second: str = "context") -> Callable[[Any, Any], Any]:
    """`fn`, as a function of two arguments."""
    return fn if takes_second(fn, what, second) else functools.partial(_drop_second, fn)


def _drop_second(fn: Callable[[Any], T], first: Any, _second: Any) -> T:
    return fn(first)


def _binds(signature: inspect.Signature, count: int) -> bool:
    try:
        signature.bind(*[None] * count)
    except TypeError:
        return False
    return True


def show_options(fn: Callable[..., Any], fields: "Iterable[attrs.Attribute[Any]]") -> None:
    """Make `help(fn)` list `fields`, with their defaults, in place of `**options`."""
    signature = inspect.signature(fn)
    named = [each for each in signature.parameters.values() if each.kind is not each.VAR_KEYWORD]
    named += [
        inspect.Parameter(field.name, inspect.Parameter.KEYWORD_ONLY, default=field.default)
        for field in fields
        if field.name not in signature.parameters and field.default is not attrs.NOTHING
    ]
    fn.__signature__ = signature.replace(parameters=named)  # type: ignore[attr-defined]
