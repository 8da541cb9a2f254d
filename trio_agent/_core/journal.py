"""The facts that a run is made of, and their stored form.

A run is an append-only list of these entries, and `record.py` folds them into its current state.
They are msgspec structs because they are also the stored format: declaring one declares how it is
written and checked. Each `at` and `until` is in seconds since the epoch.

Format 2 only added entries and fields, so a journal of format 1 is read as it is. A change to the
meaning of a released entry needs a new `FORMAT`, and a migration in `decode_entries`.
"""

import functools
from collections.abc import Iterable
from typing import Any, Literal

import msgspec
from msgspec import UNSET

from .attachments import Attachment, read_attachment
from .messages import Message, ToolCall
from .model import ModelResponse, Usage
from .patches import Edit

FORMAT = 2
DEFAULT_MAX_CHARS = 200_000

Outcome = Literal["completed", "failed", "timed_out", "cancelled", "rejected", "abandoned"]
"""How a call ended."""

PendingKind = Literal["approval", "hitl", "manual", "interrupted", "delivery"]
"""What a pending call waits for."""

WaitKind = Literal[PendingKind, "sleep", "nested"]
Decision = Literal["approval", "edit", "rerun", "rejection", "output"]
Ending = Literal["waiting_for_human", "waiting", "completed", "stopped", "failed", "cancelled"]
ErrorKind = Literal["tool_error", "tool_input", "tool_output", "tool_event"]


class _Entry(msgspec.Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    pass


# The life of the run


class Began(_Entry, frozen=True, tag="began"):
    """The first entry. `owner` names the writer of the entries up to the next `Resumed`."""

    format: int
    run_id: str
    agent_id: str
    owner: str
    at: float
    history: tuple[Message, ...] = ()
    state: Any = None
    metadata: dict[str, Any] | None = None
    conversation: str | None = None
    overrides: tuple[str, ...] = ()  # the run's own options that could not be saved
    options: dict[str, Any] | None = None  # and those that could
    without_input: bool = False  # the run starts from its history alone


class Resumed(_Entry, frozen=True, tag="resumed"):
    """A continuation began. Its `overrides` and `options` replace the earlier ones."""

    owner: str
    at: float
    by: str | None = None
    overrides: tuple[str, ...] = ()
    options: dict[str, Any] | None = None


class Forked(_Entry, frozen=True, tag="forked"):
    """The entries before this were copied from another run. Its decisions no longer count."""

    run_id: str


class Released(_Entry, frozen=True, tag="released"):
    """The owner shut down in good order, and left the run for another process to recover."""

    at: float
    elapsed: float


class Ended(_Entry, frozen=True, tag="ended"):
    """A run or continuation is over. If `answered`, its output is `output` or the last text."""

    status: Ending
    at: float
    elapsed: float
    reason: str | None = None
    error: str | None = None
    answered: bool = False
    output: Any = UNSET
    details: dict[str, Any] | None = None  # what a `ModelError` knew


class StateSet(_Entry, frozen=True, tag="state"):
    state: Any


class StatePatched(_Entry, frozen=True, tag="state_patched"):
    patch: list[Edit]


class Noted(_Entry, frozen=True, tag="noted"):
    """Something that a history hook wants to find again, such as a summary."""

    key: str
    value: Any


class HandedOff(_Entry, frozen=True, tag="handed_off"):
    """The run begins with the agent that its conversation was last handed to, by agent `by`."""

    agent_id: str
    by: str | None = None


# Input


class InputGiven(_Entry, frozen=True, tag="input"):
    """A user's message. A `queued` one joins the conversation at the next `InputTaken`."""

    message: Message
    at: float
    queued: bool = False
    unchecked: bool = False  # format 1 only, which saved input before guardrails had checked it


class InputTaken(_Entry, frozen=True, tag="input_taken"):
    """The first `count` queued messages join the conversation."""

    count: int
    instead: tuple[Message, ...] | None = None  # format 1 only: what guardrails made of them


class InputRefused(_Entry, frozen=True, tag="input_refused"):
    """Removes the `unchecked` message at `position` in the queue."""

    position: int


# Requests and replies


class RequestFailed(_Entry, frozen=True, tag="request_failed"):
    error: str
    model: str | None
    requested_at: float
    at: float
    status: int | None = None
    request_id: str | None = None


class Replied(_Entry, frozen=True, tag="replied"):
    """The model replied. `request` is the whole request, or a patch to the one before."""

    response: ModelResponse
    requested_at: float
    at: float
    attempts: int = 1
    needs_review: bool = False
    request: dict[str, Any] | list[Edit] | None = None


class Spent(_Entry, frozen=True, tag="spent"):
    """Usage that belongs to no step. A history hook's request has the other fields too."""

    usage: Usage
    requested_at: float | None = None
    at: float | None = None
    text: str = ""
    request: dict[str, Any] | None = None


class Reviewed(_Entry, frozen=True, tag="reviewed"):
    """With a `reason`, the last reply is held for a person. Without, its review is over."""

    reason: str | None = None
    payload: Any = None
    at: float | None = None
    until: float | None = None
    by: str | None = None
    refused: bool = False


# Calls. These are about a call of the last step or, inside `Within`, a call of a durable tool.


class CallRequested(_Entry, frozen=True, tag="call_requested"):
    """A durable tool, or the application, asked for a call that no model made."""

    call: ToolCall
    at: float


class CallWaits(_Entry, frozen=True, tag="call_waits"):
    """The call cannot go on yet. A `nested` wait is for calls or a sub-agent inside it."""

    call_id: str
    kind: WaitKind | Literal["sub_agent"]  # which is format 1's word for "nested"
    at: float | None = None
    until: float | None = None
    input: Any = UNSET  # what an approval would cover
    on: tuple[str, ...] = ()  # the keys of the nested calls that wait
    worked: float = 0  # the seconds of its timeout that the call has used
    progress: tuple[tuple[float, Any], ...] = ()


class Decided(_Entry, frozen=True, tag="decided"):
    """What a person chose. A rejection or an output is followed by the call's end."""

    call_id: str
    decision: Decision
    by: str | None = None
    arguments: str | None = None
    input: Any = UNSET  # what the approval of an edit covers
    at: float | None = None
    goes_on: bool = False  # a durable call is rerun with the calls that it has made, and not afresh


class CallStarted(_Entry, frozen=True, tag="call_started"):
    """Committed before the tool is entered."""

    call_id: str
    at: float
    repeatable: bool = False
    durable: bool = False
    undoable: bool = False
    defaults: dict[str, Any] | None = None  # what was filled in, if the input is needed again


class CallWithdrawn(_Entry, frozen=True, tag="call_withdrawn"):
    """Takes back the latest `CallStarted`: the call was cancelled before its tool was entered."""

    call_id: str


class CallAdvanced(_Entry, frozen=True, tag="call_advanced"):
    """How many changes of state and values of progress a durable call must not repeat."""

    call_id: str
    state_changes: int
    progress_count: int


class CallEnded(_Entry, frozen=True, tag="call_ended"):
    """How one start of a call ended. The call stays open unless its caller was `told`."""

    call_id: str
    outcome: Outcome
    at: float
    result: Any = None
    error: str | None = None
    told: bool = True
    told_instead: str | None = None  # set where `error` quotes what the model must not see
    attachments: tuple[Attachment, ...] = ()
    progress: tuple[tuple[float, Any], ...] = ()
    progress_dropped: int = 0
    max_chars: int = DEFAULT_MAX_CHARS
    steers: bool = False  # the tool has `next_turn_params`
    late: bool = False  # the call did not complete, and yet `result` is what the tool returned
    error_kind: ErrorKind | None = None  # None for any other exception
    pinned: bool = False
    hands_to: str | None = None  # the agent that has the conversation from now on


class UndoBegan(_Entry, frozen=True, tag="undo_began"):
    """The calls inside a durable call are being undone. After that, it ends as `ending` says."""

    call_id: str
    ending: CallEnded


class Within(_Entry, frozen=True, tag="within"):
    """An entry about a call that the durable call `call_id` made."""

    call_id: str
    entry: "CallEntry"


class Nested(_Entry, frozen=True, tag="nested"):
    """An entry of the sub-agent that the call `call_id` runs."""

    call_id: str
    entry: "Entry"


CallEntry = (
    CallRequested
    | CallWaits
    | Decided
    | CallStarted
    | CallWithdrawn
    | CallAdvanced
    | CallEnded
    | UndoBegan
    | Within
    | Nested
)
Entry = (
    Began
    | Resumed
    | Forked
    | Released
    | Ended
    | StateSet
    | StatePatched
    | Noted
    | HandedOff
    | InputGiven
    | InputTaken
    | InputRefused
    | RequestFailed
    | Replied
    | Spent
    | Reviewed
    | CallEntry
)


def innermost(entry: Entry) -> Entry:
    """The fact itself, without the `Within` and `Nested` entries that say where it belongs."""
    while isinstance(entry, (Within, Nested)):
        entry = entry.entry
    return entry


def without_request(entry: Any) -> Any:
    """`entry` as `to_json` writes it by default, without what was sent to the model."""
    if isinstance(entry, Within | Nested):
        return msgspec.structs.replace(entry, entry=without_request(entry.entry))
    if isinstance(entry, Replied | Spent) and entry.request is not None:
        return msgspec.structs.replace(entry, request=None)
    return entry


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
