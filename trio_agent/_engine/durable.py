"""Durable calls: entering one again, and undoing what it did.

If a durable call does not complete, each call inside it that returned a result and has an `undo`
is undone, last first. The intended ending is journalled and saved before the first undo. So after
a crash the undos go on, and the tool is never again entered to go forward.

An undo needs the `Tool` that made the call, and the journal has only its name. If this process has
not seen that tool, it *recalls* it: it enters the durable tool with everything switched off, and
notes the tools that it asks for.
"""

import functools
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import attrs
import trio
from msgspec.structs import replace

from .._core import journal as j, tree
from .._core.copies import copy_json
from .._core.errors import AgentError, ToolError, logger
from .._core.internal import internal
from .._core.messages import ToolCall
from .._core.record import UNDO, CallRecord
from .._tools.callbacks import is_async
from .._tools.context import ToolContext
from .._tools.definition import Body, Tool, tool_id
from .arguments import CheckedCall, check_as_started
from .call import Call
from .conclusion import Conclusion
from .handoff import Handoff
from .nested import NestedCalls
from .parts import RunParts, Site
from .plan import SubAgentBody, can_enter_again, plan
from .settings import StepSettings
from .turn import run_turn

_SEARCH_SECONDS = 60  # the longest that the application's code may take to show us its tools

Wanted = Callable[[CallRecord], bool]


@internal
class FoundCall:
    """A call of the tree, with its tool. That is `None` if today's code no longer has it."""

    site: Site
    record: CallRecord
    tool: Tool | None


def new_call(site: Site, record: CallRecord, tool: Tool, input: Any) -> Call:
    return (DurableCall if tool.durable else Call)(site, record, tool, input)


async def plan_calls(
    site: Site,
    records: Sequence[CallRecord],
    tools: Mapping[str, Tool],
    checked: Mapping[str, CheckedCall],
    handoffs: Mapping[str, Handoff],
) -> list[Call]:
    """`plan`, once the undos that a rejection asked for, or a crash cut off, have been done."""
    for record in records:
        if record.undoing is not None:
            await undo_and_end(FoundCall(site, record, tools.get(record.call.name)))
    return await plan(site, records, tools, new_call, checked, handoffs)


async def _run_nested_call(site: Site, record: CallRecord, tool: Tool) -> Exception | None:
    if site.is_live and (calls := await plan_calls(site, [record], {tool.id: tool}, {}, {})):
        [conclusion] = await run_turn(calls)
        return conclusion.cause
    await trio.lowlevel.checkpoint()
    return None


class DurableCall(Call):
    """A call that repeats no state change and no progress when it is entered again."""

    def __init__(self, site: Site, record: CallRecord, tool: Tool, input: Any) -> None:
        super().__init__(site, record, tool, input)
        self._nested: NestedCalls | None = None
        self._before = record.advanced or j.CallAdvanced(record.call.id, 0, 0)
        self._state_changes = 0
        self._progress_count = self._before.progress_count
        # A sub-agent goes on from where it was, so it has nothing to replay.
        replays = not isinstance(tool.execute, SubAgentBody)
        self._progress_to_skip = self._before.progress_count if replays else 0
        for at, value in record.ended.progress if record.ended else record.progress:
            self._remember_progress(at, value)
        self._entered_at = 0.0
        self._has_left = False  # the tool's body, though middleware and `defer` may still run
        self._is_pausing = False

    def nested_calls(self, method: str) -> NestedCalls:
        if self._nested is None:
            raise RuntimeError(f"context.{method} works only while the durable tool is running")
        self._write_advance()
        self.site.publish(self.publish_progress)  # so that it comes before the nested call's events
        return self._nested

    async def work(self) -> None:
        self._entered_at = trio.current_time()
        self.site.publish(self.publish_start)  # so that it comes before the events from inside it
        await super().work()

    async def _enter_tool(self, input: Any, context: ToolContext[Any]) -> Any:
        if isinstance(self.tool.execute, SubAgentBody):
            return await self.tool.execute.run(self, input)
        self._nested = NestedCalls(self.site.inside(self.record), self.record, _run_nested_call)
        self._has_left = False
        try:
            return await self._nested.enter(functools.partial(super()._enter_tool, input, context))
        finally:
            self._is_pausing = self._nested.is_suspended
            self._nested, self._has_left = None, True

    def _change_state(self, fn: Callable[[], Any]) -> None:
        # A `finally` that a pause runs will run again, when the tool really leaves that block.
        if self._closed or not self.site.is_live or (self._nested and self._nested.is_suspended):
            return
        # The next entry skips as many changes as are counted, so count only those that it will
        # make on its way back here: not a callback's, nor those of cleanup.
        is_replayed = self.signal.live and not self._has_left and not self._is_cleaning_up()
        if not is_replayed or self._state_changes >= self._before.state_changes:
            super()._change_state(fn)
        if is_replayed:
            self._state_changes += 1
            self._write_advance()

    def _is_cleaning_up(self) -> bool:
        """A cancelled tool goes forward as usual until it meets its cancellation."""
        return self.signal.cause is not None and (self.signal.observed or bool(sys.exception()))

    def _keep_progress(self, value: Any) -> None:
        if self._is_pausing or (self._nested and self._nested.is_suspended):
            return
        if self._progress_to_skip:
            self._progress_to_skip -= 1
        else:
            super()._keep_progress(value)

    def _write_advance(self) -> None:
        state_changes = max(self._state_changes, self._before.state_changes)
        advance = j.CallAdvanced(self.record.call.id, state_changes, self._progress_count)
        if advance != (self.record.advanced or self._before):
            self.site.publish(self.site.parts.state.flush)  # so that both are saved, or neither
            self.site.write(advance)

    async def finish(self) -> Conclusion:
        worked = trio.current_time() - self._entered_at
        conclusion = await super().finish()
        entry, control = conclusion.entry, self.site.parts.control
        if entry is None or not self.site.is_live:
            return conclusion
        if isinstance(entry, j.CallEnded) and entry.outcome == "completed":
            return conclusion
        self._write_advance()
        if isinstance(entry, j.CallWaits):
            count = self._progress_count - self._before.progress_count
            new = self.seen.progress[-count:] if count else ()
            return attrs.evolve(conclusion, entry=replace(entry, worked=worked, progress=new))

        if isinstance(conclusion.interruption, KeyboardInterrupt | SystemExit):
            control.note_outer_cancellation()
        interruption = conclusion.interruption
        undoes = tree.owes_undos(self.record) and not _asks_to_keep_calls(entry, conclusion.cause)
        if undoes and not control.undoes:
            entry = replace(entry, told=False)  # it stays open, to be entered again
        elif undoes:
            self.site.parts.state.flush()
            self.site.write(j.UndoBegan(entry.call_id, entry))
            interruption = await _undo(FoundCall(self.site, self.record, self.tool)) or interruption
            if _needs_undos(self.record):  # the store failed, so the next owner goes on with them
                return attrs.evolve(conclusion, entry=None)
        if conclusion.failures and (report := tree.report_on(self.record)):
            failure = conclusion.failures[0]
            failure.args = (tree.followed_by(str(failure), report),)
        entry = tree.with_report(entry, self.record)
        return attrs.evolve(conclusion, entry=entry, interruption=interruption)


def _asks_to_keep_calls(entry: j.CallEnded, cause: Exception | None) -> bool:
    return entry.error_kind == "tool_error" and isinstance(cause, ToolError) and not cause.undo


# Undoing


async def undo_and_end(found: FoundCall) -> None:
    """Do the undos of a call that is not at work, and journal the ending that was chosen for it."""
    interruption, record = await _undo(found), found.record
    if record.undoing is not None and not _needs_undos(record):
        found.site.write(tree.with_report(record.undoing, record))
        found.site.writer.save_soon()
    if interruption is not None:
        raise interruption
    await trio.lowlevel.checkpoint_if_cancelled()


def _needs_undos(record: CallRecord) -> bool:
    return any(map(tree.needs_undo, tree.descendants(tree.calls_inside(record))))


async def _undo(outer: FoundCall) -> BaseException | None:
    """Undo the calls inside `outer`, unless the store fails. Returns any Ctrl-C that came."""
    interruption: BaseException | None = None
    # Shielded, because a cancellation is the commonest reason to undo. The search, each undo and
    # each commit has a deadline of its own.
    with trio.CancelScope(shield=True):
        while _needs_undos(outer.record):
            try:
                await outer.site.save()
                owed = await _find_owed(outer)
                for found in sorted(owed, key=lambda each: each.record.end_order, reverse=True):
                    await _undo_call(found)
                    await found.site.save()
            except AgentError:  # the store's, which has failed the run already
                break
            except (KeyboardInterrupt, SystemExit) as error:
                interruption = error
    return interruption


async def _find_owed(outer: FoundCall) -> list[FoundCall]:
    owed = []
    for found in await calls_within(
        outer, lambda call: tree.needs_undo(call) or _needs_undos(call)
    ):
        owed += [found] if tree.needs_undo(found.record) else []
        owed += await _find_owed(found) if _needs_undos(found.record) else []
    return owed


class _UndoCall(Call):
    async def _prepare(self) -> None:
        """An undo is shielded, so it queues for no limiter, not even that of tools' threads."""
        self.timeout = self.seen.timeout = self.cleanup_timeout


async def _undo_call(found: FoundCall) -> None:
    """An undo is a call too, kept inside the call that it reverses."""
    record, site = found.record, found.site.inside(found.record)
    name = tool_id(f"undo_{record.call.name}")
    if UNDO not in record.calls:
        site.write(j.CallRequested(ToolCall(UNDO, name, record.call.arguments), site.now()))
    assert record.ended is not None
    tool, result = found.tool, copy_json(record.ended.result)

    def undo(input: Any, context: ToolContext[Any]) -> Any:
        if tool is None or tool.undo is None:
            raise LookupError(f"the tool {record.call.name!r}, or its undo, no longer exists")
        return tool.undo(input, result, context)

    undo_tool = Tool(
        id=name,
        execute=Body(undo, tool is None or tool.undo is None or is_async(tool.undo), True),
        cleanup_timeout=tool.cleanup_timeout if tool else _SEARCH_SECONDS,
        output_schema=lambda _value: None,
        idempotent=True,
    )

    async def attempt() -> None:
        call = _UndoCall(site, record.calls[UNDO], undo_tool, _input_of(found))
        call.middleware = ()  # a policy that allowed the call must not stand in the way of its undo
        await run_turn([call])

    try:
        await attempt()
    except KeyboardInterrupt:  # no shield keeps that out, and an undo is safe to try once more
        if not record.calls[UNDO].closed:
            await attempt()
        raise
    if (ended := record.calls[UNDO].ended) is not None and ended.outcome != "completed":
        logger.error("could not undo call %s: %s", found.site.shown(record.call).id, ended.error)


def _input_of(found: FoundCall) -> Any:
    """The call's input. If it no longer validates, its arguments are better than nothing."""
    checked = check_as_started(found.record, found.tool, found.site.role.agent.limits)
    return checked.input if checked.mistake is None else found.record.call.input


# Finding the tools of calls that are not at work


async def calls_of_steps(
    parts: RunParts, indexes: Iterable[int], wanted: Wanted
) -> list[FoundCall]:
    found, settings = [], StepSettings(parts)
    for index in indexes:
        step = parts.record.steps[index]
        if records := list(filter(wanted, step.calls.values())):
            tools, site = (
                (await settings.of_step(index)).tools,
                parts.site(index, parts.role(step.agent_id)),
            )
            found += [FoundCall(site, each, tools.get(each.call.name)) for each in records]
    return found


async def calls_within(outer: FoundCall, wanted: Wanted) -> list[FoundCall]:
    """The `wanted` calls that the durable call `outer`, or its sub-agent, has made."""
    site, record, tool = outer.site, outer.record, outer.tool
    usable = tool is not None and can_enter_again(record, tool)
    if record.child is not None:
        body = tool.execute if tool is not None and usable else None
        if isinstance(body, SubAgentBody):
            parts = body.parts_of(site, record)
            with trio.move_on_after(_SEARCH_SECONDS):
                try:
                    return await calls_of_steps(parts, range(len(record.child.steps)), wanted)
                except Exception:
                    logger.exception("could not find the tools of agent %r", body.agent_id)
        inside = site.inside(record, j.Nested)
        return [FoundCall(inside, each, None) for each in filter(wanted, tree.calls_inside(record))]

    records, known = list(filter(wanted, tree.calls_inside(record))), site.parts.nested_tools
    if tool is not None and usable and not all(each in known for each in records):
        await _recall(outer, tool)
    return [FoundCall(site.inside(record), each, known.get(each)) for each in records]


async def _recall(outer: FoundCall, tool: Tool) -> None:
    """Enter a durable tool only to see which tools it asks for. No call starts."""
    call = DurableCall(outer.site.silenced(), outer.record, tool, _input_of(outer))
    call.middleware = ()
    seconds = outer.record.worked + _SEARCH_SECONDS  # a timeout counts the earlier entries too
    call.tool = attrs.evolve(tool, timeout=seconds, limiter=None, on_error="return-to-model")
    await run_turn([call])
