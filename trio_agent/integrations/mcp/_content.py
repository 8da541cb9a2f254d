"""Converts tool results, resources and prompts to and from MCP's content blocks. No I/O."""

import base64
import email.message
import itertools
import json
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from urllib.parse import quote, unquote

from mcp import types

from trio_agent import File, Image, Message, ToolError, ToolResult

from .._media import as_attachment, is_text

_LONG = 200  # characters; a shorter string may be said twice
_MOST_SEARCHES = 16  # each one reads all of a result's text
_REPEATED = "[given elsewhere in this result]"


def read_result(result: types.CallToolResult) -> Any:
    """Return `result` as a tool would. Raises `ToolError` if it reports a failure."""
    parts = [_read_block(block) for block in result.content]
    texts = [part for part in parts if isinstance(part, str)]
    value = _merge(texts, _without_blocks(result.structured_content, result.content))
    if result.is_error:
        raise ToolError(as_text(value))
    attachments = [part for part in parts if not isinstance(part, str)]
    return [value, *attachments] if attachments else value


def _without_blocks(structured: Any, blocks: Sequence[types.ContentBlock]) -> Any:
    """Remove from structured content its copies of the blocks, and of their base64 data."""
    if isinstance(structured, dict) and len(structured) == 1:
        copies = [block.model_dump(by_alias=True, exclude_unset=True) for block in blocks]
        if copies and copies in structured.values():
            return None
    data = {getattr(block, "data", None) for block in blocks}
    data |= {getattr(getattr(block, "resource", None), "blob", None) for block in blocks}
    if not (data := data - {None, ""}):
        return structured
    # A data URL is a short prefix, a comma and the same base64.
    return _replace(structured, lambda text: text.rpartition(",")[2] in data)


def _merge(texts: list[str], structured: Any) -> Any:
    """Combine a result's text and structured content, so that nothing is lost or said twice."""
    if structured is None:
        return "\n".join(texts)
    values = [structured]
    if isinstance(structured, dict) and list(structured) in (["result"], ["content"]):
        values += structured.values()  # how the official SDKs and servers wrap other types
    for value in values:
        items = value if isinstance(value, list) else [] if value is None else [value]
        if _repeats(texts, [value]) or _repeats(texts, items):
            return value
    strings = set(_strings(structured))
    texts = [text for text in texts if text not in strings and not _is_json_of(text, structured)]
    if not texts:
        return structured
    whole = "\n".join(texts)
    longest = sorted(strings, key=len)[-_MOST_SEARCHES:]
    repeated = {text for text in longest if len(text) >= _LONG and text in whole}
    return f"{whole}\n{as_text(_replace(structured, repeated.__contains__))}"


def _repeats(texts: list[str], values: list[Any]) -> bool:
    return len(texts) == len(values) and all(
        text == value or _parse(text) == [value] for text, value in zip(texts, values, strict=True)
    )


def _is_json_of(text: str, structured: Any) -> bool:
    """Whether `text` is `structured` as JSON, or is the list or object that it wraps."""
    wrapped = (
        [*structured.values()] if isinstance(structured, dict) and len(structured) == 1 else []
    )
    return any(
        isinstance(value, dict | list) and value in (structured, *wrapped) for value in _parse(text)
    )


def _parse(text: str) -> list[Any]:
    """The JSON value of `text` in a list, which is empty if it is not JSON."""
    try:
        return [json.loads(text)]
    except (ValueError, RecursionError):
        return []


def _strings(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for each in value.values() if isinstance(value, dict) else value:
            yield from _strings(each)


def _replace(value: Any, is_repeated: Callable[[str], bool]) -> Any:
    if isinstance(value, dict):
        return {key: _replace(each, is_repeated) for key, each in value.items()}
    if isinstance(value, list):
        return [_replace(each, is_repeated) for each in value]
    return _REPEATED if isinstance(value, str) and is_repeated(value) else value


def read_resource(result: types.ReadResourceResult) -> list[str | Image | File]:
    """The parts of a resource: text, and attachments that a model can read."""
    return [
        each.text if isinstance(each, types.TextResourceContents) else _read_blob(each)
        for each in result.contents
    ]


def read_prompt(result: types.GetPromptResult) -> list[Message]:
    """A prompt's messages. MCP gives each block its own, so neighbours of one role are joined."""
    messages = []
    for role, group in itertools.groupby(result.messages, lambda message: message.role):
        parts = [_read_block(message.content) for message in group]
        text = "\n\n".join(part for part in parts if isinstance(part, str))
        attachments = tuple(part for part in parts if not isinstance(part, str))
        messages.append(Message(role, text, attachments=attachments))
    return messages


def _read_block(block: types.ContentBlock) -> str | Image | File:
    match block:
        case types.TextContent():
            return block.text
        case types.ResourceLink():
            about = f" ({block.description})" if block.description else ""
            return f"{block.name}: {block.uri}{about}"
        case types.EmbeddedResource(resource=types.TextResourceContents() as resource):
            return f"{resource.uri}:\n{resource.text}"
        case types.EmbeddedResource(resource=types.BlobResourceContents() as resource):
            return _read_blob(resource)
    assert isinstance(block, types.ImageContent | types.AudioContent)
    return _read_data(block.data, block.mime_type, None)


def _read_blob(resource: types.BlobResourceContents) -> str | Image | File:
    return _read_data(resource.blob, resource.mime_type, unquote(resource.uri.rpartition("/")[2]))


def _read_data(encoded: str, media_type: str | None, name: str | None) -> str | Image | File:
    kind = media_type or "unknown type"
    try:
        data = base64.b64decode(encoded)
    except ValueError:  # the tool has done its work, so this is no reason to fail it
        return f"[{kind} that is not valid base64]"
    found = _decode(data, kind) if is_text(kind) else as_attachment(data, kind, name)
    return f"[{len(data):,} bytes of {kind}, which cannot be shown]" if found is None else found


def _decode(data: bytes, media_type: str) -> str | None:
    """The text of a file, or `None` if it does not decode."""
    header = email.message.Message()
    header["content-type"] = media_type
    marked = "utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig"
    try:
        return data.decode(header.get_content_charset(marked))
    except (LookupError, ValueError):
        return None


def write_result(result: ToolResult, *, wrap: bool = False) -> types.CallToolResult:
    """A completed call's result, as text and, if it is an object, as structured content.

    With `wrap`, the structured content is `{"result": value}`, whatever the value is.
    """
    value = result.result
    blocks = [_write_attachment(attachment) for attachment in result.attachments]
    if value != "" or not blocks:
        blocks.insert(0, types.TextContent(text=as_text(value)))
    if wrap or isinstance(value, dict):
        structured = {"result": value} if wrap else value
        return types.CallToolResult(content=blocks, structured_content=structured)
    return types.CallToolResult(content=blocks)


def write_error(text: str) -> types.CallToolResult:
    return types.CallToolResult(content=[types.TextContent(text=text)], is_error=True)


def _write_attachment(attachment: Image | File) -> types.ContentBlock:
    name, kind = attachment.name or "attachment", attachment.media_type
    if attachment.url is not None:
        return types.ResourceLink(name=name, uri=attachment.url, mime_type=kind)
    if attachment.data is None or kind is None:
        return types.TextContent(text=f"[{name}, uploaded as {attachment.file_id}]")
    uri = f"attachment:///{quote(name, safe='')}"
    if is_text(kind) and (text := _decode(attachment.data, kind)) is not None:
        plain = kind.partition(";")[0].strip()  # a charset no longer applies
        return types.EmbeddedResource(
            resource=types.TextResourceContents(uri=uri, mime_type=plain, text=text)
        )
    data = base64.b64encode(attachment.data).decode()
    if isinstance(attachment, Image) or kind.startswith("image/"):
        return types.ImageContent(data=data, mime_type=kind)
    if kind.startswith("audio/"):
        return types.AudioContent(data=data, mime_type=kind)
    return types.EmbeddedResource(
        resource=types.BlobResourceContents(uri=uri, mime_type=kind, blob=data)
    )


def as_text(value: Any) -> str:
    if isinstance(value, str):
        return value
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"))
