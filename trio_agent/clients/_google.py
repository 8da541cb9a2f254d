"""Gets access tokens for Vertex AI from google-auth, and finds the project and location."""

import os
import re
import threading
from collections.abc import Mapping
from typing import Any

from .._core.errors import ModelError, describe
from ._blocking import Workers, import_extra
from ._protocol import HttpRequest

_SCOPES = ["https://www.googleapis.com/auth/cloud-platform"]


def _default_credentials() -> tuple[Any, str | None]:
    auth = import_extra("google.auth", "vertex")
    try:
        credentials, project = auth.default(scopes=_SCOPES)
    except auth.exceptions.GoogleAuthError as error:
        raise ModelError(
            f"No Google credentials were found ({describe(error)}). Run 'gcloud auth "
            "application-default login', set GOOGLE_APPLICATION_CREDENTIALS, or pass api_key."
        ) from None
    return credentials, project


def address_parts(host: str, search_credentials: bool) -> dict[str, str]:
    """Return the host, and the path of the project, for the provider's address template.

    Without a project the path is empty, which is what Vertex AI's express mode expects.

    Args:
        host: The host in the client's address, which may name the location.
        search_credentials: Whether the default credentials may name the project. This can block.
    """
    in_host = re.match(r"([a-z0-9-]+)-aiplatform\.", host)
    location = in_host[1] if in_host else os.environ.get("GOOGLE_CLOUD_LOCATION") or "global"
    project = os.environ.get("GOOGLE_CLOUD_PROJECT")
    if not project and search_credentials and not (project := _default_credentials()[1]):
        raise ModelError("No Google Cloud project is configured. Set GOOGLE_CLOUD_PROJECT.")
    if not (re.fullmatch(r"[a-z0-9-]+", location) and re.fullmatch(r"[\w.:-]*", project or "")):
        raise ModelError("GOOGLE_CLOUD_LOCATION or GOOGLE_CLOUD_PROJECT is not a valid name.")
    if location == "global":
        host = "aiplatform"
    elif location in ("us", "eu"):
        host = f"aiplatform.{location}.rep"
    else:
        host = f"{location}-aiplatform"
    return {"host": host, "project": f"/projects/{project}/locations/{location}" if project else ""}


class GoogleSigner:
    """A `Signer` for Vertex AI. It needs `pip install 'trio-agent[vertex]'`.

    google-auth finds the credentials and refreshes their token, in a thread.

    Args:
        credentials: google-auth credentials. The default is Application Default Credentials.
    """

    def __init__(self, credentials: Any = None) -> None:
        self._credentials = credentials
        self._lock = threading.Lock()
        self._workers = Workers()

    async def __call__(self, request: HttpRequest) -> Mapping[str, str]:
        """Return the headers that carry a valid access token.

        On cancellation this returns at once, and the thread finishes by itself.

        Raises:
            ModelError: There are no credentials, or their token could not be refreshed.
        """
        return await self._workers.run(self._headers)

    def _headers(self) -> dict[str, str]:
        headers: dict[str, str] = {}
        with self._lock:  # One thread refreshes the token, and the others use it.
            if self._credentials is None:
                self._credentials = _default_credentials()[0]
            if not self._credentials.valid:
                self._refresh()
            self._credentials.apply(headers)
        return headers

    def _refresh(self) -> None:
        errors = import_extra("google.auth.exceptions", "vertex")
        request = import_extra("google.auth.transport.requests", "vertex").Request()
        self._credentials = import_extra(
            "google.auth.credentials", "vertex"
        ).with_scopes_if_required(self._credentials, _SCOPES)
        try:
            self._credentials.refresh(request)
        except errors.GoogleAuthError as error:
            raise ModelError(
                f"Could not get a Google access token ({describe(error)}).",
                retryable=error.retryable or isinstance(error, errors.TransportError),
            ) from None
        finally:
            request.session.close()
