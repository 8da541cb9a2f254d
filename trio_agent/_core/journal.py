"""The facts that a run is made of, and their stored form.

A run is an append-only list of these entries; `record.py` folds them. They are msgspec structs
because they are the stored format too: declaring one declares how it is written and checked.
A change to how released entries read needs a new `FORMAT`, and a migration in `decode_entries`.
Each `at` is in seconds since the epoch.
"""

import functools
from collections.abc import Iterable
from typing import Any, Literal

import msgspec

from .attachments import Attachment, read_attachment
from .messages import Message
from .model import ModelResponse, Usage

FORMAT = 1

Outcome = Literal["completed", "failed", "timed_out", "cancelled", "rejected", "abandoned"]
PendingKind = Literal["approval", "hitl", "manual", "interrupted"]
Ending = Literal["waiting_for_human", "completed", "stopped", "failed", "cancelled"]


class _Entry(msgspec.Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    pass


class Began(_Entry, frozen=True, tag="began"):
    """The first entry. `owner` names the execution that writes until the next `Resumed`."""

    format: int
    run_id: str
    agent_id: str
    owner: str
    at: float
    history: tuple[Message, ...] = ()
    state: Any = None
    metadata: dict[str, Any] | None = None
    conversation: str | None = None
    overrides: tuple[str, ...] = ()  # options that a continuation must be given again


class Resumed(_Entry, frozen=True, tag="resumed"):
    owner: str
    at: float
    by: str | None = None
    overrides: tuple[str, ...] = ()


class InputGiven(_Entry, frozen=True, tag="input"):
    """A user message. A `queued` or `unchecked` one waits in the inbox for `InputTaken`."""

    message: Message
    at: float
    queued: bool = False
    unchecked: bool = False


class InputTaken(_Entry, frozen=True, tag="input_taken"):
    """The inbox's first `count` messages join the conversation, or `instead` does."""

    count: int
    instead: tuple[Message, ...] | None = None


class InputRefused(_Entry, frozen=True, tag="input_refused"):
    """A guardrail refused the message at `position` in the inbox."""

    position: int


class RequestFailed(_Entry, frozen=True, tag="request_failed"):
    error: str
    model: str | None
    requested_at: float
    at: float


class Replied(_Entry, frozen=True, tag="replied"):
    response: ModelResponse
    requested_at: float
    at: float
    attempts: int = 1
    needs_review: bool = False


class Spent(_Entry, frozen=True, tag="spent"):
    """Usage that belongs to no step: a summary, or a reply that was refused."""

    usage: Usage


class Reviewed(_Entry, frozen=True, tag="reviewed"):
    """`human_review` let the reply through or, with a `reason`, held it for a person."""

    reason: str | None = None
    payload: Any = None


class CallWaits(_Entry, frozen=True, tag="call_waits"):
    """The call needs a decision, or its sub-agent has yet to finish."""

    call_id: str
    kind: PendingKind | Literal["sub_agent"]


class Decided(_Entry, frozen=True, tag="decided"):
    """What a person chose. A rejection or an output is followed by the call's `CallEnded`."""

    call_id: str
    decision: Literal["approval", "edit", "rerun", "rejection", "output"]
    by: str | None = None
    arguments: str | None = None


class CallStarted(_Entry, frozen=True, tag="call_started"):
    """Written ahead of the tool's work."""

    call_id: str
    at: float
    repeatable: bool = False


class CallWithdrawn(_Entry, frozen=True, tag="call_withdrawn"):
    """Takes back the call's latest `CallStarted`: it was cancelled before the tool was entered."""

    call_id: str


class CallEnded(_Entry, frozen=True, tag="call_ended"):
    """How one start of a call ended. Unless `told` to the model, the call stays open."""

    call_id: str
    outcome: Outcome
    at: float
    result: Any = None
    error: str | None = None
    told: bool = True
    told_instead: str | None = None  # where `error` quotes what the model must not see
    attachments: tuple[Attachment, ...] = ()
    progress: tuple[tuple[float, Any], ...] = ()
    progress_dropped: int = 0
    max_chars: int = 200_000
    steers: bool = False  # the tool has `next_turn_params`


class StateSet(_Entry, frozen=True, tag="state"):
    state: Any


class Noted(_Entry, frozen=True, tag="noted"):
    """Something that a history hook wants to find again, such as a summary."""

    key: str
    value: Any


class HandedOff(_Entry, frozen=True, tag="handed_off"):
    agent_id: str


class Nested(_Entry, frozen=True, tag="nested"):
    """An entry of the sub-agent that a call runs."""

    call_id: str
    entry: "Entry"


class Ended(_Entry, frozen=True, tag="ended"):
    """An execution is over. If `answered`, the output is `output`, else the last reply's text."""

    status: Ending
    at: float
    elapsed: float
    reason: str | None = None
    error: str | None = None
    answered: bool = False
    output: Any = msgspec.UNSET


Entry = (
    Began
    | Resumed
    | InputGiven
    | InputTaken
    | InputRefused
    | RequestFailed
    | Replied
    | Spent
    | Reviewed
    | CallWaits
    | Decided
    | CallStarted
    | CallWithdrawn
    | CallEnded
    | StateSet
    | Noted
    | HandedOff
    | Nested
    | Ended
)


class _Versioned(msgspec.Struct):
    format: int


@functools.cache
def _decoder(shape: Any) -> msgspec.json.Decoder[Any]:
    return msgspec.json.Decoder(shape, dec_hook=lambda _type, stored: read_attachment(stored))


def check_format(document: str | bytes) -> None:
    """Raise `ValueError` unless `document`, a run or its first entry, has a format we can read."""
    version = decode(document, _Versioned).format
    if version > FORMAT:
        raise ValueError(
            f"this run has format version {version}, which is newer than this release's "
            f"{FORMAT}: upgrade trio-agent to open it"
        )
    if version < 1:
        raise ValueError(f"this run is damaged: there is no format version {version}")


def decode(document: str | bytes, shape: Any) -> Any:
    """Parse and check JSON as `shape`. Raises `ValueError`, saying where it is damaged."""
    try:
        return _decoder(shape).decode(document)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise ValueError(f"this is not a run's JSON, or it is damaged: {error}") from None


def decode_entries(entries: Iterable[bytes]) -> list[Entry]:
    """Read a whole journal back from a store. Raises `ValueError`."""
    entries = list(entries)
    if entries:
        check_format(entries[0])
    return decode_part(entries)


def decode_part(entries: Iterable[bytes]) -> list[Entry]:
    """Read entries of a journal whose format has been checked. Raises `ValueError`."""
    decoded: list[Entry] = decode(b"[%b]" % b",".join(entries), list[Entry])
    return decoded
