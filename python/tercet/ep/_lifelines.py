"""Tells when a peer on this machine has ended, so that nobody waits for it until the deadline."""

import contextlib
import os
import select
import weakref
from pathlib import Path

from tercet.ep._group import Group


class Lifelines:
    def __init__(self, group: Group) -> None:
        """Collective. A peer whose process this one cannot see is left to the deadline."""
        namespace = Path("/proc/self/ns/pid")
        own = namespace.stat().st_ino if namespace.exists() else None
        self._ranks: dict[int, int] = {}
        self._poll = select.poll()
        for rank, (theirs, pid) in enumerate(group.gather("watching the peers", [own, os.getpid()])):
            with contextlib.suppress(OSError, AttributeError):  # before Linux 5.3
                if own is not None and theirs == own and rank != group.rank:
                    handle = os.pidfd_open(pid)
                    weakref.finalize(self, os.close, handle)
                    self._ranks[handle] = rank
                    self._poll.register(handle)

    def ended(self) -> list[int]:
        return sorted(self._ranks[handle] for handle, _ in self._poll.poll(0))
