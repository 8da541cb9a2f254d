"""`Output`: what a command has printed, in a fixed amount of memory."""


class Output:
    """Keeps the start and the end of the text that was added since the last `take`."""

    def __init__(self, max_chars: int) -> None:
        self._half = max_chars // 2
        self._head = self._tail = ""
        self._length = 0

    def add(self, text: str) -> None:
        self._length += len(text)
        room = self._half - len(self._head)
        self._head += text[:room]
        self._tail = (self._tail + text[room:][-self._half :])[-self._half :]

    def take(self) -> str:
        head, tail, left_out = self._head, self._tail, self._length - 2 * self._half
        self._head, self._tail, self._length = "", "", 0
        return (
            f"{head}\n[{left_out:,} characters left out]\n{tail}" if left_out > 0 else head + tail
        )
