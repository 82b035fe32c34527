"""The shapes, routings and inputs of `tercet bench ep`."""

import dataclasses
import math
from typing import NamedTuple

import torch
from torch import Tensor

from tercet import ep
from tercet.ep._engine import Experts
from tercet.ep._engines import LayerShape

MAXVIOS = (0.2, 1.0, 10.0, 20.0)
TOLERANCE = 0.02
BALANCED, TOLERANT, UNBALANCED = VARIANTS = ("balanced", "within 2%", "unbalanced")

SHAPES = {
    "moonep": LayerShape(7168, 2048, num_experts=384, top_k=8, max_tokens=8192, tolerance=0.0, transport="auto"),
    "k3": LayerShape(3584, 3072, num_experts=896, top_k=16, max_tokens=8192, tolerance=0.0, transport="auto"),
    "small": LayerShape(512, 256, num_experts=64, top_k=2, max_tokens=8192, tolerance=0.0, transport="auto"),
}


class Batch(NamedTuple):
    """One rank's inputs, and the gradient of its output."""

    x: Tensor
    ids: Tensor
    weights: Tensor
    gradient: Tensor


@dataclasses.dataclass(frozen=True)
class Routing:
    ids: Tensor  # int32 [ranks, tokens, top_k]
    counts: Tensor  # [ranks, experts]

    @property
    def maxvio(self) -> float:
        totals = self.counts.sum(0).double()
        return float(totals.max() / totals.mean() - 1)

    @property
    def rank_imbalance(self) -> float:
        """How far the fullest rank is above the mean when no expert is copied."""
        loads = ep.plan(self.counts, math.inf).load.sum(1).double()
        return float(loads.max() / loads.mean() - 1)

    def shape_for(self, variant: str, shape: LayerShape) -> LayerShape:
        """The baseline is told its imbalance beforehand: its buffers fit, and it never waits to learn their size."""
        tolerances = {BALANCED: 0.0, TOLERANT: TOLERANCE, UNBALANCED: self.rank_imbalance + 2e-6}
        return dataclasses.replace(shape, tolerance=tolerances[variant])


def draw_routing(shape: LayerShape, ranks: int, maxvio: float, device: torch.device, seed: int) -> Routing:
    """MoonEP's recipe: log-normal popularities, drawn from without replacement, their spread found by bisection."""
    generator = torch.Generator().manual_seed(seed)
    popularity = torch.randn(shape.num_experts, generator=generator).to(device)
    uniform = torch.rand(ranks, shape.max_tokens, shape.num_experts, generator=generator).to(device)
    gumbel = -(-uniform.clamp_min(1e-20).log()).log()
    low, high = 1e-5, 10.0
    for _ in range(30):
        spread = math.sqrt(low * high)
        ids = (gumbel + spread * popularity).topk(shape.top_k).indices
        counts = torch.stack([torch.bincount(own.flatten(), minlength=shape.num_experts) for own in ids])
        routing = Routing(ids.int(), counts.cpu())
        if abs(routing.maxvio / maxvio - 1) < 0.02:
            break
        low, high = (spread, high) if routing.maxvio < maxvio else (low, spread)
    return routing


def draw_batch(shape: LayerShape, ids: Tensor, dtype: torch.dtype) -> Batch:
    x, gradient = (torch.randn(len(ids), shape.hidden_size, device=ids.device, dtype=dtype) for _ in range(2))
    return Batch(x, ids, torch.randn(ids.shape, device=ids.device).softmax(-1), gradient)


def draw_experts(shape: LayerShape, count: int, dtype: torch.dtype, device: torch.device) -> Experts:
    sizes = ((2 * shape.inner_size, shape.hidden_size), (shape.hidden_size, shape.inner_size))
    return Experts(*(torch.empty(count, *s, dtype=dtype, device=device).normal_(0, s[1] ** -0.5) for s in sizes))
