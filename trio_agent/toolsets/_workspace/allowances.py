"""What a person has allowed for the rest of a conversation.

An allowance is a user's message, so it is saved with its conversation and reaches no other. Its id
marks it, so no text from a model, a tool or a file can pass for one. Code that lets a client choose
a message's id must refuse those for which `is_allowance` is true, as the web app does.
"""

import re
import shlex
import uuid
from collections.abc import Iterable, Mapping
from typing import Any

from trio_agent import Message

FILE_CHANGES = ("write_file", "edit_file")
COMMANDS = ("shell", "start_job")

_ID_PREFIX = "allowance_"
_COMMAND = "For the rest of this conversation, you may run this command without asking: "
_PATTERN = "For the rest of this conversation, you may run commands like this without asking: "
_EDITS = "For the rest of this conversation, you may write and edit files without asking."

# One program and its arguments, with nothing that makes a shell run, expand or redirect anything
# but file names. Whatever this does not recognise needs approval.
_SIMPLE_COMMAND = re.compile(r"""(?:[\w@%+=:,./*? \t-]|'[^']*+'|"[^"$`\\]*+")++""")


def allow_command(command: str) -> Message:
    """Let a workspace run exactly this command without approval, for the rest of a conversation.

    Args:
        command: The whole command line. No character in it has a special meaning.

    Returns:
        A message. Give it to the conversation as `human_input`, with `stream.send`, or in
        `history`. It does not approve a call that is waiting already.

    Raises:
        ValueError: The command is empty.
    """
    if not command.strip():
        raise ValueError("the command to allow is empty")
    return _allowance(_COMMAND + command)


def allow_pattern(pattern: str) -> Message:
    """Let a workspace run a family of commands without approval, for the rest of a conversation.

    A pattern matches only one program with plain arguments. It never matches a command with `;`,
    `&`, `|`, a redirection, `$`, backquotes, brackets or a second line, outside single quotes.

    Args:
        pattern: The words that a command must have, as in `git status`. A last word of `*` stands
            for any further arguments, or none, as in `pytest *`.

    Returns:
        A message, as for `allow_command`.

    Raises:
        ValueError: The pattern is not of that form.
    """
    words = _words(pattern) or []
    fixed = words[:-1] if pattern.split()[-1:] == ["*"] else words
    if not fixed or any("*" in word or "?" in word for word in fixed):
        raise ValueError(
            "a pattern is one program and plain arguments, and may end in a separate *, as in "
            f"'pytest *'; {pattern!r} is not"
        )
    return _allowance(_PATTERN + pattern)


def allow_edits() -> Message:
    """Let a workspace write and edit its files without approval, for the rest of a conversation.

    Returns:
        A message, as for `allow_command`.
    """
    return _allowance(_EDITS)


def is_allowance(message: Message) -> bool:
    """Whether `message` is marked as an allowance, whatever its text.

    The mark is in its id. If you take messages' ids from a client, refuse any that has the mark.

    Args:
        message: Any message.
    """
    return message.role == "user" and (message.id or "").startswith(_ID_PREFIX)


def is_allowed(messages: Iterable[Message], tool_name: str, input: Mapping[str, Any]) -> bool:
    """Whether an allowance among `messages` covers a call of one of a workspace's tools.

    Args:
        messages: A conversation, or just some allowances.
        tool_name: The tool's id.
        input: The call's validated arguments.
    """
    texts = [each.text for each in messages if is_allowance(each)]
    if tool_name in FILE_CHANGES:
        return _EDITS in texts
    if tool_name not in COMMANDS:
        return False
    command = input["command"]
    patterns = [text.removeprefix(_PATTERN) for text in texts if text.startswith(_PATTERN)]
    return _COMMAND + command in texts or any(_matches(each, command) for each in patterns)


def _allowance(text: str) -> Message:
    return Message("user", text, id=_ID_PREFIX + uuid.uuid4().hex)


def _words(command: str) -> list[str] | None:
    return shlex.split(command) if _SIMPLE_COMMAND.fullmatch(command) else None


def _matches(pattern: str, command: str) -> bool:
    wanted, words = _words(pattern), _words(command)
    if not wanted or not words:
        return False
    return words[: len(wanted) - 1] == wanted[:-1] if wanted[-1] == "*" else words == wanted
