"""Kimi Delta Attention in plain PyTorch, to read and to check the kernels against.

Both functions take the arguments of `chunk_kda`, run on any device, are differentiable, and compute and return
everything in `dtype`. They do not check their arguments.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

__all__ = ["chunked_kda", "recurrent_kda"]

# Takes q, k, v, g as [N, HV, tokens, K or V], beta as [N, HV, tokens, 1] and the state; gives o and the next state.
_Advance = Callable[[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor], tuple[Tensor, Tensor]]


def recurrent_kda(*args: Any, dtype: torch.dtype = torch.float64, **kwargs: Any) -> tuple[Any, ...]:
    """The definition: one token after another."""
    return _run(_advance_by_tokens, dtype, *args, **kwargs)


def chunked_kda(*args: Any, dtype: torch.dtype = torch.float32, **kwargs: Any) -> tuple[Any, ...]:
    """The same result from matrix products over `chunk_size` tokens at a time, for any positive `chunk_size`."""
    return _run(_advance_by_chunk, dtype, *args, **kwargs)


def _advance_by_tokens(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, state: Tensor
) -> tuple[Tensor, Tensor]:
    outputs = []
    for query, key, value, decay, strength in zip(*(x.split(1, 2) for x in (q, k, v, g.exp(), beta)), strict=True):
        state = decay.mT * state
        state = state + key.mT * (strength * (value - key @ state))
        outputs.append(query @ state)
    return torch.cat(outputs, 2), state


def _advance_by_chunk(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
    tokens = q.shape[2]
    log_decay = g.cumsum(2)
    # decayed_keys[i, j] is key j as token i sees it. Masking before exp keeps every exponent at or below zero.
    is_future = torch.ones(tokens, tokens, dtype=torch.bool, device=q.device).triu(1)
    between = (log_decay[:, :, :, None] - log_decay[:, :, None]).masked_fill(is_future[..., None], -torch.inf)
    # The diagonal is zero already, but its gradients x and -x would drown those of a strong decay before they cancel.
    between = between.masked_fill(torch.eye(tokens, dtype=torch.bool, device=q.device)[..., None], 0)
    decayed_keys = between.exp() * k[:, :, None]
    query_key, key_key = (decayed_keys @ torch.stack((q, k), -1)).unbind(-1)

    # Each write depends on the earlier ones: (I + beta key_key) u = beta (v - what the old state predicts).
    decay = log_decay.exp()
    target = beta * (v - (k * decay) @ state)
    u = torch.linalg.solve_triangular(beta * key_key.tril(-1), target, upper=False, unitriangular=True)
    o = (q * decay) @ state + query_key @ u
    return o, decay[:, :, -1:].mT * state + decayed_keys[:, :, -1].mT @ u


def _sigmoid(x: Tensor) -> Tensor:
    """The derivative of torch.sigmoid is s (1 - s), which loses its digits as s nears 1."""
    return functional.logsigmoid(x).exp()


def _log_decay(g: Tensor, a_log: Tensor | None, dt_bias: Tensor | None, lower_bound: float | None) -> Tensor:
    rate = 1.0 if a_log is None else a_log.to(g.dtype).exp().reshape(-1, 1)
    if dt_bias is not None:
        g = g + dt_bias.to(g.dtype).reshape(g.shape[2:])
    if lower_bound is None:
        return -rate * functional.softplus(g, threshold=40)
    return lower_bound * _sigmoid(rate * g)


def _run(
    advance: _Advance,
    dtype: torch.dtype,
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
    *,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    chunk_size: int = 64,
) -> tuple[Any, ...]:
    _, tokens, value_heads, value_size = v.shape
    key_size = q.shape[3]
    with torch.autocast(q.device.type, enabled=False):
        q, k, v, g, beta = (x.to(dtype) for x in (q, k, v, g, beta[..., None]))
        if use_qk_l2norm_in_kernel:
            q, k = (x * (x.square().sum(-1, keepdim=True) + 1e-6).rsqrt() for x in (q, k))
        q = q * (key_size**-0.5 if scale is None else scale)
        q, k = (x.repeat_interleave(value_heads // x.shape[2], 2) for x in (q, k))
        if use_gate_in_kernel:
            g = _log_decay(g, A_log, dt_bias, lower_bound)
        if use_beta_sigmoid_in_kernel:
            beta = _sigmoid(beta) * (2 if allow_neg_eigval else 1)

        # Packed sequences become a batch, padded with zeros: such a token neither decays nor writes.
        if cu_seqlens is not None:
            positions = cu_seqlens[:-1, None] + torch.arange(int(cu_seqlens.diff().max()), device=q.device)
            is_token = positions < cu_seqlens[1:, None]
            positions = positions.clamp(max=tokens - 1)
            q, k, v, g, beta = (x[0, positions].where(is_token[..., None, None], 0) for x in (q, k, v, g, beta))

        if initial_state is None:
            state = q.new_zeros(len(q), value_heads, key_size, value_size)
        else:
            state = (initial_state.mT if state_v_first else initial_state).to(dtype)
        outputs, states = [v[:, :0]], [state[:, None][:, :0]]
        chunks = zip(*(x.transpose(1, 2).split(chunk_size, 2) for x in (q, k, v, g, beta)), strict=True)
        for chunk_q, chunk_k, chunk_v, chunk_g, chunk_beta in chunks if q.shape[1] else ():
            if return_intermediate_states:
                states.append(state[:, None])
            o, state = advance(chunk_q, chunk_k, chunk_v, chunk_g, chunk_beta, state)
            outputs.append(o.transpose(1, 2))
        o, intermediate = torch.cat(outputs, 1), torch.cat(states, 1)

    if cu_seqlens is not None:
        o = o.new_zeros(tokens, value_heads, value_size).index_put((positions[is_token],), o[is_token])[None]
        if return_intermediate_states:
            intermediate = intermediate[is_token[:, ::chunk_size]][None]
    if state_v_first:
        state, intermediate = state.mT, intermediate.mT
    results = (o, state.contiguous() if output_final_state else None, intermediate)
    return results if return_intermediate_states else results[:2]
