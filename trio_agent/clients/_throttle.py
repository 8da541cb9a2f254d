"""Decides when a request may be sent, from the client's limits and the provider's 429s.

Providers limit each key, and usually each model, so each key and model has a queue of its own.
After a 429, every request in that queue waits for one cool-down. They are then sent in order of
arrival, and no more at once than the provider was still serving. That window grows again like
TCP's: quickly up to half of the load that was refused, and slowly beyond it.
"""

import math
from collections.abc import Awaitable, Callable
from functools import partial

import trio

from .._core.errors import ModelError

# A wait of more seconds than this counts as an outage: requests fail, and do not queue.
_PATIENCE = 120
# The cool-down when the provider names none. It doubles for as long as nothing is accepted.
_FIRST_PAUSE, _LONGEST_PAUSE = 0.25, 16
_MAX_REQUEUES = 5
# Timers fire late. We make up for this many seconds of that, or a high rate could not be reached.
_LATENESS = 0.05
# For all keys together, unless `max_concurrency` is higher. A process often has 1,024 descriptors.
_MAX_CONNECTIONS = 512


class _Pace:
    """Spaces requests evenly."""

    def __init__(self, requests_per_minute: float | None) -> None:
        self.interval = 60 / requests_per_minute if requests_per_minute else 0
        self.next_at = -math.inf

    def take_turn(self) -> None:
        now = trio.current_time()
        self.next_at = (self.next_at if now - self.next_at <= _LATENESS else now) + self.interval


class _Gate:
    """The queue for one key and model."""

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

    def is_unused(self) -> bool:
        """Whether a new gate would behave in the same way as this one."""
        last_wait_ends = max(self._resume_at + _LONGEST_PAUSE, self._pace.next_at)
        idle = not self._in_flight and not self._line.locked()
        return idle and last_wait_ends < trio.current_time()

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
        # The key's other models share the slots, so never hold one while this gate is closed.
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


class _Tenant:
    """One key's limits, which all of its models share."""

    def __init__(self, max_concurrency: int, requests_per_minute: float | None) -> None:
        self.gates: dict[str, _Gate] = {}
        self._slots = trio.Semaphore(max_concurrency)
        self._pace = _Pace(requests_per_minute)

    def gate(self, model: str) -> _Gate:
        if model not in self.gates:
            self.gates[model] = _Gate(self._pace, self._slots)
        return self.gates[model]


class Throttle:
    """The queues of one client."""

    def __init__(self, max_concurrency: int, requests_per_minute: float | None) -> None:
        self._new_tenant = partial(_Tenant, max_concurrency, requests_per_minute)
        self._connections = trio.Semaphore(max(max_concurrency, _MAX_CONNECTIONS))
        self._tenants: dict[str | None, _Tenant] = {}
        self._sweep_at = 0
        self._refused: dict[tuple[str | None, str], _Gate] = {}

    def cooling_keys(self, model: str) -> set[str | None]:
        """Return the keys whose requests for `model` are being held back by a 429."""
        self._refused = {at: gate for at, gate in self._refused.items() if gate.is_cooling_down()}
        return {key for key, refused_model in self._refused if refused_model == model}

    def _gate(self, key: str | None, model: str) -> _Gate:
        if key not in self._tenants:
            if len(self._tenants) >= self._sweep_at:
                self._forget_unused_keys()
            self._tenants[key] = self._new_tenant()
        return self._tenants[key].gate(model)

    def _forget_unused_keys(self) -> None:
        self._tenants = {
            key: tenant
            for key, tenant in self._tenants.items()
            if not all(gate.is_unused() for gate in tenant.gates.values())
        }
        self._refused = {at: gate for at, gate in self._refused.items() if at[0] in self._tenants}
        self._sweep_at = 2 * len(self._tenants) + 16  # So the cost for each key is constant.

    async def run(
        self, key: str | None, model: str, send: Callable[[Callable[[], None]], Awaitable[None]]
    ) -> None:
        """Wait for this request's turn, and then await `send(on_accepted)`."""
        gate = self._gate(key, model)
        for requeues in range(_MAX_REQUEUES + 1):
            accepted = gate.accepted
            await gate.enter()
            try:
                await self._send_with_connection(send, gate)
                return
            except ModelError as error:
                wait = error.retry_after
                if error.status != 429 or not error.retryable or (wait or 0) > _PATIENCE:
                    raise
                gate.refuse(wait)
                self._refused[key, model] = gate
                # If other requests were accepted meanwhile, this one only lost a race with them.
                # That must not use up its run's retries, or a large batch could never finish.
                if gate.accepted == accepted or requeues == _MAX_REQUEUES:
                    raise
            finally:
                gate.leave()

    async def _send_with_connection(
        self, send: Callable[[Callable[[], None]], Awaitable[None]], gate: _Gate
    ) -> None:
        try:
            self._connections.acquire_nowait()
        except trio.WouldBlock:
            await self._connections.acquire()
        try:
            await send(gate.accept)
        finally:
            self._connections.release()
