"""Clients for model providers, and the seam for adding a protocol of your own."""

from ._aws import AwsSigner as AwsSigner
from ._client import HttpClient as HttpClient
from ._credentials import ApiKey as ApiKey
from ._endpoint import Endpoint as Endpoint
from ._factory import open_client as open_client
from ._fallback import FallbackClient as FallbackClient
from ._google import GoogleSigner as GoogleSigner
from ._prices import Price as Price
from ._protocol import (
    Codec as Codec,
    Framing as Framing,
    HttpRequest as HttpRequest,
    Signer as Signer,
)
from ._reply import (
    Content as Content,
    Reply as Reply,
)
