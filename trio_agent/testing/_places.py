"""Places in the application's code, for failure messages."""

import functools
import gc
import inspect
import linecache
import os
import sysconfig
from collections.abc import Container, Iterable, Iterator
from pathlib import Path
from types import CodeType, CoroutineType, FrameType, GeneratorType
from typing import Any, Literal

import attrs
import trio

Owner = Literal["trio", "trio_agent", "python", "package", "application"]

_FOLDERS: list[tuple[str, Owner]] = [
    (str(Path(trio.__file__).parent), "trio"),
    (str(Path(trio.__file__).parent.with_name("outcome")), "trio"),  # which Trio calls code through
    (str(Path(__file__).parent.parent), "trio_agent"),
    (sysconfig.get_path("purelib"), "package"),
    (sysconfig.get_path("platlib"), "package"),
    (sysconfig.get_path("stdlib"), "python"),
]
_TRIO_RUN = inspect.unwrap(trio.run).__code__


@attrs.frozen
class Line:
    code: CodeType
    number: int


Place = tuple[Line, ...]
"""A stack, innermost line first."""


@functools.cache
def _owner_of_file(name: str) -> Owner:
    if name.startswith(("<frozen ", "<attrs ", "<cattrs ")):
        return "python"
    for folder, owner in _FOLDERS:
        if name.startswith(folder + os.sep):
            return owner
    return "package" if f"{os.sep}site-packages{os.sep}" in name else "application"


def owner_of(frame: FrameType) -> Owner:
    """Whose code `frame` is running."""
    return _owner_of_file(frame.f_code.co_filename)


def callers(frame: FrameType | None) -> Iterator[FrameType]:
    """`frame` and its callers, as far as `trio.run`."""
    while frame is not None and frame.f_code is not _TRIO_RUN:
        yield frame
        frame = frame.f_back


def awaited_frames(coroutine: Any) -> list[FrameType]:
    """The frames that a suspended coroutine is waiting in, innermost first."""
    frames = []
    while True:
        if frame := getattr(coroutine, "cr_frame", None):
            frames.append(frame)
            coroutine = coroutine.cr_await
        elif frame := getattr(coroutine, "ag_frame", None):
            frames.append(frame)
            coroutine = coroutine.ag_await
        elif type(coroutine).__name__.startswith(("async_generator_", "anext_")):
            # One step of an async generator, which has no attribute that leads to the generator.
            coroutine = next(iter(gc.get_referents(coroutine)), None)
        else:
            return frames[::-1]


def may_await(coroutine: Any, names: Container[str]) -> bool:
    """Whether a suspended coroutine may be waiting in a function with one of these `names`.

    This is several times faster than reading its frames, and it is asked after each step.
    """
    while type(coroutine) is CoroutineType:
        if coroutine.__name__ in names:
            return True
        coroutine = coroutine.cr_await
    # Trio's own waits end in a generator. Anything else, such as an async generator, hides more.
    return coroutine is not None and (
        type(coroutine) is not GeneratorType or coroutine.gi_yieldfrom is not None
    )


def place_of(frames: Iterable[FrameType]) -> Place:
    """The application's lines among `frames` or, if it has none, those of installed packages."""
    frames = list(frames)
    own = [frame for frame in frames if owner_of(frame) == "application"]
    shown = own or [frame for frame in frames if owner_of(frame) == "package"]
    return tuple(Line(frame.f_code, frame.f_lineno) for frame in shown)


def place_of_task(task: trio.lowlevel.Task) -> Place:
    return place_of(reversed([frame for frame, _ in task.iter_await_frames()]))


def place_of_parents() -> Place:
    """For a task that a library started, where the task that called the library is waiting."""
    nursery = trio.lowlevel.current_task().parent_nursery if trio.lowlevel.in_trio_task() else None
    while nursery is not None:
        if place := place_of_task(nursery.parent_task):
            return place
        nursery = nursery.parent_task.parent_nursery
    return ()


def is_applications(place: Place) -> bool:
    return any(_owner_of_file(line.code.co_filename) == "application" for line in place)


def show(*places: Place) -> str:
    """The places as indented text that starts on a new line. No line is shown twice."""
    return "".join(
        dict.fromkeys(
            f"\n  {'from' if depth else 'at'} {line.code.co_filename}:{line.number}, "
            f"in {line.code.co_name}"
            f"\n    {linecache.getline(line.code.co_filename, line.number).strip()}"
            for place in places
            for depth, line in enumerate(place)
        )
    )
