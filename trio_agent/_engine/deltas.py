"""A reply's deltas, on their way from the client to the stream."""

from .._core import events as e
from .._core.jsontext import valid_text
from .._core.model import ModelResponse
from .execution import Execution


class Deltas:
    """The sink of one request. While it has `holds`, deltas are kept back."""

    def __init__(self, x: Execution, holds: int) -> None:
        self._x = x
        self._index = len(x.record.steps)
        self._held: list[tuple[type[e.DeltaEvent], str]] = []
        self._texts: list[str] = []
        self._reasonings: list[str] = []
        self.holds = holds

    def text(self, delta: str, /) -> None:
        self._add(e.TextDeltaEvent, self._texts, delta)

    def reasoning(self, delta: str, /) -> None:
        self._add(e.ReasoningDeltaEvent, self._reasonings, delta)

    def _add(self, kind: type[e.DeltaEvent], pieces: list[str], delta: str) -> None:
        if delta and self._x.feed is not None:
            pieces.append(delta := delta if delta.isascii() else valid_text(delta))
            if self.holds:
                self._held.append((kind, delta))
            else:
                self._x.emit(kind, self._index, delta)

    @property
    def published(self) -> bool:
        return not self.holds and bool(self._texts or self._reasonings)

    def so_far(self) -> tuple[str, str]:
        return "".join(self._texts), "".join(self._reasonings)

    def complete(self, response: ModelResponse) -> None:
        """Publish what the client did not stream."""
        if not self._reasonings:
            self.reasoning(response.reasoning)
        if not self._texts:
            self.text(response.text)

    def drop_held(self) -> None:
        self._texts, self._reasonings, self._held = [], [], []

    def release(self) -> None:
        self.holds -= 1
        if not self.holds:
            for kind, delta in self._held:
                self._x.emit(kind, self._index, delta)
