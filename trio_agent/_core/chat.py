"""Conversions between `Message`s and the message lists of OpenAI's Chat Completions API."""

import base64
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any, Literal
from urllib.parse import unquote_to_bytes

from .attachments import File, Image
from .history import sendable
from .messages import Message, ToolCall

_SYSTEM_ROLES = ("system", "developer")
_AUDIO_SUBTYPES = {"mp3": "mpeg", "m4a": "mp4"}
_AUDIO_FORMATS = {subtype: name for name, subtype in _AUDIO_SUBTYPES.items()}
_PARAGRAPH = "\n\n"


def from_chat_messages(
    messages: Iterable[Any], *, system: Literal["refuse", "skip"] = "refuse"
) -> list[Message]:
    """Convert a list like `[{"role": "user", "content": "Hi"}]`, for use as a run's `history`.

    Text, images, files, sounds, calls and results are kept. A speaker's `name` is put before their
    text. A provider's own fields, such as reasoning or an image's `detail`, are not kept.

    Args:
        messages: Dicts in the form of Chat Completions, or the `openai` package's objects.
        system: A history has no system messages, because instructions belong to the agent. By
            default one is an error, so that it is not lost. `"skip"` leaves them out, and
            `chat_instructions` gives their text.

    Raises:
        ValueError: A message is malformed or cannot be converted. The error says which.
    """
    if system not in ("refuse", "skip"):
        raise ValueError(f"system must be 'refuse' or 'skip', not {system!r}")
    converted: list[Message] = []
    unanswered: Counter[str | None] = Counter()
    for index, fields in enumerate(_as_mappings(messages)):
        try:
            if fields.get("role") in _SYSTEM_ROLES:
                if system == "skip":
                    continue
                raise ValueError(
                    "a history has no system messages. Pass system='skip', and to keep their text "
                    "give the agent or the run instructions=chat_instructions(messages)"
                )
            message = _read_message(fields)
            if message.tool_calls:
                unanswered = Counter(call.id for call in message.tool_calls)
            elif message.role == "tool":
                if not unanswered[message.tool_call_id]:
                    raise ValueError(
                        f"this result has no call with the id {message.tool_call_id!r}"
                    )
                unanswered[message.tool_call_id] -= 1
        except ValueError as error:
            raise ValueError(f"messages[{index}]: {error}") from None
        converted.append(message)
    return converted


def chat_instructions(messages: Iterable[Any]) -> str | None:
    """The text of a chat's system and developer messages, or `None` if it has none.

    Args:
        messages: As for `from_chat_messages`. Use only a list that you trust: whoever wrote it
            will instruct your agent.

    Raises:
        ValueError: One of those messages holds anything but text.
    """
    texts = []
    for index, fields in enumerate(_as_mappings(messages)):
        if fields.get("role") in _SYSTEM_ROLES:
            try:
                text, attachments = _read_content(fields.get("content"))
                if attachments:
                    raise ValueError("instructions can hold only text")
            except ValueError as error:
                raise ValueError(f"messages[{index}]: {error}") from None
            texts.append(text)
    return _PARAGRAPH.join(texts) or None


def to_chat_messages(
    messages: Iterable[Message], *, instructions: str | None = None
) -> list[dict[str, Any]]:
    """Convert messages, such as `run.messages`, to a list that Chat Completions accepts.

    That form has no mark for a failed call, so its result starts with `Error`. A tool's message
    can hold only text, so its attachments follow the results in a user's message. A call with no
    result gets one that says so. Ids, times and a provider's own parts are left out.

    Args:
        messages: The conversation.
        instructions: The text of a system message to put first.

    Raises:
        ValueError: An attachment has no such form: a `File` by `url`, or an `Image` by `file_id`.
    """
    chat: list[dict[str, Any]] = []
    attached: list[dict[str, Any]] = []  # what must wait until a reply's last result
    if instructions:
        chat.append({"role": "system", "content": instructions})
    for message in sendable(messages):
        text, attachments = message.text, message.attachments
        if message.role == "tool":
            call_id = message.tool_call_id
            if message.is_error and text[:5].lower() != "error":
                text = f"Error: {text}"
            chat.append({"role": "tool", "tool_call_id": call_id, "content": text})
            if attachments:
                content = _write_content(f"Attached by tool call {call_id}:", attachments)
                attached.append({"role": "user", "content": content})
            continue
        written: dict[str, Any] = {
            "role": message.role,
            "content": _write_content(text, attachments),
        }
        if message.tool_calls:
            written["content"] = written["content"] or None
            written["tool_calls"] = [_write_call(call) for call in message.tool_calls]
        chat += [*attached, written]
        attached = []
    return chat + attached


# Reading


def _as_mappings(messages: Iterable[Any]) -> list[Mapping[str, Any]]:
    if isinstance(messages, str | bytes | Mapping):
        raise ValueError(f"messages must be a list of messages, not {type(messages).__name__}")
    return [_as_mapping(each, f"messages[{index}]") for index, each in enumerate(messages)]


def _as_mapping(value: Any, what: str) -> Mapping[str, Any]:
    if hasattr(value, "model_dump"):
        value = value.model_dump()
    if not isinstance(value, Mapping):
        raise ValueError(f"{what} must be a dict, not {type(value).__name__}")
    return value


def _field(fields: Mapping[str, Any], name: str, kind: Any = str, *, default: Any = ...) -> Any:
    value = fields.get(name)
    if value is None and default is not ...:
        return default
    if not isinstance(value, kind):
        found = "is missing" if value is None else f"cannot be {type(value).__name__}"
        raise ValueError(f"{name!r} {found}")
    return value


def _read_message(fields: Mapping[str, Any]) -> Message:
    role = fields.get("role")
    if role not in ("user", "assistant", "tool"):
        raise ValueError(f"the role must be system, developer, user, assistant or tool: {role!r}")
    for name in ("function_call", "audio", "parts"):
        if fields.get(name):
            raise ValueError(f"{name!r} cannot be converted: use 'content' and 'tool_calls'")
    text, attachments = _read_content(fields.get("content"))
    if role == "tool":
        call_id = _field(fields, "tool_call_id")
        return Message("tool", text, tool_call_id=call_id, attachments=attachments)
    calls = [_read_call(call) for call in _field(fields, "tool_calls", list | tuple, default=())]
    if calls and role == "user":
        raise ValueError("only an assistant's message can have 'tool_calls'")
    if attachments and role == "assistant":
        raise ValueError("an assistant's message can hold only text and calls")
    text = _PARAGRAPH.join(filter(None, (text, _field(fields, "refusal", default=""))))
    if text and (speaker := _field(fields, "name", default="")):
        text = f"{speaker}: {text}"
    return Message(role, text, calls, attachments=attachments)


def _read_call(call: Any) -> ToolCall:
    fields = _as_mapping(call, "each of 'tool_calls'")
    function = _field(fields, "function", Mapping)
    arguments = _field(function, "arguments", str | Mapping, default="{}")
    return ToolCall(_field(fields, "id"), _field(function, "name"), arguments)


def _read_content(content: Any) -> tuple[str, tuple[Image | File, ...]]:
    if content is None or isinstance(content, str):
        return content or "", ()
    if not isinstance(content, list | tuple):
        raise ValueError(f"'content' is text or a list of parts, not {type(content).__name__}")
    parts = [_read_part(_as_mapping(part, "each part of 'content'")) for part in content]
    text = _PARAGRAPH.join(part for part in parts if isinstance(part, str))
    return text, tuple(part for part in parts if not isinstance(part, str))


def _read_part(part: Mapping[str, Any]) -> str | Image | File:
    match kind := part.get("type"):
        case "text" | "input_text" | "output_text":
            return str(_field(part, "text"))
        case "refusal":
            return str(_field(part, "refusal"))
        case "image_url":
            image = _field(part, "image_url", Mapping | str)
            url = image if isinstance(image, str) else _field(image, "url")
            return Image(*_read_data_url(url)) if url[:5].lower() == "data:" else Image(url=url)
        case "input_audio":
            audio = _field(part, "input_audio", Mapping)
            subtype = _AUDIO_SUBTYPES.get(name := _field(audio, "format"), name)
            return File(_read_base64(_field(audio, "data")), f"audio/{subtype}")
        case "file":
            file = _field(part, "file", Mapping)
            name = _field(file, "filename", default=None)
            if file.get("file_id"):
                return File(file_id=_field(file, "file_id"), name=name)
            data = _field(file, "file_data")
            if data[:5].lower() != "data:":
                raise ValueError("'file_data' must be a data: URL, which gives its media type")
            return File(*_read_data_url(data), name=name)
    raise ValueError(f"a part of the type {kind!r} cannot be converted")


def _read_data_url(url: str) -> tuple[bytes, str]:
    header, _, data = url[len("data:") :].partition(",")
    if header.lower().endswith(";base64"):
        return _read_base64(data), header[: -len(";base64")]
    return unquote_to_bytes(data), header


def _read_base64(text: str) -> bytes:
    try:
        return base64.b64decode("".join(text.split()), validate=True)
    except ValueError as error:
        raise ValueError(f"an attachment is not valid base64: {error}") from None


# Writing


def _write_call(call: ToolCall) -> dict[str, Any]:
    function = {"name": call.name, "arguments": call.arguments}
    return {"id": call.id, "type": "function", "function": function}


def _write_content(text: str, attachments: tuple[Image | File, ...]) -> str | list[dict[str, Any]]:
    if not attachments:
        return text
    return ([{"type": "text", "text": text}] if text else []) + list(map(_write_part, attachments))


def _write_part(item: Image | File) -> dict[str, Any]:
    media_type, data = item.media_type or "", base64.b64encode(item.data or b"").decode()
    url = item.url or f"data:{media_type};base64,{data}"
    is_image = isinstance(item, Image) or media_type.startswith("image/")
    if is_image and item.file_id is None:
        return {"type": "image_url", "image_url": {"url": url}}
    if is_image or item.url is not None:
        raise ValueError(f"Chat Completions has no form for {item!r}: give its data instead")
    if item.data is not None and media_type.startswith("audio/"):
        subtype = media_type.removeprefix("audio/")
        audio = {"data": data, "format": _AUDIO_FORMATS.get(subtype, subtype)}
        return {"type": "input_audio", "input_audio": audio}
    file = {"file_data": url} if item.file_id is None else {"file_id": item.file_id}
    return {"type": "file", "file": file | ({"filename": item.name} if item.name else {})}
