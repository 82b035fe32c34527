"""Widens heads to a size that the GPU kernels take. Channels of zeros change no result."""

from torch import Tensor
from torch.nn import functional

from tercet.kda._arguments import Inputs, Options
from tercet.kda._launch import ForwardResults

# Smaller keys would be mostly padding, and so often collinear that bfloat16 misses the error limits.
LEAST_KEY_SIZE = 33


def gpu_sizes(key_size: int, value_size: int) -> tuple[int, int]:
    return 64 if key_size <= 64 else 128 if key_size <= 128 else 256, (value_size + 63) // 64 * 64


def widen(inputs: Inputs, options: Options) -> tuple[Inputs, Options]:
    if not _needs_padding(inputs):
        return inputs, options
    q, k, v, g, beta, a_log, dt_bias, state, cu_seqlens = inputs
    key_size, value_size = q.shape[3], v.shape[3]
    wide_key_size, wide_value_size = gpu_sizes(key_size, value_size)
    keys, values = (0, wide_key_size - key_size), (0, wide_value_size - value_size)
    if keys[1]:
        q, k, g = (functional.pad(x, keys) for x in (q, k, g))
        if dt_bias is not None:
            dt_bias = functional.pad(dt_bias.unflatten(0, (-1, key_size)), keys).flatten()
    if values[1]:
        v = functional.pad(v, values)
    if state is not None:
        state = functional.pad(state, keys + values if options.state_v_first else values + keys)
    scale = key_size**-0.5 if options.scale is None else options.scale
    return Inputs(q, k, v, g, beta, a_log, dt_bias, state, cu_seqlens), options._replace(scale=scale)


def narrow(results: ForwardResults, inputs: Inputs, options: Options) -> ForwardResults:
    """`inputs` are those from before widening."""
    if not _needs_padding(inputs):
        return results
    key_size, value_size = inputs.q.shape[3], inputs.v.shape[3]
    rows, columns = (value_size, key_size) if options.state_v_first else (key_size, value_size)

    def narrow_states(states: Tensor | None) -> Tensor | None:
        return None if states is None else states[..., :rows, :columns].contiguous()

    return results[0][..., :value_size].contiguous(), narrow_states(results[1]), narrow_states(results[2])


def _needs_padding(inputs: Inputs) -> bool:
    sizes = inputs.q.shape[3], inputs.v.shape[3]
    return inputs.q.is_cuda and sizes != gpu_sizes(*sizes)
