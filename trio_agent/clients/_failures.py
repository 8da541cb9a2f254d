"""Turns a provider's report of a failure into a `ModelError` that says what to do."""

import math
import re
import time
from collections.abc import Iterable, Mapping
from typing import Any

from .._core.errors import ContextWindowError, ModelError
from .._core.jsontext import loads, shorten
from ._fields import Json, count, details, label, objects

# How providers say that a request does not fit the model. The wordings were checked against
# pydantic-ai 2.85 (_model_errors.py and models/) and litellm 1.115 (exception_mapping_utils.py).
_FULL_WINDOW = "|".join(
    (
        r"context[_ ](length|window|size|limit)[_ ](is )?exceeded|exceed_context_size",
        r"exceed(s|ed)? (the |this )?(model's |available |max(imum)? )*context",
        r"maximum (context|prompt) (length|limit)|context window exceeds limit",
        r"(longer|greater) than the (model's )?context length",
        r"(prompt|input)([_ ]is)?[_ ]too[_ ]long|prompt exceeds max length|prompt: length",
        r"input token count|number of tokens allowed|too many (input )?tokens",
        r"input tokens exceed|prompt tokens \(\d+\) exceed|exceeded model token limit",
        r"reduce the length of the messages|too large for model with|length limit exceeded",
        r"`inputs` tokens \+ `max_new_tokens` must be|maximum input length is",
        r"current length is .{0,30}while limit is|input text length should not exceed",
        r"request payload size exceeds|instance type with more cpu capacity or memory",
        r"string too long\. expected a string with maximum length|expected maxlength:",
        r"^1261\b",  # Z.ai's code.
    )
)
# These mean that some other field is too long, and a shorter history would not help.
_LONG_FIELD = r"string_above_max_length|invalid '(user|tools)|toolconfig"
_NO_CREDIT = "|".join(
    (
        r"insufficient[_ ](quota|funds|balance|credits?)|billing_(error|hard_limit|not_active)",
        r"credit[_ ]balance[_ ](exhausted|is too low)|credits are depleted|all available credits",
        r"(spend|usage)_limit_(exceeded|reached)|spend(ing)? (cap|limit)|billing (hard )?limit",
        r"reached your specified (workspace )?api usage limits|exceeded_current_quota_error",
    )
)
_DAILY_QUOTA = r"per[-_ ]?day|daily"
# LM Studio answers a wrong path with status 200 and this text.
_WRONG_PATH = r"unexpected endpoint"
# The model wrote a bad call or bad JSON, and may do better next time.
_BAD_SAMPLES = ("tool_use_failed", "json_validate_failed", "ModelErrorException")
# The status that an error's name stands for, when the error arrives inside a reply with status
# 200. Any other name counts as the provider's own fault.
_STATUS_OF_NAME = {
    r"invalid_(request_error|prompt)|validation(_error|Exception)|content_filter": 400,
    r"(?=\w*(image|policy))\w+|data_residency_mismatch": 400,
    "authentication_error": 401,
    "permission_error|accessDeniedException": 403,
    "not_found_error": 404,
    "request_too_large": 413,
    r"rate_limit_(error|exceeded)|throttlingException": 429,
}
_ADVICE = {
    401: "Check the API key.",
    402: "The account has no credit left, or has reached a billing limit. Add credit, or raise it.",
    403: "Check that the key may use this model.",
    404: "Check the model's name and base_url.",
    407: "Check the credentials in the proxy's address.",
    413: "Send less: trim the history or shrink the attachments.",
    429: "Try again later, or set requests_per_minute or max_concurrency on the client.",
}
_FULL_WINDOW_ADVICE = (
    "Trim the history, as with shape_history=trim_history(max_tokens), send less input, "
    "or choose a model with a larger context window."
)
_REQUEST_ID_HEADERS = ("x-request-id", "request-id", "x-phaseo-request-id", "x-amzn-requestid")


def reported(body: Json, status: int = 200) -> ModelError:
    """Return the error that `body` describes. Status 200 means that it came inside a reply."""
    inner = body.get("error")
    fields = {**body, **inner} if isinstance(inner, dict) else dict(body)
    if isinstance(inner, dict):
        del fields["error"]
    names = _names(fields)
    text = ": ".join(dict.fromkeys(str(part) for part in (*names[:1], *_messages(fields)) if part))
    meant = status if status >= 300 else _status_inside_reply(fields, names)
    evidence = " ".join([*names, text, *_google_details(fields)])

    def says(pattern: str) -> bool:
        return re.search(pattern, evidence, re.IGNORECASE) is not None

    error_type, retryable = ModelError, False
    if says(_NO_CREDIT):
        advice = _ADVICE[402]
    elif meant == 429 and says(_DAILY_QUOTA):
        advice = "The account's daily quota is used up. Wait until it resets, or raise it."
    elif meant != 429 and says(_FULL_WINDOW) and not says(_LONG_FIELD):
        error_type, advice = ContextWindowError, _FULL_WINDOW_ADVICE
    elif says(_WRONG_PATH):
        advice = "Check base_url. For most servers it must end in /v1."
    elif 300 <= meant < 400:
        advice = "Redirects are not followed: set base_url to the API's final address."
    elif meant == 400 and says("v1/responses"):
        advice = "Pass protocol='responses' to open_client."
    elif says("API_KEY_INVALID"):  # Gemini reports this with status 400.
        advice = _ADVICE[401]
    else:
        retryable = (
            meant in (408, 409, 429) or meant >= 500 or any(n in _BAD_SAMPLES for n in names)
        )
        advice = _ADVICE.get(meant, "Try again later." if retryable else "Correct the request.")
    what = f"answered HTTP {status}" if status >= 300 else "reported an error in its reply"
    return error_type(
        f"The provider {what}{f' ({text})' if text else ''}. {advice}",
        status=status,
        request_id=label(fields.get("request_id")),
        retryable=retryable,
        diagnostics=fields,
        retry_after=_wait_in_body(fields),
    )


def _names(fields: Json) -> list[str]:
    """Return the error's codes and types, the most specific first."""
    values = [
        details(fields.get("details")).get("error_code"),
        *map(fields.get, ("code", "error", "type", "status")),
    ]
    return [name for value in values if (name := label(value))]


def _messages(fields: Json) -> list[object]:
    messages = [fields.get(key) for key in ("message", "Message", "description", "detail")]
    messages.append(details(fields.get("metadata")).get("raw"))
    messages.append(details(fields.get("provider_failure_diagnostics")).get("hint"))
    if (param := label(fields.get("param"))) and param not in str(messages):
        messages.append(f"param {param}")
    return [*map(_without_echoed_input, messages)]


def _without_echoed_input(message: object) -> object:
    """Servers that validate with pydantic list their complaints, each with a copy of the input."""
    complaints = details(message).get("detail", message)
    if isinstance(complaints, list) and all("msg" in details(each) for each in complaints):
        return "; ".join(f"{each.get('loc', '')} {each['msg']}" for each in complaints)
    return message


def _status_inside_reply(fields: Json, names: list[str]) -> int:
    codes = [count(fields.get(key)) for key in ("status_code", "code")]
    for name in names:
        codes += [code for pattern, code in _STATUS_OF_NAME.items() if re.fullmatch(pattern, name)]
    return next((code for code in codes if 400 <= code < 600), 500)


def _google_details(fields: Json) -> list[str]:
    """Return the reasons and quota names in a `google.rpc.Status`.

    Gemini's message is the same for a quota per minute and per day. Only these differ.
    """
    entries = objects(fields.get("details"))
    quotas = [each.get("quotaId") for entry in entries for each in objects(entry.get("violations"))]
    return [
        text for value in (*quotas, *(e.get("reason") for e in entries)) if (text := label(value))
    ]


def _seconds(text: str) -> float | None:
    try:
        seconds = float(text)
    except ValueError:
        return None
    return seconds if 0 <= seconds < math.inf else None


def _wait_in_body(fields: Json) -> float | None:
    for entry in objects(fields.get("details")):
        if delay := label(entry.get("retryDelay")):
            return _seconds(delay.removesuffix("s"))
    return None


def _wait_in_headers(headers: Mapping[str, str]) -> float | None:
    for name, per_second in (("retry-after-ms", 1000), ("retry-after", 1)):
        if (wait := _seconds(headers.get(name, ""))) is not None:
            return wait / per_second
    from email.utils import mktime_tz, parsedate_tz

    try:
        date = parsedate_tz(headers.get("retry-after", ""))
        return max(0, mktime_tz(date) - time.time()) if date else None
    except (ValueError, OverflowError):
        return None


def refused(status: int, headers: Mapping[str, str], body: bytes) -> ModelError:
    """Return the error for a reply whose status is not a success, whatever its body holds."""
    try:
        value = loads(body)
    except ValueError:
        value = None
    if isinstance(value, list) and value:  # Gemini wraps some errors in an array.
        value = value[0]
    if not isinstance(value, dict):
        value = {"message": body.decode(errors="replace").strip()}
    if name := headers.get("x-amzn-errortype"):
        value = {"type": name.partition(":")[0], **value}
    error = reported(value, status)
    verdict = headers.get("x-should-retry")
    if verdict in ("true", "false"):
        error.retryable = verdict == "true"
    if (wait := _wait_in_headers(headers)) is not None:
        error.retry_after = wait
    for name in ("x-gateway-error-origin", "x-gateway-error-attribution"):
        if name in headers:
            error.diagnostics[name] = headers[name]
    return error


def request_id(headers: Mapping[str, str]) -> str | None:
    return next(filter(None, map(headers.get, _REQUEST_ID_HEADERS)), None)


def add_request_id(error: ModelError, headers: Mapping[str, str], from_reply: str | None) -> None:
    """Choose `error.request_id`. An id that is not chosen stays in `error.diagnostics`."""
    from_header = request_id(headers)
    generation = label(error.diagnostics.get("generation_id"))
    error.request_id = error.request_id or from_reply or from_header or generation
    if from_header and from_header != error.request_id:
        error.diagnostics["x-request-id"] = from_header


def make_safe(error: ModelError, secrets: Iterable[str]) -> None:
    """Remove control characters from `error`, and any secret that the server echoed."""
    # Hide a very short secret only where it is a whole word, or ordinary text would be mangled.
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
    if error.__cause__ is None:  # A parser's error quotes the reply, and loggers print it.
        error.__context__ = None
