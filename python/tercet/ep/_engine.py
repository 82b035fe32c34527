"""A layer's forward and backward passes, over a channel and slots that all layers of one shape share."""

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
from tercet.ep._plan import MoonEPCommPlan
from tercet.ep._planner import Planner
from tercet.ep._transport import Parts


class Experts(NamedTuple):
    gate_up: Tensor  # [own experts, 2 * inner, width]
    down: Tensor  # [own experts, width, inner]


class Manner(NamedTuple):
    """What layers that share an engine may differ in."""

    activation: str
    shares: tuple[int, ...] = ()
    copies: KeptCopies | None = None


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

    @torch.inference_mode(False)
    def make_pools(self, slots: int) -> list[Tensor]:
        """Collective. [ranks, slots, ...] for each projection."""
        if self._allocate is None:
            return []
        row, pools = self.channel.row, []
        for shape in ((slots, 2 * self.inner_width, row.width), (slots, row.width, self.inner_width)):
            size = math.prod(shape) * row.dtype.itemsize
            pools.append(self._allocate(size)[:, :size].view(row.dtype).unflatten(1, shape))
        return pools

    def forward(
        self, hidden: Tensor, ids: Tensor, weights: Tensor, experts: Experts, manner: Manner, *, keep: bool
    ) -> tuple[Tensor, Saved]:
        """Without `keep`, what is returned for the backward pass is the window's, and is of no use."""
        channel, window = self.channel, self.channel.window
        plan = _plan.blank_plan(window, len(hidden))
        held = None if manner.copies is None else manner.copies.held.experts
        planner = Planner(channel.transport.node_starts, manner.shares, held)
        rows, row_weights = (torch.empty_like(x) if keep else x for x in (window.rows, window.weights))
        channel.dispatch(plan, ids, (hidden, weights), (rows, row_weights), planner)
        gate_up, down = self._with_copies(plan, experts, manner.copies)
        arithmetic = self.arithmetic(plan, manner.activation)

        projected, values = (rows.new_empty(plan.NvS, n * self.inner_width) for n in (2, 1))
        arithmetic.make_outputs(rows, projected, gate_up)
        # The route weights go in before the last product, where rows are narrower and the result need not be kept.
        arithmetic.activate(projected, row_weights, values)
        arithmetic.make_outputs(values, window.rows, down)

        result = torch.empty_like(hidden)
        channel.combine(plan, (window.rows, None), (result, None))
        return result, Saved(plan, rows, row_weights, projected)

    def backward(
        self, saved: Saved, gradient: Tensor, experts: Experts, manner: Manner, *, of_experts: bool
    ) -> Gradients:
        channel, window, plan = self.channel, self.channel.window, saved.plan
        channel.dispatch(plan, None, (gradient, None), (window.rows, None))
        gate_up, down = self._with_copies(plan, experts, manner.copies)  # later layers have used the slots since
        arithmetic = self.arithmetic(plan, manner.activation)

        values, projected = (gradient.new_empty(plan.NvS, n * self.inner_width) for n in (1, 2))
        arithmetic.make_inputs(values, window.rows, down)
        arithmetic.activate_backward(saved.gate_up, saved.weights, values, (projected, window.weights))
        # A copy's gradient takes the place of its weights, each after their last use.
        own = Experts(*map(torch.empty_like, experts)) if of_experts else None
        if own is not None:
            arithmetic.make_matrices(values, window.rows, Matrices(own.down, down.slots))
        arithmetic.make_inputs(window.rows, projected, gate_up)
        if own is not None:
            arithmetic.make_matrices(saved.rows, projected, Matrices(own.gate_up, gate_up.slots))

        hidden, weights = torch.empty_like(gradient), saved.weights.new_empty(len(gradient), plan.K)
        channel.combine(plan, (window.rows, window.weights), (hidden, weights))
        if own is not None and self.pools:
            channel.collect_gradients(plan, list(map(Parts, own, self.pools)))
        return Gradients(hidden, weights, own)

    def _with_copies(self, plan: MoonEPCommPlan, experts: Experts, copies: KeptCopies | None) -> list[Matrices]:
        if copies is not None and copies.is_valid:
            return list(map(Matrices, experts, self._slots, copies.lend(plan, experts, self.pools)))
        if self.pools:
            self.channel.lend_experts(plan, list(map(Parts, experts, self.pools)))
        return list(map(Matrices, experts, self._slots))
