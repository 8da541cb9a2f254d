"""Splits the large values out of stored entries, so that a store keeps each of them only once.

A blob is a piece of an entry's JSON text, named by its SHA-256. In its place the entry has a
reference, which is itself JSON, between two tabs:

    {"type":"state","state":<tab>{"blob":"9f86..."}<tab>}

The journal is written without whitespace, and a JSON string cannot hold a raw tab, so no value can
be mistaken for a reference. Blobs may hold references too.

A reference says "detail" instead of "blob" if later runs of a conversation do not need it: a
request, a tool's progress, or a result of which the model saw only a small part. Such a reference
has the shape of the value that it replaces, so the entry can be decoded without it.
"""

import hashlib
import re
import zlib
from collections.abc import Iterable, Mapping, Sequence

import msgspec
from msgspec import Raw, Struct, field
from msgspec.structs import replace

from . import journal as j
from .jsontext import encode, loads, shorten

_LARGE = 2048  # bytes. A smaller value is not worth the rows that sharing it takes.
_MAX_DEPTH = 8
_MAX_ITEMS = 20_000  # a longer array or object is one blob, since splitting it would be slow
_NEVER_SPLIT = frozenset({"tools", "output_schema", "result", "output"})
_REFERENCE = re.compile(rb'\t[^\t"]*"(blob|detail)":"([0-9a-f]{64})"[^\t]*\t')

_members = msgspec.json.Decoder(dict[str, Raw]).decode
_items = msgspec.json.Decoder(list[Raw]).decode


class Packed(Struct):
    """Entries whose large values have been replaced by references."""

    entries: list[bytes] = field(default_factory=list)
    blobs: dict[str, bytes] = field(default_factory=dict)
    essential: set[str] = field(default_factory=set)  # the blobs that are more than details


def pack(entries: Iterable[bytes]) -> Packed:
    """Take the large values out of `entries`. Anything but a journal entry is left as it is."""
    packed = Packed()
    for entry in entries:
        if len(entry) >= _LARGE and entry.startswith(b'{"type":"') and b"\t" not in entry:
            entry = _pack_entry(packed, entry, nested=False)
        packed.entries.append(entry)
    return packed


def _pack_entry(packed: Packed, entry: bytes, nested: bool) -> bytes:
    members = _members(entry)
    for name, raw in members.items():
        if len(raw) < _LARGE or name == "response":  # a model does not say the same thing twice
            continue
        value = bytes(raw)
        if name == "entry":
            value = _pack_entry(packed, value, nested=True)
        elif name == "request":
            value = _refer(packed, _split(packed, value, "detail", 1), "detail")
        elif name == "progress":
            value = _refer(packed, value, "detail", b"[[0,{%b}]]")
        elif name == "result" and nested:
            value = _refer(packed, value, "detail")
        elif name == "result":
            value = _pack_result(packed, value, members.get("max_chars"))
        else:
            value = _share(packed, value, "blob", 1, name)
        members[name] = Raw(value)
    return encode(members)


def _pack_result(packed: Packed, value: bytes, max_chars: Raw | None) -> bytes:
    limit = j.DEFAULT_MAX_CHARS if max_chars is None else int(bytes(max_chars))
    if len(value) > 2 * limit + _LARGE:
        text = loads(value) if value.startswith(b'"') else value.decode()
        if len(text) > limit:
            shown = encode(shorten(text, limit)).replace(b"%", b"%%")
            return _refer(packed, value, "detail", b'{%b,"shown":' + shown + b"}")
    return _refer(packed, value, "blob")


def _share(packed: Packed, value: bytes, kind: str, depth: int, name: str = "") -> bytes:
    if len(value) >= _LARGE and name not in _NEVER_SPLIT:
        value = _split(packed, value, kind, depth)
    return value if len(value) < _LARGE else _refer(packed, value, kind)


def _split(packed: Packed, value: bytes, kind: str, depth: int) -> bytes:
    """An array or an object, with references in place of its large parts."""
    if depth > _MAX_DEPTH:
        return value
    if value.startswith(b"{") and len(members := _members(value)) <= _MAX_ITEMS:
        for name, raw in members.items():
            members[name] = Raw(_share(packed, bytes(raw), kind, depth + 1, name))
        return encode(members)
    if value.startswith(b"[") and len(items := _items(value)) <= _MAX_ITEMS:
        parts = [_share(packed, bytes(raw), kind, depth + 1) for raw in items]
        return b"[%b]" % b",".join(_grouped(packed, parts, kind))
    return value


def _grouped(packed: Packed, items: Sequence[bytes], kind: str) -> list[bytes]:
    """`items`, with one reference in place of each group of them.

    The content decides where a group ends. So a list that has grown at its end, or lost its start,
    still has most of the same groups.
    """
    references, start, size = [], 0, 0
    for stop, item in enumerate(items, 1):
        size += len(item)
        if size >= 8 * _LARGE or (size >= _LARGE and zlib.crc32(item) % 4 == 0):
            references.append(_refer(packed, b",".join(items[start:stop]), kind))
            start, size = stop, 0
    return [*references, *items[start:]]


def _refer(packed: Packed, value: bytes, kind: str, shape: bytes = b"{%b}") -> bytes:
    digest = hashlib.sha256(value).hexdigest()
    packed.blobs[digest] = value
    if kind == "blob":
        packed.essential.add(digest)
    return b"\t%b\t" % (shape % f'"{kind}":"{digest}"'.encode())


def unpack(text: bytes, blobs: Mapping[str, bytes], details: bool = True) -> bytes:
    """`text` with its large values put back. Raises `ValueError` if one of them is missing."""

    def value_of(reference: re.Match[bytes]) -> bytes:
        if not details and reference[1] == b"detail":
            return reference[0]
        if (value := blobs.get(digest := reference[2].decode())) is None:
            raise ValueError(f"this run is damaged: its large value {digest} is missing")
        return unpack(value, blobs, details)

    return _REFERENCE.sub(value_of, text) if b"\t" in text else text


def decode_whole(entries: Sequence[bytes], blobs: Mapping[str, bytes]) -> list[j.Entry]:
    """The entries as they were committed. Raises `ValueError`."""
    return j.decode_part([unpack(b",".join(entries), blobs)])


def decode_without_details(entries: Sequence[bytes], blobs: Mapping[str, bytes]) -> list[j.Entry]:
    """Entries that fold to the same messages, state and status as the whole ones would."""
    texts = [unpack(entry, blobs, details=False) for entry in entries]
    decoded = j.decode_part(texts)
    for index, (text, entry) in enumerate(zip(texts, decoded, strict=True)):
        if (
            isinstance(entry, j.CallEnded)
            and entry.outcome == "completed"
            and b'"result":\t' in text
        ):
            shown = entry.result["shown"]
            entry = replace(entry, result=shown, max_chars=len(shown))
        decoded[index] = j.without_request(entry)
    return decoded
