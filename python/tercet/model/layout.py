"""Where a batch's sequences lie.

Rows that are all full stay [B, T, ...]. Otherwise the padding is dropped and the sequences are laid end to end as
[1, N, ...], with their boundaries beside them, which is the form that the kernels take.
"""

import dataclasses
import functools
import itertools
import operator
from collections.abc import Sequence

import torch
from torch import Tensor


@dataclasses.dataclass
class Layout:
    lengths: list[int]
    """Each sequence's tokens in this call."""
    past: list[int]
    """Each sequence's tokens in the cache."""
    device: torch.device
    boundaries: Tensor | None = None
    """The kernels' `cu_seqlens`. None if the rows are the sequences."""
    real: Tensor | None = None
    """Where the tokens that are not padding lie in the flattened batch. None if there is no padding."""

    @classmethod
    def of(
        cls, tokens: Tensor, lengths: Sequence[int] | Tensor | None, documents: Tensor | None, past: list[int]
    ) -> "Layout":
        rows, columns = tokens.shape
        counts = [columns] * rows if lengths is None else _checked_lengths(lengths, rows, columns)
        is_padded = min(counts) < columns
        if not is_padded and documents is None:
            return cls(counts, past or [0] * rows, tokens.device)
        is_real = torch.arange(columns, device="cpu") < torch.tensor(counts, device="cpu")[:, None]
        if documents is not None:
            counts = _document_lengths(documents, is_real)
        boundaries = torch.tensor([0, *itertools.accumulate(counts)], dtype=torch.int32, device=tokens.device)
        real = is_real.flatten().nonzero()[:, 0].to(tokens.device) if is_padded else None
        return cls(counts, past or [0] * len(counts), tokens.device, boundaries, real)

    @property
    def totals(self) -> list[int]:
        """Each sequence's tokens after this call."""
        return list(map(operator.add, self.past, self.lengths))

    def pack(self, tokens: Tensor) -> Tensor:
        if self.boundaries is None:
            return tokens
        return tokens.reshape(1, -1) if self.real is None else tokens.flatten()[self.real][None]

    def unpack(self, x: Tensor, shape: torch.Size) -> Tensor:
        """Back to [B, T, width], with zeros for padding."""
        if self.real is not None:
            x = x.new_zeros(shape.numel(), x.shape[-1]).index_copy(0, self.real, x[0])
        return x.view(*shape, -1)

    def split(self, x: Tensor) -> Sequence[Tensor]:
        """Each sequence as a batch of one."""
        return torch.split(x, 1) if self.boundaries is None else torch.split(x, self.lengths, dim=1)

    @functools.cached_property
    def places(self) -> tuple[Tensor, Tensor]:
        """For each token in turn: its sequence, and its position there, counting those in the cache."""
        lengths, past = torch.tensor([self.lengths, self.past], device=self.device)
        total = sum(self.lengths)
        sequence = torch.repeat_interleave(lengths, output_size=total)
        return sequence, torch.arange(total, device=self.device) + (past + lengths - lengths.cumsum(0))[sequence]

    @functools.cached_property
    def grid(self) -> tuple[Tensor, tuple[Tensor, Tensor]]:
        """The sequences that have tokens in this call, and each token's row and column in a padded batch of those."""
        lengths = torch.tensor(self.lengths, device="cpu")
        rows = lengths.nonzero()[:, 0]
        row, column = (torch.arange(max(self.lengths), device="cpu") < lengths[rows, None]).nonzero().to(self.device).T
        return rows.to(self.device), (row, column)


def _checked_lengths(lengths: Sequence[int] | Tensor, rows: int, columns: int) -> list[int]:
    try:
        counts = list(map(operator.index, lengths.tolist() if isinstance(lengths, Tensor) else lengths))
    except TypeError:
        raise ValueError("lengths must hold one integer for each row of tokens") from None
    if len(counts) != rows:
        raise ValueError(f"tokens has {rows} rows, but there are {len(counts)} lengths")
    if min(counts) < 0 or max(counts) > columns:
        raise ValueError(f"lengths must be from 0 to {columns}, but they run from {min(counts)} to {max(counts)}")
    return counts


def _document_lengths(documents: Tensor, is_real: Tensor) -> list[int]:
    if documents.shape != is_real.shape:
        raise ValueError(f"documents must be shaped like tokens, {list(is_real.shape)}, not {list(documents.shape)}")
    documents = documents.cpu()
    is_first = torch.ones_like(is_real)
    is_first[:, 1:] = documents[:, 1:] != documents[:, :-1]
    starts = is_first[is_real].nonzero()[:, 0].tolist()
    return [end - start for start, end in itertools.pairwise([*starts, int(is_real.sum())])] or [0]
