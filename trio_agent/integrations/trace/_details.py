"""What is a click away from a lane: short facts, and texts of any length.

Values become text here, since JavaScript would round their large numbers.
"""

import decimal
import json
from collections.abc import Iterable
from typing import Any

import attrs
import msgspec

from trio_agent import File, Image, Message, Usage


@attrs.define
class Details:
    """The contents of the panel, as pairs of a title and a text."""

    facts: list[tuple[str, str]] = attrs.Factory(list)
    texts: list[tuple[str, str]] = attrs.Factory(list)

    def add_fact(self, title: str, value: object) -> None:
        """Add a short value. `None` adds nothing."""
        if value is not None:
            self.facts.append((title, str(value)))

    def add_text(self, title: str, value: Any) -> None:
        """Add a text as it is, or any other JSON value laid out. `None` adds nothing."""
        if value is not None:
            self.texts.append((title, value if isinstance(value, str) else lay_out(value)))

    def add_json(self, title: str, text: str) -> None:
        """Add JSON text laid out, or as it is if it cannot be parsed."""
        try:
            text = msgspec.json.format(text)
        except (msgspec.DecodeError, RecursionError):
            title += " (as written)"
        self.texts.append((title, text))

    def add_usage(self, usage: Usage, cost_is_known: bool = True) -> None:
        """Add the counts of tokens that are not zero, and the cost."""
        counts = {
            "Input tokens": usage.input_tokens,
            "of which cached": usage.cached_tokens,
            "of which cache writes": usage.cache_write_tokens,
            "Output tokens": usage.output_tokens,
            "of which reasoning": usage.reasoning_tokens,
        }
        self.facts += [(name, f"{count:,}") for name, count in counts.items() if count]
        cost = describe_cost(usage, cost_is_known, places=6)
        partial = usage.cost is not None and not cost_is_known
        self.add_fact("Cost", f"{cost} (some requests have no price)" if partial else cost)


def lay_out(value: Any) -> str:
    """A JSON value as indented text."""
    return json.dumps(value, ensure_ascii=False, indent=2)


def describe_cost(usage: Usage, cost_is_known: bool, places: int = 4) -> str:
    """The cost to `places` decimals, or to more if it takes more to show two digits."""
    if usage.cost is None:
        return "not known"
    places = max(places, 1 - decimal.Decimal(str(usage.cost)).adjusted())
    amount = f"${usage.cost:,.{places}f}" if usage.cost else "$0"
    return amount if cost_is_known else f"at least {amount}"


def describe_message(message: Message) -> str:
    """A message's text, then a line for each call and attachment."""
    calls = [f"→ {call.name} {call.arguments}" for call in message.tool_calls]
    lines = [message.text, *calls, describe_attachments(message.attachments)]
    return "\n".join(filter(None, lines))


def describe_attachments(attachments: Iterable[Image | File]) -> str:
    """A line for each attachment. Its data is left out."""
    lines = []
    for each in attachments:
        about = ", ".join(filter(None, [each.name, each.media_type, each.url, each.file_id]))
        lines.append(f"[{each.type}: {about[:200]}]")
    return "\n".join(lines)
