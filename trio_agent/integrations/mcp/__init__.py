"""The Model Context Protocol, both ways: use a server's tools, or serve your own."""

try:
    import mcp as _mcp  # noqa: F401
except ModuleNotFoundError as error:
    raise ImportError("MCP needs an extra: pip install 'trio-agent[mcp]'") from error

from ._server import create_server as create_server, serve_stdio as serve_stdio
from ._tools import open_tools as open_tools

__all__ = ["create_server", "open_tools", "serve_stdio"]
