"""Every row of the benchmark, with its targets."""

from .workloads import Target, Workload

_MB = 2**20
_STREAM = {"scenario": "Stream", "turns": 0, "grows": "deltas"}
_TYPED = ("agno", "pydantic_ai")
_STALL = Target(limit=0.05)
_DRAW_OR_NEAR_FLOOR = Target(1, over_floor=1.2)
_LESS_MEMORY = Target(1.5)

# fmt: off
_SERVED = {
    "scenario": "Served", "feature": "served", "protocol": "chat", "store": "sqlite",
    "rivals": ("agno",), "deltas": 150, "delta_gap": 0.02, "grows": "runs",
}
_PACED = {"protocol": "chat", "deltas": 300, "delta_gap": 0.001, "floor": True, **_STREAM}
_WEIGHED = {"scenario": "Saved", "store": "sqlite", "grows": "messages", "samples": 0}


def _cpu(ratio, **others):
    return {"cpu": Target(ratio), **others}


def _alone(name, about, per, targets, **changes):
    """A row for which no peer is measured."""
    return Workload(name, about, per, targets, **{"feature": name, "rivals": ()} | changes)


def _saved(store):
    return {"feature": "store", "store": store, "result_bytes": 1024,
            "rivals": ("langgraph", "langgraph_delta")}


def _stored(store, label):
    return Workload(store, f"20 turns, saved in {label}", "turn", _cpu(2, wall=Target(2)),
                    turns=20, floor=True, **_saved(store))


def _more_stored(store):
    both = _cpu(2, wall=Target(2))
    return [
        Workload(f"{store}-crowd", "500 saved runs at once, of 2 turns each", "turn", both,
                 runs=500, grows="runs", samples=1, **_saved(store)),
        Workload(f"{store}-size", "a 200-turn run on disk", "run", {"disk": Target(2)},
                 turns=200, samples=0, **_saved(store) | {"rivals": ("langgraph_delta",)}),
        Workload(f"{store}-resume", "load a 1,000-step run, and take a step", "run",
                 both | {"stall": _STALL}, scenario="Resume", turns=1000, samples=3,
                 floor=True, **_saved(store)),
    ]


def _client(protocol, rivals):
    common = {"protocol": protocol, "rivals": rivals, "samples": 2}
    return [
        Workload(f"{protocol}-long", f"`http-long` on the {protocol.title()} API", "turn", _cpu(2),
                 turns=100, result_bytes=1024, **common),
        Workload(f"{protocol}-stream", f"`http-stream` on the {protocol.title()} API", "delta",
                 _cpu(1.8), deltas=5000, **_STREAM, **common),
    ]


# The manual has a table for each of these two. Of the others, it lists only those that miss.
COMPARED = [
    Workload("served", "100 chats, from provider to browser, with SQLite", "delta", _cpu(2),
             runs=100, samples=3, floor=True, **_SERVED),
    Workload("served-delay", "200 such chats", "delta",
             {"p99": Target(2, limit=0.1), "first": None}, runs=200, samples=1,
             floor=True, **_SERVED),
    Workload("short", "one call, then the answer", "run", _cpu(2), floor=True),
    Workload("fanout", "100 calls in one turn", "call", _cpu(2), width=100, grows="width",
             floor=True),
    Workload("long-200", "200 turns, with 1 KB results", "turn", _cpu(2),
             turns=200, result_bytes=1024, floor=True),
    Workload("stream", "10,000 deltas", "delta", _cpu(2), deltas=10_000, **_STREAM),
    Workload("crowd", "1,000 runs at once", "run", _cpu(2, memory=_LESS_MEMORY),
             latency=0.05, runs=1000, grows="runs", floor=True),
    Workload("http-short", "`short` on Chat Completions", "run", _cpu(1.1),
             protocol="chat", floor=True),
    Workload("http-long", "100 turns", "turn", _cpu(2),
             protocol="chat", turns=100, result_bytes=1024, samples=3, floor=True),
    Workload("http-stream", "5,000 deltas", "delta", _cpu(1.8),
             protocol="chat", deltas=5000, samples=3, floor=True, **_STREAM),
    Workload("http-paced", "300 deltas, 1 ms apart", "delta", _cpu(1.5), **_PACED),
    Workload("http-crowd", "200 runs at once", "run", _cpu(2, memory=_LESS_MEMORY),
             protocol="chat", latency=0.05, runs=200, grows="runs", samples=3, floor=True),
    _stored("sqlite", "SQLite"),
    _stored("postgres", "PostgreSQL"),
    Workload("nested", "100 calls of a durable tool, in SQLite", "nested call", _cpu(2),
             scenario="Nested", feature="nested", store="sqlite", rivals=("dbos",),
             floor=True, nested=100, grows="nested"),
    Workload("code", "a script of 100 dependent calls", "nested call", {"wall": Target(2)},
             scenario="Nested", feature="code", rivals=("pydantic_ai",),
             floor=True, nested=100, grows="nested"),
    Workload("search", "find one of 643 tools, and call it", "run", _cpu(2),
             scenario="Search", feature="search", rivals=("pydantic_ai",),
             tools=643, grows="tools"),
    Workload("mcp", "20 turns that call an MCP server", "turn", _cpu(2),
             scenario="OtherProcess", feature="mcp", rivals=("pydantic_ai",), turns=20),
    Workload("cold", "import, and define an agent", "run", _cpu(1), cold="define", floor=True),
]
ALONE = [
    _alone("sub-agent", "`short`, as the tool of another agent", "run", {"cpu": None}),
    _alone("hooks", "`short`, with two guardrails and three middlewares", "run", {"cpu": None},
           notes=6, grows="runs"),
    _alone("otel", "`short`, with OpenTelemetry's SDK recording", "run", {"cpu": None},
           notes=4, grows="runs"),
    _alone("bridge", "`short`, from asyncio", "run", {"cpu": None}),
    _alone("partial", "`partial_output()` of a list of 500 items", "delta", {"cpu": None},
           scenario="Partial", deltas=500, grows="deltas"),
    _alone("temporal", "20 turns on Temporal's dev server", "turn", {"wall": None},
           store="sqlite", temporal=True, turns=20, samples=3),
    _alone("isolation", 'a call with `isolation="process"`', "call", {"wall": None},
           scenario="OtherProcess"),
    _alone("workspace", "list, search, read, edit and run a command, among 1,000 files", "run",
           {"wall": None}, scenario="Workspace", files=1000, grows="files"),
    _alone("cli", "start `trio-agent show` on a 20-turn run", "run", {"wall": None},
           scenario="CommandLine", store="sqlite", turns=20),
    _alone("conversation", "1,000 stored runs of a trimmed conversation", "run",
           {"growth": Target(limit=1.5)}, scenario="Conversation", store="sqlite",
           result_bytes=500, messages=1000, grows="messages", samples=3),
    _alone("state-size", "500 steps that each add 500 bytes to `state`", "run",
           {"disk": Target(limit=2e6)}, feature="state", messages=500, **_WEIGHED),
    _alone("images-size", "30 runs with 6 MB of images, by `history=`", "run",
           {"disk": Target(limit=10e6)}, feature="images", turns=0, messages=30, **_WEIGHED),
    _alone("tools-size", "100 runs that offer the same 500 KB of tools", "run",
           {"disk": Target(limit=1e6)}, feature="same-tools", turns=0, messages=100, **_WEIGHED),
]
OTHERS = [
    Workload("long-20", "20 turns, with 1 KB results", "turn", _cpu(2),
             turns=20, result_bytes=1024, floor=True),
    Workload("cold-run", "`cold`, and a first run", "run", {"cpu": None}, cold="run", samples=3,
             floor=True),
    Workload("http-cold", "`cold`, with a client", "run", _cpu(0.7),
             protocol="chat", cold="define", samples=3, floor=True),
    Workload("https-paced", "`http-paced`, with TLS", "delta", _cpu(1.5), tls=True, samples=3,
             **_PACED),
    *_client("responses", ("agno", "phaseo")),
    *_client("messages", ("agno",)),
    *_client("gemini", _TYPED),
    *_client("bedrock", ("pydantic_ai",)),
    *_more_stored("sqlite"),
    *_more_stored("postgres"),
    Workload("events", "20 turns, with a listener", "turn", _cpu(2), feature="events", turns=20),
    Workload("readers", "three readers of 10,000 deltas", "delta", _cpu(2),
             feature="readers", readers=3, deltas=10_000, **_STREAM),
    Workload("progress", "a generator's 1,000 values, to a listener", "value",
             {"cpu": _DRAW_OR_NEAR_FLOOR},
             feature="progress", progress=1000, grows="progress", floor=True),
    Workload("plain", "20 turns of a plain function", "turn", _cpu(2),
             feature="plain", turns=20, floor=True),
    Workload("approval", "pause, approve and continue", "run", _cpu(2),
             feature="approval", notes=1, floor=True),
    Workload("to-json", "write a 200-turn run", "turn", _cpu(2), scenario="ToJson",
             feature="json", rivals=_TYPED, turns=200, result_bytes=1024, samples=3),
    Workload("from-json", "read it back", "turn", _cpu(2), scenario="FromJson",
             feature="json", rivals=_TYPED, turns=200, result_bytes=1024, samples=3),
    Workload("tools-define", "define 200 tools of nested types, and call one", "tool", _cpu(2),
             scenario="Define", feature="types", rivals=("agno",),
             tools=200, filters=2, grows="tools", samples=3),
    Workload("tools-first", "define them, and call each once", "tool", _cpu(2, stall=_STALL),
             scenario="Define", feature="types", rivals=("agno",),
             tools=200, filters=2, width=200, grows="tools", samples=2, floor=True),
    Workload("tools-run", "`short`, with those 200 tools", "run", _cpu(2),
             tools=200, filters=2, grows="tools", samples=3),
    Workload("big-text", "1 MB of text in, and 1 MB out", "run", _cpu(2, stall=_STALL),
             query_bytes=_MB, result_bytes=_MB, grows="result_bytes", floor=True),
    Workload("big-nested", "1 MB of small objects in, and 1 MB out", "run",
             {"cpu": _DRAW_OR_NEAR_FLOOR, "stall": _STALL},
             filters=21_000, records=17_000, grows="records", samples=3, floor=True),
    Workload("wide", "2,000 calls in one turn", "call", _cpu(2, stall=_STALL),
             width=2000, grows="width", samples=3),
    Workload("burst", "10,000 runs, begun in the same instant", "run", {"stall": _STALL},
             rivals=(), latency=1, runs=10_000, grows="runs", samples=1, floor=True),
    Workload("ramp", "10,000 runs at once, which arrive over 10 s", "run", {"stall": _STALL},
             rivals=(), latency=5, ramp=10, runs=10_000, grows="runs", samples=1, floor=True),
    Workload("next-request", "from the last of 10 calls to the next request", "run",
             {"delay": None}, scenario="NextRequest", width=10, grows="width", floor=True),
    Workload("cancel", "from a cancellation to the return, with 100 calls in flight", "run",
             {"delay": _DRAW_OR_NEAR_FLOOR}, scenario="Cancel", feature="cancel", rivals=_TYPED,
             width=100, grows="width", floor=True),
    _alone("trim", "`long-200`, trimmed to 8,000 tokens", "turn", {"cpu": None},
           scenario="Trimmed", turns=200, result_bytes=1024),
    _alone("tools-vary", "20 turns with 200 tools, changing instructions and model middleware",
           "turn", {"cpu": None}, turns=20, tools=200, filters=2, grows="tools"),
    _alone("bridge-stream", "`stream`, read from asyncio", "delta", {"cpu": None},
           feature="bridge", deltas=10_000, **_STREAM),
]
# fmt: on
WORKLOADS = {workload.name: workload for workload in [*COMPARED, *ALONE, *OTHERS]}
