"""Turns an app's settings and a caller into the agent and the arguments of one run."""

from collections.abc import Mapping
from contextlib import AbstractAsyncContextManager
from typing import Any

import attrs
import msgspec

from trio_agent import Agent, Handoff, Message, ModelClient, Run, Store, Stream

from ._caller import Caller
from ._frontend import Claim, Page, with_page
from ._questions import Question, questions
from ._request import ChatRequest

_FOR_NEW_RUNS = ("metadata", "keep_agent")


@attrs.frozen(kw_only=True)
class Settings:
    """The arguments of `create_app` that shape a run."""

    agent: Agent[Any]
    client: ModelClient
    store: Store
    reveal: frozenset[str]
    frontend_tools: bool
    frontend_context: bool
    shared_state: bool

    def page(self, request: ChatRequest | None, run: Run[Any] | None) -> Page:
        """What the request offers. When `run` is continued, it keeps the tools that it had."""
        posted = Page()
        if request is not None and (self.frontend_tools or self.frontend_context):
            posted = Page.read(
                request.tools if self.frontend_tools else None,
                request.context if self.frontend_context else None,
            )
        if run is None or "page" not in (metadata := run.metadata):
            return posted
        saved = Page.read(**metadata["page"])
        return Page((*saved.tools, *posted.tools), posted.context or saved.context)

    def questions(self, request: ChatRequest | None, run: Run[Any] | None) -> list[Question]:
        """What `run` waits for from people. Only the app's own agent has the page's tools."""
        if run is None or run.pause is None:
            return []
        has_page = run.steps[-1].agent_id == self.agent.id
        return questions(run, [each.name for each in self.page(request, run).tools if has_page])

    def posted_state(self, request: ChatRequest, caller: Caller) -> Any:
        """The page's state, or the caller's in its place. `None` leaves the thread's as it is."""
        if not self.shared_state or request.state in (None, {}):  # clients post `{}` for none
            return None
        return request.state if caller.state is None else caller.state

    def is_guarded(self, caller: Caller) -> bool:
        """Whether the agent, or one that may take over, has guardrails for the user's text."""
        names = ("input_guardrails", "parallel_guardrails")
        team = [self.agent, *_agents_in(caller.options.get("handoffs", ()))]
        for agent in team:
            if any(getattr(agent, name) for name in names):
                return True
            team += [new for new in _agents_in(agent.handoffs) if all(new.id != x.id for x in team)]
        return any(caller.options.get(name) for name in names)


def _agents_in(handoffs: Any) -> list[Agent[Any]]:
    given = handoffs() if callable(handoffs) else handoffs
    return [each.agent if isinstance(each, Handoff) else each for each in given]


@attrs.frozen
class Setup:
    """Opens the streams of one run, for one caller."""

    settings: Settings
    caller: Caller
    page: Page
    claim: Claim | None = None

    def begin(
        self, message: Message | None, metadata: Mapping[str, Any], **arguments: Any
    ) -> AbstractAsyncContextManager[Stream[Any]]:
        caller, (agent, options) = self.caller, self._prepare()
        notes = {
            "needs_caller": bool(caller.deps is not None or caller.client or caller.options),
            "page": msgspec.to_builtins(self.page),
        }
        given = options.pop("metadata", None) or {}
        metadata = {**given, **metadata, **{name: v for name, v in notes.items() if v}}
        return agent.stream(message, metadata=metadata, **options, **arguments)

    def resume(self, run: Run[Any], **arguments: Any) -> AbstractAsyncContextManager[Stream[Any]]:
        agent, options = self._prepare()
        options = {name: v for name, v in options.items() if name not in _FOR_NEW_RUNS}
        return agent.continue_stream(run, **options, **arguments)

    def _prepare(self) -> tuple[Agent[Any], dict[str, Any]]:
        # The app's own additions go into a copy of the agent. As options of the run, they would
        # have to be given again by whoever continues it, even outside the app.
        settings, caller, changes = self.settings, self.caller, dict[str, Any]()
        agent, options = settings.agent, dict(caller.options)
        if self.page.tools or self.page.context:
            tools = with_page(options.get("tools", agent.tools), self.page, self.claim)
            (options if "tools" in options else changes)["tools"] = tools
        client = settings.client if caller.client is None else caller.client
        options |= {"client": client, "deps": caller.deps, "store": settings.store}
        return attrs.evolve(agent, **changes) if changes else agent, options
