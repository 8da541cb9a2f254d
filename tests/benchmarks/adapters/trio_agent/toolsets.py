"""Tools that come from a toolset."""

from trio_agent import ModelResponse, create_agent, tool

from ... import workloads as w
from ...tools import MCP_SERVER, counter
from .loop import USAGE, Adapter, Planned


class CodeMode(Adapter):
    def tools(self):
        from trio_agent.toolsets import code_mode

        count = tool(counter(self.script), timeout=30)
        return [code_mode([count], max_calls=self.workload.nested)]

    def model(self):
        return Planned(("run_code", {"code": w.counting_script(self.workload.nested)}))


class Searcher(Planned):
    def __init__(self, script):
        super().__init__(("search_tools", {"query": "lookup_0"}), ("lookup_0", script.arguments))
        self.notes = script.notes

    async def generate(self, request, sink):
        self.notes.append([each.id for each in request.tools])
        response = await super().generate(request, sink)
        return response if response.tool_calls else ModelResponse("found", usage=USAGE)


class Search(Adapter):
    def tools(self):
        from trio_agent.toolsets import tool_search

        return [tool_search(super().tools())]

    def model(self):
        return Searcher(self.script)


class Mcp(Adapter):
    async def connect(self):
        from trio_agent.integrations.mcp import open_tools

        tools = await self.stack.enter_async_context(open_tools(MCP_SERVER))
        self.agent = create_agent(id="bench", tools=[tools], max_steps=w.MAX_TURNS)


class Workspace(Adapter):
    def model(self):
        return Planned(
            ("list_files", {}),
            ("search_files", {"pattern": r"needle \w+"}),
            ("read_file", {"path": "needle.txt"}),
            ("edit_file", {"path": "needle.txt", "old": "old", "new": "new"}),
            ("shell", {"command": "cat needle.txt; echo needle old > needle.txt"}),
        )

    async def connect(self):
        from tempfile import TemporaryDirectory

        from trio_agent.toolsets import open_workspace

        folder = self.stack.enter_context(TemporaryDirectory())
        self.fill(folder)
        opening = open_workspace(folder, require_approval=False)
        self.agent = create_agent(id="bench", tools=[await self.stack.enter_async_context(opening)])

    def fill(self, folder):
        from pathlib import Path

        Path(folder, "needle.txt").write_text("needle old\n")
        for number in range(self.workload.files):
            file = Path(folder, f"package_{number // 20}", f"module_{number}.py")
            file.parent.mkdir(exist_ok=True)
            file.write_text("total = add(total, item.price * item.count)\n" * 100)
