import random

import pytest
import torch

from tercet.kda import reference
from tercet.model import Cache, Config, LanguageModel, delta_attention, generate
from tercet.model.delta_attention import DeltaAttention, ShortConvolution
from tercet.model.language_model import FeedForward
from tercet.model.latent_attention import LatentAttention
from tercet.train.placement import precision

# On a GPU the whole model runs in bfloat16, whose rounding step is 4e-3.
DEVICES = [pytest.param("cpu", 1e-4), pytest.param("cuda", 3e-2, marks=pytest.mark.gpu)]


def make_model(device="cpu", **settings):
    torch.manual_seed(0)
    return LanguageModel(Config(**settings)).to(device)


def relative_error(actual, expected):
    return ((actual.double() - expected.double()).norm() / expected.double().norm()).item()


def test_three_kda_layers_precede_each_mla_layer():
    kinds = [type(block.attention) for block in make_model(layers=8).blocks]
    assert kinds == [DeltaAttention, DeltaAttention, DeltaAttention, LatentAttention] * 2


@pytest.mark.parametrize(("device", "limit"), DEVICES)
@pytest.mark.parametrize("seed", range(4))
@torch.no_grad()
def test_cached_pieces_agree_with_the_full_pass(device, limit, seed):
    draw = random.Random(seed)
    model = make_model(device, kda_head_size=(64, 128)[seed % 2], convolution_width=seed + 1)
    pieces = [draw.choice([1, 2, 70]), 1, 1, *(draw.choice([1, 1, 3, 17, 65]) for _ in range(4))]
    tokens = torch.randint(256, (2, sum(pieces)), device=device)
    cache = Cache()
    with precision(torch.device(device)):
        full = model(tokens).split(pieces, 1)
        for piece, expected in zip(tokens.split(pieces, 1), full, strict=True):
            assert relative_error(model(piece, cache=cache), expected) < limit


@pytest.mark.parametrize(("device", "limit"), DEVICES)
def test_gradients_agree_with_the_reference_operator(device, limit):
    model = make_model(device)
    tokens = torch.randint(256, (2, 80), device=device)

    def gradients():
        with precision(torch.device(device)):
            logits = model(tokens[:, :-1])
        loss = torch.nn.functional.cross_entropy(logits.flatten(0, 1).float(), tokens[:, 1:].flatten())
        return torch.autograd.grad(loss, list(model.parameters()))

    ours = gradients()
    for block in model.blocks[:3]:
        block.attention.chunk_kernel = reference.chunked_kda
    expected = gradients()
    assert relative_error(*(torch.cat([g.flatten() for g in side]) for side in (ours, expected))) < limit
    for (name, _), actual, wanted in zip(model.named_parameters(), ours, expected, strict=True):
        assert relative_error(actual, wanted) < 2 * limit, name


@torch.no_grad()
def test_a_sparse_model_decodes_as_it_prefills_and_uses_its_experts():
    model, tokens, cache = make_model(experts=6), torch.randint(256, (2, 20)), Cache()
    assert [block.experts is not None for block in model.blocks] == [False, True, True, True]
    full = model(tokens)
    assert (
        relative_error(torch.cat([model(piece, cache=cache) for piece in tokens.split([17, 1, 2], 1)], 1), full) < 1e-4
    )
    model.blocks[2].experts.down.zero_()
    assert relative_error(model(tokens), full) > 1e-3


@pytest.mark.parametrize("settings", [{"experts": -1}, {"experts": 1}, {"experts": False}, {"expert_width": 0}])
def test_bad_expert_settings_are_named(settings):
    with pytest.raises(ValueError, match="expert"):
        Config(**settings)


@torch.no_grad()
def test_a_later_token_changes_no_earlier_logit():
    model = make_model()
    tokens = torch.randint(255, (1, 40))
    changed = tokens.clone()
    changed[0, 25] += 1
    before, after = model(tokens), model(changed)
    assert torch.equal(before[:, :25], after[:, :25])
    assert not torch.allclose(before[:, 39], after[:, 39])


def test_short_convolution_is_a_causal_conv1d_and_silu():
    layer, x = ShortConvolution(6, 4), torch.randn(2, 9, 6)
    expected = torch.nn.functional.conv1d(x.mT, layer.weight[:, None], padding=3, groups=6)[..., :9].mT
    torch.testing.assert_close(layer(x, None)[0], torch.nn.functional.silu(expected))


def test_feed_forward_is_situ_glu():
    layer, x = FeedForward(Config()), 30 * torch.randn(3, 128)
    a, b = layer.gate(x), layer.up(x)
    expected = layer.output(4 * (a / 4).tanh() * a.sigmoid() * 25 * (b / 25).tanh())
    torch.testing.assert_close(layer(x), expected, rtol=1e-4, atol=1e-4)


def test_greedy_generation_uses_the_decode_kernel_and_follows_the_full_pass(monkeypatch):
    lengths = []
    kernel = delta_attention.fused_recurrent_kda

    def counted(q, *args, **kwargs):
        lengths.append(q.shape[1])
        return kernel(q, *args, **kwargs)

    monkeypatch.setattr(delta_attention, "fused_recurrent_kda", counted)
    model, prompt = make_model(), list(b"import ")
    tokens = list(generate(model, prompt, max_tokens=12, temperature=0))
    assert lengths == [1] * 3 * 11
    assert model(torch.tensor([prompt + tokens]))[0, len(prompt) - 1 : -1].argmax(-1).tolist() == tokens


def test_a_seed_fixes_the_sample():
    model = make_model()
    samples = [list(generate(model, b"a", max_tokens=10, seed=seed)) for seed in (1, 1, 2)]
    assert samples[0] == samples[1] != samples[2]


@pytest.mark.parametrize(
    "settings", [{"width": 0}, {"layers": 2.0}, {"gate_lower_bound": 0}, {"norm_epsilon": float("nan")}]
)
def test_a_bad_setting_is_named(settings):
    with pytest.raises(ValueError, match=next(iter(settings))):
        Config(**settings)


def test_bad_calls_are_named():
    model = make_model()
    with pytest.raises(ValueError, match="tokens"):
        model(torch.zeros(5, dtype=torch.long))
    with pytest.raises(ValueError, match="prompt"):
        next(generate(model, [], max_tokens=1))
    with pytest.raises(ValueError, match="temperature"):
        next(generate(model, [1], max_tokens=1, temperature=-1))
