"""`Execution`: one run or continuation while it is at work, and what its parts share."""

import traceback
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import trio

from .._core import journal as j
from .._core.attachments import File, Image
from .._core.errors import AgentError, ToolCancelled, describe, ungroup
from .._core.events import Event
from .._core.jsontext import dumps, valid_text
from .._core.messages import Message
from .._core.model import ModelClient
from .._core.run import Lineage, RunStatus
from .._core.sources import Sources
from .._core.steps import Step
from .._tools.call import logger
from .._tools.context import as_json
from .config import AgentConfig
from .listener import Listener
from .log import Log
from .settings import Settings

if TYPE_CHECKING:
    from .feed import Feed

# Replies that are not an answer, though they make no calls.
CUT_SHORT = ("length", "content_filter", "refusal", "cancelled")


class Execution:
    """The engine's functions all take one of these, as `x`.

    `record` holds what is durable. The rest lasts for this execution only, and can be lost.
    """

    __slots__ = (
        "agent", "agent_id", "answer", "began_at", "client", "deps", "error", "feed",
        "has_yielded", "inputs", "lineage", "listener", "log", "loop_is_over", "opening_events",
        "parent", "previous_status", "record", "repairs", "root", "run_id", "scope", "seq",
        "settings", "settings_index", "sources", "state", "step_views", "stop_requested", "watched",
    )  # fmt: skip

    def __init__(
        self,
        root: AgentConfig,
        log: Log,
        client: ModelClient,
        deps: Any,
        sources: Sources,
        listener: Listener | None = None,
        parent: "Execution | None" = None,
    ) -> None:
        self.root = root  # the agent that the run belongs to, whose limits hold throughout
        self.log = log
        self.record = record = log.record
        self.client = client
        self.deps = deps
        self.sources = sources
        self.listener = listener
        self.parent = parent
        self.run_id = record.began.run_id
        self.state = record.state
        self.follow(record.steps[-1].agent_id if record.steps else record.active_agent_id)
        self.feed: Feed | None = None
        self.watched = listener is not None  # events are made only if someone will see them
        self.seq = 0
        self.began_at = trio.current_time()
        self.previous_status: RunStatus | None = None
        self.lineage: Lineage | None = None  # of the `Run` that is being continued
        self.opening_events: tuple[Callable[[], None], ...] = ()
        self.scope: trio.CancelScope | None = None
        self.error: BaseException | None = None
        self.stop_requested: str | None = None
        self.repairs = 0
        self.settings: Settings  # of step `settings_index`
        self.settings_index = -1
        self.has_yielded = False
        self.loop_is_over = False  # though run middleware may still be at work
        self.inputs: dict[str, Any] = {}  # validated arguments that are yet to be run
        self.answer: tuple[int, Any] | None = None  # a step's index, and its parsed output
        self.step_views: list[Step] = []

    def follow(self, agent_id: str) -> None:
        """Work as the agent of that id, which a handoff may have changed."""
        self.agent: AgentConfig = self.root._find(agent_id)
        self.agent_id: str = agent_id

    @property
    def max_preliminary_results(self) -> int:
        return self.agent.limits.max_preliminary_results

    def middleware(self, kind: str) -> Sequence[Any]:
        """The agent's middleware of one kind, inside that of the agents above and before it."""
        own: Sequence[Any] = getattr(self.agent, kind)
        if self.parent is None and self.agent is self.root:
            return own
        chain = list(self.parent.middleware(kind)) if self.parent else []
        for each in (*getattr(self.root, kind), *own):
            if each not in chain:
                chain.append(each)
        return chain

    def guards(self, kind: str) -> Sequence[Callable[[str, Any], Any]]:
        """The guardrails of one kind: the run's own agent's, then those of one that took over."""
        own, active = self.root._guards[kind], self.record.active_agent_id
        return own if active == self.root.id else own + self.root._find(active)._guards[kind]

    def elapsed(self) -> float:
        return self.record.elapsed + (trio.current_time() - self.began_at)

    def emit(self, kind: type[Event], *fields: Any) -> None:
        if not self.watched:
            return
        event: tuple[Any, ...] = (kind, self.seq, self.run_id, self.agent_id, self.sources.now())
        event += fields
        self.seq += 1
        if self.feed is not None:
            self.feed.publish(event)
        if self.listener is not None:
            self.listener.deliver(kind(*event[1:]))

    def write_state(self) -> None:
        if self.state is not self.record.state:
            self.log.write(j.StateSet(self.state))

    def write_input(self, message: Message, queued: bool = False) -> None:
        """Journal what a user said. It waits its turn behind open calls and guardrails."""
        record = self.record
        unchecked = bool(self.guards("input_guardrails") or self.guards("parallel_guardrails"))
        queued = queued or bool(record.inbox or (record.steps and record.steps[-1].open_calls))
        self.log.write(j.InputGiven(message, self.sources.now(), queued, unchecked))

    def tell_model(self, text: str) -> None:
        """Add a remark of the engine's own, which a model can only be given as a user's."""
        self.log.write(j.InputGiven(Message("user", valid_text(text)), self.sources.now()))

    def interrupt(self, error: BaseException) -> None:
        """Fail the run from outside its loop, cancelling whatever it is doing."""
        if self.record.ended is not None and isinstance(error, Exception):
            logger.error("on_event raised after run %s had ended", self.run_id, exc_info=error)
            return
        self.fail(error)
        if self.scope is not None:
            self.scope.cancel()

    def fail(self, error: BaseException) -> None:
        """Note why the run is ending. An interrupt outranks errors, and they a cancellation."""
        error = ungroup(error)
        if isinstance(error, ExceptionGroup) and all(
            isinstance(each, AgentError) for each in error.exceptions
        ):
            for each in error.exceptions:
                self.fail(each)
            return
        if isinstance(error, Exception):
            error = _own_error(error)
        first = self.error
        if isinstance(first, AgentError) and isinstance(error, AgentError):
            add_others(first, [error])
        elif first is None or _rank(error) > _rank(first):
            if isinstance(first, AgentError):
                error.add_note(f"The run had already failed: {describe(first)}")
            self.error = error


def _rank(error: BaseException) -> int:
    if isinstance(error, trio.Cancelled | ToolCancelled):
        return 0
    return 1 if isinstance(error, Exception) else 2


def _own_error(error: Exception) -> AgentError:
    """`error`, unless it is foreign to this run: a callback's, or that of a run inside one."""
    if isinstance(error, AgentError) and not error.has_run:
        return error
    wrapped = AgentError(f"a callback raised {describe(error)}")
    wrapped.__cause__ = error
    return wrapped


def add_others(first: AgentError, others: Sequence[AgentError]) -> AgentError:
    for other in others:
        if other is not first and other not in first.others:
            first.others += (other,)
            first.add_note("\nThere was also:\n" + "".join(traceback.format_exception(other)))
            first.others += tuple(each for each in other.others if each not in first.others)
    return first


def user_message(input: object) -> Message:
    """Text, images and files, a list of those, a `Message`, or any other value as JSON."""
    if isinstance(input, str):
        return Message("user", valid_text(input))
    if isinstance(input, Message):
        if input.role != "user":
            raise ValueError(f"input must be a user's message, not a {input.role!r} one")
        return Message("user", valid_text(input.text), attachments=tuple(input.attachments))
    if input is None:
        raise TypeError("input must be text, an Image, a File, a list of those, or JSON, not None")
    parts = input if isinstance(input, list | tuple) else [input]
    if any(isinstance(part, Message) for part in parts):
        raise TypeError("input is one message: pass earlier ones as history=")
    attachments = tuple(part for part in parts if isinstance(part, Image | File))
    if not attachments:
        return Message("user", dumps(as_json(input, "input")))
    texts = [user_message(part).text for part in parts if not isinstance(part, Image | File)]
    return Message("user", "\n".join(texts), attachments=attachments)
