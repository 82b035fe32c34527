"""A sandbox server of the benchmark's own, and a client for it."""

import base64
import contextlib
import dataclasses
import http.client
import json
import math
import os
import re
import struct
import subprocess
import threading
import time
import urllib.parse
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from tercet import native

Samples = dict[str, list[float]]

MEMORY_MIB = 512
DISK_MIB = 8192
SPARES = 16

_LIFETIME = {"timeout": 6 * 3600}
_REQUEST_LIMIT_S = 1800  # the first request may build the base image
_IDLE_CONNECTION_S = 300  # the server closes one after ten minutes


@dataclasses.dataclass(frozen=True)
class Sandbox:
    id: str
    token: str

    @classmethod
    def described_by(cls, fields: dict[str, str]) -> "Sandbox":
        return cls(fields["sandboxID"], fields["envdAccessToken"])


@dataclasses.dataclass(frozen=True)
class Reply:
    headers: http.client.HTTPMessage
    body: bytes

    def json(self) -> Any:
        return json.loads(self.body)

    def stall_ms(self) -> float:
        return float(self.headers["Server-Timing"].partition("dur=")[2])


class Server:
    """Each thread keeps one connection open, as the SDK does."""

    def __init__(self, pid: int, state: Path, variables: dict[str, str], spares: int) -> None:
        self.pid, self.state, self.spares = pid, state, spares
        self._address = urllib.parse.urlsplit(variables["E2B_API_URL"]).netloc
        self._key = variables["E2B_API_KEY"]
        self._connections: dict[int, tuple[http.client.HTTPConnection, float]] = {}

    def close(self) -> None:
        for connection, _ in self._connections.values():
            connection.close()

    def create(self, template: str = "base", metadata: dict[str, str] | None = None) -> Sandbox:
        request = {"templateID": template, "metadata": metadata or {}, **_LIFETIME}
        return Sandbox.described_by(self.control("POST", "/sandboxes", request).json())

    def kill(self, *sandboxes: Sandbox) -> None:
        for sandbox in sandboxes:
            self.control("DELETE", f"/sandboxes/{sandbox.id}")

    def pause(self, sandbox: Sandbox) -> None:
        self.control("POST", f"/sandboxes/{sandbox.id}/pause")

    def resume(self, sandbox: Sandbox) -> Sandbox:
        self.control("POST", f"/sandboxes/{sandbox.id}/connect", _LIFETIME)
        return sandbox

    def snapshot(self, sandbox: Sandbox) -> Reply:
        return self.control("POST", f"/sandboxes/{sandbox.id}/snapshots")

    def fork(self, sandbox: Sandbox, count: int) -> tuple[list[Sandbox], float]:
        """The forks, and the stall that the server reports."""
        reply = self.control("POST", f"/sandboxes/{sandbox.id}/fork", {"count": count, **_LIFETIME})
        if failures := [entry["error"] for entry in reply.json() if "sandbox" not in entry]:
            raise OSError(f"{len(failures)} of {count} forks failed: {failures[0]}")
        return [Sandbox.described_by(entry["sandbox"]) for entry in reply.json()], reply.stall_ms()

    def ask(self, sandbox: Sandbox) -> None:
        """Lists the guest's processes, which only the guest knows."""
        self._data(sandbox, "List", "application/json", b"{}")

    def run(self, sandbox: Sandbox, *command: str) -> str:
        request = json.dumps({"process": {"cmd": command[0], "args": command[1:]}}).encode()
        stream = self._data(sandbox, "Start", "application/connect+json", struct.pack(">BI", 0, len(request)) + request)
        events = [message.get("event", message) for message in _messages(stream)]
        if not any(event.get("end", {}).get("exited") and not event["end"].get("exitCode") for event in events):
            raise OSError(f"{command[0]} failed in the guest: {events[-2:]}")
        return b"".join(base64.b64decode(event.get("data", {}).get("stdout", "")) for event in events).decode()

    def metric(self, pattern: str) -> str:
        """The pattern's first group in /metrics."""
        found = re.search(pattern, self.control("GET", "/metrics").body.decode(), re.MULTILINE)
        if not found:
            raise OSError(f"the server's metrics lack {pattern}")
        return found[1]

    def count(self, state: str) -> int:
        return int(self.metric(rf'^tercet_sandbox_sandboxes{{state="{state}"}} (\d+)'))

    def rest(self) -> None:
        """Waits until the spare VMMs are back."""
        deadline = time.monotonic() + 120
        while int(self.metric(r"^tercet_sandbox_spare_machines (\d+)")) < self.spares:
            if time.monotonic() > deadline:
                raise OSError("the server did not start its spare VMMs")
            time.sleep(0.02)
        time.sleep(0.02)

    def machines(self, *, with_guest: bool = False) -> set[int]:
        """The VMMs' process ids. One with a guest has its memory mapped from the state folder."""
        found = set()
        for process in Path("/proc").glob("[0-9]*"):
            with contextlib.suppress(OSError):  # it has ended
                name, _, status = (process / "stat").read_text(errors="replace").rpartition(")")
                is_ours = "(qemu" in name and int(status.split()[1]) == self.pid
                if is_ours and (not with_guest or str(self.state) in (process / "maps").read_text()):
                    found.add(int(process.name))
        return found

    def control(self, method: str, path: str, body: object = None) -> Reply:
        headers = {"X-API-Key": self._key, "Content-Type": "application/json"}
        return self._request(method, path, headers, json.dumps(body or {}).encode() if method == "POST" else None)

    def _data(self, sandbox: Sandbox, call: str, content_type: str, body: bytes) -> bytes:
        headers = {
            "E2b-Sandbox-Id": sandbox.id,
            "E2b-Sandbox-Port": "49983",
            "X-Access-Token": sandbox.token,
            "Content-Type": content_type,
        }
        return self._request("POST", f"/process.Process/{call}", headers, body).body

    def _request(self, method: str, path: str, headers: dict[str, str], body: bytes | None) -> Reply:
        thread = threading.get_ident()
        if thread not in self._connections:
            self._connections[thread] = http.client.HTTPConnection(self._address, timeout=_REQUEST_LIMIT_S), -math.inf
        connection, last_used = self._connections[thread]
        if time.monotonic() - last_used > _IDLE_CONNECTION_S:
            connection.close()
        self._connections[thread] = connection, -math.inf  # one that fails is not used again
        connection.request(method, path, body, headers)
        response = connection.getresponse()
        reply = Reply(response.headers, response.read())
        self._connections[thread] = connection, time.monotonic()
        if response.status >= 300:
            raise OSError(f"{method} {path} answered {response.status}: {reply.body.decode(errors='replace')}")
        return reply


@contextlib.contextmanager
def serve(state: Path, accelerator: str, spares: int = SPARES, flags: Sequence[str] = ()) -> Iterator[Server]:
    options: Sequence[object] = (
        *("--listen", "127.0.0.1:0", "--state", state, "--accelerator", accelerator, "--spare-machines", spares),
        *("--memory", MEMORY_MIB, "--disk", DISK_MIB, "--no-outbound", "--json", *flags),
    )
    command = [str(native.program("tercet-sandbox")), "serve", *map(str, options)]
    with subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, text=True) as process:
        try:
            announcement = ""
            for line in process.stdout or ():
                announcement += line
                if line.rstrip().endswith("}"):
                    break
            else:
                raise OSError(f"the sandbox server ended with status {process.wait()}")
            with contextlib.closing(Server(process.pid, state, json.loads(announcement), spares)) as server:
                yield server
        finally:
            process.terminate()  # which ends its VMMs too
            process.wait()


def proc_mib(file: str, label: str) -> float:
    found = re.search(rf"^{label}:\s*(\d+) kB", Path("/proc", file).read_text(), re.MULTILINE)
    if not found:
        raise OSError(f"/proc/{file} lacks {label}")
    return int(found[1]) / 1024


def pss_mib(pid: int) -> float:
    return proc_mib(f"{pid}/smaps_rollup", "Pss")


def disk_mib(folder: Path) -> float:
    blocks = 0
    for parent, folders, files in os.walk(folder):
        for name in folders + files:
            with contextlib.suppress(FileNotFoundError):
                blocks += Path(parent, name).lstat().st_blocks
    return blocks / 2048


def _messages(stream: bytes) -> Iterator[dict[str, Any]]:
    while stream:
        end = 5 + struct.unpack_from(">I", stream, 1)[0]
        yield json.loads(stream[5:end])
        stream = stream[end:]
