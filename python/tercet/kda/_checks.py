"""Checks a call's tensors, and gives them the types and ranks that the kernels take. Nothing here reads a GPU."""

import itertools
import math
import operator
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.autograd import forward_ad

from tercet.kda import _native, _padding
from tercet.kda._arguments import Inputs, state_shape
from tercet.kda._errors import UnsupportedError

_GPU_TYPES = (torch.bfloat16, torch.float16)
_CPU_TYPES = (torch.float32, torch.bfloat16)
_KERNEL_FLOAT_TYPES = (torch.float32, torch.bfloat16, torch.float16)
_INDEX_TYPES = (torch.int64, torch.int32)
_MAX_HEAD_SIZE = 256
_REQUIRED = Inputs._fields[:5]


def checked(inputs: Inputs, state_v_first: bool, recurrent: bool, pads: bool = False) -> Inputs:
    """Raises ValueError or TypeError for a wrong call, and UnsupportedError for one that only FLA can run.

    `pads` says that the caller will widen the heads to a size that a GPU takes.
    """
    _check_kinds(inputs)
    _check_shapes(inputs, state_v_first, recurrent)
    _check_support(inputs, pads)
    if forward_ad._current_level >= 0:
        _refuse_tangents(inputs)
    q, k, v, g, beta, a_log, dt_bias, state, cu_seqlens = inputs
    if state is not None and state.dtype != torch.float32:
        if not recurrent:
            raise ValueError(f"initial_state must be float32, not {state.dtype}")
        state = state.float()
    if g.dtype not in (q.dtype, torch.float32):
        g = g.float()
    if beta.dtype not in _KERNEL_FLOAT_TYPES:
        beta = beta.float()
    return Inputs(q, k, v, g, beta, _as_vector(a_log), _as_vector(dt_bias), state, cu_seqlens)


def with_flat_parameters(inputs: Inputs) -> Inputs:
    """The one conversion that calls commonly need."""
    a_log, dt_bias = inputs.A_log, inputs.dt_bias
    if (a_log is None or a_log.ndim == 1) and (dt_bias is None or dt_bias.ndim == 1):
        return inputs
    return inputs._replace(A_log=_as_vector(a_log), dt_bias=_as_vector(dt_bias))


def number(name: str, value: Any) -> float | None:
    if value is None:
        return None
    if isinstance(value, (float, int)):
        return float(value)
    if hasattr(value, "__float__") and math.prod(getattr(value, "shape", ())) == 1:
        return float(value)
    raise TypeError(f"{name} must be one number, not {type(value).__name__}")


def whole_number(name: str, value: Any) -> int:
    try:
        return operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be an integer, not {type(value).__name__}") from None


def sequence_lengths(name: str, cu_seqlens: Tensor, q: Tensor) -> list[int]:
    """Reads and checks the boundaries. On a GPU, as in FLA, tokens outside them are padding."""
    boundaries, tokens = cu_seqlens.tolist(), q.shape[1]
    first, last = boundaries[0], boundaries[-1]
    if q.is_cuda and (first < 0 or last > tokens):
        raise ValueError(f"{name} must lie between 0 and the {tokens} tokens of q, but runs from {first} to {last}")
    if not q.is_cuda and (first != 0 or last != tokens):
        raise ValueError(f"{name} must run from 0 to the {tokens} tokens of q, but runs from {first} to {last}")
    lengths = [end - start for start, end in itertools.pairwise(boundaries)]
    if min(lengths) < 0:
        at = next(i for i, length in enumerate(lengths) if length < 0)
        raise ValueError(f"{name} must not decrease, but entry {at + 1} is {boundaries[at + 1]} after {boundaries[at]}")
    return lengths


def check_host_copy(cu_seqlens_cpu: Tensor, cu_seqlens: Tensor, q: Tensor) -> None:
    if not isinstance(cu_seqlens_cpu, Tensor):
        raise TypeError(f"cu_seqlens_cpu must be a tensor, not {type(cu_seqlens_cpu).__name__}")
    if cu_seqlens_cpu.dtype not in _INDEX_TYPES:
        raise ValueError(f"cu_seqlens_cpu must be int32 or int64, not {cu_seqlens_cpu.dtype}")
    if cu_seqlens_cpu.shape != cu_seqlens.shape:
        _wrong_shape("cu_seqlens_cpu", cu_seqlens_cpu, f"of cu_seqlens, {list(cu_seqlens.shape)}")
    if torch.compiler.is_compiling() or not cu_seqlens_cpu.is_cpu:
        return
    sequence_lengths("cu_seqlens_cpu", cu_seqlens_cpu, q)
    if cu_seqlens.is_cpu and cu_seqlens.tolist() != cu_seqlens_cpu.tolist():
        raise ValueError("cu_seqlens_cpu must hold the same values as cu_seqlens")


def _check_kinds(inputs: Inputs) -> None:
    device = getattr(inputs.q, "device", None)
    for name, x in zip(Inputs._fields, inputs, strict=True):
        if x is None and name not in _REQUIRED:
            continue
        if not isinstance(x, Tensor):
            raise TypeError(f"{name} must be a tensor, not {type(x).__name__}")
        if x.device != device:
            raise ValueError(f"{name} is on {x.device}, but q is on {device}")
        if name == "cu_seqlens":
            if x.dtype not in _INDEX_TYPES:
                raise ValueError(f"cu_seqlens must be int32 or int64, not {x.dtype}")
        elif not x.dtype.is_floating_point:
            raise ValueError(f"{name} must have a floating-point type, not {x.dtype}")


def _check_shapes(inputs: Inputs, state_v_first: bool, recurrent: bool) -> None:
    q, k, v, g, beta, a_log, dt_bias, state, cu_seqlens = inputs
    q_shape, v_shape = q.shape, v.shape
    if len(q_shape) != 4 or q_shape[2] == 0 or q_shape[3] == 0:
        _wrong_shape("q", q, "[B, T, H, K], with H and K positive")
    batch, tokens, key_heads, key_size = q_shape
    if k.shape != q_shape:
        _wrong_shape("k", k, f"of q, {list(q_shape)}")
    if len(v_shape) != 4 or v_shape[0] != batch or v_shape[1] != tokens or v_shape[2] == 0 or v_shape[3] == 0:
        _wrong_shape("v", v, f"[B, T, HV, V] = [{batch}, {tokens}, HV, V], with HV and V positive")
    heads = v_shape[2]
    if heads % key_heads != 0:
        raise ValueError(f"v has {heads} heads, which is not a multiple of the {key_heads} heads of q")
    if g.shape != (batch, tokens, heads, key_size):
        _wrong_shape("g", g, f"[B, T, HV, K] = {[batch, tokens, heads, key_size]}")
    if beta.shape != (batch, tokens, heads):
        if recurrent and beta.shape == v_shape:
            raise UnsupportedError("beta-per-channel", "beta must have one value per head, not one per channel of v")
        _wrong_shape("beta", beta, f"[B, T, HV] = {[batch, tokens, heads]}")
    if a_log is not None and a_log.numel() != heads:
        _wrong_size("A_log", a_log, "HV", heads)
    if dt_bias is not None and dt_bias.numel() != heads * key_size:
        _wrong_size("dt_bias", dt_bias, "HV * K", heads * key_size)
    if cu_seqlens is not None:
        if cu_seqlens.ndim != 1 or cu_seqlens.shape[0] < 2:
            _wrong_shape("cu_seqlens", cu_seqlens, "[N + 1], with N positive")
        if batch != 1:
            raise ValueError(f"cu_seqlens packs sequences into a batch of 1, but q has a batch of {batch}")
    if state is not None and state.shape != state_shape(inputs, state_v_first):
        layout = "[N, HV, V, K]" if state_v_first else "[N, HV, K, V]"
        _wrong_shape("initial_state", state, f"{layout} = {list(state_shape(inputs, state_v_first))}")


def _check_support(inputs: Inputs, pads: bool) -> None:
    q, k, v = inputs.q, inputs.k, inputs.v
    dtype, key_size, value_size = q.dtype, q.shape[3], v.shape[3]
    if k.dtype != dtype or v.dtype != dtype:
        name, other = ("k", k.dtype) if k.dtype != dtype else ("v", v.dtype)
        raise UnsupportedError("mixed-dtypes", f"{name} is {other}, but q is {dtype}; they must have one type")
    if key_size > _MAX_HEAD_SIZE or value_size > _MAX_HEAD_SIZE:
        _unsupported_heads(key_size, value_size, f"each must be at most {_MAX_HEAD_SIZE}")
    if q.is_cuda:
        if dtype not in _GPU_TYPES:
            raise UnsupportedError("dtype", f"q is {dtype}; on a GPU it must be bfloat16 or float16")
        if key_size < _padding.LEAST_KEY_SIZE:
            _unsupported_heads(
                key_size, value_size, f"on a GPU keys must have at least {_padding.LEAST_KEY_SIZE} channels"
            )
        if not pads and (key_size, value_size) != _padding.gpu_sizes(key_size, value_size):
            _unsupported_heads(key_size, value_size, "on a GPU this function takes 64, 128 or 256, and for v also 192")
        if not torch.compiler.is_compiling():  # a compiled call finds out when it runs
            _native.require_gpu(q.get_device())
    elif q.is_cpu:
        if dtype not in _CPU_TYPES:
            raise UnsupportedError("dtype", f"q is {dtype}; on the CPU it must be float32 or bfloat16")
    elif not q.is_meta:
        raise UnsupportedError("device", f"q is on {q.device}; it must be on the CPU or a CUDA device")


def _refuse_tangents(inputs: Inputs) -> None:
    for name, x in zip(Inputs._fields, inputs, strict=True):
        if x is not None and forward_ad.unpack_dual(x).tangent is not None:
            raise UnsupportedError("forward-ad", f"{name} has a tangent; forward-mode differentiation is not supported")


def _as_vector(parameter: Tensor | None) -> Tensor | None:
    """FLA reads a gate parameter as flat memory, and models store it in many shapes, such as [1, 1, HV, 1]."""
    if parameter is None or not parameter.dtype.is_floating_point:
        return parameter
    if parameter.ndim != 1:
        parameter = parameter.reshape(-1)
    return parameter if parameter.dtype in _KERNEL_FLOAT_TYPES else parameter.float()


def _wrong_shape(name: str, x: Tensor, expected: str) -> NoReturn:
    raise ValueError(f"{name} must have the shape {expected}, not {list(x.shape)}")


def _wrong_size(name: str, parameter: Tensor, formula: str, size: int) -> NoReturn:
    message = f"{name} must have {formula} = {size} elements, not {parameter.numel()}"
    # FLA ignores the surplus.
    raise UnsupportedError("padded-parameter", message) if parameter.numel() > size else ValueError(message)


def _unsupported_heads(key_size: int, value_size: int, rule: str) -> NoReturn:
    raise UnsupportedError("head-size", f"q has heads of {key_size} and v of {value_size}; {rule}")
