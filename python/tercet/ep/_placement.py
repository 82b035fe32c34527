"""The planner by itself."""

import dataclasses
from typing import Any

import torch
from torch import Tensor

from tercet.ep import _native
from tercet.ep._geometry import Geometry, whole_number
from tercet.ep._planner import Planner, whole_shares
from tercet.ep._window import RowFormat, Window


@dataclasses.dataclass(frozen=True, eq=False)
class Placement:
    load: Tensor
    """int64 [ranks, experts]: the pairs of each expert that each rank computes."""
    experts_to_copy: Tensor
    """int64 [ranks, ceil(experts / ranks)]: the experts that each rank needs a copy of, ascending, then -1."""
    copies: int


def plan(
    counts: Any, tolerance: float = 0.0, *, ranks_per_node: int | None = None, shares: Any = None, held: Any = None
) -> Placement:
    """Shares out token-expert pairs, given how many each rank sends to each expert: integers [ranks, experts].

    The ranks' totals differ by at most one. With a tolerance, such as 0.02, a rank may instead exceed the mean by that
    fraction. Expert e's home is rank e // ceil(experts / ranks). Counts on a GPU are planned there, to the same result.

    With `ranks_per_node`, few experts leave their node. `shares` has a number for each rank, and its total is in that
    proportion. `held` is an earlier `experts_to_copy`, whose copies are used first.
    """
    counts = _checked("counts", counts)
    if (counts < 0).any():
        rank, expert = (counts < 0).nonzero()[0].tolist()
        raise ValueError(f"rank {rank} has a negative count for expert {expert}: {int(counts[rank, expert])}")
    if counts.double().sum() >= 2**31:
        raise ValueError("counts must add up to less than 2**31")
    ranks, experts = counts.shape
    geometry = Geometry.of(ranks=ranks, experts=experts, tokens=0, top_k=1, padding=1, tolerance=tolerance)
    device = _native.resolve_device(counts.device)
    planner = Planner(
        () if ranks_per_node is None else even_nodes(ranks, whole_number("ranks_per_node", ranks_per_node)),
        whole_shares(shares, ranks),
        None if held is None else _checked_copies(geometry, held).to(device),
    )
    with _native.using(device):
        window = planning_window(geometry, 0, device)
        window.counts[:, :experts] = counts
        result = planner.blank_plan(window, 0)
        planner.place(window, result, None)
        if device.type == "cuda":
            torch.cuda.current_stream().synchronize()
            planner.warn_if_even(window)
        load, copies = (x.to(counts.device, torch.int64) for x in (result.load, result.experts_to_copy))
        return Placement(load, copies, int((copies >= 0).sum()))


def even_nodes(ranks: int, ranks_per_node: int) -> tuple[int, ...]:
    return (*range(0, ranks, ranks_per_node), ranks) if 1 < ranks_per_node < ranks else ()


def planning_window(geometry: Geometry, rank: int, device: torch.device) -> Window:
    row = RowFormat(1, torch.float32, device)
    return Window(geometry, rank, row, lambda size: torch.zeros(1, size, dtype=torch.uint8, device=device))


def _checked_copies(geometry: Geometry, given: Any) -> Tensor:
    held = _checked("held", given).cpu()
    if len(held) != geometry.ranks or held.shape[1] > geometry.homed:
        raise ValueError(f"held must be [{geometry.ranks}, at most {geometry.homed}], not {list(held.shape)}")
    for rank, slots in enumerate(held.tolist()):
        experts = [expert for expert in slots if expert != -1]
        is_foreign = all(0 <= e < geometry.experts and e // geometry.homed != rank for e in experts)
        if not is_foreign or len(set(experts)) < len(experts):
            raise ValueError(f"held must name other ranks' experts once each, or -1, but rank {rank} has {slots}")
    return held.int().contiguous()


def _checked(name: str, given: Any) -> Tensor:
    shape = "[ranks, experts]" if name == "counts" else "[ranks, slots]"
    if hasattr(given, "flags"):  # PyTorch objects to NumPy arrays that are reversed or read-only
        given = given.copy()
    try:
        table = given if isinstance(given, Tensor) else torch.as_tensor(given, device="cpu")
    except (TypeError, ValueError, RuntimeError, OverflowError) as error:
        raise ValueError(f"{name} must be integers {shape}: {error}") from error
    if table.ndim != 2 or table.numel() == 0:
        raise ValueError(f"{name} must be {shape} and not empty, not {list(table.shape)}")
    if table.is_floating_point() or table.is_complex() or table.dtype == torch.bool:
        raise TypeError(f"{name} must be integers, not {table.dtype}")
    return table.long()
