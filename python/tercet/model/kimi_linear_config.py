"""Hugging Face's config.json for Kimi Linear, to and from a `Config`."""

import dataclasses
from typing import Any

from tercet.model.config import Config
from tercet.model.presets import preset

# Our field, and its names there. Moonshot's name comes first, and is the one that is written.
_NAMES = {
    "vocab_size": ("vocab_size",),
    "width": ("hidden_size",),
    "layers": ("num_hidden_layers",),
    "norm_epsilon": ("rms_norm_eps",),
    "kda_heads": ("linear_num_heads",),
    "kda_head_size": ("linear_head_dim",),
    "convolution_width": ("linear_conv_kernel_dim",),
    "mla_heads": ("num_attention_heads",),
    "mla_head_size": ("qk_nope_head_dim",),
    "mla_shared_key_size": ("qk_rope_head_dim",),
    "mla_value_size": ("v_head_dim",),
    "mla_latent_width": ("kv_lora_rank",),
    "mla_query_width": ("q_lora_rank",),
    "feed_forward_width": ("intermediate_size",),
    "experts": ("num_experts", "num_local_experts"),
    "experts_per_token": ("num_experts_per_token", "num_experts_per_tok"),
    "expert_width": ("moe_intermediate_size",),
    "shared_experts": ("num_shared_experts", "n_shared_experts"),
    "dense_layers": ("first_k_dense_replace",),
    "route_scale": ("routed_scaling_factor",),
}
_NESTED_NAMES = {"kda_heads": "num_heads", "kda_head_size": "head_dim", "convolution_width": "short_conv_kernel_size"}

# Choices that the format offers, and the only one of each that this model computes.
_THEIR_FIXED = {
    "model_type": "kimi_linear",
    "hidden_act": "silu",
    "attention_bias": False,
    "mla_use_nope": True,
    "moe_router_activation_func": "sigmoid",
    "moe_renormalize": True,
    "num_expert_group": 1,
    "moe_layer_freq": 1,
}
_THEIR_FIXED_UNWRITTEN = {"norm_topk_prob": True, "n_group": 1, "gate_lower_bound": None, "quantization_config": None}

# Choices that this model offers, and the format does not.
_OUR_FIXED = (
    "residual_block_layers",
    "gate_lower_bound",
    "kda_low_rank_gate",
    "mla_gate",
    "mla_norm_epsilon",
    "activation",
    "expert_latent_width",
    "vision",
)


def read(settings: Any, most_layers: int) -> Config:
    """As in transformers, what `settings` lacks is taken from the released 48-billion-parameter model."""
    if not isinstance(settings, dict) or not isinstance(nested := settings.get("linear_attn_config") or {}, dict):
        raise ValueError("config.json and its linear_attn_config must be JSON objects")
    for name, only in (_THEIR_FIXED | _THEIR_FIXED_UNWRITTEN).items():
        if (value := (nested | settings).get(name, only)) != only:
            raise ValueError(f"its {name} is {value!r}, and only {only!r} is supported")
    fields = {ours: settings[name] for ours, names in _NAMES.items() for name in names if name in settings}
    fields |= {ours: nested[name] for ours, name in _NESTED_NAMES.items() if name in nested}
    fields["mla_query_width"] = fields.get("mla_query_width") or 0
    config = preset("kimi-linear", **fields, mla_layers=None)
    if config.layers > most_layers:
        raise ValueError(f"it has too few tensors for {config.layers} layers")
    if settings.get("num_key_value_heads") not in (None, config.mla_heads):
        raise ValueError("its num_key_value_heads differs from num_attention_heads, which MLA does not allow")

    mla_layers = _layers_of_kind(settings, "layer_types", ("full_attention", "linear_attention"), config.layers)
    if mla_layers is None and "full_attn_layers" in nested:
        mla_layers = [number - 1 for number in nested["full_attn_layers"]]
    if mla_layers is None:
        mla_layers = list(range(4, config.layers, 4))
    dense = _layers_of_kind(settings, "mlp_layer_types", ("dense", "sparse"), config.layers)
    if dense and dense[-1] >= len(dense):
        raise ValueError("its mlp_layer_types has a dense layer after a sparse one, which is not supported")
    dense_layers = config.dense_layers if dense is None else len(dense)
    return dataclasses.replace(config, mla_layers=tuple(mla_layers), dense_layers=dense_layers)


def write(config: Config) -> dict[str, Any]:
    """With both Moonshot's and transformers' way of saying things, where they differ."""
    fields = dataclasses.asdict(config)
    fields["mla_norm_epsilon"] = config.mla_norm_epsilon or config.norm_epsilon
    needed = {name: getattr(preset("kimi-linear"), name) for name in _OUR_FIXED}
    if wrong := [f"{name}={value!r}" for name, value in needed.items() if fields[name] != value]:
        raise ValueError(f"Kimi Linear's format cannot express this model, which would need {', '.join(wrong)}")
    if config.shared_experts is None:
        if config.experts and config.feed_forward_width % config.expert_width:
            raise ValueError("Kimi Linear's format needs a feed_forward_width that is a multiple of expert_width")
        fields["shared_experts"] = max(1, config.feed_forward_width // config.expert_width)
    fields["mla_query_width"] = config.mla_query_width or None
    fields["mla_value_size"] = config.mla_value_size or config.mla_head_size
    fields["dense_layers"] = config.dense_layers if config.experts else config.layers
    fields["route_scale"], fields["norm_epsilon"] = float(config.route_scale), float(config.norm_epsilon)
    layers = range(config.layers)
    return {
        "architectures": ["KimiLinearForCausalLM"],
        **_THEIR_FIXED,
        **{names[0]: fields[ours] for ours, names in _NAMES.items()},
        "num_key_value_heads": config.mla_heads,
        "topk_group": 1,
        "tie_word_embeddings": False,
        "linear_attn_config": {
            **{name: fields[ours] for ours, name in _NESTED_NAMES.items()},
            "full_attn_layers": [layer + 1 for layer in layers if config.is_mla(layer)],
            "kda_layers": [layer + 1 for layer in layers if not config.is_mla(layer)],
        },
        # Left out, they would be the ids of Moonshot's tokenizer.
        **dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id")),
    }


def _layers_of_kind(settings: dict[str, Any], name: str, kinds: tuple[str, str], layers: int) -> list[int] | None:
    """The numbers of those of the first kind, if the setting is there."""
    if (listed := settings.get(name)) is None:
        return None
    if not isinstance(listed, list) or len(listed) != layers or any(kind not in kinds for kind in listed):
        raise ValueError(f"its {name} must say {' or '.join(kinds)} for each of {layers} layers")
    return [layer for layer, kind in enumerate(listed) if kind == kinds[0]]
