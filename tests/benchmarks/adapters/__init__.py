"""One module for each library, which uses it as its own manual says, at its cheapest.

Each has `FEATURES`, which gives the adapter class for each feature that it is measured on. The key
`None` is for rows that need no special feature.
"""

from ..tools import functions

OURS = "trio_agent"
FLOOR = "bare_trio"
LIBRARIES = {
    OURS: "trio-agent",
    "agno": "agno",
    "dbos": "dbos",
    "langgraph": "langgraph",
    "langgraph_delta": "langgraph with DeltaChannel",
    "openai_agents": "openai-agents",
    "phaseo": "phaseo-agent-sdk",
    "pydantic_ai": "pydantic-ai-slim",
}


def find_adapter(library, feature):
    """The class that measures `feature` for `library`, or `None`."""
    return __import__(f"{__package__}.{library}", fromlist=["FEATURES"]).FEATURES.get(feature)


class BaseAdapter:
    """Subclasses add `define`, `run` and `stream`, or what their scenario asks for instead.

    `define` makes the tools and the agent. `connect` opens connections on `self.stack`.
    """

    runtime = None  # a class of runtimes.py
    sleep = None

    def __init__(self, script, base_url="", database="", temporal=""):
        self.script, self.workload, self.feature = script, script.workload, script.workload.feature
        self.base_url, self.database, self.temporal = base_url, database, temporal
        self.functions = functions(script, type(self).sleep)

    async def __aenter__(self):
        from contextlib import AsyncExitStack

        self.stack = AsyncExitStack()
        await self.connect()

    async def __aexit__(self, *exc_info):
        await self.stack.aclose()

    async def connect(self):
        pass

    def openai_client(self):
        import openai

        return openai.AsyncOpenAI(base_url=self.base_url, api_key="unused", max_retries=0)

    def anthropic_client(self):
        import anthropic

        address = self.base_url.removesuffix("/v1")
        return anthropic.AsyncAnthropic(base_url=address, api_key="unused", max_retries=0)
