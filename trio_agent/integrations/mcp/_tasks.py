"""Calling a tool that its server runs only as a task. The SDK has the types, but no client."""

import contextlib
import dataclasses
import itertools
from collections.abc import Awaitable, Callable
from typing import Any

import pydantic
import trio
from mcp import ClientSession, types

from ._requests import OpenRequest

_CANCEL_TIMEOUT = 2
_SHORTEST_POLL, _DEFAULT_POLL, _LONGEST_POLL = 0.05, 1, 10  # seconds
_ANY_RESULT = pydantic.RootModel[dict[str, Any]]


def needs_task(tool: types.Tool) -> bool:
    return tool.execution is not None and tool.execution.task_support == "required"


async def call_as_task(
    message: Any, call_next: Callable[[Any], Awaitable[dict[str, Any]]], request: OpenRequest
) -> dict[str, Any]:
    """Send a `tools/call` message as a task, and return the task's result.

    Changes of status are reported as progress. If this is cancelled, so is the task.
    """
    created = await call_next(dataclasses.replace(message, params={**message.params, "task": {}}))
    if "task" not in created:  # the server ran it as an ordinary call after all
        return created
    task = types.Task.model_validate(created["task"])
    session: ClientSession = message.context
    numbers, reported = itertools.count(1), None
    try:
        while task.status == "working":
            if task.status_message not in (None, reported):
                request.report_progress(next(numbers), None, reported := task.status_message)
            interval = _DEFAULT_POLL if task.poll_interval is None else task.poll_interval / 1000
            await trio.sleep(min(max(interval, _SHORTEST_POLL), _LONGEST_POLL))
            get = types.GetTaskRequest(params=types.GetTaskRequestParams(task_id=task.task_id))
            task = await session.send_request(get, types.GetTaskResult)
        # This waits for the task to end. If it needs input, the server asks meanwhile.
        params = types.GetTaskPayloadRequestParams(task_id=task.task_id)
        result = await session.send_request(types.GetTaskPayloadRequest(params=params), _ANY_RESULT)
        return result.root
    except BaseException:
        cancel = types.CancelTaskRequest(params=types.CancelTaskRequestParams(task_id=task.task_id))
        # Shielded, because the task would go on working after its call was cancelled.
        with (
            trio.CancelScope(shield=True, relative_deadline=_CANCEL_TIMEOUT),
            contextlib.suppress(Exception),  # it may have ended already
        ):
            await session.send_request(cancel, _ANY_RESULT)
        raise
