"""The baseline: plain QEMU with a sandbox's machine, kernel, agent and image, and none of our tricks."""

import contextlib
import dataclasses
import json
import os
import shutil
import socket
import struct
import subprocess
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from tercet.bench.sandbox_server import DISK_MIB, Server

_MIB, _SECTOR = 1 << 20, 4096
_EROFS_MAGIC = b"\xe2\xe1\xf5\xe0"
_COPIED_OPTIONS = ("-machine", "-bios", "-accel", "-cpu", "-smp", "-m", "-object", "-global", "-device")
_LIMIT_S = 120


@dataclasses.dataclass(frozen=True)
class Recipe:
    """Taken from a running sandbox, so that it cannot drift from what the server does."""

    machine: Sequence[str]
    kernel_line: str
    kernel: Path
    initramfs: Path
    modules: Path
    image: Path

    @classmethod
    def of(cls, server: Server) -> "Recipe":
        sandbox = server.create()
        kernel_line = server.run(sandbox, "cat", "/proc/cmdline").partition(" virtio_mmio.device")[0].strip()
        words = Path(f"/proc/{min(server.machines(with_guest=True))}/cmdline").read_text().split("\0")
        server.kill(sandbox)
        options = [word for at, name in enumerate(words) if name in _COPIED_OPTIONS for word in words[at : at + 2]]
        disks = {block: path for path in server.state.glob("**/layers/*") if (block := _erofs_superblock(path))}
        for modules in _cache_folder().glob("kernels-v1/*/modules.erofs"):
            if disks.pop(_erofs_superblock(modules), None) and len(disks) == 1:
                initramfs = max(modules.parent.glob("initramfs/*"), key=lambda path: path.stat().st_mtime_ns)
                kernel = modules.with_name("vmlinuz")
                return cls([words[0], *options], kernel_line, kernel, initramfs, modules, disks.popitem()[1])
        raise OSError("cannot find the server's kernel and image for plain QEMU")


def measure(recipe: Recipe, folder: Path, repeats: int) -> dict[str, list[float]]:
    """Milliseconds to boot, to save and to restore, and the size of what was saved."""
    samples: dict[str, list[float]] = {"qemu_boot": [], "qemu_save": [], "qemu_restore": [], "qemu_saved": []}
    boot = ("-kernel", str(recipe.kernel), "-initrd", str(recipe.initramfs), "-append", recipe.kernel_line)
    disk, saved = folder / "disk", folder / "saved"
    writable_at = _write_disk(recipe, disk)
    for _ in range(repeats):
        _format(disk, writable_at)
        start = time.perf_counter()
        with _start(recipe, disk, boot) as qemu:
            qemu.greet()
            samples["qemu_boot"].append((time.perf_counter() - start) * 1e3)
            # By default QEMU holds a migration to 128 MiB/s.
            qemu.execute("migrate-set-parameters", {"max-bandwidth": 1 << 40})
            with saved.open("xb") as file:
                start = time.perf_counter()
                qemu.execute("stop")
                qemu.migrate("migrate", file.fileno())
                os.fsync(file.fileno())
                samples["qemu_save"].append((time.perf_counter() - start) * 1e3)
        samples["qemu_saved"].append(saved.stat().st_size / _MIB)
        start = time.perf_counter()
        with _start(recipe, disk, (*boot, "-incoming", "defer", "-S")) as qemu, saved.open("rb") as source:
            qemu.migrate("migrate-incoming", source.fileno())
            qemu.execute("cont")
            qemu.greet()
            samples["qemu_restore"].append((time.perf_counter() - start) * 1e3)
        saved.unlink()
    disk.unlink()
    return samples


class _Qemu:
    def __init__(self, monitor: socket.socket, agent: socket.socket) -> None:
        self._monitor, self._agent = monitor, agent
        self._unread = b""
        self._events: list[dict[str, Any]] = []
        self.execute("qmp_capabilities")
        self.execute("migrate-set-capabilities", {"capabilities": [{"capability": "events", "state": True}]})

    def execute(self, command: str, arguments: object = None, fds: Sequence[int] = ()) -> None:
        request = json.dumps({"execute": command, "arguments": arguments or {}}).encode()
        if fds:
            socket.send_fds(self._monitor, [request], fds)
        else:
            self._monitor.sendall(request)
        while "return" not in (message := self._receive()):
            if "error" in message:
                raise OSError(f"plain QEMU refused {command}: {message['error']['desc']}")
            self._events.append(message)

    def migrate(self, command: str, fd: int) -> None:
        self.execute("getfd", {"fdname": "file"}, [fd])
        self.execute(command, {"uri": "fd:file"})
        while True:
            event = self._events.pop(0) if self._events else self._receive()
            status = event["data"]["status"] if event.get("event") == "MIGRATION" else None
            if status == "completed":
                return
            if status == "failed":
                raise OSError(f"plain QEMU's {command} failed")

    def greet(self) -> None:
        """Until the agent answers the greeting of sandbox/protocol/session.cpp, as it must in a create too."""
        nonce, answer = os.urandom(16), b""
        texts = (os.urandom(32), b"plain", os.urandom(16).hex().encode())
        identity = struct.pack("<q", time.time_ns()) + b"".join(map(_counted, texts)) + bytes((198, 18, 0, 3))
        greeting = struct.pack("<I", 1) + _counted(nonce) + os.urandom(8) + bytes(8) + identity
        frame = bytes(4096) + struct.pack("<BHI", 1, len(greeting), 0) + greeting + b"\x7e"
        deadline = time.monotonic() + _LIMIT_S
        self._agent.settimeout(1)
        self._agent.sendall(frame)
        while nonce not in answer:
            try:
                answer += _receive_some(self._agent)
            except TimeoutError:
                if time.monotonic() > deadline:
                    raise OSError("plain QEMU's guest did not answer") from None

    def _receive(self) -> dict[str, Any]:
        while b"\n" not in self._unread:
            self._unread += _receive_some(self._monitor)
        line, _, self._unread = self._unread.partition(b"\n")
        return dict(json.loads(line))


@contextlib.contextmanager
def _start(recipe: Recipe, disk: Path, options: Sequence[str]) -> Iterator[_Qemu]:
    (monitor, monitor_end), (agent, agent_end) = socket.socketpair(), socket.socketpair()
    monitor.settimeout(_LIMIT_S)
    command = [
        *recipe.machine,
        *("-nodefaults", "-no-user-config", "-no-reboot", "-display", "none", "-serial", "null"),
        *("-chardev", f"socket,id=qmp,fd={monitor_end.fileno()}", "-mon", "chardev=qmp,mode=control"),
        *("-chardev", f"socket,id=agent,fd={agent_end.fileno()}", "-netdev", "user,id=net,restrict=on,ipv6=off"),
        *("-blockdev", json.dumps({"driver": "file", "node-name": "disk", "filename": str(disk)})),
        *options,
    ]
    with monitor, agent:
        with monitor_end, agent_end:
            process = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, pass_fds=(monitor_end.fileno(), agent_end.fileno())
            )
        try:
            yield _Qemu(monitor, agent)
        finally:
            process.kill()
            process.wait()


def _write_disk(recipe: Recipe, disk: Path) -> int:
    """Lays out the three partitions that the agent expects, and returns where the writable one starts."""
    table, start = b"", _MIB
    with disk.open("xb") as file:
        for source in (recipe.modules, recipe.image, None):
            length = -(-source.stat().st_size // _MIB) * _MIB if source else DISK_MIB * _MIB
            table += struct.pack("<4xB3xII", 0x83, start // _SECTOR, length // _SECTOR)
            if source:
                file.seek(start)
                with source.open("rb") as contents:
                    shutil.copyfileobj(contents, file, _MIB)
                start += length
        file.seek(446)
        file.write(table.ljust(64, b"\0") + b"\x55\xaa")
    return start


def _format(disk: Path, start: int) -> None:
    os.truncate(disk, start)
    os.truncate(disk, start + DISK_MIB * _MIB)
    mke2fs = shutil.which("mke2fs", path=f"{os.environ.get('PATH', os.defpath)}:/usr/sbin:/sbin") or "mke2fs"
    extended = f"offset={start},nodiscard,lazy_itable_init=1,lazy_journal_init=1,root_owner=0:0"
    if subprocess.call([mke2fs, "-qF", "-t", "ext4", "-b", "4096", "-E", extended, disk, f"{DISK_MIB}m"]):
        raise OSError("mke2fs could not format plain QEMU's disk")
    with disk.open("rb") as file:
        os.fsync(file.fileno())  # or the save would be charged for it


def _erofs_superblock(path: Path) -> bytes:
    with contextlib.suppress(FileNotFoundError), path.open("rb") as file:  # the server may have collected it
        block = os.pread(file.fileno(), 128, 1024)
        return block if block.startswith(_EROFS_MAGIC) else b""
    return b""


def _cache_folder() -> Path:
    general = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    return Path(os.environ.get("TERCET_CACHE") or Path(general, "tercet"))


def _counted(text: bytes) -> bytes:
    return struct.pack("<I", len(text)) + text


def _receive_some(connection: socket.socket) -> bytes:
    if received := connection.recv(65536):
        return received
    raise OSError("plain QEMU ended")
