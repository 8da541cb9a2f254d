"""Strict JSON: no NaN, no infinities, exact integers, and only valid Unicode."""

import re
from typing import Any

import msgspec

encode = msgspec.json.Encoder().encode
_decode = msgspec.json.Decoder().decode

# An escaped backslash or a whole pair is matched first, so that group 1 is only ever half a pair.
_SURROGATE_ESCAPE = re.compile(
    r"\\\\|\\ud[89ab][0-9a-f]{2}\\ud[c-f][0-9a-f]{2}|(\\ud[89a-f][0-9a-f]{2})", re.IGNORECASE
)
_SQUARE_BRACKETS = bytes.maketrans(b"{}", b"[]")
_NOT_MARKS = bytes(set(range(256)) - set(b'"[]{}'))


def valid_text(text: str) -> str:
    """Replace each half of a surrogate pair that stands alone with U+FFFD."""
    if not text.isascii():
        try:
            text.encode()
        except UnicodeEncodeError:
            return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    return text


def valid_json_text(text: str) -> str:
    """Like `valid_text`, but also for halves that are written as JSON escapes."""
    text = valid_text(text)
    # Looking for one character is many times quicker than looking for three.
    if "\\" in text and ("\\ud" in text or "\\uD" in text):
        return _SURROGATE_ESCAPE.sub(lambda match: "\\ufffd" if match[1] else match[0], text)
    return text


def dumps(value: object) -> str:
    """Return compact JSON text for a value that is already known to be JSON."""
    return encode(value).decode()


def loads(text: str | bytes) -> Any:
    """Parse JSON, reading half a surrogate pair as U+FFFD. Raises `ValueError`."""
    try:
        try:
            return _decode(text)
        except (msgspec.DecodeError, UnicodeError):
            source = text if isinstance(text, str) else text.decode(errors="replace")
            return _decode(valid_json_text(source))
    except msgspec.DecodeError as error:
        raise ValueError(str(error)) from None
    except RecursionError:
        raise ValueError("JSON is nested too deeply") from None


def deeper_than(limit: int, value: object, text: str | bytes) -> bool:
    """Whether `value`, whose JSON is `text`, nests more than `limit` arrays and objects.

    The brackets of the text are counted, since that needs no loop over the value in Python.
    """
    if len(text) <= 2 * limit or not isinstance(value, dict | list):
        return False
    items = value.values() if isinstance(value, dict) else value
    if limit and {dict, list}.isdisjoint(map(type, items)):
        return False  # it is flat, however long its strings are
    data = text.encode(errors="replace") if isinstance(text, str) else text
    if b"\\" in data:
        data = data.replace(b"\\\\", b"").replace(b'\\"', b"")
    # Keep only quotes and brackets. Most strings are then empty, and the rest are split off.
    marks = data.translate(_SQUARE_BRACKETS, _NOT_MARKS).replace(b'""', b"")
    brackets = b"".join(marks.split(b'"')[::2])
    for removed in range(limit):
        if len(brackets) <= 2 * (limit - removed):
            return False
        brackets = brackets.replace(b"[]", b"")  # removes the innermost level
    return bool(brackets)


def shorten(text: str, limit: int) -> str:
    """Keep the head and tail of `text`, `limit` characters in all, and say what was cut."""
    if len(text) <= limit:
        return text
    tail = limit // 2
    cut = f"\n[... {len(text) - limit:,} characters cut ...]\n"
    return text[: limit - tail] + cut + text[len(text) - tail :]


def same_json(first: object, second: object) -> bool:
    """Whether two JSON values are equal, in any order of keys. Unlike with `==`, 1 is not true."""
    return msgspec.json.encode(first, order="sorted") == msgspec.json.encode(second, order="sorted")
