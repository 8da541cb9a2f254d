"""What providers say when they fail, turned into a `ModelError` that says what to do."""

import math
import re
import time
from collections.abc import Iterable, Mapping
from typing import Any

from .._core.errors import ContextWindowError, ModelError
from .._core.jsontext import loads, shorten
from ._fields import Json, count, details, label

_FULL_WINDOW = (
    r"context[_ ](length|window|size|limit)[_ ](is )?exceeded|exceed_context_size"
    r"|exceeds? (the )?(model's |available |maximum )*context|maximum (context|prompt) length"
    r"|(prompt|input) is too long|prompt exceeds max length|input token count.{0,40}exceeds"
    r"|reduce the length of the messages|too large for model with"
    r"|(longer|greater) than the (model's )?context length|context window exceeds limit"
    r"|exceeded model token limit|prompt too long"
)
_NO_CREDIT = (
    r"insufficient_(quota|funds)|billing_error|credit_balance_exhausted"
    r"|\w+_(spend|usage)_limit_(exceeded|reached)"
)
# Groq answers 400 when its model writes a bad call or bad JSON, which it may not do twice.
_BAD_SAMPLES = ("tool_use_failed", "json_validate_failed")
# Statuses for the names that errors go by inside a 200, where any other is the provider's fault.
_STATUS_OF_KIND = {
    r"invalid_(request_error|prompt)|validation_error|content_filter": 400,
    r"(?=\w*(image|policy))\w+|data_residency_mismatch": 400,
    "authentication_error": 401,
    "permission_error": 403,
    "not_found_error": 404,
    "request_too_large": 413,
    r"rate_limit_(error|exceeded)": 429,
}
_ADVICE = {
    401: "Check the API key.",
    402: "Add credit to the account, or raise its quota.",
    403: "Check that the key may use this model.",
    404: "Check the model's name and base_url.",
    407: "Check the credentials in the proxy's address.",
    413: "Send less: trim the history or shrink the attachments.",
    429: "Try again later, or set requests_per_minute or max_concurrency on the client.",
}


def reported(body: Json, status: int = 200) -> ModelError:
    """The error that `body` describes. With a status of 200, it came inside a reply or stream."""
    inner = body.get("error")
    fields = {**body, **inner} if isinstance(inner, dict) else dict(body)
    if isinstance(inner, dict):
        del fields["error"]
    said = [fields.get(key) for key in ("message", "description", "detail")]
    said.append(details(fields.get("metadata")).get("raw"))
    said.append(details(fields.get("provider_failure_diagnostics")).get("hint"))
    names = [
        details(fields.get("details")).get("error_code"),
        *map(fields.get, ("code", "error", "type")),
    ]
    kinds = [kind for name in names if (kind := label(name))]
    text = ": ".join(dict.fromkeys(str(part) for part in (*kinds[:1], *said) if part))

    meant = status
    if status < 300:
        codes = [count(fields.get(key)) for key in ("status_code", "code")]
        codes += [
            code
            for kind in kinds
            for pattern, code in _STATUS_OF_KIND.items()
            if re.fullmatch(pattern, kind)
        ]
        meant = next((code for code in codes if 400 <= code < 600), 500)
    if any(re.fullmatch(_NO_CREDIT, kind) for kind in kinds):
        meant = 402
    retryable = meant in (408, 409, 429) or meant >= 500 or fields.get("code") in _BAD_SAMPLES
    error_type = ModelError
    if meant != 429 and re.search(_FULL_WINDOW, " ".join([*kinds, text]), re.IGNORECASE):
        error_type, retryable = ContextWindowError, False
        advice = (
            "Trim the history, as with shape_history=trim_history(max_tokens), send less input, "
            "or choose a model with a larger context window."
        )
    elif 300 <= meant < 400:
        advice = "Redirects are not followed: set base_url to the API's final address."
    elif meant == 400 and "v1/responses" in text:
        advice = "Pass protocol='responses' to open_client."
    else:
        advice = _ADVICE.get(meant, "Try again later." if retryable else "Correct the request.")
    what = f"answered HTTP {status}" if status >= 300 else "reported an error in its reply"
    return error_type(
        f"The provider {what}{f' ({text})' if text else ''}. {advice}",
        status=status,
        request_id=label(fields.get("request_id")),
        retryable=retryable,
        diagnostics=fields,
    )


def refused(status: int, headers: Mapping[str, str], body: bytes) -> ModelError:
    """The error for a reply whose status is not a success, whatever its body holds."""
    try:
        value = loads(body)
    except ValueError:
        value = None
    if isinstance(value, list) and value:  # Gemini wraps its error in an array.
        value = value[0]
    if not isinstance(value, dict):
        value = {"message": body.decode(errors="replace").strip()}
    error = reported(value, status)
    verdict = headers.get("x-should-retry")
    if verdict in ("true", "false"):
        error.retryable = verdict == "true"
    error.retry_after = _wait_hint(headers)
    for name in ("x-gateway-error-origin", "x-gateway-error-attribution"):
        if name in headers:
            error.diagnostics[name] = headers[name]
    return error


def _wait_hint(headers: Mapping[str, str]) -> float | None:
    for name, per_second in (("retry-after-ms", 1000), ("retry-after", 1)):
        try:
            seconds = float(headers[name]) / per_second
        except (KeyError, ValueError):
            continue
        if 0 <= seconds < math.inf:
            return seconds
    from email.utils import mktime_tz, parsedate_tz

    try:
        date = parsedate_tz(headers.get("retry-after", ""))
        return max(0, mktime_tz(date) - time.time()) if date else None
    except (ValueError, OverflowError):
        return None


def request_id(headers: Mapping[str, str]) -> str | None:
    return (
        headers.get("x-request-id")
        or headers.get("request-id")
        or headers.get("x-phaseo-request-id")
    )


def add_request_id(error: ModelError, headers: Mapping[str, str], from_reply: str | None) -> None:
    """Choose `error.request_id`. An id that is not chosen stays in `error.diagnostics`."""
    from_header = request_id(headers)
    generation = label(error.diagnostics.get("generation_id"))
    error.request_id = error.request_id or from_reply or from_header or generation
    if from_header and from_header != error.request_id:
        error.diagnostics["x-request-id"] = from_header


def make_safe(error: ModelError, secrets: Iterable[str]) -> None:
    """Rid `error` of the secrets that a server may have echoed, and of control characters."""
    # A very short secret is hidden only where it stands alone, not inside every word that has it.
    patterns = [
        re.escape(secret) if len(secret) >= 8 else rf"(?<![\w-]){re.escape(secret)}(?![\w-])"
        for secret in sorted(secrets, key=len, reverse=True)
        if secret
    ]

    def clean(value: Any, depth: int = 0) -> Any:
        if isinstance(value, str):
            hidden = re.sub("|".join(patterns), "[redacted]", value) if patterns else value
            return shorten(hidden, 20_000)
        if isinstance(value, dict | list) and depth > 20:
            return "[nested too deeply]"
        if isinstance(value, dict):
            return {clean(key): clean(item, depth + 1) for key, item in value.items()}
        if isinstance(value, list):
            return [clean(item, depth + 1) for item in value]
        return value

    message = shorten(clean(str(error)), 1500)
    error.args = (" ".join("".join(c if c.isprintable() else " " for c in message).split()),)
    error.diagnostics = clean(error.diagnostics)
    error.request_id = clean(error.request_id)
    if error.__cause__ is None:  # A parser's error quotes the reply, and loggers walk the chain.
        error.__context__ = None
