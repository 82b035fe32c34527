"""FLA's two functions: turns their options into a call of the kernels."""

from typing import Any

import torch
from torch import Tensor

from tercet.kda import _checks, _context_parallel, _launch, _operators, _padding
from tercet.kda._arguments import Inputs, Options
from tercet.kda._eager import is_plain
from tercet.kda._errors import UnsupportedError
from tercet.kda._options import make_options, read_state_layout

_SERVING_OPTIONS = ("ssm_state_indices", "num_accepted_tokens", "inplace_final_state", "out")
_SAFE_LOWER_BOUND = -5


def chunk_kda(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_gate_in_kernel: bool = False,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    safe_gate: bool = False,
    lower_bound: float | None = None,
    disable_recompute: bool = False,
    return_intermediate_states: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    cp_context: Any = None,
    use_graph: bool = False,
    max_num_seqs: int | None = None,
    *,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    chunk_size: int = 64,
    batch_invariant: bool | None = None,
    **kwargs: Any,
) -> tuple[Any, ...]:
    """Kimi Delta Attention for training and prefill.

    q and k are [B, T, H, K], v is [B, T, HV, V], g is [B, T, HV, K] and beta is [B, T, HV]. Returns o, shaped like v,
    and the float32 final state [N, HV, K, V] or None; with `return_intermediate_states`, also the state before each
    chunk. docs/kda.md describes every option.
    """
    if cp_context is not None:
        _context_parallel.check(cp_context, initial_state, output_final_state or return_intermediate_states)
        cu_seqlens, cu_seqlens_cpu = cp_context.cu_seqlens, cp_context.cu_seqlens_cpu
    if kwargs:
        state_v_first = _read_extra_keywords(kwargs, state_v_first)
    if not isinstance(chunk_size, int):
        chunk_size = _checks.whole_number("chunk_size", chunk_size)
    if use_gate_in_kernel:
        lower_bound = _checks.number("lower_bound", lower_bound)
    if chunk_size not in (32, 64):
        raise ValueError(f"chunk_size must be 32 or 64, not {chunk_size}")
    if safe_gate and use_gate_in_kernel and (lower_bound is None or not _SAFE_LOWER_BOUND <= lower_bound < 0):
        raise ValueError(f"lower_bound must lie in [{_SAFE_LOWER_BOUND}, 0) when safe_gate is set, not {lower_bound}")
    if return_intermediate_states and (torch.is_grad_enabled() or disable_recompute):
        raise ValueError(
            "return_intermediate_states needs torch.no_grad() or torch.inference_mode(), and disable_recompute=False"
        )
    options = make_options(
        scale,
        use_gate_in_kernel,
        lower_bound,
        use_beta_sigmoid_in_kernel,
        allow_neg_eigval,
        use_qk_l2norm_in_kernel,
        batch_invariant,
        state_v_first,
        False,
        output_final_state,
    )
    if not use_gate_in_kernel:
        A_log = dt_bias = None
    inputs = Inputs(q, k, v, g, beta, A_log, dt_bias, initial_state, cu_seqlens)
    needs_host = cu_seqlens_cpu is not None or return_intermediate_states or use_graph or cp_context is not None
    if not needs_host and (results := _try_as_given(inputs, options)):
        return results

    inputs = _checks.checked(inputs, state_v_first, recurrent=False, pads=True)
    if cu_seqlens is not None:
        if cu_seqlens_cpu is not None:
            _checks.check_host_copy(cu_seqlens_cpu, cu_seqlens, q)
        if use_graph and max_num_seqs is not None and max_num_seqs != cu_seqlens.shape[0] - 1:
            raise ValueError(f"max_num_seqs is {max_num_seqs}, but cu_seqlens has {cu_seqlens.shape[0] - 1} sequences")
    chunks = _count_chunks(q, cu_seqlens, cu_seqlens_cpu, chunk_size, use_graph) if return_intermediate_states else 0
    if return_intermediate_states:
        options = options._replace(state_interval=chunk_size, intermediate_states=q.shape[0] * chunks)
    if cp_context is None:
        found = _operators.forward(*_padding.widen(inputs, options))
    else:
        found = _context_parallel.forward(*_padding.widen(inputs, options), cp_context), None, None
    o, final_state, states = _padding.narrow(found, inputs, options)
    return (o, final_state) if states is None else (o, final_state, states.unflatten(0, (q.shape[0], chunks)))


def fused_recurrent_kda(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_gate_in_kernel: bool = False,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    lower_bound: float | None = None,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    **kwargs: Any,
) -> tuple[Tensor, Tensor | None]:
    """Kimi Delta Attention for decoding: one token after another.

    Shapes and results are those of `chunk_kda`, whose backward kernel also gives this function's gradients.
    """
    if kwargs:
        state_v_first = _read_extra_keywords(kwargs, state_v_first)
    options = make_options(
        scale,
        use_gate_in_kernel,
        lower_bound,
        use_beta_sigmoid_in_kernel,
        allow_neg_eigval,
        use_qk_l2norm_in_kernel,
        kwargs.get("batch_invariant"),
        state_v_first,
        True,
        output_final_state,
    )
    if not use_gate_in_kernel:
        A_log = dt_bias = None
    inputs = Inputs(q, k, v, g, beta, A_log, dt_bias, initial_state, cu_seqlens)
    if kwargs.get("cu_seqlens_cpu") is None and (results := _try_as_given(inputs, options)):
        return results
    inputs = _checks.checked(inputs, state_v_first, recurrent=True)
    if cu_seqlens is not None and kwargs.get("cu_seqlens_cpu") is not None:
        _checks.check_host_copy(kwargs["cu_seqlens_cpu"], cu_seqlens, q)
    return _operators.forward(inputs, options)[:2]


def _try_as_given(inputs: Inputs, options: Options) -> tuple[Tensor, Tensor | None] | None:
    """Most calls need no conversion, and the library checks them in a tenth of the time that Python takes."""
    if not is_plain(inputs):
        return None
    if inputs.cu_seqlens is not None and inputs.cu_seqlens.numel() < 2:  # the library allows no sequences, for servers
        return None
    try:
        inputs = _checks.with_flat_parameters(inputs)
        results = _launch.forward_as_given(inputs, options)
    except Exception:  # the checks that follow convert the call, or name its fault
        return None
    return _operators.recorded(inputs, options, results)[:2]


def _read_extra_keywords(kwargs: dict[str, Any], state_v_first: bool) -> bool:
    """Returns state_v_first. Like FLA, ignores unknown keywords: models pass all of theirs down."""
    for name in _SERVING_OPTIONS:
        if kwargs.get(name) is not None and kwargs[name] is not False:
            raise UnsupportedError("serving-option", f"{name} is an option of fused_recurrent_kda_fwd alone")
    return read_state_layout(kwargs, state_v_first, stacklevel=4)


def _count_chunks(
    q: Tensor, cu_seqlens: Tensor | None, cu_seqlens_cpu: Tensor | None, chunk_size: int, use_graph: bool
) -> int:
    """The number of intermediate states in each row of the batch."""
    chunks = (q.shape[1] + chunk_size - 1) // chunk_size
    if cu_seqlens is None:
        return chunks
    if use_graph:
        return chunks + cu_seqlens.shape[0] - 2
    # A result's shape depends on these values, so without cu_seqlens_cpu this waits for the GPU, as FLA does.
    lengths = _checks.sequence_lengths("cu_seqlens", cu_seqlens if cu_seqlens_cpu is None else cu_seqlens_cpu, q)
    return sum((length + chunk_size - 1) // chunk_size for length in lengths)
