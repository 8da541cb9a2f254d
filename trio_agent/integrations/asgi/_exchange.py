"""One request: what it means for its thread.

the request has             and the thread is            so it
answers to open questions   paused                       continues the run
a new message               idle                         begins a run
a new message               at work, with a reader       is refused
a new message               at work, with no reader      cancels that run, and begins another
a new message               waiting for a person         is refused in AG-UI; otherwise, as above
a new message               waiting for time or events   is queued for that run
an edit, or "regenerate"    any of those                 does the same on a new branch
nothing new                 cut off, or due              continues the run, and catches up
nothing new                 anything else                catches up
"""

import contextlib
import functools
from collections.abc import Sequence
from typing import Any

import attrs
import trio
from starlette.exceptions import HTTPException

from trio_agent import (
    GuardrailError,
    Message,
    PendingToolCall,
    Run,
    RunConflictError,
    current_timestamp,
)
from trio_agent.stores import follow_run

from ._caller import Caller
from ._frontend import Claim
from ._questions import Decisions, Question, decide
from ._report import Teller
from ._request import ChatRequest, Posted, Refusal, digest, join
from ._runs import Live, Runs, logger
from ._setup import Settings, Setup
from ._threads import Fork, Thread
from ._transcript import HIDDEN, Line, history_lines, was_cut_off

_BUSY = "thread_busy", "This thread has a run at work. Wait for it, or cancel it."
_PENDING = "interrupt_pending", "This thread has open interrupts. Answer them in resume."
_UNKNOWN = "unknown_interrupt", "This thread is not waiting for those answers."

_READER_GRACE = 0.5  # seconds. A client's next request can overtake the news that it hung up.
_MOST_CRASHES = 3


@attrs.define
class Exchange:
    """Acts on one request."""

    settings: Settings
    runs: Runs
    key: str  # names the thread among those of all users
    request: ChatRequest
    caller: Caller
    nursery: trio.Nursery  # these two last as long as the request
    stack: contextlib.ExitStack
    _conflicted: bool = False

    async def act(self) -> Teller:
        """Do what the request asks, and return what reports on it. Raises `HTTPException`."""
        try:
            async with self.runs.lock(self.key):
                with contextlib.suppress(RunConflictError):
                    return await self._choose()
                self._conflicted = True  # another process may have had the same request
                return await self._choose()
        except RunConflictError:
            refusal = Refusal(*_BUSY)
        except Refusal as raised:
            refusal = raised.with_traceback(None)
        return lambda report: report.refuse(refusal)

    async def cancel(self) -> bool:
        """End the thread's run, wherever it is. Returns whether there was one to end."""
        live = self.runs.at_work(self.key)
        if live is not None:  # at once, without waiting for the lock or the store
            live.cancel("cancelled")
            await live.done.wait()
        async with self.runs.lock(self.key):
            thread = await self._read()
            if live is not None and thread.last is not None and thread.last.id != live.run_id:
                return True  # the user has gone on meanwhile
            return await self._end(thread, "cancelled") or live is not None

    async def has_news(self) -> bool:
        """Whether catching up could tell the browser anything about the latest run."""
        last = (await Thread.read(self.settings.store, self.key)).last
        if self.runs.at_work(self.key) is not None:
            return True
        return last is not None and (_is_unfinished(last) or self.runs.is_unseen(last.id))

    async def _read(self) -> Thread:
        """The thread, read again if its run ends here in the meantime."""
        while True:
            await self.runs.save(self.key, self.nursery)
            live = self.runs.at_work(self.key)
            thread = await Thread.read(self.settings.store, self.key)
            if self.runs.at_work(self.key) is live:
                return thread

    async def _choose(self) -> Teller:
        request, thread = self.request, await self._read()
        last, new = thread.last, self._new_messages(thread)
        fork = None
        if new:
            if any(each.has_reserved_id for each in new):
                raise HTTPException(400, "A new or edited message has an id that is reserved.")
            fork = await thread.fork_for(request.messages[: -len(new)], new[-1])
            if await self._is_repeat(thread, fork):
                new, fork = (), None

        asked = [each for each in self.settings.questions(request, last) if not _has_expired(each)]
        decisions = decide(asked, request, self.caller)
        if decisions.decided and (fork is None or decisions.allows_something):
            return await self._answer(thread, asked, decisions, new)
        if new:
            needs_answers = request.uses_interrupts and any(not q.is_frontend for q in asked)
            if needs_answers and not decisions.decided:
                raise Refusal(*_PENDING)
            if fork is None and last is not None and last.pause is not None and not asked:
                return await self._answer(thread, asked, decisions, new)
            return await self._begin(thread, fork, new)
        if (fork := await self._fork_to_regenerate(thread)) is not None:
            return await self._begin(thread, fork, ())
        if request.answers and request.uses_interrupts and last is None:
            raise Refusal(*_UNKNOWN)
        return await self._catch_up(thread)

    # What is new in the request

    def _new_messages(self, thread: Thread) -> Sequence[Posted]:
        unanswered, known = self.request.unanswered, thread.message_ids()
        if not unanswered:
            return ()
        *others, latest = unanswered
        live = self.runs.at_work(self.key)
        if live is not None and live.began_with(latest):  # guardrails put off saving a run
            return ()
        guarded = self.settings.is_guarded(self.caller)
        if latest.id in known and not thread.is_edited(latest, guarded):
            return ()
        known |= thread.tried_ids()
        start = max((n for n, each in enumerate(others, 1) if each.id in known), default=0)
        return unanswered[start:]

    def _run_id(self) -> str:
        latest = self.request.messages[-1]
        return f"run_{digest(self.key, self.request.request_id, latest.id, latest.fingerprint)}"

    async def _is_repeat(self, thread: Thread, fork: Fork | None) -> bool:
        """Whether this very request has begun a run before."""
        run_id = self._run_id()
        if any(run.id == run_id for run in thread.current.runs):
            return True
        return fork is not None and await self.settings.store.load(run_id) is not None

    async def _fork_to_regenerate(self, thread: Thread) -> Fork | None:
        request, last = self.request, thread.last
        if request.regenerate == "no" or not request.unanswered or last is None:
            return None
        # In AG-UI this looks like a retry, and is one if the first answer has not been sent.
        if request.regenerate == "maybe" and (
            self.runs.at_work(self.key) or _is_unfinished(last) or self.runs.is_unseen(last.id)
        ):
            return None
        fork = thread.fork_to_regenerate(request.unanswered[-1].id)
        return None if fork is None or await self._is_repeat(thread, fork) else fork

    # Beginning, continuing and ending runs

    async def _begin(self, thread: Thread, fork: Fork | None, new: Sequence[Posted]) -> Teller:
        request, caller, settings = self.request, self.caller, self.settings
        message, run_id = join(new) if new else None, self._run_id()
        setup = Setup(settings, caller, settings.page(request, None))
        await self._wait_for_readers_to_leave()
        if await self._end(thread, "superseded"):
            thread = await self._read()
            if fork is not None and fork.source.conversation == thread.current.conversation:
                again = None if new else thread.fork_to_regenerate(request.messages[-1].id)
                fork = again or Fork(thread.current, fork.length)

        history: Sequence[Message] = ()
        if fork is not None:
            history = [line.message for line in fork.lines]
        elif thread.last is None and not settings.is_guarded(caller):
            earlier = request.messages[: -len(new)]
            posted = (each.as_message() for each in earlier if not each.has_reserved_id)
            history = [each for each in posted if each.text or each.attachments]
        before = [*(fork.lines if fork else thread.current.lines or history_lines(history))]

        state = settings.posted_state(request, caller) if caller.state is None else caller.state
        metadata = {"user": caller.user, "thread_id": request.thread_id} | thread.metadata_for(fork)
        if message is not None:
            metadata |= {"message_id": new[-1].id, "fingerprint": new[-1].fingerprint}
            before.append(Line(message))
        opening = functools.partial(
            setup.begin,
            message,
            metadata,
            history=history,
            state=await thread.state_at(fork, settings.agent) if state is None else state,
            conversation=thread.conversation_for(fork),
            run_id=run_id,
        )
        live = Live(setup, run_id, before, new[-1] if new else None)
        await self.runs.start(self.key, live, opening, self.nursery)
        return self._follow(live, catch_up=not new)

    async def _answer(
        self, thread: Thread, asked: Sequence[Question], decisions: Decisions, new: Sequence[Posted]
    ) -> Teller:
        assert thread.last is not None
        reviews = {each.target: each for each in asked if each.kind == "review"}
        if new and any(each.call_id is not None for each in reviews.values()):
            raise Refusal("invalid_answer", "Answer the review first, and then send a message.")
        if new:  # the user has moved on, which declines whatever they left open
            decided = decisions.decided
            decisions.rejections |= {q.target: None for q in asked if q.target not in decided}

        # A review's reason is feedback for the model. Any other reason is the user's text too,
        # and only a message passes through the guardrails.
        guarded, reasons = self.settings.is_guarded(self.caller), []
        for id, reason in decisions.rejections.items():
            if reason and (guarded or id in reviews):
                reasons.append(Posted(HIDDEN + digest(thread.last.id, id), "user", reason))
                decisions.rejections[id] = None
        arguments = attrs.asdict(decisions, recurse=False)
        arguments["by"] = self.caller.by or self.caller.user
        if reasons or new:
            arguments["human_input"] = join([*reasons, *new])
        for_page = [
            each.about.call.name
            for each in asked
            if isinstance(each.about, PendingToolCall)
            and each.target in decisions.tool_outputs
            and each.kind not in self.caller.decides
        ]
        claim = Claim(thread.last.steps[-1].index, for_page) if for_page else None
        try:
            live = await self._continue(thread, claim, **arguments)
        except RunConflictError:
            raise
        except (ValueError, GuardrailError) as error:
            # The text may come from one of the application's validators or guardrails.
            logger.warning("refused an answer for run %s: %s", thread.last.id, error)
            text = str(error) if "errors" in self.settings.reveal else "An answer was not accepted."
            raise Refusal("invalid_answer", text) from None
        return self._follow(live, catch_up=False)

    async def _continue(self, thread: Thread, claim: Claim | None = None, **arguments: Any) -> Live:
        """Given the run and not its id, the engine refuses if the run has moved on."""
        run, settings, before = thread.last, self.settings, [*thread.current.lines]
        assert run is not None
        edit = settings.posted_state(self.request, self.caller) if arguments else None
        if edit is not None and edit != run.state:
            arguments["state"] = edit
        setup = Setup(settings, self.caller, settings.page(self.request, run), claim)
        if "human_input" in arguments:
            before.append(Line(arguments["human_input"]))
        live = Live(setup, run.id, before)
        opening = functools.partial(setup.resume, run, **arguments)
        await self.runs.start(self.key, live, opening, self.nursery)
        return live

    async def _wait_for_readers_to_leave(self) -> None:
        live = self.runs.at_work(self.key)
        deadline = trio.current_time() + _READER_GRACE
        while live is not None and live.readers and not live.done.is_set():
            if trio.current_time() >= deadline:
                raise Refusal(*_BUSY)
            await trio.sleep(_READER_GRACE / 20)

    async def _end(self, thread: Thread, reason: str) -> bool:
        """Cancel the thread's run if it is unfinished, and wait for its cleanup and its undos."""
        store, run = self.settings.store, thread.last
        if (live := self.runs.at_work(self.key)) is not None:
            live.cancel(reason)
            await live.done.wait()
            await self._end(await self._read(), reason)  # it may have paused just before
            return True
        # A failed run blocks its conversation only if it still has calls to undo.
        if run is None or not (_is_unfinished(run) or (self._conflicted and run.error)):
            return False
        try:
            await store.cancel(run.id, reason)
        except RunConflictError:
            return True  # it has just ended
        # Its owner sees the request when it next renews its lease. A dead owner's lease lapses.
        with trio.move_on_after(store.lease + store.timeout):
            async for update in follow_run(store, run.id):
                if update.orphaned:
                    break
        thread = await self._read()
        if thread.last is not None and thread.last.id == run.id and _is_unfinished(thread.last):
            await (await self._continue(thread)).done.wait()  # which only undoes its calls
        return True

    # Catching up

    async def _catch_up(self, thread: Thread) -> Teller:
        if (live := self.runs.at_work(self.key)) is not None:
            return self._follow(live, catch_up=True)
        run = thread.last
        if run is not None and (was_cut_off(run) or await self._is_due(run)):
            try:
                if run.crashes >= _MOST_CRASHES and await self._is_orphaned(run):
                    await self._end(thread, "crashed")  # or it would crash this process too
                else:
                    return self._follow(await self._continue(thread), catch_up=True)
            except RunConflictError:
                pass  # another process has it, so follow that
            thread = await self._read()
        return lambda report: report.follow_stored(thread)

    async def _is_due(self, run: Run[Any]) -> bool:
        store = self.settings.store
        return run.pause is not None and bool(
            await store.list(conversation=run.conversation, due_by=current_timestamp())
        )

    async def _is_orphaned(self, run: Run[Any]) -> bool:
        return bool(await self.settings.store.list(conversation=run.conversation, orphaned=True))

    def _follow(self, live: Live, catch_up: bool) -> Teller:
        self.stack.enter_context(live.reading())
        return lambda report: report.follow_live(live, catch_up)


def _is_unfinished(run: Run[Any]) -> bool:
    return run.pause is not None or was_cut_off(run)


def _has_expired(question: Question) -> bool:
    expires_at = question.about.expires_at
    return expires_at is not None and expires_at <= current_timestamp()
