"""A model server on loopback that speaks Chat Completions, Responses and Messages.

It prints its port, then serves until its input closes. The path names the workload and its scale:
POST /http-long/1/v1/chat/completions.
"""

import asyncio
import functools
import sys

from msgspec import Raw, json

from .workloads import DELTA, INPUT_TOKENS, OUTPUT_TOKENS, WORKLOADS, Script

_HEAD = b"HTTP/1.1 200 OK\r\ncontent-type: %b\r\n%b\r\n\r\n"
_TOTAL = {"total_tokens": INPUT_TOKENS + OUTPUT_TOKENS}
_USAGE = {"input_tokens": INPUT_TOKENS, "output_tokens": OUTPUT_TOKENS}


class Chat:
    envelope = (("id", "chatcmpl-" + "0" * 29), ("created", 1700000000), ("model", "fake"))
    usage = (("prompt_tokens", INPUT_TOKENS), ("completion_tokens", OUTPUT_TOKENS))

    def results(self, request):
        messages = request["messages"]
        return [(m["tool_call_id"], m["content"]) for m in messages if m["role"] == "tool"]

    def reply(self, calls, arguments, text):
        message = {"role": "assistant", "content": text}
        if calls:
            message["tool_calls"] = [
                {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}
                for id, name in calls
            ]
        reason = "tool_calls" if calls else "stop"
        choices = [{"index": 0, "message": message, "finish_reason": reason}]
        usage = dict(self.usage, **_TOTAL)
        return dict(self.envelope, object="chat.completion", choices=choices, usage=usage)

    def events(self, deltas):
        base = dict(self.envelope, object="chat.completion.chunk")

        def chunk(delta, reason=None):
            return {**base, "choices": [{"index": 0, "delta": delta, "finish_reason": reason}]}

        last = {**base, "choices": [], "usage": dict(self.usage, **_TOTAL)}
        tail = [chunk({}, "stop"), last, b"[DONE]"]
        return [chunk({"role": "assistant"})], chunk({"content": DELTA}), tail


class Responses:
    item_id = "msg_" + "0" * 48

    def results(self, request):
        items = [item for item in request["input"] if item.get("type") == "function_call_output"]
        return [(item["call_id"], item["output"]) for item in items]

    def reply(self, calls, arguments, text):
        content = [{"type": "output_text", "text": text, "annotations": []}]
        message = {"type": "message", "id": self.item_id, "role": "assistant", "content": content}
        output = [
            {
                "type": "function_call",
                "id": f"fc_{id}",
                "call_id": id,
                "name": name,
                "arguments": arguments,
            }
            for id, name in calls
        ]
        return {
            "id": "resp_0", "object": "response", "created_at": 1700000000, "model": "fake",
            "status": "completed", "output": output or [message], "usage": _USAGE | _TOTAL,
        }  # fmt: skip

    def events(self, deltas):
        whole = self.reply([], "", DELTA * deltas)
        item, place = whole["output"][0], {"output_index": 0}
        head = [
            {"type": "response.created", "response": whole | {"output": []}},
            {"type": "response.output_item.added", "item": item | {"content": []}, **place},
        ]
        delta = {"type": "response.output_text.delta", "item_id": self.item_id, **place}
        tail = [
            {"type": "response.output_item.done", "item": item, **place},
            {"type": "response.completed", "response": whole},
        ]
        return head, delta | {"content_index": 0, "delta": DELTA, "logprobs": []}, tail


class Messages:
    def results(self, request):
        blocks = [
            b for m in request["messages"] if type(m["content"]) is list for b in m["content"]
        ]
        return [(b["tool_use_id"], b["content"]) for b in blocks if b["type"] == "tool_result"]

    def reply(self, calls, arguments, text):
        input = Raw(arguments) if calls else None
        uses = [{"type": "tool_use", "id": id, "name": name, "input": input} for id, name in calls]
        return {
            "id": "msg_0", "type": "message", "role": "assistant", "model": "fake",
            "content": uses or [{"type": "text", "text": text}], "usage": _USAGE,
            "stop_reason": "tool_use" if calls else "end_turn",
        }  # fmt: skip

    def events(self, deltas):
        message = self.reply([], "", "") | {"content": [], "stop_reason": None}
        block, text = {"type": "text", "text": ""}, {"type": "text_delta", "text": DELTA}
        head = [
            {"type": "message_start", "message": message},
            {"type": "content_block_start", "index": 0, "content_block": block},
        ]
        tail = [
            {"type": "content_block_stop", "index": 0},
            {"type": "message_delta", "delta": {"stop_reason": "end_turn"}, "usage": _USAGE},
            {"type": "message_stop"},
        ]
        return head, {"type": "content_block_delta", "index": 0, "delta": text}, tail


PROTOCOLS = {"completions": Chat(), "responses": Responses(), "messages": Messages()}


def json_reply(value):
    body = json.encode(value)
    return _HEAD % (b"application/json", b"content-length: %d" % len(body)) + body


def framed(event):
    """One event in one HTTP chunk, which is how providers send them."""
    data = b"data: %b\n\n" % (event if isinstance(event, bytes) else json.encode(event))
    if isinstance(event, dict) and "type" in event:
        data = b"event: %b\n%b" % (event["type"].encode(), data)
    return b"%x\r\n%b\r\n" % (len(data), data)


@functools.cache
def stream_pieces(protocol, deltas):
    head, delta, tail = protocol.events(deltas)
    headers = _HEAD % (b"text/event-stream", b"transfer-encoding: chunked")
    first, last = b"".join(map(framed, head)), b"".join(map(framed, tail))
    return [headers + first, *[framed(delta)] * deltas, last + b"0\r\n\r\n"]


@functools.cache
def script_for(name, scale):
    return Script(WORKLOADS[name].scaled(float(scale)))


async def respond(path, body, writer):
    _, name, scale, *_, endpoint = path.partition("?")[0].split("/")
    if endpoint not in PROTOCOLS:  # phaseo-agent-sdk looks its model up, once
        writer.write(json_reply({"models": []}))
        return
    script, protocol, request = script_for(name, scale), PROTOCOLS[endpoint], json.decode(body)
    workload = script.workload
    if workload.latency:
        await asyncio.sleep(workload.latency)
    if not request.get("stream"):
        results = protocol.results(request)
        calls = script.next_calls(results[-1][0] if results else None)
        whole = 0 if calls else sum(len(str(text)) >= workload.result_bytes for _, text in results)
        text = None if calls else script.answer(whole)
        writer.write(json_reply(protocol.reply(calls, script.arguments, text)))
    elif workload.delta_gap:
        for piece in stream_pieces(protocol, workload.deltas):
            await asyncio.sleep(workload.delta_gap)
            writer.write(piece)
    else:
        writer.write(b"".join(stream_pieces(protocol, workload.deltas)))


async def serve_connection(reader, writer):
    try:
        while True:
            request_line, *lines = (await reader.readuntil(b"\r\n\r\n")).decode().split("\r\n")
            headers = dict(line.lower().split(": ", 1) for line in lines if ": " in line)
            body = await reader.readexactly(int(headers.get("content-length", 0)))
            await respond(request_line.split()[1], body, writer)
            await writer.drain()
    except (asyncio.IncompleteReadError, ConnectionError, asyncio.CancelledError):
        pass
    finally:
        writer.close()


async def main():
    server = await asyncio.start_server(serve_connection, "127.0.0.1", 0, backlog=2048, limit=2**20)
    print(server.sockets[0].getsockname()[1], flush=True)
    await asyncio.to_thread(sys.stdin.read)


if __name__ == "__main__":
    asyncio.run(main())
