"""The runs of one app that this process is responsible for.

Those are the runs at work here, the runs whose results a store outage kept from being saved, and,
while the lifespan lasts, the paused runs that come due.
"""

import contextlib
import functools
import logging
import weakref
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Sequence
from contextlib import AbstractAsyncContextManager
from typing import Any

import attrs
import trio
from starlette.exceptions import HTTPException

from trio_agent import Run, RunConflictError, StoreError, Stream, current_timestamp
from trio_agent.stores import RunSummary

from ._caller import Caller
from ._request import Posted
from ._setup import Settings, Setup
from ._threads import Thread, key_of
from ._transcript import Line, own_lines

logger = logging.getLogger("trio_agent.asgi")

Opening = Callable[..., AbstractAsyncContextManager[Stream[Any]]]

_POLL_SECONDS = 1
_LONGEST_BACKOFF = 300


@attrs.define(eq=False)
class Live:
    """A run at work in this process."""

    setup: Setup
    run_id: str
    before: Sequence[Line]  # the thread up to the stream's first event, for a reader who joins late
    input: Posted | None = None  # the message that began it
    stream: Stream[Any] = attrs.field(init=False)
    done: trio.Event = attrs.field(init=False, factory=trio.Event)
    readers: int = attrs.field(init=False, default=0)
    cancel_reason: str | None = attrs.field(init=False, default=None)
    unsaved: Run[Any] | None = attrs.field(init=False, default=None)

    def began_with(self, posted: Posted) -> bool:
        return self.input == posted

    def cancel(self, reason: str) -> None:
        self.cancel_reason = reason
        self.stream.cancel(reason)

    @contextlib.contextmanager
    def reading(self) -> Iterator[None]:
        self.readers += 1
        try:
            yield
        finally:
            self.readers -= 1


class Runs:
    """Each `key` names a thread, which has at most one run at work."""

    def __init__(
        self,
        settings: Settings,
        caller_of: Callable[[RunSummary], Awaitable[Caller | None]],
        *,
        outlive_requests: bool,
        max_runs: int,
        shutdown_timeout: float,
    ) -> None:
        self._settings = settings
        self._caller_of = caller_of
        self._outlive_requests = outlive_requests
        self._max_runs = max_runs
        self._shutdown_timeout = shutdown_timeout
        self._count = 0
        self._live: dict[str, Live] = {}
        self._unsaved: dict[str, Live] = {}
        self._locks = weakref.WeakValueDictionary[str, trio.Lock]()
        # These two are by run id, and keep only the newest `max_runs`.
        self._callers: dict[str, Caller] = {}  # of paused runs
        self._unseen: dict[str, None] = {}  # runs whose end no browser has been sent
        self._nursery: trio.Nursery | None = None
        self._polling = trio.CancelScope()
        self._stopping = self._warned = False

    @contextlib.asynccontextmanager
    async def lifespan(self) -> AsyncIterator[None]:
        if self._nursery is not None:
            raise RuntimeError("this app's lifespan is running already")
        try:
            async with trio.open_nursery() as nursery:
                self._nursery, self._polling = nursery, trio.CancelScope()
                nursery.start_soon(self._poll, nursery)
                try:
                    yield
                finally:
                    self.stop()
                    nursery.cancel_scope.relative_deadline = self._shutdown_timeout
        finally:
            self._nursery, self._stopping = None, False

    def stop(self) -> None:
        self._stopping = True
        self._polling.cancel()
        for live in self._live.values():
            live.stream.stop("shutdown")

    def lock(self, key: str) -> trio.Lock:
        """Held while a thread is read and acted on, so that its requests take turns."""
        return self._locks.setdefault(key, trio.Lock())

    def at_work(self, key: str) -> Live | None:
        return self._live.get(key)

    def is_unseen(self, run_id: str) -> bool:
        return run_id in self._unseen

    def mark_seen(self, run_id: str) -> None:
        self._unseen.pop(run_id, None)

    async def start(self, key: str, live: Live, opening: Opening, request: trio.Nursery) -> None:
        """Set a run going for a request, whose nursery has it if the lifespan does not."""
        if self._stopping:
            raise HTTPException(503, "The server is shutting down.", {"retry-after": "1"})
        if self._count >= self._max_runs:
            problem = f"The server is at its limit of {self._max_runs:,} runs (max_runs)."
            raise HTTPException(503, problem, {"retry-after": "1"})
        await self._start(key, live, opening, self._owner(request))

    async def save(self, key: str, request: trio.Nursery) -> None:
        """Continue the thread's run if an outage left it unsaved. Raises `StoreError`."""
        if (old := self._unsaved.get(key)) is None:
            return
        assert old.unsaved is not None
        live = Live(old.setup, old.run_id, _with_run(old.before, old.unsaved))
        try:
            opening = functools.partial(old.setup.resume, old.unsaved)
            await self._start(key, live, opening, self._owner(request))
        except StoreError as error:
            old.unsaved = error.run if error.has_run else old.unsaved
            raise
        except (RunConflictError, ValueError) as error:
            logger.warning("could not save the last results of run %s: %s", old.run_id, error)
        else:
            if old.cancel_reason is not None:
                live.cancel(old.cancel_reason)
        if self._unsaved.get(key) is old:
            del self._unsaved[key]

    def _owner(self, request: trio.Nursery) -> trio.Nursery:
        if self._outlive_requests and self._nursery is None and not self._warned:
            self._warned = True
            logger.warning(
                "the app's lifespan is not running, so a disconnect cancels a run; "
                "if the app is mounted, give the outer app lifespan=app.lifespan"
            )
        return self._nursery if self._outlive_requests and self._nursery else request

    async def _start(self, key: str, live: Live, opening: Opening, owner: trio.Nursery) -> None:
        # Only a shutdown cancels the lifespan's nursery, and then the run must be able to go on.
        on_cancel = "suspend" if owner is self._nursery else "end"
        self._count += 1
        try:
            await owner.start(self._drive, key, live, lambda: opening(on_cancel=on_cancel))
        except BaseException:
            self._count -= 1
            raise

    async def _drive(
        self, key: str, live: Live, opening: Opening, task_status: trio.TaskStatus[None]
    ) -> None:
        try:
            async with opening() as live.stream:
                self._live[key] = live
                self._remember(self._unseen, live.run_id, None)
                self._callers.pop(live.run_id, None)
                if self._stopping:
                    live.stream.stop("shutdown")
                task_status.started()
                if (await live.stream.result()).pause is not None:
                    self._remember(self._callers, live.run_id, live.setup.caller)
        except Exception as error:
            if self._live.get(key) is not live:
                raise  # it never began, so this is the request's error
            logger.exception("run %s failed", live.run_id)
            if isinstance(error, StoreError | RunConflictError) and error.has_run:
                live.unsaved, self._unsaved[key] = error.run, live
        finally:
            if self._live.get(key) is live:
                del self._live[key]
                self._count -= 1
            live.done.set()

    def _remember(self, table: dict[str, Any], run_id: str, value: Any) -> None:
        table[run_id] = value
        if len(table) > self._max_runs:
            del table[next(iter(table))]

    # Work that no request asks for

    async def _poll(self, nursery: trio.Nursery) -> None:
        retries: dict[str, _Retry] = {}
        store, agent = self._settings.store, self._settings.agent
        with self._polling:
            while True:
                await trio.sleep(_POLL_SECONDS)
                await self._save_all(nursery)
                try:
                    due = await store.list(agent_id=agent.id, due_by=current_timestamp())
                except StoreError as error:
                    logger.warning("could not look for runs that are due: %s", error)
                    continue
                retries = {each.id: retries.get(each.id) or _Retry() for each in due}
                for summary in reversed(due):
                    if self._count < self._max_runs and retries[summary.id].is_ready():
                        await self._wake(summary, nursery, retries[summary.id])
        while self._live:
            await next(iter(self._live.values())).done.wait()
        await self._save_all(nursery)
        for live in self._unsaved.values():
            logger.error("shutting down with the last results of run %s unsaved", live.run_id)

    async def _save_all(self, nursery: trio.Nursery) -> None:
        for key in list(self._unsaved):
            try:
                async with self.lock(key):
                    await self.save(key, nursery)
            except StoreError:
                return  # the store is still down
            except Exception:
                logger.exception("could not continue thread %s", key)

    async def _wake(self, summary: RunSummary, nursery: trio.Nursery, retry: "_Retry") -> None:
        key = key_of(summary.conversation or "")
        if "thread_id" not in summary.metadata or self.lock(key).locked() or key in self._live:
            return
        retry.back_off()
        try:
            async with self.lock(key):
                caller = self._callers.get(summary.id) or await self._caller_of(summary)
                if caller is None:
                    return
                thread = await Thread.read(self._settings.store, key)
                run = thread.last
                if run is None or run.id != summary.id or run.status != summary.status:
                    return
                page = self._settings.page(None, run)
                setup = Setup(self._settings, caller, page)
                live = Live(setup, run.id, thread.current.lines)
                await self._start(key, live, functools.partial(setup.resume, run), nursery)
                retry.reset()
        except RunConflictError:
            pass  # another process was first
        except Exception:
            logger.exception("could not wake run %s", summary.id)


@attrs.define
class _Retry:
    """When a due run may next be tried, so that one which cannot be woken does not fill the log."""

    _delay: float = 0
    _at: float = -float("inf")

    def is_ready(self) -> bool:
        return trio.current_time() >= self._at

    def back_off(self) -> None:
        self._delay = min(2 * self._delay + _POLL_SECONDS, _LONGEST_BACKOFF)
        self._at = trio.current_time() + self._delay

    def reset(self) -> None:
        self._delay, self._at = 0, trio.current_time()


def _with_run(lines: Sequence[Line], run: Run[Any]) -> list[Line]:
    """`lines`, with what they hold of `run` brought up to date."""
    own = list(own_lines(run))
    ids = {line.id for line in own}
    return [x for x in lines if x.id not in ids and not (x.run and x.run.id == run.id)] + own
