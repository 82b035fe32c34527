"""The memory that the kernels write, and the layouts that they read in place."""

from collections.abc import Sequence

import torch
from torch import Tensor

_GPU_ALIGNMENT = 16  # bytes

# The library takes its workspace from PyTorch's allocator itself, which saves a second call. Without this, all that a
# kernel writes comes from `allocate`, where tests poison and fence it.
LIBRARY_ALLOCATES = True


def allocate(like: Tensor, shape: Sequence[int] | None = None, dtype: torch.dtype | None = None) -> Tensor:
    """A contiguous tensor. These forms are the ones whose arguments PyTorch parses fastest."""
    if shape is None:
        return torch.empty_like(like, memory_format=torch.contiguous_format)
    return like.new_empty(*shape, dtype=dtype)


def dense(x: Tensor) -> Tensor:
    """x itself if the kernels can read it as a weight; otherwise a copy."""
    if x.is_contiguous() and x.data_ptr() % _GPU_ALIGNMENT == 0:
        return x
    return x.clone(memory_format=torch.contiguous_format)


def with_aligned_rows(x: Tensor) -> Tensor:
    """x itself if the kernels can read it as activations; otherwise a copy."""
    return aligned_for_gpu(x) if x.is_cuda else x


def aligned_state(state: Tensor | None) -> Tensor | None:
    """A GPU reads a state in either layout."""
    if state is None:
        return None
    return aligned_for_gpu(state) if state.stride(-2) != 1 else aligned_for_gpu(state.mT).mT


def aligned_for_gpu(x: Tensor) -> Tensor:
    """The rule is in tercet/kda/cuda.h."""
    if not x.is_contiguous():
        *outer_strides, last_stride = x.stride()
        offsets = x.data_ptr()
        for size, stride in zip(x.shape, outer_strides, strict=False):
            offsets |= stride * x.itemsize if size > 1 else 0
        if last_stride == 1 and offsets % _GPU_ALIGNMENT == 0:
            return x
    return dense(x)
