"""Reading MCP's content blocks."""

import base64

import pytest
from mcp import types

from trio_agent import File, Image, ToolResult
from trio_agent.integrations.mcp._content import read_result, write_result

ELSEWHERE = "[given elsewhere in this result]"


def read(*blocks, **fields):
    content = [{"type": "text", "text": each} if isinstance(each, str) else each for each in blocks]
    return read_result(types.CallToolResult.model_validate({"content": content, **fields}))


def blob(media_type, data=b"abc"):
    resource = {"uri": "file:///a", "mimeType": media_type, "blob": base64.b64encode(data).decode()}
    return {"type": "resource", "resource": resource}


@pytest.mark.parametrize(
    ("texts", "structured", "value"),
    [
        ([], None, ""),
        (["a", "b"], None, "a\nb"),
        (['{\n "a": 1\n}'], {"a": 1}, {"a": 1}),
        ([], {"a": 1}, {"a": 1}),
        (["5"], {"result": "5"}, "5"),
        (["a", "2"], {"result": ["a", 2]}, ["a", 2]),
        (['{"result": 5}'], {"result": 5}, {"result": 5}),
        (["a\nb"], {"content": "a\nb"}, "a\nb"),
        (["b"], {"path": "a", "text": "b"}, {"path": "a", "text": "b"}),
        (["[1]"], {"rows": [1]}, {"rows": [1]}),
        (["Found.", '{"a": 1}'], {"a": 1}, 'Found.\n{"a":1}'),
        (["a:" + "b" * 200], {"b": "b" * 200}, f'a:{"b" * 200}\n{{"b":"{ELSEWHERE}"}}'),
        (["Two rows."], {"rows": [1, 2]}, 'Two rows.\n{"rows":[1,2]}'),
    ],
)
def test_text_and_structured_content_are_neither_lost_nor_doubled(texts, structured, value):
    assert read(*texts, structuredContent=structured) == value


@pytest.mark.parametrize(
    ("block", "value"),
    [
        (blob("application/pdf"), ["", File(b"abc", "application/pdf", name="a")]),
        (blob("image/svg+xml", b"<svg/>"), "<svg/>"),
        (blob("text/csv; charset=latin-1", b"\xe9"), "é"),
        (blob("text/csv", "é".encode("utf-16")), "é"),
        (blob("text/csv", b"\xe9"), "[1 bytes of text/csv, which cannot be shown]"),
        (blob("image/tiff"), "[3 bytes of image/tiff, which cannot be shown]"),
        ({"type": "resource", "resource": {"uri": "file:///a", "text": "hi"}}, "file:///a:\nhi"),
        ({"type": "resource_link", "uri": "file:///a", "name": "a"}, "a: file:///a"),
        (
            {"type": "audio", "data": "YWJj", "mimeType": "audio/wav"},
            "[3 bytes of audio/wav, which cannot be shown]",
        ),
    ],
)
def test_only_what_models_can_read_becomes_an_attachment(block, value):
    assert read(block) == value


def test_attachments_survive_being_served_and_read():
    attachments = (Image(b"png", "image/png"), File(b"pdf", "application/pdf", name="a b/c.pdf"))
    result = ToolResult("1", "t", "completed", {"a": 1}, attachments=attachments)
    assert read_result(write_result(result)) == [{"a": 1}, *attachments]


def test_an_image_is_not_repeated_as_base64():
    block = {"type": "image", "data": "YWJj", "mimeType": "image/png"}
    image = Image(b"abc", "image/png")
    assert read(block, structuredContent={"content": [block]}) == ["", image]
    structured = {"width": 1, "url": "data:image/png;base64,YWJj"}
    assert read(block, structuredContent=structured) == [{"width": 1, "url": ELSEWHERE}, image]


def test_text_files_are_served_as_text_and_sounds_as_audio():
    files = File("é".encode(), "text/csv"), File(b"\xe9", "text/csv"), File(b"abc", "audio/wav")
    result = write_result(ToolResult("1", "t", "completed", "", attachments=files))
    text, undecodable, sound = result.content
    assert (text.resource.text, undecodable.resource.blob) == ("é", "6Q==")
    assert sound == types.AudioContent(data="YWJj", mime_type="audio/wav")
