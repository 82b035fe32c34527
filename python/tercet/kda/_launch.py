"""Allocates a call's outputs and workspace, and runs its kernel."""

import torch
from torch import Tensor

from tercet.kda import _native
from tercet.kda._arguments import Inputs, Options, state_shape

_GPU_ALIGNMENT = 16  # bytes

ForwardResults = tuple[Tensor, Tensor | None, Tensor | None]


def new_outputs(inputs: Inputs, options: Options) -> ForwardResults:
    v = inputs.v
    final_state = intermediate_states = None
    if options.output_final_state:
        final_state = _allocate(v, state_shape(inputs, options.state_v_first), torch.float32)
    if options.intermediate_states is not None:
        one_state = state_shape(inputs, options.state_v_first)[1:]
        intermediate_states = _allocate(v, (options.intermediate_states, *one_state), v.dtype)
    return _allocate(v, v.shape, v.dtype), final_state, intermediate_states


def new_gradients(inputs: Inputs) -> list[Tensor | None]:
    return [None if x is None else _allocate(x, x.shape, x.dtype) for x in inputs[:-1]]


def forward(inputs: Inputs, options: Options) -> ForwardResults:
    """Returns o, the final state and the intermediate states."""
    q = inputs.q
    if q.is_cuda:
        index = q.get_device()
        if index != torch.cuda.current_device():
            with torch.cuda.device(index):
                return forward(inputs, options)
        _native.require_gpu(index)
        inputs = _in_gpu_layout(inputs)
    library = _native.library()
    call = (*inputs, *options, torch.get_num_threads())
    # Decoding on a GPU takes microseconds and no workspace, so it is spared the question.
    needed = 0 if options.recurrent and q.is_cuda else library.forward_workspace_bytes(*call)
    outputs = new_outputs(inputs, options)
    library.forward(*call, *outputs, _new_workspace(q, needed))
    return outputs


def backward(inputs: Inputs, options: Options, grad_o: Tensor, grad_state: Tensor | None) -> list[Tensor | None]:
    """Returns the gradient of each input but cu_seqlens; None for an absent one."""
    q = inputs.q
    if q.is_cuda:
        index = q.get_device()
        if index != torch.cuda.current_device():
            with torch.cuda.device(index):
                return backward(inputs, options, grad_o, grad_state)
        _native.require_gpu(index)
        inputs, grad_o, grad_state = _in_gpu_layout(inputs), _aligned(grad_o), _aligned_state(grad_state)
    library = _native.library()
    call = (*inputs, *options, torch.get_num_threads())
    workspace = _new_workspace(q, library.backward_workspace_bytes(*call))
    gradients = new_gradients(inputs)
    library.backward(*call, grad_o, grad_state, *gradients, workspace)
    return gradients


def _allocate(like: Tensor, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """All that a kernel writes comes from here, so that tests can poison and fence it."""
    return like.new_empty(*shape, dtype=dtype)  # unpacked sizes parse twice as fast


def _new_workspace(like: Tensor, size: int) -> Tensor | None:
    return _allocate(like, (size,), torch.uint8) if size else None


def _in_gpu_layout(inputs: Inputs) -> Inputs:
    q, k, v, g, beta, a_log, dt_bias, state, cu_seqlens = inputs
    return Inputs(
        _aligned(q), _aligned(k), _aligned(v), _aligned(g), beta, a_log, dt_bias, _aligned_state(state), cu_seqlens
    )


def _aligned(x: Tensor) -> Tensor:
    """x itself if the CUDA kernels can read it in place (see tercet/kda/cuda.h); otherwise a copy."""
    if x.data_ptr() % _GPU_ALIGNMENT == 0 and (x.is_contiguous() or _has_aligned_rows(x)):
        return x
    return x.clone(memory_format=torch.contiguous_format)


def _aligned_state(state: Tensor | None) -> Tensor | None:
    if state is None:
        return None
    return _aligned(state) if state.stride(-2) != 1 else _aligned(state.mT).mT


def _has_aligned_rows(x: Tensor) -> bool:
    *outer_strides, last_stride = x.stride()
    unit = _GPU_ALIGNMENT // x.element_size()
    return last_stride == 1 and all(
        size == 1 or stride % unit == 0 for size, stride in zip(x.shape[:-1], outer_strides, strict=True)
    )
