"""Runs the real `tercet-agent`, and writes its configurations."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parents[3]
PROGRAM = Path(os.environ.get("TERCET_AGENT_PROGRAM") or ROOT / ".venv/bin/tercet-agent")
SANITIZER_MARKS = ("ERROR: AddressSanitizer", "ERROR: LeakSanitizer", "runtime error:")
IN_DOUBT, WAITING, GAVE_UP = 3, 4, 5
QUICK_LINKS = {"debounce": 0, "first_backoff": 0.02, "longest_backoff": 0.1, "patience": 120}
IMPATIENT = {"patience": 0.2}  # for a link that stays down
# For a timeout that must run out, but not before something has begun. The first is enough unless the machine is busy.
GROWING_TIMEOUTS = (2, 8, 32, 128)


def eventually(condition, seconds=300):
    """Returns the condition's first true value. The limit only keeps a failing test from hanging."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.01)
    return value


def toml_value(value):
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key} = {toml_value(each)}" for key, each in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(toml_value, value)) + "]"
    return json.dumps(str(value) if isinstance(value, Path) else value, ensure_ascii=False)


class Agent:
    """agent("run", ..., status=0) gives the finished process; status=None takes any. Its default state is `state`."""

    def __init__(self, folder, prefix=()):
        self.folder = folder
        self.state = folder / "state"
        self.prefix = list(prefix)
        self.started = []

    def start(self, *arguments, env=None, **options):
        variables = {**os.environ, "TERCET_AGENT_STATE": str(self.state), **(env or {})}
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        options = {**pipes, "text": True, "cwd": self.folder, **options}
        self.started = [process for process in self.started if process.returncode is None]
        self.started.append(subprocess.Popen([*self.prefix, PROGRAM, *map(str, arguments)], env=variables, **options))
        return self.started[-1]

    def __call__(self, *arguments, status=0, input=None, timeout=300, **options):
        if input is not None:
            options["stdin"] = subprocess.PIPE
        process = self.start(*arguments, **options)
        done = subprocess.CompletedProcess(arguments, None, *process.communicate(input, timeout))
        done.returncode = process.returncode
        assert not any(mark in str(done.stderr) for mark in SANITIZER_MARKS), done.stderr
        assert status in (None, done.returncode), f"exit status {done.returncode}\n{done.stdout}\n{done.stderr}"
        return done

    def json(self, *arguments, **options):
        return json.loads(self(*arguments, "--json", **options).stdout)

    def log(self, *arguments, kind=None):
        """A run's records, or the bodies of those of one kind."""
        records = [json.loads(line) for line in self("log", "--json", *arguments).stdout.split("\n")[:-1]]
        return records if kind is None else [each["record"] for each in records if each["kind"] == kind]

    def configure(self, **settings):
        path = self.folder / "agent.toml"
        path.write_text("".join(f"{key} = {toml_value(value)}\n" for key, value in settings.items()))
        return path

    def close(self):
        for process in self.started:
            if process.returncode is None:
                process.kill()
                process.communicate()


class Ledger:
    """The tools of ledger_server.py, and what they did."""

    def __init__(self, folder):
        self.file = folder / "ledger.jsonl"
        self.command = [sys.executable, "-S", str(Path(__file__).with_name("ledger_server.py")), str(self.file)]

    def entries(self):
        return [json.loads(line) for line in self.file.read_text().splitlines()] if self.file.exists() else []

    def texts(self):
        return [entry["text"] for entry in self.entries()]

    def open_gate(self):
        self.file.with_suffix(".gate").touch()
