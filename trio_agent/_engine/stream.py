"""`Stream`: a run in a task of its own, with views for readers."""

import contextlib
import operator
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any, Generic

import trio

from .._core import events as e
from .._core.copies import copy_json
from .._core.errors import describe, raise_as_it_was, ungroup
from .._core.items import Item
from .._core.jsontext import valid_text
from .._core.run import Output_co, Run
from .._tools.checks import check_type
from .feed import Feed, Reader
from .inbox import user_message
from .partial import PartialOutputs
from .run import Runner

_DELTA = operator.attrgetter("delta")


class Stream(Generic[Output_co]):
    """A run in progress, from `agent.stream` or `agent.continue_stream`.

    Each view replays from the start, for any number of readers, during the block or after it. A
    slow reader holds up nobody, and misses nothing but old progress. If the run fails, a view
    raises its error after the last value. Cancelling a reader does not cancel the run.
    """

    def __init__(self, runner: Runner, feed: Feed) -> None:
        self._runner = runner
        self._feed = feed
        self._earlier_items = runner.parts.publisher.add_feed(feed)

    def __repr__(self) -> str:
        return f"<Stream of run {self.run_id}>"

    @property
    def run_id(self) -> str:
        """The id of the run."""
        return self._runner.parts.record.began.run_id

    @property
    def state(self) -> Any:
        """A copy of the run's state as it is now, with the changes of calls that are at work."""
        return copy_json(self._runner.parts.state.value)

    def text(self) -> AsyncIterator[str]:
        """The pieces of the model's text, from every step."""
        return Reader(self._feed, e.TextDeltaEvent, _DELTA)

    def partial_output(self) -> AsyncIterator[Any]:
        """The answer as JSON values while it grows. The last value is the whole answer.

        Each value is all of the answer so far, to be shown in place of the one before. A string
        may be unfinished, but a number never is. The values start again when the model is asked
        again, after a tool call or an invalid answer. For a union they are the chosen member's
        fields, and for an agent with no `output_schema` they are its text so far.

        These are the model's words, before validation. `result()` has the typed output.
        """
        return PartialOutputs(self._feed, self._runner.parts.agent)

    def reasoning(self) -> AsyncIterator[str]:
        """The pieces of the model's reasoning."""
        return Reader(self._feed, e.ReasoningDeltaEvent, _DELTA)

    def items(self) -> AsyncIterator[Item]:
        """What `run.items` will hold, each as soon as it and those before it are complete."""
        item = operator.attrgetter("item")
        return Reader(self._feed, e.ItemEvent, item, first=self._earlier_items)

    def tools(self) -> AsyncIterator[e.ToolEvent]:
        """The `tool.*` events."""
        return Reader(self._feed, e.ToolEvent)

    def events(self, *, nested: bool = False) -> AsyncIterator[e.Event]:
        """Every event.

        Args:
            nested: Whether to include the events of sub-agents. Each of those has a `path`.
        """
        return Reader(self._feed, e.Event, nested=nested)

    async def result(self) -> Run[Output_co]:
        """Wait for the run to end, and return it. Cancelling this wait does not cancel the run.

        Raises:
            AgentError: The run failed.
        """
        await self._feed.closed.wait()
        self._feed.raise_any_error()
        last = self._feed.events[self._feed.end - 1]
        assert isinstance(last, e.RunEndedEvent)
        return last.run

    def cancel(self, reason: str | None = None) -> None:
        """Cancel the run now. `result` returns it as `cancelled`, with `run.text` so far.

        Args:
            reason: Becomes the run's `stop_reason`.
        """
        check_type("reason", reason, str | None, "a string")
        self._runner.cancel(reason and valid_text(reason))

    def stop(self, reason: str = "stopped") -> None:
        """Let the step finish, and then end the run as `stopped`, to be continued later.

        Args:
            reason: Becomes the run's `stop_reason`.
        """
        check_type("reason", reason, str, "a string")
        self._runner.loop.stop(valid_text(reason) or "stopped")

    def send(self, message: object, *, interrupt: bool = False) -> None:
        """Add a user's message. If the run was about to end, it takes another turn for it.

        Args:
            message: Anything that `agent.run` takes as input.
            interrupt: By default the model gets the message once the step is over. With `True`,
                the request or the calls at work are cancelled, and queued calls are skipped.

        Raises:
            RunConflictError: The run has ended, so the message was not sent.
        """
        self._runner.send(user_message(message), interrupt)


@contextlib.asynccontextmanager
@trio.lowlevel.enable_ki_protection
async def open_stream(start: Callable[[], Awaitable[Runner]]) -> AsyncIterator[Stream[Any]]:
    runner, feed = await start(), Feed()
    stream = Stream[Any](runner, feed)
    raised: BaseException | None = None
    try:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(_run_into_feed, runner, feed, name=repr(stream))
            try:
                await trio.lowlevel.cancel_shielded_checkpoint()
                yield stream
            except BaseException as error:  # kept out of the nursery, which would group it
                raised = error
            runner.parts.control.note_outer_cancellation()
            runner.cancel(None)
    except BaseException as error:
        if raised is None or not isinstance(ungroup(error), trio.Cancelled):
            raised = ungroup(error)
    if feed.error is not None and not feed.error_was_raised:
        if raised is None or isinstance(ungroup(raised), trio.Cancelled):
            raised = feed.error
        else:
            raised.add_note(f"The run had failed too: {describe(feed.error)}")
    if raised is not None:
        raise_as_it_was(raised)


@trio.lowlevel.enable_ki_protection
async def _run_into_feed(runner: Runner, feed: Feed) -> None:
    failure = None
    try:
        await runner.run()
    except Exception as error:  # kept for a reader: it must not cancel the block
        failure = error
    finally:
        feed.close(failure)
