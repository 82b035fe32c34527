"""The stack of layers."""

import torch
import torch.distributed as dist
from torch import Tensor, nn

from tercet.ep import MoE
from tercet.model.config import Config
from tercet.model.delta_attention import DeltaAttention, DeltaState
from tercet.model.latent_attention import LatentAttention

LayerState = DeltaState | Tensor | None


class Cache:
    """What a model keeps of the tokens that it has seen. Pass the same one to each call for a batch of sequences."""

    def __init__(self) -> None:
        self._states: dict[int, LayerState] = {}


class FeedForward(nn.Module):
    """SiTU-GLU: SwiGLU with a soft cap on each factor."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.gate = nn.Linear(config.width, config.feed_forward_width, bias=False)
        self.up = nn.Linear(config.width, config.feed_forward_width, bias=False)
        self.output = nn.Linear(config.feed_forward_width, config.width, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        a, b = self.gate(x), self.up(x)
        y: Tensor = self.output(torch.tanh(a * (1 / 4)) * a.sigmoid() * torch.tanh(b * (1 / 25)))
        return y * (4 * 25)


class Block(nn.Module):
    def __init__(
        self, config: Config, index: int, expert_group: dist.ProcessGroup | None, max_tokens: int | None
    ) -> None:
        super().__init__()
        self.attention_norm = nn.RMSNorm(config.width, eps=config.norm_epsilon)
        self.attention = DeltaAttention(config) if (index + 1) % config.mla_every else LatentAttention(config)
        self.feed_forward_norm = nn.RMSNorm(config.width, eps=config.norm_epsilon)
        self.feed_forward = FeedForward(config)
        self.experts = None
        if config.experts and index > 0:
            sizes = (config.width, config.expert_width, config.experts, config.experts_per_token, max_tokens)
            ranks = 1 if expert_group is None else None
            self.experts = MoE(*sizes, group=expert_group, num_ep_ranks=ranks, activation="situ_glu")

    def forward(self, x: Tensor, past: LayerState, keep_state: bool) -> tuple[Tensor, LayerState]:
        mixed, state = self.attention(self.attention_norm(x), past, keep_state)
        x = x + mixed
        normed = self.feed_forward_norm(x)
        x = x + self.feed_forward(normed)
        return x if self.experts is None else x + self.experts(normed), state


class LanguageModel(nn.Module):
    def __init__(
        self, config: Config, *, expert_group: dist.ProcessGroup | None = None, max_tokens: int | None = None
    ) -> None:
        """With `expert_group`, each of its ranks holds some of the experts, and passes at most `max_tokens` a call."""
        super().__init__()
        self.config = config
        self.embedding = nn.Embedding(config.vocab_size, config.width)
        self.blocks = nn.ModuleList(Block(config, index, expert_group, max_tokens) for index in range(config.layers))
        self.norm = nn.RMSNorm(config.width, eps=config.norm_epsilon)
        self.head = nn.Linear(config.width, config.vocab_size, bias=False)

    def forward(self, tokens: Tensor, *, cache: Cache | None = None) -> Tensor:
        """Logits [B, T, vocab_size] of the token after each of `tokens` [B, T], which follow those in `cache`."""
        if tokens.ndim != 2 or tokens.numel() == 0:
            raise ValueError(f"tokens must be [batch, length] and not empty, not {list(tokens.shape)}")
        x = self.embedding(tokens)
        states = {}
        for index, block in enumerate(self.blocks):
            x, states[index] = block(x, cache._states.get(index) if cache else None, cache is not None)
        if cache:
            cache._states = states
        logits: Tensor = self.head(self.norm(x))
        return logits
