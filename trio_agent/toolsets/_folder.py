"""`Folder`: reads and writes files under one folder, and nowhere else.

A path is first resolved, links included, and refused if it ends up outside. It is then opened one
name at a time without following links. So a running command cannot get around the check by putting
a link in place just after it.

Everything here blocks, and is meant for a thread.
"""

import contextlib
import errno
import hashlib
import os
import stat
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

import attrs

from trio_agent import ToolError

MAX_FILE_BYTES = 10 * 2**20


class MissingFileError(ToolError):
    """There is nothing at a path."""


@attrs.frozen
class Folder:
    """Methods take the paths that `locate` returns. Every failure is a `ToolError`."""

    root: Path

    @classmethod
    def at(cls, path: str | os.PathLike[str]) -> "Folder":
        """Raises `FileNotFoundError` or `NotADirectoryError`."""
        root = Path(path).expanduser().resolve()
        if not root.is_dir():
            kind = NotADirectoryError if root.exists() else FileNotFoundError
            raise kind(f"there is no folder at {root}")
        return cls(root)

    def locate(self, path: str | Path) -> Path:
        """Where a model's `path` really is, relative to the root."""
        try:
            real = Path(os.path.realpath(self.root / path))
        except (ValueError, OSError, RecursionError) as error:
            raise ToolError(f"{str(path)!r} is not a valid path: {error}") from None
        if not real.is_relative_to(self.root):
            raise ToolError(f"{path} is outside the folder, or is a link that leads outside it.")
        return real.relative_to(self.root)

    def read(self, path: Path) -> bytes:
        """The whole of a regular file."""

        def opener(name: str, flags: int) -> int:
            # Without O_NONBLOCK, opening a named pipe would wait for a writer.
            return os.open(name, flags | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=parent)

        with (
            self._open_folder(path.parent, path) as parent,
            open(path.name or ".", "rb", opener=opener) as file,
        ):
            status = os.fstat(file.fileno())
            _check_is_regular(path, status)
            if status.st_size > MAX_FILE_BYTES:
                raise ToolError(
                    f"{path} is too large: it has {status.st_size:,} bytes, and the limit is "
                    f"{MAX_FILE_BYTES:,}. Use a command such as head, grep or sed on it."
                )
            return file.read(MAX_FILE_BYTES + 1)

    def write(self, path: Path, data: bytes) -> None:
        """Create or replace a file in one step. It keeps its mode and, if possible, its owner."""
        with self._open_folder(path.parent, path, create=True) as parent:
            try:
                old = os.stat(path.name or ".", dir_fd=parent, follow_symlinks=False)
            except FileNotFoundError:
                old = None
            if old is not None:
                _check_is_regular(path, old)
                if not os.access(path.name, os.W_OK, dir_fd=parent):  # a rename would not ask
                    raise ToolError(f"{path} is read-only.")
            # The name is not random, so a write that runs again after a crash replaces its draft.
            digest = hashlib.sha256(os.fsencode(path.name) + data).hexdigest()
            draft = f".trio-agent-{digest[:16]}.tmp"
            _remove(parent, draft)
            try:
                _write_draft(parent, draft, data, old)
                os.replace(draft, path.name, src_dir_fd=parent, dst_dir_fd=parent)
            finally:
                _remove(parent, draft)

    def entries(self, path: Path) -> list[tuple[str, bool]]:
        """The names in a folder, sorted, and whether each is a folder. A link is not one."""
        with self._open_folder(path, path) as folder, os.scandir(folder) as found:
            return sorted((each.name, each.is_dir(follow_symlinks=False)) for each in found)

    def is_folder(self, path: Path) -> bool:
        with _explained(path):
            return stat.S_ISDIR((self.root / path).lstat().st_mode)

    @contextlib.contextmanager
    def _open_folder(self, path: Path, shown: Path, create: bool = False) -> Iterator[int]:
        flags = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW
        with _explained(shown):
            folder = os.open(self.root, flags)
            try:
                for name in path.parts:
                    if create:
                        with contextlib.suppress(FileExistsError):
                            os.mkdir(name, dir_fd=folder)
                    outer, folder = folder, os.open(name, flags, dir_fd=folder)
                    os.close(outer)
                yield folder
            finally:
                os.close(folder)


def _write_draft(parent: int, name: str, data: bytes, old: os.stat_result | None) -> None:
    """Where the system allows, the draft has no name until it is whole, so a kill leaves none."""
    mode = 0o666 if old is None else 0o600
    try:
        with open(os.open(".", os.O_WRONLY | os.O_TMPFILE, mode, dir_fd=parent), "wb") as file:
            _fill(file, data, old)
            os.link(f"/proc/self/fd/{file.fileno()}", name, dst_dir_fd=parent)
    except (AttributeError, OSError):  # only Linux has such files, and not on every file system
        flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL
        with open(os.open(name, flags, mode, dir_fd=parent), "wb") as file:
            _fill(file, data, old)


def _fill(file: BinaryIO, data: bytes, old: os.stat_result | None) -> None:
    file.write(data)
    file.flush()
    if old is not None:
        with contextlib.suppress(OSError):  # only root can give a file away
            os.fchown(file.fileno(), old.st_uid, old.st_gid)
        os.fchmod(file.fileno(), stat.S_IMODE(old.st_mode))
    os.fsync(file.fileno())


def _remove(parent: int, name: str) -> None:
    with contextlib.suppress(FileNotFoundError):
        os.unlink(name, dir_fd=parent)


def _check_is_regular(path: Path, status: os.stat_result) -> None:
    if stat.S_ISDIR(status.st_mode):
        raise IsADirectoryError
    if not stat.S_ISREG(status.st_mode):
        raise ToolError(f"{path} is not a regular file.")


@contextlib.contextmanager
def _explained(path: Path) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError:
        raise MissingFileError(f"{path} does not exist.") from None
    except IsADirectoryError:
        raise ToolError(f"{path} is a folder, not a file.") from None
    except OSError as error:
        why = "it is a link that cannot be followed" if error.errno == errno.ELOOP else None
        raise ToolError(f"Cannot use {path}: {why or error.strerror}.") from None
