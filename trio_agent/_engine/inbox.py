"""What users say, on its way into the journal.

A message is checked by the guardrails before it is written. So what they rewrite or refuse is in no
store, and every message that is in the journal can be sent to the model.
"""

import functools
from typing import Any

import attrs
import trio

from .._core import journal as j
from .._core.attachments import File, Image
from .._core.errors import logger, ungroup
from .._core.jsontext import dumps, valid_text
from .._core.messages import Message
from .._core.record import Record
from .._core.sources import Sources, current_sources
from .._tools.callbacks import invoke
from .._tools.checks import check_type
from .._tools.context import as_json
from .hooks import Checks, Hooks
from .listener import GRACE
from .parts import RunParts


def user_message(input: object) -> Message:
    """Text, images and files, a list of those, a `Message`, or any other value as JSON."""
    sources = current_sources()
    text, attachments = _content(input)
    id = input.id if isinstance(input, Message) else None
    check_type("a message's id", id, str | None, "a string")
    id = valid_text(id) if id else _new_id(sources)
    return Message("user", text, attachments=attachments, id=id, created_at=sources.now())


def _content(input: object) -> tuple[str, tuple[Image | File, ...]]:
    if isinstance(input, str):
        return valid_text(input), ()
    if isinstance(input, Message):
        if input.role != "user":
            raise ValueError(f"input must be a user's message, not a {input.role!r} one")
        for attachment in input.attachments:
            check_type("each attachment", attachment, Image | File, "an Image or a File")
        return valid_text(input.text), tuple(input.attachments)
    if input is None:
        raise TypeError("input must be text, an Image, a File, a list of those, or JSON, not None")
    parts = input if isinstance(input, list | tuple) else [input]
    if any(isinstance(part, Message) for part in parts):
        raise TypeError("input is one message: pass earlier ones as history=")
    if parts is input and parts and all(map(_looks_like_chat_message, parts)):
        raise TypeError(
            "input is one message, and this is a list of chat messages: pass "
            "history=from_chat_messages(messages) instead"
        )
    attachments = tuple(part for part in parts if isinstance(part, Image | File))
    if not attachments:
        return dumps(as_json(input, "input")), ()
    texts = [_content(part)[0] for part in parts if not isinstance(part, Image | File)]
    return "\n".join(texts), attachments


def _looks_like_chat_message(value: Any) -> bool:
    roles = ("system", "developer", "user", "assistant", "tool")
    return isinstance(value, dict) and value.get("role") in roles


def stamped(message: Message, sources: Sources) -> Message:
    """`message`, with an id and a time if it lacks them."""
    if message.id is not None and message.created_at is not None:
        return message
    return attrs.evolve(message, id=message.id or _new_id(sources), created_at=sources.now())


def _new_id(sources: Sources) -> str:
    return f"msg_{sources.new_id()}"


def input_entry(record: Record, message: Message, sources: Sources) -> j.InputGiven:
    """The entry for a checked message. Any but the run's first waits for the next request."""
    return j.InputGiven(stamped(message, sources), sources.now(), queued=record.has_input)


def remark(text: str, record: Record, sources: Sources) -> j.InputGiven:
    """The entry for a note of the library's own, which a model can only be given as a user's."""
    return input_entry(record, Message("user", valid_text(text), from_library=True), sources)


async def apply_guardrails(guardrails: Checks, text: str, parts: RunParts) -> str:
    """Raises `GuardrailError` if one of them refuses `text`."""
    for guardrail in guardrails:
        verdict = await invoke(guardrail, text, parts.turn(len(parts.record.steps)))
        wanted = "None to pass, or new text (raise GuardrailError to refuse)"
        check_type("a guardrail's result", verdict, str | None, wanted)
        text = text if verdict is None else valid_text(verdict)
    return text


class Inbox:
    """Checks messages in the order that they come, in a task beside the run, and writes them."""

    def __init__(self, parts: RunParts) -> None:
        self.error: BaseException | None = None  # what a guardrail raised, until someone raises it
        self._parts = parts
        self._pending: list[Message] = []
        self._only_parallel_checks_left = False  # for the first of them
        self._nursery: trio.Nursery | None = None
        self._checking = False
        self._scope: trio.CancelScope | None = None

    @functools.cached_property
    def _changed(self) -> trio.lowlevel.ParkingLot:
        return trio.lowlevel.ParkingLot()  # only a run with guardrails ever waits here

    @property
    def busy(self) -> bool:
        return bool(self._pending)

    def submit(self, message: Message) -> None:
        hooks = self._hooks()
        if self._pending or hooks.input_guardrails or hooks.parallel_guardrails:
            self._pending.append(stamped(message, self._parts.sources))
            self._start_checking()
        else:
            self._write(message)

    def open(self, nursery: trio.Nursery) -> None:
        self._nursery = nursery
        self._start_checking()

    async def wait(self) -> None:
        """Wait until every message is written. Raises what a guardrail raised."""
        while self._pending and self.error is None:
            await self._changed.park()
        self._raise_any_error()

    async def wait_to_ask(self) -> tuple[Message, ...]:
        """Like `wait`, but returns the run's input as soon as only parallel guardrails are left."""
        while self._pending and self.error is None:
            is_input = len(self._pending) == 1 and not self._parts.record.has_input
            if is_input and self._only_parallel_checks_left:
                return (self._pending[0],)
            await self._changed.park()
        self._raise_any_error()
        return ()

    async def close(self) -> None:
        """The run is ending. Give the guardrails `GRACE` seconds, so that no message is lost."""
        if self._scope is not None:
            self._scope.relative_deadline = GRACE
        # Shielded for as long as the check, which has just been given its deadline.
        with trio.move_on_after(2 * GRACE, shield=True):
            while self._checking:
                await self._changed.park()
        self._nursery = None

    async def check(self, message: Message) -> Message:
        """Run every guardrail on `message`, here and now."""
        return await self._check_in_parallel(await self._rewrite(message))

    def _hooks(self) -> Hooks:
        return self._parts.role(self._parts.record.active_agent_id).hooks

    def _start_checking(self) -> None:
        if self._pending and self._nursery is not None and not self._checking:
            # Shielded, so that a cancelled run keeps its messages. `close` sets the deadline.
            self._checking, self._scope = True, trio.CancelScope(shield=True)
            self._nursery.start_soon(self._check_pending, self._scope)

    @trio.lowlevel.enable_ki_protection
    async def _check_pending(self, scope: trio.CancelScope) -> None:
        with scope:
            while self._pending:
                try:
                    self._pending[0] = await self._rewrite(self._pending[0])
                    self._only_parallel_checks_left = bool(self._hooks().parallel_guardrails)
                    self._changed.unpark_all()
                    self._write(await self._check_in_parallel(self._pending[0]))
                except BaseException as error:
                    if isinstance(ungroup(error), trio.Cancelled):
                        raise
                    self.error = self.error or ungroup(error)
                self._only_parallel_checks_left = False
                self._pending.pop(0)
        if self._pending:
            run_id = self._parts.record.began.run_id
            logger.warning("run %s ended before its guardrails had passed its input", run_id)
            self._pending.clear()
        self._checking = False
        self._changed.unpark_all()

    async def _rewrite(self, message: Message) -> Message:
        text = await apply_guardrails(self._hooks().input_guardrails, message.text, self._parts)
        return message if text == message.text else attrs.evolve(message, text=text)

    async def _check_in_parallel(self, message: Message) -> Message:
        guardrails = self._hooks().parallel_guardrails
        if await apply_guardrails(guardrails, message.text, self._parts) != message.text:
            raise TypeError("a parallel guardrail is too late to rewrite: use input_guardrails")
        return message

    def _write(self, message: Message) -> None:
        parts = self._parts
        parts.writer.write(input_entry(parts.record, message, parts.sources))
        parts.writer.save_soon()

    def _raise_any_error(self) -> None:
        if self.error is not None:
            try:
                raise self.error
            finally:
                self.error = None
