"""Finds what a run left behind."""

import contextlib
import gc
import os
import stat
import time
import warnings
from collections.abc import Callable, Iterator
from typing import Literal

import attrs

from ._places import Place, is_applications, show
from ._processes import HAS_PROC, Family
from ._tracker import Opening, Tracker

LeakKind = Literal[
    "descriptor", "thread", "process", "file", "lock", "transaction", "task", "cleanup"
]
"""A kind of thing that a sweep looks for."""

# What one sighting proves:
#   "fault"    it is a leak
#   "cache"    it may be a pool or a cache that was filled on first use, so it must happen again
#   "habit"    it is intended if a run that is not cancelled does the same
#   "scratch"  it is a leak only if a run that is not cancelled removes it
Doubt = Literal["fault", "cache", "habit", "scratch"]

GRACE = 0.5  # real seconds for a thread or a process that has been told to stop


@attrs.frozen
class Leak:
    kind: LeakKind
    what: str
    place: Place
    doubt: Doubt

    def __str__(self) -> str:
        return self.what + (f", from{show(self.place)}" if self.place else "")


def wait_until(condition: Callable[[], object], seconds: float) -> None:
    deadline, pause = time.monotonic() + seconds, 0.0002
    while not condition() and time.monotonic() < deadline:
        time.sleep(pause := min(pause * 2, 0.02))


class LeakFinder:
    """Compares this process before and after the run that `tracker` records."""

    def __init__(self, tracker: Tracker) -> None:
        self._tracker = tracker
        self._descriptors = open_descriptors()
        self.family = Family()

    def find(self) -> list[Leak]:
        """What is left, once the run has ended. This can be called only once."""
        tracker = self._tracker
        if tracker.sent_signals:
            wait_until(lambda: not any(self._processes()), GRACE)
        leaks = [*self._processes()]
        wait_until(lambda: not any(self._threads()), GRACE)
        if any(leak.doubt == "fault" for leak in self._locks()):
            gc.collect()
        leaks += [*self._threads(), *self._locks(), *self._databases()]
        descriptors, files = self._new_descriptors(), list(self._files())

        with warnings.catch_warnings():
            warnings.simplefilter("ignore", ResourceWarning)  # the sweep's own message says more
            tracker.let_go()
            if descriptors or any(leak.doubt != "scratch" for leak in files):
                # Another thread may be just about to close a descriptor, or to let go of it.
                wait_until(self._collect_descriptors, GRACE)
        survivors = self._new_descriptors() if descriptors else {}
        for number, (name, opening) in descriptors.items():
            if number in survivors or opening.must_be_closed:
                doubt: Doubt = "cache" if number in survivors else "fault"
                what = f"an open descriptor ({name})"
                leaks.append(Leak("descriptor", what, opening.place, doubt))
        return leaks + files

    def _collect_descriptors(self) -> bool:
        """Run the garbage collector, and return whether every new descriptor is closed now."""
        gc.collect()
        return not self._new_descriptors()

    def _new_descriptors(self) -> dict[int, tuple[str, Opening]]:
        return {
            number: (_describe_descriptor(number), opening)
            for number, identity in open_descriptors().items()
            if self._descriptors.get(number) != identity
            and not (opening := self._tracker.opening_of(number, identity)).is_foreign
        }

    def _files(self) -> Iterator[Leak]:
        temporary = self._tracker.temporary_files
        for path, place in (self._tracker.files_of_tools | temporary).items():
            if os.path.lexists(path):
                doubt: Doubt = "cache" if path in temporary else "scratch"
                kind = "directory" if os.path.isdir(path) else "file"
                yield Leak("file", f"the temporary {kind} {path}", place, doubt)

    def _threads(self) -> Iterator[Leak]:
        for thread, place in list(self._tracker.threads.items()):
            if thread.is_alive():
                yield Leak("thread", f"the running thread {thread.name!r}", place, "cache")
        for job in list(self._tracker.jobs):
            yield Leak("thread", "a running thread that was abandoned", job.place, "fault")

    def _locks(self) -> Iterator[Leak]:
        for hold in list(self._tracker.holds.values()):
            if hold.by_hand and hold.is_held and not (hold.is_semaphore and hold.taken_before == 0):
                kind = type(hold.value)
                package = kind.__module__.partition(".")[0].replace("_thread", "threading")
                what = f"a held {package}.{kind.__name__.replace('lock', 'Lock')}"
                place = hold.places[-1] if hold.places else hold.last_place
                yield Leak("lock", what, place, "habit" if hold.is_semaphore else "fault")

    def _databases(self) -> Iterator[Leak]:
        for each in list(self._tracker.databases.values()):
            if each.has_new_transaction:
                place = each.began_at or each.opened_at or ()
                doubt: Doubt = "habit" if each.is_private else "fault"
                yield Leak("transaction", "an open SQLite transaction", place, doubt)
            # A driver may leave one to the garbage collector if it is cancelled while connecting.
            if each.opened_at and is_applications(each.opened_at) and each.is_open:
                yield Leak("descriptor", "an open SQLite connection", each.opened_at, "habit")

    def _processes(self) -> Iterator[Leak]:
        tracker = self._tracker
        if tracker.spawned_at is None:
            return
        children = {child.pid: child for child in tracker.started_children()}
        for pid, child in children.items():
            if child.poll() is None:
                what = f"the running child process {pid} ({child.args!r:.200})"
                yield Leak("process", what, tracker.children[child], "cache")
        for each in self.family.running(children.values()):
            if each.pid not in children:
                what = f"the running child process {each.pid} ({each.command!r:.200})"
                yield Leak("process", what, tracker.spawned_at, "cache")


def open_descriptors() -> dict[int, tuple[int, int]]:
    """The device and inode of each. Windows cannot list them, so there the lowest are tried."""
    try:
        numbers = [*map(int, os.listdir("/proc/self/fd" if HAS_PROC else "/dev/fd"))]
    except OSError:
        numbers = [*range(512)]
    found = {}
    for number in numbers:
        with contextlib.suppress(OSError):
            status = os.fstat(number)
            found[number] = status.st_dev, status.st_ino
    return found


def _describe_descriptor(number: int) -> str:
    with contextlib.suppress(OSError):
        mode = os.fstat(number).st_mode
        if stat.S_ISSOCK(mode) or stat.S_ISFIFO(mode):
            return "a socket" if stat.S_ISSOCK(mode) else "a pipe"
        return os.readlink(f"/proc/self/fd/{number}")
    return f"number {number}"
