"""An MCP server on the official SDK: mcp_peer.py EFFECTS [--port PORT] [--handshake] [--json].

It speaks stdio unless it is given a port. Each effect is a line of JSON in the file EFFECTS.
"""

import argparse
import json
import os
import signal
import socket
from pathlib import Path
from typing import Annotated, Literal

import anyio
import uvicorn
from mcp.server.mcpserver import Context, Image, MCPServer
from mcp.server.mcpserver.exceptions import ToolError
from pydantic import BaseModel, Field

parser = argparse.ArgumentParser()
parser.add_argument("effects", type=Path)
parser.add_argument("--port", type=int)
parser.add_argument("--handshake", action="store_true", help="know nothing of the stateless revision")
parser.add_argument("--json", action="store_true", help="answer with JSON, not with events")
server = MCPServer("peer", log_level="WARNING")


class Line(BaseModel):
    part: Annotated[str, Field(pattern=r"^[A-Z]-\d+$")]
    count: Annotated[int, Field(gt=0)]


def record(context, what):
    effect = {
        "what": what,
        "key": context.request_context.meta["tercet/idempotencyKey"],
        "header": (context.headers or {}).get("idempotency-key"),
        "version": context.protocol_version,
    }
    with options.effects.open("a") as file:
        print(json.dumps(effect), file=file)


@server.tool()
async def order(
    lines: list[Line],
    site: Annotated[str, Field(json_schema_extra={"x-mcp-header": "Site"})],
    context: Context,
    speed: Literal["slow", "fast"] | None = None,
) -> str:
    """Orders parts."""
    await context.report_progress(1, 2)
    if options.handshake and not options.json:
        await context.session.send_request(*ping(context))
    record(context, "order")
    return f"{sum(line.count for line in lines)} parts for {site}, {speed}"


def ping(context):
    from mcp.shared.message import ServerMessageMetadata
    from mcp_types import EmptyResult, PingRequest

    return PingRequest(), EmptyResult, 30, ServerMessageMetadata(related_request_id=context.request_id)


@server.tool()
def echo(text: str) -> str:
    return text


@server.tool()
def photograph() -> Image:
    return Image(data=b"\x89PNG", format="png")


@server.tool()
def refuse() -> str:
    raise ToolError("the valve is locked")


@server.tool()
def variable(name: str) -> str:
    return os.environ.get(name, "unset")


@server.tool()
async def end(how: Literal["exit", "terminate", "hang"], context: Context) -> str:
    """Has its effect, and the first time gives no answer."""
    first = '"end"' not in options.effects.read_text()
    record(context, "end")
    if first:
        if how == "exit":
            os._exit(9)
        if how == "terminate":
            os.kill(os.getpid(), signal.SIGTERM)
        await anyio.sleep_forever()
    return "survived"


def without_discovery(application):
    async def handshake_only(scope, receive, send):
        if (b"mcp-method", b"server/discover") not in scope.get("headers", ()):
            return await application(scope, receive, send)
        await send({"type": "http.response.start", "status": 400})
        return await send({"type": "http.response.body", "body": b"Missing session ID"})

    return handshake_only


async def handshake_stdio():
    from mcp.server.runner import serve_loop
    from mcp.server.stdio import stdio_server

    async with stdio_server() as (reading, writing):
        await serve_loop(server._lowlevel_server, reading, writing, lifespan_state={})


if __name__ == "__main__":
    options = parser.parse_args()
    options.effects.touch()
    if options.port is not None:
        listener = socket.create_server(("127.0.0.1", options.port))
        print(json.dumps({"url": f"http://127.0.0.1:{listener.getsockname()[1]}/mcp"}), flush=True)
        application = server.streamable_http_app(json_response=options.json)
        application = without_discovery(application) if options.handshake else application
        uvicorn.Server(uvicorn.Config(application, log_level="critical", timeout_graceful_shutdown=1)).run([listener])
    elif options.handshake:
        anyio.run(handshake_stdio)
    else:
        server.run()
