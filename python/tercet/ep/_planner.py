"""What a plan depends on besides the counts: the ranks' nodes and shares, and the copies that they hold."""

import dataclasses
import functools
import math
import warnings
import zlib
from typing import Any

import torch
from torch import Tensor

from tercet.ep import _native, _plan
from tercet.ep._geometry import Geometry, real_number
from tercet.ep._native import address
from tercet.ep._plan import MoonEPCommPlan
from tercet.ep._window import Window

_MOST_SHARE = 2**20
_SCALE = 720_720  # which 1 to 16 divide, so simple proportions stay exact
_HEADROOM_STEPS = 4  # so that a small change of shares seldom needs a new receive buffer


@dataclasses.dataclass(frozen=True, eq=False)
class Planner:
    node_starts: tuple[int, ...] = ()  # each node's first rank, then the number of ranks; empty for one node
    shares: tuple[int, ...] = ()  # empty if they are equal
    held: Tensor | None = None  # int32 [ranks, slots], on the plan's device
    stretch: int = 0  # names what is held, where the host cannot read it
    routes: int | None = None  # names the table that the ids come from, in decoding

    @property
    def is_plain(self) -> bool:
        return not self.node_starts and not self.shares and self.held is None

    def settings(self) -> tuple[object, ...]:
        """What could differ between ranks, and must not."""
        if self.held is None:
            return self.shares, self.routes
        return self.shares, self.stretch if self.held.is_cuda else zlib.crc32(repr(self.held.tolist()).encode())

    def slots_and_segments(self, geometry: Geometry) -> tuple[int, int]:
        return geometry.homed, 2 * geometry.homed

    def blank_plan(self, window: Window, tokens: int) -> MoonEPCommPlan:
        return _plan.blank_plan(window, tokens)

    def place(self, window: Window, plan: MoonEPCommPlan, ids: Tensor | None) -> None:
        """Fills in the plan, once the window has every rank's counts."""
        self._solve(window, plan, ids, window.links)

    def warn_if_even(self, window: Window) -> None:
        """Of the plans that the device has made so far."""
        if window.report.plan_is_even:
            window.report.plan_is_even = 0
            if self.shares:
                cause = "their shares need more copies than a rank has slots"
                warnings.warn(f"tercet.ep gave all ranks the same load, as {cause}", stacklevel=1)

    def _solve(self, window: Window, plan: MoonEPCommPlan, ids: Tensor | None, row_links: Tensor) -> None:
        tables = (plan.load, plan.experts_to_copy, plan._segment_ends, plan.zero_fill_ranges, plan.remote_stats)
        arrays = (ids, plan.dst, window.scratch, window.counts, *tables, plan._stamp, window.pair_links, row_links)
        start = (*_native.launch(window.row.device), *window.member, _plan.tokens_of(plan))
        cluster = self._cluster(plan.R, window.row.device)
        _native.library().place_pairs(*start, *map(address, arrays), window.report_address, *cluster)
        self.warn_if_even(window)

    def _cluster(self, ranks: int, device: torch.device) -> tuple[int, ...]:
        if self.is_plain:
            return (0,) * 5
        starts, shares = self.node_starts or (0, ranks), self.shares or (1,) * ranks
        held = (0, 0) if self.held is None else (self.held.shape[1], address(self.held))
        return len(starts) - 1, address(_on_device(starts, device)), address(_on_device(shares, device)), *held


@functools.cache  # for good, since a CUDA graph may read it
def _on_device(numbers: tuple[int, ...], device: torch.device) -> Tensor:
    return torch.tensor(numbers, dtype=torch.int32, device=device)


def whole_shares(given: Any, ranks: int) -> tuple[int, ...]:
    """A user's shares as the planner takes them."""
    if given is None:
        return ()
    try:
        numbers = [real_number("each share", x) for x in (given.tolist() if hasattr(given, "tolist") else given)]
    except TypeError as error:
        raise TypeError(f"shares must be a number for each rank: {error}") from None
    if len(numbers) != ranks:
        raise ValueError(f"shares must have a number for each of the {ranks} ranks, not {len(numbers)}")
    if not all(0 < x < math.inf for x in numbers):
        raise ValueError(f"each share must be above 0 and finite, not {numbers}")
    largest = max(numbers)
    if largest > _MOST_SHARE or not all(x.is_integer() for x in numbers):
        numbers = [max(1, round(x / largest * _SCALE)) for x in numbers]
    return tuple(map(int, numbers)) if len(set(numbers)) > 1 else ()


def capacity_for(tokens: int, shares: tuple[int, ...]) -> int:
    """The tokens to size a receive buffer by, if a rank holds at most `tokens`."""
    if not shares:
        return tokens
    steps = -(-_HEADROOM_STEPS * len(shares) * max(shares) // sum(shares))
    return -(-tokens * steps // _HEADROOM_STEPS)
