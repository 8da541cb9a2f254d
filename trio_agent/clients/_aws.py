"""Signs requests to Amazon Bedrock with botocore, and finds the region."""

import os
import re
import threading
from collections.abc import Mapping
from typing import Any
from urllib.parse import urlsplit

from .._core.errors import ModelError, describe
from ._blocking import Workers, import_extra
from ._protocol import HttpRequest

# The region in a public, FIPS or VPC endpoint's name.
_REGION_IN_HOST = r"(?:^|\.)bedrock-runtime(?:-fips)?\.([a-z0-9-]+)\."


def _session() -> Any:
    return import_extra("botocore.session", "bedrock").get_session()


def configured_region() -> str:
    """Return the region that the environment or the AWS profile names. This may read files."""
    region = os.environ.get("AWS_REGION") or os.environ.get("AWS_DEFAULT_REGION")
    region = region or _session().get_config_variable("region")
    if not re.fullmatch(r"[a-z0-9-]+", region or ""):
        raise ModelError("No AWS region is configured. Set AWS_REGION, such as to 'us-east-1'.")
    return str(region)


class AwsSigner:
    """A `Signer` for Amazon Bedrock. It needs `pip install 'trio-agent[bedrock]'`.

    botocore finds and refreshes the credentials and computes the signature, in a thread.

    Args:
        credentials: botocore credentials, such as `boto3.Session(...).get_credentials()`. The
            default is botocore's own search: variables, profiles, and then the machine's role.
        region: The region to sign for. The default is the one in the request's address, or else
            the configured one.
        required: Whether it is an error to find no credentials. If not, requests go unsigned.
    """

    def __init__(
        self, credentials: Any = None, region: str | None = None, *, required: bool = True
    ) -> None:
        self._credentials = credentials
        self._region = region
        self._required = required
        self._searched = credentials is not None
        self._lock = threading.Lock()
        self._workers = Workers()

    async def __call__(self, request: HttpRequest) -> Mapping[str, str]:
        """Return the Signature Version 4 headers for `request`.

        On cancellation this returns at once, and the thread finishes by itself.

        Raises:
            ModelError: There are no credentials or no region, or botocore failed.
        """
        return await self._workers.run(self._sign, request)

    def _sign(self, request: HttpRequest) -> dict[str, str]:
        errors = import_extra("botocore.exceptions", "bedrock")
        try:
            credentials = self._current_credentials()
        except (errors.BotoCoreError, errors.ClientError) as error:
            raise ModelError(
                f"Could not get AWS credentials ({describe(error)}).",
                retryable=isinstance(error, errors.ConnectionError | errors.HTTPClientError),
            ) from None
        if credentials is None:
            return {}
        in_host = re.search(_REGION_IN_HOST, urlsplit(request.url).hostname or "")
        region = self._region or (in_host[1] if in_host else configured_region())
        # A proxy may change other headers on the way, which would break the signature.
        headers = {
            name: value
            for name, value in request.headers.items()
            if name == "content-type" or name.startswith("x-amz")
        }
        signed = import_extra("botocore.awsrequest", "bedrock").AWSRequest(
            "POST", request.url, headers, request.body
        )
        auth = import_extra("botocore.auth", "bedrock")
        auth.SigV4Auth(credentials, "bedrock", region).add_auth(signed)
        return dict(signed.headers.items())

    def _current_credentials(self) -> Any:
        with self._lock:
            if not self._searched:
                self._credentials = _session().get_credentials()
                self._searched = self._credentials is not None or not self._required
        if self._credentials is not None:
            return self._credentials.get_frozen_credentials()  # This refreshes them if need be.
        if self._required:
            raise ModelError(
                "No AWS credentials were found. Configure them as for the AWS CLI, set "
                "AWS_BEARER_TOKEN_BEDROCK, or pass a Bedrock key as api_key."
            )
        return None
