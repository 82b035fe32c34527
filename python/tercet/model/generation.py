"""Sampling, one token at a time."""

import math
from collections.abc import Iterator, Sequence

import torch

from tercet.model.language_model import Cache, LanguageModel


@torch.no_grad()
def generate(
    model: LanguageModel, prompt: Sequence[int], *, max_tokens: int, temperature: float = 1.0, seed: int | None = None
) -> Iterator[int]:
    """Yields the tokens that follow `prompt`. A temperature of 0 takes the likeliest each time."""
    if len(prompt) == 0:
        raise ValueError("prompt must hold at least one token")
    if not 0 <= temperature < math.inf:
        raise ValueError(f"temperature must be finite and not negative, not {temperature}")
    generator = None if seed is None else torch.Generator().manual_seed(seed)
    cache = Cache()
    tokens = list(prompt)
    for _ in range(max_tokens):
        logits = model(torch.tensor([tokens], device=model.head.weight.device), cache=cache)[0, -1].cpu().double()
        if not logits.max().isfinite():  # NaN wins a maximum; minus infinity only rules a token out
            raise FloatingPointError("the model's logits are not finite: its weights are damaged or too large")
        if temperature == 0:
            token = int(logits.argmax())
        else:
            token = int(torch.multinomial(((logits - logits.max()) / temperature).softmax(-1), 1, generator=generator))
        yield token
        tokens = [token]
