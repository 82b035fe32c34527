"""Each of K3's parts beside its formula, written out plainly."""

import dataclasses
import json

import pytest
import torch
from model_cases import all_gradients, k3_model, relative_error
from torch.nn.functional import rms_norm

from tercet.model import PRESETS, Config, VisionConfig, count_parameters, preset
from tercet.model.layout import Layout


def test_k3_has_2_8_trillion_parameters_and_104_billion_active():
    count = count_parameters(preset("k3"))
    assert (round(count.total / 1e12, 1), round(count.active / 1e9)) == (2.8, 104)
    assert sum(map(preset("k3").is_mla, range(93))) == 24


@pytest.mark.parametrize(("name", "total"), [("tiny", 1e6), ("small", 44e6), ("1b", 1e9), ("kimi-linear", 49e9)])
def test_the_other_presets_have_their_sizes(name, total):
    assert count_parameters(preset(name)).total == pytest.approx(total, rel=0.04)


@pytest.mark.parametrize("name", PRESETS)
def test_a_configuration_survives_json(name):
    assert Config(**json.loads(json.dumps(dataclasses.asdict(preset(name))))) == preset(name)


@pytest.mark.parametrize(
    "settings",
    [
        {"mla_layers": [4]},
        {"mla_layers": "3"},
        {"mla_gate": "false"},
        {"mla_value_size": 0},
        {"residual_block_layers": -1},
        {"activation": "relu"},
        {"route_scale": 0},
        {"vision": True},
        {"vision": VisionConfig(image_token=256)},
    ],
)
def test_a_bad_setting_is_named(settings):
    with pytest.raises(ValueError, match=next(iter(settings))):
        preset("tiny", **settings)


def test_an_unknown_preset_lists_the_others():
    with pytest.raises(ValueError, match="'huge'; there are tiny, small"):
        preset("huge")


@pytest.mark.parametrize("block_layers", [1, 2, 3])
@torch.no_grad()
def test_attention_residuals_mix_the_embedding_each_finished_block_and_the_running_sum(block_layers):
    model, tokens = k3_model(layers=5, residual_block_layers=block_layers), torch.randint(32, (2, 9))
    embedding, outputs = model.embedding(tokens), []

    def mixed(mix):
        sums = [sum(outputs[start : start + 2 * block_layers]) for start in range(0, len(outputs), 2 * block_layers)]
        entries = torch.stack([embedding, *sums])
        scores = rms_norm(entries, [32], mix.norm_weight, 1e-5) @ mix.query
        return (scores.softmax(0)[..., None] * entries).sum(0)

    for block in model.blocks:
        x = block.attention_norm(mixed(block.attention_mix) if outputs else embedding)
        outputs.append(block.attention(x, Layout.of(tokens, None, None, []), None, False)[0])
        x = block.feed_forward_norm(mixed(block.feed_forward_mix))
        outputs.append(block.feed_forward(x) + (block.experts(x) if block.experts else 0))
    assert relative_error(model(tokens), model.head(model.norm(mixed(model.mix)))) < 1e-5


@torch.no_grad()
def test_latent_experts_are_chosen_with_the_bias_and_weighted_without_it():
    layer, x = k3_model(route_scale=1.5).blocks[1].experts, torch.randn(40, 32)
    scores = layer.router(x).sigmoid()
    chosen = torch.zeros_like(scores).scatter(1, (scores + layer.bias).topk(2).indices, 1)
    assert not chosen.gather(1, scores.topk(2).indices).all()
    weights = 1.5 * scores * chosen / (scores * chosen).sum(1, keepdim=True)
    a, b = torch.einsum("tl,eil->tei", layer.to_latent(x), layer.gate_up).chunk(2, dim=-1)
    values = 4 * (a / 4).tanh() * a.sigmoid() * 25 * (b / 25).tanh()
    mixed = torch.einsum("te,tei,eli->tl", weights, values, layer.down)
    assert relative_error(layer(x), layer.from_latent(layer.latent_norm(mixed))) < 1e-5


def test_recomputing_changes_neither_the_gradients_nor_the_load():
    model, tokens, results = k3_model(), torch.randint(32, (2, 20)), []
    for model.recompute in (False, True):
        loss = model(tokens, lengths=[20, 7]).square().sum()
        results.append((all_gradients(model, loss), model.balance_experts(update=False)))
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("is_cast", [False, True])
def test_bfloat16_follows_float32(is_cast):
    model, tokens = k3_model(experts=2), torch.randint(32, (2, 20))  # every token takes both experts
    expected = model(tokens, lengths=[20, 7])
    with torch.autocast("cpu", torch.bfloat16, enabled=not is_cast):
        logits = (model.bfloat16() if is_cast else model)(tokens, lengths=[20, 7])
    assert logits.dtype == torch.bfloat16
    assert relative_error(logits, expected) < 3e-2
    assert all_gradients(model, logits.sum()).isfinite().all()
