"""Converts requests, replies and errors to the attributes of the semantic conventions."""

import contextlib
import json
from typing import Any
from urllib.parse import urlsplit

import msgspec
import trio

from trio_agent import (
    Final,
    Image,
    Message,
    ModelError,
    ModelRequest,
    ModelResponse,
    ToolCancelled,
    Usage,
)

Attributes = dict[str, Any]

SCHEMA_URL = "https://opentelemetry.io/schemas/1.41.0"
_PROVIDERS = {
    **{name: name for name in ("anthropic", "cohere", "deepseek", "groq", "openai", "perplexity")},
    "gemini": "gcp.gemini",
    "mistral": "mistral_ai",
    "xai": "x_ai",
    "azure": "azure.ai.openai",
    "google": "gcp.gemini",
    "vertex": "gcp.vertex_ai",
    "bedrock": "aws.bedrock",
}
_DEFAULT_PORTS = {"http": 80, "https": 443}


def provider_name(provider: str | None) -> str | None:
    """The conventions' name for a provider, if they have one. Gateways may use capitals."""
    return provider and _PROVIDERS.get(provider.lower(), provider)


def of_client(request: ModelRequest) -> Attributes:
    """Where the request goes, if its client has a `provider`, a `model` and a `base_url`."""

    def text(name: str) -> str | None:
        value = getattr(request.client, name, None)
        return value if value and isinstance(value, str) else None

    about: Attributes = {"gen_ai.provider.name": provider_name(text("provider"))}
    if model := text("model"):
        about["gen_ai.request.model"] = request.model or model
    with contextlib.suppress(ValueError):  # a bad address is for the client to report
        url = urlsplit(text("base_url") or "")
        about["server.address"] = url.hostname
        about["server.port"] = url.port or _DEFAULT_PORTS.get(url.scheme)
    return known(about)


def of_request(request: ModelRequest, streamed: bool) -> Attributes:
    return {
        "gen_ai.request.temperature": request.temperature,
        "gen_ai.request.top_p": request.top_p,
        "gen_ai.request.max_tokens": request.max_output_tokens,
        "gen_ai.request.seed": request.seed,
        "gen_ai.request.stop_sequences": list(request.stop) or None,
        "gen_ai.request.stream": streamed or None,
        "gen_ai.output.type": "json" if request.output_schema else None,
    }


def of_reply(response: ModelResponse, first_chunk: float | None) -> Attributes:
    details = {
        "gen_ai.response.id": response.native_response_id,
        "gen_ai.response.finish_reasons": response.finish_reason and [response.finish_reason],
        "gen_ai.response.time_to_first_chunk": first_chunk,
    }
    return known(details) | of_usage(response.usage)


def of_ending(error: BaseException) -> Attributes:
    """Only an `Exception` is an error. The engine pauses a call with a `BaseException`."""
    while isinstance(error, BaseExceptionGroup):
        error = (error.subgroup(Exception) or error).exceptions[0]
    # A reply can also fail after a status of 200, as when its stream breaks.
    if isinstance(error, ModelError) and error.status is not None and error.status >= 300:
        return {"error.type": str(error.status)}
    if isinstance(error, Exception):
        return {"error.type": type(error).__qualname__}
    cancelled = isinstance(error, trio.Cancelled | ToolCancelled | KeyboardInterrupt | SystemExit)
    return {"trio_agent.outcome": "cancelled" if cancelled else "paused"}


def known(attributes: Attributes) -> Attributes:
    return {name: value for name, value in attributes.items() if value is not None}


def of_usage(usage: Usage) -> Attributes:
    if not usage.total_tokens:  # the provider did not say
        return {}
    counts = {
        "gen_ai.usage.input_tokens": usage.input_tokens,
        "gen_ai.usage.output_tokens": usage.output_tokens,
        "gen_ai.usage.cache_read.input_tokens": usage.cached_tokens or None,
        "gen_ai.usage.cache_creation.input_tokens": usage.cache_write_tokens or None,
        "gen_ai.usage.reasoning.output_tokens": usage.reasoning_tokens or None,
        "trio_agent.usage.cost": usage.cost,
    }
    return known(counts)


def request_content(request: ModelRequest) -> Attributes:
    instructions = request.instructions and [{"type": "text", "content": request.instructions}]
    tools = [
        {"type": "function", "name": t.id, "description": t.description, "parameters": t.parameters}
        for t in request.tools
    ]
    content = {
        "gen_ai.system_instructions": instructions,
        "gen_ai.input.messages": [_message_content(each) for each in request.messages],
        "gen_ai.tool.definitions": tools,
    }
    return {name: _json(value) for name, value in content.items() if value}


def reply_content(response: ModelResponse) -> Attributes:
    content = _message_content(Message("assistant", response.text, response.tool_calls))
    if response.reasoning:
        content["parts"].insert(0, {"type": "reasoning", "content": response.reasoning})
    reason = response.finish_reason or ("tool_calls" if response.tool_calls else "stop")
    content["finish_reason"] = "tool_call" if reason == "tool_calls" else reason
    return {"gen_ai.output.messages": _json([content])}


def result_content(result: Any) -> Attributes:
    value = result.value if isinstance(result, Final) else result
    try:
        text = value if isinstance(value, str) else _json(value)
    except Exception:  # the engine reports the invalid result, and names the tool
        return {}
    return {"gen_ai.tool.call.result": text.encode(errors="replace").decode()}


def _message_content(message: Message) -> Attributes:
    parts: list[Attributes] = []
    if message.role == "tool":
        about = {"id": message.tool_call_id, "response": message.text}
        parts.append({"type": "tool_call_response", **about})
    elif message.text:
        parts.append({"type": "text", "content": message.text})
    for call in message.tool_calls:
        try:
            arguments = call.input
        except ValueError:
            arguments = call.arguments
        parts.append(
            {"type": "tool_call", "id": call.id, "name": call.name, "arguments": arguments}
        )
    for each in message.attachments:  # their bytes would not fit a span
        modality = "image" if isinstance(each, Image) else "document"
        parts.append({"type": "attachment", "modality": modality, "mime_type": each.media_type})
    return {"role": message.role, "parts": parts}


def _json(value: Any) -> str:
    """ASCII, so that half a surrogate pair from a model cannot break an exporter."""
    return json.dumps(value, separators=(",", ":"), default=_plain)


def _plain(value: Any) -> Any:
    return msgspec.to_builtins(value, enc_hook=str)
