"""`eager_tools`: starts read-only calls while their reply is still arriving.

This is the ordinary turn, opened early. Until the reply is journalled, what its calls write and
report is held back, so that it can be thrown away if the request fails.
"""

import math
from collections.abc import Callable, Iterable

import attrs
import trio

from .._core.errors import AgentError
from .._core.messages import ToolCall
from .._core.record import CallRecord
from .arguments import check_call
from .call import Call
from .parts import Site
from .plan import may_need_approval
from .settings import Settings
from .turn import run_turn


class EarlyCalls:
    def __init__(self, site: Site, settings: Settings) -> None:
        self.begun: dict[str, Call] = {}
        self._site = site
        self._settings = settings
        self._held: list[Callable[[], None]] = []
        self._send, self._receive = trio.open_memory_channel[Call](math.inf)
        self._scope = trio.CancelScope()
        self._accepting = True
        self._confirmed = False

    @trio.lowlevel.enable_ki_protection
    async def run(self) -> None:
        """Run the calls that are offered, and then those given to `finish_with`."""
        try:
            with self._scope:
                await run_turn(self._receive, self._site.role.agent.tool_concurrency)
        except AgentError:
            if self._confirmed:
                raise
        finally:
            if not self._confirmed:
                self._site.parts.state.discard_changes()

    def offer(self, tool_call: ToolCall) -> None:
        """Start a call if that is safe. Once a call cannot start early, later calls wait too."""
        site, record, agent = self._site, self._site.parts.record, self._site.role.agent
        tool = self._settings.tools.get(tool_call.name)
        accepting, self._accepting = self._accepting, False
        if (
            not accepting
            or tool is None
            or not (tool.read_only and callable(tool.execute) and not tool.durable)
            or may_need_approval(site, tool)
            or not record.has_input  # a parallel guardrail is still at work
            or len(self.begun) == agent.limits.max_calls_per_turn
            or not tool_call.id
            or tool_call.id in record.call_ids
            or tool_call.id in self.begun
        ):
            return
        checked = check_call(tool_call, tool, agent.limits, repair=agent.repair_arguments)
        if checked.mistake is None:
            held = attrs.evolve(site, divert=self._held.append)
            call = self.begun[tool_call.id] = Call(
                held, CallRecord(checked.call), tool, checked.input
            )
            self._accepting = True
            self._send.send_nowait(call)

    def confirm(self) -> bool:
        """Publish what was held, if the journalled reply begins with the calls that were begun."""
        begun = [call.record.call for call in self.begun.values()]
        journalled = [call.call for call in self._site.parts.record.open_calls()]
        if not begun or self._scope.cancel_called or begun != journalled[: len(begun)]:
            self.discard()
            return False
        self._confirmed, self._accepting = True, False
        for call in self.begun.values():
            call.site = self._site
        for action in self._held:
            action()
        self._held.clear()
        return True

    def finish_with(self, calls: Iterable[Call]) -> None:
        with self._send:
            for call in calls:
                self._send.send_nowait(call)

    def discard(self) -> None:
        self._accepting = False
        self._scope.cancel()
