"""A real `tercet-sandbox serve` for tests, and ways to look at what it does on the host."""

import http.client
import json
import os
import select
import signal
import subprocess
import time
import urllib.error
import urllib.request
from pathlib import Path

from e2b import Sandbox

ROOT = Path(__file__).resolve().parents[3]
PROGRAM = Path(os.environ.get("TERCET_SANDBOX_PROGRAM") or ROOT / ".venv/bin/tercet-sandbox")
SANITIZER_MARKS = ("ERROR: AddressSanitizer", "ERROR: LeakSanitizer", "runtime error:")
PATIENCE_S = 300


def eventually(condition, seconds=PATIENCE_S):
    """Returns the condition's first true value. The limit only keeps a failing test from hanging."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.05)
    return value


def output(sandbox, command, **options):
    return sandbox.commands.run(command, **{"timeout": PATIENCE_S, **options}).stdout.strip()


def background(sandbox, command, **options):
    """Without the SDK's default timeout, which kills a command after a minute even if nobody listens to it."""
    return sandbox.commands.run(command, **{"background": True, "timeout": 0, **options})


def is_alive(pid):
    """A killed process's first thread is a zombie before the others have gone, and its parent hears only then."""
    try:
        is_zombie = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] == "Z"
        return not is_zombie or len(list(Path(f"/proc/{pid}/task").iterdir())) > 1
    except OSError:
        return False


class Server:
    """Keeps its port over restarts. `popen` goes to subprocess.Popen, as in user=65534 or env={...}."""

    host = "127.0.0.1"
    launcher = ()  # the words before the program

    def __init__(self, state, *flags, program=PROGRAM, **popen):
        self.state = Path(state)
        self.flags = [str(flag) for flag in flags]
        self.program = program
        self.popen = popen
        self.log_path = self.state.with_name(self.state.name + ".log")
        self.process = None
        self.port = 0

    def start(self):
        spares = [] if "--spare-machines" in self.flags else ["--spare-machines", "0"]
        listen = ["--listen", f"{self.host}:{self.port}", "--state", self.state]
        with self.log_path.open("a") as log:
            command = [*self.launcher, self.program, "serve", "--json", *listen, *spares, *self.flags]
            self.process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=log, text=True, **self.popen)
        text = ""
        while not text.rstrip().endswith("}"):
            assert select.select([self.process.stdout], [], [], 300)[0], self.log()
            text += (piece := os.read(self.process.stdout.fileno(), 4096).decode())
            assert piece, self.log()
        self.variables = json.loads(text)
        self.url, self.key = self.variables["E2B_API_URL"], self.variables["E2B_API_KEY"]
        self.port = int(self.url.rpartition(":")[2])
        self.options = {"api_url": self.url, "sandbox_url": self.url, "api_key": self.key}
        return self

    def stop(self, how=signal.SIGTERM):
        self.process.send_signal(how)
        return self.await_end()

    def await_end(self):
        self.process.stdout.close()
        return self.process.wait(120)

    def kill(self):
        self.stop(signal.SIGKILL)

    def close(self):
        """Ends the server and every VMM that it started, and fails if a sanitizer spoke."""
        if self.process and self.process.poll() is None:
            try:
                for sandbox in self.request("GET", "/v2/sandboxes?state=running")[1]:
                    self.request("DELETE", f"/sandboxes/{sandbox['sandboxID']}")
            finally:
                self.stop()
        for pid in self.vmms():
            os.kill(pid, signal.SIGKILL)
        assert not any(mark in self.log() for mark in SANITIZER_MARKS), self.log()

    def log(self):
        return self.log_path.read_text(errors="replace")

    def request(self, method, path, body=None, headers=()):
        """The control plane's status and JSON."""
        data = None if body is None else json.dumps(body).encode()
        headers = {"X-API-Key": self.key, "Content-Type": "application/json", **dict(headers)}
        try:
            reply = urllib.request.urlopen(urllib.request.Request(self.url + path, data, headers, method=method))
        except urllib.error.HTTPError as error:
            reply = error
        with reply:
            return reply.status, json.loads(reply.read() or "null")

    def post_unheard(self, path, body, headers=()):
        """The connection, whose answer has not been read."""
        connection = http.client.HTTPConnection(self.host, self.port, timeout=PATIENCE_S)
        connection.request("POST", path, json.dumps(body), {"X-API-Key": self.key, **dict(headers)})
        return connection

    def create(self, template="base", **options):
        return Sandbox.create(template, **{"timeout": 600, **self.options, **options})

    def connect(self, sandbox_id):
        return Sandbox.connect(sandbox_id, **self.options)

    def cli(self, *arguments, **options):
        options = {"capture_output": True, "text": True, "timeout": 300, "check": False, **options}
        command = [self.program, *map(str, arguments)]
        return subprocess.run(command, env={**os.environ, **self.variables}, **options)  # noqa: PLW1510

    def vmms(self):
        """The live processes whose working folder is, or was, one of this server's machine folders."""
        found = set()
        for process in Path("/proc").glob("[0-9]*"):
            try:
                if (process / "cwd").readlink().parent == self.state / "machines":
                    found.add(int(process.name))
            except OSError:
                continue
        return found
