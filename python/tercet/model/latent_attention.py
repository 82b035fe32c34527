"""Gated multi-head latent attention (MLA). It has no positional encoding: the KDA layers supply order.

A token's keys and values are projections of one latent vector, so the cache holds only that, and the shared key.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from tercet.model.config import Config
from tercet.model.layout import Layout

# For about this many new tokens, attending to latents takes as much arithmetic as expanding the past.
_MOST_ABSORBED = 128
# Not cuDNN's, which builds a plan for each new length.
_ANY_LENGTH_KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


class LatentAttention(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.heads = heads = config.mla_heads
        self.key_sizes = (config.mla_head_size, config.mla_shared_key_size)
        self.latent_sizes = (config.mla_latent_width, config.mla_shared_key_size)
        width, inner = config.width, heads * (config.mla_value_size or config.mla_head_size)
        epsilon = config.mla_norm_epsilon or config.norm_epsilon
        if config.mla_query_width:
            self.query_latent = nn.Linear(width, config.mla_query_width, bias=False)
            self.query_norm = nn.RMSNorm(config.mla_query_width, eps=epsilon)
        self.has_query_latent = config.mla_query_width > 0
        self.query = nn.Linear(config.mla_query_width or width, heads * sum(self.key_sizes), bias=False)
        self.latent = nn.Linear(width, sum(self.latent_sizes), bias=False)
        self.latent_norm = nn.RMSNorm(config.mla_latent_width, eps=epsilon)
        self.key = nn.Linear(config.mla_latent_width, heads * config.mla_head_size, bias=False)
        self.value = nn.Linear(config.mla_latent_width, inner, bias=False)
        self.gate = nn.Linear(width, inner, bias=False) if config.mla_gate else None
        self.output = nn.Linear(inner, width, bias=False)

    def forward(self, x: Tensor, layout: Layout, past: Tensor | None, keep_state: bool) -> tuple[Tensor, Tensor | None]:
        """The state is [sequences, capacity, latent width + shared key size], each row filled from its start."""
        source = self.query_norm(self.query_latent(x).to(x.dtype)) if self.has_query_latent else x
        q = self.query(source).unflatten(-1, (self.heads, -1))
        latent, shared_key = self.latent(x).split(self.latent_sizes, dim=-1)
        latents = torch.cat([self.latent_norm(latent.to(x.dtype)).to(q.dtype), shared_key], dim=-1)
        state = _append(past, latents, layout) if keep_state else None
        if state is None or not any(layout.past):
            o = self._attend_within_call(q, latents, layout)
        elif 0 < max(layout.lengths) <= _MOST_ABSORBED:
            o = self._attend_to_latents(q, state, layout)
        else:
            o = self._attend_to_expanded(q, state, layout)
        o = o.flatten(2)
        return self.output(o if self.gate is None else o * self.gate(x).sigmoid()), state

    def _expand(self, latents: Tensor) -> tuple[Tensor, Tensor]:
        """Every head's keys and values."""
        latent, shared_key = latents.split(self.latent_sizes, dim=-1)
        k, v = (projection(latent).unflatten(-1, (self.heads, -1)) for projection in (self.key, self.value))
        return torch.cat([k, shared_key[:, :, None].expand(-1, -1, self.heads, -1)], dim=-1), v

    def _attend_within_call(self, q: Tensor, latents: Tensor, layout: Layout) -> Tensor:
        k, v = self._expand(latents)
        if layout.boundaries is None:
            return _causal_attention(q, k, v)
        # A call for each document needs no mask, and does no work between documents.
        with sdpa_kernel(_ANY_LENGTH_KERNELS):
            return torch.cat(list(map(_causal_attention, *map(layout.split, (q, k, v)))), dim=1)

    def _attend_to_expanded(self, q: Tensor, state: Tensor, layout: Layout) -> Tensor:
        """For a long piece of a prompt. Its memory is linear in the length of the past."""
        outputs = []
        for row, (queries, past) in enumerate(zip(layout.split(q), layout.past, strict=True)):
            seen = past + queries.shape[1] if queries.shape[1] else 0
            outputs.append(_causal_attention(queries, *self._expand(state[row : row + 1, :seen])))
        return torch.cat(outputs, dim=1).view(*q.shape[:2], self.heads, self.value.out_features // self.heads)

    def _attend_to_latents(self, q: Tensor, state: Tensor, layout: Layout) -> Tensor:
        """Applies the key and value projections to the few new tokens, so that the past is never expanded."""
        key, value = (layer.weight.unflatten(0, (self.heads, -1)) for layer in (self.key, self.value))
        own, shared = (q * q.shape[-1] ** -0.5).split(self.key_sizes, dim=-1)
        q = torch.cat([torch.einsum("bthd,hdl->bthl", own, key), shared], dim=-1)
        latents = state[:, : max(layout.totals)]
        position = layout.places[1]
        if layout.boundaries is None:
            mixed = _mix_latents(q, latents, position.view(q.shape[:2]))
        else:
            rows, slots = layout.grid
            shape = (len(rows), max(layout.lengths))
            padded = [x.new_zeros(*shape, *x.shape[1:]).index_put(slots, x) for x in (q[0], position)]
            mixed = _mix_latents(padded[0], latents[rows], padded[1])[slots][None]
        return torch.einsum("bthl,hdl->bthd", mixed[..., : self.latent_sizes[0]], value)


def _mix_latents(q: Tensor, latents: Tensor, position: Tensor) -> Tensor:
    """Attention of q [B, T, H, L], at `position` [B, T], to latents [B, S, L] as both keys and values."""
    scores = (q.flatten(1, 2) @ latents.mT).unflatten(1, q.shape[1:3])
    is_later = torch.arange(latents.shape[1], device=q.device) > position[:, :, None, None]
    weights: Tensor = scores.masked_fill(is_later, -torch.inf).softmax(-1)
    return (weights.flatten(1, 2) @ latents).view_as(q)


def _causal_attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Each is [B, tokens, H, size]. The queries are those of the last tokens."""
    new, seen, key_size, value_size = q.shape[1], k.shape[1], q.shape[-1], v.shape[-1]
    if new == 0:
        return v + q.sum() + k.sum()  # empty, but it gives every weight a gradient, as other ranks expect
    if key_size != value_size:  # PyTorch's fused kernels want one size, and its fallback's memory is quadratic
        q, k, v = (functional.pad(x, (0, max(key_size, value_size) - x.shape[-1])) for x in (q, k, v))
    mask = _after_past(new, seen) if new < seen else None
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    o = functional.scaled_dot_product_attention(q, k, v, mask, is_causal=mask is None, scale=key_size**-0.5)
    return o.transpose(1, 2)[..., :value_size]


def _after_past(new: int, seen: int) -> Tensor:
    """The causal mask of the last `new` of `seen` tokens, in the form that a GPU's kernels apply without storing it."""
    from torch.nn.attention.bias import causal_lower_right  # late, since it takes a second

    mask = causal_lower_right(1, 1)  # given the real sizes, it allocates 8 * new * seen bytes that it never uses
    mask.seq_len_q, mask.seq_len_kv = new, seen
    return mask


def _append(state: Tensor | None, latents: Tensor, layout: Layout) -> Tensor:
    """Writes past each row's end, in place where it can, so that a step of decoding does not copy the past."""
    needed = max(layout.totals)
    if state is None:
        state = latents.new_zeros(len(layout.lengths), needed, latents.shape[-1])
    elif needed > state.shape[1]:
        state = functional.pad(state, (0, 0, 0, needed + needed // 2 - state.shape[1]))
    elif torch.is_grad_enabled() or state.requires_grad or state.is_inference() > torch.is_inference_mode_enabled():
        state = state.clone()
    return state.to(latents.dtype).index_put_(layout.places, latents.flatten(0, 1))
