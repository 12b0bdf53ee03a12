"""An MCP server over stdio, without the SDK, that answers each call with the given reply."""

import json
import sys

TOOL = {"name": "reply", "inputSchema": {"type": "object"}}

for line in sys.stdin:
    request = json.loads(line)
    parameters = request.get("params") or {}
    match request.get("method"):
        case "initialize":
            info = {"serverInfo": {"name": "raw", "version": "1"}, "capabilities": {"tools": {}}}
            reply = {"result": {"protocolVersion": parameters["protocolVersion"], **info}}
        case "tools/list" if "cursor" in parameters:
            reply = {"result": {"tools": [TOOL]}}
        case "tools/list":
            reply = {"result": {"tools": [], "nextCursor": ""}}
        case "tools/call":
            reply = parameters["arguments"]
        case _:
            reply = {"error": {"code": -32601, "message": "Method not found"}}
    if "id" in request:
        print(json.dumps({"jsonrpc": "2.0", "id": request["id"], **reply}), flush=True)
