"""Allocates a call's outputs and workspace, and runs its kernel."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tercet.kda import _memory, _native
from tercet.kda._arguments import Inputs, Options, Slots, state_shape
from tercet.kda._memory import aligned_for_gpu, aligned_state

ForwardResults = tuple[Tensor, Tensor | None, Tensor | None]


def new_outputs(inputs: Inputs, options: Options) -> ForwardResults:
    v, initial_state = inputs.v, inputs.initial_state
    final_state = intermediate_states = None
    if options.output_final_state:
        if initial_state is not None and initial_state.dtype is torch.float32:
            final_state = _memory.allocate(initial_state)
        else:
            final_state = _memory.allocate(v, state_shape(inputs, options.state_v_first), torch.float32)
    if options.intermediate_states is not None:
        one_state = state_shape(inputs, options.state_v_first)[1:]
        intermediate_states = _memory.allocate(v, (options.intermediate_states, *one_state))
    return _memory.allocate(v), final_state, intermediate_states


def new_gradients(inputs: Inputs, interleaved: bool = False) -> list[Tensor | None]:
    """`interleaved` makes those of q, k and v the thirds of one [B, T, 3, H, K] tensor."""
    shape = inputs.q.shape
    thirds = _memory.allocate(inputs.q, (*shape[:2], 3, *shape[2:])).unbind(2) if interleaved else ()
    return [*thirds, *(None if x is None else _memory.allocate(x) for x in inputs[len(thirds) : -1])]


def forward(inputs: Inputs, options: Options) -> ForwardResults:
    """Returns o, the final state and the intermediate states."""
    return forward_as_given(_in_gpu_layout(inputs), options)


def forward_as_given(inputs: Inputs, options: Options) -> ForwardResults:
    """The library refuses, before any work, what it cannot read in place."""
    outputs = new_outputs(inputs, options)
    _run(_native.library().forward, inputs, options, *outputs)
    return outputs


def serve(inputs: Inputs, options: Options, slots: Slots, out: Tensor) -> None:
    """Writes `out`, and updates `inputs.initial_state` in place."""
    readable = _in_gpu_layout(inputs._replace(initial_state=None))
    serve_as_given(readable._replace(initial_state=inputs.initial_state), options, slots, out)


def serve_as_given(inputs: Inputs, options: Options, slots: Slots, out: Tensor) -> None:
    address = out.data_ptr()
    for x in inputs[:4]:
        if x.data_ptr() == address:  # other threads still read what one has overwritten
            inputs = Inputs._make(x.clone(memory_format=torch.contiguous_format) if y is x else y for y in inputs)
    _run(_native.library().serve, inputs, options, *slots, out)


def backward(
    inputs: Inputs, options: Options, grad_o: Tensor, grad_state: Tensor | None, interleaved: bool = False
) -> list[Tensor | None]:
    """Returns the gradient of each input but cu_seqlens; None for an absent one."""
    if inputs.q.is_cuda:
        grad_o, grad_state = aligned_for_gpu(grad_o), aligned_state(grad_state)
    gradients = new_gradients(inputs, interleaved)
    _run(_native.library().backward, _in_gpu_layout(inputs), options, grad_o, grad_state, *gradients)
    return gradients


def transition(inputs: Inputs, options: Options) -> tuple[Tensor, Tensor]:
    """The matrix and the offset with which each sequence takes a key-first state S to matrix @ S + offset."""
    q, v = inputs.q, inputs.v
    *states, key_size, _ = shape = state_shape(inputs, False)
    if q.is_cuda:
        matrix, offset = (_memory.allocate(q, size, torch.float32) for size in ((*states, key_size, key_size), shape))
        _run(_native.library().summarize, _in_gpu_layout(inputs), options, None, matrix, offset)
        return matrix, offset
    options = options._replace(output_final_state=True)
    identity = torch.eye(key_size, dtype=torch.float32, device=q.device).expand(*states, -1, -1)
    no_values = v.new_zeros(()).expand(*v.shape[:3], key_size)
    of_identity = forward(inputs._replace(v=no_values, initial_state=identity), options)[1]
    of_zero = forward(inputs, options)[1]
    assert of_identity is not None
    assert of_zero is not None
    return of_identity, of_zero


def state_gradient(inputs: Inputs, options: Options, grad_o: Tensor) -> Tensor:
    """What the gradient of o alone gives to that of a key-first initial state."""
    q, shape = inputs.q, state_shape(inputs, False)
    if q.is_cuda:
        gradient = _memory.allocate(q, shape, torch.float32)
        _run(_native.library().summarize, _in_gpu_layout(inputs), options, aligned_for_gpu(grad_o), None, gradient)
        return gradient
    found = backward(inputs._replace(initial_state=q.new_zeros(shape, dtype=torch.float32)), options, grad_o, None)[-1]
    assert found is not None
    return found


def _run(kernel: Callable[..., int], inputs: Inputs, options: Options, *tensors: Any) -> None:
    """A kernel that cannot get its workspace only returns the size. Allocating it here then raises PyTorch's error."""
    q = inputs.q
    if q.is_cuda:
        index = q.get_device()
        if index != torch._C._cuda_getDevice():
            with torch.cuda.device(index):
                return _run(kernel, inputs, options, *tensors)
        _native.require_gpu(index)
    call = (*inputs, *options, torch.get_num_threads(), *tensors)
    if size := kernel(*call, None, _memory.LIBRARY_ALLOCATES):
        kernel(*call, _memory.allocate(q, (size,), torch.uint8))
    return None


def _in_gpu_layout(inputs: Inputs) -> Inputs:
    if not inputs.q.is_cuda:
        return inputs
    q, k, v, g = map(aligned_for_gpu, inputs[:4])
    return inputs._replace(q=q, k=k, v=v, g=g, initial_state=aligned_state(inputs.initial_state))
