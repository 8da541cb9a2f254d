"""Server-sent events, from bytes that may be cut anywhere."""


class EventParser:
    """Turns the chunks of a body into `(event name, data)` pairs. Comments are dropped."""

    __slots__ = ("_after_cr", "_data", "_name", "_partial")

    def __init__(self) -> None:
        self._partial: list[bytes] = []
        self._after_cr = False
        self._name = b""
        self._data: list[bytes] = []

    def feed(self, chunk: bytes) -> list[tuple[bytes, bytes]]:
        if self._after_cr and chunk:
            self._after_cr = False
            chunk = chunk.removeprefix(b"\n")
        if not chunk:
            return []
        lines = chunk.splitlines()
        rest = None
        if chunk[-1] == 13:
            self._after_cr = True
        elif chunk[-1] != 10:
            rest = lines.pop()
        if self._partial and lines:
            lines[0] = b"".join([*self._partial, lines[0]])
            self._partial.clear()
        if rest:
            self._partial.append(rest)

        events, name, data = [], self._name, self._data
        for line in lines:
            if line:
                field, _, value = line.partition(b":")
                if field == b"data" or field == b"\xef\xbb\xbfdata":
                    data.append(value)
                elif field == b"event" or field == b"\xef\xbb\xbfevent":
                    name = value.strip()
                continue
            # Every payload is JSON or `[DONE]`, so the space around it means nothing.
            if payload := b"\n".join(data).strip():
                events.append((name, payload))
            name = b""
            data.clear()
        self._name = name
        return events

    def close(self) -> list[tuple[bytes, bytes]]:
        """The last event, if the body ended without the blank line after it."""
        return self.feed(b"\n\n\n")
