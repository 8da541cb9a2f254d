"""Turns a run's events and stored messages into calls of an `Encoder`.

It keeps what both protocols need: everything that is opened is closed, and each call that a browser
is shown gets one result.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import attrs

import trio_agent as ta
from trio_agent import Run, Step, ToolCall, ToolResult

from ._encoder import Channel, Encoder, Result, SubAgent
from ._transcript import Line, final_results, reply_id


@attrs.define
class _Draft:
    """A call whose arguments are still arriving."""

    name: str
    reply_id: str
    pieces: list[str] = attrs.Factory(list)


@attrs.define
class _Speaker:
    """What is open for the agent, or for one of its sub-agents."""

    by: SubAgent | None = None
    prefix: str = ""  # makes the ids of a sub-agent's calls unique
    channel: Channel | None = None
    text_id: str = ""
    step_id: str = ""
    drafts: dict[str, _Draft] = attrs.Factory(dict)
    call_ids: set[str] = attrs.Factory(set)
    unanswered: dict[str, str] = attrs.Factory(dict)  # the id of each open call's reply

    def outer_call(self, id: str) -> str:
        """The model's own call, for the id of that call or of one inside it."""
        if id in self.call_ids:
            return id
        inside = (each for each in self.unanswered if id.startswith(f"{each}/"))
        return next(inside, id.partition("/")[0])


class Narrator:
    def __init__(self, encoder: Encoder, reveal: frozenset[str]) -> None:
        self._encoder = encoder
        self._reveal = reveal
        self._root = _Speaker()
        self._speakers = {"": self._root}  # by path
        self._sub_agent_ids: set[str] = set()

    # Stored messages

    def assume(self, lines: Iterable[Line]) -> None:
        """Note the calls in `lines`, which the browser has been shown already."""
        for line in lines:
            if line.message.role == "assistant":
                answered = {result.tool_call_id for result in line.results}
                calls = line.message.tool_calls if line.is_shown else ()
                self._root.call_ids.update(call.id for call in calls)
                self._root.unanswered = {c.id: line.id for c in calls if c.id not in answered}

    def restate(self, lines: Sequence[Line]) -> None:
        """Tell stored replies as if they were being written now."""
        root = self._root
        for line in lines:
            self._enter_step(root, line.id)
            if line.message.text:
                self._write(root, "text", line.id, line.message.text)
            for call in line.message.tool_calls:
                self._announce(root, call, line.id)
            self._end_text(root)
            self.answer(line.results)

    def answer(self, results: Iterable[ToolResult]) -> None:
        for result in results:
            self._answer(self._root, result)

    # Events

    def tell(self, event: ta.Event) -> None:
        speaker = self._speakers.get(event.path) or self._add_sub_agent(event)
        if isinstance(event, ta.TextDeltaEvent):
            if speaker.channel == "text":
                self._encoder.add_text(speaker.text_id, event.delta)
            else:
                self._write(speaker, "text", self._step_of(speaker, event), event.delta)
        elif isinstance(event, ta.ToolEvent):
            self._tell_of_call(speaker, event)
        elif isinstance(event, ta.StepEvent):
            self._tell_of_step(speaker, event)
        elif isinstance(event, ta.RunEndedEvent):
            self._end(event.path, event.run)

    def _tell_of_step(self, speaker: _Speaker, event: ta.StepEvent) -> None:
        match event:
            case ta.ReasoningDeltaEvent() if "reasoning" in self._reveal:
                id = f"{self._step_of(speaker, event)}:reasoning:{event.seq}"
                self._write(speaker, "reasoning", id, event.delta)
            case ta.ToolArgumentsDeltaEvent():
                self._add_arguments(speaker, event)
            case ta.ItemEvent(item=ta.ToolCallItem(call=call)):
                self._announce(speaker, call, self._step_of(speaker, event))
            case ta.ModelFailedEvent():
                self._end_text(speaker)
                self._drop_drafts(speaker)
            case ta.StepCompletedEvent():
                self._settle(speaker, event.step, None)
            case ta.StepCancelledEvent() | ta.StepFailedEvent():
                self._end_text(speaker)

    def _tell_of_call(self, speaker: _Speaker, event: ta.ToolEvent) -> None:
        id, name = event.tool_call_id, event.tool_name
        if isinstance(event, ta.ToolStartedEvent) and id in speaker.drafts:
            self._announce(speaker, event.call, speaker.drafts[id].reply_id)
        outer = speaker.outer_call(id)
        about = {"toolCallId": speaker.prefix + outer, "toolName": name}
        if isinstance(event, ta.ToolPreliminaryResultEvent):
            if speaker is self._root:  # a sub-agent's progress is its parent call's too
                content = about | {"value": event.result}
                self._encoder.activity("progress", f"{event.run_id}:progress:{id}", content)
        elif outer != id:
            # A durable tool chose this call's input, so that and its result stay on the server.
            status = "running" if isinstance(event, ta.ToolStartedEvent) else "completed"
            content = about | {"status": getattr(event, "outcome", status)}
            self._encoder.activity("step", f"{event.run_id}:step:{id}", content)
        elif isinstance(event, ta.ToolCompletedEvent | ta.ToolFailedEvent):
            if speaker is not self._root and id not in speaker.call_ids:  # made before a pause
                speaker.unanswered[id] = reply_id(event.run_id, event.step_index)
            if isinstance(event, ta.ToolCompletedEvent):
                self._answer(speaker, ToolResult(id, name, "completed", event.result))
            else:
                self._answer(speaker, ToolResult(id, name, event.outcome, error=event.error))

    def _step_of(self, speaker: _Speaker, event: ta.StepEvent) -> str:
        return self._enter_step(speaker, reply_id(event.run_id, event.step_index))

    def _enter_step(self, speaker: _Speaker, id: str) -> str:
        if speaker.step_id != id:
            self._end_text(speaker)
            speaker.step_id = id
            if speaker is self._root:
                self._encoder.start_step()
        return id

    def _settle(self, speaker: _Speaker, step: Step, run: Run[Any] | None) -> None:
        """Calls that were rejected, invalid or cancelled have had no event with their result."""
        self._end_text(speaker)
        for call in step.tool_calls:
            if call.id in speaker.drafts:
                self._announce(speaker, call, speaker.drafts[call.id].reply_id)
        self._drop_drafts(speaker)
        for result in final_results(step, run):
            self._answer(speaker, result)

    # Text

    def _write(self, speaker: _Speaker, channel: Channel, id: str, delta: str) -> None:
        if speaker.channel != channel:
            self._end_text(speaker)
            speaker.channel, speaker.text_id = channel, id
            self._encoder.start_text(channel, id, speaker.by)
        self._encoder.add_text(speaker.text_id, delta)

    def _end_text(self, speaker: _Speaker) -> None:
        if speaker.channel is not None:
            self._encoder.end_text(speaker.channel, speaker.text_id, speaker.by)
            speaker.channel = None

    # Calls

    def _add_arguments(self, speaker: _Speaker, event: ta.ToolArgumentsDeltaEvent) -> None:
        id, name = event.tool_call_id, event.tool_name
        if (draft := speaker.drafts.get(id)) is None:
            if not id or not name or id in speaker.call_ids:
                return  # the engine will give this call another id, and it is shown then
            draft = speaker.drafts[id] = _Draft(name, self._step_of(speaker, event))
            self._end_text(speaker)
            self._encoder.start_call(speaker.prefix + id, name, draft.reply_id, speaker.by)
        draft.pieces.append(event.delta)
        self._encoder.add_arguments(speaker.prefix + id, event.delta)

    def _announce(self, speaker: _Speaker, call: ToolCall, reply: str) -> None:
        """Show a call in its final form."""
        if call.id in speaker.unanswered:
            return
        self._end_text(speaker)
        speaker.call_ids.add(call.id)
        speaker.unanswered[call.id] = reply
        shown, encoder = attrs.evolve(call, id=speaker.prefix + call.id), self._encoder
        if (draft := speaker.drafts.pop(call.id, None)) is not None:
            streamed = ToolCall(shown.id, draft.name, "".join(draft.pieces))
            if _say_the_same(streamed, shown):
                encoder.end_call(shown, speaker.by)
                return
            encoder.end_call(streamed, speaker.by)  # starting it again replaces its arguments
        encoder.start_call(shown.id, shown.name, reply, speaker.by)
        encoder.add_arguments(shown.id, shown.arguments or "{}")
        encoder.end_call(shown, speaker.by)

    def _drop_drafts(self, speaker: _Speaker) -> None:
        """End the calls of a reply that was never completed."""
        drafts, speaker.drafts = speaker.drafts, {}
        for id, draft in drafts.items():
            call = ToolCall(speaker.prefix + id, draft.name, "".join(draft.pieces))
            self._encoder.end_call(call, speaker.by)
            speaker.unanswered[id] = draft.reply_id
            self._answer(speaker, ToolResult(id, draft.name, "cancelled"))

    def _answer(self, speaker: _Speaker, result: ToolResult) -> None:
        if (reply := speaker.unanswered.pop(result.tool_call_id, None)) is not None:
            shown = Result.of(result, reply, self._reveal)
            shown = attrs.evolve(shown, call_id=speaker.prefix + shown.call_id)
            self._encoder.result(shown, speaker.by)

    # Sub-agents

    def _add_sub_agent(self, event: ta.Event) -> _Speaker:
        around = (each for each in self._speakers.values() if event.path.startswith(each.prefix))
        parent = max(around, key=lambda each: len(each.prefix))
        call_id = parent.prefix + parent.outer_call(event.path.removeprefix(parent.prefix))
        id = event.run_id
        while id in self._sub_agent_ids:  # it was entered again, and an id can be used only once
            id += "+"
        self._sub_agent_ids.add(id)
        agent = SubAgent(id, event.agent_id, call_id, parent.by)
        self._encoder.start_sub_agent(agent)
        speaker = self._speakers[event.path] = _Speaker(agent, f"{event.path}/")
        return speaker

    def _end(self, path: str, run: Run[Any]) -> None:
        speaker = self._speakers[path]
        self._end_text(speaker)
        if run.steps:
            self._settle(speaker, run.steps[-1], run)
        self._drop_drafts(speaker)
        if speaker.by is not None:
            self._encoder.end_sub_agent(speaker.by, run.status)
            del self._speakers[path]


def _say_the_same(one: ToolCall, other: ToolCall) -> bool:
    try:
        return one == other or (one.name == other.name and one.input == other.input)
    except ValueError:
        return False
