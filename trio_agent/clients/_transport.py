"""Posts a request, and hands the reply to an `Exchange` as it arrives.

httpx2 is slow to import, so this module is imported only when a client is entered.
"""

import contextlib
import ssl

import httpcore2
import httpx2
import trio

from .._core.errors import ModelError, describe
from ._batching import Batching
from ._connections import Connections
from ._exchange import Exchange
from ._protocol import HttpRequest
from ._response import CLOSE_SECONDS, Response, from_httpx2

# httpx2 has its own class for each of httpcore2's errors.
_CONNECT_TIMEOUTS = httpcore2.ConnectTimeout, httpx2.ConnectTimeout
_CONNECT_ERRORS = (
    *(httpcore2.ConnectError, httpcore2.ProxyError, httpx2.ConnectError, httpx2.ProxyError),
    UnicodeError,
)
_NETWORK_ERRORS = (
    *(httpcore2.NetworkError, httpcore2.ProtocolError, httpcore2.TimeoutException),
    *(httpx2.RequestError, OSError, *_CONNECT_ERRORS),
)


class Transport:
    """Sends one client's requests, on our own connections or the application's httpx2 transport.

    Creating one may read the system's certificates, so do it in a thread.
    """

    def __init__(
        self,
        given: httpx2.AsyncBaseTransport | None,
        ssl_context: ssl.SSLContext | None,
        connect_timeout: float,
        scheme: str,
    ) -> None:
        if scheme == "http":  # Loading certificates is slow. This context trusts none.
            ssl_context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        self._sender = (
            Connections(ssl_context or httpx2.create_ssl_context(), connect_timeout)
            if given is None
            else _GivenTransport(given, connect_timeout)
        )

    async def post(self, request: HttpRequest, exchange: Exchange) -> None:
        """Send `request` and feed the reply to `exchange`. If that is interrupted, hang up."""
        try:
            response = await self._sender.send(request)
            try:
                await _receive(response, exchange)
            except BaseException:
                # Shielded, because a cancelled request must still release its connection.
                with trio.move_on_after(CLOSE_SECONDS, shield=True):
                    await response.chunks.aclose()
                    await response.release()
                raise
            await response.release()
        except httpx2.InvalidURL:  # Its message may quote a secret.
            raise ModelError("The request's address is not valid. Check base_url.") from None
        except _NETWORK_ERRORS as error:
            raise _network_error(error, httpx2.URL(request.url).netloc.decode()) from None

    async def aclose(self) -> None:
        await self._sender.aclose()


async def _receive(response: Response, exchange: Exchange) -> None:
    exchange.start(response.status, response.headers)
    with (
        Batching(response.socket, exchange.reply, exchange.scope)
        if response.socket is not None and exchange.is_stream
        else contextlib.nullcontext()
    ):
        # This loop does not yield to the scheduler between the chunks of one socket read.
        # A consumer of a busy stream therefore wakes once for all of them.
        async for chunk in response.chunks:
            exchange.feed(chunk)
            await trio.lowlevel.checkpoint_if_cancelled()


class _GivenTransport:
    """The `transport` that the application passed to `open_client`."""

    def __init__(self, transport: httpx2.AsyncBaseTransport, connect_timeout: float) -> None:
        if not isinstance(transport, httpx2.AsyncBaseTransport):
            raise TypeError("transport must be an httpx2.AsyncBaseTransport")
        self._transport = transport
        self._timeouts = httpx2.Timeout(None, connect=connect_timeout).as_dict()

    async def send(self, request: HttpRequest) -> Response:
        await trio.lowlevel.checkpoint()  # A mock may never reach a checkpoint.
        outgoing = httpx2.Request(
            "POST", request.url, headers=request.headers, content=request.body
        )
        outgoing.extensions["timeout"] = self._timeouts
        return from_httpx2(await self._transport.handle_async_request(outgoing))

    async def aclose(self) -> None:
        """The application closes it."""


def _network_error(error: Exception, server: str) -> ModelError:
    cause: BaseException | None = error
    while cause is not None and not isinstance(cause, ssl.SSLCertVerificationError):
        cause = cause.__cause__ or cause.__context__
    if cause is not None:
        return ModelError(
            f"The TLS certificate of {server} was refused ({cause}). If it comes from your own "
            "authority, set SSL_CERT_FILE or pass ssl_context."
        )
    if isinstance(error, _CONNECT_TIMEOUTS):
        message = f"Could not connect to {server} within connect_timeout. Check the network."
    elif isinstance(error, _CONNECT_ERRORS):
        message = f"Could not connect to {server} ({error}). Check base_url, and any proxy."
    else:
        message = f"The connection to {server} broke ({describe(error)}). Try again."
    return ModelError(message, retryable=True)
