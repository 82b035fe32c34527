"""One step's plan, and the counting that starts it."""

import dataclasses
from typing import Any

import torch
from torch import Tensor

from tercet.ep import _native
from tercet.ep._geometry import Geometry
from tercet.ep._window import Window


@dataclasses.dataclass(frozen=True, eq=False)
class MoonEPCommPlan:
    """Where each token-expert pair of one dispatch went. The tensors are int32, on the Buffer's device."""

    N: int
    """This rank's pairs: its tokens times K."""
    R: int
    E: int
    NvS: int
    K: int
    experts_to_copy: Tensor
    """[R, ceil(E / R)]: the expert in each rank's slots, ascending, then -1."""
    dst: Tensor
    """[N]: v = rank * NvS + row; -v - 1 if an earlier pair of the token has that rank; -2**31 for no expert."""
    zero_fill_ranges: Tensor
    """[2 * ceil(E / R), 2]: each segment's first row of padding, and their number."""
    remote_stats: Tensor
    """[2]: others' experts here, and copies of this rank's experts elsewhere."""
    load: Tensor
    """[R, E]: the pairs of each expert that each rank computes."""
    _segment_ends: Tensor = dataclasses.field(repr=False)
    _links: Tensor = dataclasses.field(repr=False)
    _stamp: Tensor = dataclasses.field(repr=False)
    _geometry: Geometry = dataclasses.field(repr=False)
    _rank: int = dataclasses.field(repr=False)
    _routes: dict[str, Any] = dataclasses.field(repr=False)  # what a transport has worked out for it, by its name

    def clone(self) -> "MoonEPCommPlan":
        tensors: dict[str, Any] = {name: x.clone() for name, x in vars(self).items() if isinstance(x, Tensor)}
        return dataclasses.replace(self, **tensors)


def blank_plan(window: Window, tokens: int, memory: Tensor | None = None) -> MoonEPCommPlan:
    """With the `memory_of` a plan, it is that plan again."""
    g = window.geometry
    pairs, segments = tokens * g.top_k, 2 * g.homed
    sizes = (g.ranks * g.homed, pairs, 2 * segments, 2, g.ranks * g.experts, segments, g.rows, 1)
    if memory is None:
        memory = torch.empty(sum(sizes), dtype=torch.int32, device=window.row.device)
    copies, dst, ranges, stats, load, ends, links, stamp = memory.split_with_sizes(sizes)
    tables = (copies.view(g.ranks, -1), dst, ranges.view(-1, 2), stats, load.view(g.ranks, -1), ends, links, stamp)
    return MoonEPCommPlan(pairs, g.ranks, g.experts, g.rows, g.top_k, *tables, g, window.rank, {})


def memory_of(plan: MoonEPCommPlan) -> Tensor | None:
    return plan._stamp._base


def tokens_of(plan: MoonEPCommPlan) -> int:
    return plan.N // plan.K


def used_rows_address(plan: MoonEPCommPlan) -> int:
    ends = plan._segment_ends
    return ends.data_ptr() + ends.nbytes - ends.element_size()


def count_pairs(window: Window, plan: MoonEPCommPlan, ids: Tensor) -> None:
    """Writes this rank's row of the counts, into every window that it can reach."""
    _native.library().count_pairs(
        *_native.launch(window.row.device),
        *window.member,
        tokens_of(plan),
        *map(_native.address, (ids, plan.dst, window.scratch)),
        *window.peers(window.counts),
    )
