"""Running a plain function in a thread, which Python cannot stop."""

from collections.abc import Callable
from typing import Any

import trio

from .._core.sources import Sources
from .signal import CancelReason, SignalSource

MAX_THREADS = 256
_LIMITER = trio.lowlevel.RunVar[trio.CapacityLimiter]("trio_agent.threads")


def tool_thread_limiter() -> trio.CapacityLimiter:
    """The limiter on plain tools running at once in this `trio.run`: 256 tokens, to begin with.

    Tools keep off Trio's default limiter, where stuck ones would hold up every DNS lookup.
    """
    try:
        return _LIMITER.get()
    except LookupError:
        _LIMITER.set(limiter := trio.CapacityLimiter(MAX_THREADS))
        return limiter


class ToolThread:
    """One function in one thread. If `running` is still true after `run`, it was abandoned."""

    def __init__(self, reason: CancelReason) -> None:
        self._reason = reason  # for a cancellation whose cause the signal does not know
        self._value: Any = None
        self.error: BaseException | None = None
        self._began = self.running = False
        self.when_done: Callable[[], object] | None = None

    async def run(
        self, fn: Callable[[], Any], signal: SignalSource, grace: float, sources: Sources
    ) -> Any:
        with sources.real_work():
            try:
                await trio.to_thread.run_sync(
                    self._work,
                    fn,
                    abandon_on_cancel=True,
                    limiter=self,  # type: ignore[arg-type]
                    thread_name="trio-agent tool",
                )
            except trio.Cancelled:
                if not self._began:
                    raise
                signal.cancel(self._reason)
                if self.running:
                    done = trio.Event()
                    self.when_done = done.set
                    # Shielded, because the thread's cleanup and result belong to this call.
                    with trio.CancelScope(shield=True, relative_deadline=grace):
                        await done.wait()
                if self.running:
                    raise
        if self.error is not None:
            raise self.error
        return self._value

    def _work(self, fn: Callable[[], Any]) -> None:
        try:
            self._value = fn()
        except BaseException as error:
            self.error = error

    # Trio calls a limiter as the thread begins and as it ends, even one that was abandoned.
    async def acquire_on_behalf_of(self, _borrower: object) -> None:
        self._began = self.running = True

    def release_on_behalf_of(self, _borrower: object) -> None:
        self.running = False
        if self.when_done is not None:
            self.when_done()
