"""Small models with every part at work, for the model's tests."""

import pytest
import torch

from tercet.model import LanguageModel, preset

# On a GPU the whole model runs in bfloat16, whose rounding step is 4e-3.
DEVICES = [pytest.param("cpu", 1e-4), pytest.param("cuda", 3e-2, marks=pytest.mark.gpu)]

SMALLEST = {
    "vocab_size": 32,
    "width": 32,
    "kda_head_size": 16,
    "mla_head_size": 16,
    "mla_shared_key_size": 8,
    "mla_value_size": 16,
    "mla_latent_width": 16,
    "mla_query_width": 16,
    "feed_forward_width": 32,
    "expert_width": 16,
    "expert_latent_width": 16,
}


def k3_model(device="cpu", seed=0, **changes):
    """Nothing is left at the 0 or 1 that it starts from, where a misplaced weight would not show."""
    torch.manual_seed(seed)
    # In bfloat16 a near tie can send a token to another expert, so there each token takes all of them.
    on_gpu = {"kda_head_size": 64, "experts": 4, "experts_per_token": 4} if device == "cuda" else {}
    model = LanguageModel(preset("tiny", **SMALLEST | on_gpu | changes))
    for tensor in model.state_dict().values():
        if tensor.ndim == 1:
            tensor.add_(0.1 * torch.randn_like(tensor))
    return model.to(device)


def relative_error(actual, expected):
    return ((actual.double() - expected.double()).norm() / expected.double().norm()).item()


def all_gradients(model, loss):
    return torch.cat([g.flatten() for g in torch.autograd.grad(loss, list(model.parameters()))])


def precision(device):
    return torch.autocast(device, torch.bfloat16, enabled=device == "cuda")
