"""Clients for model providers: one HTTP transport, and one I/O-free codec for each protocol."""

from ._client import (
    HttpClient as HttpClient,
    open_client as open_client,
)
from ._fallback import FallbackClient as FallbackClient
from ._prices import Price as Price
