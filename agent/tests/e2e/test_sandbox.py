"""Shell and file tools in real guests, in a network with no route out."""

import contextlib
import http.client
import os
import shutil
import signal
import subprocess
import sys

import pytest
from agent_harness import GROWING_TIMEOUTS, IN_DOUBT, ROOT, eventually
from peers import own_network
from scripted_model import BackgroundServer, JsonHandler, call, results, say

sys.path.append(str(ROOT / "sandbox/tests/e2e"))
import harness

# /dev/shm is the guest's memory, and the home folder is on its disk.
MARK = "echo -n {} | tee -a /dev/shm/marks >> ~/marks; cat /dev/shm/marks; echo -n ' '; cat ~/marks"


@pytest.fixture(scope="module", autouse=True)
def sandboxes(tmp_path_factory):
    if not harness.PROGRAM.exists() or not shutil.which("qemu-system-x86_64"):
        pytest.skip("tercet-sandbox or QEMU is not installed")
    environment = {name: value for name, value in os.environ.items() if not name.startswith("E2B_")}
    environment.setdefault("TERCET_CACHE", str(ROOT / "build/sandbox-cache"))
    # The kernel and the image come from the package mirror, so they are built while that can be reached.
    first_use = [harness.PROGRAM, "run", "--network", "user", "--no-outbound", "base", "--", "true"]
    subprocess.run(first_use, check=True, env=environment)
    with own_network():
        server = harness.Server(tmp_path_factory.mktemp("sandboxes") / "state", "--network", "user", env=environment)
        yield server.start()
        server.close()
    shutil.rmtree(server.state)


class Relay(JsonHandler):
    """Passes a request on, and lets the test act before the agent sees the answer."""

    def relay(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.server.owner.port)) as onward:
            onward.request(self.command, self.path, body, dict(self.headers))
            reply = onward.getresponse()
            data = reply.read()
        self.server.owner.after(f"{self.command} {self.path}")
        self.send_response(reply.status)
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)

    do_GET = do_POST = do_DELETE = relay


@pytest.fixture
def relay(sandboxes):
    with contextlib.closing(BackgroundServer(Relay)) as server:
        server.port = sandboxes.port
        yield server


@pytest.fixture
def with_sandbox(configure, sandboxes, monkeypatch):
    monkeypatch.setenv("E2B_API_KEY", sandboxes.key)

    def write(tables=None, **settings):
        return configure(mcp=[], sandbox={"url": sandboxes.url} | settings, **tables or {})

    yield write
    assert machines(sandboxes) == []


def machines(sandboxes):
    return sandboxes.request("GET", "/v2/sandboxes")[1]


def crash(sandboxes):
    for pid in sandboxes.vmms():
        os.kill(pid, signal.SIGKILL)


def marking(letters):
    def reply(request):
        done = results(request)
        return call("shell", command=MARK.format(letters[len(done)])) if len(done) < len(letters) else say(done[-1])

    return reply


def test_shell_and_files(agent, model, with_sandbox, sandboxes):
    def look_at_the_machine(_request):
        [machine] = machines(sandboxes)
        seen.append(sandboxes.request("GET", f"/sandboxes/{machine['sandboxID']}")[1])
        return call("read_file", path=path)

    seen, path, text = [], "/new folder/a&b=$(c)?.txt", "Grüße\r\n'$HOME'\n"
    model.script(
        call("write_file", path=path, content=text),
        look_at_the_machine,
        call("read_file", path="/missing"),
        call("shell", command=r"printf 'out\377'; echo err >&2; exit 3"),
        call("shell", command="echo first; head -c 1000000 /dev/zero | tr '\\0' x; echo last"),
        say("done"),
    )
    agent("run", with_sandbox(), "work")
    _, read, missing, failed, long = (record["content"] for record in agent.log(kind="result"))
    assert (seen[0]["state"], seen[0]["allowInternetAccess"]) == ("paused", False)
    assert read == text
    assert "/missing" in missing
    assert sorted(failed) == sorted("out\ufffderr\n[exit status 3]")  # the two streams may overtake each other
    assert long.startswith("first\n")
    assert long.endswith("xlast\n")
    assert f"[{1000011 - 65536} bytes left out]" in long


def test_a_command_that_runs_out_of_time_keeps_its_output(agent, model, with_sandbox):
    note = "[the command ran out of time, and was killed]"
    for timeout in GROWING_TIMEOUTS:
        model.script(call("shell", command="echo begun; sleep 600"), say("done"))
        agent("run", with_sandbox(timeout=timeout), "work")
        if (result := agent.log(kind="result")[0]["content"]) != note:
            break
    assert result == f"begun\n{note}"


def test_memory_and_disk_change_once_wherever_the_agent_is_killed(agent, model, with_sandbox, relay):
    # Each life ends once the server has done the next of these. Every snapshot that is then uncommitted is a trap.
    points = [
        "POST /sandboxes$",
        "Start",
        "snapshots",
        "pause",
        "resume",
        "DELETE",
        "Start",
        "pause",
        "resume",
        "Start",
    ]

    def after(request):
        if points and points[0] in request + "$":
            points.pop(0)
            life.kill()

    relay.after = after
    model.script(marking("abcd"))
    config = with_sandbox(url=relay.origin)
    while True:
        life = agent.start("run", config, "mark", "--id", "marks")
        answer, errors = life.communicate()
        if life.returncode != -signal.SIGKILL:
            break
    assert (answer, points) == ("abcd abcd\n", []), errors


def test_a_machine_that_crashes_before_its_snapshot_loses_nothing(agent, model, with_sandbox, relay, sandboxes):
    commands = []

    def after(request):
        if "Start" in request:
            commands.append(request)
            if len(commands) == 2:  # the server puts the machine back by itself, to before the command
                [machine] = machines(sandboxes)
                crash(sandboxes)
                eventually(lambda: sandboxes.request("GET", f"/sandboxes/{machine['sandboxID']}")[1]["crashes"])

    relay.after = after
    model.script(marking("ab"))
    assert agent("run", with_sandbox(url=relay.origin), "mark").stdout == "ab ab\n"
    assert len(commands) == 3

    relay.after = lambda request: "Start" in request and crash(sandboxes)
    model.script(marking("a"))
    assert "the machine crashed" in agent("run", with_sandbox(url=relay.origin), "mark").stdout


def test_a_fork_rewinds_memory_and_disk(agent, model, with_sandbox):
    model.script(marking("abc"))
    assert agent("run", with_sandbox(), "mark", "--id", "first").stdout == "abc abc\n"
    for step, letters in (1, "axy"), (0, "z"):
        model.script(marking(letters))
        assert agent("resume", agent.json("fork", "first", "--at", step)["run"]).stdout == f"{letters} {letters}\n"


def test_a_delegate_shares_the_machine_of_its_caller(agent, model, with_sandbox):
    a, b, c = (call("shell", command=MARK.format(letter)) for letter in "abc")
    model.script(a, call("clerk", task="mark"), b, say("marked"), c, lambda request: say(results(request)[-1]))
    config = with_sandbox({"agent": {"delegates": ["clerk"]}, "agents": {"clerk": {}}})
    assert agent("run", config, "mark").stdout == "abc abc\n"


def test_with_outbound_access_a_command_can_be_in_doubt(agent, model, with_sandbox, relay):
    relay.after = lambda request: "Start" in request and life.kill()
    model.script(marking("a"))
    life = agent.start("run", with_sandbox(url=relay.origin, outbound=True), "mark")
    life.communicate()
    assert agent.json("resume", status=IN_DOUBT)["call_in_doubt"]["tool"] == "shell"
    assert agent("resume", "--settle", "retry").stdout == "a a\n"
