"""Prints a coding agent's work: its text, one line for each call, and commands' live output."""

import re
from contextlib import AbstractAsyncContextManager
from typing import Any

import trio_agent as ta

from .markdown import MarkdownStream
from .terminal import Style, Terminal, as_text, clip
from .timeline import Timeline

_SUBJECTS = ("command", "pattern", "path", "name", "job")
_NOTE = re.compile(r"^\[(.*?)(?:; version \S+)?\]\Z", re.MULTILINE)
_GUTTER = "  │ "  # before each line of output, so that none can pass for a question of ours


class CodingView(Timeline):
    def __init__(self, terminal: Terminal) -> None:
        super().__init__(terminal)
        self._markdown = MarkdownStream() if terminal.is_screen else None

    async def follow(self, opening: AbstractAsyncContextManager[ta.Stream[Any]]) -> ta.Run[Any]:
        try:
            return await super().follow(opening)
        finally:
            if self._markdown is not None:
                self._markdown.finish()

    def note(self, name: str, text: str, style: Style = Style.DIM) -> None:
        self._terminal.line((style, clip(f"{name}: {text}", 3 * self._terminal.width)))

    def _show(self, event: ta.Event) -> None:
        if self._markdown is not None:
            if isinstance(event, ta.TextDeltaEvent) and not event.path:
                self._terminal.end_line()
                self._markdown.add(event.delta)
                return
            if not isinstance(event, ta.DeltaEvent | ta.CheckpointSavedEvent):
                self._markdown.finish()
        if isinstance(event, ta.HistoryShortenedEvent):
            self.note("history", f"{event.count:,} earlier messages {event.how}")
        super()._show(event)
        if isinstance(event, ta.ModelRequestedEvent) and self._terminal.is_screen:
            self._terminal.line((Style.DIM, "Waiting for the model…"), passing=True)

    def _show_call(self, event: ta.ToolEvent) -> None:
        terminal, room = self._terminal, max(self._terminal.width - 5, 12)
        match event:
            case ta.ToolStartedEvent():
                subject = clip(_subject(event.call.input), max(room - len(event.tool_name), 12))
                terminal.line((Style.CYAN, "● "), (Style.BOLD, event.tool_name), " ", subject)
            case ta.ToolPreliminaryResultEvent(result=str(text)) if event.tool_name == "shell":
                terminal.flow(re.sub("\r\n?", "\n", text), _GUTTER)
            case ta.ToolPreliminaryResultEvent():
                terminal.line(
                    (Style.DIM, _GUTTER + clip(as_text(event.result), room)), passing=True
                )
            case ta.ToolCompletedEvent():
                terminal.line((Style.DIM, "  └ " + clip(_outcome(event.result), room)))
            case ta.ToolFailedEvent():
                self._shown.add((event.tool_call_id, event.outcome))
                terminal.line((Style.RED, "  ✗ " + clip(_outcome(event.error), 3 * room)))
            case ta.ToolCancelledEvent():
                self._shown.add((event.tool_call_id, event.outcome))
                terminal.line((Style.YELLOW, f"  ■ {event.outcome}"))


def _subject(input: Any) -> str:
    """The argument that says most about a call."""
    found = (input[key] for key in _SUBJECTS if isinstance(input.get(key), str))
    return next(found, as_text(input) if input else "")


def _outcome(result: Any) -> str:
    """A result in one line. A workspace's tools end theirs with a note in brackets."""
    if not isinstance(result, str):
        return as_text(result)
    first, *rest = result.strip().split("\n")
    if rest and rest[-1].startswith("[") and (note := _NOTE.match(rest[-1])):
        return note[1]
    if rest:
        return f"{len(rest) + 1:,} lines"
    return note[1] if (note := _NOTE.match(first)) else first
