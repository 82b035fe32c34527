"""The transport of two levels: mapped memory within a node, and torch.distributed between nodes.

A token crosses to a node once, to the rank that has the sender's place there. That *relay* writes it into its node's
windows, and on the way back adds up its node's rows."""

import dataclasses
import itertools
from collections.abc import Sequence

import torch
from torch import Tensor

from tercet.ep import _rows
from tercet.ep._distributed import Distributed
from tercet.ep._plan import MoonEPCommPlan
from tercet.ep._protocol import NOWHERE, Call
from tercet.ep._traffic import Cargo
from tercet.ep._transport import Parts, Step
from tercet.ep._window import Window
from tercet.ep._wire import Wire


@dataclasses.dataclass(frozen=True)
class Crossings:
    """A plan, as one rank's part in it. Destinations are [tokens, K], and name no rank outside this node."""

    near: Tensor  # this rank's own destinations
    tokens: Tensor  # those that leave, once for each node, in the order that they travel
    is_there: Tensor  # [len(tokens), K]: which of the token's pairs that node computes
    sent: list[int]
    relayed: Tensor  # the destinations of the tokens that arrive
    received: list[int]


class Nodes(Distributed):
    name = "nodes"
    maps_memory = True

    def __init__(self, window: Window, wire: Wire, node_starts: tuple[int, ...]) -> None:
        super().__init__(window, wire)
        self.node_starts = node_starts
        nodes = list(itertools.starmap(range, itertools.pairwise(node_starts)))
        self._node_of = [index for index, node in enumerate(nodes) for _ in node]
        self._node = self._node_of[window.rank]
        self._relays = [node[(window.rank - node_starts[self._node]) % len(node)] for node in nodes]

    def send_rows(self, step: Step, hidden: Tensor, weights: Tensor | None, scales: Tensor | None) -> None:
        window, way = self.window, self._crossings(step.plan)
        links = window.pair_links[: step.plan.N].view_as(way.near) if step.is_planning else None

        def cross(data: Tensor, cargo: Cargo) -> Tensor:
            return self._wire.exchange("dispatch", data.index_select(0, way.tokens), way.sent, way.received, cargo)

        moved = _rows.scatter(window, step, way.near, hidden, (weights, links), scales)
        arrived, their_scales = cross(hidden, Cargo.rows), None if scales is None else cross(scales, Cargo.rows)
        of_pairs = [None if data is None else cross(data, Cargo.control) for data in (weights, links)]
        moved += _rows.scatter(window, step, way.relayed, arrived, of_pairs, their_scales)
        self.traffic.memory[Cargo.rows] += moved
        self._finish(step)

    def fetch_rows(self, step: Step, hidden: Tensor, weights: Tensor | None) -> None:
        window, way = self.window, self._crossings(step.plan)

        def cross(data: Tensor, cargo: Cargo) -> Tensor:
            return self._wire.exchange("combine", data, way.received, way.sent, cargo)

        sums = hidden.new_empty(len(way.relayed), hidden.shape[1])
        their_weights = None if weights is None else weights.new_empty(way.relayed.shape)
        moved = _rows.gather(window, step, way.relayed, sums, their_weights)
        self.traffic.memory[Cargo.rows] += moved + _rows.gather(window, step, way.near, hidden, weights)
        terms = torch.cat([hidden, cross(sums, Cargo.rows)])
        _rows.add_up(window, step, _places_of_sums(way), terms, hidden)
        if weights is not None and their_weights is not None:
            crossings, columns = way.is_there.nonzero(as_tuple=True)
            weights[way.tokens[crossings], columns] = cross(their_weights, Cargo.control)[crossings, columns]
        self._finish(step)

    def lend_experts(self, step: Step, parts: Sequence[Parts]) -> None:
        super().lend_experts(step, parts)
        self._finish(step)

    def collect_gradients(self, step: Step, parts: Sequence[Parts]) -> None:
        super().collect_gradients(step, parts)
        self._finish(step)

    def _finish(self, step: Step) -> None:
        """After this no other rank touches this one's memory."""
        self._wire.broadcast(Call.of(step.tag).name, self.window.header[:1])

    def _crossings(self, plan: MoonEPCommPlan) -> Crossings:
        """A plan keeps them, so they are exchanged once."""
        if self.name not in plan._routes:
            dst = plan.dst.view(-1, plan.K)
            nowhere = len(self._relays)
            ranks = torch.where(dst == NOWHERE, plan.R, torch.where(dst < 0, ~dst, dst) // plan.NvS)
            node_of_pairs = dst.new_tensor([*self._node_of, nowhere], dtype=torch.int64)[ranks]
            visits = dst.new_zeros(len(dst), nowhere + 1, dtype=torch.bool).scatter_(1, node_of_pairs, True)
            visits[:, [self._node, nowhere]] = False
            nodes, tokens = visits.T.nonzero(as_tuple=True)
            is_there = node_of_pairs[tokens] == nodes[:, None]
            sent, received = self._swap_sizes(torch.bincount(nodes.new_tensor(self._relays)[nodes], minlength=plan.R))
            relayed = self._wire.exchange("dispatch", dst[tokens].masked_fill(~is_there, NOWHERE), sent, received)
            near = dst.masked_fill(node_of_pairs != self._node, NOWHERE)
            plan._routes[self.name] = Crossings(near, tokens, is_there, sent, relayed, received)
        crossings: Crossings = plan._routes[self.name]
        return crossings


def _places_of_sums(way: Crossings) -> Tensor:
    """A node's sum takes the place of the token's first pair there. This node's sums come before the others'."""
    places = torch.full_like(way.near, NOWHERE)
    is_here = way.near != NOWHERE
    stayers = is_here.any(1).nonzero().flatten()
    places[stayers, is_here[stayers].byte().argmax(1)] = stayers.int()
    arrivals = len(places) + torch.arange(len(way.tokens), dtype=places.dtype, device=places.device)
    places[way.tokens, way.is_there.byte().argmax(1)] = arrivals
    return places
