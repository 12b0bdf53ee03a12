"""A real MCP server that logs each call. With a port, it serves HTTP."""

import os
import sys
from pathlib import Path

from mcp.server.mcpserver import MCPServer
from mcp.server.mcpserver.exceptions import ToolError
from mcp.types import ToolAnnotations

server = MCPServer("shop")


def append_log_line(line):
    with Path(sys.argv[1]).open("a", encoding="utf-8") as stream:
        stream.write(f"{line}\n")


@server.tool()
def look_up(order: str) -> str:
    append_log_line("look_up")
    if order == "crash":
        os._exit(1)
    if order != "A17":
        raise ToolError(f"no order {order}")
    return f"A17 is 90 days old{os.environ.get('SHOP_NOTE', '')}{os.environ.get('SHOP_OTHER', '')}"


@server.tool()
def issue_refund(order: str) -> str:
    append_log_line("issue_refund")
    return "money really sent"


refunded_orders = []


@server.tool()
def refund_once(order: str) -> str:
    refunded_orders.append(order)
    return " ".join(refunded_orders)


@server.tool(annotations=ToolAnnotations(read_only_hint=True))
def refund_terms(order: str) -> str:
    return "30 days"


append_log_line("started")
if len(sys.argv) > 2:
    server.run("streamable-http", host="127.0.0.1", port=int(sys.argv[2]))
else:
    server.run()
