"""Processes of this machine, known by more than an id that the kernel may give out again."""

import contextlib
import ctypes
import os
import signal
from pathlib import Path
from typing import NamedTuple

_PR_SET_PDEATHSIG = 1
_STATE, _PARENT, _THREADS, _STARTED = 0, 1, 17, 19  # of /proc/PID/stat, after the name


class Process(NamedTuple):
    pid: int
    started: int

    @classmethod
    def of(cls, pid: int) -> "Process":
        fields = _stat(pid)
        return cls(pid, int(fields[_STARTED]) if fields else -1)

    @property
    def exists(self) -> bool:
        """Until its parent has waited for it."""
        return bool(self._status())

    @property
    def is_alive(self) -> bool:
        """A process holds its files and locks until its last thread has gone."""
        fields = self._status()
        return bool(fields) and (fields[_STATE] not in (b"Z", b"X") or int(fields[_THREADS]) > 1)

    @property
    def is_stopped(self) -> bool:
        return self._status()[:1] == [b"T"]

    def send(self, number: int) -> None:
        if self.exists:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def _status(self) -> list[bytes]:
        fields = _stat(self.pid)
        return fields if fields and int(fields[_STARTED]) == self.started else []


def own_agent() -> Process:
    """The torchrun that started this worker, perhaps through a script."""
    pid = os.getppid()
    with contextlib.suppress(OSError, IndexError):
        while b"\0TORCHELASTIC_RUN_ID=" in b"\0" + Path(f"/proc/{pid}/environ").read_bytes():
            pid = int(_stat(pid)[_PARENT]) or os.getppid()
            if pid == os.getppid():
                break
    return Process.of(pid)


def on_parents_death(number: signal.Signals) -> None:
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, number)


def _stat(pid: int) -> list[bytes]:
    try:
        return Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
    except OSError:
        return []
