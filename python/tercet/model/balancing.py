"""Quantile balancing: a bias for each expert that gives it an even share of the tokens, with no auxiliary loss.

A token's cutoff is the best biased score that it did not choose. An expert wins the token if its bias is more than
`cutoff - score`. So the bias that wins it a share of top_k / experts is that quantile of those differences. They are
kept as a histogram, which adds up exactly over micro-batches and ranks.
"""

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

_BINS = 1000


class ExpertLoad(NamedTuple):
    """Counts of tokens, int64 [layers with experts, experts]."""

    routed: Tensor
    without_bias: Tensor
    """Where the same tokens would have gone by their scores alone."""


class Tally:
    """What one router has seen since it was last settled."""

    def __init__(self, experts: int, top_k: int) -> None:
        self._experts, self._top_k = experts, top_k
        self._is_paused = False
        self._counts: Tensor | None = None  # a row for each expert: the histogram, then the two loads
        self._kept_ids: list[Tensor] | None = None

    def add(self, scores: Tensor, bias: Tensor | None, ids: Tensor) -> None:
        if self._is_paused:
            return
        if self._kept_ids is not None:
            self._kept_ids.append(ids)
        self._counts = counts = self._counts_on(scores.device)
        row = torch.arange(self._experts, device=scores.device) * (_BINS + 2)
        unbiased = ids if bias is None else scores.topk(self._top_k).indices
        cells = [row[ids] + _BINS, row[unbiased] + _BINS + 1]
        if bias is not None and self._top_k < self._experts:
            cutoff = (scores + bias).scatter(-1, ids, -torch.inf).amax(-1, keepdim=True)
            least, step = _bins(bias)
            cells.append(row + ((cutoff - scores - least) / step).long().clamp(0, _BINS - 1))
        for cell in cells:
            counts.view(-1).index_add_(0, cell.flatten(), counts.new_ones(cell.numel()))

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        self._is_paused = True
        try:
            yield
        finally:
            self._is_paused = False

    @contextlib.contextmanager
    def keeping_ids(self) -> Iterator[list[Tensor]]:
        """Gives a list that gets each counted pass's choices."""
        self._kept_ids = []
        try:
            yield self._kept_ids
        finally:
            self._kept_ids = None

    def settle(self, bias: Tensor | None, device: torch.device, group: dist.ProcessGroup | None) -> Tensor:
        """Sets `bias` from all that `group` has seen, and starts again. Returns the two loads, [2, experts]."""
        counts, self._counts = self._counts_on(device), None
        if group is not None:
            dist.all_reduce(counts, group=group)
        if bias is not None:
            histogram = counts[:, :_BINS]
            position = _quantile(histogram, self._top_k / self._experts)
            # Only differences between biases matter, so their mean stays at zero.
            bias.copy_(torch.where(histogram.any(), (position - position.mean()) * _bins(bias)[1], bias))
        return counts[:, _BINS:].T.long()

    def _counts_on(self, device: torch.device) -> Tensor:
        if self._counts is None:
            return torch.zeros(self._experts, _BINS + 2, dtype=torch.int32, device=device)
        return self._counts.to(device)


def _bins(bias: Tensor) -> tuple[Tensor, Tensor]:
    """Where the first bin starts, and the width of each. Scores lie in [0, 1], so these cover every difference."""
    least, most = bias.float().aminmax()
    return least - 1, (most - least + 2) / _BINS


def _quantile(histogram: Tensor, share: float) -> Tensor:
    """Of each row, in bins: those wholly below the quantile count 1, and the one that holds it counts in part."""
    counts = histogram.double()
    upto = counts.cumsum(-1)
    wanted = upto[:, -1:] * share
    return torch.where(upto < wanted, 1, ((wanted - (upto - counts)) / counts.clamp_min(1)).clamp_min(0)).sum(-1)
