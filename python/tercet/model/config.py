"""The model's shape. docs/model.md has a table of the fields."""

import dataclasses
import math
from typing import Any

IMAGE_CHANNELS = 3
IMAGE_MERGE = 2  # a square of this many patches each way becomes one token


@dataclasses.dataclass(frozen=True, kw_only=True)
class VisionConfig:
    """The encoder that turns an image's patches into tokens."""

    image_token: int
    """The id that holds an image's places among the tokens."""
    patch_size: int = 14
    width: int = 64
    layers: int = 2
    heads: int = 2
    head_size: int = 32
    feed_forward_width: int = 128
    position_grid: int = 16
    """The side of the table of learned positions, which is stretched to each image."""

    def __post_init__(self) -> None:
        _check_types(self, may_be_zero={"image_token", "layers"})
        if self.head_size % 4:
            raise ValueError(f"the vision encoder's head_size must be a multiple of 4, not {self.head_size}")

    def tokens_for(self, height: int, width: int) -> int:
        """How many `image_token`s stand for an image of that many pixels."""
        side = self.patch_size * IMAGE_MERGE
        if height < side or width < side or height % side or width % side:
            raise ValueError(f"an image's height and width must be multiples of {side}, not {height} and {width}")
        return (height // side) * (width // side)


# Checkpoints store these fields, so a new one needs a default that describes the models saved before it.
@dataclasses.dataclass(frozen=True, kw_only=True)
class Config:
    """The defaults are a small dense model with plain residuals. `preset` gives Kimi K3's architecture."""

    vocab_size: int = 256
    width: int = 128
    layers: int = 4
    norm_epsilon: float = 1e-5
    residual_block_layers: int = 0
    """Attention Residuals over blocks of this many layers. 0 is the plain sum."""

    kda_heads: int = 2
    kda_head_size: int = 64
    convolution_width: int = 4
    gate_lower_bound: float | None = -5.0
    """The least log decay of one token. None is Kimi Linear's unbounded gate."""
    kda_low_rank_gate: bool = False
    """Whether the output gate passes through `kda_head_size` channels, as Kimi Linear's does."""

    mla_every: int = 4
    """Every this-many-th layer is MLA, and the others are KDA."""
    mla_layers: tuple[int, ...] | None = None
    """The MLA layers' numbers, from 0, in place of `mla_every`."""
    mla_heads: int = 2
    mla_head_size: int = 64
    mla_shared_key_size: int = 0
    """Further channels of each query and key. The key's are the same for all heads, and skip the latent."""
    mla_value_size: int | None = None
    """None is `mla_head_size`."""
    mla_latent_width: int = 64
    mla_query_width: int = 0
    """Of a latent for the queries. 0 is none."""
    mla_gate: bool = True
    mla_norm_epsilon: float | None = None
    """Of the latents' norms. None is `norm_epsilon`."""

    activation: str = "situ_glu"
    feed_forward_width: int = 256
    experts: int = 0
    """Routed experts in each layer after the `dense_layers`, beside a feed-forward for all tokens. 0 is dense."""
    experts_per_token: int = 2
    expert_width: int = 64
    dense_layers: int = 1
    shared_experts: int | None = None
    """The feed-forward beside the routed experts is as wide as this many of them. None is `feed_forward_width`."""
    expert_latent_width: int = 0
    """Of the space in which the routed experts work (LatentMoE). 0 is the model's own."""
    quantile_balancing: bool = False
    """Whether the router has a bias, which `LanguageModel.balance_experts` sets."""
    route_scale: float = 1.0
    """What a token's route weights add up to."""

    vision: VisionConfig | None = None

    def __post_init__(self) -> None:
        # JSON brings a list and a dict.
        mla_layers: Any = self.mla_layers
        if isinstance(mla_layers, list):
            object.__setattr__(self, "mla_layers", tuple(mla_layers))
        if isinstance(self.vision, dict):
            object.__setattr__(self, "vision", VisionConfig(**self.vision))
        _check_types(self, may_be_zero=_MAY_BE_ZERO)
        if self.gate_lower_bound is not None and not -5 <= self.gate_lower_bound < 0:
            raise ValueError(f"gate_lower_bound must be in [-5, 0), not {self.gate_lower_bound}")
        if 0 < self.experts < self.experts_per_token:
            raise ValueError(f"experts_per_token is {self.experts_per_token}, but there are {self.experts} experts")
        for name in ("norm_epsilon", "mla_norm_epsilon", "route_scale"):
            if (value := getattr(self, name)) is not None and value <= 0:
                raise ValueError(f"{name} must be positive, not {value}")
        if self.activation not in ("situ_glu", "swiglu"):
            raise ValueError(f"activation must be situ_glu or swiglu, not {self.activation!r}")
        if self.mla_layers is not None and not (
            type(self.mla_layers) is tuple and all(type(n) is int and 0 <= n < self.layers for n in self.mla_layers)
        ):
            raise ValueError(f"mla_layers must list numbers from 0 to {self.layers - 1}, not {self.mla_layers!r}")
        if self.vision is not None and type(self.vision) is not VisionConfig:
            raise ValueError(f"vision must be a VisionConfig, not {self.vision!r}")
        if self.vision is not None and self.vision.image_token >= self.vocab_size:
            raise ValueError(f"vision's image_token is {self.vision.image_token}, but vocab_size is {self.vocab_size}")

    def is_mla(self, layer: int) -> bool:
        return (layer + 1) % self.mla_every == 0 if self.mla_layers is None else layer in self.mla_layers

    def is_sparse(self, layer: int) -> bool:
        return self.experts > 0 and layer >= self.dense_layers


_MAY_BE_ZERO = {
    "residual_block_layers",
    "mla_shared_key_size",
    "mla_query_width",
    "experts",
    "dense_layers",
    "expert_latent_width",
}


def _check_types(config: Config | VisionConfig, may_be_zero: set[str]) -> None:
    for field in dataclasses.fields(config):
        name, value = field.name, getattr(config, field.name)
        if value is None and field.type in (int | None, float | None):
            continue
        if field.type in (int, int | None) and (type(value) is not int or value < (name not in may_be_zero)):
            raise ValueError(f"{name} must be {'0 or ' * (name in may_be_zero)}a positive integer, not {value!r}")
        if field.type in (float, float | None) and (type(value) not in (int, float) or not math.isfinite(value)):
            raise ValueError(f"{name} must be a finite number, not {value!r}")
        if field.type is bool and type(value) is not bool:
            raise ValueError(f"{name} must be true or false, not {value!r}")
