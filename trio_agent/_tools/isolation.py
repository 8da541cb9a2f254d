"""`isolation="process"`: a plain function in a new interpreter, which can be killed.

Each call has a worker of its own, since a pool would outlive the run. cloudpickle carries the
function there, so unlike with `multiprocessing` the application's script is not run again.
"""

import contextlib
import functools
import io
import os
import pickle
import pkgutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import cloudpickle  # type: ignore[import-untyped]
import trio

from .._core.errors import describe
from .definition import Body, Tool
from .process import open_process

# Run by its path, so that it starts without importing this package or Trio.
_WORKER = [sys.executable, "-P", str(Path(__file__).with_name("worker.py"))]


async def run_isolated(tool: Tool, body: Body, input: Any) -> Any:
    job, classes = _pack(body, input, tool)
    with tempfile.TemporaryFile() as answer:
        # The worker runs the application's own code, so it gets the whole environment.
        async with open_process(
            _WORKER, env=os.environ, cleanup_timeout=0, stdin=subprocess.PIPE, stdout=answer
        ) as worker:
            assert worker.stdin is not None
            with contextlib.suppress(trio.BrokenResourceError):  # its exit status says why
                await worker.stdin.send_all(pickle.dumps((sys.path, job)))
            status = await worker.wait()
        if status or not answer.tell():
            how = f"exited with status {status}"
            if status < 0:
                how = f"was killed by signal {-status} ({signal.strsignal(-status)})"
            raise ChildProcessError(f"the worker process {how} before it gave a result")
        answer.seek(0)
        value, error = _Unpacker(answer, classes).load()
    if error is not None:
        raise error
    return value


def _pack(body: Body, input: Any, tool: Tool) -> tuple[bytes, list[type]]:
    """Pickle the call. Returns the pickle, and the classes that it refers to."""
    fn: Any = tool.execute
    call = functools.partial(body.call, input, None) if fn is body else functools.partial(fn, input)
    try:
        return _Packer.pack(call)
    except Exception as error:
        # A decorated function cannot be pickled by name, because the name now refers to its tool.
        # So it is copied with its globals. If those cannot be, the worker imports the tool instead.
        if name := _importable_name(body):
            with contextlib.suppress(Exception):
                return _Packer.pack(functools.partial(_call_by_name, name, input))
        raise TypeError(
            "isolation='process' must pickle the function, what it refers to and its input: "
            + describe(error)
        ) from error


def _importable_name(body: Body) -> str | None:
    for module_name, module in sys.modules.copy().items():
        if module_name != "__main__":
            for name, value in getattr(module, "__dict__", {}).items():
                if type(value) is Tool and value.compiled.body is body:
                    return f"{module_name}:{name}"
    return None


def _call_by_name(name: str, input: Any) -> Any:
    return pkgutil.resolve_name(name).compiled.body.call(input, None)


class _Packer(cloudpickle.Pickler):  # type: ignore[misc]
    """Numbers the classes that it sends, so that the worker's answer can refer to them by number.

    If a class came back as a copy, cloudpickle would overwrite the original's methods.
    """

    _classes: list[type]

    @classmethod
    def pack(cls, call: object) -> tuple[bytes, list[type]]:
        self = cls(file := io.BytesIO())
        self._classes = []
        self.dump(call)
        self.dump(classes := self._classes.copy())
        return file.getvalue(), classes

    def reducer_override(self, value: object) -> Any:
        if isinstance(value, type):
            self._classes.append(value)
        return super().reducer_override(value)


class _Unpacker(pickle.Unpickler):
    def __init__(self, file: Any, classes: list[type]) -> None:
        super().__init__(file)
        self._classes = classes

    def persistent_load(self, number: int) -> type:
        return self._classes[number]
