"""Grouped matrix products and the gated activation, over the segments of one plan.

No operation reads or writes the rows past the last segment."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from tercet.ep import _native, _plan
from tercet.ep._native import EVERYTHING, Span, address
from tercet.ep._plan import MoonEPCommPlan
from tercet.ep._window import RowFormat

ACTIVATIONS = ("swiglu", "situ_glu")
HOPPER_PADDING = 128
HOPPER_TILE_COLUMNS = 512

_MOST_PRODUCTS = 16  # in a pass, counting each part


class Matrices(NamedTuple):
    """[outputs, inputs] for each of a rank's experts, and for each of its slots."""

    own: Tensor
    slots: Tensor | None
    kept: Tensor | None = None  # copies that last from call to call
    kept_places: Tensor | None = (
        None  # int32 [slots]: where each slot's matrix is in `kept`, or -1 if it is in the slot
    )


class Part(NamedTuple):
    """Some of a product: see GroupedProduct in ep/cuda/layer/layer.h."""

    own_rows: Span = EVERYTHING
    columns: Span = EVERYTHING
    own_matrices: Tensor | None = None
    has_slots: bool = True
    multiprocessors: int = 0
    joins_last: bool = False  # it only brings more multiprocessors to the product before it


WHOLE = Part()


def has_hopper_kernels(row: RowFormat, inner_width: int) -> bool:
    is_hopper = row.device.type == "cuda" and torch.cuda.get_device_capability(row.device) == (9, 0)
    return is_hopper and row.dtype == torch.bfloat16 and inner_width % 8 == 0


class HopperArithmetic:
    """ep/cuda/layer. The host never sees the segments."""

    def __init__(self, plan: MoonEPCommPlan, activation: str, homed: int | None = None) -> None:
        """`homed` is the number of segments before the first slot's, if it is not the plan's."""
        self._plan, self._homed = plan, homed or plan._geometry.homed
        self._counters, self._products = plan._stamp.new_zeros(_MOST_PRODUCTS), 0
        self._activation = ACTIVATIONS.index(activation)

    def make_outputs(self, inputs: Tensor, outputs: Tensor, matrices: Matrices, part: Part = WHOLE) -> None:
        self._multiply(0, inputs, outputs, matrices, part)

    def make_inputs(self, inputs: Tensor, outputs: Tensor, matrices: Matrices, part: Part = WHOLE) -> None:
        self._multiply(1, inputs, outputs, matrices, part)

    def make_matrices(self, inputs: Tensor, outputs: Tensor, matrices: Matrices, part: Part = WHOLE) -> None:
        self._multiply(2, inputs, outputs, matrices, part)

    def activate(self, gate_up: Tensor, weights: Tensor, values: Tensor) -> None:
        self._activate(gate_up, weights, values, None, None)

    def activate_backward(
        self, gate_up: Tensor, weights: Tensor, values: Tensor, gradients: tuple[Tensor, Tensor]
    ) -> None:
        self._activate(gate_up, weights, values, *gradients)

    def _multiply(self, result: int, inputs: Tensor, outputs: Tensor, matrices: Matrices, part: Part) -> None:
        plan, (own, slots, kept, kept_places) = self._plan, matrices
        self._products += not part.joins_last
        counter = address(self._counters) + range(_MOST_PRODUCTS)[self._products - 1] * self._counters.element_size()
        _native.library().grouped_product(
            *_native.launch(inputs.device, part.multiprocessors),
            *(result, plan.NvS, address(plan._segment_ends), counter),
            *map(address, (inputs, outputs, own, slots if part.has_slots else None)),
            *(len(own), self._homed, outputs.shape[1], inputs.shape[1]),
            *(address(kept), 0 if kept is None else len(kept), address(kept_places)),
            *(*part.own_rows, *part.columns, address(part.own_matrices)),
        )

    def _activate(self, gate_up: Tensor, *others: Tensor | None) -> None:
        _native.library().gated_activation(
            *_native.launch(gate_up.device),
            *(self._activation, self._plan.NvS, gate_up.shape[1] // 2, _plan.used_rows_address(self._plan)),
            *map(address, (gate_up, *others)),
        )


class HostArithmetic:
    """A product for each segment, which is also how PyTorch's grouped product works where it has no kernel."""

    def __init__(self, plan: MoonEPCommPlan, activation: str, homed: int | None = None) -> None:
        self._ends: list[int] = plan._segment_ends.tolist()
        self._activation, self._homed = activation, homed or plan._geometry.homed

    def make_outputs(self, inputs: Tensor, outputs: Tensor, matrices: Matrices, part: Part = WHOLE) -> None:
        columns = slice(*part.columns)
        for rows, matrix in self._segments(matrices, part):
            torch.mm(inputs[rows], matrix[columns].T, out=outputs[rows, columns])

    def make_inputs(self, inputs: Tensor, outputs: Tensor, matrices: Matrices, part: Part = WHOLE) -> None:
        columns = slice(*part.columns)
        for rows, matrix in self._segments(matrices, part):
            torch.mm(outputs[rows], matrix[:, columns], out=inputs[rows, columns])

    def make_matrices(self, inputs: Tensor, outputs: Tensor, matrices: Matrices, part: Part = WHOLE) -> None:
        for rows, matrix in self._segments(matrices, part):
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

    def _segments(self, matrices: Matrices, part: Part) -> Iterator[tuple[slice, Tensor]]:
        """Each own expert, since its gradient must be written even without rows, and each slot in use."""
        own, slots, kept, kept_places = matrices
        for segment, (begin, end) in enumerate(itertools.pairwise([0, *self._ends])):
            if segment < len(own):
                if part.own_matrices is None or part.own_matrices[segment]:
                    yield slice(max(begin, part.own_rows.first), min(end, part.own_rows.last)), own[segment]
            elif end > begin and slots is not None and part.has_slots:
                slot = segment - self._homed
                place = -1 if kept_places is None else int(kept_places[slot])
                yield slice(begin, end), slots[slot] if kept is None or place < 0 else kept[place]
