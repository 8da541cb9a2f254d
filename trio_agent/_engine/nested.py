"""The calls and waits that a durable tool makes, through `context.call` and its kin.

A durable tool is entered from the top after every pause or crash. Each thing that it asks for has
a key, and is journalled under that key. So what has ended gives the same result again without
running, and the tool soon arrives where it was.

A call that has to wait does not pause the run at once. It parks its task, and the tool's other
tasks go on. Once none of them has a call at work, they are cancelled and the tool is suspended.
"""

import contextlib
import math
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator, Mapping
from typing import Any, NoReturn

import attrs
import trio

from .._core import events as e, journal as j
from .._core.attachments import Attachment
from .._core.commits import Delivery
from .._core.copies import copy_json
from .._core.errors import (
    AgentError,
    SchemaValidationError,
    ToolError,
    ToolFailedError,
    ToolTimeoutError,
)
from .._core.jsontext import dumps, encode, loads, same_json, shorten
from .._core.messages import ToolCall
from .._core.record import SLEEP, UNDO, WAIT_FOR, CallRecord
from .._core.run import Run, Snapshot
from .._core.store import check_name
from .._core.tree import descendants
from .._schema.schema import Invalid
from .._schema.values import to_json
from .._tools.checks import check_seconds, check_type
from .._tools.definition import Tool, tool_id
from .conclusion import Suspended
from .inbox import user_message
from .options import Options
from .parts import Site
from .replay import QUIET_TICKS, ResultOrder

# Runs one open call, and returns what its tool raised, if anything.
RunCall = Callable[[Site, CallRecord, Tool], Awaitable[Exception | None]]

_PATIENCE = 5  # seconds that a tool gets to arrive again at the calls that it is expected to make


class NestedCalls:
    """One entry into the durable call `record`. `site` is the inside of that call."""

    def __init__(self, site: Site, record: CallRecord, run_call: RunCall) -> None:
        self._site = site
        self._record = record
        self._run_call = run_call
        self._scope = trio.CancelScope()
        self._task = trio.lowlevel.current_task()
        self._counts: Counter[str] = Counter()  # for default keys
        self._counted_at_work: set[str] = set()  # tools that have such a call under way
        self._used: set[str] = set()
        self._at_work: set[str] = set()
        self._waiting: set[str] = set()
        self._order = ResultOrder((), {})  # until `enter` has seen which waits are due
        self._deliveries: dict[str, Delivery] = {}
        self._deliveries_read_at = -math.inf
        self._expected = _expected_keys(record, site)
        self._patience_ends = math.inf
        self._outer_deadline = trio.current_effective_deadline()
        self._changes = 0
        self._idle = trio.lowlevel.ParkingLot()
        self._suspended_on: list[str] | None = None
        self._over = False

    @property
    def is_suspended(self) -> bool:
        """Whether the tool's tasks have been cancelled so that the run can pause."""
        return self._suspended_on is not None

    async def enter(self, body: Callable[[], Awaitable[Any]]) -> Any:
        """Run the tool's body. Raises `Suspended` if it has to wait."""
        self._order = ResultOrder(self._record.calls.values(), await self._due_waits())
        value = None
        try:
            with self._scope:
                value = await body()
        finally:
            self._over = True
        if self._suspended_on is not None:
            raise Suspended("nested", self._suspended_on)
        return value

    async def call(self, tool: Any, input: Any, key: str | None) -> Any:
        check_type("the tool to call", tool, Tool, "made by @tool or define_tool")
        record = await self._call(tool, input, key)
        assert record.ended is not None
        return copy_json(record.ended.result)

    def attachments_of(self, key: str) -> tuple[Attachment, ...]:
        record = self._record.calls.get(key)
        return record.ended.attachments if record and record.ended else ()

    def calls_made(self) -> tuple[ToolCall, ...]:
        calls = [each.call for key, each in self._record.calls.items() if key != UNDO]
        return tuple(call for call in calls if call.name not in (SLEEP, WAIT_FOR))

    async def run(self, agent: Any, input: object, key: str | None) -> Any:
        check_type("the agent to run", agent, Options, "an Agent")
        message = user_message(input)
        arguments: dict[str, Any] = {"input": message.text}
        if message.attachments:
            arguments["attachments"] = loads(encode(message.attachments))
        tool = attrs.evolve(agent.as_tool(id=tool_id(agent.id)), parameters={"type": "object"})
        record = await self._call(tool, arguments, key)
        assert record.ended is not None
        if record.child is None or record.child.ended is None or not record.child.ended.answered:
            return copy_json(record.ended.result)  # middleware, or a person, gave the result
        return (await agent.restore(Run(Snapshot(record.child)))).output

    async def sleep(self, seconds: float) -> None:
        # Tasks come in no fixed order, so outside the tool's own task a count is not enough.
        name = "sleep" if trio.lowlevel.current_task() is self._task else f"sleep {seconds!r}"
        key = self._next_key(name)
        if (
            key not in self._record.calls
            and check_seconds("seconds", seconds, zero=True) == math.inf
        ):
            raise ValueError("seconds must be finite: to wait with no deadline, use wait_for")
        await self._wait(ToolCall(key, SLEEP), None, seconds)

    async def wait_for(self, name: str, seconds: float | None) -> Any:
        check_name("the name to wait for", name)
        is_new = name not in self._record.calls
        if is_new and seconds is not None:
            check_seconds("timeout", seconds, zero=True)
        if name in self._used or (is_new and name in self._names_waited_for()):
            raise ValueError(f"this run has waited for {name!r} already: each name serves one wait")
        return await self._wait(ToolCall(name, WAIT_FOR, {"name": name}), name, seconds)

    # Calls

    async def _call(self, tool: Tool, input: Any, key: str | None) -> CallRecord:
        check_type("the input of a call", input, Mapping | None, "a dict of arguments")
        check_depth(self._site)
        try:
            arguments = dumps(to_json(input or {}))
        except Invalid as problem:
            raise tool.compiled.error("tool_input", key or tool.id, problem) from None
        counted = tool.id if key is None else None
        if counted in self._counted_at_work:
            raise RuntimeError(
                f"parallel calls of {tool.id!r} need keys of their own, since tasks come in no "
                "fixed order: pass key= to context.call"
            )
        key = self._next_key(tool.id) if key is None else _check_key(key)
        record = await self._request(ToolCall(key, tool.id, arguments))
        self._site.parts.nested_tools[record] = tool
        cause = None
        with self._working_on(key, counted):
            if self._order.is_replaying or record.closed:
                await self._order.wait_turn(record)
            if not record.closed:
                cause = await self._run_call(self._site, record, tool)
                if not record.closed:
                    await self._park(key, math.inf)
                if len(self._at_work) > 1:  # calls that end together return in the journal's order
                    await self._order.wait_turn(record)
        self._raise_any_error(record, tool.timeout, cause)
        return record

    async def _request(self, call: ToolCall) -> CallRecord:
        """The record of `call`, which is journalled now unless an earlier entry asked for it."""
        await trio.lowlevel.checkpoint_if_cancelled()
        if self._over:
            raise RuntimeError("a durable tool cannot make calls after it has returned")
        if self._suspended_on is not None:
            raise Suspended("nested", self._suspended_on)  # it has shielded itself from the pause
        if (record := self._record.calls.get(call.id)) is None:
            self._site.write(j.CallRequested(call, self._site.now()))
            record = self._record.calls.get(call.id) or CallRecord(call)
        before = record.original or record.call
        # A tool that is only being recalled runs nothing, so other input can do no harm.
        if before.name != call.name or (self._site.is_live and not _same_input(before, call)):
            await self._diverge(before, call)
        if call.id in self._at_work or call.id in self._waiting:
            raise RuntimeError(f"the key {call.id!r} is in use by a call that has not ended")
        self._used.add(call.id)
        self._expected.discard(call.id)
        return record

    async def _diverge(self, before: ToolCall, now: ToolCall) -> NoReturn:
        """Fail the whole run, in a way that the tool cannot catch. Nothing is undone."""
        outer = self._site.id_prefix.removesuffix("/")
        error = ToolFailedError(
            f"durable tool {self._record.call.name!r} reused the key {now.id!r} with another "
            f"input: it was {before.name}({shorten(before.arguments, 200)}), and is now "
            f"{now.name}({shorten(now.arguments, 200)}). Make the tool ask for the same again, "
            "keeping clocks and random values inside its calls, and then continue the run",
            tool_name=self._record.call.name,
            tool_call_id=outer,
        )
        self._site.publish(lambda: self._site.parts.control.fail(error, undo=False))
        await trio.lowlevel.checkpoint()
        raise Suspended("nested")  # it has shielded itself from the failure

    def _raise_any_error(self, record: CallRecord, timeout: Any, cause: Exception | None) -> None:
        ended = record.ended
        assert ended is not None
        text, name, call_id = ended.error or "", record.call.name, self._site.shown(record.call).id
        if ended.outcome == "completed":
            return
        if ended.outcome == "rejected" or ended.error_kind == "tool_error":
            raise ToolError(text)
        error: AgentError
        if ended.outcome in ("timed_out", "abandoned"):
            seconds = timeout if isinstance(timeout, int | float) else 0
            error = ToolTimeoutError(text, tool_name=name, tool_call_id=call_id, timeout=seconds)
        elif ended.error_kind is not None:
            # As for the model, an invalid result must not cross the boundary inside the error.
            text, target = ended.told_instead or text, ended.error_kind
            error = SchemaValidationError(text, target=target, tool_name=name, tool_call_id=call_id)
        else:
            text = f"tool {name!r} raised {text}"
            error = ToolFailedError(text, tool_name=name, tool_call_id=call_id)
            error.for_model = f"tool {name!r} raised {ended.told_instead or ended.error}"
        raise error from cause

    def _next_key(self, name: str) -> str:
        self._counts[name] += 1
        return f"{name}:{self._counts[name]}"

    # Waits

    async def _wait(self, call: ToolCall, name: str | None, seconds: float | None) -> Any:
        site, record = self._site, await self._request(call)
        about = (site.step_index, site.id_prefix + call.id, name)
        with self._working_on(call.id, None):
            if not record.closed and record.waits is None:
                until = None if seconds in (None, math.inf) else site.now() + (seconds or 0)
                site.write(j.CallWaits(call.id, "delivery" if name else "sleep", site.now(), until))
                site.publish(lambda: site.parts.publisher.emit(e.WaitBeganEvent, *about, until))
            # If this wait has lost a race, the winner gets the time to cancel it.
            await self._order.wait_turn(record, 1 if record.closed else QUIET_TICKS)
            while not record.closed:
                if (ending := await self._try_to_end(record, name)) is None:
                    until = record.waits.until if record.waits else None
                    await self._park(call.id, math.inf if until is None else until - site.now())
                else:
                    site.write(ending)
                    site.parts.publisher.emit(e.WaitEndedEvent, *about, ending.outcome)
        assert record.ended is not None
        if record.ended.outcome == "timed_out":
            raise trio.TooSlowError(record.ended.error)
        self._raise_any_error(record, None, None)
        return copy_json(record.ended.result)

    async def _try_to_end(self, record: CallRecord, name: str | None) -> j.CallEnded | None:
        """A delivery from before the deadline wins, however late the run has woken."""
        if record.waits is None or not self._site.is_live:
            return None
        now, call_id = self._site.now(), record.call.id
        until = math.inf if record.waits.until is None else record.waits.until
        if name is None:
            return j.CallEnded(call_id, "completed", now) if now >= until else None
        if name not in self._deliveries and self._deliveries_read_at < until:
            await self._read_deliveries()
        if (delivery := self._deliveries.get(name)) is not None and delivery.at <= until:
            return j.CallEnded(call_id, "completed", now, loads(delivery.value))
        error = f"nothing was delivered as {name!r} before the deadline"
        return j.CallEnded(call_id, "timed_out", now, error=error) if now >= until else None

    async def _read_deliveries(self) -> None:
        now = self._site.now()
        self._deliveries |= {each.name: each for each in await self._site.writer.deliveries()}
        self._deliveries_read_at = now

    async def _due_waits(self) -> dict[str, float]:
        """When each wait came due during the pause, by its key."""
        calls = self._record.calls
        waits = [c.waits for c in calls.values() if c.waits and c.call.name in (SLEEP, WAIT_FOR)]
        if self._site.is_live and any(each.kind == "delivery" for each in waits):
            await self._read_deliveries()
        due, now = {}, self._site.now()
        for each in waits:
            times = [] if each.until is None or each.until > now else [each.until]
            if each.kind == "delivery" and each.call_id in self._deliveries:
                times.append(self._deliveries[each.call_id].at)
            if times:
                due[each.call_id] = min(times)
        return due

    def _names_waited_for(self) -> set[str]:
        calls = (call for step in self._site.writer.root.steps for call in step.calls.values())
        every = list(descendants(calls))
        names = {each.call.id for each in every if each.call.name == WAIT_FOR}
        return names.union(*(each.used_deliveries for each in every))

    # Suspending

    @contextlib.contextmanager
    def _working_on(self, key: str, counted: str | None) -> Iterator[None]:
        self._at_work.add(key)
        self._changes += 1
        if counted is not None:
            self._counted_at_work.add(counted)
        try:
            yield
        finally:
            self._counted_at_work.discard(counted or "")
            self._stop_working_on(key)

    def _stop_working_on(self, key: str) -> None:
        self._at_work.discard(key)
        self._changes += 1
        if not self._at_work:
            self._idle.unpark_all()

    async def _park(self, key: str, seconds: float) -> None:
        """Wait for `seconds`, unless the tool is suspended first."""
        self._waiting.add(key)
        self._stop_working_on(key)
        try:
            with trio.move_on_after(max(seconds, 0) if self._site.is_live else math.inf):
                while self._suspended_on is None:
                    await (self._idle.park() if self._at_work else self._suspend_if_quiet())
                await trio.lowlevel.checkpoint()
                raise Suspended("nested", self._suspended_on)  # it has shielded itself
        finally:
            self._waiting.discard(key)
            self._at_work.add(key)

    async def _suspend_if_quiet(self) -> None:
        changes = self._changes
        for _ in range(QUIET_TICKS):
            await trio.lowlevel.checkpoint()
        if self._expected:
            await self._wait_for_expected_calls()
        elif changes == self._changes and not self._at_work and self._suspended_on is None:
            self._suspended_on = [key for key in self._record.calls if key in self._waiting]
            self._scope.cancel()

    async def _wait_for_expected_calls(self) -> None:
        """A task may do slow work of its own on the way to a call that a person has approved.
        Were the tool suspended first, that would happen at every entry, and the call never run."""
        now = trio.current_time()
        seconds = min(_PATIENCE, (self._outer_deadline - now) / 2)  # or the tool would time out
        deadline = self._patience_ends = min(self._patience_ends, now + seconds)
        if not self._site.is_live and trio.current_effective_deadline() < self._outer_deadline:
            deadline = math.inf  # the tool gave up on this call before, and is about to again
        with trio.move_on_at(deadline) as patience:
            await self._idle.park()
        if patience.cancelled_caught:
            self._expected.clear()


def _expected_keys(record: CallRecord, site: Site) -> set[str]:
    """The calls that the tool should ask for again before it is suspended."""
    if not site.is_live:
        return {key for key in record.calls if key != UNDO}
    if (before := record.before_start) is not None and before.waits is not None:
        return set(before.waits.on)
    return {key for key, call in record.calls.items() if not call.ended}


def _same_input(before: ToolCall, now: ToolCall) -> bool:
    return before.arguments == now.arguments or same_json(before.input, now.input)


def check_depth(site: Site) -> None:
    if site.depth > (limit := site.parts.agent.limits.max_nesting):
        raise RuntimeError(f"calls nest more than {limit} levels deep (Limits.max_nesting)")


def _check_key(key: str) -> str:
    if "/" in check_name("key", key) or key == UNDO:
        raise ValueError(f"a key cannot hold '/' or be {UNDO!r}, and this one is {key!r}")
    return key
