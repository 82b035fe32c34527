"""How the KDA layer hands q, k and v to its kernel."""

import functools

import pytest
import torch

from tercet.kda import chunk_kda
from tercet.model import preset
from tercet.model.delta_attention import DeltaAttention
from tercet.model.layout import Layout


def with_copied_inputs(q, k, v, *rest, **options):
    return chunk_kda(q.clone(), k.clone(), v.clone(), *rest, **options)


def test_the_three_gradients_are_stacked_only_if_the_kernel_returns_them_apart():
    torch.manual_seed(0)
    config = preset("tiny")
    layer, x = DeltaAttention(config), torch.randn(2, 40, config.width, requires_grad=True)
    step = functools.partial(layer, x, Layout([40, 40], [0, 0], x.device), None, False)
    gradients, stacks = [], []
    for layer.chunk_kernel in (chunk_kda, with_copied_inputs):
        loss = step()[0].square().sum()
        with torch.autograd.profiler.profile(use_kineto=False) as profile:
            gradients.append(torch.autograd.grad(loss, [x, *layer.parameters()]))
        stacks.append(sum(event.name == "aten::stack" for event in profile.function_events))
    assert stacks == [0, 1]
    torch.testing.assert_close(*gradients, rtol=0, atol=0)


@pytest.mark.parametrize("trains", [False, True])
def test_the_layer_runs_inside_vmap(trains):
    torch.manual_seed(0)
    config = preset("tiny")
    layer, x = DeltaAttention(config), torch.randn(1, 20, config.width)
    probes = torch.randn(3, config.width)

    def project(probe):
        return layer(x, Layout([20], [0], x.device), None, False)[0] @ probe

    with torch.set_grad_enabled(trains):
        torch.testing.assert_close(torch.vmap(project)(probes), torch.stack([project(probe) for probe in probes]))
