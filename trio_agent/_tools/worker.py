"""The worker that `isolation.py` starts. It reads a call on stdin, and answers on stdout."""

import contextlib
import io
import os
import pickle
import sys
from typing import Any


def main() -> None:
    # Move the exchange to other descriptors, so that `input` and `print` cannot disturb it.
    requests, answers = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    sys.path[:], job = pickle.load(requests)
    answers.write(_work(job))
    for file in (answers, sys.stdout, sys.stderr):
        file.flush()
    os._exit(0)  # without waiting for threads that the function left behind


def _work(job: bytes) -> bytes:
    classes: list[type] = []
    try:
        unpickler = pickle.Unpickler(io.BytesIO(job))
        call, classes = unpickler.load(), unpickler.load()
        return _answer(call(), None, classes)
    except Exception as error:
        from tblib import pickling_support  # type: ignore[import-untyped]

        pickling_support.install(error)  # for its traceback, cause and attributes
        with contextlib.suppress(Exception):
            return _answer(None, error, classes)
        # A cause that cannot be pickled must not change the error's type, which may be `ToolError`.
        if (cause := error.__cause__ or error.__context__) is not None:
            error.add_note(f"It followed {cause!r}")
            error.__cause__ = error.__context__ = None
            with contextlib.suppress(Exception):
                return _answer(None, error, classes)
        return _answer(None, RuntimeError(f"{type(error).__name__}: {error}"), classes)


def _answer(value: Any, error: Exception | None, classes: list[type]) -> bytes:
    import cloudpickle  # type: ignore[import-untyped]

    numbers = {id(cls): number for number, cls in enumerate(classes)}

    class Packer(cloudpickle.Pickler):  # type: ignore[misc]
        def persistent_id(self, value: object) -> int | None:
            return numbers.get(id(value))

    Packer(file := io.BytesIO()).dump((value, error))
    return file.getvalue()


if __name__ == "__main__":
    main()
