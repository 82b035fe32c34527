"""Attention Residuals: each sublayer reads a learned mix of earlier blocks' outputs, where others read their sum."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from tercet.model.config import Config


class Residuals(NamedTuple):
    """What the layers so far have written. With plain residuals no block ever ends."""

    finished: tuple[Tensor, ...]
    """The embedding, then each finished block's sum."""
    running: Tensor | None
    """The sum of the open block's sublayers. None before its first."""

    @property
    def entries(self) -> tuple[Tensor, ...]:
        return self.finished if self.running is None else (*self.finished, self.running)

    def start_block(self) -> "Residuals":
        return Residuals(self.entries, None)

    def add(self, output: Tensor) -> "Residuals":
        total = output.to(self.finished[0].dtype) if self.running is None else self.running + output
        return Residuals(self.finished, total)


class ResidualMix(nn.Module):
    """A softmax over depth: an entry's score is a learned query dotted with its RMS norm."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.epsilon = config.norm_epsilon
        self.query = nn.Parameter(torch.zeros(config.width))  # the mix starts as the mean
        self.norm_weight = nn.Parameter(torch.ones(config.width))

    def forward(self, residuals: Residuals) -> Tensor:
        # Stacking the entries would keep a copy of them all for each sublayer's backward pass.
        entries = [entry.float() for entry in residuals.entries]
        query = self.query.float() * self.norm_weight.float()
        with torch.autocast(query.device.type, enabled=False):
            products = torch.stack([entry @ query for entry in entries])
        norms = torch.stack([torch.linalg.vector_norm(entry, dim=-1) for entry in entries])
        weights = (products * (norms.square() / len(query) + self.epsilon).rsqrt()).softmax(0)[..., None].unbind()
        mixed = entries[0] * weights[0]
        for entry, weight in zip(entries[1:], weights[1:], strict=True):
            mixed = mixed.addcmul(entry, weight)
        return mixed.to(self.query.dtype)


def read(residuals: Residuals, mix: ResidualMix | None) -> Tensor:
    """A sublayer's input. Without a mix there is only one entry."""
    x: Tensor = residuals.entries[0] if mix is None else mix(residuals)
    return x
