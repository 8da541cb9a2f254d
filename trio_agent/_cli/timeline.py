"""Prints a run's events as they happen, with a lane for each running call."""

import signal
import textwrap
from contextlib import AbstractAsyncContextManager
from typing import Any

import attrs
import trio

import trio_agent as ta

from .terminal import Part, Style, Terminal, as_text, as_time, clip, one_line

_LANES = 3  # drawn always; more appear as they are needed, up to `_MOST_LANES`
_MOST_LANES = 8
_NAME_COLUMNS = 16
_LASTING = 5  # a call's progress after this many reports shares one line of the screen

_Marks = dict[int, Part]  # what to draw in a lane, in place of its line


@attrs.define
class _Call:
    lane: int
    reports: int = 0


class Timeline:
    """Prints one run, through all of its continuations. `speaker` goes before the model's text."""

    def __init__(self, terminal: Terminal, speaker: str = "") -> None:
        self._terminal = terminal
        self._speaker = speaker
        self._began = trio.current_time()
        self._calls: dict[str, _Call] = {}
        self._lanes = [0] * _MOST_LANES  # how many calls are in each; the last is shared
        self._shown: set[tuple[str, str]] = set()  # call ids, with how each ended badly
        self._speaking = False
        self._failure = ""

    async def follow(self, opening: AbstractAsyncContextManager[ta.Stream[Any]]) -> ta.Run[Any]:
        """Show a stream to its end. Ctrl-C cancels the run, and a second one raises as usual."""
        token, usual = trio.lowlevel.current_trio_token(), signal.getsignal(signal.SIGINT)
        async with opening as stream:

            def cancel(*_: object) -> None:
                signal.signal(signal.SIGINT, usual)
                token.run_sync_soon(self._terminal.erase_echo)
                token.run_sync_soon(stream.cancel)

            signal.signal(signal.SIGINT, cancel)
            try:
                async for event in stream.events(nested=True):
                    self._show(event)
                return await stream.result()
            finally:
                signal.signal(signal.SIGINT, usual)
                self._terminal.end_line()

    def note(self, name: str, text: str, style: Style = Style.DIM) -> None:
        """Add a line that belongs to no lane."""
        self._rows(name, text, {}, style)

    def _show(self, event: ta.Event) -> None:
        match event:
            case ta.ToolPreliminaryResultEvent() if event.path:
                pass  # a sub-agent's progress is also reported as that of the call that runs it
            case ta.ToolEvent():
                self._show_call(event)
            case ta.WaitEvent():
                self._show_wait(event)
            case _ if event.path:
                pass  # a sub-agent's text is meant for its caller
            case ta.ModelRequestedEvent():
                self._speaking = False
                if event.attempt > 1:
                    self.note(
                        "model", f"attempt {event.attempt}, after {self._failure}", Style.YELLOW
                    )
            case ta.ModelFailedEvent():
                self._failure = event.error
            case ta.TextDeltaEvent():
                if self._speaker and not self._speaking:
                    self._terminal.line()
                    self._terminal.label((Style.BOLD, self._speaker))
                self._speaking = True
                self._terminal.flow(event.delta.replace("\n", "\n" + " " * len(self._speaker)))
            case ta.StepCompletedEvent():
                # A rejected call, or one that the model got wrong, has no events of its own.
                for result in event.step.tool_results:
                    ending = (result.tool_call_id, result.outcome)
                    if result.error and ending not in self._shown:
                        self._shown.add(ending)
                        self.note(result.tool_name, result.error, Style.YELLOW)
            case ta.RunStoppedEvent():
                self.note("stopped", event.run.stop_reason or "", Style.YELLOW)

    def _show_wait(self, event: ta.WaitEvent) -> None:
        name = _indented("wait" if event.name else "sleep", _full_id(event, event.wait_id))
        words = [f"for {event.name}"] if event.name else []
        if isinstance(event, ta.WaitEndedEvent):
            words.append("is over" if event.outcome == "completed" else "timed out")
        elif isinstance(event, ta.WaitBeganEvent) and event.until is not None:
            words.append(f"until {as_time(event.until)}")
        self.note(name, " ".join(words), Style.YELLOW)

    def _show_call(self, event: ta.ToolEvent) -> None:
        call_id = _full_id(event, event.tool_call_id)
        name = _indented(event.tool_name, call_id)
        if isinstance(event, ta.ToolStartedEvent):
            lane = self._lanes.index(0) if 0 in self._lanes else _MOST_LANES - 1
            self._lanes[lane] += 1
            self._calls[call_id] = _Call(lane)
            self._row(name, as_text(event.call.input), {lane: (Style.CYAN, "┌")})
            return
        call = self._calls[call_id]
        if isinstance(event, ta.ToolPreliminaryResultEvent):
            call.reports += 1
            marks: _Marks = {call.lane: (Style.CYAN, "├")}
            self._row(name, as_text(event.result), marks, Style.DIM, call.reports > _LASTING)
            return
        self._lanes[self._calls.pop(call_id).lane] -= 1
        match event:
            case ta.ToolCompletedEvent():
                self._row(name, as_text(event.result), {call.lane: (Style.GREEN, "✓")})
            case ta.ToolFailedEvent():
                self._shown.add((call_id, event.outcome))
                error = event.error.removeprefix(f"tool {event.tool_name!r} ")
                self._rows(name, error, {call.lane: (Style.RED, "✗")}, Style.RED)
            case ta.ToolCancelledEvent():
                self._shown.add((call_id, event.outcome))
                self._row(name, event.outcome, {call.lane: (Style.YELLOW, "■")}, Style.YELLOW)

    def _rows(self, name: str, prose: str, marks: _Marks, style: Style) -> None:
        """Wrap `prose` over a few rows, since the end of an error often matters most."""
        room = self._room(name, marks)
        for line in textwrap.wrap(one_line(prose[: 8 * room]), room, max_lines=6) or [""]:
            self._row(name, line, marks, style)
            name, marks = "", {}

    def _row(
        self, name: str, text: str, marks: _Marks, style: Style = Style.PLAIN, passing: bool = False
    ) -> None:
        parts: list[Part] = [(Style.DIM, f"{trio.current_time() - self._began:6.2f}s  ")]
        for lane in range(self._lanes_drawn(marks)):
            parts += [marks.get(lane, (Style.CYAN, "│") if self._lanes[lane] else " "), " "]
        parts += [_padded(name), (style, clip(text, self._room(name, marks)))]
        self._terminal.line(*parts, passing=passing)

    def _lanes_drawn(self, marks: _Marks) -> int:
        return max([_LANES - 1, *marks, *(n for n, calls in enumerate(self._lanes) if calls)]) + 1

    def _room(self, name: str, marks: _Marks) -> int:
        used = len("  0.00s  ") + 2 * self._lanes_drawn(marks) + len(_padded(name))
        return max(self._terminal.width - 1 - used, 12)


def _full_id(event: ta.Event, id: str) -> str:
    """An id that is unique in the run, including its sub-agents."""
    return f"{event.path}/{id}" if event.path else id


def _indented(name: str, full_id: str) -> str:
    """`name`, moved right by how deeply its call is nested. An undo lines up with its call."""
    depth = full_id.removesuffix("/(undo)").count("/")
    return " " * (depth - 1) + "↳ " + name if depth else name


def _padded(name: str) -> str:
    return clip(name, 64).ljust(_NAME_COLUMNS) + " "
