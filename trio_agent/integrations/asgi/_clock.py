"""The time that the deadlines of paused runs are compared with.

It is the wall clock, except in a test that gives the engine a virtual one. An event whose timestamp
is far from now shows that.
"""

import time

import trio

_TOLERANCE = 3600  # seconds
_VIRTUAL_OFFSET = trio.lowlevel.RunVar[float | None]("trio_agent.asgi.clock", None)


def now() -> float:
    offset = _VIRTUAL_OFFSET.get()
    return time.time() if offset is None else trio.current_time() + offset


def set_by(timestamp: float) -> None:
    """Note the timestamp of an event that has just happened."""
    is_virtual = abs(timestamp - time.time()) > _TOLERANCE
    _VIRTUAL_OFFSET.set(timestamp - trio.current_time() if is_virtual else None)
