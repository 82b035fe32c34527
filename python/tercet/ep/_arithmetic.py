"""Grouped matrix products and the gated activation, over the segments of one plan.

No operation reads or writes the rows past the last segment."""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from tercet.ep import _native, _plan
from tercet.ep._native import address
from tercet.ep._plan import MoonEPCommPlan
from tercet.ep._window import RowFormat

ACTIVATIONS = ("swiglu", "situ_glu")
HOPPER_PADDING = 128


class Matrices(NamedTuple):
    """[outputs, inputs] for each of a rank's experts, and for each of its slots."""

    own: Tensor
    slots: Tensor | None
    scattered: Sequence[Tensor] | None = None  # on the CPU, copies that lie elsewhere than in the slots


def has_hopper_kernels(row: RowFormat, inner_width: int) -> bool:
    is_hopper = row.device.type == "cuda" and torch.cuda.get_device_capability(row.device) == (9, 0)
    return is_hopper and row.dtype == torch.bfloat16 and inner_width % 8 == 0


class HopperArithmetic:
    """ep/cuda/layer. The host never sees the segments."""

    def __init__(self, plan: MoonEPCommPlan, activation: str) -> None:
        self._plan = plan
        self._counter = torch.empty_like(plan._stamp)
        self._activation = ACTIVATIONS.index(activation)

    def make_outputs(self, inputs: Tensor, outputs: Tensor, matrices: Matrices) -> None:
        self._multiply(0, inputs, outputs, matrices)

    def make_inputs(self, inputs: Tensor, outputs: Tensor, matrices: Matrices) -> None:
        self._multiply(1, inputs, outputs, matrices)

    def make_matrices(self, inputs: Tensor, outputs: Tensor, matrices: Matrices) -> None:
        self._multiply(2, inputs, outputs, matrices)

    def activate(self, gate_up: Tensor, weights: Tensor, values: Tensor) -> None:
        self._activate(gate_up, weights, values, None, None)

    def activate_backward(
        self, gate_up: Tensor, weights: Tensor, values: Tensor, gradients: tuple[Tensor, Tensor]
    ) -> None:
        self._activate(gate_up, weights, values, *gradients)

    def _multiply(self, result: int, inputs: Tensor, outputs: Tensor, matrices: Matrices) -> None:
        plan = self._plan
        _native.library().grouped_product(
            *_native.launch(inputs.device),
            *(result, plan.NvS),
            *map(address, (plan._segment_ends, self._counter, inputs, outputs, matrices.own, matrices.slots)),
            *(len(matrices.own), plan._geometry.homed, outputs.shape[1], inputs.shape[1]),
        )

    def _activate(self, gate_up: Tensor, *others: Tensor | None) -> None:
        _native.library().gated_activation(
            *_native.launch(gate_up.device),
            *(self._activation, self._plan.NvS, gate_up.shape[1] // 2, _plan.used_rows_address(self._plan)),
            *map(address, (gate_up, *others)),
        )


class HostArithmetic:
    """A product for each segment, which is also how PyTorch's grouped product works where it has no kernel."""

    def __init__(self, plan: MoonEPCommPlan, activation: str) -> None:
        self._ends: list[int] = plan._segment_ends.tolist()
        self._activation = activation

    def make_outputs(self, inputs: Tensor, outputs: Tensor, matrices: Matrices) -> None:
        for rows, matrix in self._segments(matrices):
            torch.mm(inputs[rows], matrix.T, out=outputs[rows])

    def make_inputs(self, inputs: Tensor, outputs: Tensor, matrices: Matrices) -> None:
        for rows, matrix in self._segments(matrices):
            torch.mm(outputs[rows], matrix, out=inputs[rows])

    def make_matrices(self, inputs: Tensor, outputs: Tensor, matrices: Matrices) -> None:
        for rows, matrix in self._segments(matrices):
            torch.mm(outputs[rows].T, inputs[rows], out=matrix)

    def activate(self, gate_up: Tensor, weights: Tensor, values: Tensor) -> None:
        used = self._ends[-1]
        values[:used] = self._weighted(gate_up[:used], weights[:used])

    def activate_backward(
        self, gate_up: Tensor, weights: Tensor, values: Tensor, gradients: tuple[Tensor, Tensor]
    ) -> None:
        """`values` holds its gradient on entry, and itself after. `gradients` are gate_up's and the weights'."""
        used = self._ends[-1]
        inputs = [x[:used].detach().requires_grad_() for x in (gate_up, weights)]
        with torch.enable_grad():
            result = self._weighted(*inputs)
        for target, gradient in zip(gradients, torch.autograd.grad(result, inputs, values[:used].float()), strict=True):
            target[:used] = gradient
        values[:used] = result.detach()

    def _weighted(self, gate_up: Tensor, weights: Tensor) -> Tensor:
        gate, up = gate_up.float().chunk(2, dim=1)
        if self._activation == "swiglu":
            return functional.silu(gate) * up * weights[:, None]
        return torch.tanh(gate / 4) * gate.sigmoid() * torch.tanh(up / 25) * (weights[:, None] * (4 * 25))

    def _segments(self, matrices: Matrices) -> Iterator[tuple[slice, Tensor]]:
        """Each own expert, since its gradient must be written even without rows, and each slot in use."""
        homed = len(self._ends) // 2
        for segment, (begin, end) in enumerate(itertools.pairwise([0, *self._ends])):
            if segment < len(matrices.own):
                yield slice(begin, end), matrices.own[segment]
            elif end > begin and matrices.slots is not None:
                yield slice(begin, end), (matrices.scattered or matrices.slots)[segment - homed]
