"""Gated multi-head latent attention (MLA). It has no positional encoding: the KDA layers supply order."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from tercet.model.config import Config


class LatentAttention(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.heads = config.mla_heads
        inner = config.mla_heads * config.mla_head_size
        self.query = nn.Linear(config.width, inner, bias=False)
        self.latent = nn.Linear(config.width, config.mla_latent_width, bias=False)
        self.latent_norm = nn.RMSNorm(config.mla_latent_width, eps=config.norm_epsilon)
        self.key = nn.Linear(config.mla_latent_width, inner, bias=False)
        self.value = nn.Linear(config.mla_latent_width, inner, bias=False)
        self.gate = nn.Linear(config.width, inner, bias=False)
        self.output = nn.Linear(inner, config.width, bias=False)

    def forward(self, x: Tensor, past: Tensor | None, keep_state: bool) -> tuple[Tensor, Tensor | None]:
        """The state is one latent vector for each token so far, [B, T, mla_latent_width]."""
        q = self._split_heads(self.query(x))
        latents = self.latent_norm(self.latent(x).to(self.latent_norm.weight.dtype))
        if past is None:
            k, v = self._split_heads(self.key(latents)), self._split_heads(self.value(latents))
            o = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        else:
            latents = torch.cat([past, latents], dim=1)
            o = self._attend_to_latents(q, latents)
        return self.output(o.transpose(1, 2).flatten(2) * self.gate(x).sigmoid()), latents if keep_state else None

    def _split_heads(self, x: Tensor) -> Tensor:
        return x.view(*x.shape[:2], self.heads, -1).transpose(1, 2)

    def _attend_to_latents(self, q: Tensor, latents: Tensor) -> Tensor:
        """Applies the key and value projections to the few new tokens, so that the past is never expanded."""
        new, total, head_size = q.shape[2], latents.shape[1], q.shape[3]
        key, value = (layer.weight.view(self.heads, head_size, -1) for layer in (self.key, self.value))
        visible = torch.ones(new, total, dtype=torch.bool, device=q.device).tril(total - new)
        scores = torch.einsum("bhtl,bsl->bhts", q @ key, latents) * head_size**-0.5
        weights = scores.masked_fill(~visible, -torch.inf).softmax(-1)
        return torch.einsum("bhts,bsl->bhtl", weights, latents) @ value.mT
