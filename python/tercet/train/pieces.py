"""A trainer's weights and moments as pieces, one from each rank, that load on any ranks and into more experts.

What all ranks have in common is one vector, and each expert is one row, over all layers. A piece is a stretch of the
vector and then some of the rows, in float32."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from tercet.train.batches import draw, share
from tercet.train.loop import Trainer
from tercet.train.ranks import Ranks, expert_parameters

_ROUTER_NOISE = 0.1  # of a row's size; it parts a new expert from its parent


class Extent(NamedTuple):
    """What a piece covers."""

    start: int
    stop: int
    first_expert: int
    end_expert: int
    row: int

    @property
    def size(self) -> int:
        return self.stop - self.start + (self.end_expert - self.first_expert) * self.row

    def split(self, numbers: Tensor) -> tuple[Tensor, Tensor]:
        length = self.stop - self.start
        return numbers[:length], numbers[length:].view(self.end_expert - self.first_expert, self.row)


class Piece(NamedTuple):
    extent: Extent
    holders: Sequence[int]


class LiveState:
    """Views of a trainer's tensors. `experts` is how many the pieces have, if that is fewer than the trainer."""

    def __init__(self, trainer: Trainer, ranks: Ranks, experts: int | None = None) -> None:
        model, self._trainer, self._ranks = trainer.model, trainer, ranks
        self._experts = model.config.experts if experts is None else experts
        self._layers = model._routed_experts()
        self._own = self._layers[0].own_experts if self._layers else range(0)
        spread = {id(parameter) for parameter in expert_parameters(model).values()}
        routing = {id(tensor) for layer in self._layers for tensor in (layer.router.weight, layer.bias)}
        self._common: list[Tensor] = []
        self._spread: list[Tensor] = []
        self._routing: list[Tensor] = []
        states = [(p, [p.detach(), *trainer.moments(p).values()]) for p in model.parameters()]
        for owner, tensors in [*states, *((buffer, [buffer]) for buffer in model.buffers())]:
            if id(owner) in spread:
                self._spread += [tensor.flatten(1) for tensor in tensors]
            elif id(owner) in routing:
                self._routing += tensors
                self._common += [tensor[: self._experts].view(-1) for tensor in tensors]
            else:
                self._common += [tensor.view(-1) for tensor in tensors]
        self._widths = [tensor.shape[1] for tensor in self._spread]

    def own_extent(self) -> Extent:
        """Ranks that hold the same experts take a part of them each."""
        ranks = self._ranks
        common = share(sum(map(len, self._common)), ranks.rank, ranks.size)
        rows = share(len(self._own), ranks.rank // ranks.expert_ranks, ranks.size // ranks.expert_ranks)
        first = self._own.start
        return Extent(common.start, common.stop, first + rows.start, first + rows.stop, sum(self._widths))

    def pack(self, extent: Extent, numbers: Tensor) -> None:
        """Each copy is contiguous, so a GPU writes straight into `numbers`, and is waited for once."""
        common, rows = extent.split(numbers)
        for live, packed in self._stretches(extent, common):
            packed.copy_(live, non_blocking=True)
        first = extent.first_expert - self._own.start
        for live, packed in zip(self._spread, rows.split(self._widths, 1) if self._widths else (), strict=True):
            for expert, part in enumerate(packed, first):
                part.copy_(live[expert], non_blocking=True)
        self._trainer.wait_for_device()

    def load(self, pieces: Sequence[Piece], held: Mapping[int, Tensor]) -> None:
        """Collective. `held` has the numbers of the pieces that this rank holds, by their place in `pieces`."""
        ranks = self._ranks
        for index, (extent, holders) in enumerate(pieces):
            common = (
                extent.split(held[index])[0] if ranks.rank == holders[0] else torch.empty(extent.stop - extent.start)
            )
            if ranks.size > 1:
                dist.broadcast(common, holders[0], ranks.patient_world)
            for live, packed in self._stretches(extent, common):
                live.copy_(packed)
        if self._layers:
            self._load_experts(pieces, held)
            self._route_to_new_experts()

    def _load_experts(self, pieces: Sequence[Piece], held: Mapping[int, Tensor]) -> None:
        """Each row goes straight to the ranks that need it."""
        rank, group = self._ranks.rank, self._ranks.patient_world
        parents = [torch.arange(own.start, own.stop) % self._experts for own in self._ranks.everyone(self._own)]
        sent = []
        for index, numbers in held.items():
            extent, holders = pieces[index]
            for receiver in range(self._ranks.size) if rank == holders[0] else ():
                if receiver not in holders and len(rows := _wanted(parents[receiver], extent)[1]):
                    outgoing = extent.split(numbers)[1][rows]
                    sent.append((dist.isend(outgoing, receiver, group, tag=index), outgoing))
        for index, (extent, holders) in enumerate(pieces):
            places, rows = _wanted(parents[rank], extent)
            if not len(rows):
                continue
            if rank in holders:
                incoming = extent.split(held[index])[1][rows]
            else:
                dist.recv(incoming := torch.empty(len(rows), extent.row), holders[0], group, tag=index)
            for live, packed in zip(self._spread, incoming.split(self._widths, 1), strict=True):
                live[places] = packed.to(live.device)
        for work, _ in sent:
            if work is not None:
                work.wait()

    def _route_to_new_experts(self) -> None:
        old, new = self._experts, self._trainer.model.config.experts
        if old == new:
            return
        for tensor in self._routing:
            tensor[old:] = tensor[torch.arange(old, new) % old]
        for index, layer in enumerate(self._layers):
            rows = layer.router.weight.detach()[old:]
            noise = torch.randn(rows.shape, generator=torch.Generator().manual_seed(draw(old, new, index)))
            rows += _ROUTER_NOISE * rows.square().mean(1, keepdim=True).sqrt() * noise.to(rows.device)

    def _stretches(self, extent: Extent, common: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """The parts of the live tensors that a piece covers, each with its place in the piece."""
        offset = 0
        for tensor in self._common:
            start, stop = max(offset, extent.start), min(offset + len(tensor), extent.stop)
            if start < stop:
                yield tensor[start - offset : stop - offset], common[start - extent.start : stop - extent.start]
            offset += len(tensor)


def own_piece(trainer: Trainer, ranks: Ranks) -> tuple[list[Piece], dict[int, Tensor]]:
    """Collective. What `LiveState.load` takes, with each rank's piece in its own memory."""
    state = LiveState(trainer, ranks)
    extent = state.own_extent()
    state.pack(extent, numbers := torch.empty(extent.size))
    return [Piece(theirs, [rank]) for rank, theirs in enumerate(ranks.everyone(extent))], {ranks.rank: numbers}


def _wanted(experts: Tensor, extent: Extent) -> tuple[Tensor, Tensor]:
    """The places in `experts` of those that a piece has, and their rows in it."""
    places = ((experts >= extent.first_expert) & (experts < extent.end_expert)).nonzero()[:, 0]
    return places, experts[places] - extent.first_expert
