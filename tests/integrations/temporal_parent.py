"""An application's own workflow. The sandbox imports this module again for each execution."""

from temporalio import workflow

from trio_agent.integrations.temporal import AgentWorkflow, RunRequest, Start


@workflow.defn
class Parent:
    @workflow.run
    async def run(self, input: list) -> str:
        run_id = f"{workflow.info().workflow_id}-child"
        request = RunRequest("clerk", run_id, Start(input))
        status = await workflow.execute_child_workflow(AgentWorkflow.run, request, id=run_id)
        return status.output
