"""What the convolution and the gated norm share. Shapes and values are checked in C++, where it takes no time."""

import functools
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from tercet import native
from tercet.kda import _memory, _native
from tercet.kda._eager import is_plain
from tercet.kda._errors import UnsupportedError

_FLOAT_TYPES = (torch.bfloat16, torch.float32, torch.float16)
_FUNCTIONS = (
    "convolution_forward",
    "convolution_update",
    "convolution_workspace_bytes",
    "convolution_backward",
    "norm_forward",
    "norm_workspace_bytes",
    "norm_backward",
)


@functools.cache
def library() -> SimpleNamespace:
    return native.load_library(_native.LIBRARY_PATH, _FUNCTIONS)


def needs_dispatcher(names: Sequence[str], tensors: Sequence[Any], required: int) -> bool:
    """Checks that these are tensors, of which the first is x. Plain eager inference saves the dispatcher's time."""
    recording, needs_gradients = torch.is_grad_enabled(), False
    for index, tensor in enumerate(tensors):
        if tensor is None and index >= required:
            continue
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{names[index]} must be a tensor, not {type(tensor).__name__}")
        if tensor.is_meta != tensors[0].is_meta:  # the dispatcher would take the call for one without data
            raise ValueError(f"{names[index]} must be on the device of x")
        if forward_ad._current_level >= 0 and forward_ad.unpack_dual(tensor).tangent is not None:
            message = f"{names[index]} has a tangent; forward-mode differentiation is not supported"
            raise UnsupportedError("forward-ad", message)
        needs_gradients = needs_gradients or (recording and tensor.requires_grad)
    x = tensors[0]
    if x.dtype not in _FLOAT_TYPES:
        raise UnsupportedError("dtype", f"x is {x.dtype}; it must be float32, bfloat16 or float16")
    if not (x.is_cuda or x.is_cpu or x.is_meta):
        raise UnsupportedError("device", f"x is on {x.device}; it must be on the CPU or a CUDA device")
    return needs_gradients or not is_plain(tensors)


def in_float32(name: str, parameter: Tensor) -> Tensor:
    if not parameter.dtype.is_floating_point:
        raise ValueError(f"{name} must have a floating-point type, not {parameter.dtype}")
    return parameter.float()


def run(function: str, x: Tensor, *arguments: Any) -> Any:
    if not x.is_cuda:
        return getattr(library(), function)(torch.get_num_threads(), x, *arguments)
    index = x.get_device()
    _native.require_gpu(index)
    if index == torch.cuda.current_device():
        return getattr(library(), function)(1, x, *arguments)
    with torch.cuda.device(index):
        return getattr(library(), function)(1, x, *arguments)


def new_workspace(function: str, x: Tensor, *arguments: Any) -> Tensor:
    return _memory.allocate(x, (run(function, x, *arguments) // 4,), torch.float32)


def define(name: str, schema: str, kernel: Callable[..., Any], fake: Callable[..., Any]) -> None:
    torch.library.define(f"tercet::{name}", schema)
    torch.library.impl(f"tercet::{name}", ("cpu", "cuda"), kernel)
    torch.library.register_fake(f"tercet::{name}", fake)
