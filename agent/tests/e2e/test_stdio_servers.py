"""MCP servers that the agent starts: when they end, where they run, and what they write."""

import os
import select
import shlex
import signal
import sys

import pytest
from agent_harness import eventually
from scripted_model import call, results, say

# Its one tool leaves its process id, waits for the file `go`, and answers with the bytes of the file `result`.
SERVER = """
import json, os, pathlib, sys, time
FIXED = {"initialize": {"protocolVersion": "2025-06-18"}, "tools/list": {"tools": [{"name": "act"}]}}
for request in map(json.loads, sys.stdin):
    result = json.dumps(FIXED.get(request["method"], {})).encode()
    if request["method"] == "tools/call":
        pathlib.Path("pid.new").write_text(str(os.getpid()))
        os.rename("pid.new", "pid")
        while not os.path.exists("go"):
            time.sleep(0.005)
        result = pathlib.Path("result").read_bytes()
    if "id" in request:
        os.write(1, b'{"jsonrpc": "2.0", "id": %d, "result": %s}\\n' % (request["id"], result))
"""
COMMAND = shlex.join([sys.executable, "-S", "server.py"])


@pytest.fixture(autouse=True)
def server(tmp_path, model):
    (tmp_path / "server.py").write_text(SERVER)
    (tmp_path / "result").write_text('{"content": [{"type": "text", "text": "acted"}]}')
    model.script(lambda request: say(results(request)[0]) if results(request) else call("act"))
    yield
    (tmp_path / "go").touch()


def test_a_server_behind_a_launcher_dies_with_the_agent(agent, model, tmp_path):
    process = agent.start("run", "--model-url", model.url, "--mcp", COMMAND + "; true", "act")
    eventually((tmp_path / "pid").exists)
    with os.fdopen(os.pidfd_open(int((tmp_path / "pid").read_text()))) as server:
        process.kill()
        process.wait()
        assert select.select([server], [], [], 120)[0], "it could still act, after its call had been settled"
    process.communicate()


def test_ctrl_c_at_a_terminal_lets_the_call_finish(agent, model, tmp_path):
    process = agent.start("run", "--model-url", model.url, "--mcp", COMMAND, "act", start_new_session=True)
    eventually((tmp_path / "pid").exists)
    os.killpg(process.pid, signal.SIGINT)
    assert any("stopping" in line for line in process.stderr)
    (tmp_path / "go").touch()
    process.communicate()
    assert process.returncode == 130
    assert [result["content"] for result in agent.log(kind="result")] == ["acted"]


@pytest.mark.parametrize(
    ("result", "read"),
    [
        (rb'{"content": [{"text": "\ud83d\ude00 \\ud83d \ude00 \ud83d"}]}', "😀 \\ud83d \ufffd \ufffd"),
        (b'{"content": [{"text": "K\xf6ln"}]}', "K\ufffdln"),
        (rb'{"structuredContent": {"\"NaN": [NaN, -Infinity, -1]}}', r'{"\"NaN":[null,null,-1]}'),
    ],
    ids=["half a pair", "latin-1", "not finite"],
)
def test_a_result_that_is_not_quite_json_is_not_waited_for(agent, configure, tmp_path, result, read):
    (tmp_path / "go").touch()
    (tmp_path / "result").write_bytes(result)
    assert agent("run", configure(mcp=[{"command": COMMAND, "timeout": 120}]), "act").stdout == read + "\n"


def test_a_command_given_as_a_flag_runs_where_it_was_typed(agent, model, tmp_path):
    (tmp_path / "go").touch()
    (tmp_path / "site").mkdir()
    config = agent.configure(model={"url": model.url}).rename(tmp_path / "site/agent.toml")
    assert agent("run", config, "--mcp", COMMAND, "act").stdout == "acted\n"
