"""Plans in the order of MoonEP's older interface: a segment for each of the E experts, and then for each of B slots."""

import dataclasses

import torch
from torch import Tensor
from torch.nn import functional

from tercet.ep import _plan
from tercet.ep._geometry import Geometry
from tercet.ep._plan import MoonEPCommPlan
from tercet.ep._planner import Planner
from tercet.ep._protocol import NOWHERE, PADDING_LINK
from tercet.ep._window import Window


@dataclasses.dataclass(frozen=True, eq=False)
class OlderPlanner(Planner):
    """It moves the usual plan's segments before any row is sent, so rows land in their places."""

    slots: int = 1

    def slots_and_segments(self, geometry: Geometry) -> tuple[int, int]:
        return self.slots, geometry.experts + self.slots

    def blank_plan(self, window: Window, tokens: int) -> MoonEPCommPlan:
        plan = _plan.blank_plan(window, tokens)
        segments, blank = plan.E + self.slots, plan.dst.new_empty
        return dataclasses.replace(
            plan,
            experts_to_copy=blank(plan.R, self.slots),
            zero_fill_ranges=blank(segments, 2),
            _segment_ends=blank(segments),
        )

    def place(self, window: Window, plan: MoonEPCommPlan, ids: Tensor | None) -> None:
        usual = dataclasses.replace(
            _plan.blank_plan(window, _plan.tokens_of(plan)),
            dst=plan.dst,
            load=plan.load,
            remote_stats=plan.remote_stats,
            _stamp=plan._stamp,
        )
        # Its padding must not be marked in the window, where peers may be writing links already.
        self._solve(window, usual, ids, usual._links)

        g, load = window.geometry, plan.load.long()
        experts = torch.arange(plan.E, device=load.device).expand_as(load)
        is_foreign = experts // g.homed != torch.arange(plan.R, device=load.device)[:, None]
        # The most rows first, and of two with as many, the higher id.
        keys = torch.where(is_foreign & (load > 0), load * plan.E + experts, -1)
        keys = functional.pad(keys, (0, self.slots), value=-1).topk(self.slots).values
        plan.experts_to_copy.copy_(torch.where(keys < 0, -1, keys % plan.E))

        slots = plan.E + torch.arange(self.slots, device=load.device).expand_as(keys)
        segments = functional.pad(experts, (0, 1)).scatter(1, torch.where(keys < 0, plan.E, keys % plan.E), slots)
        starts, sizes = _arrange(load, segments[:, :-1], plan.E + self.slots, g.padding)
        usual_segments = experts + plan.E * is_foreign
        usual_starts, _ = _arrange(load, usual_segments, 2 * plan.E, g.padding)
        if ids is not None:
            _move_pairs(window, plan, ids, starts.gather(1, segments[:, :-1]) - usual_starts.gather(1, usual_segments))
        _mark_padding(window, plan, starts[window.rank], sizes[window.rank])


def _arrange(load: Tensor, segments: Tensor, count: int, padding: int) -> tuple[Tensor, Tensor]:
    """Each rank's segments' first rows and real rows, given the segment that it has each expert in."""
    sizes = load.new_zeros(len(load), count).scatter_(1, segments, load)
    padded = sizes + -sizes % padding
    return padded.cumsum(1) - padded, sizes


def _move_pairs(window: Window, plan: MoonEPCommPlan, ids: Tensor, shifts: Tensor) -> None:
    """`shifts` is [ranks, experts]: how far the rows move."""
    dst, links = plan.dst.view_as(ids), window.pair_links[: plan.N].view_as(ids)
    exists, positions = dst != NOWHERE, torch.where(dst < 0, ~dst, dst).long()
    ranks, rows = torch.where(exists, positions // plan.NvS, 0), positions % plan.NvS
    shift = torch.where(exists, shifts[ranks, torch.where(exists, ids, 0).long()], 0)
    # A link is twice the row after that of another pair of the token, plus a flag.
    is_next = (ranks[:, None] == ranks[..., None]) & (rows[:, None] == (links // 2 - 1)[..., None])
    links += 2 * (is_next * shift[:, None]).sum(2).int()
    dst += torch.where(dst < 0, -shift, shift).int()


def _mark_padding(window: Window, plan: MoonEPCommPlan, starts: Tensor, sizes: Tensor) -> None:
    padding = window.geometry.padding
    first, count = starts + sizes, -sizes % padding
    plan.zero_fill_ranges.copy_(torch.stack([first, count], 1))
    plan._segment_ends.copy_(first + count)
    offsets = torch.arange(padding - 1, device=starts.device)
    # With any padding, the last row is never a real one: it is used only if every segment ends in padding.
    rows = torch.where(offsets < count[:, None], first[:, None] + offsets, plan.NvS - 1)
    window.links.index_fill_(0, rows.flatten(), PADDING_LINK)
