"""An invented factory behind an MCP server. Each change is appended to the file named on the command line."""

import json
import sys
from pathlib import Path
from typing import Annotated, Literal, TypeVar

from mcp.server.mcpserver import MCPServer
from mcp.server.mcpserver.exceptions import ToolError
from pydantic import Field

Value = TypeVar("Value")
Machine = Annotated[str, Field(description="a machine's id, such as M-1")]
Part = Annotated[str, Field(description="a part's number, such as P-100")]

UNITS = {"temperature": "C", "pressure": "kPa", "vibration": "mm/s"}
READINGS = {
    "M-1": (64, 312, 2.7),
    "M-2": (81, 455, 5.3),
    "M-3": (47, 198, 1.9),
    "M-4": (93, 527, 7.6),
    "M-5": (58, 274, 3.4),
    "M-6": (72, 386, 4.8),
}
SPARES = {"M-1": "P-100", "M-2": "P-215", "M-3": "P-330", "M-4": "P-470", "M-5": "P-505", "M-6": "P-640"}
STOCK = {"P-100": 37, "P-215": 142, "P-330": 19, "P-470": 86, "P-505": 233, "P-640": 54}
ALARMS = {
    "E11": "coolant is low",
    "E24": "the belt is slipping",
    "E37": "the filter is blocked",
    "E42": "the guard is open",
    "E58": "a bearing is worn",
}

server = MCPServer("plant", log_level="CRITICAL")


def look_up(table: dict[str, Value], key: str, kind: str) -> Value:
    if key not in table:
        raise ToolError(f"there is no {kind} {key!r}")
    return table[key]


def record(*change: str | int) -> None:
    with Path(sys.argv[1]).open("a") as changes:
        print(json.dumps(change), file=changes)


@server.tool()
def read_sensor(machine: Machine, sensor: Literal["temperature", "pressure", "vibration"]) -> str:
    """Reads one sensor of a machine."""
    return f"{look_up(READINGS, machine, 'machine')[list(UNITS).index(sensor)]} {UNITS[sensor]}"


@server.tool()
def spare_part(machine: Machine) -> str:
    """Gives the number of the spare part that a machine takes."""
    return look_up(SPARES, machine, "machine")


@server.tool()
def stock_level(part: Part) -> str:
    """Counts how many of a part are in stock."""
    return f"{look_up(STOCK, part, 'part')} in stock"


@server.tool()
def explain_alarm(code: Annotated[str, Field(description="such as E11")]) -> str:
    """Says what an alarm code means."""
    return look_up(ALARMS, code, "alarm")


@server.tool()
def order_part(part: Part, quantity: Annotated[int, Field(ge=1)]) -> str:
    """Orders parts from the supplier."""
    look_up(STOCK, part, "part")
    record("order_part", part, quantity)
    return f"ordered {quantity} of {part}"


@server.tool()
def set_speed(machine: Machine, rpm: Annotated[int, Field(ge=0, le=3000)]) -> str:
    """Sets the speed of a machine."""
    look_up(READINGS, machine, "machine")
    record("set_speed", machine, rpm)
    return f"{machine} now runs at {rpm} rpm"


if __name__ == "__main__":
    server.run()
