"""Ready-made toolsets, which go in an agent's `tools`."""

from ._code.mode import (
    CodeMode as CodeMode,
    code_mode as code_mode,
)
from ._results import (
    result_schema as result_schema,
)
from ._search import (
    Ranking as Ranking,
    ToolSearch as ToolSearch,
    tool_search as tool_search,
)
from ._skills import (
    Skill as Skill,
    Skills as Skills,
    skills as skills,
)
from ._workspace.allowances import (
    allow_command as allow_command,
    allow_edits as allow_edits,
    allow_pattern as allow_pattern,
    is_allowance as is_allowance,
    is_allowed as is_allowed,
)
from ._workspace.sandbox import (
    SandboxError as SandboxError,
)
from ._workspace.workspace import (
    Workspace as Workspace,
    open_workspace as open_workspace,
)
