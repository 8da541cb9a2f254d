"""What Vertex AI and Bedrock need beyond a key: ambient credentials, and a region or project.

Their default addresses are templates, such as `bedrock-runtime.{region}.amazonaws.com`. Filling
one in can mean reading the user's configuration, so that waits until the client is entered.
"""

import contextlib

from . import _aws, _google
from ._blocking import import_extra
from ._endpoint import Endpoint, Environment
from ._protocol import Signer


def default_signer(endpoint: Endpoint, environment: Environment) -> Signer | None:
    """Return the signer for a client that was given no credentials, and found no key."""
    if endpoint.provider.cloud == "aws":
        # A signature reveals no secret, and is valid only for its host, so any address gets one.
        return _aws.AwsSigner(required=environment.is_own_address)
    if endpoint.provider.cloud == "google" and environment.is_own_address:
        # An access token works for every Google API, so it must not go anywhere else.
        return _google.GoogleSigner()
    return None


def address_parts(endpoint: Endpoint, uses_default_signer: bool) -> dict[str, str]:
    """Return the values for the address's placeholders. This blocks: call it in a thread."""
    address = endpoint.url("")
    if endpoint.provider.cloud == "aws":
        if uses_default_signer:
            import_extra("botocore.auth", "bedrock")
        with contextlib.suppress(ImportError):  # With a bearer key, only streams need it.
            import_extra("botocore.eventstream", "bedrock")
        return {"region": _aws.configured_region()} if "{region}" in address else {}
    if endpoint.provider.cloud == "google":
        if uses_default_signer:
            import_extra("google.auth", "vertex")
        if "{project}" in address:
            return _google.address_parts(endpoint.root.hostname or "", uses_default_signer)
    return {}
