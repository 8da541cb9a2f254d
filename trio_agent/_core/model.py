"""The seam between the engine and a model: one request, one response, one method."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

import attrs

from .copies import copied_on_read
from .messages import Message, Native, ToolCall, as_calls


@attrs.frozen
class Usage:
    """Tokens and money spent. Add two with `+`."""

    input_tokens: int = 0
    """The tokens of the request, including those read from or written to a cache."""
    output_tokens: int = 0
    """The tokens of the reply, including its reasoning."""
    cached_tokens: int = 0
    """The input tokens that were read from the provider's cache."""
    cost: float | None = None
    """In US dollars, or `None` if no price is known. A sum adds the costs that are known."""
    cache_write_tokens: int = 0
    """The input tokens that were written to the provider's cache."""
    reasoning_tokens: int = 0
    """The output tokens that were spent on reasoning."""

    @property
    def total_tokens(self) -> int:
        """Input and output tokens together."""
        return self.input_tokens + self.output_tokens

    def __add__(self, other: "Usage") -> "Usage":
        if not isinstance(other, Usage):
            return NotImplemented
        return Usage(
            self.input_tokens + other.input_tokens,
            self.output_tokens + other.output_tokens,
            self.cached_tokens + other.cached_tokens,
            self.cost if other.cost is None else (self.cost or 0) + other.cost,
            self.cache_write_tokens + other.cache_write_tokens,
            self.reasoning_tokens + other.reasoning_tokens,
        )


NO_USAGE = Usage()

# The finish reasons of a reply that is not an answer, though it makes no calls.
REFUSED = ("content_filter", "refusal")
CUT_SHORT = (*REFUSED, "length", "incomplete", "cancelled")


class ToolSpec(Protocol):
    """What a model is told about a tool. The engine passes `Tool` objects."""

    @property
    def id(self) -> str:
        """The tool's id."""

    @property
    def description(self) -> str:
        """What the tool is for."""

    @property
    def parameters(self) -> Mapping[str, Any]:
        """The JSON Schema of its arguments."""


@copied_on_read("parameters")
@attrs.frozen
class ToolDefinition:
    """What a model was told about a tool, as `step.request` shows it."""

    id: str
    """The tool's id."""
    description: str
    """What the tool is for."""
    parameters: Mapping[str, Any]
    """The JSON Schema of its arguments."""


@attrs.frozen(slots=False)  # quicker to make, and no request is kept for long
class ModelRequest:
    """One request to a model. A `None` leaves the choice to the client or the provider."""

    model: str | None = None
    """The model's name."""
    instructions: str | None = None
    """The system prompt."""
    messages: Sequence[Message] = ()
    """The conversation so far."""
    tools: Sequence[ToolSpec] = ()
    """The tools that the model may call."""
    temperature: float | None = None
    """The sampling temperature."""
    max_output_tokens: int | None = None
    """The most tokens that the reply may have."""
    top_p: float | None = None
    """The nucleus sampling threshold."""
    tool_choice: str | None = None
    """`"auto"`, `"none"`, `"required"` or a tool's id."""
    reasoning_effort: str | None = None
    """How much the model should reason, such as `"low"` or `"high"`."""
    output_schema: Mapping[str, Any] | None = None
    """A JSON Schema for the answer."""
    on_tool_call: Callable[[ToolCall], None] | None = attrs.field(
        default=None, eq=False, repr=False
    )
    """A streaming client passes each call to this, in order, once its arguments are complete."""
    parallel_tool_calls: bool | None = None
    """Whether one reply may make several calls."""
    stop: Sequence[str] = ()
    """Texts that end the reply when the model writes one."""
    seed: int | None = None
    """A seed for providers that can sample repeatably."""
    extra_body: Mapping[str, Any] | None = attrs.field(default=None, repr=False)
    """JSON that is laid over the request's body, after the client's own `extra_body`."""
    on_tool_arguments: Callable[[str, str, str], None] | None = attrs.field(
        default=None, eq=False, repr=False
    )
    """A streaming client passes this a call's id, its name and each piece of its arguments."""
    loaded_tools: Mapping[str, Sequence[str]] | None = None
    """The ids of the `tools` that each earlier call added, by that call's id. A client may give
    those to the model at the call's result, which keeps a prompt cache warm, or ignore this. An
    empty mapping says that tools may be added later."""
    client: "ModelClient | None" = attrs.field(default=None, eq=False, repr=False)
    """For model middleware to read: the client that will get this request."""


@copied_on_read("input", "output")
@attrs.frozen
class HostedCall:
    """A call that the provider ran by itself, such as a web search."""

    id: str
    """The provider's id for the call."""
    name: str
    """The provider's name for the tool, such as `web_search`."""
    input: Any = None
    """What the tool was given, as JSON values."""
    output: Any = None
    """What the tool gave, as JSON values, if the provider shows it."""


@attrs.frozen
class Citation:
    """A source that the provider names for a reply's text."""

    url: str | None = None
    """Where the source is."""
    title: str | None = None
    """The source's title or file name."""
    quote: str | None = None
    """The passage of the source that is cited."""
    start: int | None = None
    """Where the supported part of the reply's text starts, in characters."""
    end: int | None = None
    """Where that part ends."""


@copied_on_read("response_meta")
@attrs.frozen
class ModelResponse:
    """A model's reply."""

    text: str = ""
    """What the model wrote."""
    tool_calls: tuple[ToolCall, ...] = attrs.field(default=(), converter=as_calls)
    """The calls that it wants the application to run."""
    usage: Usage = NO_USAGE
    """What the request cost."""
    finish_reason: str | None = None
    """`stop`, `tool_calls`, `length`, `incomplete`, `content_filter`, `refusal`, or `None`."""
    reasoning: str = ""
    """The model's reasoning, as far as its provider shows it."""
    model: str | None = None
    """The model that replied."""
    provider: str | None = None
    """The provider that served it."""
    request_id: str | None = None
    """The id to quote to the provider's support."""
    native_response_id: str | None = None
    """The provider's id for the reply."""
    response_meta: dict[str, Any] | None = None
    """Whatever else the provider reported, as JSON values."""
    native: Native | None = None
    """The reply as the provider wrote it, for sending back to that provider."""
    hosted_calls: tuple[HostedCall, ...] = ()
    """The calls that the provider ran by itself while it made this reply."""
    citations: tuple[Citation, ...] = ()
    """The sources that the provider names for `text`."""


class Sink(Protocol):
    """Receives a streamed reply as it arrives. Its methods never block."""

    def text(self, delta: str, /) -> None:
        """Publish the next piece of the answer."""

    def reasoning(self, delta: str, /) -> None:
        """Publish the next piece of the model's reasoning."""


class ModelClient(Protocol):
    """Anything that can answer a `ModelRequest`."""

    async def generate(self, request: ModelRequest, sink: Sink | None, /) -> ModelResponse:
        """Make one attempt at a request. The engine does the retrying.

        If it is cancelled, it closes its connection before it lets `trio.Cancelled` through.

        Args:
            request: What to ask.
            sink: Gets the reply's text as it arrives. `None` if nobody is reading.

        Raises:
            ModelError: The request failed.
        """
        ...
