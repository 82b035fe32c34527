"""Experts over torch.distributed. One crosses to a node once, to the lowest rank there that copies it."""

import collections
import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from tercet.ep._plan import MoonEPCommPlan
from tercet.ep._traffic import Cargo
from tercet.ep._transport import Parts
from tercet.ep._wire import Wire

Slot = tuple[int, int]  # a rank, and one of its slots


class Loans:
    """One rank's part in a plan's copies. It must have the pools of its own node mapped."""

    def __init__(self, wire: Wire, plan: MoonEPCommPlan, node_of: Sequence[int]) -> None:
        self._wire, self._rank = wire, plan._rank
        copies: dict[tuple[int, int], list[Slot]] = collections.defaultdict(list)
        for borrower, experts in enumerate(plan.experts_to_copy.tolist()):
            for slot, expert in enumerate(experts):
                if expert >= 0:
                    copies[expert, node_of[borrower]].append((borrower, slot))

        self._near: list[tuple[int, Slot]] = []  # an own expert, and a slot in this node
        self._far: list[tuple[int, int]] = []  # a rank in another node, and the own expert that it gets
        self._arrivals: list[list[Slot]] = []  # for each expert that crosses to this rank, its slots in this node
        self._sent, self._received = [0] * plan.R, [0] * plan.R
        for (expert, node), slots in sorted(copies.items()):
            (home, index), (entry, _) = divmod(expert, plan._geometry.homed), slots[0]
            if home == self._rank and node == node_of[home]:
                self._near += [(index, slot) for slot in slots]
            elif home == self._rank:
                self._far.append((entry, index))
                self._sent[entry] += 1
            elif entry == self._rank and node != node_of[home]:
                self._arrivals.append(slots)
                self._received[home] += 1
        self._far.sort()

    def lend(self, parts: Parts) -> None:
        own = _as_bytes(parts.own)
        outgoing = own[[index for _, index in self._far]]
        incoming = self._wire.exchange("prefetch_weight", outgoing, self._sent, self._received, Cargo.experts)
        for index, slot in self._near:
            self._reach(parts, slot).view(-1).view(torch.uint8).copy_(own[index])
        for copy, slots in zip(incoming, self._arrivals, strict=True):
            for slot in slots:
                self._reach(parts, slot).view(-1).view(torch.uint8).copy_(copy)

    def collect(self, parts: Parts) -> None:
        own = parts.own
        outgoing = own.new_empty(len(self._arrivals), *own.shape[1:])
        for row, slots in enumerate(self._arrivals):
            outgoing[row] = _sum([self._reach(parts, slot) for slot in slots])
        incoming = self._wire.exchange("reduce_grad", outgoing, self._received, self._sent, Cargo.experts)
        terms: dict[int, dict[int, Tensor]] = collections.defaultdict(dict)
        for index, slot in self._near:
            terms[index][slot[0]] = self._reach(parts, slot)
        for (entry, index), gradient in zip(self._far, incoming, strict=True):
            terms[index][entry] = gradient
        for index, by_rank in terms.items():
            own[index] = _sum([own[index], *(by_rank[rank] for rank in sorted(by_rank))])

    def _reach(self, parts: Parts, slot: Slot) -> Tensor:
        part = parts.pool[slot]
        self._wire.traffic.memory[Cargo.experts] += 0 if slot[0] == self._rank else part.nbytes
        return part


def _sum(terms: Sequence[Tensor]) -> Tensor:
    """In order, and in float32."""
    return functools.reduce(torch.add, (term.float() for term in terms))


def _as_bytes(parts: Tensor) -> Tensor:
    return parts.view(len(parts), parts.shape[1:].numel()).view(torch.uint8)
