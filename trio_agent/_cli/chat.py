"""`trio-agent chat` and `trio-agent resume`: running an agent, and asking the user about pauses."""

import argparse
import contextlib
import time
import uuid
from typing import Any

import attrs

from trio_agent import (
    Agent,
    AgentError,
    ModelClient,
    Run,
    RunOptions,
    SchemaValidationError,
    Store,
    Stream,
)
from trio_agent.stores import open_store

from .decisions import Decisions, ask_decisions, parse_json, refuse_answer, show_pause
from .opening import client_for, stored_run
from .runs import summarise
from .terminal import INTERRUPTED, CommandError, Style, Terminal, complain
from .timeline import Timeline


@attrs.define
class Session:
    """A conversation with one agent. `run` is its latest run, however that ended."""

    agent: Agent[Any]
    client: ModelClient
    store: Store | None
    terminal: Terminal
    by: str | None = None
    run: Run[Any] | None = None
    _conversation: str = attrs.Factory(lambda: f"chat_{uuid.uuid4().hex}")
    _timeline: Timeline = attrs.Factory(lambda self: Timeline(self.terminal), takes_self=True)

    async def say(self, text: str) -> None:
        """Start a run with the user's message, or queue it for a durable call that is open."""
        if self.run is not None and _is_inside_durable_call(self.run):
            await self.go_on(Decisions(human_input=text))
            return
        options: RunOptions = {"store": self.store, "state": self.run.state if self.run else None}
        if self.store is not None:
            options["conversation"] = self._conversation
        elif self.run is not None:
            options["history"] = self.run.messages
        self._timeline = Timeline(self.terminal)
        await self._follow(self.agent.stream(text, client=self.client, **options))

    async def go_on(self, decisions: Decisions) -> None:
        """Continue the latest run."""
        assert self.run is not None
        options = decisions.options() | {"store": self.store, "by": self.by}
        await self._follow(self.agent.continue_stream(self.run, client=self.client, **options))

    async def settle(self) -> bool:
        """Ask about each pause until the run needs nothing more from the user.

        Returns false at Ctrl-C. Raises `EOFError` if the input ends at a question.
        """
        deliveries = self.store is None  # without a store, only the user can supply them
        while self.run is not None and (pause := self.run.pause) is not None:
            if not pause.needs_person and not (deliveries and pause.pending_tool_calls):
                break
            try:
                decisions = ask_decisions(pause, self.terminal, deliveries=deliveries)
            except KeyboardInterrupt:
                return False
            try:
                await self.go_on(decisions)
            except SchemaValidationError as error:
                if error.has_run:  # the answer was accepted, and the run failed later
                    raise
                refuse_answer(str(error), self.terminal)
        return True

    async def _follow(self, opening: contextlib.AbstractAsyncContextManager[Stream[Any]]) -> None:
        try:
            self.run = await self._timeline.follow(opening)
        except AgentError as error:
            if error.has_run:
                self.run = error.run
            raise


def _is_inside_durable_call(run: Run[Any]) -> bool:
    """Whether a new run would abandon a durable call, and leave its effects standing."""
    if run.pause is None:
        return False
    nested = any("/" in each.call.id for each in run.pause.pending_tool_calls)
    return nested or run.status == "waiting"


async def chat(args: argparse.Namespace, terminal: Terminal) -> int:
    async with contextlib.AsyncExitStack() as stack:
        client = await stack.enter_async_context(client_for(args))
        store = await stack.enter_async_context(open_store(args.store)) if args.store else None
        session, failed = Session(args.agent, client, store, terminal), False
        if terminal.interactive:
            terminal.line((Style.BOLD, args.agent.id), f" on {args.model}")
            terminal.line((Style.DIM, "Ctrl-C cancels a turn. Ctrl-D leaves."))
            terminal.line()
        while (text := _next_message(terminal)) is not None:
            try:
                await _take_turn(session, text)
            except AgentError as error:
                complain(str(error))
                failed = True
            terminal.line()
    return int(failed and not terminal.interactive)


def _next_message(terminal: Terminal) -> str | None:
    warned = not terminal.interactive
    while True:
        try:
            text = terminal.ask("you> ")
        except EOFError:
            return None
        except KeyboardInterrupt:
            # One Ctrl-C too many, meant for a turn that had just ended, must not end the chat.
            if warned:
                raise
            warned = True
            terminal.line((Style.DIM, "To leave, press Ctrl-C again, or Ctrl-D."))
        else:
            if text.strip():
                return None if text.strip() in ("/exit", "/quit") else text


async def _take_turn(session: Session, text: str) -> None:
    if text.strip() != "/continue":
        await session.say(text)
    elif session.run is None or session.run.status == "completed":
        session.terminal.line((Style.DIM, "There is no unfinished turn."))
    elif session.run.pause is None or not session.run.pause.needs_person:
        await session.go_on(Decisions())
    try:
        settled = await session.settle()
    except EOFError:
        assert session.run is not None
        kept = f"; run {session.run.id} waits in the store" if session.store else ""
        raise CommandError(f"the input ended at a question, so nothing was decided{kept}") from None
    if not settled or (session.run and session.run.status == "cancelled"):
        session.terminal.line(
            (Style.YELLOW, "Cancelled. "),
            (Style.DIM, "The conversation is kept; /continue takes up this turn again."),
        )
    elif session.run is not None and session.run.status == "waiting":
        show_pause(session.run, session.terminal)
        session.terminal.line(
            (Style.DIM, f"Run {session.run.id} is waiting. Type /continue once it is due.")
        )


async def resume(args: argparse.Namespace, terminal: Terminal) -> int:
    decisions = Decisions(
        approvals=args.approve,
        rejections=dict.fromkeys(args.reject, args.reason),
        edits=_values("--edit", args.edit),
        tool_outputs=_values("--result", args.result),
        reruns=args.rerun,
        human_input=args.message,
    )
    if args.reason is not None and not args.reject:
        raise CommandError("--reason goes with --reject")
    async with open_store(args.store, create=False) as store:
        run: Run[Any] = await args.agent.restore(await stored_run(store, args.run))
        if args.accept:
            decisions.approvals = [*decisions.approvals, _only_review(run)]
        stored = await store.read(run.id)
        cancel_requested = stored is not None and stored.cancel_request is not None
        delivered = {each.name for each in stored.deliveries} if stored else set()
        async with client_for(args) as client:
            session = Session(args.agent, client, store, terminal, args.by, run)
            if decisions != Decisions() or cancel_requested or _can_go_on(run, delivered):
                await session.go_on(decisions)
            elif not terminal.interactive:
                raise CommandError(
                    f"run {run.id} waits for a decision, and none was given: see `trio-agent show`"
                )
            with contextlib.suppress(EOFError):
                if terminal.interactive and not await session.settle():
                    return INTERRUPTED
    run = session.run or run
    if not terminal.interactive or run.status == "waiting":
        show_pause(run, terminal)
    terminal.line()
    terminal.line((Style.BOLD, run.id), ": ", summarise(run))
    return INTERRUPTED if run.status == "cancelled" and not cancel_requested else 0


def _only_review(run: Run[Any]) -> str:
    """The id of the reply that `--accept` stands for."""
    ids = [review.id for review in run.pause.reviews] if run.pause else []
    if not ids:
        raise CommandError(f"run {run.id} has no reply under review, so --accept does not apply")
    if len(ids) > 1:
        raise CommandError(f"several replies are under review: use --approve with each of {ids}")
    return ids[0]


def _can_go_on(run: Run[Any], delivered: set[str]) -> bool:
    """Whether the run can be continued without a decision."""
    if run.pause is None or not run.pause.needs_person:
        return True
    waits = [each for each in run.pause.pending_tool_calls if each.kind == "delivery"]
    is_due = run.wake_at is not None and run.wake_at <= time.time()
    return is_due or any(each.input["name"] in delivered for each in waits)


def _values(option: str, pairs: list[list[str]]) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for call_id, text in pairs:
        if call_id in values:
            raise CommandError(f"there are two decisions for call {call_id!r}")
        try:
            values[call_id] = parse_json(text)
        except ValueError as error:
            raise CommandError(f"{option} {call_id}: {error}") from None
    return values
