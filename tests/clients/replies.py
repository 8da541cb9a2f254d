"""One reply written out in each protocol: signed reasoning, some text, and any calls."""

import json

from .server import sse, whole

PROTOCOLS = ("chat", "responses", "messages")
HISTORY = {"chat": "messages", "responses": "input", "messages": "messages"}
TEXT = "Olá 🌍\u2028done"
CALLS = (("call_a", "add", {"a": 1, "b": 2}), ("call_b", "add", {"a": 3, "b": 4}))
SIGNATURE = "signed-by-the-provider"


def halves(text):
    return [part for part in (text[: len(text) // 2], text[len(text) // 2 :]) if part]


def chat_delta(finish=None, **delta):
    choice = {"index": 0, "delta": delta, "finish_reason": finish}
    return {"id": "r1", "model": "m", "choices": [choice]}


def _chat(text, calls):
    detail = {"type": "reasoning.text", "index": 0}
    usage = {"prompt_tokens": 10, "completion_tokens": 5}
    finish = "tool_calls" if calls else "stop"
    message = {
        "role": "assistant",
        "content": text,
        "reasoning_details": [{**detail, "text": "Hmm", "signature": SIGNATURE}],
        "tool_calls": [
            {
                "id": id,
                "type": "function",
                "function": {"name": name, "arguments": json.dumps(args)},
            }
            for id, name, args in calls
        ],
    }
    events = [chat_delta(reasoning_details=[{**detail, "text": part}]) for part in halves("Hmm")]
    events.append(chat_delta(reasoning_details=[{**detail, "signature": SIGNATURE}]))
    events += [chat_delta(content=part) for part in halves(text)]
    for index, (id, name, args) in enumerate(calls):
        events.append(
            chat_delta(tool_calls=[{"index": index, "id": id, "function": {"name": name}}])
        )
        events += [
            chat_delta(tool_calls=[{"index": index, "function": {"arguments": part}}])
            for part in halves(json.dumps(args))
        ]
    events += [chat_delta(finish), {"choices": [], "usage": usage}, "[DONE]"]
    choice = {"message": message, "finish_reason": finish}
    return {"id": "r1", "model": "m", "choices": [choice], "usage": usage}, events


def _responses(text, calls):
    summary = [{"type": "summary_text", "text": "Hmm"}]
    content = [{"type": "output_text", "text": text, "annotations": []}]
    reasoning = {"type": "reasoning", "id": "rs", "summary": summary}
    message = {"type": "message", "id": "msg", "role": "assistant", "status": "completed"}
    rows = [
        (reasoning, {"encrypted_content": SIGNATURE}, "reasoning_summary_text", "Hmm"),
        (message, {"content": content}, "output_text", text),
    ]
    for id, name, args in calls:
        call = {"type": "function_call", "id": f"fc_{id}", "call_id": id, "name": name}
        arguments = json.dumps(args)
        rows.append((call, {"arguments": arguments}, "function_call_arguments", arguments))
    events, output = [], []
    for index, (start, rest, kind, streamed) in enumerate(rows):
        place = {"output_index": index, "item_id": start["id"]}
        output.append({**start, **rest})
        events.append({"type": "response.output_item.added", "item": start, **place})
        events += [
            {"type": f"response.{kind}.delta", "delta": d, **place} for d in halves(streamed)
        ]
        events.append({"type": "response.output_item.done", "item": output[-1], **place})
    usage = {"input_tokens": 10, "output_tokens": 5}
    body = {"id": "r1", "model": "m", "status": "completed", "output": output, "usage": usage}
    return body, [*events, {"type": "response.completed", "response": body}]


def _messages(text, calls):
    blocks = [
        {"type": "thinking", "thinking": "Hmm", "signature": SIGNATURE},
        {"type": "text", "text": text},
        *({"type": "tool_use", "id": id, "name": name, "input": args} for id, name, args in calls),
    ]
    head = {"id": "r1", "model": "m", "content": [], "usage": {"input_tokens": 10}}
    events = [{"type": "message_start", "message": head}]
    for index, block in enumerate(blocks):
        start, deltas = dict(block), []
        for field in ("thinking", "signature", "text"):
            if field in block:
                start[field] = ""
                deltas += [{"type": f"{field}_delta", field: d} for d in halves(block[field])]
        if "input" in block:
            start["input"] = {}
            pieces = halves(json.dumps(block["input"], separators=(",", ":")))
            deltas += [{"type": "input_json_delta", "partial_json": d} for d in pieces]
        events.append({"type": "content_block_start", "index": index, "content_block": start})
        events += [{"type": "content_block_delta", "index": index, "delta": d} for d in deltas]
        events.append({"type": "content_block_stop", "index": index})
    stop = {"stop_reason": "tool_use" if calls else "end_turn"}
    events.append({"type": "message_delta", "delta": stop, "usage": {"output_tokens": 5}})
    body = {**head, **stop, "content": blocks, "usage": {"input_tokens": 10, "output_tokens": 5}}
    return body, [*events, {"type": "message_stop"}]


def _both(protocol, text, calls):
    return {"chat": _chat, "responses": _responses, "messages": _messages}[protocol](text, calls)


def body(protocol, text=TEXT, calls=()):
    return _both(protocol, text, calls)[0]


def events(protocol, text=TEXT, calls=()):
    return _both(protocol, text, calls)[1]


def answer(protocol, text=TEXT, calls=()):
    """A server's reply, which streams if the request asks it to."""

    async def reply(stream, received):
        if received.json["stream"]:
            data = sse(*events(protocol, text, calls))
            return whole(data, headers={"content-type": "text/event-stream"})
        return whole(body(protocol, text, calls))

    return reply
