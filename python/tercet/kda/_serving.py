"""Prefill and decoding for a server, which keeps its states in a pool and updates them in place."""

import contextlib
from typing import Any

import torch
from torch import Tensor

from tercet.kda import _checks, _launch, _memory, _operators
from tercet.kda._arguments import Inputs, Options, Slots
from tercet.kda._eager import is_plain
from tercet.kda._errors import UnsupportedError
from tercet.kda._options import make_options, read_state_layout

_SLOT_NAMES = ("slots", "num_accepted_tokens", "initial_slots", "save_positions", "save_slots")


def prefill_kda(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    pool: Tensor,
    slots: Tensor,
    *,
    cu_seqlens: Tensor | None = None,
    initial_slots: Tensor | None = None,
    save_positions: Tensor | None = None,
    save_slots: Tensor | None = None,
    out: Tensor | None = None,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    scale: float | None = None,
    use_qk_l2norm_in_kernel: bool = False,
    use_gate_in_kernel: bool = False,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    lower_bound: float | None = None,
    state_v_first: bool = False,
    batch_invariant: bool | None = None,
) -> Tensor:
    """`chunk_kda` on a pool of states. Returns o, which has no gradient.

    Sequence n continues from pool[slots[n]] and leaves its state there; a negative slot marks padding. With
    `initial_slots` it starts from that slot instead, or from zero if that is negative. The state after
    save_positions[n, p] tokens also goes to pool[save_slots[n, p]]. See docs/kda-serving.md.
    """
    if slots is None:
        raise TypeError("slots must be a tensor, not None")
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
        False,
    )
    if not use_gate_in_kernel:
        A_log = dt_bias = None
    inputs = Inputs(q, k, v, g, beta, A_log, dt_bias, pool, cu_seqlens)
    return _serve(inputs, options, Slots(slots, None, initial_slots, save_positions, save_slots), out)


def fused_recurrent_kda_fwd(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    initial_state: Tensor | None = None,
    scale: float | None = None,
    output_final_state: bool = False,
    inplace_final_state: bool = True,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    ssm_state_indices: Tensor | None = None,
    num_accepted_tokens: Tensor | None = None,
    use_qk_l2norm_in_kernel: bool = False,
    use_gate_in_kernel: bool = False,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    lower_bound: float | None = None,
    out: Tensor | None = None,
    **kwargs: Any,
) -> tuple[Tensor, Tensor | None]:
    """FLA's decoding function for servers. Returns o and the updated `initial_state`; neither has a gradient.

    `ssm_state_indices` [N] makes `initial_state` a pool, and a negative index marks padding. With [N, M] indices,
    sequence n starts from column num_accepted_tokens[n] - 1, and leaves the state after token t in column t.
    """
    if kwargs:
        state_v_first = read_state_layout(kwargs, state_v_first, stacklevel=3)
    options = make_options(
        scale,
        use_gate_in_kernel,
        lower_bound,
        use_beta_sigmoid_in_kernel,
        allow_neg_eigval,
        use_qk_l2norm_in_kernel,
        False,
        state_v_first,
        True,
        output_final_state and not inplace_final_state,
    )
    if not use_gate_in_kernel:
        A_log = dt_bias = None
    inputs = Inputs(q, k, v, g, beta, A_log, dt_bias, initial_state, cu_seqlens)
    if inplace_final_state:
        return _serve(inputs, options, Slots(ssm_state_indices, num_accepted_tokens), out), initial_state
    if ssm_state_indices is not None or num_accepted_tokens is not None:
        raise UnsupportedError("serving-option", "ssm_state_indices and num_accepted_tokens need inplace_final_state")
    with torch.no_grad():
        inputs = _checks.checked(inputs, state_v_first, recurrent=True)
        _check_out(out, v)
        o, final_state, _ = _operators.forward(inputs, options)
        return o if out is None else out.copy_(o), final_state


def _serve(inputs: Inputs, options: Options, slots: Slots, out: Tensor | None) -> Tensor:
    pool = inputs.initial_state
    if not isinstance(pool, Tensor):
        raise TypeError(f"the states to update in place must be a tensor, not {type(pool).__name__}")
    if is_plain(inputs):
        # The library raises these only before any work. The checks below then convert the call, or name its fault.
        with contextlib.suppress(ValueError, TypeError, AttributeError):
            o = _memory.allocate(inputs.v) if out is None else out
            _launch.serve_as_given(_checks.with_flat_parameters(inputs), options, slots, o)
            return o

    for name, indices in zip(_SLOT_NAMES, slots, strict=True):
        if indices is not None and not isinstance(indices, Tensor):
            raise TypeError(f"{name} must be a tensor, not {type(indices).__name__}")
    if pool.dtype != torch.float32:
        raise UnsupportedError("dtype", f"the states to update in place are {pool.dtype}; they must be float32")
    with torch.no_grad():
        inputs = _checks.checked(inputs._replace(initial_state=None), options.state_v_first, options.recurrent)
    _check_out(out, inputs.v)
    o = _memory.allocate(inputs.v) if out is None else out
    _operators.serve(inputs._replace(initial_state=pool), options, slots, o)
    return o


def _check_out(out: Tensor | None, v: Tensor) -> None:
    if out is not None and not (isinstance(out, Tensor) and out.shape == v.shape and out.dtype == v.dtype):
        raise ValueError(f"out must be a tensor with the shape and type of v, {list(v.shape)} of {v.dtype}")
