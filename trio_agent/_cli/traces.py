"""`trio-agent trace`, and putting a trace in a file."""

import argparse
import os
import tempfile
from pathlib import Path
from typing import Any

from trio_agent import Run
from trio_agent.integrations.trace import render_trace
from trio_agent.stores import open_store

from .opening import stored_run
from .terminal import CommandError, Style, Terminal

_MARK = b'<meta name="generator" content="trio-agent">'


async def trace(args: argparse.Namespace, terminal: Terminal) -> int:
    async with open_store(args.store, create=False) as store:
        run = await stored_run(store, args.run)
    save_trace(run, args.output, terminal)
    return 0


def check_destination(path: Path) -> None:
    """Refuse a path that cannot be a file, or that holds anything but an earlier trace."""
    if path.is_dir():
        raise CommandError(f"cannot write {path}: it is a folder")
    if not path.parent.is_dir():
        raise CommandError(f"cannot write {path}: there is no folder {path.parent}")
    if path.is_file():
        with path.open("rb") as file:
            start = file.read(200)
        if start and _MARK not in start:
            raise CommandError(f"{path} exists and is not a trace: remove it, or choose another")


def save_trace(run: Run[Any], path: Path | None, terminal: Terminal) -> None:
    """Write to `path`, or else to a new temporary file, and say where."""
    page = render_trace(run)
    if path is None:
        descriptor, name = tempfile.mkstemp(".html", "trio-agent-trace-")
        os.close(descriptor)
        path = Path(name)
    check_destination(path)
    try:
        path.write_text(page, encoding="utf-8")
    except OSError as error:
        raise CommandError(f"cannot write {path}: {error.strerror}") from None
    terminal.line((Style.BOLD, "Trace: "), str(path.absolute()))
