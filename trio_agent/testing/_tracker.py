"""Records what one run acquires, and where. `_leaks.py` decides what was left behind.

No one hook sees everything, so there are three:

    an audit hook     files, sockets, temporary files, SQLite connections, and signals to processes
    patched methods   Python classes: threads, `Popen`, and the locks of Trio and asyncio
    a profile hook    C methods, which cannot be patched: `threading.Lock`, SQLite and `os.pipe`

The profile hook slows a run down, so a sweep keeps it on only if the first run had a use for it.

Only the run's own threads are tracked. A server that the test started beforehand is left alone.
"""

import asyncio
import contextlib
import functools
import gc
import inspect
import os
import subprocess
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any, Self

import attrs
import trio

from .._engine.call import ENCLOSING_CALL
from ._patches import patch
from ._places import Place, callers, owner_of, place_of, place_of_parents

_THREAD_LOCKS = (type(threading.Lock()), type(threading.RLock()))
_C_FUNCTIONS = frozenset({"acquire", "execute", "executemany", "executescript", "pipe", "dup"})
_RUN_IN_THREAD = inspect.unwrap(trio.to_thread.run_sync).__code__
_ENGINE = f"{os.sep}trio_agent{os.sep}_engine{os.sep}"
_ONE_RUN_AT_A_TIME = threading.Lock()  # the hooks are global

_active: "Tracker | None" = None


@attrs.define(eq=False)
class Hold:
    """A lock, a limiter or a semaphore that the run has used."""

    reference: weakref.ref[Any]  # a lock that nothing refers to can block nobody
    taken_before: int
    places: list[Place] = attrs.Factory(list)  # of its acquisitions, other than by `with`
    last_place: Place = ()
    by_hand: bool = False  # false if only Trio and the engine took it, for threads and calls

    @property
    def value(self) -> Any:
        return self.reference()

    @property
    def is_held(self) -> bool:
        return (value := self.value) is not None and _taken(value) > self.taken_before

    @property
    def is_semaphore(self) -> bool:
        return isinstance(self.value, trio.Semaphore | threading.Semaphore | asyncio.Semaphore)


def _taken(value: Any) -> int:
    """A number that goes up with each acquisition, and down with each release."""
    if isinstance(value, trio.CapacityLimiter):
        return value.borrowed_tokens
    if isinstance(value, trio.Semaphore):
        return -value.value
    if isinstance(value, threading.Semaphore | asyncio.Semaphore):
        return -int(vars(value)["_value"])  # the standard library has no public way to read this
    if isinstance(value, _THREAD_LOCKS):
        return repr(value).startswith("<locked")  # an RLock has no `locked` before Python 3.14
    return int(value.locked())


@attrs.frozen
class Opening:
    """Where a descriptor came from."""

    place: Place = ()
    must_be_closed: bool = False  # leaving it to the garbage collector is a fault too
    is_foreign: bool = False  # a thread outside the run opened it
    path: str | None = None


@attrs.define(eq=False)
class Database:
    """A SQLite connection."""

    connection: Any
    opened_at: Place | None = None  # None if it is older than the run
    is_private: bool = False  # the run opened it in memory, so no other connection can see it
    began_at: Place = ()
    began_before: bool = False

    @property
    def is_open(self) -> bool:
        return _in_transaction(self.connection) is not None

    @property
    def has_new_transaction(self) -> bool:
        return bool(_in_transaction(self.connection)) and not self.began_before


def _in_transaction(connection: Any) -> bool | None:
    """`None` if the connection is closed."""
    try:
        return bool(connection.in_transaction)
    except sys.modules["sqlite3"].ProgrammingError:
        return None


@attrs.define(eq=False)
class Job:
    """A function that `trio.to_thread.run_sync` is running."""

    place: Place
    thread: int = 0


class Memory:
    """What a sweep remembers from one run to the next."""

    def __init__(self) -> None:
        self.own_threads = weakref.WeakSet[threading.Thread]()
        self.needs_profile = False
        self.connections: set[Any] = set()

    def __enter__(self) -> Self:
        self.find_connections()
        gc.freeze()  # so that a collection after a run looks only at what the sweep has made
        return self

    def __exit__(self, *_raised: object) -> None:
        gc.unfreeze()

    def find_connections(self) -> None:
        """Find the SQLite connections that exist now. The next run may begin a transaction."""
        if sqlite3 := sys.modules.get("sqlite3"):
            kinds = {sqlite3.Connection, *sqlite3.Connection.__subclasses__()}
            self.connections.update(
                each for each in gc.get_referrers(*kinds) if type(each) in kinds
            )


class Tracker:
    """Records one run, which must take place inside `with tracker.tracking(...)`."""

    def __init__(self, memory: Memory) -> None:
        self.holds: dict[int, Hold] = {}
        self._descriptors: dict[int, Opening] = {}
        self.sockets: list[tuple[Any, Opening]] = []
        self.temporary_files: dict[str, Place] = {}
        self.files_of_tools: dict[str, Place] = {}
        self.databases = {
            id(each): Database(each, began_before=bool(_in_transaction(each)))
            for each in memory.connections
        }
        self.threads: dict[threading.Thread, Place] = {}
        self.jobs: set[Job] = set()
        self.children: dict[subprocess.Popen[Any], Place] = {}
        self.spawned_at: Place | None = None  # the latest start of a process, by any means
        self.sent_signals = self.opened_databases = False
        self.starts_jobs = True
        self.places: set[Place] = set()  # every place that acquired something
        self._frames: list[FrameType] = []
        self._memory = memory
        self._thread = threading.get_ident()
        self._local = threading.local()
        self._profiles = False

    @contextlib.contextmanager
    def tracking(self, *, first_run: bool) -> Iterator[None]:
        global _active
        with _ONE_RUN_AT_A_TIME, contextlib.ExitStack() as stack:
            _add_audit_hook()
            self._patch_classes(stack)
            if (first_run or self._memory.needs_profile) and sys.getprofile() is None:
                self._profiles = True
                stack.callback(threading.setprofile, threading.getprofile())
                stack.callback(sys.setprofile, None)
                threading.setprofile(_profile)
                sys.setprofile(_profile)
            _active = self
            try:
                yield
            finally:
                _active = None

    def started_children(self) -> "list[subprocess.Popen[Any]]":
        """The keys of `children`, without those that failed to start or are still starting."""
        return [child for child in list(self.children) if getattr(child, "pid", None)]

    def let_go(self) -> None:
        """Drop the references that have kept the garbage collector from cleaning up."""
        self._frames, self.sockets, self.databases, self.children = [], [], {}, {}

    def opening_of(self, number: int, identity: tuple[int, int]) -> Opening:
        """Where an open descriptor came from. `identity` is its device and its inode."""
        for sock, opening in self.sockets:
            if sock.fileno() == number:
                return opening
        opening = self._descriptors.get(number, Opening())
        with contextlib.suppress(OSError):  # its file may have been removed or renamed
            status = os.stat(opening.path) if opening.path else None
            if status and (status.st_dev, status.st_ino) != identity and os.fstat(number).st_nlink:
                return Opening()  # C code has reused the number
        return opening

    def _is_own_thread(self) -> bool:
        return (
            threading.get_ident() == self._thread
            or hasattr(self._local, "place")
            or threading.current_thread() in self._memory.own_threads
        )

    def place(self) -> Place:
        """Where the run is now. In a job's thread, that includes where the job was started."""
        frames = list(callers(sys._getframe()))
        # Keeping a frame keeps its variables. Otherwise Python would close a forgotten file as
        # soon as the function that opened it was cancelled, and hide the leak.
        self._frames += [frame for frame in frames if owner_of(frame) == "application"]
        place: Place = place_of(frames) + getattr(self._local, "place", ())
        place = place or place_of_parents()
        self.places.add(place)
        return place

    # The audit hook

    def audited(self, event: str, args: tuple[Any, ...]) -> None:
        if event == "socket.__new__":
            self.sockets.append((args[0], self._opening(must_be_closed=True)))
        elif event == "open" and isinstance(args[0], int):
            self._descriptors[args[0]] = self._opening(must_be_closed=False)
        elif event in ("open", "sqlite3.connect"):
            self._expect_descriptors(1, _absolute(args[0]) if event == "open" else None)
        if not self._is_own_thread():
            return
        if event in ("tempfile.mkstemp", "tempfile.mkdtemp"):
            self.temporary_files[_absolute(args[0])] = self.place()
        elif event == "os.mkdir" or (event == "open" and args[2] & os.O_CREAT):
            if (
                ENCLOSING_CALL.get()
                and not isinstance(args[0], int)
                and not os.path.lexists(args[0])
            ):
                self.files_of_tools[_absolute(args[0])] = self.place()
        elif event == "sqlite3.connect":
            self._local.database = args[0]
        elif event == "sqlite3.connect/handle":
            self.opened_databases = True
            in_memory = getattr(self._local, "database", None) in (":memory:", "")
            self.databases[id(args[0])] = Database(args[0], self.place(), in_memory)
        elif event in ("os.kill", "os.killpg"):
            self.sent_signals |= args[1] != 0
        elif event in _SPAWNS:
            self.spawned_at = self.place()

    def _opening(self, *, must_be_closed: bool) -> Opening:
        if self._is_own_thread():
            return Opening(self.place(), must_be_closed)
        return Opening(is_foreign=True)

    def _expect_descriptors(self, count: int, path: str | None = None) -> None:
        """The hooks run before a descriptor exists, but it will get the lowest free number."""
        with contextlib.suppress(OSError):
            free = os.pipe()
            for number in free:
                os.close(number)
            opening = attrs.evolve(self._opening(must_be_closed=path is not None), path=path)
            self._descriptors.update(dict.fromkeys(free[:count], opening))

    # The profile hook

    def calls_c_function(self, function: Any, caller: FrameType) -> None:
        owner = getattr(function, "__self__", None)
        if not self._is_own_thread() or owner_of(caller) not in ("application", "package"):
            return
        if isinstance(owner, _THREAD_LOCKS):
            self._acquires(owner, caller)
        elif function in (os.pipe, os.dup):
            self._expect_descriptors(2 if function is os.pipe else 1)
        elif database := self._database_of(owner):
            if not _in_transaction(database.connection):
                database.began_at = self.place()
        else:
            return
        self._memory.needs_profile = True

    def _database_of(self, owner: object) -> Database | None:
        sqlite3 = sys.modules.get("sqlite3")
        if sqlite3 is None or not isinstance(owner, sqlite3.Connection | sqlite3.Cursor):
            return None
        connection = owner.connection if isinstance(owner, sqlite3.Cursor) else owner
        new = Database(connection, began_before=bool(_in_transaction(connection)))
        return self.databases.setdefault(id(connection), new)

    # Patched methods

    def _patch_classes(self, stack: contextlib.ExitStack) -> None:
        for kind, name in (
            (trio.Lock, "acquire_nowait"),  # which Trio's `acquire` always tries first
            (trio.StrictFIFOLock, "acquire_nowait"),
            (trio.Semaphore, "acquire_nowait"),
            (trio.CapacityLimiter, "acquire_on_behalf_of_nowait"),
            (threading.Semaphore, "acquire"),
            (asyncio.Lock, "acquire"),
            (asyncio.Semaphore, "acquire"),
        ):
            patch(stack, kind, name, functools.partial(self._before, self._acquires))
        for kind in (trio.Semaphore, threading.Semaphore, asyncio.Semaphore):
            patch(stack, kind, "release", functools.partial(self._before, self._releases))
        patch(stack, threading.Thread, "start", functools.partial(self._before, self._starts))
        patch(stack, subprocess.Popen, "__init__", functools.partial(self._before, self._spawns))
        patch(stack, trio.to_thread, "run_sync", self._track_jobs)

    def _before(self, note: Callable[[Any, FrameType], None], method: Any) -> Any:
        def noting(value: Any, /, *args: Any, **kwargs: Any) -> Any:
            if self._is_own_thread():
                note(value, sys._getframe(1))
            return method(value, *args, **kwargs)

        return noting

    def _hold(self, value: Any) -> Hold:
        if id(value) not in self.holds or self.holds[id(value)].value is not value:
            self.holds[id(value)] = Hold(weakref.ref(value), _taken(value))
        return self.holds[id(value)]

    def _releases(self, value: Any, _caller: FrameType) -> None:
        self._hold(value)  # a semaphore that is used as a signal is released first

    def _acquires(self, value: Any, caller: FrameType) -> None:
        by_with = False
        for frame in callers(caller):
            by_with |= frame.f_code.co_name == "__aenter__" and owner_of(frame) != "application"
            if frame.f_code is _RUN_IN_THREAD or _ENGINE in frame.f_code.co_filename:
                self._hold(value)
                return
            if owner_of(frame) == "python" and isinstance(value, threading.Semaphore):
                return  # a thread pool counts its idle threads with one
            if owner_of(frame) not in ("trio", "python"):
                break
        hold = self._hold(value)
        hold.last_place, hold.by_hand = self.place(), True
        if not by_with:
            hold.places.append(hold.last_place)

    def _starts(self, thread: threading.Thread, caller: FrameType) -> None:
        if owner_of(caller) == "trio":  # which keeps idle threads for reuse: see `jobs` instead
            return
        self._memory.own_threads.add(thread)
        if not caller.f_code.co_filename.startswith(os.path.dirname(__file__)):
            self.threads[thread] = self.place()

    def _spawns(self, child: "subprocess.Popen[Any]", _caller: FrameType) -> None:
        self.children[child] = self.place()

    def _track_jobs(self, run_sync: Any) -> Any:
        async def tracked(fn: Any, /, *args: Any, **options: Any) -> Any:
            if not self._is_own_thread():
                return await run_sync(fn, *args, **options)
            if isinstance(lock := getattr(fn, "__self__", None), _THREAD_LOCKS):
                self._acquires(lock, sys._getframe(1))
            return await run_sync(self._run_job, Job(self.place()), fn, *args, **options)

        return tracked

    def _run_job(self, job: Job, fn: Any, *args: Any) -> Any:
        job.thread, self._local.place = threading.get_ident(), job.place
        self.jobs.add(job)
        sys.setprofile(_profile if self._profiles else None)
        try:
            return fn(*args) if self.starts_jobs else None
        finally:
            sys.setprofile(None)
            del self._local.place
            self.jobs.remove(job)


def _absolute(path: Any) -> str:
    return os.path.abspath(os.fsdecode(path))


_SPAWNS = frozenset({"subprocess.Popen", "os.fork", "os.forkpty", "os.posix_spawn", "os.system"})
_EVENTS = _SPAWNS | {
    "open", "os.kill", "os.killpg", "os.mkdir", "socket.__new__", "sqlite3.connect",
    "sqlite3.connect/handle", "tempfile.mkdtemp", "tempfile.mkstemp",
}  # fmt: skip


@functools.cache
def _add_audit_hook() -> None:
    """Python cannot remove an audit hook, so there is one, which is idle between runs."""

    def hook(event: str, args: tuple[Any, ...]) -> None:
        if event in _EVENTS and (tracker := _active) is not None:
            tracker.audited(event, args)

    sys.addaudithook(hook)


def _profile(frame: FrameType, event: str, function: Any) -> None:
    if event == "c_call" and function.__name__ in _C_FUNCTIONS and (tracker := _active):
        tracker.calls_c_function(function, frame)
