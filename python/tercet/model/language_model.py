"""The stack of layers. Start reading here."""

import contextlib
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from tercet.model.balancing import ExpertLoad
from tercet.model.cache import Cache, LayerState
from tercet.model.config import Config
from tercet.model.delta_attention import DeltaAttention
from tercet.model.feed_forward import FeedForward, RoutedExperts
from tercet.model.latent_attention import LatentAttention
from tercet.model.layout import Layout
from tercet.model.residuals import ResidualMix, Residuals, read
from tercet.model.vision import VisionEncoder


class Block(nn.Module):
    """One layer: attention, then a feed-forward with any routed experts beside it."""

    def __init__(
        self, config: Config, index: int, expert_group: dist.ProcessGroup | None, max_tokens: int | None
    ) -> None:
        super().__init__()
        is_mixed, is_sparse = config.residual_block_layers > 0, config.is_sparse(index)
        self.starts_residual_block = is_mixed and index % config.residual_block_layers == 0
        self.attention_mix = ResidualMix(config) if is_mixed and index > 0 else None  # the first has only the embedding
        self.attention_norm = nn.RMSNorm(config.width, eps=config.norm_epsilon)
        self.attention = LatentAttention(config) if config.is_mla(index) else DeltaAttention(config)
        self.feed_forward_mix = ResidualMix(config) if is_mixed else None
        self.feed_forward_norm = nn.RMSNorm(config.width, eps=config.norm_epsilon)
        shared_width = config.shared_experts * config.expert_width if is_sparse and config.shared_experts else None
        self.feed_forward = FeedForward(config, shared_width)
        self.experts = RoutedExperts(config, expert_group, max_tokens) if is_sparse else None

    def forward(
        self, residuals: Residuals, layout: Layout, past: LayerState | None, keep_state: bool
    ) -> tuple[Residuals, LayerState | None]:
        if self.starts_residual_block:
            residuals = residuals.start_block()
        x = self.attention_norm(read(residuals, self.attention_mix))
        attended, state = self.attention(x, layout, past, keep_state)
        residuals = residuals.add(attended)
        x = self.feed_forward_norm(read(residuals, self.feed_forward_mix))
        residuals = residuals.add(self.feed_forward(x))
        return residuals if self.experts is None else residuals.add(self.experts(x)), state

    def recomputed(self, *arguments: Any) -> Any:
        """`forward`, run again in the backward pass instead of keeping its activations. Tokens are counted once."""
        again = self.experts.tally.paused if self.experts else contextlib.nullcontext
        return checkpoint(self, *arguments, use_reentrant=False, context_fn=lambda: (contextlib.nullcontext(), again()))


class LanguageModel(nn.Module):
    recompute = False
    """Set it to keep only each layer's input for the backward pass, at the price of a second forward pass."""

    def __init__(
        self, config: Config, *, expert_group: dist.ProcessGroup | None = None, max_tokens: int | None = None
    ) -> None:
        """With `expert_group`, each of its ranks holds some of the experts, and passes at most `max_tokens` a call."""
        super().__init__()
        self.config = config
        self.embedding = nn.Embedding(config.vocab_size, config.width)
        self.blocks = nn.ModuleList(Block(config, index, expert_group, max_tokens) for index in range(config.layers))
        self.mix = ResidualMix(config) if config.residual_block_layers else None
        self.norm = nn.RMSNorm(config.width, eps=config.norm_epsilon)
        self.head = nn.Linear(config.width, config.vocab_size, bias=False)
        self.vision = VisionEncoder(config.vision, config.width, config.norm_epsilon) if config.vision else None

    def forward(
        self,
        tokens: Tensor,
        *,
        cache: Cache | None = None,
        lengths: Sequence[int] | Tensor | None = None,
        documents: Tensor | None = None,
        images: Sequence[Tensor] | Tensor | None = None,
    ) -> Tensor:
        """Logits [B, T, vocab_size] of the token after each of `tokens` [B, T], which follow those in `cache`.

        Only the first `lengths[b]` tokens of row b count; the others' logits are 0. A document starts wherever
        `documents` [B, T] changes, and sees nothing of the others. `images`, each [3, height, width], take the places
        of the image tokens, in order.
        """
        features = self.features(tokens, cache=cache, lengths=lengths, documents=documents, images=images)
        logits: Tensor = self.head(features)
        return logits

    def features(
        self,
        tokens: Tensor,
        *,
        cache: Cache | None = None,
        lengths: Sequence[int] | Tensor | None = None,
        documents: Tensor | None = None,
        images: Sequence[Tensor] | Tensor | None = None,
    ) -> Tensor:
        """`forward` without the last step, [B, T, width], so that `head` can be applied to some tokens only."""
        self._check_call(tokens, cache, documents)
        layout = Layout.of(tokens, lengths, documents, cache.lengths if cache else [])
        residuals = Residuals((), self._embed(layout.pack(tokens), images))
        states = []
        for index, block in enumerate(self._layers()):
            run = block.recomputed if self.recompute and torch.is_grad_enabled() else block
            past = cache._states[index] if cache and cache._states else None
            residuals, state = run(residuals, layout, past, cache is not None)
            states.append(state)
        if cache:
            cache._states, cache._lengths = states, layout.totals
        return layout.unpack(self.norm(read(residuals, self.mix)), tokens.shape)

    @torch.no_grad()
    def balance_experts(self, group: dist.ProcessGroup | None = None, *, update: bool = True) -> ExpertLoad:
        """Call it after each step of the optimizer. Returns the experts' load since the last call.

        It covers the forward passes that had gradients on, in training mode, on all ranks of `group` (None is this
        process alone). With `update` and `quantile_balancing`, it sets the routers' biases to even out that load.
        """
        device = self.head.weight.device
        loads = [layer.tally.settle(layer.bias if update else None, device, group) for layer in self._routed_experts()]
        return ExpertLoad(*(torch.stack(loads, dim=1) if loads else torch.zeros(2, 0, 0, device=device).long()))

    def _layers(self) -> list[Block]:
        return list(self.blocks)  # type: ignore[arg-type]

    def _routed_experts(self) -> list[RoutedExperts]:
        return [module for module in self.modules() if isinstance(module, RoutedExperts)]

    def _embed(self, tokens: Tensor, images: Sequence[Tensor] | Tensor | None) -> Tensor:
        x: Tensor = self.embedding(tokens)
        if images is None or (len(images) == 0 and self.vision is None):
            return x
        if self.vision is None:
            raise ValueError("this model takes no images: its configuration has no `vision`")
        patches = self.vision(images) if len(images) else x.new_empty(0)
        is_image = tokens == self.vision.config.image_token
        if (places := int(is_image.sum())) != len(patches):
            raise ValueError(f"the images make {len(patches)} tokens, but tokens holds {places} image tokens")
        return x.masked_scatter(is_image[..., None], patches.to(x.dtype))

    def _check_call(self, tokens: Tensor, cache: Cache | None, documents: Tensor | None) -> None:
        if tokens.ndim != 2 or tokens.numel() == 0:
            raise ValueError(f"tokens must be [batch, length] and not empty, not {list(tokens.shape)}")
        if cache and documents is not None:
            raise ValueError("a cache holds one sequence for each row, so it cannot go with documents")
        if cache and cache._lengths and len(cache._lengths) != len(tokens):
            raise ValueError(f"the cache holds {len(cache._lengths)} rows, but tokens has {len(tokens)}")
