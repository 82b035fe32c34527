"""A channel's calls as separate operations of autograd, for trainers that multiply the rows themselves."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from tercet.ep import _checks
from tercet.ep._engine import Engine
from tercet.ep._plan import MoonEPCommPlan, tokens_of
from tercet.ep._rows import Rows
from tercet.ep._transport import Parts


class Dispatch(torch.autograd.Function):
    """Fills in a blank plan, and gives the rows and route weights that are in use."""

    @staticmethod
    def forward(
        ctx: Any, engine: Engine, plan: MoonEPCommPlan, ids: Tensor, hidden: Tensor, weights: Tensor
    ) -> tuple[Tensor, Tensor]:
        ctx.engine, ctx.plan = engine, plan
        rows, row_weights = _send(engine, plan, _checks.readable(ids), hidden, _checks.readable(weights))
        assert row_weights is not None
        return rows, row_weights

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, rows: Tensor, weights: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, None, *_fetch(ctx.engine, ctx.plan, rows, weights)


class Combine(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, engine: Engine, plan: MoonEPCommPlan, rows: Tensor) -> Tensor:
        ctx.engine, ctx.plan = engine, plan
        return _fetch(engine, plan, rows, None)[0]

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, hidden: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, _send(ctx.engine, ctx.plan, None, hidden, None)[0]


class Borrow(torch.autograd.Function):
    """For each projection, this rank's copies. With none it gives one of zeros, so that every rank has one graph."""

    @staticmethod
    def forward(ctx: Any, engine: Engine, plan: MoonEPCommPlan, *experts: Tensor) -> tuple[Tensor, ...]:
        ctx.engine, ctx.plan, ctx.shapes = engine, plan, [own.shape for own in experts]
        parts = list(map(Parts, map(_checks.readable, experts), engine.pools))
        with engine.lock:
            engine.channel.order.run(lambda: engine.channel.lend_experts(plan, parts))
            slots = [pool[plan._rank, : int(plan.remote_stats[0])] for pool in engine.pools]
            return tuple(used.clone() if len(used) else used.new_zeros(1, *used.shape[1:]) for used in slots)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        engine, plan = ctx.engine, ctx.plan
        own = [gradient.new_zeros(shape) for gradient, shape in zip(gradients, ctx.shapes, strict=True)]
        with engine.lock:
            for pool, gradient in zip(engine.pools, gradients, strict=True):
                pool[plan._rank, : len(gradient)] = gradient
            engine.channel.order.run(
                lambda: engine.channel.collect_gradients(plan, list(map(Parts, own, engine.pools)))
            )
        return None, None, *own


def _send(
    engine: Engine, plan: MoonEPCommPlan, ids: Tensor | None, hidden: Tensor, weights: Tensor | None
) -> tuple[Tensor, Tensor | None]:
    channel, window = engine.channel, engine.channel.window
    given, arrived = Rows(_checks.readable(hidden), weights), None if weights is None else window.weights
    with engine.lock:
        channel.order.run(lambda: channel.dispatch(plan, ids, given, Rows(window.rows, arrived)))
        used = int(plan._segment_ends[-1])
        return window.rows[:used].clone(), None if arrived is None else arrived[:used].clone()


def _fetch(engine: Engine, plan: MoonEPCommPlan, rows: Tensor, weights: Tensor | None) -> tuple[Tensor, Tensor | None]:
    channel, tokens = engine.channel, tokens_of(plan)
    given = _checks.readable(rows), None if weights is None else _checks.readable(weights)
    results = rows.new_empty(tokens, rows.shape[1]), None if weights is None else weights.new_empty(tokens, plan.K)
    with engine.lock:
        channel.order.run(lambda: channel.combine(plan, given, results))
    return results
