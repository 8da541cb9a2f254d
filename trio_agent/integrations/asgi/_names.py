"""Ids that are derived from other values, so that they need no table."""

import hashlib

import attrs
import msgspec

from trio_agent import ToolCall


def digest(*values: object, key: bytes = b"") -> str:
    return hashlib.blake2b(msgspec.json.encode(values), digest_size=16, key=key).hexdigest()


@attrs.frozen
class Seal:
    """Makes the id of a tool message from its content.

    Every client posts that id back. With a secret `key` it proves that this server gave the result,
    for that call and in that thread.
    """

    thread: str
    key: bytes = attrs.field(repr=False)

    def __call__(self, call: ToolCall, content: str, failed: bool) -> str:
        about = (self.thread, call.id, call.name, call.arguments, content, failed)
        return digest(*about, key=self.key)
