"""`@asyncio_tool`: a tool whose function is asyncio code."""

import asyncio
import concurrent.futures
import contextlib
import functools
import inspect
from collections.abc import Awaitable, Callable
from typing import Any, NoReturn, Unpack, overload

import attrs
import trio
from typing_extensions import TypeVar

from trio_agent import Final, TakesContext, Tool, ToolContext, ToolDecorator, ToolOptions, tool

from ._loops import call_on_any_loop

Deps = TypeVar("Deps", default=Any)

_CALLBACKS = ("undo", "require_approval", "timeout", "limiter", "on_response_received")


@overload
def asyncio_tool(
    fn: TakesContext[Deps], /, *, id: str | None = None, **options: Unpack[ToolOptions]
) -> Tool[Deps]: ...
@overload
def asyncio_tool(
    fn: Callable[..., Any], /, *, id: str | None = None, **options: Unpack[ToolOptions]
) -> Tool: ...
@overload
def asyncio_tool(*, id: str | None = None, **options: Unpack[ToolOptions]) -> ToolDecorator: ...
def asyncio_tool(
    fn: Callable[..., Any] | None = None, /, *, id: str | None = None, **options: Any
) -> Tool | ToolDecorator:
    """Like `@tool`, for a function that awaits asyncio libraries.

    Each call runs in an asyncio task: under a `Bridge`, on the caller's own loop, and otherwise on
    a loop in a background thread. So do the tool's async callbacks, such as `undo`, and the async
    functions that it gives to `context.defer`. Its `ToolContext` works as usual, apart from
    `open_process`. A timeout or a cancellation cancels the task, and waits for its cleanup.

    Args:
        fn: An async function or generator.
        id: The name that the model calls it by. By default, the function's name.
        **options: The other fields of `Tool`, which describes each.

    Raises:
        TypeError: `fn` is not async, or as for `tool`.
        ValueError: An option has a wrong value.
    """
    if fn is None:
        return functools.partial(asyncio_tool, id=id, **options)
    for name in _CALLBACKS:
        if inspect.iscoroutinefunction(callback := options.get(name)):
            options[name] = _on_asyncio(callback)
    plain = tool(fn, id=id, **options)
    body: Any = plain.execute
    if not body.is_async:
        raise TypeError(f"tool {plain.id!r} is not async: use @tool, which runs it in a thread")
    call = functools.partial(_call_with_context, functools.partial(_finish, body))
    return attrs.evolve(plain, execute=attrs.evolve(body, call=call, takes_context=True))


def _on_asyncio(callback: Callable[..., Awaitable[Any]]) -> Callable[..., Awaitable[Any]]:
    @functools.wraps(callback)
    async def call(*args: Any) -> Any:
        if isinstance(args[-1], ToolContext):
            return await _call_with_context(callback, *args)
        return await call_on_any_loop(callback, *args)

    return call


async def _finish(body: Callable[..., Any], input: Any, context: ToolContext[Any]) -> Any:
    """On asyncio: run a tool's function to its result. A generator stays in this one task."""
    work, finals = body(input, context), []
    if not inspect.isasyncgen(work):
        return await work
    async with contextlib.aclosing(work):
        async for value in work:
            if isinstance(value, Final):
                finals.append(value)
            else:
                context.emit_progress(value)
                await asyncio.sleep(0)  # or a generator with no awaits could not be cancelled
    if len(finals) != 1:
        raise RuntimeError("the generator must yield exactly one result: `yield Final(result)`")
    return finals[0].value


async def _call_with_context(fn: Callable[..., Awaitable[Any]], *args: Any) -> Any:
    """Await `fn(*args)` on asyncio. The last argument is a context, which is adapted for that."""
    try:
        async with trio.open_nursery() as nursery:
            context = _AsyncioContext(args[-1], _WayBack(nursery))
            result = await call_on_any_loop(fn, *args[:-1], context)
            nursery.cancel_scope.cancel()
    except BaseExceptionGroup as group:
        if len(group.exceptions) > 1:
            raise
        error = group.exceptions[0]
    else:
        return result
    raise error


class _WayBack:
    """Lets asyncio code await Trio code, which runs in a child task of the tool's call."""

    def __init__(self, nursery: trio.Nursery) -> None:
        self._nursery = nursery
        self._token = trio.lowlevel.current_trio_token()

    async def call(self, fn: Callable[..., Awaitable[Any]], /, *args: Any, **kwargs: Any) -> Any:
        future, scope = concurrent.futures.Future[Any](), trio.CancelScope()
        future.set_running_or_notify_cancel()

        async def work() -> None:
            with scope:
                try:
                    future.set_result(await fn(*args, **kwargs))
                except Exception as error:
                    future.set_exception(error)

        def start() -> None:
            try:
                self._nursery.start_soon(work)
            except RuntimeError:
                future.set_exception(RuntimeError("this context's call has ended"))

        self._token.run_sync_soon(start)
        try:
            return await asyncio.wrap_future(future)
        except asyncio.CancelledError:
            with contextlib.suppress(trio.RunFinishedError):
                self._token.run_sync_soon(scope.cancel)
            raise


class _Proxy:
    """Stands for an object whose plain methods work from any thread, and awaits its async ones."""

    def __init__(self, target: Any, way_back: _WayBack) -> None:
        self._target = target
        self._way_back = way_back

    def __repr__(self) -> str:
        return repr(self._target)

    def __getattr__(self, name: str) -> Any:
        value = getattr(self._target, name)
        is_async = inspect.iscoroutinefunction(value)
        return functools.partial(self._way_back.call, value) if is_async else value


class _AsyncioContext(_Proxy):
    @property
    def signal(self) -> _Proxy:
        return _Proxy(self._target.signal, self._way_back)

    def defer(self, fn: Callable[..., Any], *args: Any) -> None:
        async def call() -> None:
            if inspect.isawaitable(result := fn(*args)):
                await result

        self._target.defer(functools.partial(call_on_any_loop, call) if callable(fn) else fn)

    def open_process(self, *_args: Any, **_options: Any) -> NoReturn:
        raise RuntimeError(
            "context.open_process gives a Trio process: use it in an ordinary @tool, or use "
            "asyncio.create_subprocess_exec here"
        )
