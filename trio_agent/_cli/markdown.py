"""Shows a model's Markdown while it streams, with Rich."""

import re
import sys

from markdown_it import MarkdownIt
from rich.console import Console
from rich.live import Live
from rich.markdown import Markdown
from rich.segment import Segment, Segments
from rich.text import Text

from .terminal import visible

_FENCE = re.compile(r"\s*(`{3,}(?!.*`)|~{3,})(.*)")
_DRAFT_LINES, _DRAFT_CHARS = 8, 800
# Rich would show nothing for HTML, such as the end of `List<int>`, or for a link's definition.
_PARSER = MarkdownIt("commonmark", {"html": False}).enable("table").disable("reference")


class MarkdownStream:
    """Formats each block once it is complete. Until then, the end of it shows as it was written."""

    def __init__(self) -> None:
        self._console = Console(file=sys.stdout)
        self._live: Live | None = None
        self._lines: list[str] = []
        self._open_line = ""
        self._fence: str | None = None

    def add(self, text: str) -> None:
        *lines, self._open_line = (self._open_line + visible(text.replace("\r", ""))).split("\n")
        for line in lines:
            self._end_block_before(line)
            self._lines.append(line)
            self._follow_fence(line)
        self._end_block_before(self._open_line)
        if self._live is None:
            self._live = Live(console=self._console, auto_refresh=False, transient=True)
            self._live.start()
            self._console.show_cursor()  # a kill would leave it hidden
        draft = "\n".join([*self._lines[-_DRAFT_LINES:], self._open_line[-_DRAFT_CHARS:]])
        self._live.update(Text(draft[-_DRAFT_CHARS:]), refresh=True)

    def finish(self) -> None:
        if self._live is not None:
            self._live.stop()
            self._lines.append(self._open_line)
            self._live, self._open_line, self._fence = None, "", None
            self._print_block()

    def _end_block_before(self, line: str) -> None:
        after_gap = self._lines and not self._lines[-1].strip()
        if after_gap and self._fence is None and line[:1].strip():
            self._print_block()

    def _follow_fence(self, line: str) -> None:
        if found := _FENCE.match(line):
            if self._fence is None:
                self._fence = found[1]
            elif found[1].startswith(self._fence) and not found[2].strip():
                self._fence = None

    def _print_block(self) -> None:
        text, self._lines = "\n".join(self._lines), []
        markdown = Markdown("", code_theme="ansi_dark", hyperlinks=False)
        markdown.parsed = _PARSER.parse(text)
        segments: list[Segment] = []
        for line in self._console.render_lines(markdown, pad=False):
            if segments or any(each.text.strip() for each in line):
                # Escaped again, because Markdown can spell any character as an entity.
                segments += [Segment(visible(each.text), each.style) for each in line]
                segments.append(Segment.line())
        if segments:
            self._console.print(Segments([*segments, Segment.line()]))
