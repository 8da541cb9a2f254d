"""Which version of each file a model has seen.

Each result of a file tool ends with the file's version: a hash of its path and a hash of its
content. So the conversation itself is the record. It is saved with the run, and is shared with no
other conversation.
"""

import hashlib
import itertools
import os
import re
from collections.abc import Sequence
from pathlib import Path

from trio_agent import Message, ToolContext


def version_of(path: Path, data: bytes) -> str:
    return f"{_hash(os.fsencode(path))}-{_hash(data)}"


def last_seen(path: Path, context: ToolContext, messages: Sequence[Message]) -> str | None:
    """The version of `path` that the latest result about it gave, in this run or an earlier one."""
    note = re.compile(rf"; version ({_hash(os.fsencode(path))}-[0-9a-f]+)\]")
    results = (each.result for each in context.earlier_results())
    this_run = (result[-40:] for result in results if isinstance(result, str))
    # Of an earlier run's script only the result is known, and the note may be anywhere in that.
    conversation = (each.text for each in reversed(messages) if each.role == "tool")
    for text in itertools.chain(this_run, conversation):
        if versions := note.findall(text):
            return str(versions[-1])
    return None


def _hash(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:10]
