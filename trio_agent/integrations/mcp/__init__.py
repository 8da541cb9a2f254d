"""The Model Context Protocol, both ways: use servers' tools, or serve your own."""

try:
    import dotenv as _dotenv  # noqa: F401
    import json5 as _json5  # noqa: F401
    import mcp as _mcp  # noqa: F401
except ModuleNotFoundError as error:
    raise ImportError("MCP needs an extra: pip install 'trio-agent[mcp]'") from error

from ._caller import Caller as Caller, ask_caller as ask_caller, current_caller as current_caller
from ._group import ServerGroup as ServerGroup, open_servers as open_servers
from ._requests import Elicitation as Elicitation
from ._server import create_server as create_server, serve_stdio as serve_stdio
from ._toolset import ServerTools as ServerTools, open_tools as open_tools
