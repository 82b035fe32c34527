"""Virtual ranks: a whole group's windows on one device, in one process."""

import concurrent.futures
import functools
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


class Lockstep:
    def __init__(self, ranks: int) -> None:
        self._threads = threading.Barrier(ranks, timeout=_TIMEOUT_S)
        self._arrivals = [torch.cuda.Event() for _ in range(ranks)]

    def abandon(self) -> None:
        self._threads.abort()

    def meet(self, rank: int) -> None:
        self._arrivals[rank].record()
        self._threads.wait()
        for arrival in self._arrivals:
            arrival.wait()
        self._threads.wait()


class VirtualTransport(PeerMemory):
    """In lockstep, ranks are threads, which meet there and make their streams wait for each other. Otherwise a rank
    runs alone on what its peers left. It still runs each barrier's kernel, and answers for them there."""

    def __init__(self, window: Window) -> None:
        super().__init__(window, _TIMEOUT_S)
        self.lockstep: Lockstep | None = None
        # With this stride, what the rank posts to peer p lands in its own mailbox for p.
        self._headers = window.header.data_ptr() - window.rank * _MAILBOX_BYTES, _MAILBOX_BYTES

    def meet(self, step: Step) -> None:
        if self.lockstep is None:
            super().meet(step)
        else:
            self.lockstep.meet(self.window.rank)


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
        self._channels = virtual_channels(len(batches), shape, row)
        engines = [Engine(x, shape.inner_size, slots.allocator() if slots else None) for x in self._channels]
        self.ranks = list(map(Rank, engines, batches, experts))
        self.together(Rank.make_plan)
        for rank in self.ranks:
            rank.slots_used = int(rank.plan.remote_stats[0])

    def together(self, work: Callable[[Rank], Result]) -> list[Result]:
        return in_lockstep(self._channels, lambda rank: work(self.ranks[rank]))


def virtual_channels(ranks: int, shape: LayerShape, row: RowFormat) -> list[Channel]:
    geometry, windows = layer_geometry(ranks, shape, row), Arena(ranks, row.device)
    transports = (VirtualTransport(Window(geometry, rank, row, windows.allocator())) for rank in range(ranks))
    return [Channel(Group(None, 1, _TIMEOUT_S), transport) for transport in transports]


def in_lockstep(channels: Sequence[Channel], work: Callable[[int], Result]) -> list[Result]:
    transports = [channel.transport for channel in channels if isinstance(channel.transport, VirtualTransport)]
    lockstep = Lockstep(len(transports))
    for transport in transports:
        transport.lockstep = lockstep
    with concurrent.futures.ThreadPoolExecutor(len(transports)) as threads:
        futures = [threads.submit(work, rank) for rank in range(len(transports))]
        finished, _ = concurrent.futures.wait(futures, return_when=concurrent.futures.FIRST_EXCEPTION)
        lockstep.abandon()
    for future in finished:  # so that the cause is raised, and not the others' broken barrier
        future.result()
    for transport in transports:
        transport.lockstep = None
    return [future.result() for future in futures]


def refresh(rank: Rank) -> None:
    """Products of zeros or NaN run faster, so the rows and slots that absent peers would write get real values. This
    also empties the cache."""
    window = rank.engine.channel.window
    for pool, matrices in zip(rank.engine.pools, rank.experts, strict=False):
        pool[window.rank, : rank.slots_used] = matrices[: rank.slots_used]
    noise = _noise(window.rows.dtype, window.rows.device)
    for piece in window.rows.view(-1).split(len(noise)):
        piece.copy_(noise[: len(piece)])


@functools.cache
def _noise(dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.randn(1 << 28, dtype=dtype, device=device)
