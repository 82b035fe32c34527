"""The planner by itself."""

import dataclasses
from typing import Any

import torch
from torch import Tensor

from tercet.ep import _native, _plan
from tercet.ep._geometry import Geometry
from tercet.ep._window import RowFormat, Window


@dataclasses.dataclass(frozen=True, eq=False)
class Placement:
    load: Tensor
    """int64 [ranks, experts]: the pairs of each expert that each rank computes."""
    experts_to_copy: Tensor
    """int64 [ranks, ceil(experts / ranks)]: the experts that each rank needs a copy of, ascending, then -1."""
    copies: int


def plan(counts: Any, tolerance: float = 0.0) -> Placement:
    """Shares out token-expert pairs, given how many each rank sends to each expert: integers [ranks, experts].

    The ranks' totals differ by at most one. With a tolerance, such as 0.02, a rank may instead exceed the mean by that
    fraction. Expert e's home is rank e // ceil(experts / ranks). Counts on a GPU are planned there, to the same result.
    """
    counts = _checked(counts)
    ranks, experts = counts.shape
    geometry = Geometry.of(ranks=ranks, experts=experts, tokens=0, top_k=1, padding=1, tolerance=tolerance)
    device = _native.resolve_device(counts.device)
    with _native.using(device):
        row = RowFormat(1, torch.float32, device)
        window = Window(geometry, 0, row, lambda size: torch.zeros(1, size, dtype=torch.uint8, device=device))
        window.counts[:, :experts] = counts
        result = _plan.blank_plan(window, 0)
        _plan.place_pairs(window, result, None)
        copies = result.experts_to_copy
        return Placement(result.load.long(), copies.long(), int((copies >= 0).sum()))


def _checked(given: Any) -> Tensor:
    if hasattr(given, "flags"):  # PyTorch objects to NumPy arrays that are reversed or read-only
        given = given.copy()
    try:
        counts = given if isinstance(given, Tensor) else torch.as_tensor(given, device="cpu")
    except (TypeError, ValueError, RuntimeError, OverflowError) as error:
        raise ValueError(f"counts must be integers [ranks, experts]: {error}") from error
    if counts.ndim != 2 or counts.numel() == 0:
        raise ValueError(f"counts must be [ranks, experts] and not empty, not {list(counts.shape)}")
    if counts.is_floating_point() or counts.is_complex() or counts.dtype == torch.bool:
        raise TypeError(f"counts must be integers, not {counts.dtype}")
    counts = counts.long()
    if (counts < 0).any():
        rank, expert = (counts < 0).nonzero()[0].tolist()
        raise ValueError(f"rank {rank} has a negative count for expert {expert}: {int(counts[rank, expert])}")
    if counts.double().sum() >= 2**31:
        raise ValueError("counts must add up to less than 2**31")
    return counts
