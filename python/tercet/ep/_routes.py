"""Where pairs go while decoding: by a table, which changes only when the layer is rebalanced.

A *seat* is a place for an expert's weights. Each rank has one for each of its own experts, and then one for each copy
that it may keep. Every rank works out the same table, on its own device and without waiting for it."""

import math

import torch
from torch import Tensor
from torch.nn import functional

from tercet.ep._geometry import Geometry
from tercet.ep._held import Held
from tercet.ep._placement import planning_window
from tercet.ep._planner import Planner

COUNT_SCALE = 16  # counts are sixteenths of a pair in the mean call
_ROUTE_BITS = 5  # as in ep/cuda/inboxes.h
_GOLDEN = 0x9E3779B9
_TILES_PER_READ = 2  # an H100 multiplies this many tiles of rows while it reads their weights
_TOLERANCE = 0.05  # the next calls will differ from the last by more than this


def mean_call(pairs: Tensor, calls: Tensor) -> Tensor:
    return (pairs * COUNT_SCALE + calls // 2) // calls.clamp_min(1)


class Routes:
    def __init__(self, ranks: int, experts: int, slots: int, least_rows: int, device: torch.device) -> None:
        """A product works on `least_rows` at once, so a copy is used only if it takes that many in a call."""
        self._ranks, self._experts, self._least_rows = ranks, experts, least_rows
        self._homed = math.ceil(experts / ranks)
        self._seats = self._homed + slots
        self.held = Held.nothing(ranks, slots, device)
        self.table = self.home_seats(torch.arange(experts, device=device))[:, None].repeat(1, 2**_ROUTE_BITS).int()

    def home_seats(self, experts: Tensor) -> Tensor:
        return torch.where(experts < 0, experts, experts // self._homed * self._seats + experts % self._homed)

    def seats_of(self, ids: Tensor, rank: int) -> Tensor:
        """An id that is too high stays too high, by as much."""
        turns = torch.arange(len(ids), device=ids.device) * self._ranks + rank
        seats = self.table[ids.clamp(0, self._experts - 1), (turns * _GOLDEN % 2**32 >> 32 - _ROUTE_BITS)[:, None]]
        spare = self._ranks * self._seats - self._experts
        bad_ids = torch.where(ids < 0, ids, ids.clamp_max(2**31 - 1 - spare) + spare)
        return torch.where((ids >= 0) & (ids < self._experts), seats, bad_ids)

    def rebalance(self, counts: Tensor, node_starts: tuple[int, ...]) -> Tensor:
        """Follows `counts`, [ranks, experts]. Returns the experts [ranks, slots] that are yet to be sent."""
        copies, load = self._plan(counts, node_starts)
        is_worth_it = load.gather(1, copies.clamp_min(0).long()) >= self._least_rows * COUNT_SCALE
        held = self.held.after(copies.masked_fill(~is_worth_it, -1), load)
        arrivals = held.arrivals_since(self.held)
        self.held.become(held)

        # Each copy gets its share of the routes, and the home gets the rest.
        experts = held.experts.flatten().long()
        taken = load.gather(1, held.experts.clamp_min(0).long()).flatten()
        taken = taken.masked_fill((experts < 0) | (taken < self._least_rows * COUNT_SCALE), 0)
        ends = (
            taken.new_zeros(self._experts, len(experts)).scatter_(0, experts.clamp_min(0)[None], taken[None]).cumsum(1)
        )
        middles = 2 * torch.arange(2**_ROUTE_BITS, device=load.device) + 1
        chosen = torch.searchsorted(ends, load.sum(0)[:, None] * middles >> _ROUTE_BITS + 1, right=True)
        slots = held.experts.shape[1]
        homes = self.home_seats(torch.arange(self._experts, device=load.device))[:, None]
        self.table.copy_(
            torch.where(chosen < len(experts), chosen // slots * self._seats + self._homed + chosen % slots, homes)
        )
        return arrivals

    def as_loans(self, experts: Tensor) -> Tensor:
        """A table [ranks, slots] as a channel over the seats takes it."""
        return functional.pad(self.home_seats(experts), (0, self._homed), value=-1)

    def _plan(self, counts: Tensor, node_starts: tuple[int, ...]) -> tuple[Tensor, Tensor]:
        sizes = {"ranks": self._ranks, "experts": self._experts, "tokens": 0, "top_k": 1, "padding": 1}
        window = planning_window(Geometry.of(**sizes, tolerance=_TOLERANCE), 0, counts.device)
        # An expert is read whole however few rows it has, so in a call that uses it, it counts for at least this many.
        totals = counts.sum(0)
        floors = totals.clamp_max(COUNT_SCALE) * _TILES_PER_READ * self._least_rows
        window.counts[:, : self._experts] = counts
        window.counts[0, : self._experts] += (floors - totals).clamp_min(0)
        planner = Planner(node_starts, held=self.held.experts)
        plan = planner.blank_plan(window, 0)
        planner.place(window, plan, None)
        return plan.experts_to_copy, plan.load
