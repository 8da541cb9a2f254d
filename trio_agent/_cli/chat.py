"""`trio-agent chat` and `trio-agent resume`: running an agent, and asking the user about pauses."""

import argparse
import contextlib
import uuid
from collections.abc import AsyncIterator, Callable
from typing import Any

import attrs
import trio

from trio_agent import (
    Agent,
    AgentError,
    Message,
    ModelClient,
    Run,
    RunConflictError,
    RunOptions,
    SchemaValidationError,
    Store,
    Stream,
    Usage,
    current_timestamp,
)
from trio_agent.stores import open_store
from trio_agent.toolsets import Workspace

from .coding import coding_agent, default_store, open_toolsets, with_toolsets
from .decisions import Decisions, ask_decisions, parse_json, refuse_answer, show_pause
from .opening import client_for, stored_run
from .runs import describe_usage, summarise
from .terminal import INTERRUPTED, CommandError, Style, Terminal, complain
from .timeline import Timeline

_LEASE = 10  # the most seconds that --resume waits after a chat was killed


@attrs.define
class Session:
    """A conversation with one agent. `run` is its latest run, however that ended."""

    agent: Agent[Any]
    client: ModelClient
    store: Store | None
    terminal: Terminal
    by: str | None = None
    run: Run[Any] | None = None
    workspace: Workspace | None = None
    view: Callable[[Terminal], Timeline] = Timeline
    conversation: str = attrs.Factory(lambda: f"chat_{uuid.uuid4().hex}")
    _timeline: Timeline = attrs.Factory(lambda self: self.view(self.terminal), takes_self=True)
    _usage_by_run: dict[str, Usage] = attrs.Factory(dict)
    _unsent_allowances: list[Message] = attrs.Factory(list)

    @property
    def usage(self) -> Usage:
        """What the whole conversation has used."""
        return sum(self._usage_by_run.values(), Usage())

    @property
    def _metadata(self) -> dict[str, Any]:
        return {"workspace": str(self.workspace.folder)} if self.workspace else {}

    async def load(self, conversation: str | None) -> None:
        """Take up a stored conversation of this agent and folder. By default, the latest."""
        assert self.store is not None
        rows = await self.store.list(
            agent_id=self.agent.id, metadata=self._metadata, conversation=conversation, limit=1
        )
        if not rows or rows[0].conversation is None:
            name = f" {conversation!r}" if conversation else ""
            place = f" in {self.workspace.folder}" if self.workspace else ""
            raise CommandError(f"there is no conversation{name} of {self.agent.id!r}{place}")
        self.conversation = rows[0].conversation
        await _wait_until_free(self.store, rows[0].id, self.terminal)
        runs = await self.store.load_conversation(self.conversation)
        self._usage_by_run = {run.id: run.usage for run in runs}
        self.run = await self.agent.restore(runs[-1])
        _show_recap(self.run, self.terminal)

    async def say(self, text: str) -> None:
        """Start a run with the user's message, or queue it for a durable call that is open."""
        if self.run is not None and _is_inside_durable_call(self.run):
            await self.go_on(Decisions(human_input=text))
            return
        options: RunOptions = {"store": self.store, "state": self.run.state if self.run else None}
        if self.store is not None:
            options["conversation"] = self.conversation
            options["metadata"] = self._metadata
        elif self.run is not None:
            options["history"] = self.run.messages
        self._timeline = self.view(self.terminal)
        await self._follow(self.agent.stream(text, client=self.client, **options))

    async def go_on(self, decisions: Decisions) -> None:
        """Continue the latest run."""
        assert self.run is not None
        self._unsent_allowances += decisions.allowances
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
                decisions = await ask_decisions(
                    pause, self.terminal, deliveries=deliveries, workspace=self.workspace
                )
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
            self.run = await self._timeline.follow(self._with_allowances(opening))
        except AgentError as error:
            if error.has_run:
                self.run = error.run
            raise
        finally:
            if self.run is not None:
                self._usage_by_run[self.run.id] = self.run.usage

    @contextlib.asynccontextmanager
    async def _with_allowances(
        self, opening: contextlib.AbstractAsyncContextManager[Stream[Any]]
    ) -> AsyncIterator[Stream[Any]]:
        """Send the new allowances. As `human_input`, they would skip the queued calls."""
        async with opening as stream:
            with contextlib.suppress(RunConflictError):  # it has ended, so they go to the next
                while self._unsent_allowances:
                    stream.send(self._unsent_allowances[0])
                    del self._unsent_allowances[0]
            yield stream


async def _wait_until_free(store: Store, run_id: str, terminal: Terminal) -> None:
    """A chat that was killed holds its run until its lease has lapsed."""
    with trio.move_on_after(store.lease + 1):
        while (stored := await store.read(run_id, 2**31)) is not None and stored.held:
            if terminal.is_screen:
                terminal.line((Style.DIM, "Checking that the other chat has ended…"), passing=True)
            await trio.sleep(0.2)
        return
    raise CommandError("that conversation is at work in another process")


def _show_recap(run: Run[Any], terminal: Terminal) -> None:
    """Remind the user of the last thing that they asked for, and of how far it got."""
    if asked := next((each.text for each in run.new_messages if each.role == "user"), None):
        terminal.line((Style.DIM, "Earlier, you said:"))
        terminal.block(asked, "  ", Style.DIM)
    if run.text:
        terminal.line((Style.DIM, "The last reply was:"))
        terminal.block(run.text, "  ", Style.DIM)
    if run.status not in ("completed", "waiting_for_human"):
        terminal.line((Style.YELLOW, "That turn did not finish. "), "/continue takes it up again.")
    if run.status != "waiting_for_human":
        terminal.line()


def _is_inside_durable_call(run: Run[Any]) -> bool:
    """Whether a new run would abandon a durable call, and leave its effects standing."""
    if run.pause is None:
        return False
    nested = any("/" in each.call.id for each in run.pause.pending_tool_calls)
    return nested or run.status == "waiting"


async def chat(args: argparse.Namespace, terminal: Terminal) -> int:
    _check_arguments(args)
    async with contextlib.AsyncExitStack() as stack:
        session = await _open_session(args, terminal, stack)
        if terminal.interactive:
            place = f" in {session.workspace.folder}" if session.workspace else ""
            terminal.line((Style.BOLD, session.agent.id), f" on {args.model}{place}")
            if session.workspace is not None and not args.sandbox:
                terminal.line(
                    (Style.DIM, "Commands run with your account's rights: see --sandbox.")
                )
            terminal.line((Style.DIM, "Ctrl-C cancels a turn. Ctrl-D leaves."))
            terminal.line()
        if args.resume is not None:
            await session.load(args.resume or None)
        try:
            failed = await _converse(session)
        finally:
            if session.run is not None and session.store is not None and terminal.interactive:
                terminal.line((Style.DIM, f"To come back, add --resume {session.conversation}"))
    return int(failed and not terminal.interactive)


def _check_arguments(args: argparse.Namespace) -> None:
    if args.workspace is None and (args.sandbox or args.pass_env):
        raise CommandError("--sandbox and --pass-env go with --workspace")
    if args.readable and not args.sandbox:
        raise CommandError("--readable goes with --sandbox")
    if args.resume is not None and not args.store and args.workspace is None:
        raise CommandError("--resume needs the --store that the conversation is in")
    if args.history_tokens is not None and (args.target or args.history_tokens < 1):
        raise CommandError("--history-tokens takes a positive number, and no MODULE:AGENT")


async def _open_session(
    args: argparse.Namespace, terminal: Terminal, stack: contextlib.AsyncExitStack
) -> Session:
    client = await stack.enter_async_context(client_for(args))
    view: Callable[[Terminal], Timeline] = Timeline
    if args.workspace is not None or args.mcp is not None:
        try:
            from .coding_view import CodingView
            from .editor import Editor
        except ImportError:
            raise CommandError("this needs an extra: pip install 'trio-agent[workspace]'") from None
        view = CodingView
        terminal.editor = Editor() if terminal.interactive and terminal.is_screen else None
    toolsets = await open_toolsets(args, stack)
    workspace = next((each for each in toolsets if isinstance(each, Workspace)), None)
    agent = args.agent if args.target else coding_agent(args.history_tokens or 100_000)
    url = args.store or (workspace and default_store())
    store = await stack.enter_async_context(open_store(url, _LEASE)) if url else None
    agent = with_toolsets(agent, toolsets)
    return Session(agent, client, store, terminal, workspace=workspace, view=view)


async def _converse(session: Session) -> bool:
    """Take turns until the user leaves. Returns whether any of them failed."""
    failed, terminal = False, session.terminal
    was_asking = session.run is not None and session.run.status == "waiting_for_human"
    text = "/continue" if was_asking else await _next_message(terminal)
    while text is not None:
        try:
            await _take_turn(session, text)
        except AgentError as error:
            complain(str(error))
            failed = True
        if session.view is not Timeline and (usage := session.usage).total_tokens:
            terminal.line((Style.DIM, f"So far: {', '.join(describe_usage(usage))}"))
        terminal.line()
        text = await _next_message(terminal)
    return failed


async def _next_message(terminal: Terminal) -> str | None:
    warned = not terminal.interactive
    while True:
        try:
            text = await terminal.ask("you> ", is_message=True)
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
            (Style.DIM, "Say what to do instead, or /continue to take up this turn again."),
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
    is_due = run.wake_at is not None and run.wake_at <= current_timestamp()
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
