"""`stream.partial_output()`: the answer as JSON values while it grows.

Each value is a new parse of all the text so far. Doing that for every piece would take quadratic
time, so a long answer is parsed again only when it has grown by a fixed share of its size.
"""

import re
from typing import Any, Self

from msgspec import UNSET

from .._core import events as e
from .._core.copies import copy_json
from .._core.jsontext import encode
from .._core.run import Run, snapshot_of
from .._schema.output import NamedUnion
from .answer import json_in
from .feed import Feed, Reader
from .options import Options, find_agent

_EVERY_PIECE_UP_TO = 4096  # bytes
_GROWTH = 1 / 64
_OPENING = re.compile(rb'\s*(?:```(?:json)?[ \t]*\r?\n\s*)?([\[{"])', re.IGNORECASE)
_OPENERS = {"object": b"{", "array": b"[", "string": b'"'}


class PartialOutputs:
    """One pass over a feed's answers. Like a `Reader`, it can be dropped without any cleanup."""

    def __init__(self, feed: Feed, agent: Options) -> None:
        self._events = Reader(feed, e.Event)
        self._agent = agent
        self._reply = _Reply(agent)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Any:
        while (value := self._value_after(await anext(self._events))) is UNSET:
            pass
        return value

    async def aclose(self) -> None:
        """There is nothing to release; this is for `contextlib.aclosing`."""
        await self._events.aclose()

    def _value_after(self, event: e.Event) -> Any:
        match event:
            case e.TextDeltaEvent():
                return self._reply.add(event.delta)
            case e.RunResumedEvent() | e.ModelRequestedEvent():
                self._reply = _Reply(find_agent(self._agent, event.agent_id))
            case e.ToolArgumentsDeltaEvent():
                self._reply.has_calls = True
            case e.ModelCompletedEvent() if not event.response.tool_calls:
                return self._reply.so_far()
            case e.RunEndedEvent():
                return self._reply.at_end(event.run)
        return UNSET


class _Reply:
    """The text of one reply. Each method returns the value to show next, or `UNSET` for none."""

    def __init__(self, agent: Options) -> None:
        self.has_calls = False
        self._schema = schema = agent.compiled.output
        wanted = (schema.json_schema or {}).get("type") if schema else None
        self._may_be_text = wanted == "string" or schema is None or schema.json_schema is None
        is_plain = schema is None and agent.parse_output is None
        self._openers = b"" if is_plain else _OPENERS.get(str(wanted), b"{[")
        self._text = bytearray()
        self._parsed_size = 0
        self._shown: bytes | None = None  # encoded, because the reader may change the value

    def add(self, delta: str) -> Any:
        self._text += delta.encode()
        size = len(self._text)
        if size > _EVERY_PIECE_UP_TO and size - self._parsed_size < size * _GROWTH:
            return UNSET
        return self.so_far()

    def so_far(self) -> Any:
        if self.has_calls or self._parsed_size == len(self._text):
            return UNSET
        self._parsed_size = len(self._text)
        opening = _OPENING.match(self._text)
        if opening and opening[1] in self._openers:
            return self._if_new(self._member(_parse_start(bytes(self._text[opening.start(1) :]))))
        may_become_json = self._openers and b"```json".startswith(self._text.strip().lower())
        if self._may_be_text and not may_become_json:
            return self._if_new(self._text.decode())
        return UNSET

    def at_end(self, run: Run[Any]) -> Any:
        """The answer is read from the run: a continuation may not have streamed any of it."""
        ended = snapshot_of(run).record.ended
        if ended is None or not ended.answered:
            return self.so_far()
        opening = _OPENING.match(run.text.encode())
        if not self._may_be_text or (opening and opening[1] in self._openers):
            try:
                return self._if_new(self._member(json_in(run.text), is_whole=True))
            except ValueError:  # `parse_output` read it, or it is a bare word such as an enum's
                if not self._may_be_text and ended.output is not UNSET:
                    return self._if_new(copy_json(ended.output))
        return self._if_new(run.text)

    def _member(self, value: Any, is_whole: bool = False) -> Any:
        if not isinstance(self._schema, NamedUnion):
            return value
        member = self._schema.member_in(value)
        return value if member is UNSET and is_whole else member

    def _if_new(self, value: Any) -> Any:
        if value is UNSET or (encoded := encode(value)) == self._shown:
            return UNSET
        self._shown = encoded
        return value


def _parse_start(text: bytes) -> Any:
    """The value that `text` is the start of, or `UNSET` if it is not the start of any."""
    import jiter

    if text[-1:].isdigit():
        quotes = text.replace(b"\\\\", b"").replace(b'\\"', b"").count(b'"')
        if quotes % 2 == 0:  # A number may go on, and 12 must not be shown for 1200.
            text = text.rstrip(b"0123456789+-.eE")
    try:
        return jiter.from_json(
            text, partial_mode="trailing-strings", allow_inf_nan=False, cache_mode="keys"
        )
    except ValueError:
        return UNSET
