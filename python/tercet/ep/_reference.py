"""A layer of experts as plain float64 arithmetic in one process, for tests and for the benchmark's check."""

from typing import NamedTuple

import torch
from torch import Tensor


class Results(NamedTuple):
    output: Tensor
    x_gradient: Tensor
    weights_gradient: Tensor
    gate_up_gradient: Tensor
    down_gradient: Tensor


def dense_experts(
    x: Tensor, ids: Tensor, weights: Tensor, gate_up: Tensor, down: Tensor, gradient: Tensor, activation: str = "swiglu"
) -> Results:
    """The output for all ranks' tokens and experts, and what the output's `gradient` gives each input."""
    results = Results(*(torch.zeros_like(like, dtype=torch.float64) for like in (x, x, weights, gate_up, down)))
    for expert in range(len(down)):
        tokens, places = (ids == expert).nonzero(as_tuple=True)
        inputs = [
            t.detach().double().requires_grad_()
            for t in (x[tokens], weights[tokens, places], gate_up[expert], down[expert])
        ]
        with torch.enable_grad():
            gate, up = (inputs[0] @ inputs[2].T).chunk(2, dim=1)
            if activation == "swiglu":
                values = gate * gate.sigmoid() * up
            else:
                values = 4 * (gate / 4).tanh() * gate.sigmoid() * 25 * (up / 25).tanh()
            output = (values @ inputs[3].T) * inputs[1][:, None]
        gradients = torch.autograd.grad(output, inputs, gradient[tokens].double())
        results.output.index_add_(0, tokens, output.detach())
        results.x_gradient.index_add_(0, tokens, gradients[0])
        results.weights_gradient[tokens, places] = gradients[1]
        results.gate_up_gradient[expert], results.down_gradient[expert] = gradients[2:]
    return results


def relative_error(got: Tensor, expected: Tensor) -> float:
    """0 only if `got` is exactly right where `expected` is all zeros; NaN stays NaN."""
    return float((got.double() - expected).norm() / expected.norm().clamp_min(1e-300))
