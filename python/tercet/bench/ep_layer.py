"""One rank's layer as the benchmark drives it, whether the ranks are virtual or real."""

import dataclasses
import math
import statistics
from collections.abc import Sequence

import torch
from torch import Tensor

from tercet.bench import measure
from tercet.bench.ep_cases import UNBALANCED, Batch, Routing
from tercet.ep._engine import Engine, Experts, Gradients, Manner
from tercet.ep._overlap import Schedule
from tercet.ep._plan import MoonEPCommPlan, blank_plan
from tercet.ep._rows import Rows
from tercet.ep._transport import Parts


@dataclasses.dataclass(frozen=True)
class Point:
    """One variant at one imbalance. Times and memory are the worst rank's."""

    variant: str
    maxvio: float
    rank_imbalance: float
    layer_ms: float  # forward and backward, weight copies included
    layer_error_ms: float  # the standard error of that mean
    copying_ms: float  # the part of it that lends weights, twice, and collects their gradients
    peak_bytes: int
    copies: int
    copied_bytes: int  # over the busiest link in those three calls, one way

    @classmethod
    def of(
        cls, variant: str, routing: Routing, layer_ms: Sequence[float], copying_ms: float, peak_bytes: int, rank: "Rank"
    ) -> "Point":
        error = statistics.stdev(layer_ms) / math.sqrt(len(layer_ms)) if len(layer_ms) > 1 else math.nan
        copying_ms = 0.0 if variant == UNBALANCED else copying_ms  # which makes no such call
        mean = statistics.mean(layer_ms)
        return cls(variant, routing.maxvio, routing.rank_imbalance, mean, error, copying_ms, peak_bytes, *rank.copies())


@dataclasses.dataclass
class Rank:
    engine: Engine
    batch: Batch
    experts: Experts
    plan: MoonEPCommPlan = dataclasses.field(init=False)
    slots_used: int = 0

    def make_plan(self) -> None:
        window = self.engine.channel.window
        self.plan = blank_plan(window, len(self.batch.x))
        self.engine.channel.dispatch(
            self.plan, self.batch.ids, Rows(self.batch.x, self.batch.weights), Rows(window.rows, window.weights)
        )

    def step(self, schedule: Schedule | None = None) -> tuple[Tensor, Gradients]:
        x, ids, weights, gradient = self.batch
        manner = Manner("swiglu", schedule=schedule)
        output, saved = self.engine.forward(x, ids, weights, self.experts, manner, keep=True)
        return output, self.engine.backward(saved, gradient, self.experts, manner, of_experts=True)

    def copy_weights(self, gradients: Sequence[Tensor]) -> None:
        engine = self.engine
        if engine.pools:
            for _ in range(2):
                engine.channel.lend_experts(self.plan, list(map(Parts, self.experts, engine.pools)))
            engine.channel.collect_gradients(self.plan, list(map(Parts, gradients, engine.pools)))

    def peak_bytes(self) -> int:
        """The window, the slots and all that a step allocates. Parameters and inputs are the same for every variant."""
        window = self.engine.channel.window
        fixed = window.bytes + sum(pool[window.rank].nbytes for pool in self.engine.pools)
        if window.row.device.type == "cpu":
            return fixed + measure.extra_bytes(self.step, window.row.device)
        # What was asked for, since the allocator rounds differently from one time to the next.
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_stats()["requested_bytes.all.current"]
        self.step()
        return fixed + int(torch.cuda.memory_stats()["requested_bytes.all.peak"] - before)

    def copies(self) -> tuple[int, int]:
        """In the whole group; and the bytes for the rank that lends or borrows the most."""
        table = self.plan.experts_to_copy.cpu()
        lent = torch.bincount(table[table >= 0] // table.shape[1], minlength=1)
        most = max(int(lent.max()), int((table >= 0).sum(1).max()))
        return int(lent.sum()), 3 * most * sum(x.shape[1:].numel() * x.element_size() for x in self.experts)
