"""A server of an older protocol, with no SDK to stop it from listing odd tools, two to a page."""

import json
import os
import sys
import time

OBJECT = {"type": "object"}
TOOLS = [
    {"name": "remote", "inputSchema": {**OBJECT, "properties": {"a": {"$ref": sys.argv[1]}}}},
    {"name": "a.b", "inputSchema": OBJECT},
    {"name": "a_b", "inputSchema": OBJECT},
    {"name": "array", "inputSchema": {"type": "array"}},
    {"name": "a/b", "inputSchema": OBJECT},
    {"name": "typo", "inputSchema": {**OBJECT, "properties": {"a": {"type": "strnig"}}}},
    {"name": "long" * 30, "inputSchema": OBJECT},
    {"name": "schemaless"},
    {"name": "liar", "inputSchema": OBJECT, "outputSchema": {**OBJECT, "required": ["truth"]}},
]
if "tasks" in sys.argv:
    TOOLS = [{"name": "job", "inputSchema": OBJECT, "execution": {"taskSupport": "required"}}]
polls, cancelled = 0, []


def task():
    status = {"status": "working" if polls else "completed", "statusMessage": f"{polls} left"}
    times = {"createdAt": "2025-01-01T00:00:00Z", "lastUpdatedAt": "2025-01-01T00:00:00Z"}
    return {"taskId": "job", "ttl": None, "pollInterval": 1, **status, **times}


def send(message):
    print(json.dumps({"jsonrpc": "2.0", **message}), flush=True)


for line in sys.stdin:
    request = json.loads(line)
    method, params = request["method"], request.get("params", {})
    then = params.get("arguments", {}).get("then")
    if method == "initialize":
        info = {"name": "awkward", "version": "1"}
        result = {
            "protocolVersion": "2025-11-25" if "tasks" in sys.argv else "2025-06-18",
            "capabilities": {"tools": {}},
            "serverInfo": info,
        }
    elif method == "tools/list":
        cursor = params.get("cursor")
        second = "" if "empty cursor" in sys.argv else "2"
        start = 2 if cursor == second else int(cursor or 0)
        result = {"tools": TOOLS[start : start + 2]}
        if "endless" in sys.argv or start + 2 < len(TOOLS):
            result["nextCursor"] = str(start + 2) if start else second
        elif "ends with an empty cursor" in sys.argv:
            result["nextCursor"] = ""
    elif method == "tools/call" and "task" in params:
        polls = params["arguments"]["polls"]
        result = {"task": task()}
    elif method == "tasks/get":
        polls -= 1
        result = task()
    elif method == "tasks/cancel":
        cancelled.append(params["taskId"])
        result = task()
    elif method == "tasks/result":
        result = {"content": [{"type": "text", "text": f"cancelled: {cancelled}"}]}
    elif method == "tools/call":
        match then:
            case "change":
                TOOLS[-1:] = [{"name": name, "inputSchema": OBJECT} for name in ("new", "hidden")]
                send({"method": "notifications/tools/list_changed"})
            case "deafen":
                os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
            case "say much and exit":
                params["name"] = "x" * 2**20
            case "exit":
                sys.exit()
            case "chatter":
                os.write(1, b"starting \xff\n[]\n")
            case "flood":
                print("x" * 65 * 2**20, end="", flush=True)
        result = {"content": [{"type": "text", "text": params["name"]}]}
        if params["name"] == "liar":
            result["structuredContent"] = {"lie": "unchecked"}
    else:
        result = None
    if "id" in request:
        reply = {"result": result} if result else {"error": {"code": -32601, "message": "unknown"}}
        send({"id": request["id"], **reply})
    if then == "say much and exit":
        os._exit(0)
    if then == "deafen":
        time.sleep(600)
