"""LLM agents on Trio: validated, time-limited, cancellation-safe tools."""

from ._core.attachments import (
    File as File,
    Image as Image,
)
from ._core.errors import (
    AgentError as AgentError,
    ContextWindowError as ContextWindowError,
    GuardrailError as GuardrailError,
    MaxStepsError as MaxStepsError,
    ModelError as ModelError,
    RunConflictError as RunConflictError,
    SchemaValidationError as SchemaValidationError,
    StoreError as StoreError,
    ToolCancelled as ToolCancelled,
    ToolError as ToolError,
    ToolFailedError as ToolFailedError,
    ToolTimeoutError as ToolTimeoutError,
)
from ._core.events import (
    CheckpointSavedEvent as CheckpointSavedEvent,
    DeltaEvent as DeltaEvent,
    Event as Event,
    ItemEvent as ItemEvent,
    ModelCompletedEvent as ModelCompletedEvent,
    ModelFailedEvent as ModelFailedEvent,
    ModelRequestedEvent as ModelRequestedEvent,
    ReasoningDeltaEvent as ReasoningDeltaEvent,
    RunCancelledEvent as RunCancelledEvent,
    RunCompletedEvent as RunCompletedEvent,
    RunEndedEvent as RunEndedEvent,
    RunFailedEvent as RunFailedEvent,
    RunResumedEvent as RunResumedEvent,
    RunStartedEvent as RunStartedEvent,
    RunStoppedEvent as RunStoppedEvent,
    RunWaitingForHumanEvent as RunWaitingForHumanEvent,
    StepCancelledEvent as StepCancelledEvent,
    StepCompletedEvent as StepCompletedEvent,
    StepEvent as StepEvent,
    StepFailedEvent as StepFailedEvent,
    StepStartedEvent as StepStartedEvent,
    TextDeltaEvent as TextDeltaEvent,
    ToolCancelledEvent as ToolCancelledEvent,
    ToolCompletedEvent as ToolCompletedEvent,
    ToolEvent as ToolEvent,
    ToolFailedEvent as ToolFailedEvent,
    ToolPreliminaryResultEvent as ToolPreliminaryResultEvent,
    ToolStartedEvent as ToolStartedEvent,
)
from ._core.items import (
    ErrorItem as ErrorItem,
    Item as Item,
    MessageItem as MessageItem,
    OutputItem as OutputItem,
    ReasoningItem as ReasoningItem,
    ToolCallItem as ToolCallItem,
    ToolResultItem as ToolResultItem,
)
from ._core.messages import (
    Message as Message,
    Native as Native,
    ToolCall as ToolCall,
)
from ._core.model import (
    Citation as Citation,
    HostedCall as HostedCall,
    ModelClient as ModelClient,
    ModelRequest as ModelRequest,
    ModelResponse as ModelResponse,
    Sink as Sink,
    ToolSpec as ToolSpec,
    Usage as Usage,
)
from ._core.run import (
    Run as Run,
    RunStatus as RunStatus,
)
from ._core.steps import (
    Pause as Pause,
    PendingToolCall as PendingToolCall,
    Step as Step,
    ToolResult as ToolResult,
)
from ._core.store import (
    RunSummary as RunSummary,
    Store as Store,
)
from ._engine.agent import (
    Agent as Agent,
    ContinueOptions as ContinueOptions,
    RunOptions as RunOptions,
    create_agent as create_agent,
)
from ._engine.answering import Review as Review, ReviewRequest as ReviewRequest
from ._engine.config import Limits as Limits, RetryPolicy as RetryPolicy
from ._engine.settings import Turn as Turn
from ._engine.shaping import HistoryView as HistoryView
from ._engine.stopping import (
    Progress as Progress,
    finish_reason_is as finish_reason_is,
    has_tool_call as has_tool_call,
    max_cost as max_cost,
    max_duration as max_duration,
    max_tokens_used as max_tokens_used,
    step_count_is as step_count_is,
)
from ._engine.strategies import (
    HistoryStrategy as HistoryStrategy,
    clear_tool_results as clear_tool_results,
    combine_strategies as combine_strategies,
    summarize_history as summarize_history,
    trim_history as trim_history,
)
from ._engine.stream import Stream as Stream
from ._tools.context import ToolContext as ToolContext
from ._tools.decorator import tool as tool
from ._tools.definition import Final as Final, Tool as Tool, define_tool as define_tool
from ._tools.process import open_process as open_process
from ._tools.signal import CancelSignal as CancelSignal
from ._tools.threads import tool_thread_limiter as tool_thread_limiter
