"""Finds the processes that descend from one run, even when their parents have ended."""

import contextlib
import os
import signal
import subprocess
import time
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import attrs

HAS_PROC = os.path.isdir("/proc/self/fd") and hasattr(time, "CLOCK_BOOTTIME")
_MARK = "TRIO_AGENT_SWEEP"

Children = Collection["subprocess.Popen[Any]"]


@attrs.frozen
class Descendant:
    pid: int
    is_child: bool
    command: str


class Family:
    """The processes that are started inside `with family.marking()`, and those that they start."""

    def __init__(self) -> None:
        self._mark = os.urandom(8).hex()
        self._started = time.clock_gettime(time.CLOCK_BOOTTIME) if HAS_PROC else 0

    @contextlib.contextmanager
    def marking(self) -> Iterator[None]:
        """Put a variable in the environment, by which to find the children of children."""
        os.environ[_MARK] = self._mark
        try:
            yield
        finally:
            os.environ.pop(_MARK, None)

    def running(self, children: Children) -> Iterator[Descendant]:
        """Those that have the mark, or are in a session of one of `children`. Only on Linux."""
        sessions = _ids_of(children)
        for pid in map(int, filter(str.isdigit, os.listdir("/proc") if HAS_PROC else ())):
            with contextlib.suppress(OSError, IndexError):  # it has ended, or it is another user's
                if found := self._inspect(pid, sessions):
                    yield found

    def kill(self, children: Children) -> bool:
        """Kill `children` and what they started. Returns whether none of the latter was left."""
        for group in _ids_of(children):
            with contextlib.suppress(OSError, AttributeError):  # it leads no group, or on Windows
                os.killpg(group, signal.SIGKILL)
        for child in children:
            child.kill()
            child.wait()
        # Any other child of this process may belong to a pool, or to a thread outside the run.
        left = [each.pid for each in self.running(children) if not each.is_child]
        for pid in left:
            with contextlib.suppress(OSError):
                os.kill(pid, signal.SIGKILL)
        return not left

    def _inspect(self, pid: int, sessions: set[int]) -> Descendant | None:
        folder = Path("/proc", str(pid))
        fields = (folder / "stat").read_bytes().rpartition(b")")[2].split()
        state, parent, session, ticks = fields[0], int(fields[1]), int(fields[3]), int(fields[19])
        if state in b"ZX" or (ticks + 1) / os.sysconf("SC_CLK_TCK") < self._started:
            return None
        is_child = parent == os.getpid()
        if is_child or session in sessions or self._is_marked(folder):
            command = (folder / "cmdline").read_bytes().replace(b"\0", b" ").strip()
            return Descendant(pid, is_child, os.fsdecode(command))
        return None

    def _is_marked(self, folder: Path) -> bool:
        return self._mark.encode() in (folder / "environ").read_bytes()


def _ids_of(children: Children) -> set[int]:
    """Their ids, which may still name a group or a session, except those that have been reused."""
    return {child.pid for child in children if child.returncode is None or not _exists(child.pid)}


def _exists(pid: int) -> bool:
    try:
        os.getsid(pid)
    except (ProcessLookupError, AttributeError):  # Windows has no sessions or groups to confuse
        return False
    except PermissionError:
        pass
    return True
