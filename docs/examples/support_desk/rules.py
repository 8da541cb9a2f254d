"""A stand-in for a model, so that the desk works with no key."""

import itertools
import json
import re
from collections.abc import Sequence

import trio

from trio_agent import Message, ModelRequest, ModelResponse, Sink, ToolCall

ASK_FOR_ORDER = "I can track an order or refund it. What is its number?"
ASK_FOR_REFUND = "I can refund one order at a time. What is its number?"


class RuleModel:
    """Answers by a few rules, a word at a time."""

    async def generate(self, request: ModelRequest, sink: Sink | None) -> ModelResponse:
        response = respond(request.messages)
        for word in re.findall(r"\S+\s*", response.text):
            await trio.sleep(0.03)
            if sink is not None:
                sink.text(word)
        return response


def respond(messages: Sequence[Message]) -> ModelResponse:
    """Report the latest result, and then answer whatever the customer has written since."""
    unread = list(itertools.takewhile(lambda each: each.role != "assistant", reversed(messages)))
    result = next((each for each in unread if each.role == "tool"), None)
    if unread[0] is result:
        return after_result(result, messages)
    response = after_message(messages)
    if result is None or "refunded" not in result.text:
        return response
    rest = response.text if response.tool_calls else "Thank you for your message."
    return ModelResponse(f"{after_result(result, messages).text} {rest}", response.tool_calls)


def after_message(messages: Sequence[Message]) -> ModelResponse:
    match list(set(re.findall(r"\b\d{4,}\b", messages[-1].text))):
        case [order]:
            call = ToolCall("", "look_up_order", {"order": order})
            return ModelResponse(f"Let me look at order {order}.", [call])
        case _:
            return ModelResponse(ASK_FOR_REFUND if wants_refund(messages) else ASK_FOR_ORDER)


def after_result(result: Message, messages: Sequence[Message]) -> ModelResponse:
    if result.is_error:
        unknown = result.text.startswith("There is no order")
        return ModelResponse(result.text if unknown else "Sorry, that failed. Please ask again.")
    match json.loads(result.text):
        case {"refunded": True, "dollars": dollars}:
            return ModelResponse(f"Approved. ${dollars} is on its way back to you.")
        case {"refunded": False, "why": why}:
            return ModelResponse(f"I have not refunded anything. {why}")
        case {"status": "refunded", "item": item}:
            return ModelResponse(f"Your {item} has already been refunded.")
        case {"order": order, "item": item} if wants_refund(messages):
            call = ToolCall("", "refund", {"order": order})
            return ModelResponse(f"I'll ask a manager to refund your {item}.", [call])
        case found:
            return ModelResponse(f"Your {found['item']} is {found['status']}.")


def wants_refund(messages: Sequence[Message]) -> bool:
    """Whether the customer's last message asks for a refund, or answers a question about one."""
    last = max(n for n, each in enumerate(messages) if each.role == "user")
    text = messages[last].text.lower()
    if re.search(r"\b(where|track)", text):
        return False
    return "refund" in text or (last > 0 and messages[last - 1].text == ASK_FOR_REFUND)
