"""Memory that outlives a worker and goes with its agent. It has no name in a file system, so none is left over."""

import contextlib
import json
import mmap
import os
import socket
import subprocess
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tercet.train.elastic import keeper, pinning
from tercet.train.processes import Process

_SLOTS = 2  # one stays whole while the other is written
_PATIENCE_S = 30.0


class Slot:
    """Numbers, and an index that says what they are. Whatever a kill interrupts, an index that reads is true."""

    def __init__(self, index: int, numbers: int) -> None:
        self._index, self._numbers = index, numbers
        self._mapped = torch.empty(0)
        self._unpin: Callable[[], object] | None = None

    def index(self) -> dict[str, Any] | None:
        try:
            return dict(json.loads(os.pread(self._index, os.fstat(self._index).st_size, 0)))
        except ValueError:
            return None

    def numbers(self) -> Tensor:
        if (size := os.fstat(self._numbers).st_size) != self._mapped.nbytes:
            self._mapped = torch.frombuffer(mmap.mmap(self._numbers, size), dtype=torch.float32)
        return self._mapped

    def begin(self, count: int) -> Tensor:
        os.ftruncate(self._index, 0)
        if count != len(self._mapped):
            if self._unpin:
                self._unpin()
                self._unpin = None
            os.ftruncate(self._numbers, count * torch.float32.itemsize)
        return self.numbers()

    def pin(self) -> None:
        """After `begin`. It lasts while the size stays the same."""
        if not self._unpin:
            self._unpin = pinning.pin(self._mapped, self)

    def commit(self, index: dict[str, Any]) -> None:
        os.pwrite(self._index, json.dumps(index).encode(), 0)


def open_slots(agent: Process, local_rank: int) -> list[Slot]:
    """Those that this worker's predecessor had, or new ones."""
    name = f"\0tercet-replicas-{agent.pid}-{agent.started}-{local_rank}"
    try:
        files = _from_keeper(name)
    except ConnectionRefusedError:
        files = [os.memfd_create("tercet-replica") for _ in range(2 * _SLOTS)]
        _start_keeper(name, agent, files)
    return [Slot(*files[start : start + 2]) for start in range(0, len(files), 2)]


def _from_keeper(name: str) -> list[int]:
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as connection:
        connection.settimeout(_PATIENCE_S)
        connection.connect(name)
        if not keeper.is_own_user(connection):
            raise PermissionError(f"another user has taken the socket @{name[1:]}")
        files = socket.recv_fds(connection, 16, 2 * _SLOTS)[1]
    if len(files) != 2 * _SLOTS:
        raise OSError("their keeper did not hand them over")
    return files


def _start_keeper(name: str, agent: Process, files: list[int]) -> None:
    with contextlib.ExitStack() as stack:
        listener = stack.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET))
        listener.bind(name)
        listener.listen()
        stat = os.open(f"/proc/{agent.pid}/stat", os.O_RDONLY)
        stack.callback(os.close, stat)
        descriptors = [stat, listener.fileno(), *files]
        # In a session of its own, since torchrun signals a worker's whole group.
        process = subprocess.Popen(
            [sys.executable, "-I", "-S", keeper.__file__, *map(str, descriptors)],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            pass_fds=descriptors,
            cwd="/",
            start_new_session=True,
        )
        process.returncode = 0  # nobody is to wait for it
