"""When a client may send: its own limits, and what the provider's 429s have taught it.

After a 429, every request for that model waits out one cool-down. They then go in order of
arrival, no more at once than the provider was still serving. That window grows again as TCP's
does: quickly up to half the load that was refused, and slowly beyond.
"""

import math
from collections.abc import Awaitable, Callable

import trio

from .._core.errors import ModelError

# Longer than this, a provider's wait is an outage: requests fail rather than queue.
_PATIENCE = 120
# The cool-down if the provider names none. It doubles while the provider accepts nothing.
_FIRST_PAUSE, _LONGEST_PAUSE = 0.25, 16
_MAX_REQUEUES = 5
# A timer fires late. Up to this much is made up for, or a high rate would never be reached.
_LATENESS = 0.05


class _Pace:
    """Spaces requests evenly."""

    def __init__(self, requests_per_minute: float | None) -> None:
        self.interval = 60 / requests_per_minute if requests_per_minute else 0
        self.next_at = -math.inf

    def take_turn(self) -> None:
        now = trio.current_time()
        self.next_at = (self.next_at if now - self.next_at <= _LATENESS else now) + self.interval


class _Gate:
    """The queue for one model, which is what providers limit."""

    def __init__(self, pace: _Pace, slots: trio.Semaphore) -> None:
        self.accepted = 0
        self._slots = slots
        self._pace = pace
        self._line = trio.StrictFIFOLock()
        self._changed = trio.Event()
        self._in_flight = 0
        self._window = math.inf
        self._safe_window = 0.0
        self._resume_at = -math.inf
        self._pause = _FIRST_PAUSE
        self._refused_since: float | None = None

    def is_cooling_down(self) -> bool:
        return self._resume_at > trio.current_time()

    def _opens_at(self) -> float:
        if self._in_flight + 1 > self._window:
            return math.inf
        return max(self._resume_at, self._pace.next_at)

    def _is_open(self) -> bool:
        return self._opens_at() <= trio.current_time()

    async def enter(self) -> None:
        if self._slots.value and not self._line.locked() and self._is_open():
            self._slots.acquire_nowait()
        else:
            async with self._line:
                await self._wait_for_turn()
        self._in_flight += 1
        if self._pace.interval:
            self._pace.take_turn()

    async def _wait_for_turn(self) -> None:
        # The slots serve every model, so none is held while this gate is shut.
        while True:
            while not self._is_open():
                self._check_patience()
                self._changed = trio.Event()
                with trio.move_on_at(self._opens_at()):
                    await self._changed.wait()
            await self._slots.acquire()
            if self._is_open():
                return
            self._slots.release()

    def _check_patience(self) -> None:
        wait = self._resume_at - trio.current_time()
        since = self._refused_since
        if wait > 0 and since is not None and self._resume_at - since > _PATIENCE:
            raise ModelError(
                "The provider has answered only HTTP 429 for about two minutes, so this request "
                "was not sent. Check the account's rate limits, and try again later.",
                status=429,
                retryable=True,
                retry_after=wait,
            )

    def leave(self) -> None:
        self._slots.release()
        self._in_flight -= 1
        if self._line.locked():
            self._changed.set()
        elif not self._in_flight and self._refused_since is None:
            self._window = math.inf

    def accept(self) -> None:
        self.accepted += 1
        self._window += 1 if self._window < self._safe_window else 1 / self._window
        self._pause, self._refused_since = _FIRST_PAUSE, None
        self._changed.set()

    def refuse(self, wait: float | None) -> None:
        now = trio.current_time()
        if self._refused_since is None and now >= self._resume_at:
            self._safe_window = self._in_flight / 2
        if self._refused_since is None or now > self._resume_at + _LONGEST_PAUSE:
            self._pause, self._refused_since = _FIRST_PAUSE, now
        elif now >= self._resume_at:
            self._pause = min(2 * self._pause, _LONGEST_PAUSE)
        self._resume_at = max(self._resume_at, now + (self._pause if wait is None else wait))
        self._window = max(1, min(self._window, self._in_flight - 1))


class Throttle:
    def __init__(self, max_concurrency: int, requests_per_minute: float | None) -> None:
        self._slots = trio.Semaphore(max_concurrency)
        self._pace = _Pace(requests_per_minute)
        self._gates: dict[str, _Gate] = {}

    def is_cooling_down(self, model: str | None) -> bool:
        return model in self._gates and self._gates[model].is_cooling_down()

    async def run(self, model: str, send: Callable[[Callable[[], None]], Awaitable[None]]) -> None:
        """Await `send(on_accepted)` when its turn comes."""
        if (gate := self._gates.get(model)) is None:
            gate = self._gates[model] = _Gate(self._pace, self._slots)
        for requeues in range(_MAX_REQUEUES + 1):
            accepted = gate.accepted
            await gate.enter()
            try:
                await send(gate.accept)
                return
            except ModelError as error:
                wait = error.retry_after
                if error.status != 429 or not error.retryable or (wait or 0) > _PATIENCE:
                    raise
                gate.refuse(wait)
                # If others got through meanwhile, this request only lost a race with its own
                # client's. That must not use up its run's retries, or no large batch would end.
                if gate.accepted == accepted or requeues == _MAX_REQUEUES:
                    raise
            finally:
                gate.leave()
