"""`tercet bench agent`: the peers' side, a script for any Python that has them.

    python agent_peers.py langgraph|dbos FOLDER STEPS

Each is at its best for the durability that Tercet gives: SQLite in WAL mode with `synchronous = FULL`, every step on
disk before the next, and no history of messages in its state. Like ours, it prints when the model was asked.
"""

import importlib
import importlib.metadata
import json
import sqlite3
import sys
import time
from pathlib import Path
from typing import Any, TypedDict

_SYNCHRONOUS_FULL = 2

Call = dict[str, Any]


class InstantAgent:
    def __init__(self, steps: int) -> None:
        self.steps = steps
        self.calls = 0
        self.nanoseconds: list[int] = []

    def ask(self) -> Call | None:
        self.nanoseconds.append(time.monotonic_ns())
        return {"name": "read_sensor", "arguments": {"sensor": self.calls}} if self.calls < self.steps else None

    def call(self, call: Call) -> str:
        self.calls += 1
        return f"{call['arguments']['sensor']}{'x' * 200}"


class GraphState(TypedDict, total=False):
    call: Call | None
    result: str


def run_langgraph(agent: InstantAgent, file: Path) -> None:
    graphs = importlib.import_module("langgraph.graph")
    checkpoints = importlib.import_module("langgraph.checkpoint.sqlite")
    graph = graphs.StateGraph(GraphState)
    graph.add_node("model", lambda _: {"call": agent.ask()})
    graph.add_node("tool", lambda state: {"result": agent.call(state["call"])})
    graph.add_edge(graphs.START, "model")
    graph.add_conditional_edges("model", lambda state: "tool" if state["call"] else graphs.END)
    graph.add_edge("tool", "model")
    with checkpoints.SqliteSaver.from_conn_string(str(file)) as saver:
        config = {"configurable": {"thread_id": "timed"}, "recursion_limit": 2 * agent.steps + 10}
        graph.compile(checkpointer=saver).invoke({"result": ""}, config, durability="sync")


def run_dbos(agent: InstantAgent, file: Path) -> None:
    dbos = importlib.import_module("dbos").DBOS
    dbos(config={"name": "timed", "system_database_url": f"sqlite:///{file}", "log_level": "ERROR"})

    @dbos.step()
    def ask() -> Call | None:
        return agent.ask()

    @dbos.step()
    def use(call: Call) -> str:
        return agent.call(call)

    @dbos.workflow()
    def loop() -> None:
        while call := ask():
            use(call)

    dbos.launch()
    loop()
    dbos.destroy()


def main(peer: str, folder: str, steps: str) -> None:
    file = Path(folder, "peer.db")
    database = sqlite3.connect(file)
    database.execute("PRAGMA journal_mode = WAL")  # the file keeps it
    database.execute("CREATE TABLE opened (x)")
    if database.execute("PRAGMA synchronous").fetchone()[0] != _SYNCHRONOUS_FULL:
        sys.exit("this Python's SQLite does not sync each commit by default, so the peer would be less durable")
    database.close()
    agent = InstantAgent(int(steps))
    {"langgraph": run_langgraph, "dbos": run_dbos}[peer](agent, file)
    print(json.dumps({"nanoseconds": agent.nanoseconds, "version": importlib.metadata.version(peer)}))


if __name__ == "__main__":
    main(*sys.argv[1:])
