"""One layer's copies of other ranks' experts, for as long as the weights stay as they are."""

import dataclasses
from collections.abc import Sequence

from torch import Tensor
from torch.nn import functional

from tercet.ep._channel import Channel
from tercet.ep._held import Held
from tercet.ep._plan import MoonEPCommPlan
from tercet.ep._transport import Parts


class KeptCopies:
    def __init__(self, channel: Channel, pools: Sequence[Tensor]) -> None:
        """A pool [ranks, slots, ...] for each projection."""
        self._channel, self._pools = channel, pools
        self.held = Held.nothing(*pools[0].shape[:2])
        self.is_valid = True

    def lend(self, plan: MoonEPCommPlan, experts: Sequence[Tensor], spare: Sequence[Tensor]) -> list[list[Tensor]]:
        """For each projection, the matrix of each of the plan's slots. What is not kept goes to the `spare` pools."""
        held = self.held.after(plan)
        for table, pools in ((held.arrivals_since(self.held), self._pools), (held.overflow(plan), spare)):
            if (table >= 0).any():
                widened = functional.pad(table, (0, plan._geometry.homed - table.shape[1]), value=-1)
                loans = dataclasses.replace(plan, experts_to_copy=widened)
                self._channel.lend_experts(loans, list(map(Parts, experts, pools)))
        self.held = held

        rank = plan._rank
        kept = {expert: slot for slot, expert in enumerate(held.experts[rank].tolist())}
        wanted = [expert for expert in plan.experts_to_copy[rank].tolist() if expert >= 0]
        return [
            [pool[rank, kept[expert]] if expert in kept else other[rank, slot] for slot, expert in enumerate(wanted)]
            for pool, other in zip(self._pools, spare, strict=True)
        ]
