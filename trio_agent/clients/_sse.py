"""Parses server-sent events from chunks that can end anywhere."""

import re
from collections.abc import Iterator

Event = tuple[bytes, bytes]

# A server that works in UTF-16 can end a delta with half of a surrogate pair, as a JSON escape.
_FIRST_HALF = re.compile(rb'(\\u[dD][89abAB]\w\w)"')
_SECOND_HALF = re.compile(rb'(?<!\\)"(\\u[dD][c-fC-F]\w\w)')
_BACKSLASH = ord("\\")


class EventParser:
    """Turns the chunks of a body into `(event name, data)` pairs. Comments are dropped."""

    __slots__ = ("_after_cr", "_data", "_held", "_name", "_partial")

    def __init__(self) -> None:
        self._partial: list[bytes] = []
        self._after_cr = False
        self._name = b""
        self._data: list[bytes] = []
        self._held: Event | None = None

    def feed(self, chunk: bytes) -> list[Event]:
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

        events: list[Event] = []
        name, data = self._name, self._data
        for line in lines:
            if line:
                field, _, value = line.partition(b":")
                if field == b"data" or field == b"\xef\xbb\xbfdata":
                    data.append(value)
                elif field == b"event" or field == b"\xef\xbb\xbfevent":
                    name = value.strip()
                continue
            # Every payload is JSON or `[DONE]`, so whitespace around it can be dropped.
            if payload := b"\n".join(data).strip():
                if self._held or _BACKSLASH in payload:
                    events += self._join_surrogates(name, payload)
                else:
                    events.append((name, payload))
            name = b""
            data.clear()
        self._name = name
        return events

    def _join_surrogates(self, name: bytes, payload: bytes) -> Iterator[Event]:
        """Hold back an event that ends in half of a pair, and complete it from the next event."""
        if self._held:
            held_name, held = self._held
            if second := _SECOND_HALF.search(payload):
                held = _FIRST_HALF.sub(lambda first: first[1] + second[1] + b'"', held)
                payload = _SECOND_HALF.sub(b'"', payload)
            elif name == b"ping":
                return
            self._held = None
            yield held_name, held
        if _FIRST_HALF.search(payload):
            self._held = name, payload
        else:
            yield name, payload

    def close(self) -> list[Event]:
        """Return the last events, which were held back or had no blank line after them."""
        events = self.feed(b"\n\n\n")
        return [*events, self._held] if self._held else events
