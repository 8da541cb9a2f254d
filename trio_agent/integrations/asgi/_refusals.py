"""Refuses a request whose body has not all been read.

Hypercorn puts the body in a short queue, followed by the disconnect. If that queue is left full,
the connection's tasks wait on it for ever. So the body is read and discarded while the refusal is
being sent, and then until the disconnect.
"""

import attrs
import trio
from starlette.types import Message, Receive, Send

# Some transports go on offering the body after the response. This is more than a queue holds.
_LINGER_BYTES = 2**20
_LINGER_SECONDS = 1


@attrs.define
class DiscardingSend:
    receive: Receive
    send: Send
    _refusing: bool = False
    _sent: bool = False

    async def __call__(self, message: Message) -> None:
        self._refusing |= message.get("status", 200) >= 300
        if not self._refusing:
            await self.send(message)
            return
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self._discard)
            await self.send(message)
            self._sent = message["type"] == "http.response.body" and not message.get("more_body")
            nursery.cancel_scope.relative_deadline = _LINGER_SECONDS if self._sent else 0

    async def _discard(self) -> None:
        left = _LINGER_BYTES
        while left > 0 and (message := await self.receive())["type"] != "http.disconnect":
            if self._sent:
                left -= len(message.get("body", b""))
            await trio.lowlevel.checkpoint()
