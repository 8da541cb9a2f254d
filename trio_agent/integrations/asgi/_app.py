"""The app: its routes, and the checks that every request passes before it reaches a thread."""

import contextlib
import functools
import inspect
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from typing import Any

import attrs
import trio
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from trio_agent import Agent, ModelClient, RunConflictError, Store, StoreError
from trio_agent.stores import RunSummary

from ..asyncio import Bridge, call_asyncio
from ._agui import AguiInput
from ._aisdk import AiSdkInput
from ._caller import Caller, check_client, choices
from ._encoder import Incoming, Secret
from ._exchange import Exchange
from ._local import is_local
from ._memory import BoundedStore
from ._refusals import DiscardingSend
from ._report import Report
from ._request import ChatRequest, ThreadId, Wire, decode, digest
from ._runs import Runs, logger
from ._setup import Settings
from ._sse import serve_events
from ._threads import key_of

Identify = Callable[[Request], Caller | Awaitable[Caller | None] | None]
"""A plain or async function that gives a request's `Caller`, or `None` to refuse it."""

CallerOf = Callable[[str], Caller | Awaitable[Caller | None] | None]
"""A plain or async function that gives a user's `Caller` when there is no request."""

_ANONYMOUS = Caller("anonymous")
_NEEDS_TRIO = (
    "This app runs on Trio. Serve it with `hypercorn --worker-class trio`, or under uvicorn "
    "mount what `await app.on_bridge(bridge)` gives."
)
_ONLY_LOCAL = (
    "This app serves only direct requests from its own machine. To serve others, pass "
    "identify= to create_app."
)


def create_app(
    agent: Agent[Any],
    *,
    client: ModelClient,
    store: Store | None = None,
    identify: Identify | None = None,
    caller_of: CallerOf | None = None,
    reveal: Iterable[Secret] = (),
    frontend_tools: bool = False,
    frontend_context: bool = False,
    shared_state: bool = False,
    max_body_bytes: int = 4 * 2**20,
    max_runs: int = 2000,
    shutdown_timeout: float = 30,
) -> "AgentApp":
    """Make a Starlette app that serves `agent` to browsers.

    `POST /` speaks AG-UI, `POST /chat` speaks the AI SDK's UI message stream, and `POST /cancel`
    cancels a thread's run.

    Args:
        agent: The agent.
        client: The model, unless a `Caller` has its own.
        store: Keeps the threads, and lets a run outlive its request. By default the most recent
            threads are kept in memory, and a disconnect cancels the run.
        identify: Gives each request its `Caller`, or `None` for a 401. Without it, the app serves
            only direct requests from its own machine, as one user.
        caller_of: Gives the `Caller` for a user's run that comes due after a restart. It is needed
            only if callers have `deps`, a `client` or `options`.
        reveal: What browsers may see, of `"state"`, `"errors"` and `"reasoning"`. Without
            `"errors"`, the model is not told the text of a tool's exception either.
        frontend_tools: Whether to offer the model the tools that a page posts, and runs itself.
        frontend_context: Whether to give the model the context that a page posts.
        shared_state: Whether a page may both see and set the run's state.
        max_body_bytes: A larger request gets a 413.
        max_runs: A run past this many at once gets a 503. With no `store`, it is also the number
            of threads that are kept.
        shutdown_timeout: The seconds for which shutdown lets runs finish their steps.

    Raises:
        TypeError: An argument has the wrong type.
        ValueError: An argument has a wrong value.
    """
    if not isinstance(agent, Agent):
        raise TypeError(f"agent must come from create_agent, not be {type(agent).__name__}")
    check_client(client)
    if store is not None and not hasattr(store, "commit"):
        raise TypeError("store must be a Store; open_store is used with `async with`")
    for name, hook in {"identify": identify, "caller_of": caller_of}.items():
        if hook is not None and not callable(hook):
            raise TypeError(f"{name} must be a function, not {type(hook).__name__}")
    limits = {
        "max_body_bytes": max_body_bytes, "max_runs": max_runs, "shutdown_timeout": shutdown_timeout
    }  # fmt: skip
    for name, value in limits.items():
        if not isinstance(value, int | float) or not value > 0:
            raise ValueError(f"{name} must be a positive number, not {value!r}")
    revealed = choices("reveal", reveal, Secret)
    if "errors" not in revealed:
        agent = attrs.evolve(agent, hide_tool_errors=True)  # or the model could repeat them
    settings = Settings(
        agent=agent,
        client=client,
        store=BoundedStore(max_runs) if store is None else store,
        reveal=revealed | {"state"} if shared_state else revealed,
        frontend_tools=frontend_tools,
        frontend_context=frontend_context,
        shared_state=shared_state,
    )
    users = _Users(agent.id, identify, caller_of)
    runs = Runs(
        settings,
        users.of_run,
        outlive_requests=store is not None,
        max_runs=max_runs,
        shutdown_timeout=shutdown_timeout,
    )
    return AgentApp(_Endpoints(settings, runs, users), max_body_bytes)


class AgentApp(Starlette):
    """What `create_app` returns. You can add routes and middleware to it, as to any Starlette."""

    def __init__(self, endpoints: "_Endpoints", max_body_bytes: int) -> None:
        self._runs = endpoints.runs
        routes = [
            Route("/", endpoints.agui, methods=["POST"]),
            Route("/chat", endpoints.chat, methods=["POST"]),
            Route("/chat/{id:path}/stream", endpoints.resume_chat, methods=["GET"]),
            Route("/cancel", endpoints.cancel, methods=["POST"]),
        ]
        super().__init__(
            routes=routes,
            lifespan=self.lifespan,
            max_body_size=max_body_bytes,
            exception_handlers={StoreError: _store_failed, ClientDisconnect: _client_left},
        )

    @contextlib.asynccontextmanager
    async def lifespan(self, _app: object = None) -> AsyncIterator[None]:
        """Own the app's runs for the length of the block, and wake those that come due.

        Leaving the block stops each run at the end of its step, and waits for that. After
        `shutdown_timeout`, or if the block is cancelled, the runs are cancelled and nothing is
        undone. Either way, the next request that catches up continues them.

        Args:
            _app: Ignored. It lets you give this method as the `lifespan` of an outer app.

        Raises:
            RuntimeError: This is not Trio, or the lifespan is running already.
        """
        if not trio.lowlevel.in_trio_task():
            raise RuntimeError(_NEEDS_TRIO)
        async with self._runs.lifespan():
            yield

    def stop_runs(self) -> None:
        """Begin the shutdown now: refuse new runs, and stop each run at the end of its step.

        A server closes its connections before it ends the lifespan. If you call this from its
        shutdown trigger, browsers are told why their run has stopped.
        """
        self._runs.stop()

    async def on_bridge(self, bridge: Bridge) -> ASGIApp:
        """Start the app on a bridge's Trio thread, for an asyncio server such as uvicorn.

        The app's lifespan lasts until the bridge is closed. `identify` runs on the Trio thread.
        Cancelling a request cancels its work there, as a disconnect would.

        Args:
            bridge: The bridge that the app's client and store were opened on.

        Returns:
            An ASGI app for asyncio, to mount in FastAPI or Starlette.

        Raises:
            RuntimeError: The app's lifespan is running already.
        """
        await bridge.enter(self.lifespan())

        async def app(scope: Scope, receive: Receive, send: Send) -> None:
            await bridge.call(
                self, scope, lambda: call_asyncio(receive), lambda event: call_asyncio(send, event)
            )

        return app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await super().__call__(scope, receive, send)
        elif trio.lowlevel.in_trio_task():
            await super().__call__(scope, receive, DiscardingSend(receive, send))
        else:
            await Response(_NEEDS_TRIO, 500, media_type="text/plain")(scope, receive, send)


async def _store_failed(_request: Request, error: Exception) -> Response:
    logger.error("the store failed", exc_info=error)
    return Response("The store is not available.", 503, {"retry-after": "1"}, "text/plain")


async def _client_left(_request: Request, _error: Exception) -> Response:
    return Response(status_code=400)


@attrs.frozen
class _Users:
    """Finds the caller of a request or of a run, and names each caller's threads."""

    agent_id: str
    identify: Identify | None
    caller_of: CallerOf | None

    def key(self, user: str, thread_id: str) -> str:
        return digest(self.agent_id, None if self.identify is None else user, thread_id)

    async def of_request(self, request: Request) -> Caller:
        # Another site's page can post a form or plain text with the user's cookies, but not JSON.
        media_type = request.headers.get("content-type", "").partition(";")[0].strip().lower()
        from_page = request.method == "POST" and "origin" in request.headers
        if from_page and media_type != "application/json":
            raise HTTPException(415, "The Content-Type must be application/json.")
        if self.identify is None:
            if not is_local(request):
                raise HTTPException(403, _ONLY_LOCAL)
            return _ANONYMOUS
        if (caller := await _ask("identify", self.identify, request)) is None:
            raise HTTPException(401)
        return caller

    async def of_run(self, run: RunSummary) -> Caller | None:
        """`None` if the run is not this app's, or cannot be continued without its user."""
        user = run.metadata.get("user")
        if not user or self.key(user, run.metadata["thread_id"]) != key_of(run.conversation or ""):
            return None
        if self.caller_of is not None:
            return await _ask("caller_of", self.caller_of, user)
        if not run.metadata.get("needs_caller"):
            return Caller(user)
        logger.warning(
            "run %s is due, but needs its caller's deps, client or options, so it waits for its "
            "user's next request: pass caller_of= to create_app",
            run.id,
        )
        return None


async def _ask(name: str, hook: Callable[[Any], Any], argument: Any) -> Caller | None:
    caller = hook(argument)
    if inspect.isawaitable(caller):
        caller = await caller
    if caller is not None and not isinstance(caller, Caller):
        raise TypeError(f"{name} must return a Caller or None, not {type(caller).__name__}")
    return caller


class _CancelInput(Wire, frozen=True):
    thread_id: ThreadId


@attrs.frozen(eq=False)
class _Endpoints:
    """A streaming endpoint returns an ASGI app, which Starlette calls as it would a response."""

    settings: Settings
    runs: Runs
    users: _Users

    async def agui(self, request: Request) -> ASGIApp:
        incoming = AguiInput.read(await request.body())
        return functools.partial(self._serve, incoming, await self.users.of_request(request))

    async def chat(self, request: Request) -> ASGIApp:
        incoming = AiSdkInput.read(await request.body())
        return functools.partial(self._serve, incoming, await self.users.of_request(request))

    async def resume_chat(self, request: Request) -> ASGIApp:
        incoming = AiSdkInput(ChatRequest(thread_id=request.path_params["id"]))
        caller = await self.users.of_request(request)
        async with self._exchange(incoming.request, caller) as exchange:
            has_news = await exchange.has_news()
        return functools.partial(self._serve, incoming, caller) if has_news else Response(None, 204)

    async def cancel(self, request: Request) -> Response:
        thread_id = decode(await request.body(), _CancelInput, "cancel").thread_id
        caller = await self.users.of_request(request)
        try:
            async with self._exchange(ChatRequest(thread_id=thread_id), caller) as exchange:
                cancelled = await exchange.cancel()
        except RunConflictError:
            cancelled = True  # the request is recorded, and another process is acting on it
        return JSONResponse({"cancelled": cancelled})

    async def _serve(
        self, incoming: Incoming, caller: Caller, _scope: Scope, receive: Receive, send: Send
    ) -> None:
        async with self._exchange(incoming.request, caller) as exchange:
            teller, encoder = await exchange.act(), incoming.encoder(caller, self.settings.reveal)
            report = Report(self.settings, self.runs, incoming.request, encoder)
            produce = functools.partial(report.run, teller)
            await serve_events(produce, encoder.outbox, encoder.headers, receive, send)

    @contextlib.asynccontextmanager
    async def _exchange(self, request: ChatRequest, caller: Caller) -> AsyncIterator[Exchange]:
        key, failure = self.users.key(caller.user, request.thread_id), None
        async with trio.open_nursery() as nursery:
            try:
                with contextlib.ExitStack() as stack:
                    yield Exchange(self.settings, self.runs, key, request, caller, nursery, stack)
            except Exception as error:  # kept out of the nursery, which would put it in a group
                failure = error
            nursery.cancel_scope.cancel()
        if failure is not None:
            raise failure
