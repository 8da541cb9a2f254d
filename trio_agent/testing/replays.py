"""Replays a saved run on today's agent.

The saved journal is copied into a new one, entry by entry. So every result, decision and message
is the saved one, and no tool can run. Just before each reply is copied, today's agent builds its
request from the journal so far, and that request is compared with the saved one.
"""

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
from .._core.model import ModelRequest, ModelResponse
from .._core.record import Record
from .._core.requests import stored_settings
from .._core.run import Run, Snapshot, snapshot_of
from .._core.steps import Step, view_step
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


class _Replay:
    def __init__(self, agent: Options, saved: Record, deps: Any, options: Any) -> None:
        self._first = agent
        self._options = options
        self._agent = override(agent, options, saved.began).agent
        self._saved = saved
        self._environment = Environment(client=ScriptedClient(), deps=deps)
        self._record = Record(saved.began, saved.inherited)
        self._scratch: dict[tuple[str, ...], dict[Any, Any]] = {}
        self._asked: dict[tuple[str, ...], int] = {}  # requests since each agent last began
        self._output: Any = UNSET
        self._lacks_requests = False

    async def run(self) -> Run[Any]:
        __tracebackhide__ = True
        # What a request leaves in the journal before its reply. Today's hooks start without it.
        lead_up: list[j.Entry] = []
        has_new_notes = False
        for entry in self._saved.journal[1:]:
            if isinstance(entry, j.Noted | j.Replied):
                has_new_notes = isinstance(entry, j.Noted)
            elif isinstance(entry, j.InputTaken) and has_new_notes:
                # An interrupted request is not built again, so the hook must read what that noted.
                self._scratch.pop((), None)
            if isinstance(j.innermost(entry), j.Noted | j.Spent | j.RequestFailed):
                lead_up.append(entry)
                continue
            try:
                entry = await self._check(entry, ())
            except _Differs as difference:
                text = f"the replay of run {self._saved.began.run_id} differs {difference}"
                raise AssertionError(shorten(text, 10_000)) from None
            for each in (*lead_up, entry):
                self._record.apply(each)
            lead_up = []
        for each in lead_up:
            self._record.apply(each)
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
        if isinstance(entry, j.Resumed):
            self._asked.pop(path, None)
            self._scratch.pop(path, None)  # as in the run, where it lasted for one continuation
            if not path:
                self._agent = override(self._first, self._options, entry).agent
        if not isinstance(entry, j.Replied | j.CallStarted | j.CallEnded | j.Ended):
            return entry
        # What today's hooks write while they build a request goes to a copy, and is not kept.
        record = self._record.copy() if isinstance(entry, j.Replied) else self._record
        if (parts := await self._parts_at(record, path)) is None:
            return entry
        inside = f" of the sub-agent in call {'/'.join(path)}" if path else ""
        where = f"at step {len(parts.record.steps) - (not isinstance(entry, j.Replied))}{inside}"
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

    async def _check_request(
        self, parts: RunParts, reply: j.Replied, path: tuple[str, ...], where: str
    ) -> None:
        asked = self._asked.get(path, 0)
        self._asked[path] = asked + 1
        reason = "max_steps" if asked == parts.agent.max_steps else None
        if asked and (reason := reason or await parts.budget.stop_reason()):
            raise _Differs(f"{where}: today's agent would have stopped already ({reason})")

        saved: Record | None = self._saved
        for call_id in path:
            steps = saved.steps if saved else ()
            saved = next((s.calls[call_id].child for s in steps if call_id in s.calls), None)
        index = len(parts.record.steps)
        if saved is None or index >= len(saved.steps) or saved.steps[index].reply is not reply:
            return  # a sub-agent's first try, which a rerun has replaced
        step, role = view_step(saved, index), parts.role(parts.record.active_agent_id)
        expected = step.request
        if expected is None:
            self._lacks_requests = True
            return
        model = _SavedModel(step, expected, reply.response, where)
        # The saved reply has been through the output guardrails already.
        middleware = (*role.hooks.model_middleware, model.answer)
        hooks = attrs.evolve(role.hooks, model_middleware=middleware, output_guardrails=())
        settings = await StepSettings(parts).of_next_step(())
        question = Question(Role(role.agent, hooks), settings, ())
        try:
            await ask(parts, question, Inbox(parts), self._scratch.setdefault(path, {}))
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


async def _tool_of(parts: RunParts, call_id: str) -> Tool | None:
    steps = parts.record.steps
    if call_id not in steps[-1].calls:  # the undo of an earlier step's call
        return None
    tools = (await StepSettings(parts).of_step(len(steps) - 1)).tools
    return tools.get(steps[-1].calls[call_id].call.name)


class _SavedModel:
    """The innermost model middleware of one step. It never calls a client."""

    def __init__(
        self, step: Step, request: ModelRequest, response: ModelResponse, where: str
    ) -> None:
        self.difference: str | None = None
        self._where = where
        self._failures = list(step.failed_attempts)
        self._sides = [each for each in step.side_requests if each.request is not None]
        self._request = _as_lines(request)
        self._response = response

    async def answer(self, request: ModelRequest, _sink: Any, _call_next: Any) -> ModelResponse:
        lines = _as_lines(request)
        if lines == self._request:
            return self._response
        sides = [_as_lines(side.request) for side in self._sides if side.request]
        if lines in sides:
            side = self._sides.pop(sides.index(lines))
            return ModelResponse(side.text, usage=side.usage, finish_reason="stop")
        nearest = max([self._request, *sides], key=lambda saved: len({*saved} & {*lines}))
        diff = difflib.unified_diff(nearest, lines, "saved", "today", lineterm="")
        self.difference = f"in the request {self._where}:\n" + "\n".join(diff)
        raise self._next_failure()

    def _next_failure(self) -> BaseException:
        """Only the last attempt's request is saved. A failure leads on to a fallback model, or to
        a shorter history, and so to that request."""
        if not self._failures:
            return _Differs(self.difference)
        error = self._failures.pop(0).error
        return (ContextWindowError if error.startswith("ContextWindow") else ModelError)(error)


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
