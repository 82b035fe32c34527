"""Named configurations, from a laptop's size to Kimi K3's own, and their parameter counts."""

import dataclasses
from typing import Any, NamedTuple

import torch
from torch import nn

from tercet.model.config import Config, VisionConfig
from tercet.model.language_model import LanguageModel

_CONFIGS = {
    "tiny": Config(
        width=128,
        layers=4,
        residual_block_layers=2,
        kda_heads=2,
        kda_head_size=64,
        mla_heads=2,
        mla_head_size=48,
        mla_shared_key_size=16,
        mla_value_size=64,
        mla_latent_width=64,
        mla_query_width=64,
        feed_forward_width=256,
        experts=8,
        experts_per_token=2,
        expert_width=64,
        shared_experts=2,
        expert_latent_width=64,
        quantile_balancing=True,
    ),
    "small": Config(
        vocab_size=8192,
        width=512,
        layers=8,
        residual_block_layers=2,
        kda_heads=4,
        kda_head_size=128,
        mla_heads=4,
        mla_head_size=96,
        mla_shared_key_size=32,
        mla_value_size=128,
        mla_latent_width=128,
        mla_query_width=256,
        feed_forward_width=1536,
        experts=16,
        experts_per_token=2,
        expert_width=192,
        shared_experts=2,
        expert_latent_width=256,
        quantile_balancing=True,
    ),
    "1b": Config(
        vocab_size=32768,
        width=2048,
        layers=12,
        residual_block_layers=4,
        kda_heads=16,
        kda_head_size=128,
        mla_heads=16,
        mla_head_size=96,
        mla_shared_key_size=32,
        mla_value_size=128,
        mla_latent_width=256,
        mla_query_width=768,
        feed_forward_width=6144,
        experts=28,
        experts_per_token=4,
        expert_width=512,
        shared_experts=2,
        expert_latent_width=1024,
        quantile_balancing=True,
    ),
    "kimi-linear": Config(
        vocab_size=163840,
        width=2304,
        layers=27,
        kda_heads=32,
        kda_head_size=128,
        gate_lower_bound=None,
        kda_low_rank_gate=True,
        mla_layers=(*range(3, 27, 4), 26),
        mla_heads=32,
        mla_head_size=128,
        mla_shared_key_size=64,
        mla_value_size=128,
        mla_latent_width=512,
        mla_gate=False,
        mla_norm_epsilon=1e-6,
        activation="swiglu",
        feed_forward_width=9216,
        experts=256,
        experts_per_token=8,
        expert_width=1024,
        shared_experts=1,
        quantile_balancing=True,
        route_scale=2.446,
    ),
    "k3": Config(
        vocab_size=163840,
        width=7168,
        layers=93,
        residual_block_layers=12,
        kda_heads=96,
        kda_head_size=128,
        mla_layers=(*range(3, 93, 4), 92),
        mla_heads=96,
        mla_head_size=128,
        mla_shared_key_size=64,
        mla_value_size=128,
        mla_latent_width=512,
        mla_query_width=1536,
        feed_forward_width=33792,
        experts=896,
        experts_per_token=16,
        expert_width=3072,
        shared_experts=2,
        expert_latent_width=3584,
        quantile_balancing=True,
        vision=VisionConfig(
            image_token=163605,
            width=1024,
            layers=27,
            heads=12,
            head_size=128,
            feed_forward_width=4096,
            position_grid=64,
        ),
    ),
}

PRESETS = tuple(_CONFIGS)


class ParameterCount(NamedTuple):
    total: int
    active: int
    """Those that multiply a token of text: not the embedding, the vision encoder or the experts that it passes by."""


def preset(name: str, **changes: Any) -> Config:
    """One of `PRESETS`, with any fields changed."""
    if name not in _CONFIGS:
        raise ValueError(f"there is no preset {name!r}; there are {', '.join(PRESETS)}")
    config, implied = _CONFIGS[name], dict[str, Any]()
    if "mla_every" in changes:
        implied["mla_layers"] = None
    elif config.mla_layers and type(layers := changes.get("layers")) is int:
        implied["mla_layers"] = tuple(layer for layer in config.mla_layers if layer < layers)
    if config.vision and type(size := changes.get("vocab_size")) is int and 0 < size <= config.vision.image_token:
        implied["vision"] = dataclasses.replace(config.vision, image_token=size - 1)
    return dataclasses.replace(config, **implied | changes)


def count_parameters(config: Config) -> ParameterCount:
    """Builds the model on the meta device, which takes no memory."""
    with torch.device("meta"):
        model = LanguageModel(config)
    total = _size(model)
    routed = sum(_size(experts, recurse=False) for experts in model._routed_experts())
    idle = routed - routed * config.experts_per_token // config.experts if routed else 0
    return ParameterCount(total, total - idle - _size(model.embedding) - (_size(model.vision) if model.vision else 0))


def _size(module: nn.Module, recurse: bool = True) -> int:
    return sum(parameter.numel() for parameter in module.parameters(recurse))
