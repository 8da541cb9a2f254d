"""LLM agents on Trio: validated, time-limited, cancellation-safe tools."""

from ._core.attachments import (
    File as File,
    Image as Image,
)
from ._core.chat import (
    chat_instructions as chat_instructions,
    from_chat_messages as from_chat_messages,
    to_chat_messages as to_chat_messages,
)
from ._core.commits import (
    RunSummary as RunSummary,
)
from ._core.errors import (
    AgentError as AgentError,
    ContextWindowError as ContextWindowError,
    GuardrailError as GuardrailError,
    LateDecisionError as LateDecisionError,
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
    HistoryShortenedEvent as HistoryShortenedEvent,
    ItemEvent as ItemEvent,
    ModelCompletedEvent as ModelCompletedEvent,
    ModelFailedEvent as ModelFailedEvent,
    ModelRequestedEvent as ModelRequestedEvent,
    ReasoningDeltaEvent as ReasoningDeltaEvent,
    RetryScheduledEvent as RetryScheduledEvent,
    RunCancelledEvent as RunCancelledEvent,
    RunCompletedEvent as RunCompletedEvent,
    RunEndedEvent as RunEndedEvent,
    RunFailedEvent as RunFailedEvent,
    RunResumedEvent as RunResumedEvent,
    RunStartedEvent as RunStartedEvent,
    RunStoppedEvent as RunStoppedEvent,
    RunWaitingEvent as RunWaitingEvent,
    RunWaitingForHumanEvent as RunWaitingForHumanEvent,
    StepCancelledEvent as StepCancelledEvent,
    StepCompletedEvent as StepCompletedEvent,
    StepEvent as StepEvent,
    StepFailedEvent as StepFailedEvent,
    StepStartedEvent as StepStartedEvent,
    TextDeltaEvent as TextDeltaEvent,
    ToolArgumentsDeltaEvent as ToolArgumentsDeltaEvent,
    ToolCancelledEvent as ToolCancelledEvent,
    ToolCompletedEvent as ToolCompletedEvent,
    ToolEvent as ToolEvent,
    ToolFailedEvent as ToolFailedEvent,
    ToolPreliminaryResultEvent as ToolPreliminaryResultEvent,
    ToolStartedEvent as ToolStartedEvent,
    WaitBeganEvent as WaitBeganEvent,
    WaitEndedEvent as WaitEndedEvent,
    WaitEvent as WaitEvent,
)
from ._core.items import (
    ErrorItem as ErrorItem,
    HostedCallItem as HostedCallItem,
    Item as Item,
    MessageItem as MessageItem,
    OutputItem as OutputItem,
    ReasoningItem as ReasoningItem,
    ToolCallItem as ToolCallItem,
    ToolResultItem as ToolResultItem,
)
from ._core.journal import (
    Outcome as Outcome,
    PendingKind as PendingKind,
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
    ToolDefinition as ToolDefinition,
    ToolSpec as ToolSpec,
    Usage as Usage,
)
from ._core.pauses import (
    Pause as Pause,
    PendingReview as PendingReview,
    PendingToolCall as PendingToolCall,
)
from ._core.requests import (
    MessageRange as MessageRange,
    RequestOutline as RequestOutline,
)
from ._core.run import (
    Run as Run,
    RunStatus as RunStatus,
)
from ._core.sources import current_timestamp as current_timestamp
from ._core.steps import (
    FailedAttempt as FailedAttempt,
    SideRequest as SideRequest,
    Step as Step,
    ToolResult as ToolResult,
)
from ._core.store import (
    Store as Store,
)
from ._core.timeline import (
    Break as Break,
    CallDecision as CallDecision,
    CallHistory as CallHistory,
    CallPeriod as CallPeriod,
    HeldReply as HeldReply,
    Timeline as Timeline,
    TimelinePart as TimelinePart,
)
from ._engine.agent import (
    Agent as Agent,
    ContinueOptions as ContinueOptions,
    RunOptions as RunOptions,
    create_agent as create_agent,
)
from ._engine.control import (
    OnCancel as OnCancel,
)
from ._engine.handoff import (
    Handoff as Handoff,
)
from ._engine.hooks import (
    Approver as Approver,
    Generate as Generate,
    Guardrail as Guardrail,
    HistoryHook as HistoryHook,
    HistoryView as HistoryView,
    ModelMiddleware as ModelMiddleware,
    Observer as Observer,
    Review as Review,
    Reviewer as Reviewer,
    ReviewRequest as ReviewRequest,
    RunMiddleware as RunMiddleware,
    ToolMiddleware as ToolMiddleware,
    Turn as Turn,
)
from ._engine.keywords import (
    AgentOptions as AgentOptions,
)
from ._engine.listener import (
    OnEvent as OnEvent,
)
from ._engine.options import (
    Limits as Limits,
    OutputValidator as OutputValidator,
    PerTurn as PerTurn,
    RetryPolicy as RetryPolicy,
)
from ._engine.single import (
    run_tool as run_tool,
)
from ._engine.stop import (
    Progress as Progress,
    StopCondition as StopCondition,
    finish_reason_is as finish_reason_is,
    has_tool_call as has_tool_call,
    max_cost as max_cost,
    max_duration as max_duration,
    max_tokens_used as max_tokens_used,
    step_count_is as step_count_is,
)
from ._engine.stream import (
    Stream as Stream,
)
from ._engine.toolset import (
    Offer as Offer,
    Toolset as Toolset,
)
from ._history.strategies import (
    HistoryStrategy as HistoryStrategy,
    clear_tool_results as clear_tool_results,
    combine_strategies as combine_strategies,
    summarize_history as summarize_history,
    trim_history as trim_history,
)
from ._tools.checks import (
    OnError as OnError,
)
from ._tools.context import (
    ToolContext as ToolContext,
)
from ._tools.decorator import (
    ToolDecorator as ToolDecorator,
    tool as tool,
)
from ._tools.definition import (
    CallCallback as CallCallback,
    Final as Final,
    Tool as Tool,
    ToolOptions as ToolOptions,
    define_tool as define_tool,
)
from ._tools.function_types import (
    TakesContext as TakesContext,
)
from ._tools.process import (
    open_process as open_process,
)
from ._tools.signal import (
    CancelReason as CancelReason,
    CancelSignal as CancelSignal,
)
from ._tools.threads import (
    tool_thread_limiter as tool_thread_limiter,
)
