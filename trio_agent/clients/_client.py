"""The client: sends a request through a codec, a throttle and a transport."""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Self

import attrs
import trio

from .._core.errors import ModelError, describe, logger
from .._core.model import ModelRequest, ModelResponse, Sink
from ._blocking import Workers
from ._codec import unsendable
from ._credentials import Credentials
from ._exchange import Exchange, Limits
from ._failures import add_request_id, make_safe, request_id
from ._fields import malformed
from ._prices import PriceList
from ._protocol import Codec
from ._reply import Reply, native
from ._throttle import Throttle

if TYPE_CHECKING:
    from ._transport import Transport

# A key from an `api_key` function may expire. After this long in the queue, ask for it again.
_KEY_SECONDS = 30


@attrs.define
class _Call:
    """The state of one call to `generate`, which can take several HTTP requests."""

    request: ModelRequest
    model: str
    codec: Codec
    reply: Reply
    stream: bool
    # Every key and signature that was sent, so that they can be removed from errors.
    secrets: set[str]


@attrs.define(eq=False, repr=False)
class HttpClient:
    """A `ModelClient` made by `open_client`. Any number of runs can share it while it is open.

    Entering it loads certificates, prices and cloud configuration in a thread. That raises
    `ValueError` for a proxy variable that is not an address, `ModelError` for a missing region or
    project, and `ImportError` for a missing extra. Leaving it closes its connections, even when
    cancelled.
    """

    _model: str
    _codec_for: Callable[[str], Codec]
    _credentials: Credentials
    _limits: Limits
    _throttle: Throttle
    _prices: PriceList
    _connect: Callable[[], "Transport"]
    _find_address_parts: Callable[[], dict[str, str]]
    _address_parts: dict[str, str] = attrs.field(factory=dict, init=False)
    _transport: "Transport | None" = attrs.field(default=None, init=False)
    # For each model that refused the usual requests, the codec whose requests it accepted.
    _adapted: dict[str, Codec] = attrs.field(factory=dict, init=False)

    @property
    def model(self) -> str:
        """The model that is used when a request names none."""
        return self._model

    @property
    def provider(self) -> str:
        """The provider's name, such as `openai`."""
        return self._codec_for(self._model).endpoint.provider.name

    @property
    def base_url(self) -> str:
        """The address that requests go to, without its query."""
        return self._filled_in(self._codec_for(self._model).endpoint.url("")).partition("?")[0]

    def _filled_in(self, url: str) -> str:
        for name, value in self._address_parts.items():
            url = url.replace(f"{{{name}}}", value)
        return url

    def __repr__(self) -> str:
        return f"<HttpClient {self.provider}:{self._model}>"

    async def __aenter__(self) -> Self:
        def load() -> "Transport":
            self._address_parts = self._find_address_parts()
            self._prices.load()
            return self._connect()

        transport = await Workers().run(load)  # It opens no socket, so it can be abandoned.
        if self._transport is not None:
            raise RuntimeError("This client is already open. Share it, or open another.")
        self._transport = transport
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        transport, self._transport = self._transport, None
        if transport is not None:
            await transport.aclose()

    def is_cooling_down(self, model: str | None = None) -> bool:
        """Whether a 429 is holding back any key's requests for `model`, by default `self.model`."""
        return bool(self._throttle.cooling_keys(model or self._model))

    async def would_wait(self, model: str | None = None) -> bool:
        """Whether a 429 is holding back the current key's requests for `model`.

        This may call the `api_key` function. If that fails, the answer is `False`. Cancellation
        passes through.
        """
        keys = self._throttle.cooling_keys(model or self._model)
        try:
            return bool(keys) and await self._credentials.key(set(), self._limits.plain) in keys
        except ModelError:
            return False

    async def generate(self, request: ModelRequest, sink: Sink | None = None, /) -> ModelResponse:
        """Make one attempt at a request. The engine does the retrying.

        On cancellation, this hangs up before it returns.

        Args:
            request: What to ask the model.
            sink: Receives the reply as it arrives. Without one, nothing is published early.

        Raises:
            ContextWindowError: The request is too long for the model.
            ModelError: The request failed for any other reason.
        """
        model = request.model or self._model
        if not model:
            raise unsendable("it names no model. Use 'provider:model', or the agent's model option")
        codec = self._adapted.get(model) or self._codec_for(model)
        stream = sink is not None or codec.must_stream(request, model)
        reply = codec.reply(request, model, sink)
        call = _Call(request, model, codec, reply, stream, set(self._credentials.secrets))
        try:
            await self._send_until_accepted(call)
            while (paused := reply.resume(codec.origin)) is not None:
                call.request = attrs.evolve(request, messages=(*request.messages, paused))
                await self._send_until_accepted(call)
            content = reply.finish()
        except ModelError as error:
            self._add_context(error, call)
            raise
        except RecursionError:
            raise malformed("it is nested too deeply") from None
        usage, answered_by = reply.usage, reply.model or model
        if usage.cost is None:
            cost = self._prices.cost(usage, reply.billing, answered_by, model)
            usage = usage if cost is None else attrs.evolve(usage, cost=cost)
        return ModelResponse(
            text=content.text,
            tool_calls=content.calls,
            usage=usage,
            finish_reason=reply.finish_reason,
            reasoning=content.reasoning,
            model=answered_by,
            provider=reply.provider or codec.endpoint.provider.name,
            request_id=reply.request_id,
            native_response_id=reply.id,
            response_meta=reply.meta,
            native=native(codec.origin, content),
            hosted_calls=content.hosted_calls,
            citations=content.citations,
        )

    def _add_context(self, error: ModelError, call: _Call) -> None:
        error.request_id = error.request_id or call.reply.request_id
        error.provider, error.model = self.provider, call.model
        if error.status in (401, 403):
            error.args = (f"{error} {self._credentials.advice}",)
        make_safe(error, call.secrets)

    async def _send_until_accepted(self, call: _Call) -> None:
        """Send the request, and send it again while the codec can leave out what is refused."""
        first = call.codec
        while True:
            key = await self._credentials.key(call.secrets, self._limits.plain)
            send = partial(self._send, call, key, trio.current_time() + _KEY_SECONDS)
            try:
                await self._throttle.run(key, call.model, send)
            except ModelError as error:
                if (other := _codec_that_avoids(error, call)) is None:
                    raise
                make_safe(error, call.secrets)
                logger.info("asking %s again without what it refused: %r", call.model, str(error))
                call.codec = other
            else:
                if call.codec is not first:
                    self._adapted[call.model] = call.codec
                return

    async def _send(
        self, call: _Call, key: str | None, key_expires_at: float, on_accepted: Callable[[], None]
    ) -> None:
        if trio.current_time() > key_expires_at:
            key = await self._credentials.key(call.secrets, self._limits.plain)
        codec, reply = call.codec, call.reply
        url, body = self._filled_in(codec.url(call.model, call.stream)), _body(codec, call)
        exchange = Exchange(codec, reply, self._limits, call.stream, on_accepted)
        failure = None
        try:
            with exchange.scope:
                request = await self._credentials.authenticate(codec, url, body, key, call.secrets)
                if self._transport is None:
                    raise unsendable("the client is not open. Use 'async with open_client(...)'")
                await self._transport.post(request, exchange)
        except ModelError as error:
            failure = error
        try:
            exchange.finish(failure)
        except ModelError as error:
            error.status = exchange.status
            add_request_id(error, exchange.headers, reply.request_id)
            raise
        reply.request_id = reply.request_id or request_id(exchange.headers)


def _body(codec: Codec, call: _Call) -> bytes:
    try:
        return codec.body(call.request, call.model, call.stream)
    except (TypeError, ValueError) as error:
        raise unsendable(f"it is not valid JSON ({describe(error)})") from error


def _codec_that_avoids(error: ModelError, call: _Call) -> Codec | None:
    # A retryable error may go away by itself, and would then teach the client a false lesson.
    if error.status not in (400, 422) or error.retryable:
        return None
    other = call.codec.after_refusal(str(error), call.request)
    return None if other is None or _body(other, call) == _body(call.codec, call) else other
