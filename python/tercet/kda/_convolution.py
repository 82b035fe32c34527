"""The short causal convolution with SiLU that comes before KDA."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tercet.kda import _layer_calls as calls
from tercet.kda import _memory

_NAMES = ("x", "weight", "bias", "initial_state", "cu_seqlens")
_POOL_NAMES = ("x", "weight", "pool", "slots", "bias", "cu_seqlens", "initial_slots", "num_accepted_tokens")


def short_convolution(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    cu_seqlens: Tensor | None = None,
    pool: Tensor | None = None,
    slots: Tensor | None = None,
    initial_slots: Tensor | None = None,
    num_accepted_tokens: Tensor | None = None,
) -> tuple[Tensor, Tensor | None]:
    """A causal convolution of each channel over time, then SiLU.

    x is [B, T, C], weight is [C, W] with W from 2 to 4, and bias is [C]. A state is a sequence's last W - 1 inputs.
    Returns y, shaped like x, and the final state [N, W - 1, C] or None. With `pool` and `slots` the states are
    updated in place instead. docs/kda-layer.md describes every option.
    """
    if pool is None and slots is None:
        if initial_slots is not None or num_accepted_tokens is not None:
            raise ValueError("initial_slots and num_accepted_tokens need pool and slots")
        dispatch = calls.needs_dispatcher(_NAMES, (x, weight, bias, initial_state, cu_seqlens), required=2)
        weight, bias = _checked_parameters(x, weight, bias)
        if not dispatch:
            return _forward(x, weight, bias, initial_state, cu_seqlens, output_final_state)
        y, final_state = torch.ops.tercet.short_convolution.default(
            x, weight, bias, initial_state, cu_seqlens, bool(output_final_state)
        )
        return y, final_state if output_final_state else None

    if initial_state is not None or output_final_state:
        raise ValueError("pool holds the states, so initial_state and output_final_state cannot go with it")
    tensors = (x, weight, pool, slots, bias, cu_seqlens, initial_slots, num_accepted_tokens)
    dispatch = calls.needs_dispatcher(_POOL_NAMES, tensors, required=4)
    if dispatch and torch.is_grad_enabled() and any(tensor is not None and tensor.requires_grad for tensor in tensors):
        raise ValueError("a call with pool has no gradients; make it under torch.no_grad()")
    update = torch.ops.tercet.short_convolution_update.default if dispatch else _update
    weight, bias = _checked_parameters(x, weight, bias)
    return update(x, weight, bias, cu_seqlens, pool, slots, initial_slots, num_accepted_tokens), None


def _checked_parameters(x: Tensor, weight: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor | None]:
    """Checks what the outputs' shapes depend on, and gives both parameters x's type or else float32."""
    if x.ndim != 3:
        raise ValueError(f"x must have shape [B, T, C]; found shape {list(x.shape)}")
    if weight.ndim != 2 or not 2 <= weight.shape[1] <= 4:
        raise ValueError(f"weight must have shape [C, W], with W from 2 to 4; found shape {list(weight.shape)}")
    dtype = weight.dtype
    if (dtype == x.dtype or dtype == torch.float32) and (bias is None or bias.dtype == dtype):
        return weight, bias
    return calls.in_float32("weight", weight), None if bias is None else calls.in_float32("bias", bias)


def _readable(x: Tensor, weight: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor, Tensor | None]:
    return _memory.with_aligned_rows(x), _memory.dense(weight), None if bias is None else _memory.dense(bias)


def _new_outputs(
    x: Tensor, weight: Tensor, cu_seqlens: Tensor | None, with_state: bool
) -> tuple[Tensor, Tensor | None]:
    if not with_state:
        return _memory.allocate(x), None
    shape = x.shape
    sequences = shape[0] if cu_seqlens is None else max(cu_seqlens.numel() - 1, 0)
    return _memory.allocate(x), _memory.allocate(x, (sequences, weight.shape[1] - 1, shape[2]))


def _forward(
    x: Tensor, weight: Tensor, bias: Tensor | None, state: Tensor | None, cu_seqlens: Tensor | None, with_state: bool
) -> tuple[Tensor, Tensor | None]:
    outputs = _new_outputs(x, weight, cu_seqlens, with_state)
    calls.run("convolution_forward", *_readable(x, weight, bias), state, cu_seqlens, *outputs)
    return outputs


def _update(
    x: Tensor, weight: Tensor, bias: Tensor | None, cu_seqlens: Tensor | None, *pool_and_slots: Tensor | None
) -> Tensor:
    y = _memory.allocate(x)
    calls.run("convolution_update", *_readable(x, weight, bias), None, cu_seqlens, *pool_and_slots, y)
    return y


def _new_gradients(inputs: Sequence[Tensor | None]) -> list[Tensor | None]:
    return [None if x is None else _memory.allocate(x) for x in inputs[:4]]


def _all_present(results: Sequence[Tensor | None], like: Tensor) -> tuple[Tensor, ...]:
    """An operator cannot return None, so an empty tensor stands for it."""
    return tuple(like.new_empty(0) if x is None else x for x in results)


def _run_backward(grad_y: Tensor, grad_state: Tensor | None, *inputs: Any) -> tuple[Tensor, ...]:
    call: tuple[Any, ...] = (*_readable(*inputs[:3]), *inputs[3:])
    gradients = _new_gradients(inputs)
    workspace = calls.new_workspace("convolution_workspace_bytes", *call)
    calls.run("convolution_backward", *call, _memory.with_aligned_rows(grad_y), grad_state, *gradients, workspace)
    return _all_present(gradients, grad_y)


def _save_inputs(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
    *tensors, ctx.with_state = inputs
    ctx.save_for_backward(*tensors)
    ctx.set_materialize_grads(False)
    if not ctx.with_state:
        ctx.mark_non_differentiable(output[1])


@torch.autograd.function.once_differentiable
def _differentiate(ctx: Any, grad_y: Tensor | None, grad_state: Tensor | None) -> tuple[Tensor | None, ...]:
    inputs = ctx.saved_tensors
    gradients = torch.ops.tercet.short_convolution_backward.default(
        torch.zeros_like(inputs[0]) if grad_y is None else grad_y, grad_state if ctx.with_state else None, *inputs
    )
    return *(x if needed else None for x, needed in zip(gradients, ctx.needs_input_grad, strict=False)), None, None


_INPUTS = "Tensor x, Tensor weight, Tensor? bias, Tensor? initial_state, Tensor? cu_seqlens"
calls.define(
    "short_convolution",
    f"({_INPUTS}, bool output_final_state) -> (Tensor, Tensor)",
    lambda *call: _all_present(_forward(*call), call[0]),
    lambda x, weight, _bias, _state, *rest: _all_present(_new_outputs(x, weight, *rest), x),
)
calls.define(
    "short_convolution_backward",
    f"(Tensor grad_y, Tensor? grad_state, {_INPUTS}) -> (Tensor, Tensor, Tensor, Tensor)",
    _run_backward,
    lambda grad_y, _grad_state, *inputs: _all_present(_new_gradients(inputs), grad_y),
)
calls.define(
    "short_convolution_update",
    "(Tensor x, Tensor weight, Tensor? bias, Tensor? cu_seqlens, Tensor(a!) pool, Tensor slots, "
    "Tensor? initial_slots, Tensor? num_accepted_tokens) -> Tensor",
    _update,
    lambda x, *_: _memory.allocate(x),
)
torch.library.register_autograd("tercet::short_convolution", _differentiate, setup_context=_save_inputs)
