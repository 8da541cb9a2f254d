"""Which version of each file a model has seen.

Each result of a file tool ends with the file's version: a hash of its path and a hash of its
content. So the conversation itself is the record. It is saved with the run, and is shared with no
other conversation.

A tool cannot see the results of the reply that it is part of, or of calls inside a durable tool.
`RecentVersions` keeps those in memory.
"""

import hashlib
import os
import re
from collections.abc import Sequence
from pathlib import Path

from trio_agent import Message

_REMEMBERED = 10_000


def version_of(path: Path, data: bytes) -> str:
    return f"{_hash(os.fsencode(path))}-{_hash(data)}"


def version_in(messages: Sequence[Message], path: Path) -> str | None:
    """The version of `path` that the latest result about it gave."""
    ending = re.compile(rf"; version ({_hash(os.fsencode(path))}-[0-9a-f]+)\]\Z")
    for message in reversed(messages):
        if message.role == "tool" and (found := ending.search(message.text[-40:])):
            return found[1]
    return None


class RecentVersions:
    """The latest versions that runs in this process have seen. The caller holds a lock."""

    def __init__(self) -> None:
        self._versions: dict[tuple[str, Path], str] = {}

    def get(self, run_id: str, path: Path) -> str | None:
        return self._versions.get((run_id, path))

    def note(self, run_id: str, path: Path, version: str) -> None:
        self._versions.pop((run_id, path), None)
        self._versions[run_id, path] = version
        if len(self._versions) > _REMEMBERED:
            del self._versions[next(iter(self._versions))]


def _hash(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:10]
