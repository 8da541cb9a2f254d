"""Run agents on Temporal: a workflow for each run, and an activity for each step.

The journal stays in a store that the workers share. Temporal holds ids, messages and a status.
"""

try:
    import temporalio as _temporalio  # noqa: F401
except ImportError as error:
    raise ImportError("this needs Temporal's SDK: pip install 'trio-agent[temporal]'") from error

from ._client import RunHandle as RunHandle, continue_run as continue_run, start_run as start_run
from ._messages import (
    Decisions as Decisions,
    Delivery as Delivery,
    RunRequest as RunRequest,
    Start as Start,
    Status as Status,
)
from ._steps import RunInfo as RunInfo
from ._worker import create_worker as create_worker, workflow_runner as workflow_runner
from ._workflow import AgentWorkflow as AgentWorkflow
