"""A word index of the files in one folder. It never reads a file outside that folder."""

import itertools
import os
import re
import unicodedata
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from trio_agent import CancelSignal, ToolError

MOST_FILES = 2000
_MOST_BYTES = 64 * 1024  # of each file
_WORD = re.compile(r"[^\W\d_]{3,}")


class Index:
    def __init__(self, root: Path) -> None:
        self.root = root.resolve()
        self._words: dict[str, Counter[str]] = {}

    def scan(self, path: str, signal: CancelSignal) -> list[Path]:
        """Up to `MOST_FILES` files under `path`. Raises `ToolError` if that is outside the root."""
        folder = (self.root / path).resolve()
        inside = folder.is_relative_to(self.root) and folder.is_dir()
        if not inside or any(part[0] == "." for part in folder.relative_to(self.root).parts):
            raise ToolError("Only the project's folder, '.', and its subfolders can be indexed.")
        return list(itertools.islice(_walk(folder, signal), MOST_FILES))

    def add(self, file: Path) -> bool:
        """Count a file's words. Returns whether it could be read."""
        try:
            with file.open("rb") as opened:
                text = opened.read(_MOST_BYTES).decode(errors="replace")
        except OSError:
            return False
        self._words[file.relative_to(self.root).as_posix()] = Counter(_WORD.findall(_plain(text)))
        return True

    def search(self, word: str) -> Counter[str]:
        """How often each file has `word`."""
        return +Counter({name: words[_plain(word)] for name, words in list(self._words.items())})


def _plain(text: str) -> str:
    return unicodedata.normalize("NFC", text.lower())


def _walk(folder: Path, signal: CancelSignal) -> Iterator[Path]:
    """Regular files that are not hidden. No link is followed, since one may lead outside."""
    for parent, folders, names in os.walk(folder):
        signal.raise_if_cancelled()
        folders[:] = sorted(name for name in folders if not name.startswith((".", "__pycache__")))
        for name in sorted(names):
            file = Path(parent, name)
            if not name.startswith(".") and not os.path.islink(file) and os.path.isfile(file):
                yield file
