"""Notices weights that change while other ranks keep copies of them."""

from collections.abc import Sequence

import torch
from torch import Tensor

_SAMPLES = 64  # of each matrix


class WeightWatch:
    """It reads the version, and a sample of the bits: fused optimisers, FSDP and inference mode write without a new
    version. The host does not wait for a GPU, so there a changed sample shows at a later call, or in `settle`."""

    def __init__(self) -> None:
        self._versions: list[int] | None = None
        self._sample: Tensor | None = None
        self._verdicts = torch.zeros(0, dtype=torch.bool, device="cpu")
        self._differs = self._verdicts
        self._has_told = False

    def has_changed(self, weights: Sequence[Tensor]) -> bool:
        versions = [0 if x.is_inference() else x._version for x in weights]
        if self._versions not in (None, versions):
            return True
        self._versions = versions
        if not (weights[0].is_cuda and torch.cuda.is_current_stream_capturing()):
            self._compare(torch.cat(list(map(_sample, weights))))
        self._has_told = bool(self._verdicts.any())
        return self._has_told

    def settle(self) -> bool:
        """Waits for the samples that are on their way, and says whether they show a change that is news."""
        if self._differs.is_cuda and not self._has_told and not torch.cuda.is_current_stream_capturing():
            return bool(self._differs)
        return False

    @torch.inference_mode(False)
    def _compare(self, sample: Tensor) -> None:
        if self._sample is None:
            self._sample, self._differs = sample, sample.new_zeros(1, dtype=torch.bool)
            self._verdicts = torch.zeros(1, dtype=torch.bool, device="cpu", pin_memory=sample.is_cuda)
        elif (sample.shape, sample.device) != (self._sample.shape, self._sample.device):
            self._verdicts.fill_(True)
        else:
            self._differs |= (sample != self._sample).any()
            self._verdicts.copy_(self._differs, non_blocking=True)


def _sample(weights: Tensor) -> Tensor:
    matrices = weights.detach().flatten(1)
    return matrices[:, :: matrices.shape[1] // _SAMPLES | 1].contiguous().flatten().view(torch.uint8)
