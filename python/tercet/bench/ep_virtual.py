"""Virtual ranks: a whole group's windows on one device, in one process."""

import concurrent.futures
import threading
from collections.abc import Callable, Sequence
from typing import TypeVar

import torch
from torch import Tensor

from tercet.bench.ep_cases import Batch
from tercet.bench.ep_layer import Rank
from tercet.ep._channel import Channel
from tercet.ep._engine import Engine, Experts
from tercet.ep._engines import LayerShape, layer_geometry
from tercet.ep._group import Group
from tercet.ep._mapped import PeerMemory
from tercet.ep._transport import Step
from tercet.ep._window import RowFormat, Window

Result = TypeVar("Result")

_MAILBOX_BYTES = 8
_TIMEOUT_S = 60.0


class VirtualTransport(PeerMemory):
    """In lockstep, ranks are threads on one stream, and a barrier between the threads orders their kernels. Otherwise
    a rank runs alone on what its peers left. It still runs each barrier's kernel, and answers for them there."""

    def __init__(self, window: Window) -> None:
        super().__init__(window, _TIMEOUT_S)
        self.lockstep: threading.Barrier | None = None
        # With this stride, what the rank posts to peer p lands in its own mailbox for p.
        self._headers = window.header.data_ptr() - window.rank * _MAILBOX_BYTES, _MAILBOX_BYTES

    def meet(self, step: Step) -> None:
        if self.lockstep is None:
            super().meet(step)
        else:
            self.lockstep.wait(_TIMEOUT_S)


class Arena:
    """Gives every rank the same memory for its n-th request."""

    def __init__(self, ranks: int, device: torch.device, *, aliased: bool = False) -> None:
        self._ranks, self._device, self._aliased = ranks, device, aliased
        self._blocks: list[Tensor] = []

    def allocator(self) -> Callable[[int], Tensor]:
        requests = 0

        def allocate(size: int) -> Tensor:
            nonlocal requests
            if requests == len(self._blocks):
                block = torch.zeros(1 if self._aliased else self._ranks, size, dtype=torch.uint8, device=self._device)
                self._blocks.append(block.expand(self._ranks, size))
            requests += 1
            return self._blocks[requests - 1]

        return allocate


class VirtualGroup:
    def __init__(
        self, shape: LayerShape, batches: Sequence[Batch], experts: Sequence[Experts], slots: Arena | None
    ) -> None:
        row = RowFormat(shape.hidden_size, batches[0].x.dtype, batches[0].x.device)
        geometry = layer_geometry(len(batches), shape, row)
        windows = Arena(len(batches), row.device)
        self._transports = [
            VirtualTransport(Window(geometry, r, row, windows.allocator())) for r in range(len(batches))
        ]
        channels = [Channel(Group(None, 1, _TIMEOUT_S), transport) for transport in self._transports]
        engines = [Engine(channel, shape.inner_size, slots.allocator() if slots else None) for channel in channels]
        self.ranks = list(map(Rank, engines, batches, experts))
        self.together(Rank.make_plan)
        for rank in self.ranks:
            rank.slots_used = int(rank.plan.remote_stats[0])

    def together(self, work: Callable[[Rank], Result]) -> list[Result]:
        lockstep = threading.Barrier(len(self.ranks))
        for transport in self._transports:
            transport.lockstep = lockstep
        with concurrent.futures.ThreadPoolExecutor(len(self.ranks)) as threads:
            results = list(threads.map(work, self.ranks))
        for transport in self._transports:
            transport.lockstep = None
        return results
