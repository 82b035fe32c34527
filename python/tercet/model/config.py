"""The model's shape."""

import dataclasses
import math


# Checkpoints store these fields, so a new one needs a default that describes the models saved before it.
@dataclasses.dataclass(frozen=True, kw_only=True)
class Config:
    """The defaults are the model that `tercet train` trains."""

    vocab_size: int = 256
    width: int = 128
    layers: int = 4
    mla_every: int = 4
    """Every this-many-th layer is MLA, and the others are KDA."""
    kda_heads: int = 2
    kda_head_size: int = 64
    convolution_width: int = 4
    gate_lower_bound: float = -5.0
    """The least log decay of one token."""
    mla_heads: int = 2
    mla_head_size: int = 64
    mla_latent_width: int = 64
    feed_forward_width: int = 256
    norm_epsilon: float = 1e-5

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            value = getattr(self, field.name)
            if field.type is int and (type(value) is not int or value < 1):
                raise ValueError(f"{field.name} must be a positive integer, not {value!r}")
            if field.type is float and (type(value) not in (int, float) or not math.isfinite(value)):
                raise ValueError(f"{field.name} must be a finite number, not {value!r}")
        if not -5 <= self.gate_lower_bound < 0:
            raise ValueError(f"gate_lower_bound must be in [-5, 0), not {self.gate_lower_bound}")
        if self.norm_epsilon <= 0:
            raise ValueError(f"norm_epsilon must be positive, not {self.norm_epsilon}")
