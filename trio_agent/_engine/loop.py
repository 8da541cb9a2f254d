"""The loop: step after step, until the record says that the run is over.

A step is a request, a review if there is a reviewer, and then the reply's calls or its answer. What
comes next depends only on the record. So a new run, a continuation and a sub-agent are all the
same here: each takes up the record where it stands.
"""

from collections.abc import Sequence
from typing import Any

import attrs
import trio
from msgspec import UNSET
from msgspec.structs import replace
from trio.lowlevel import checkpoint_if_cancelled

from .._core import events as e, journal as j
from .._core.errors import (
    MaxStepsError,
    ModelError,
    SchemaValidationError,
    Ungrouped,
    describe,
    ungroup,
)
from .._core.history import NOT_RUN
from .._core.internal import internal
from .._core.model import CUT_SHORT, REFUSED
from .._core.pauses import view_pause
from .._core.run import PAUSED, RunStatus
from .._core.steps import view_step
from .answer import Answer, is_answer, read_answer, review
from .arguments import CheckedCall, check_calls
from .durable import plan_calls
from .eager import EarlyCalls
from .failures import add_others
from .inbox import Inbox, remark
from .parts import Role, RunParts, Site
from .plan import mistake_entry, rejection
from .request import Question, ask, publish_reviewed_reply
from .settings import StepSettings
from .turn import run_turn


@internal
class Ending:
    status: j.Ending
    reason: str | None = None
    output: Any = UNSET


class Loop:
    """`previous_status` is that of the run that is continued, or `None` for a new one."""

    def __init__(self, parts: RunParts, inbox: Inbox, previous_status: RunStatus | None) -> None:
        self._parts = parts
        self._record = parts.record
        self._inbox = inbox
        self._previous_status = previous_status
        self._settings = StepSettings(parts)
        self._history_scratch: dict[Any, Any] = {}
        self._given_calls: dict[str, CheckedCall] = {}
        self._requests = self._repairs = 0
        self._stop_reason: str | None = None
        self._between_steps: str | None = None
        self._interrupted = False
        self._step_scope: trio.CancelScope | None = None

    def stop(self, reason: str) -> None:
        """End the run as `stopped` once its step is over."""
        self._stop_reason = self._stop_reason or reason

    def schedule(self, stop_between_steps: str | None, steps_used: int) -> None:
        """Take part of a run that a scheduler continues step by step. See `RunOptions`."""
        self._between_steps, self._requests = stop_between_steps, steps_used

    def run_only(self, checked: CheckedCall) -> None:
        """Run the one call of a step that no model made, and stop."""
        self._given_calls = {checked.call.id: checked}
        self.stop("called")

    def interrupt(self) -> None:
        """Cancel the step, and ask the model next."""
        self._interrupted = True
        if self._step_scope is not None:
            self._step_scope.cancel()

    async def run(self) -> Ending:
        # A continuation first finishes the step that it was left in.
        asking = self._record.phase == "ask" and self._previous_status not in PAUSED
        while True:
            if self._interrupted:
                await self._abandon_step()
                asking = True
            if asking and (reason := self._parts.budget.exhausted_outside()):
                return Ending("stopped", reason)
            ending = None
            if self._parts.publisher.feed is None:  # only a stream can be interrupted
                ending = await self._ending(await self._step(asking), asking)
            else:
                with trio.CancelScope() as self._step_scope:
                    ending = await self._ending(await self._step(asking), asking)
            if ending is not None and not self._interrupted:
                return ending
            asking = True

    async def _step(self, asking: bool) -> Any:
        """Take one step as far as it can go. Returns the run's output, or `UNSET`."""
        parts, record, publisher = self._parts, self._record, self._parts.publisher
        if asking:
            self._count_request()
        index = len(record.steps) - (not asking)
        role = parts.role(record.active_agent_id if asking else record.steps[index].agent_id)
        await checkpoint_if_cancelled()
        publisher.agent_id = role.agent.id
        publisher.set_observers(role.hooks.observers)
        publisher.emit(e.StepStartedEvent, index)
        try:
            site = parts.site(index, role)
            checked = await self._ask(site) if asking else self._given_calls
            step = record.steps[index]
            answer = await self._review(role) if step.needs_review else None
            if step.open_count and not step.needs_review and checked is not None:
                await self._run_calls(site, checked)
            if step.open_count:  # perhaps because a tool saw a cancellation first
                await checkpoint_if_cancelled()
            output = await self._take_answer(role, answer) if record.phase == "answer" else UNSET
        except BaseException as error:
            self._announce_cut_step(index, parts.control.error or ungroup(error))
            raise
        if publisher.active:
            publisher.emit(e.StepCompletedEvent, index, view_step(record, index))
        return output

    def _count_request(self) -> None:
        if self._requests >= self._parts.agent.max_steps:
            raise MaxStepsError(
                f"the run made {self._requests} requests without an answer: raise max_steps, or "
                "continue the run"
            )
        self._requests += 1

    def _announce_cut_step(self, index: int, error: BaseException) -> None:
        if isinstance(error, Exception):
            self._parts.publisher.emit(e.StepFailedEvent, index, describe(error))
        else:
            self._parts.publisher.emit(e.StepCancelledEvent, index)

    # The request

    async def _ask(self, site: Site) -> dict[str, CheckedCall] | None:
        """Journal a reply. Returns its validated calls, or `None` if they have run already."""
        parts, record, role = self._parts, self._record, site.role
        unchecked = await self._inbox.wait_to_ask()
        if record.queued:
            parts.writer.write(j.InputTaken(len(record.queued)))
        settings = await self._settings.of_next_step(unchecked)
        parts.state.flush()
        await parts.writer.save()
        if unchecked and record.has_input:  # the guardrails finished in the meantime
            unchecked = ()
        if not role.agent.eager_tools or role.hooks.reviewers:
            return await self._get_reply(site, Question(role, settings, unchecked))

        early = EarlyCalls(site, settings)
        with Ungrouped():
            async with trio.open_nursery() as nursery:
                nursery.start_soon(early.run)
                checked = await self._get_reply(site, Question(role, settings, unchecked, early))
                if confirmed := early.confirm():
                    rest = [c for c in record.open_calls() if c.call.id not in early.begun]
                    tools, handoffs = settings.tools, settings.handoffs
                    early.finish_with(await plan_calls(site, rest, tools, checked, handoffs))
        return None if confirmed else checked

    async def _get_reply(self, site: Site, question: Question) -> dict[str, CheckedCall]:
        parts, record, agent = self._parts, self._record, site.role.agent
        reply = await ask(parts, question, self._inbox, self._history_scratch)
        response = reply.response
        if not response.tool_calls:
            parts.writer.write(reply)
            parts.publisher.emit_items()
            return {}
        try:
            checked = await check_calls(response, question.settings.tools, agent, record.call_ids)
        except ModelError:
            parts.writer.write(j.Spent(response.usage))
            raise
        if (calls := tuple([each.call for each in checked.values()])) != response.tool_calls:
            reply = replace(reply, response=attrs.evolve(response, tool_calls=calls))

        # The reply and the results of its mistaken calls are written with no await between them.
        parts.writer.write(reply)
        mistakes = []
        for each in checked.values():
            if each.mistake is not None:
                site.write(mistake_entry(each, site.now()))
                mistakes.append(each.mistake)
        if response.finish_reason in REFUSED:
            self._reject_open_calls(f"Not run: the reply ended with {response.finish_reason}.")
        parts.publisher.emit_items()
        self._count_repair(mistakes, agent.max_repairs)
        return checked

    def _count_repair(self, mistakes: Sequence[SchemaValidationError], most: int) -> None:
        """Count a turn with or without mistakes. Too many in a row fail the run."""
        self._repairs = self._repairs + 1 if mistakes else 0
        if self._repairs > most:
            raise add_others(mistakes[0], mistakes[1:])

    # What follows the reply

    async def _review(self, role: Role) -> Answer | None:
        """Returns the reply's answer if that had to be read, so that it is read only once."""
        parts, record = self._parts, self._record
        if record.steps[-1].held is not None:
            return None
        parts.writer.save_soon()
        answer = await read_answer(parts, role.agent) if is_answer(record) else None
        parts.writer.write(await review(parts, role, answer))
        if record.phase != "review":
            publish_reviewed_reply(parts)
        return answer

    async def _run_calls(self, site: Site, checked: dict[str, CheckedCall]) -> None:
        settings, records = await self._settings.of_step(site.step_index), self._record.open_calls()
        if calls := await plan_calls(site, records, settings.tools, checked, settings.handoffs):
            await run_turn(calls, site.role.agent.tool_concurrency)

    async def _take_answer(self, role: Role, answer: Answer | None) -> Any:
        parts = self._parts
        if not is_answer(self._record):
            return UNSET
        answer = answer or await read_answer(parts, role.agent)
        if answer.mistake is None:
            return answer.output
        text = f"{answer.mistake}. Answer again, in the form that was asked for."
        write_remark(parts, text)
        self._count_repair([answer.mistake], role.agent.max_repairs)
        return UNSET

    async def _abandon_step(self) -> None:
        """Close what an interruption left open, so that the model can be asked."""
        parts, record = self._parts, self._record
        self._interrupted = False
        if record.phase == "review":
            parts.writer.write(j.Reviewed(refused=True))
        self._reject_open_calls("The user interrupted.", f"The user interrupted. {NOT_RUN}")
        if record.open_calls():  # these have calls to undo first
            index = len(record.steps) - 1
            await self._run_calls(parts.site(index, parts.role(record.steps[index].agent_id)), {})

    def _reject_open_calls(self, why: str, if_not_started: str | None = None) -> None:
        for call in self._record.open_calls():
            text = why if call.started else if_not_started or why
            self._parts.writer.write(rejection(call, text, self._parts.sources.now()))

    async def _ending(self, output: Any, asked: bool) -> Ending | None:
        """How the run ends after this step, or `None` if it goes on."""
        parts, record, step = self._parts, self._record, self._record.steps[-1]
        pause = view_pause(record) if step.open_count or step.held else None
        answered = output is not UNSET
        was_stopped_here = answered and not asked and self._previous_status == "stopped"
        may_stop = pause is None and not was_stopped_here
        reason = await parts.budget.stop_reason() if may_stop else None
        await parts.publisher.catch_up()
        while self._inbox.busy or self._inbox.error is not None:
            await self._inbox.wait()
            await parts.publisher.catch_up()

        # Nothing waits from here to the run's `Ended`, so no message can be sent in between.
        phase, reason = record.phase, reason or (self._stop_reason if may_stop else None)
        finish_reason = step.reply.response.finish_reason
        if pause is not None:
            return Ending("waiting_for_human" if pause.needs_person else "waiting")
        if phase == "answer" and not answered:
            return Ending("stopped", finish_reason)
        if phase == "answer":
            return Ending("stopped" if reason else "completed", reason, output)
        if phase == "calls":  # a sub-agent has used up a budget
            return Ending("stopped", reason or parts.budget.exhausted())
        if finish_reason in REFUSED and not record.queued:
            reason = reason or finish_reason
        # A stop must not restart the count of mistakes, nor put off a `MaxStepsError`.
        if not reason and not self._repairs and self._requests < parts.agent.max_steps:
            reason = self._between_steps
        return Ending("stopped", reason) if reason else None


def write_remark(parts: RunParts, text: str) -> None:
    parts.writer.write(remark(text, parts.record, parts.sources))


def ask_again_if_cut_short(parts: RunParts, previous_status: RunStatus) -> None:
    """A reply that was cut short needs a message after it before providers will take another."""
    record = parts.record
    if record.phase == "answer" and previous_status not in PAUSED:
        reason = record.steps[-1].reply.response.finish_reason
        if reason in CUT_SHORT:
            write_remark(parts, f"Your last answer was cut short ({reason}). Give all of it again.")
