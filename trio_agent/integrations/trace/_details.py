"""What is a click away from a lane: short facts, and texts of any length."""

import json
from typing import Any

import attrs
import msgspec

from trio_agent import Usage


@attrs.define
class Details:
    facts: list[tuple[str, str]] = attrs.Factory(list)
    texts: list[tuple[str, str]] = attrs.Factory(list)

    def add_text(self, title: str, value: Any) -> None:
        """Add a text as it is, or any other JSON value laid out. `None` adds nothing."""
        if isinstance(value, str):
            self.texts.append((title, value))
        elif value is not None:
            self.add_json(title, json.dumps(value, ensure_ascii=False))

    def add_json(self, title: str, text: str) -> None:
        try:
            text = msgspec.json.format(text)
        except (msgspec.DecodeError, RecursionError):
            title += " (as written)"
        self.texts.append((title, text))


def describe_usage(usage: Usage) -> list[tuple[str, str]]:
    counts = {
        "Input tokens": usage.input_tokens,
        "of which cached": usage.cached_tokens,
        "of which cache writes": usage.cache_write_tokens,
        "Output tokens": usage.output_tokens,
        "of which reasoning": usage.reasoning_tokens,
    }
    facts = [(name, f"{count:,}") for name, count in counts.items() if count]
    return [*facts, ("Cost", "not known" if usage.cost is None else f"${usage.cost:.6f}")]


def describe_reply(details: Details, response: dict[str, Any], usage: Usage) -> None:
    for key in ("provider", "finish_reason", "request_id"):
        if response.get(key):
            details.facts.append((key.replace("_", " ").capitalize(), response[key]))
    details.facts += describe_usage(usage)
    details.add_text("Reasoning", response.get("reasoning") or None)
    details.add_text("Reply", describe_message(response) or None)


def describe_message(message: dict[str, Any]) -> str:
    """A message's text, then a line for each call and attachment. Attached data is left out."""
    lines = [message.get("text", "")]
    for call in message.get("tool_calls", ()):
        lines.append(f"→ {call['name']} {call.get('arguments', '{}')}")
    for attached in message.get("attachments", ()):
        about = [attached[key] for key in ("name", "media_type", "url") if attached.get(key)]
        lines.append(f"[{attached['type']}: {', '.join(about)[:200]}]")
    return "\n".join(filter(None, lines))
