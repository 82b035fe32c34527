"""Import and export, judged by transformers' own model on its PyTorch path."""

import json
import shutil

import pytest
import safetensors.torch
import torch
from model_cases import SMALLEST, k3_model, relative_error

from tercet.model import (
    LanguageModel,
    export_kimi_linear,
    generate,
    import_kimi_linear,
    kimi_linear,
    kimi_linear_config,
    load,
    preset,
    save,
)

TOKENS = torch.randint(32, (2, 21), generator=torch.Generator().manual_seed(0))
SETTINGS = {
    "vocab_size": 32,
    "hidden_size": 32,
    "intermediate_size": 40,
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "linear_num_heads": 3,
    "linear_head_dim": 16,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "kv_lora_rank": 20,
    "qk_nope_head_dim": 16,
    "qk_rope_head_dim": 8,
    "v_head_dim": 12,
    "num_local_experts": 6,
    "num_experts_per_tok": 2,
    "n_shared_experts": 2,
    "moe_intermediate_size": 8,
    "initializer_range": 0.2,
    **dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id")),
}


@pytest.fixture(scope="module")
def transformers():
    return pytest.importorskip("transformers")


def their_model(transformers, **changes):
    torch.manual_seed(0)
    model = transformers.KimiLinearForCausalLM(transformers.KimiLinearConfig(**SETTINGS | changes)).eval()
    for tensor in model.state_dict().values():
        if tensor.ndim == 1:
            tensor.add_(0.1 * torch.randn_like(tensor))
    return model


@pytest.fixture(scope="module")
def saved(transformers, tmp_path_factory):
    folder = tmp_path_factory.mktemp("theirs")
    their_model(transformers).save_pretrained(folder)
    return folder


@pytest.mark.parametrize(
    ("changes", "saving"),
    [
        ({}, {}),
        ({"q_lora_rank": 24, "mlp_layer_types": ["sparse"] * 3}, {"max_shard_size": "40KB"}),
        ({"linear_conv_kernel_dim": 3, "rms_norm_eps": 1e-2}, {"save_original_format": False}),
    ],
)
@torch.no_grad()
def test_an_imported_model_has_transformers_logits_and_continuation(transformers, tmp_path, changes, saving):
    theirs = their_model(transformers, **changes)
    theirs.save_pretrained(tmp_path / "theirs", **saving)
    ours = load(save(import_kimi_linear(tmp_path / "theirs"), tmp_path))
    assert relative_error(ours(TOKENS), theirs(TOKENS).logits) < 1e-5
    expected = theirs.generate(TOKENS[:1], max_new_tokens=5, do_sample=False)[0, -5:].tolist()
    assert list(generate(ours, TOKENS[0].tolist(), max_tokens=5, temperature=0)) == expected


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"experts": 0, "mla_query_width": 0, "mla_value_size": None},
        {"shared_experts": None, "quantile_balancing": False, "route_scale": 1, "mla_shared_key_size": 0},
    ],
)
@torch.no_grad()
def test_transformers_gives_an_exported_model_our_logits(transformers, tmp_path, monkeypatch, changes):
    if changes:
        monkeypatch.setattr(kimi_linear, "_SHARD_BYTES", 40_000)
    small = SMALLEST | {"layers": 4, "mla_layers": None, "kda_heads": 2, "mla_heads": 2, "expert_latent_width": 0}
    torch.manual_seed(0)
    ours = LanguageModel(preset("kimi-linear", **small | {"experts": 6, "experts_per_token": 2} | changes))
    export_kimi_linear(ours, tmp_path)
    assert (tmp_path / "model.safetensors.index.json").exists() == bool(changes)
    theirs, report = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, output_loading_info=True)
    assert not any(report.values())
    assert relative_error(ours(TOKENS), theirs(TOKENS).logits) < 1e-5
    assert relative_error(ours(TOKENS), import_kimi_linear(tmp_path)(TOKENS)) < 1e-5


def test_a_round_trip_keeps_every_bit(saved, tmp_path):
    export_kimi_linear(import_kimi_linear(saved), tmp_path / "new" / "folder")
    before, after = (safetensors.torch.load_file(f / "model.safetensors") for f in (saved, tmp_path / "new" / "folder"))
    # transformers gives a dense feed-forward the sparse one's name, which Moonshot does not.
    before = {name.replace("layers.0.block_sparse_moe", "layers.0.mlp"): x for name, x in before.items()}
    torch.testing.assert_close(after, before, rtol=0, atol=0)


@torch.no_grad()
def test_a_bfloat16_import_runs_and_keeps_the_routers_bias_exact(saved):
    exact, rounded = import_kimi_linear(saved), import_kimi_linear(saved, dtype=torch.bfloat16)
    assert torch.equal(rounded.blocks[1].experts.bias, exact.blocks[1].experts.bias)
    logits = rounded(TOKENS)
    assert logits.dtype == torch.bfloat16
    assert (logits - exact(TOKENS)).abs().median() < 3e-2 * logits.std()  # a few tokens take other experts


def test_the_preset_and_the_defaults_agree_with_transformers(transformers):
    config = transformers.KimiLinearConfig(**kimi_linear_config.write(preset("kimi-linear")))
    assert kimi_linear_config.read(config.to_dict(), 100) == preset("kimi-linear")
    default = transformers.KimiLinearConfig()
    assert kimi_linear_config.read(default.to_dict(), 100) == kimi_linear_config.read({}, 100)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "llama"}, "model_type is 'llama'"),
        ({"num_expert_group": 2}, "num_expert_group is 2"),
        ({"quantization_config": {"bits": 4}}, "quantization_config"),
        ({"linear_attn_config": {"gate_lower_bound": -5}}, "gate_lower_bound"),
        ({"mlp_layer_types": ["dense", "sparse", "dense"]}, "dense layer after a sparse one"),
        ({"layer_types": ["full_attention"]}, "for each of 3 layers"),
        ({"num_hidden_layers": 10**9}, "too few tensors"),
        ({"hidden_size": 10**8}, r"is \[32, 32\], but config.json makes it \[32, 100000000\]"),
        ({"q_lora_rank": 8}, "lacks the tensor model.layers.1.self_attn.q_a_proj"),
        ({"num_hidden_layers": 1, "layer_types": None, "mlp_layer_types": None}, "no place for .*layers.1"),
    ],
)
def test_a_checkpoint_that_would_be_misread_is_refused(saved, tmp_path, changes, message):
    shutil.copy(saved / "model.safetensors", tmp_path)
    settings = json.loads((saved / "config.json").read_text()) | changes
    (tmp_path / "config.json").write_text(json.dumps(settings), encoding="utf-8-sig")
    with pytest.raises(ValueError, match=f"cannot import .*{message}"):
        import_kimi_linear(tmp_path)


def test_a_missing_or_damaged_file_is_named(saved, tmp_path):
    with pytest.raises(FileNotFoundError, match=r"no config\.json"):
        import_kimi_linear(tmp_path)
    shutil.copy(saved / "config.json", tmp_path)
    with pytest.raises(FileNotFoundError, match=r"neither model\.safetensors"):
        import_kimi_linear(tmp_path)
    (tmp_path / "model.safetensors.index.json").write_text('{"weight_map": {"x": "part-2.safetensors"}}')
    with pytest.raises(FileNotFoundError, match=r"lacks part-2\.safetensors"):
        import_kimi_linear(tmp_path)
    (tmp_path / "model.safetensors.index.json").write_text('{"weight_map": ')
    with pytest.raises(ValueError, match=r"index\.json is not JSON"):
        import_kimi_linear(tmp_path)


def test_export_names_what_the_format_lacks_and_replaces_nothing(saved, tmp_path):
    with pytest.raises(ValueError, match=r"residual_block_layers=0, gate_lower_bound=None.*expert_latent_width=0"):
        export_kimi_linear(k3_model(), tmp_path / "k3")
    with pytest.raises(FileExistsError, match="not an empty folder"):
        export_kimi_linear(import_kimi_linear(saved), saved)
    assert not list(tmp_path.iterdir())
