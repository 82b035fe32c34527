"""A layer's forward pass for a few tokens. It makes no plan, and copies no expert until it is rebalanced."""

import dataclasses
import itertools
import math
import threading
from collections.abc import Callable

import torch
from torch import Tensor

from tercet.ep import _plan
from tercet.ep._arithmetic import HopperArithmetic, HostArithmetic, Matrices, has_hopper_kernels
from tercet.ep._channel import Channel
from tercet.ep._engine import Experts, make_pools
from tercet.ep._inboxes import Inboxes
from tercet.ep._planner import Planner
from tercet.ep._routes import Routes, mean_call
from tercet.ep._rows import Rows
from tercet.ep._transport import Parts


@dataclasses.dataclass(frozen=True)
class Replicas:
    """What one layer keeps between its calls. All of it changes in place, so a CUDA graph sees the changes."""

    number: int  # the same on every rank, so ranks that use different ones find out
    routes: Routes
    pools: list[Tensor]
    seen: Tensor  # int64 [experts + 1]: this rank's pairs since the last rebalancing, and its calls


class Decoder:
    """Layers of one shape share it. Its channel takes seats for experts, and has room for the worst imbalance."""

    def __init__(self, channel: Channel, experts: int, inner_width: int, allocate: Callable[[int], Tensor]) -> None:
        self.channel, self.lock = channel, threading.Lock()
        self._experts, self._inner_width, self._allocate = experts, inner_width, allocate
        self._numbers = itertools.count()
        self._homed = math.ceil(experts / channel.geometry.ranks)
        channel.spare_ids = channel.geometry.experts - experts
        is_hopper = has_hopper_kernels(channel.row, inner_width)
        self._arithmetic = HopperArithmetic if is_hopper else HostArithmetic
        self.inboxes = Inboxes(channel, allocate) if is_hopper and not channel.transport.uses_collectives else None

    @torch.inference_mode(False)
    def make_replicas(self) -> Replicas:
        """Collective."""
        g, row = self.channel.geometry, self.channel.row
        slots = g.homed - self._homed
        return Replicas(
            next(self._numbers),
            Routes(g.ranks, self._experts, slots, g.padding, row.device),
            make_pools(self._allocate, row, self._inner_width, slots) if slots else [],
            torch.zeros(self._experts + 1, dtype=torch.int64, device=row.device),
        )

    def forward(
        self, hidden: Tensor, ids: Tensor, weights: Tensor, experts: Experts, activation: str, replicas: Replicas
    ) -> Tensor:
        window = self.channel.window
        plan = self.dispatch(hidden, ids, weights, replicas)
        copies = [pool[window.rank] for pool in replicas.pools] if replicas.pools else (None, None)
        gate_up, down = map(Matrices, experts, copies)
        arithmetic = self._arithmetic(plan, activation, self._homed)
        projected, values = (hidden.new_empty(plan.NvS, n * self._inner_width) for n in (2, 1))
        arithmetic.make_outputs(window.rows, projected, gate_up)
        arithmetic.activate(projected, window.weights, values)
        arithmetic.make_outputs(values, window.rows, down)
        return self.combine(plan, torch.empty_like(hidden))

    def dispatch(self, hidden: Tensor, ids: Tensor, weights: Tensor, replicas: Replicas) -> _plan.MoonEPCommPlan:
        window = self.channel.window
        plan = _plan.blank_plan(window, len(hidden))
        if self.inboxes:
            self.inboxes.dispatch(plan, ids, (hidden, weights), (replicas.routes.table, replicas.seen), replicas.number)
            return plan
        exists = ((ids >= 0) & (ids < self._experts)).flatten()
        replicas.seen.index_add_(0, ids.flatten() * exists, exists.long())
        replicas.seen[-1:] += 1
        seats = replicas.routes.seats_of(ids, window.rank)
        planner = Planner(routes=replicas.number)
        self.channel.dispatch(plan, seats, Rows(hidden, weights), Rows(window.rows, window.weights), planner)
        return plan

    def combine(self, plan: _plan.MoonEPCommPlan, result: Tensor) -> Tensor:
        if self.inboxes:
            self.inboxes.combine(plan, result)
        else:
            self.channel.combine(plan, (self.channel.window.rows, None), (result, None))
        return result

    def rebalance(self, experts: Experts, replicas: Replicas, *, sends_all: bool) -> None:
        """Collective. With no calls since the last time, the routes stay as they are."""
        if not replicas.pools:
            return
        routes, (pairs, calls) = replicas.routes, replicas.seen.tensor_split([-1])
        counts = self.channel.share_counts(mean_call(pairs, calls), replicas.number, sends_all)
        replicas.seen.zero_()
        table = routes.table.clone()
        arrivals = routes.rebalance(counts, self.channel.transport.node_starts)
        routes.table.copy_(torch.where(counts.any(), routes.table, table))
        loans = dataclasses.replace(
            _plan.blank_plan(self.channel.window, 0),
            experts_to_copy=routes.as_loans(routes.held.experts if sends_all else arrivals),
        )
        loans._stamp.zero_()
        self.channel.lend_experts(loans, list(map(Parts, experts, replicas.pools)))
