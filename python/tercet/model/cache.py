"""What a model keeps between calls."""

from collections.abc import Sequence

import torch
from torch import Tensor

from tercet.model.delta_attention import DeltaState

LayerState = DeltaState | Tensor


class Cache:
    """What a model keeps of the tokens that it has seen. Pass the same one to each call for a batch of sequences."""

    def __init__(self) -> None:
        self._states: list[LayerState] = []
        self._lengths: list[int] = []

    @property
    def lengths(self) -> list[int]:
        """How many tokens each row has seen. Empty before the first call."""
        return list(self._lengths)

    def select(self, rows: Sequence[int]) -> "Cache":
        """A new cache with copies of these rows, in this order. A row may be named several times."""
        if len(rows) == 0 or not all(0 <= row < len(self._lengths) for row in rows):
            raise ValueError(f"rows must name some of the cache's {len(self._lengths)} rows, not {list(rows)}")
        index = torch.as_tensor(rows, dtype=torch.int64)
        selected = Cache()
        selected._lengths = [self._lengths[row] for row in rows]
        selected._states = [
            state[index] if isinstance(state, Tensor) else DeltaState(*(part[index] for part in state))
            for state in self._states
        ]
        return selected

    def __copy__(self) -> "Cache":
        """MLA's latents grow in place, so two caches cannot share them."""
        return self.select(range(len(self._lengths))) if self._lengths else Cache()
