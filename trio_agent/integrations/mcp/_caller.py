"""What a served tool can say to the MCP client that called it."""

import contextvars
import json
from collections.abc import Mapping
from typing import Any

import trio
from mcp import types

from trio_agent import ToolCall, ToolError

from ._exchange import LOG_LEVELS, Exchange
from ._requests import fill_form

CURRENT_EXCHANGE = contextvars.ContextVar[Exchange]("MCP exchange")

_CAN_ELICIT = types.ClientCapabilities(
    elicitation=types.ElicitationCapability(form=types.FormElicitationCapability())
)
_CAN_SAMPLE = types.ClientCapabilities(sampling=types.SamplingCapability())
_APPROVAL_FORM = {
    "type": "object",
    "properties": {"approve": {"type": "boolean", "title": "Approve this call", "default": False}},
    "required": ["approve"],
}


class Caller:
    """The MCP client whose call is being served. Get it from `current_caller`.

    Its methods can be cancelled. Waiting for a reply counts towards the tool's `timeout`.
    """

    def __init__(self, exchange: Exchange) -> None:
        self._exchange = exchange

    @property
    def can_elicit(self) -> bool:
        """Whether the client can show its user a form."""
        return self._exchange.request.session.check_client_capability(_CAN_ELICIT)

    async def elicit(self, message: str, schema: Mapping[str, Any]) -> dict[str, Any] | None:
        """Ask the client's user to fill in a form.

        Args:
            message: What you want to know, and why.
            schema: The JSON Schema of an object. MCP allows only strings, numbers, booleans and
                choices as its fields.

        Returns:
            The validated values, with defaults filled in, or `None` if the user declined.

        Raises:
            ToolError: The client cannot show forms, or its reply does not fit this one.
        """
        await trio.lowlevel.checkpoint()
        if not self.can_elicit:
            raise ToolError("This needs the user's input, but the MCP client has no elicitation.")
        params = types.ElicitRequestFormParams(message=message, requested_schema=dict(schema))
        reply = await self._exchange.ask(types.ElicitRequest(params=params), types.ElicitResult)
        if reply.action != "accept":
            return None
        try:
            return fill_form(schema, reply.content or {})
        except ValueError as error:
            raise ToolError(str(error)) from None

    async def sample(
        self, prompt: str, *, instructions: str | None = None, max_output_tokens: int = 1024
    ) -> str:
        """Ask the client's model for text.

        Args:
            prompt: The user message.
            instructions: The system prompt, which the client may change.
            max_output_tokens: The most that the model may write.

        Raises:
            ToolError: The client does not offer its model, refused, or gave no text.
        """
        await trio.lowlevel.checkpoint()
        if not self._exchange.request.session.check_client_capability(_CAN_SAMPLE):
            raise ToolError("This needs the client's model, but the MCP client has no sampling.")
        params = types.CreateMessageRequestParams(
            messages=[types.SamplingMessage(role="user", content=types.TextContent(text=prompt))],
            system_prompt=instructions,
            max_tokens=max_output_tokens,
        )
        request = types.CreateMessageRequest(params=params)
        reply = await self._exchange.ask(request, types.CreateMessageResult)
        if not isinstance(reply.content, types.TextContent):
            raise ToolError(f"The MCP client's model gave {reply.content.type} instead of text.")
        return reply.content.text

    async def log(self, data: Any, level: types.LoggingLevel = "info") -> None:
        """Send the client a log message, unless it does not want that level.

        Args:
            data: Text, or any other JSON value.
            level: One of syslog's, from `"debug"` to `"emergency"`.

        Raises:
            ValueError: There is no such level.
        """
        if level not in LOG_LEVELS:
            raise ValueError(f"level is one of {LOG_LEVELS}, not {level!r}")
        await trio.lowlevel.checkpoint()
        await self._exchange.log(level, data)


def current_caller() -> Caller:
    """Return the MCP client whose call is being served.

    It works in a served tool, in the tools of a served agent, and in `approve`.

    Raises:
        RuntimeError: No MCP call is being served here.
    """
    try:
        return Caller(CURRENT_EXCHANGE.get())
    except LookupError:
        raise RuntimeError(
            "current_caller works only in a call that create_server serves"
        ) from None


async def ask_caller(call: ToolCall) -> bool:
    """Ask the MCP client's user to approve a call. Use it as `create_server(approve=ask_caller)`.

    That trusts the client to really ask a person. It can be cancelled.

    Args:
        call: The call that needs approval. The user sees its name and all its arguments.

    Returns:
        Whether the user ticked the box. `False` if the client cannot ask.
    """
    # As ASCII JSON, so that no argument can hide from the user or pass for our own words.
    question = f"Allow {call.name} to run with these arguments?\n{json.dumps(call.input, indent=2)}"
    try:
        form = await current_caller().elicit(question, _APPROVAL_FORM)
    except ToolError:
        return False
    return form is not None and form["approve"] is True
