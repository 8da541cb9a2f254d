import pydantic
import pytest
from openai.types.chat import ChatCompletionMessage, ChatCompletionMessageParam

from trio_agent import (
    File,
    Image,
    Message,
    ToolCall,
    chat_instructions,
    create_agent,
    from_chat_messages,
    to_chat_messages,
)
from trio_agent.testing import ScriptedClient

CALL = {"id": "1", "type": "function", "function": {"name": "look", "arguments": '{"at":1}'}}
PICTURE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,cG5n"}}
PARTS = [
    {"type": "text", "text": "What are these?"},
    PICTURE,
    {"type": "image_url", "image_url": {"url": "https://example.com/a.png"}},
    {"type": "input_audio", "input_audio": {"data": "bXAz", "format": "mp3"}},
    {"type": "file", "file": {"file_data": "data:application/pdf;base64,cGRm", "filename": "a"}},
    {"type": "file", "file": {"file_id": "file-1"}},
]
CHAT = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": PARTS},
    {"role": "assistant", "content": None, "tool_calls": [CALL]},
    {"role": "tool", "tool_call_id": "1", "content": "cats"},
    {"role": "assistant", "content": "Cats."},
    {"role": "user", "content": "Sure?"},
]


def test_a_chat_converts_both_ways_without_loss():
    messages = from_chat_messages(CHAT, system="skip")
    assert messages[0].attachments == (
        Image(b"png", "image/png"),
        Image(url="https://example.com/a.png"),
        File(b"mp3", "audio/mpeg"),
        File(b"pdf", "application/pdf", name="a"),
        File(file_id="file-1"),
    )
    assert messages[1:3] == [
        Message("assistant", tool_calls=[ToolCall("1", "look", {"at": 1})]),
        Message("tool", "cats", tool_call_id="1"),
    ]
    assert to_chat_messages(messages, instructions=chat_instructions(CHAT)) == CHAT


async def test_a_run_goes_on_from_a_chat():
    client = ScriptedClient("Yes.")
    history, instructions = from_chat_messages(CHAT, system="skip"), chat_instructions(CHAT)
    run = await create_agent(id="a").run(client=client, history=history, instructions=instructions)
    assert client.requests[0].instructions == "Be brief."
    assert to_chat_messages(run.messages) == [*CHAT[1:], {"role": "assistant", "content": "Yes."}]


def test_the_objects_of_the_openai_package_and_names_and_refusals_are_read():
    chat = [
        {"role": "user", "name": "Ann", "content": "Hi"},
        ChatCompletionMessage(role="assistant", tool_calls=[CALL]),
        ChatCompletionMessage(role="assistant", refusal="No."),
    ]
    assert from_chat_messages(chat) == [
        Message("user", "Ann: Hi"),
        Message("assistant", tool_calls=[ToolCall("1", "look", {"at": 1})]),
        Message("assistant", "No."),
    ]


def test_errors_attachments_and_missing_results_are_written_as_the_api_takes_them():
    chat = to_chat_messages(
        [
            Message("assistant", tool_calls=[ToolCall(id, "look") for id in "123"]),
            Message("tool", "one", tool_call_id="1", attachments=(Image(b"png", "image/png"),)),
            Message("tool", "broken", tool_call_id="2", is_error=True),
        ]
    )
    assert [message["content"] for message in chat[1:3]] == ["one", "Error: broken"]
    assert chat[3]["content"].startswith("Error: This call was interrupted")
    note = {"type": "text", "text": "Attached by tool call 1:"}
    assert chat[4:] == [{"role": "user", "content": [note, PICTURE]}]
    pydantic.TypeAdapter(list[ChatCompletionMessageParam]).validate_python(chat)


@pytest.mark.parametrize(
    ("message", "problem"),
    [
        ({"role": "developer", "content": "x"}, "instructions=chat_instructions"),
        ({"role": "tool", "tool_call_id": "9", "content": "x"}, "no call with the id '9'"),
        ({"role": "tool", "content": "x"}, "'tool_call_id' is missing"),
        ({"role": "function", "content": "x"}, "the role must be"),
        ({"role": "assistant", "function_call": {"name": "f"}}, "'function_call' cannot"),
        ({"role": "assistant", "tool_calls": [{"id": "1"}]}, "'function' is missing"),
        ({"role": "assistant", "content": [PICTURE]}, "only text and calls"),
        ({"role": "user", "tool_calls": [CALL]}, "only an assistant's"),
        ({"role": "user", "content": 5}, "not int"),
        ({"role": "user", "content": [{"type": "video"}]}, "'video' cannot be converted"),
        ({"role": "user", "content": [PICTURE | {"image_url": "data:a/b;base64,!"}]}, "base64"),
        ({"role": "user", "content": [{"type": "file", "file": {"file_data": "x"}}]}, "data: URL"),
        ("Hi", "must be a dict"),
    ],
)
def test_what_cannot_be_read_is_an_error_that_says_where(message, problem):
    with pytest.raises(ValueError, match=rf"messages\[1\].*{problem}"):
        from_chat_messages([{"role": "user", "content": "Hi"}, message])


def test_wrong_arguments_are_refused():
    with pytest.raises(ValueError, match="a list of messages, not dict"):
        from_chat_messages(CHAT[1])
    with pytest.raises(ValueError, match="'refuse' or 'skip'"):
        from_chat_messages([], system="keep")
    with pytest.raises(ValueError, match=r"messages\[0\]: instructions can hold only text"):
        chat_instructions([{"role": "system", "content": [PICTURE]}])


@pytest.mark.parametrize("item", [File(url="https://example.com/a.pdf"), Image(file_id="file-1")])
def test_an_attachment_with_no_chat_form_is_an_error(item):
    with pytest.raises(ValueError, match="has no form for"):
        to_chat_messages([Message("user", attachments=(item,))])


def test_refusal_parts_and_data_urls_without_base64_are_read():
    image = {"type": "image_url", "image_url": "data:image/svg+xml,%3Csvg%2F%3E"}
    chat = [
        {"role": "user", "content": [image]},
        {"role": "assistant", "content": [{"type": "refusal", "refusal": "No."}]},
    ]
    assert from_chat_messages(chat) == [
        Message("user", attachments=(Image(b"<svg/>", "image/svg+xml"),)),
        Message("assistant", "No."),
    ]
