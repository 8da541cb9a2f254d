"""`open_client`: checks its arguments, and assembles a client from them."""

import importlib
from collections.abc import Mapping
from functools import cache, lru_cache, partial
from typing import TYPE_CHECKING, Any, get_args

from ._client import HttpClient
from ._clouds import address_parts, default_signer
from ._credentials import KEY_HEADERS, ApiKey, Credentials
from ._endpoint import locate, read_environment
from ._exchange import Limits
from ._prices import Price, PriceList
from ._protocol import Codec, Signer
from ._providers import PROVIDERS, ProtocolName, Provider
from ._throttle import Throttle

if TYPE_CHECKING:
    import ssl

    import httpx2

    from ._transport import Transport

# The module and class for each protocol, or for one provider's form of a protocol. A program
# imports only the codecs that it uses.
_CODECS = {
    "chat": ("_chat", "ChatCodec"),
    "messages": ("_messages", "MessagesCodec"),
    "responses": ("_responses", "ResponsesCodec"),
    "gemini": ("_gemini", "GeminiCodec"),
    "converse": ("_converse", "ConverseCodec"),
    "vertex/messages": ("_vertex_claude", "VertexClaudeCodec"),
    "phaseo/responses": ("_phaseo", "PhaseoCodec"),
}


def open_client(
    model: str,
    base_url: str | None = None,
    api_key: ApiKey | None = None,
    *,
    protocol: ProtocolName | type[Codec] | None = None,
    signer: Signer | None = None,
    extra_body: Mapping[str, Any] | None = None,
    extra_headers: Mapping[str, str] | None = None,
    strict: bool = True,
    prices: Price | Mapping[str, Price] | None = None,
    max_concurrency: int = 512,
    requests_per_minute: float | None = None,
    connect_timeout: float = 10,
    idle_timeout: float | None = None,
    timeout: float | None = None,
    max_reply_bytes: int = 64 * 2**20,
    ssl_context: "ssl.SSLContext | None" = None,
    transport: "httpx2.AsyncBaseTransport | None" = None,
) -> HttpClient:
    """Make a client for a model provider. Use it with `async with`. This call does no I/O.

    Args:
        model: `"provider:model"`, such as `"openai:gpt-5.5"`.
        base_url: The API's root address. The default is the provider's.
        api_key: A key, or a plain or async function that is called for each request. The default
            is the provider's environment variable, which goes only to the provider's own address.
        protocol: The API to use in place of the provider's usual one, or your own `Codec` class.
        signer: An async function that is given each `HttpRequest`, and returns the headers that
            authenticate it.
        extra_body: JSON that is laid over each request. Objects merge, lists are added to, and
            `None` removes a field.
        extra_headers: Headers for each request. They replace the client's own.
        strict: Whether to ask the provider to enforce the schemas that it can.
        prices: What tokens cost, for all models or by model name.
        max_concurrency: How many requests each key may have in flight.
        requests_per_minute: How many requests each key may send in a minute, evenly spaced.
        connect_timeout: Seconds to connect, and as many again for the TLS handshake.
        idle_timeout: Seconds that a stream may make no progress. The default is 300, or 1,200
            while the server sends keep-alives.
        timeout: Seconds for one whole reply, not counting the wait in the client's queue. The
            default is 900, or 7,200 for a stream.
        max_reply_bytes: The size limit for one reply, after decompression.
        ssl_context: For a private certificate authority or a client certificate.
        transport: Your own httpx2 transport, such as a mock. You close it.

    Raises:
        ValueError: An argument has a wrong value.
        TypeError: An argument has a wrong type.
        ModelError: The provider needs a key, and there is none.
    """
    name, _, model = model.partition(":")
    provider = _provider(name, protocol, base_url)
    if not (api_key is None or isinstance(api_key, str) or callable(api_key)):
        raise TypeError("api_key must be a string, or a function that returns one")
    if not (signer is None or callable(signer)):
        raise TypeError("signer must be an async function that returns headers")
    if transport is not None and ssl_context is not None:
        raise ValueError("ssl_context cannot be used with transport. Pass it to your transport.")
    _check_positive(
        max_concurrency=max_concurrency,
        connect_timeout=connect_timeout,
        max_reply_bytes=max_reply_bytes,
        requests_per_minute=1 if requests_per_minute is None else requests_per_minute,
        idle_timeout=1 if idle_timeout is None else idle_timeout,
        timeout=1 if timeout is None else timeout,
    )

    headers = {header.lower(): value for header, value in (extra_headers or {}).items()}
    has_key = bool(api_key or signer) or not headers.keys().isdisjoint(KEY_HEADERS)
    endpoint = locate(provider, base_url)
    environment = read_environment(endpoint, has_key)
    ambient_signer = None if has_key or environment.key else default_signer(endpoint, environment)
    model = model or provider.default_model

    @cache
    def codec(codec_type: type[Codec]) -> Codec:
        return codec_type(endpoint, extra_body or {}, strict)

    @lru_cache
    def codec_for(model: str) -> Codec:
        codec_type = protocol if isinstance(protocol, type) else _codec_type(provider, model)
        return codec(codec_type).for_model(model)

    def connect() -> "Transport":
        from ._transport import Transport

        return Transport(transport, ssl_context, connect_timeout, endpoint.root.scheme)

    codec_for(model)  # This checks `extra_body`.
    return HttpClient(
        model,
        codec_for,
        Credentials(endpoint, environment, api_key, signer or ambient_signer, headers),
        Limits.of(timeout, idle_timeout, max_reply_bytes),
        Throttle(max_concurrency, requests_per_minute),
        PriceList(prices, provider.price_list),
        connect,
        partial(address_parts, endpoint, ambient_signer is not None),
    )


def _provider(
    name: str, protocol: ProtocolName | type[Codec] | None, base_url: str | None
) -> Provider:
    if isinstance(protocol, type) and issubclass(protocol, Codec):
        return PROVIDERS.get(name) or Provider(name)
    if name not in PROVIDERS:
        known = ", ".join(sorted(PROVIDERS))
        raise ValueError(f"Expected 'provider:model', where the provider is one of {known}")
    if protocol is None:
        chat_path = PROVIDERS[name].chat_path
        is_chat_address = chat_path and str(base_url).rstrip("/").endswith(chat_path)
        return PROVIDERS[name].speaking("chat") if is_chat_address else PROVIDERS[name]
    if protocol not in get_args(ProtocolName):
        known = ", ".join(map(repr, get_args(ProtocolName)))
        raise ValueError(f"protocol must be {known} or a subclass of Codec, not {protocol!r}")
    return PROVIDERS[name].speaking(protocol)


def _codec_type(provider: Provider, model: str) -> type[Codec]:
    protocol = provider.protocol_for(model)
    module, name = _CODECS.get(f"{provider.name}/{protocol}", _CODECS[protocol])
    codec_type: type[Codec] = getattr(importlib.import_module(f".{module}", __package__), name)
    return codec_type


def _check_positive(**options: object) -> None:
    for name, value in options.items():
        if not isinstance(value, int | float) or not value > 0:
            raise ValueError(f"{name} must be a number above zero, not {value!r}")
