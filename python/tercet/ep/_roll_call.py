"""Finds who holds up a collective, through the process group's store.

A rank that waits keeps answering, whichever collective it is in. So one that is held up itself is never blamed, and one
that freezes while it waits is."""

import contextlib
import time

import torch.distributed as dist

from tercet.ep._group import Group

_PERIOD_S = 0.1
_GAVE_UP = 2**40  # added to a rank's answers, after which it counts as there for good

Marks = list[int] | None  # each rank's answers so far, unless the store is gone


class RollCall:
    def __init__(self, group: Group) -> None:
        """Collective."""
        self._group = group
        name = group.gather("opening a channel", time.time_ns())[0]
        self._keys = [f"present/{name}/{rank}" for rank in range(group.size)]
        self._last_answer = 0.0

    def answer(self) -> None:
        if time.monotonic() - self._last_answer >= _PERIOD_S:
            self._last_answer = time.monotonic()
            self._add(1)

    def give_up(self) -> None:
        self._add(_GAVE_UP)

    def marks(self) -> Marks:
        try:
            store = self._group.store()
            return [store.add(key, 0) for key in self._keys]
        except dist.DistError:
            return None

    def silent_since(self, before: Marks) -> list[int]:
        now = self.marks()
        if before is None or now is None:  # without torchrun, the store dies with the world's first rank
            return [rank for rank, member in enumerate(self._group.members) if member == 0]
        return [rank for rank, (old, new) in enumerate(zip(before, now, strict=True)) if old == new < _GAVE_UP]

    def silent_for(self, seconds: float) -> list[int]:
        before, deadline = self.marks(), time.monotonic() + seconds
        while (silent := self.silent_since(before)) and before is not None and time.monotonic() < deadline:
            time.sleep(_PERIOD_S)
        return silent

    def _add(self, amount: int) -> None:
        with contextlib.suppress(dist.DistError):
            self._group.store().add(self._keys[self._group.rank], amount)
