"""A layer's forward and backward passes, over a channel and slots that all layers of one shape share."""

import functools
import math
import threading
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from tercet.ep import _plan
from tercet.ep._arithmetic import HopperArithmetic, HostArithmetic, Matrices, has_hopper_kernels
from tercet.ep._channel import Channel
from tercet.ep._kept import KeptCopies
from tercet.ep._overlap import InTurn, Overlapped, Schedule
from tercet.ep._plan import MoonEPCommPlan
from tercet.ep._planner import Planner
from tercet.ep._rows import Rows
from tercet.ep._transport import Parts
from tercet.ep._window import RowFormat


class Experts(NamedTuple):
    gate_up: Tensor  # [own experts, 2 * inner, width]
    down: Tensor  # [own experts, width, inner]


class Manner(NamedTuple):
    """What layers that share an engine may differ in."""

    activation: str
    shares: tuple[int, ...] = ()
    copies: KeptCopies | None = None
    schedule: Schedule | None = None


class Saved(NamedTuple):
    """What the backward pass needs. All but the plan have a row for each row of the receive buffer."""

    plan: MoonEPCommPlan
    rows: Tensor
    weights: Tensor
    gate_up: Tensor


class Gradients(NamedTuple):
    hidden: Tensor
    weights: Tensor
    experts: Experts | None


class Engine:
    def __init__(self, channel: Channel, inner_width: int, allocate: Callable[[int], Tensor] | None) -> None:
        """`allocate` gives bytes [ranks, at least that many] for the slots. Without it, no plan may copy an expert."""
        self.channel, self.inner_width = channel, inner_width
        self.lock = threading.Lock()
        self.arithmetic = HopperArithmetic if has_hopper_kernels(channel.row, inner_width) else HostArithmetic
        self._allocate = allocate
        self.pools = self.make_pools(channel.geometry.homed)
        self._slots = [pool[channel.window.rank] for pool in self.pools] if self.pools else (None, None)

    def make_pools(self, slots: int) -> list[Tensor]:
        """Collective."""
        return make_pools(self._allocate, self.channel.row, self.inner_width, slots) if self._allocate else []

    def forward(
        self, hidden: Tensor, ids: Tensor, weights: Tensor, experts: Experts, manner: Manner, *, keep: bool
    ) -> tuple[Tensor, Saved]:
        """Without `keep`, what is returned for the backward pass is the window's, and is of no use."""
        channel, window, order = self.channel, self.channel.window, self._order(manner)
        plan = _plan.blank_plan(window, len(hidden))
        held = (manner.copies.held.experts, manner.copies.stretch) if manner.copies else ()
        planner = Planner(channel.transport.node_starts, manner.shares, *held)
        rows, row_weights = (torch.empty_like(x) if keep else x for x in (window.rows, window.weights))
        channel.dispatch(plan, ids, Rows(hidden, weights), Rows(rows, row_weights), planner, order.first_rows)
        (gate_up, down), lend = self._with_copies(plan, experts, manner.copies)
        arithmetic = self.arithmetic(plan, manner.activation)

        projected, values = (rows.new_empty(plan.NvS, n * self.inner_width) for n in (2, 1))
        send = functools.partial(channel.send_more, plan, hidden, rows)
        order.feed(functools.partial(arithmetic.make_outputs, rows, projected, gate_up), send, lend)
        # The route weights go in before the last product, where rows are narrower and the result need not be kept.
        arithmetic.activate(projected, row_weights, values)
        result = torch.empty_like(hidden)
        combine = functools.partial(channel.combine, plan, (window.rows, None), (result, None))
        order.drain(functools.partial(arithmetic.make_outputs, values, window.rows, down), combine)
        return result, Saved(plan, rows, row_weights, projected)

    def backward(
        self, saved: Saved, gradient: Tensor, experts: Experts, manner: Manner, *, of_experts: bool
    ) -> Gradients:
        channel, window, plan, order = self.channel, self.channel.window, saved.plan, self._order(manner)
        channel.dispatch(plan, None, Rows(gradient), Rows(window.rows), None, order.first_rows)
        (gate_up, down), lend = self._with_copies(plan, experts, manner.copies)  # later layers have used the slots
        arithmetic = self.arithmetic(plan, manner.activation)

        values, projected = (gradient.new_empty(plan.NvS, n * self.inner_width) for n in (1, 2))
        send = functools.partial(channel.send_more, plan, gradient, window.rows)
        order.feed(functools.partial(arithmetic.make_inputs, values, window.rows, down), send, lend)
        arithmetic.activate_backward(saved.gate_up, saved.weights, values, (projected, window.weights))
        hidden, weights = torch.empty_like(gradient), saved.weights.new_empty(len(gradient), plan.K)
        combine = functools.partial(channel.combine, plan, (window.rows, window.weights), (hidden, weights))
        make_gradient = functools.partial(arithmetic.make_inputs, window.rows, projected, gate_up)
        if not of_experts:
            order.drain(make_gradient, combine)
            return Gradients(hidden, weights, None)

        # A copy's gradient takes the place of its weights, each after their last use.
        own = Experts(*map(torch.empty_like, experts))
        arithmetic.make_matrices(values, window.rows, Matrices(own.down, down.slots))
        make_gradient()

        def send_back() -> None:
            combine()
            if self.pools:
                channel.collect_gradients(plan, list(map(Parts, own, self.pools)))

        last = functools.partial(arithmetic.make_matrices, saved.rows, projected, Matrices(own.gate_up, gate_up.slots))
        order.finish(last, plan, send_back)
        return Gradients(hidden, weights, own)

    def _order(self, manner: Manner) -> InTurn:
        return InTurn() if manner.schedule is None else Overlapped(self.channel, manner.schedule)

    def _with_copies(
        self, plan: MoonEPCommPlan, experts: Experts, copies: KeptCopies | None
    ) -> tuple[list[Matrices], Callable[[], None]]:
        """Each projection's matrices, and the call that puts the copies among them in place."""
        matrices = list(map(Matrices, experts, self._slots))
        if copies is not None and copies.is_valid:
            places, lend = copies.admit(plan, experts, self.pools)
            kept = (pool[plan._rank] for pool in copies.pools)
            return [x._replace(kept=pool, kept_places=places) for x, pool in zip(matrices, kept, strict=True)], lend
        if not self.pools:
            return matrices, lambda: None
        return matrices, functools.partial(self.channel.lend_experts, plan, list(map(Parts, experts, self.pools)))


@torch.inference_mode(False)
def make_pools(allocate: Callable[[int], Tensor], row: RowFormat, inner_width: int, slots: int) -> list[Tensor]:
    """[ranks, slots, ...] for each projection."""
    pools = []
    for shape in ((slots, 2 * inner_width, row.width), (slots, row.width, inner_width)):
        size = math.prod(shape) * row.dtype.itemsize
        pools.append(allocate(size)[:, :size].view(row.dtype).unflatten(1, shape))
    return pools
