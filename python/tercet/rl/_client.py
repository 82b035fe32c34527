"""The part of the sandbox server's HTTP API that rollouts use."""

import base64
import contextlib
import dataclasses
import json
import math
import posixpath
import struct
import threading
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import httpx

from tercet.rl._task import File

_PATIENCE_S = 120  # for an answer that the server or a healthy guest gives at once
_FIRST_USE_S = 3600  # an image's first use fetches and boots it
_LEAST_STALL_S = 3  # a cold guest on a busy host can be this slow
_START = "/process.Process/Start"
_FRAME = struct.Struct(">BI")
_GUEST_REFUSALS = {"invalid_argument", "not_found", "already_exists", "unauthenticated", "failed_precondition"}


class SandboxError(OSError):
    """The sandbox or its server failed. That is never the policy's doing."""


class RefusedError(SandboxError):
    """A healthy guest would not do it, as when a file or a program is missing."""


class Address(NamedTuple):
    api_url: str
    sandbox_url: str
    key: str


@dataclasses.dataclass(frozen=True)
class Sandbox:
    id: str
    token: str = dataclasses.field(repr=False)


class Outcome(NamedTuple):
    output: str
    """Both streams, as they came, without the middle of a long one."""
    status: int | None
    """None if it ran out of time."""
    pid: int | None = None


class Client:
    """May be shared among threads."""

    def __init__(self, address: Address) -> None:
        self.address = address
        self._lock = threading.Lock()
        self._running: set[Sandbox] = set()
        self.is_interrupted = False
        self._http = httpx.Client(
            timeout=_PATIENCE_S,
            limits=httpx.Limits(max_connections=None, max_keepalive_connections=None),
            trust_env=httpx.URL(address.api_url).host not in ("127.0.0.1", "localhost", "::1"),  # no proxy to those
        )

    def close(self) -> None:
        self._http.close()

    @contextlib.contextmanager
    def interrupted(self) -> Iterator[None]:
        """Ends the commands that other threads run, by removing their sandboxes, and lets none start meanwhile."""
        with self._lock:
            self.is_interrupted, running = True, list(self._running)
        try:
            for sandbox in running:
                self.discard(sandbox)
            yield
        finally:
            self.is_interrupted = False

    def check_access(self) -> None:
        self._control("GET", "/v2/sandboxes?limit=1")

    def create(self, template: str, lifetime: float, *, network: bool) -> Sandbox:
        body = {"templateID": template, "timeout": _lease(lifetime), "allow_internet_access": network}
        answer = self._control("POST", "/sandboxes", body, _FIRST_USE_S).json()
        return Sandbox(answer["sandboxID"], answer["envdAccessToken"])

    def pause(self, sandbox: Sandbox) -> None:
        self._control("POST", f"/sandboxes/{sandbox.id}/pause")

    def resume(self, sandbox: Sandbox, lifetime: float) -> None:
        self._control("POST", f"/sandboxes/{sandbox.id}/connect", {"timeout": _lease(lifetime)})

    def snapshot(self, sandbox: Sandbox) -> str:
        return str(self._control("POST", f"/sandboxes/{sandbox.id}/snapshots", {}).json()["snapshotID"])

    def require_no_crash(self, sandbox: Sandbox) -> None:
        """After a crash the server puts a sandbox back to its last snapshot, and later calls succeed."""
        if self._control("GET", f"/sandboxes/{sandbox.id}").json().get("crashes"):
            raise SandboxError("the sandbox crashed")

    def discard(self, thing: Sandbox | str | None) -> None:
        """Removes a sandbox or a snapshot, if it is still there."""
        if thing is not None:
            with contextlib.suppress(SandboxError):
                self._control(
                    "DELETE", f"/sandboxes/{thing.id}" if isinstance(thing, Sandbox) else f"/templates/{thing}"
                )

    def run(
        self,
        sandbox: Sandbox,
        command: Sequence[str],
        *,
        user: str | None,
        folder: str,
        timeout: float,
        output_limit: int = 2000,
        variables: Mapping[str, str] | None = None,
    ) -> Outcome:
        process = {"cmd": command[0], "args": command[1:], "cwd": folder, "envs": variables or {}}
        request = json.dumps({"process": process, "stdin": False}).encode()
        watch = Watch(timeout, time.monotonic())
        headers = {
            "Content-Type": "application/connect+json",
            "Connect-Timeout-Ms": str(math.ceil(timeout * 1000)),
            "Keepalive-Ping-Interval": str(watch.interval),
        }
        output, status, pid = Excerpt(output_limit), None, None
        body = _FRAME.pack(0, len(request)) + request
        with self._using(sandbox), self._guest(sandbox, "POST", _START, user, headers, content=body) as response:
            for message in _messages(response.iter_bytes()):
                event, error = message.get("event", {}), message.get("error")
                is_late = bool(error) and error.get("code") == "deadline_exceeded"
                if is_late or "keepalive" in event:  # the server sends those, even for a frozen guest
                    self._call(sandbox, "/process.Process/List", {})
                watch.hear(time.monotonic())
                pid = event.get("start", {}).get("pid", pid)
                for piece in event.get("data", {}).values():
                    output.add(base64.b64decode(piece))
                if end := event.get("end"):
                    status = 128 + end["signal"] if "signal" in end else end.get("exitCode", 0)
                if is_late and watch.was_stalled:
                    raise SandboxError("the sandbox stood still for much of a command's time")
                if is_late:
                    return Outcome(output.text(), None, pid)
                if error:
                    kind = RefusedError if error.get("code") in _GUEST_REFUSALS else SandboxError
                    raise kind(error.get("message"))
        if status is None:
            raise SandboxError("the sandbox went away during a command")
        return Outcome(output.text(), status, pid)

    def upload(self, sandbox: Sandbox, folder: str, files: Iterable[File], user: str | None) -> None:
        by_mode: dict[int, list[tuple[str, tuple[str, bytes]]]] = {}
        for file in files:
            path = posixpath.join(folder, file.path)
            if file.data is None:
                self.make_folder(sandbox, path, user)
            elif path.isprintable() and not set(path) & set('"\\'):
                by_mode.setdefault(file.mode, []).append(("file", (path, file.data)))
            else:  # a form would escape its name
                self._post_files(sandbox, {"path": path}, file.mode, user, [("file", ("file", file.data))])
        for mode, parts in by_mode.items():
            self._post_files(sandbox, {}, mode, user, parts)

    def download(self, sandbox: Sandbox, path: str, limit: int) -> bytes:
        """At most `limit` bytes of a file."""
        data = bytearray()
        with self._guest(sandbox, "GET", "/files", None, {}, params={"path": path}) as response:
            for piece in response.iter_bytes():
                data += piece
                if len(data) > limit:
                    break
        return bytes(data[:limit])

    def make_folder(self, sandbox: Sandbox, path: str, user: str | None) -> None:
        if self.describe(sandbox, path) is None:
            self._call(sandbox, "/filesystem.Filesystem/MakeDir", {"path": path}, user)

    def remove(self, sandbox: Sandbox, path: str) -> None:
        self._call(sandbox, "/filesystem.Filesystem/Remove", {"path": path})

    def describe(self, sandbox: Sandbox, path: str) -> Any:
        """None if there is no such file."""
        try:
            return self._call(sandbox, "/filesystem.Filesystem/Stat", {"path": path})["entry"]
        except RefusedError:
            return None

    def list_folder(self, sandbox: Sandbox, path: str) -> Any:
        return self._call(sandbox, "/filesystem.Filesystem/ListDir", {"path": path}).get("entries", [])

    def _post_files(self, sandbox: Sandbox, query: dict[str, str], mode: int, user: str | None, parts: Any) -> None:
        query |= {"mode": f"{mode:o}"} | ({"username": user} if user else {})
        with self._guest(sandbox, "POST", "/files", None, {}, params=query, files=parts) as response:
            response.read()

    def _call(self, sandbox: Sandbox, path: str, body: object, user: str | None = None) -> Any:
        with self._guest(sandbox, "POST", path, user, {}, json=body) as response:
            return json.loads(response.read())

    @contextlib.contextmanager
    def _using(self, sandbox: Sandbox) -> Iterator[None]:
        with self._lock:
            if self.is_interrupted:
                raise SandboxError("interrupted")
            self._running.add(sandbox)
        try:
            yield
        finally:
            with self._lock:
                self._running.discard(sandbox)

    @contextlib.contextmanager
    def _guest(
        self, sandbox: Sandbox, method: str, path: str, user: str | None, headers: dict[str, str], **options: Any
    ) -> Iterator[httpx.Response]:
        headers |= {"E2b-Sandbox-Id": sandbox.id, "E2b-Sandbox-Port": "49983", "X-Access-Token": sandbox.token}
        url, auth = self.address.sandbox_url + path, (user, "") if user else None
        with _reaching(url), self._http.stream(method, url, headers=headers, auth=auth, **options) as response:
            if not response.is_success:
                # A guest refuses a command inside the stream, so there any bad status is the server's.
                is_refusal = response.status_code in (400, 401, 404, 409) and path != _START
                raise (RefusedError if is_refusal else SandboxError)(_complaint(response))
            yield response

    def _control(self, method: str, path: str, body: object = None, timeout: float = _PATIENCE_S) -> httpx.Response:
        url = self.address.api_url + path
        with _reaching(url):
            headers = {"X-API-Key": self.address.key}
            response = self._http.request(method, url, json=body, headers=headers, timeout=timeout)
        if not response.is_success:
            raise SandboxError(f"{method} {url} answered {response.status_code}: {_complaint(response)}")
        return response


class Watch:
    """Tells a command that used its time from one whose guest stood still. A healthy one is heard each `interval`."""

    def __init__(self, timeout: float, now: float) -> None:
        self.interval = min(max(1, int(timeout / 20)), _PATIENCE_S // 4)
        self._allowed, self._heard, self._lost = max(_LEAST_STALL_S, timeout / 10), now, 0.0

    def hear(self, now: float) -> None:
        delay, self._heard = now - self._heard - self.interval, now
        if delay > 1:
            self._lost += delay

    @property
    def was_stalled(self) -> bool:
        return self._lost > self._allowed


class Excerpt:
    """The start and the end of a stream of any length."""

    def __init__(self, limit: int) -> None:
        self._limit, self._kept, self._dropped = limit, bytearray(), 0

    def add(self, piece: bytes) -> None:
        self._kept += piece
        excess = max(0, len(self._kept) - self._limit)
        del self._kept[self._limit // 2 : self._limit // 2 + excess]
        self._dropped += excess

    def text(self) -> str:
        gap = f"\n[{self._dropped} bytes left out]\n".encode() if self._dropped else b""
        return (self._kept[: self._limit // 2] + gap + self._kept[self._limit // 2 :]).decode(errors="replace")


def _lease(seconds: float) -> int:
    return math.ceil(seconds) + 5 * _PATIENCE_S


@contextlib.contextmanager
def _reaching(url: str) -> Iterator[None]:
    try:
        yield
    except httpx.HTTPError as error:
        raise SandboxError(f"{url}: {error or type(error).__name__}") from error


def _complaint(response: httpx.Response) -> str:
    try:
        return str(json.loads(response.read())["message"])
    except (ValueError, KeyError, TypeError):
        return response.text[:200]


def _messages(pieces: Iterable[bytes]) -> Iterator[Any]:
    """Those of a Connect stream."""
    buffer = bytearray()
    for piece in pieces:
        buffer += piece
        while len(buffer) >= _FRAME.size and len(buffer) >= (end := _FRAME.size + _FRAME.unpack_from(buffer)[1]):
            yield json.loads(buffer[_FRAME.size : end])
            del buffer[:end]
