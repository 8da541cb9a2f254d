"""The events that answer one request: from a run in this process, or from the store."""

from collections.abc import Awaitable, Callable, Sequence
from typing import Any

import trio

from trio_agent import DeltaEvent, Run, RunEndedEvent, ToolArgumentsDeltaEvent
from trio_agent.stores import follow_run

from ._encoder import Encoder
from ._narrator import Narrator
from ._request import ChatRequest, Refusal
from ._runs import Live, Runs, logger
from ._setup import Settings
from ._threads import Thread
from ._transcript import Line, own_lines, was_cut_off

Teller = Callable[["Report"], Awaitable[None]]

_DELTAS = (DeltaEvent, ToolArgumentsDeltaEvent)
_STATE_INTERVAL = 0.25  # seconds between looks at the state of a run that is at work


class Report:
    def __init__(
        self, settings: Settings, runs: Runs, request: ChatRequest, encoder: Encoder
    ) -> None:
        self._settings = settings
        self._runs = runs
        self._request = request
        self._encoder = encoder
        self._narrator = Narrator(encoder, settings.reveal)
        self._reveals_state = "state" in settings.reveal
        self._state_sent: Any = None

    async def run(self, teller: Teller) -> None:
        self._encoder.open()
        try:
            await teller(self)
        except Exception:
            logger.exception("could not report on a thread")
            self._encoder.fail("server_error", "The server failed. Reconnect to catch up.")

    async def refuse(self, refusal: Refusal) -> None:
        self._encoder.fail(refusal.code, str(refusal))

    async def follow_live(self, live: Live, catch_up: bool) -> None:
        self._resume_from(live.before, catch_up)
        outbox, tell = self._encoder.outbox, self._narrator.tell
        async with trio.open_nursery() as nursery:
            if self._reveals_state:
                nursery.start_soon(self._watch_state, live)
            async for event in live.stream.events(nested=True):
                if outbox.is_full():
                    await outbox.wait_for_room()
                tell(event)
                if isinstance(event, _DELTAS):
                    continue
                if isinstance(event, RunEndedEvent) and not event.path:
                    run = event.run
                    break
                if self._reveals_state:
                    self._send_state(live.stream.state)
            nursery.cancel_scope.cancel()
        await live.done.wait()  # or the client's next request could find the thread busy
        if live.unsaved is not None:
            self._encoder.fail("store_failed", "The run could not be saved. Reconnect to catch up.")
        else:
            self._finish(run)

    async def follow_stored(self, thread: Thread) -> None:
        if (run := thread.last) is None:
            self._encoder.finish(None, ())
            return
        self._resume_from(thread.current.lines, catch_up=True)
        if was_cut_off(run):
            run = await self._follow_elsewhere(run, thread.current.lines)
        if run.status == "running":
            self._encoder.fail("run_orphaned", "The run lost its server. Reconnect.")
        else:
            self._finish(run)

    async def _follow_elsewhere(self, run: Run[Any], lines: Sequence[Line]) -> Run[Any]:
        """Pass on each message that another process saves, until the run ends or is orphaned."""
        told = {line.id for line in lines}
        async for update in follow_run(self._settings.store, run.id):
            run = update.run
            for line in own_lines(run):
                if line.id in told:
                    self._narrator.answer(line.results)
                elif line.is_shown and not line.is_users:
                    told.add(line.id)
                    self._narrator.restate([line])
            self._send_state(run.state)
            if update.orphaned:
                break
        return run

    def _resume_from(self, lines: Sequence[Line], catch_up: bool) -> None:
        missing = self._encoder.catch_up([x for x in lines if x.is_shown]) if catch_up else ()
        ids = {line.id for line in missing}
        self._narrator.assume(line for line in lines if line.id not in ids)
        self._narrator.restate(missing)

    async def _watch_state(self, live: Live) -> None:
        while True:
            await trio.sleep(_STATE_INTERVAL)
            self._send_state(live.stream.state)

    def _send_state(self, state: Any) -> None:
        if self._reveals_state and state is not None and state != self._state_sent:
            self._state_sent = state
            self._encoder.state(state)

    def _finish(self, run: Run[Any]) -> None:
        self._runs.mark_seen(run.id)
        self._send_state(run.state)
        if run.status == "failed":
            error = run.error if "errors" in self._settings.reveal else None
            self._encoder.fail("run_failed", error or "The run failed.")
        else:
            self._encoder.finish(run, self._settings.questions(self._request, run))
