"""The tools for background jobs: commands that outlast their call, and end with the workspace."""

import hashlib

import attrs
import trio

from trio_agent import ToolContext, ToolError

from .output import Output
from .shell import MAX_OUTPUT_CHARS, Shell, describe_exit, with_note

_MAX_RUNNING = 32
_MAX_ENDED = 200
_MAX_WAIT = 600


@attrs.define
class _Job:
    output: Output = attrs.Factory(lambda: Output(MAX_OUTPUT_CHARS))
    scope: trio.CancelScope = attrs.Factory(trio.CancelScope)
    ended: trio.Event = attrs.Factory(trio.Event)
    state: str = "Still running"


class Jobs:
    """A job's id cannot be guessed, so only the conversation that started it can reach it."""

    def __init__(self, shell: Shell, nursery: trio.Nursery) -> None:
        self._shell = shell
        self._nursery = nursery
        self._jobs: dict[str, _Job] = {}

    async def start_job(self, command: str, context: ToolContext) -> str:
        """Start a shell command in the background, such as a server or a long build.

        Args:
            command: The command line. It needs no `&`.
        """
        if self._nursery.cancel_scope.cancel_called:
            raise ToolError("The workspace has been closed, so it cannot start a job.")
        ended = [id for id, job in self._jobs.items() if job.ended.is_set()]
        if len(self._jobs) - len(ended) >= _MAX_RUNNING:
            raise ToolError(f"{_MAX_RUNNING} jobs are running already. Stop one first.")
        for id in ended[:-_MAX_ENDED]:
            del self._jobs[id]
        id = "job_" + hashlib.sha256(context.idempotency_key.encode()).hexdigest()[:12]
        if id not in self._jobs or self._jobs[id].ended.is_set():  # a rerun must not start another
            self._jobs[id] = job = _Job()
            await self._nursery.start(self._run, job, command, name=id)
        return f"Started {id}. Use read_job to get its output, and stop_job to stop it."

    async def read_job(self, job: str, wait_seconds: float = 1) -> str:
        """Get what a background job has printed since it was last read, and whether it has ended.

        Args:
            job: The job's id.
            wait_seconds: How long to wait for the job to end first, up to 600.
        """
        found = self._find(job)
        with trio.move_on_after(min(max(wait_seconds, 0), _MAX_WAIT)):
            await found.ended.wait()
        return with_note(found.output.take(), found.state)

    async def stop_job(self, job: str) -> str:
        """Stop a background job and all that it started, and get the rest of its output.

        Args:
            job: The job's id.
        """
        found = self._find(job)
        found.scope.cancel()
        await found.ended.wait()
        return with_note(found.output.take(), found.state)

    async def _run(self, job: _Job, command: str, task_status: trio.TaskStatus[None]) -> None:
        state = "Stopped"
        try:
            async with self._shell.open_command(command, job.output.add) as process:
                task_status.started()
                with job.scope:
                    state = describe_exit(await process.wait())
        finally:
            job.state = state
            job.ended.set()

    def _find(self, id: str) -> _Job:
        if id not in self._jobs:
            raise ToolError(
                f"There is no job {id!r}. Jobs end with the program that started them, so if that "
                "has restarted, start the job again."
            )
        return self._jobs[id]
