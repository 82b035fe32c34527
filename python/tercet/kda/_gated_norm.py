"""The gated RMS norm that comes after KDA."""

from collections.abc import Sequence
from typing import Any, Literal

import torch
from torch import Tensor

from tercet.kda import _layer_calls as calls
from tercet.kda import _memory

_NAMES = ("x", "gate", "weight")


def gated_rms_norm(
    x: Tensor, gate: Tensor, weight: Tensor, *, eps: float = 1e-5, activation: Literal["sigmoid", "silu"] = "sigmoid"
) -> Tensor:
    """x / sqrt(mean(x²) + eps) * weight * activation(gate), with the mean over the last dimension.

    x and gate are [..., D], of one type, and weight is [D]. The arithmetic is float32. See docs/kda-layer.md.
    """
    dispatch = calls.needs_dispatcher(_NAMES, (x, gate, weight), required=3)
    if activation not in ("sigmoid", "silu"):
        raise ValueError(f'activation must be "sigmoid" or "silu", not {activation!r}')
    if not isinstance(eps, (float, int)):
        raise TypeError(f"eps must be a number, not {type(eps).__name__}")
    if x.ndim == 0 or gate.shape != x.shape:
        raise ValueError(f"x and gate must have one shape [..., D]; found {list(x.shape)} and {list(gate.shape)}")
    if weight.dtype != x.dtype and weight.dtype != torch.float32:
        weight = calls.in_float32("weight", weight)
    forward = torch.ops.tercet.gated_rms_norm.default if dispatch else _forward
    y: Tensor = forward(x, gate, weight, float(eps), activation == "silu")
    return y


def _as_heads(x: Tensor) -> Tensor:
    """The kernels view all dimensions before the last two as one."""
    return x.flatten(0, -3) if x.ndim > 3 else x


def _readable(x: Tensor, gate: Tensor, weight: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    return _memory.with_aligned_rows(x), _memory.with_aligned_rows(gate), _memory.dense(weight)


def _forward(x: Tensor, gate: Tensor, weight: Tensor, eps: float, silu: bool) -> Tensor:
    result = y = _memory.allocate(x)
    if x.ndim > 4 or not (x.is_contiguous() and gate.is_contiguous()):  # otherwise C++ does without these views
        x, gate, y = _as_heads(x), _as_heads(gate), _as_heads(y)
    calls.run("norm_forward", *_readable(x, gate, weight), eps, silu, y)
    return result


def _new_gradients(_grad_y: Tensor, x: Tensor, gate: Tensor, weight: Tensor, *_: Any) -> tuple[Tensor, ...]:
    return tuple(_memory.allocate(tensor) for tensor in (x, gate, weight))


def _backward(grad_y: Tensor, x: Tensor, gate: Tensor, weight: Tensor, eps: float, silu: bool) -> tuple[Tensor, ...]:
    call = (*_readable(_as_heads(x), _as_heads(gate), weight), eps, silu)
    gradients = _new_gradients(grad_y, x, gate, weight)
    workspace = calls.new_workspace("norm_workspace_bytes", *call)
    calls.run(
        "norm_backward", *call, _memory.with_aligned_rows(_as_heads(grad_y)), *map(_as_heads, gradients), workspace
    )
    return gradients


def _save_inputs(ctx: Any, inputs: Sequence[Any], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:3])
    ctx.options = inputs[3:]


@torch.autograd.function.once_differentiable
def _differentiate(ctx: Any, grad_y: Tensor) -> tuple[Tensor | None, ...]:
    return *torch.ops.tercet.gated_rms_norm_backward.default(grad_y, *ctx.saved_tensors, *ctx.options), None, None


_CALL = "Tensor x, Tensor gate, Tensor weight, float eps, bool silu"
calls.define("gated_rms_norm", f"({_CALL}) -> Tensor", _forward, lambda x, *_: _memory.allocate(x))
calls.define(
    "gated_rms_norm_backward", f"(Tensor grad_y, {_CALL}) -> (Tensor, Tensor, Tensor)", _backward, _new_gradients
)
torch.library.register_autograd("tercet::gated_rms_norm", _differentiate, setup_context=_save_inputs)
