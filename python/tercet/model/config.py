"""The model's shape."""

import dataclasses
import math


# Checkpoints store these fields, so a new one needs a default that describes the models saved before it.
@dataclasses.dataclass(frozen=True, kw_only=True)
class Config:
    """The defaults are a small dense model. `tercet train` adds experts to it."""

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
    experts: int = 0
    """Routed experts in each layer but the first, beside its feed-forward, which all tokens share. 0 is dense."""
    experts_per_token: int = 2
    expert_width: int = 64

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            value = getattr(self, field.name)
            is_dense = field.name == "experts" and type(value) is int and value == 0
            if field.type is int and (type(value) is not int or value < 1) and not is_dense:
                raise ValueError(f"{field.name} must be a positive integer, not {value!r}")
            if field.type is float and (type(value) not in (int, float) or not math.isfinite(value)):
                raise ValueError(f"{field.name} must be a finite number, not {value!r}")
        if not -5 <= self.gate_lower_bound < 0:
            raise ValueError(f"gate_lower_bound must be in [-5, 0), not {self.gate_lower_bound}")
        if 0 < self.experts < self.experts_per_token:
            raise ValueError(f"experts_per_token is {self.experts_per_token}, but there are {self.experts} experts")
        if self.norm_epsilon <= 0:
            raise ValueError(f"norm_epsilon must be positive, not {self.norm_epsilon}")
