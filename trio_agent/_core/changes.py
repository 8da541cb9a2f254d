"""Tells the tasks that poll a store when this `trio.run` has started, ended or woken a run.

In real time they simply poll. Under the seeded clock, polling through a wait of 30 days would take
millions of queries, so there they sleep longer and longer, and this cuts the sleep short.
"""

import trio

_NEXT_CHANGE = trio.lowlevel.RunVar[trio.Event | None]("trio_agent.next_change", None)
_LONGEST_SLEEP = 365 * 86400.0


def announce_change() -> None:
    if (event := _NEXT_CHANGE.get()) is not None:
        _NEXT_CHANGE.set(None)
        event.set()


class Poller:
    """Paces a loop that looks at a store every `interval` seconds."""

    def __init__(self, interval: float) -> None:
        self.pause = self._interval = interval  # the longest that the next `sleep` will take
        self._change = _next_change()

    def slow_down(self) -> None:
        """Double the pause. Call this only if time is virtual."""
        self.pause = max(min(2 * self.pause, _LONGEST_SLEEP), self._interval)

    def reset(self) -> None:
        self.pause = self._interval

    async def sleep(self, at_most: float = _LONGEST_SLEEP) -> None:
        """Sleep until the next look."""
        deadline = trio.current_time() + min(self.pause, at_most)
        await trio.sleep(min(self._interval, at_most))
        if self.pause > self._interval:
            with trio.move_on_at(deadline):
                await self._change.wait()
        if self._change.is_set():
            self._change = _next_change()
            self.reset()


def _next_change() -> trio.Event:
    if (event := _NEXT_CHANGE.get()) is None:
        _NEXT_CHANGE.set(event := trio.Event())
    return event
