"""One layer's copies of other ranks' experts, for as long as the weights stay as they are."""

import dataclasses
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn import functional

from tercet.ep._channel import Channel
from tercet.ep._held import Held
from tercet.ep._plan import MoonEPCommPlan
from tercet.ep._transport import Parts


class KeptCopies:
    def __init__(self, channel: Channel, pools: Sequence[Tensor], stretch: int) -> None:
        """A pool [ranks, slots, ...] for each projection. `stretch` counts the times that the layer has begun anew."""
        self._channel, self.pools, self.stretch = channel, pools, stretch
        self.held = Held.nothing(channel.geometry.ranks, pools[0].shape[1], channel.row.device)
        self.is_valid = True

    def admit(
        self, plan: MoonEPCommPlan, experts: Sequence[Tensor], spare: Sequence[Tensor]
    ) -> tuple[Tensor, Callable[[], None]]:
        """For each of the plan's slots, its place among the kept copies or -1; and the call that fills them.

        What is not kept goes to the `spare` pools."""
        held = self.held.after(plan.experts_to_copy, plan.load)
        loans = [
            (dataclasses.replace(plan, experts_to_copy=functional.pad(table, (0, gap), value=-1)), pools)
            for table, pools in ((held.arrivals_since(self.held), self.pools), (held.overflow(plan), spare))
            for gap in [plan._geometry.homed - table.shape[1]]
            if table.is_cuda or (table >= 0).any()  # the host does not wait for a GPU
        ]
        self.held.become(held)

        def lend() -> None:
            for table, pools in loans:
                self._channel.lend_experts(table, list(map(Parts, experts, pools)))

        is_there = plan.experts_to_copy[plan._rank, :, None] == held.experts[plan._rank]
        return torch.where(is_there.any(1), is_there.int().argmax(1), -1).int(), lend
