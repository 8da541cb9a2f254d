"""Both ends of a served chat: the provider that sends tokens, and the browsers that receive them.

Each token holds the time at which it was sent, so a browser can tell how long the server kept it.
"""

import asyncio
import re
import statistics
import time
import uuid
from urllib.parse import urlsplit

from msgspec import json

from .protocols import Chat
from .workloads import CHAT_ANSWER

_CHAT = Chat()
_POST = (
    "POST {0.path} HTTP/1.1\r\nhost: {0.netloc}\r\ncontent-type: application/json\r\n"
    "accept: text/event-stream\r\nconnection: close\r\ncontent-length: {1}\r\n\r\n"
)


async def answer(request, gap):
    """Groups of events: a tool call first, and then as many tokens as the user asked for."""
    messages = request["messages"]
    if messages[-1]["role"] != "tool":
        function = {"name": "weather", "arguments": '{"city":"Oslo"}'}
        call = {"index": 0, "id": uuid.uuid4().hex, "type": "function", "function": function}
        asking = _CHAT.event({"role": "assistant", "tool_calls": [call]})
        yield [asking, *_CHAT.last_events("tool_calls")]
        return
    for _ in range(int(re.search(r"(\d+) tokens", str(messages))[1])):
        await asyncio.sleep(gap)
        yield [_CHAT.event({"role": "assistant", "content": f"<{time.monotonic():.4f}>"})]
    yield _CHAT.last_events("stop")


async def browse(address, chats, tokens):
    """Hold `chats` chats over AG-UI, which begin within a second, and report on their tokens."""
    delays = await asyncio.gather(*(_chat(address, tokens, n / chats) for n in range(chats)))
    delays = [each for each in delays if each]
    every = [delay for each in delays for delay in each]
    if len(every) < 2:
        return {"tokens": len(every)}
    return {
        "tokens": len(every),
        "p99": statistics.quantiles(every, n=100)[98],
        "first": statistics.median(each[0] for each in delays),
    }


async def _chat(address, tokens, wait):
    """The delay of each token, or nothing if the chat lacked its tool's result or its end."""
    await asyncio.sleep(wait)
    id, url = uuid.uuid4().hex, urlsplit(address)
    message = {"id": id, "role": "user", "content": f"The weather, in {tokens} tokens?"}
    unused = {"state": {}, "tools": [], "context": [], "forwardedProps": {}}
    body = json.encode({"threadId": id, "runId": id, "messages": [message], **unused})
    reader, writer = await asyncio.open_connection(url.hostname, url.port)
    writer.write(_POST.format(url, len(body)).encode() + body)
    delays, others = [], b""
    async for line in reader:
        if b"TEXT_MESSAGE_CONTENT" in line:
            delays += [time.monotonic() - float(sent) for sent in re.findall(rb"<([\d.]+)>", line)]
        elif line.startswith(b"data:"):
            others += line
    writer.close()
    return delays if b"RUN_FINISHED" in others and CHAT_ANSWER.encode() in others else []
