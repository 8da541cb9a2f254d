"""The MCP server that every library calls, on standard input and output. Run it by its path."""

from mcp.server.mcpserver import MCPServer

server = MCPServer("bench", log_level="ERROR")


@server.tool(structured_output=False)
async def lookup_0(query: str, limit: int) -> str:
    """Look up a record."""
    return query * limit


if __name__ == "__main__":
    server.run()
