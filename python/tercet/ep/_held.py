"""Which copies each rank keeps from call to call. Every rank works out every rank's, from the plans alone."""

import dataclasses

import torch
from torch import Tensor

from tercet.ep._plan import MoonEPCommPlan


@dataclasses.dataclass(frozen=True, eq=False)
class Held:
    """Both are int32 [ranks, slots]."""

    experts: Tensor  # -1 for none
    ages: Tensor  # the calls since each was used

    @classmethod
    def nothing(cls, ranks: int, slots: int, device: torch.device) -> "Held":
        with torch.inference_mode(False):  # or it could not be changed outside that mode
            experts = torch.full((ranks, slots), -1, dtype=torch.int32, device=device)
            return cls(experts, torch.zeros_like(experts))

    def after(self, wanted: Tensor, load: Tensor) -> "Held":
        """A plan's new copies, the busiest first, take the slots that have gone unused for longest."""
        is_used = _is_among(self.experts, wanted)
        is_new = (wanted >= 0) & ~_is_among(wanted, self.experts)
        pairs = torch.where(is_new, load.gather(1, wanted.clamp_min(0).long()), 0)
        busiest = pairs.argsort(dim=1, descending=True, stable=True)[:, : self.experts.shape[1]]
        newcomers = wanted.masked_fill(~is_new, -1).gather(1, busiest)

        ages = torch.where(is_used, 0, self.ages + 1)
        oldest = ages.argsort(dim=1, descending=True, stable=True)
        arrivals = torch.empty_like(newcomers).scatter_(1, oldest, newcomers)
        is_replaced = (arrivals >= 0) & ~is_used
        return Held(torch.where(is_replaced, arrivals, self.experts), ages.masked_fill(is_replaced, 0))

    def become(self, other: "Held") -> None:
        """In place, so that a CUDA graph carries on from its last replay."""
        self.experts.copy_(other.experts)
        self.ages.copy_(other.ages)

    def arrivals_since(self, before: "Held") -> Tensor:
        return self.experts.masked_fill(self.experts == before.experts, -1)

    def overflow(self, plan: MoonEPCommPlan) -> Tensor:
        """The plan's table, without the copies that are held."""
        return plan.experts_to_copy.masked_fill(_is_among(plan.experts_to_copy, self.experts), -1)


def _is_among(experts: Tensor, others: Tensor) -> Tensor:
    return (experts >= 0) & (experts[:, :, None] == others[:, None]).any(2)
