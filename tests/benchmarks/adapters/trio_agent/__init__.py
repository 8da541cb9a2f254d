"""trio-agent, with validation, a timeout and the limiter on.

Optional parts of the package are imported where they are used, or the cold rows would pay for them.
"""

from . import hosts, options, stored, toolsets
from .loop import Adapter

FEATURES = {
    **dict.fromkeys([None, "json", "plain", "readers", "types"], Adapter),
    **dict.fromkeys(["bedrock", "chat", "gemini", "messages", "responses"], Adapter),
    "approval": options.Approval,
    "cancel": options.AllAtOnce,
    "events": options.Events,
    "hooks": options.Hooks,
    "isolation": options.Isolation,
    "otel": options.Traced,
    "partial": options.PartialOutput,
    "progress": options.Progress,
    "sub-agent": options.SubAgent,
    "tools-vary": options.Varying,
    "trim": options.Trimmed,
    "conversation": stored.Conversation,
    "images": stored.Images,
    "nested": stored.Nested,
    "same-tools": stored.SameTools,
    "state": stored.GrowingState,
    "store": stored.Resumable,
    "code": toolsets.CodeMode,
    "mcp": toolsets.Mcp,
    "search": toolsets.Search,
    "workspace": toolsets.Workspace,
    "bridge": hosts.Bridged,
    "cli": hosts.CommandLine,
    "served": hosts.Served,
    "temporal": hosts.Temporal,
}
