"""Replays a saved run on today's agent.

The saved journal is copied into a new one, entry by entry. So every result, decision and message
is the saved one, and no tool can run. Just before each reply is copied, today's agent builds its
request from the journal so far, and that request is compared with the saved one.
"""

import contextlib
import difflib
import hashlib
import json
import warnings
from collections.abc import Sequence
from typing import Any, TypeVar, Unpack

import attrs
import trio
from msgspec import UNSET
from msgspec.structs import replace

from .._core import journal as j
from .._core.errors import ContextWindowError, ModelError
from .._core.jsontext import encode, shorten
from .._core.messages import Message
from .._core.model import ModelRequest, ModelResponse, Usage
from .._core.record import Record
from .._core.requests import stored_settings
from .._core.run import Run, Snapshot, snapshot_of
from .._core.steps import view_side_request, view_step
from .._engine.agent import Agent
from .._engine.answer import read_answer
from .._engine.arguments import check_call
from .._engine.inbox import Inbox
from .._engine.keywords import AgentOptions
from .._engine.options import OPTIONS, Options
from .._engine.overrides import override
from .._engine.parts import Role, RunParts
from .._engine.plan import SubAgentBody
from .._engine.request import Question, ask
from .._engine.settings import StepSettings
from .._engine.start import Environment
from .._schema.schema import Invalid
from .._schema.values import to_json
from .._tools.checks import check_options, check_type
from .._tools.definition import Tool
from .scripted import ScriptedClient

T = TypeVar("T")


async def replay(
    agent: Agent[T], run: Run[Any], *, deps: Any = None, **options: Unpack[AgentOptions]
) -> Run[T]:
    """Run today's `agent` on the replies and results of a saved run, with no model and no tool.

    Each request is built again and compared with the saved one, as are those of sub-agents made
    with `as_tool`. A run that did not keep its requests has none to compare, and gets a warning.
    Cancelling this changes nothing.

    Args:
        agent: The agent as it is now.
        run: From a store, or from the text of `run.to_json(requests=True)`.
        deps: Live objects for the agent's callbacks.
        **options: The options that the run was given and that could not be saved, such as `tools`.

    Returns:
        A new run that belongs to no store, with the output as today's agent types it.

    Raises:
        AssertionError: A request differs, and the message shows how. Or today's agent would stop
            sooner, or would refuse a call or an answer that was accepted.
        ValueError: The run is another agent's, or one of its options has not been given again.
    """
    __tracebackhide__ = True
    check_type("agent", agent, Agent, "an Agent")
    check_type("run", run, Run, "a Run")
    check_options(options, OPTIONS)
    if run.agent_id != agent.id:
        raise ValueError(f"run {run.id} belongs to agent {run.agent_id!r}, not {agent.id!r}")
    await trio.lowlevel.checkpoint()
    return await _Replay(agent, snapshot_of(run).record, deps, options).run()


class _Differs(BaseException):
    """Not an `Exception`, so that the engine and the application's middleware let it through."""


@attrs.frozen
class _Start:
    """The parts of a record that a request adds to before its reply, as the request found them."""

    notes: dict[str, Any]
    usage: Usage
    lead_up: int  # how many of its entries are from earlier requests, which got no reply


@attrs.define
class _Continuation:
    """What is known about one agent since it last began or was continued."""

    replies: int = 0
    scratch: dict[Any, Any] = attrs.Factory(dict)
    start: _Start | None = None  # of the request under way, once that has written something
    was_sent_message: bool = False  # since the last reply


@attrs.frozen
class _SavedReply:
    request: list[str]
    response: ModelResponse


class _Replay:
    def __init__(self, agent: Options, saved: Record, deps: Any, options: Any) -> None:
        self._first = agent
        self._options = options
        self._agent = override(agent, options, saved.began).agent
        self._saved = saved
        self._environment = Environment(client=ScriptedClient(), deps=deps)
        self._record = Record(saved.began, saved.inherited)
        self._continuations: dict[tuple[str, ...], _Continuation] = {(): _Continuation()}
        self._output: Any = UNSET
        self._lacks_requests = False

    async def run(self) -> Run[Any]:
        __tracebackhide__ = True
        for entry in self._saved.journal[1:]:
            try:
                self._record.apply(await self._check(entry, ()))
            except _Differs as difference:
                text = f"the replay of run {self._saved.began.run_id} differs {difference}"
                raise AssertionError(shorten(text, 10_000)) from None
        if self._lacks_requests:
            warnings.warn(
                "this run did not keep its requests, so replay cannot see a change of instructions "
                "or tools: save it with to_json(requests=True)",
                stacklevel=3,
            )
        return Run(Snapshot(self._record), self._output)

    async def _check(self, entry: j.Entry, path: tuple[str, ...]) -> j.Entry:
        """Check one entry of the agent at the end of `path`, and return today's form of it."""
        if isinstance(entry, j.Nested):
            return replace(entry, entry=await self._check(entry.entry, (*path, entry.call_id)))
        if isinstance(entry, j.Began | j.Resumed):
            self._continuations[path] = _Continuation()
            if not path:
                self._agent = override(self._first, self._options, entry).agent
            return entry
        entry = await self._check_against_agent(entry, path)
        self._follow(entry, path)
        return entry

    def _follow(self, entry: j.Entry, path: tuple[str, ...]) -> None:
        """Keep track of where each request begins. `entry` has not been applied yet."""
        current, record = self._continuations[path], _record_at(self._record, path)
        assert record is not None
        match entry:
            case j.Noted() | j.Spent() | j.RequestFailed():
                if current.start is None:
                    current.start = _Start(dict(record.notes), record.usage, len(record.lead_up))
            case j.InputGiven(queued=False) if current.start is not None:
                # Notes that come before a run's input are its conversation's.
                current.start = attrs.evolve(current.start, notes=dict(record.notes))
            case j.InputGiven():
                pass  # it can come at any time
            case j.InputTaken():
                current.start = None
                current.was_sent_message |= any(not q.message.from_library for q in record.queued)
            case j.Replied():
                current.start, current.was_sent_message = None, False
                current.replies += 1
            case _:
                current.start = None

    async def _check_against_agent(self, entry: j.Entry, path: tuple[str, ...]) -> j.Entry:
        if isinstance(entry, j.InputTaken) and self._continuations[path].start is not None:
            await self._repeat_interrupted_request(path)
        if not isinstance(entry, j.Replied | j.CallStarted | j.CallEnded | j.Ended):
            return entry
        is_reply = isinstance(entry, j.Replied)
        parts = await (self._parts_to_ask(path) if is_reply else self._parts_at(self._record, path))
        if parts is None:
            return entry
        inside = f" of the sub-agent in call {'/'.join(path)}" if path else ""
        where = f"at step {len(parts.record.steps) - (not is_reply)}{inside}"
        if isinstance(entry, j.Replied):
            await self._check_request(parts, entry, path, where)
        elif isinstance(entry, j.Ended):
            return await self._check_answer(parts, entry, path, where) if entry.answered else entry
        elif (tool := await _tool_of(parts, entry.call_id)) is not None:
            if isinstance(entry, j.CallEnded):
                shows_result = entry.outcome == "completed"
                return replace(entry, max_chars=tool.max_result_chars) if shows_result else entry
            call = parts.record.steps[-1].calls[entry.call_id].call
            if mistake := check_call(call, tool, parts.agent.limits).mistake:
                raise _Differs(f"{where}: today's agent refuses call {call.id!r}: {mistake}")
        return entry

    async def _parts_at(self, record: Record, path: tuple[str, ...]) -> RunParts | None:
        """The parts of the agent at `path`, or `None` if only a tool's code could find it."""
        parts = self._environment.parts(self._agent, record)
        for call_id in path:
            tool, step = await _tool_of(parts, call_id), parts.record.steps[-1]
            if tool is None or not isinstance(tool.execute, SubAgentBody):
                return None
            site = parts.site(len(parts.record.steps) - 1, parts.role(step.agent_id))
            parts = tool.execute.parts_of(site, step.calls[call_id])
        return parts

    async def _parts_to_ask(self, path: tuple[str, ...]) -> RunParts | None:
        """Parts with the record as the request found it. Today's hooks write to a copy."""
        parts = await self._parts_at(self._record.copy(), path)
        if parts is not None and (start := self._continuations[path].start) is not None:
            parts.record.notes, parts.record.spent = dict(start.notes), [start.usage]
        return parts

    async def _check_request(
        self, parts: RunParts, reply: j.Replied, path: tuple[str, ...], where: str
    ) -> None:
        current = self._continuations[path]
        reason = "max_steps" if current.replies == parts.agent.max_steps else None
        # A message that interrupts is answered whatever the stop conditions say, and the journal
        # does not tell it from any other.
        if current.replies and not current.was_sent_message:
            reason = reason or await parts.budget.stop_reason()
        if reason:
            raise _Differs(f"{where}: today's agent would have stopped already ({reason})")

        saved, index = _record_at(self._saved, path), len(parts.record.steps)
        if saved is None or index >= len(saved.steps) or saved.steps[index].reply is not reply:
            return  # a sub-agent's first try, which a rerun has replaced
        if (expected := view_step(saved, index).request) is None:
            self._lacks_requests = True
            return
        await self._ask(parts, current, _SavedReply(_as_lines(expected), reply.response), where)

    async def _repeat_interrupted_request(self, path: tuple[str, ...]) -> None:
        """Take a request as far as it went, which leaves the history hook's `scratch` as it was."""
        if (parts := await self._parts_to_ask(path)) is not None:
            with contextlib.suppress(_Differs):
                await self._ask(parts, self._continuations[path], None, "")

    async def _ask(
        self, parts: RunParts, current: _Continuation, reply: _SavedReply | None, where: str
    ) -> None:
        record, role = parts.record, parts.role(parts.record.active_agent_id)
        lead_up = record.lead_up[current.start.lead_up :] if current.start else ()
        model = _SavedModel(lead_up, reply, where)
        # The saved reply has been through the output guardrails already.
        middleware = (*role.hooks.model_middleware, model.answer)
        hooks = attrs.evolve(role.hooks, model_middleware=middleware, output_guardrails=())
        settings = await StepSettings(parts).of_next_step(())
        question = Question(Role(role.agent, hooks), settings, ())
        try:
            await ask(parts, question, Inbox(parts), current.scratch)
        except ModelError:
            if model.difference is None:
                raise
            raise _Differs(model.difference) from None

    async def _check_answer(
        self, parts: RunParts, ended: j.Ended, path: tuple[str, ...], where: str
    ) -> j.Ended:
        step = parts.record.steps[-1]
        answer = await read_answer(parts, parts.role(step.agent_id).agent)
        if answer.mistake is not None:
            raise _Differs(f"{where}: today's agent refuses the answer: {answer.mistake}")
        if path:
            return ended
        self._output = answer.output
        try:
            is_text = answer.output is step.reply.response.text
            return replace(ended, output=UNSET if is_text else to_json(answer.output))
        except Invalid:
            return replace(ended, output=UNSET)


def _record_at(record: Record | None, path: tuple[str, ...]) -> Record | None:
    for call_id in path:
        steps = reversed(record.steps) if record else ()
        record = next((s.calls[call_id].child for s in steps if call_id in s.calls), None)
    return record


async def _tool_of(parts: RunParts, call_id: str) -> Tool | None:
    steps = parts.record.steps
    if call_id not in steps[-1].calls:  # the undo of an earlier step's call
        return None
    tools = (await StepSettings(parts).of_step(len(steps) - 1)).tools
    return tools.get(steps[-1].calls[call_id].call.name)


class _SavedModel:
    """The innermost model middleware of one request. It never calls a client."""

    def __init__(
        self, lead_up: Sequence[j.RequestFailed | j.Spent], reply: _SavedReply | None, where: str
    ) -> None:
        self.difference: str | None = None
        self._where = where
        errors = [each.error for each in lead_up if isinstance(each, j.RequestFailed)]
        self._failures = [error for error in errors if error != "cancelled"]
        self._sides = [view_side_request(each) for each in lead_up if isinstance(each, j.Spent)]
        self._reply = reply

    async def answer(self, request: ModelRequest, _sink: Any, _call_next: Any) -> ModelResponse:
        lines = _as_lines(request)
        if self._reply is not None and lines == self._reply.request:
            return self._reply.response
        # One that was made beside parallel guardrails was not saved, so it fits any request.
        sides = [_as_lines(side.request) if side.request else lines for side in self._sides]
        if lines in sides:
            side = self._sides.pop(sides.index(lines))
            return ModelResponse(side.text, usage=side.usage, finish_reason="stop")
        main = [] if self._reply is None else self._reply.request
        nearest = max([main, *sides], key=lambda saved: len({*saved} & {*lines}))
        diff = difflib.unified_diff(nearest, lines, "saved", "today", lineterm="")
        self.difference = f"in the request {self._where}:\n" + "\n".join(diff)
        raise self._next_failure()

    def _next_failure(self) -> BaseException:
        """Only the last attempt's request is saved. A failure leads on to a fallback model, or to
        a shorter history, and so to that request."""
        if not self._failures:
            return _Differs(self.difference)
        # The failures before an overflow may only have been retried, and an overflow leads to both.
        overflows = any(error.startswith("ContextWindow") for error in self._failures)
        return (ContextWindowError if overflows else ModelError)(self._failures.pop(0))


def _as_lines(request: ModelRequest) -> list[str]:
    """Everything that the model is sent, in a form for comparing and for reading."""
    lines = []
    for name, value in stored_settings(request).items():
        lines += _field(name, value)
    for tool in request.tools:
        lines += _field(f"tool {tool.id}", tool.description)
        lines += _field(f"tool {tool.id} parameters", tool.parameters)
    for message in request.messages:
        lines += _message_lines(message)
    return lines


def _message_lines(message: Message) -> Sequence[str]:
    name = " ".join(filter(None, (message.role, message.tool_call_id, "error" * message.is_error)))
    lines = _field(name, message.text)
    for call in message.tool_calls:
        lines += _field(f"{name} calls {call.name} ({call.id})", call.arguments)
    for attachment in message.attachments:
        digest = hashlib.sha256(encode(attachment)).hexdigest()[:16]
        lines += _field(f"{name} attaches", f"{type(attachment).__name__} {digest}")
    return lines


def _field(name: str, value: Any) -> list[str]:
    text = value if isinstance(value, str) else json.dumps(to_json(value), indent=1, sort_keys=True)
    first, *rest = text.split("\n")
    return [f"{name}: {first}", *(f"    {line}" for line in rest)]
