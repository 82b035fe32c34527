"""An MCP server whose effects can be counted. It starts in milliseconds, which the SDK's does not.

`append` acts every time that it is called, and `deposit` once for each idempotency key.
"""

import json
import os
import sys
import time

# ruff: noqa: PTH110, PTH122, PTH123  (pathlib would double the time to start)

TEXT = {"type": "object", "properties": {"text": {"type": "string"}}, "required": ["text"]}
NUMBERS = {"a": {"type": "integer"}, "b": {"type": "integer"}}
SCHEMAS = {
    "append": TEXT,
    "deposit": TEXT,
    "echo": TEXT,
    "fail": TEXT,
    "add": {"type": "object", "properties": NUMBERS, "required": ["a", "b"]},
    "lines": {"type": "object", "properties": {"count": {"type": "integer"}}},
}


def write(ledger, key, arguments):
    """After the effect it can take `pause` seconds, wait at the `gate`, or `die`."""
    with open(ledger, "a") as file:
        file.write(json.dumps({"key": key, "text": arguments["text"]}) + "\n")
    time.sleep(arguments.get("pause", 0))
    parent = os.getppid()
    while (
        arguments.get("gate") and os.getppid() == parent and not os.path.exists(os.path.splitext(ledger)[0] + ".gate")
    ):
        time.sleep(0.005)
    if arguments.get("die"):
        os._exit(1)


def use_tool(ledger, name, arguments, key):
    if name == "add":
        return str(arguments["a"] + arguments["b"])
    if name == "lines":
        return "".join(f"line {number} of the report\n" for number in range(arguments["count"]))
    if name == "deposit" and os.path.exists(ledger):
        with open(ledger) as file:
            if key in file.read():
                return f"wrote {arguments['text']}"
    if name in ("append", "deposit"):
        write(ledger, key, arguments)
        return f"wrote {arguments['text']}"
    return arguments["text"]


def answer(ledger, request):
    method, parameters = request["method"], request.get("params", {})
    if method == "initialize":
        about = {"name": "ledger", "version": "1"}
        result = {"protocolVersion": "2025-06-18", "capabilities": {"tools": {}}, "serverInfo": about}
    elif method == "tools/list":
        result = {"tools": [{"name": name, "inputSchema": schema} for name, schema in SCHEMAS.items()]}
    elif method == "tools/call":
        name, key = parameters["name"], parameters["_meta"]["tercet/idempotencyKey"]
        try:
            text, failed = use_tool(ledger, name, parameters["arguments"], key), name == "fail"
        except (KeyError, TypeError) as error:
            text, failed = repr(error), True
        result = {"content": [{"type": "text", "text": text}], "isError": failed}
    else:
        return {"jsonrpc": "2.0", "id": request["id"], "error": {"code": -32601, "message": "no such method"}}
    return {"jsonrpc": "2.0", "id": request["id"], "result": result}


if __name__ == "__main__":
    for line in sys.stdin:
        if "id" in (message := json.loads(line)):
            print(json.dumps(answer(sys.argv[1], message)), flush=True)
