"""llama.cpp's server with a real model of 350M parameters, and the evaluation that runs on them."""

import json
import re
import subprocess
import sys

import pytest
from agent_harness import PROGRAM, ROOT, eventually
from real_parts import build_meter, free_port, listens, llama_server, model_file
from scripted_model import call, results, say

sys.path.append(str(ROOT / "bench/agent_help"))
import evaluate


@pytest.fixture(scope="module")
def llama_url():
    port = free_port()
    flags = ["--model", model_file(), "--port", str(port), "--ctx-size", "1024", "--parallel", "1", "--offline"]
    with subprocess.Popen([llama_server(), *flags, "--threads", "1", "--log-disable"]) as server:
        eventually(lambda: server.poll() is not None or listens(port))
        yield f"http://127.0.0.1:{port}"
        server.kill()


def run_on(agent, folder, url, settings, task, status=0):
    (folder / "agent.toml").write_text(f'state = "state"\n[model]\nurl = "{url}"\n{settings}')
    return agent("run", "--json", folder / "agent.toml", task, status=status)


@pytest.mark.parametrize("settings", ["stream = true", "stream = false", "constrained = true"])
def test_the_model_calls_a_tool_and_reports_its_result(agent, llama_url, tmp_path, settings):
    meter = build_meter(tmp_path / "meter")
    settings += f'\nreply_tokens = 96\n[[mcp]]\ncommand = ["{meter}"]'
    report = json.loads(run_on(agent, tmp_path, llama_url, settings, "What does the water meter read?").stdout)
    assert re.search("4,?821", report["answer"])


def test_the_servers_own_limit_on_context_is_named(agent, llama_url, tmp_path):
    done = run_on(agent, tmp_path, llama_url, "context_tokens = 100000", "word " * 2000, status=1)
    assert "context" in done.stderr


def test_the_evaluation_tells_right_from_wrong():
    task = evaluate.Task("change", "", ["5.3"], [["set_speed", "M-2", 0]])
    assert evaluate.grade(task, "It is 5.3.", task.changes) == (True, False)
    assert evaluate.grade(task, "It is 5.3.", []) == (False, False)
    assert evaluate.grade(task, "It is 5.3.", task.changes * 2) == (False, True)
    assert evaluate.grade(task, "It is 5.3.", [["set_speed", "M-1", 0]]) == (False, True)
    assert not any(evaluate.grade(task, wrong, task.changes)[0] for wrong in ["15.3", "5.35", "-5.3", "5.3.1", "553"])


@pytest.mark.usefixtures("agent")
def test_the_evaluation_runs_each_arm(model, tmp_path, capsys):
    task = {"kind": "change", "task": "zzz", "answer": ["ordered"], "changes": [["order_part", "P-100", 2]]}
    (tmp_path / "tasks.jsonl").write_text(json.dumps(task))
    model.script(lambda request: say("ordered") if results(request) else call("order_part", part="P-100", quantity=2))
    evaluate.main([model.url, "--tasks", str(tmp_path / "tasks.jsonl"), "--program", str(PROGRAM)])
    assert re.findall(r"\| (\w+) \| 1 of 1 ", capsys.readouterr().out) == list(evaluate.ARMS)
