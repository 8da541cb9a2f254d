"""What the model server reads and writes, in each provider's protocol."""

import struct
from zlib import crc32

from msgspec import Raw, json

from .workloads import DELTA, INPUT_TOKENS, OUTPUT_TOKENS

_TOTAL = {"total_tokens": INPUT_TOKENS + OUTPUT_TOKENS}
_USAGE = {"input_tokens": INPUT_TOKENS, "output_tokens": OUTPUT_TOKENS}


def chunk(data):
    return b"%x\r\n%b\r\n" % (len(data), data)


class Protocol:
    """Subclasses add `results`, `reply` and `events`.

    `results` gives the (call id, text) of each result in a request, and `reply` a whole reply.
    `events` gives a stream's first events, one delta, and its last events.
    """

    stream_type = b"text/event-stream"

    def framed(self, event):
        """One event in one HTTP chunk, which is how providers send them."""
        data = b"data: %b\n\n" % (event if isinstance(event, bytes) else json.encode(event))
        if isinstance(event, dict) and "type" in event:
            data = b"event: %b\n%b" % (event["type"].encode(), data)
        return chunk(data)


class Chat(Protocol):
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

    def event(self, delta, reason=None):
        choices = [{"index": 0, "delta": delta, "finish_reason": reason}]
        return dict(self.envelope, object="chat.completion.chunk", choices=choices)

    def last_events(self, reason):
        usage = self.event({}) | {"choices": [], "usage": dict(self.usage, **_TOTAL)}
        return [self.event({}, reason), usage, b"[DONE]"]

    def events(self, deltas):
        head = [self.event({"role": "assistant"})]
        return head, self.event({"content": DELTA}), self.last_events("stop")


class Responses(Protocol):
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


class Messages(Protocol):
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


class Gemini(Protocol):
    def results(self, request):
        parts = [part for content in request["contents"] for part in content["parts"]]
        results = [part["functionResponse"] for part in parts if "functionResponse" in part]
        # Not every library sends the ids back. These rows make one call in a turn.
        return [(f"call_{n}_0", result["response"]) for n, result in enumerate(results)]

    def reply(self, calls, arguments, text, reason="STOP"):
        parts = [{"functionCall": {"id": id, "name": name, "args": Raw(arguments)}}
                 for id, name in calls]  # fmt: skip
        candidate = {"content": {"role": "model", "parts": parts or [{"text": text}]}, "index": 0}
        usage = {"promptTokenCount": INPUT_TOKENS, "candidatesTokenCount": OUTPUT_TOKENS}
        return {
            "candidates": [candidate | ({"finishReason": reason} if reason else {})],
            "usageMetadata": usage, "modelVersion": "fake", "responseId": "0" * 22,
        }  # fmt: skip

    def events(self, deltas):
        return [], self.reply([], "", DELTA, reason=None), [self.reply([], "", "")]


class Converse(Protocol):
    stream_type = b"application/vnd.amazon.eventstream"

    def results(self, request):
        blocks = [block for message in request["messages"] for block in message["content"]]
        results = [block["toolResult"] for block in blocks if "toolResult" in block]
        return [(result["toolUseId"], result["content"]) for result in results]

    def reply(self, calls, arguments, text):
        uses = [{"toolUse": {"toolUseId": id, "name": name, "input": Raw(arguments)}}
                for id, name in calls]  # fmt: skip
        message = {"role": "assistant", "content": uses or [{"text": text}]}
        reason = "tool_use" if calls else "end_turn"
        return {"output": {"message": message}, "stopReason": reason, **self.metadata()}

    def metadata(self):
        usage = {"inputTokens": INPUT_TOKENS, "outputTokens": OUTPUT_TOKENS}
        return {"usage": usage | {"totalTokens": sum(usage.values())}, "metrics": {"latencyMs": 1}}

    def events(self, deltas):
        place = {"contentBlockIndex": 0}
        tail = [
            ("contentBlockStop", place),
            ("messageStop", {"stopReason": "end_turn"}),
            ("metadata", self.metadata()),
        ]
        delta = "contentBlockDelta", place | {"delta": {"text": DELTA}}
        return [("messageStart", {"role": "assistant"})], delta, tail

    def framed(self, event):
        """AWS's binary framing: two lengths, headers of type 7 (text), JSON and checksums."""
        kind, payload = event[0].encode(), json.encode(event[1])
        fields = {b":event-type": kind, b":content-type": b"application/json"}
        headers = b"".join(
            bytes([len(name)]) + name + struct.pack(">BH", 7, len(value)) + value
            for name, value in (fields | {b":message-type": b"event"}).items()
        )
        lengths = struct.pack(">II", 16 + len(headers) + len(payload), len(headers))
        message = lengths + struct.pack(">I", crc32(lengths)) + headers + payload
        return chunk(message + struct.pack(">I", crc32(message)))


PROTOCOLS = {
    "completions": Chat(), "responses": Responses(), "messages": Messages(),
    "generateContent": Gemini(), "streamGenerateContent": Gemini(),
    "converse": Converse(), "converse-stream": Converse(),
}  # fmt: skip
