"""Sampling, one token at a time."""

import dataclasses
import math
from collections.abc import Collection, Iterator, Sequence

import torch
from torch import Tensor

from tercet.model.cache import Cache
from tercet.model.language_model import LanguageModel


@dataclasses.dataclass
class Completion:
    tokens: list[int] = dataclasses.field(default_factory=list)
    """With the stop token, if there was one."""
    log_probs: list[float] = dataclasses.field(default_factory=list)
    """Of each token, under the distribution that it was drawn from. At temperature 0, under the model's own."""
    stopped: bool = False
    """Whether a stop token ended it, and not `max_tokens`."""


@torch.no_grad()
def generate(
    model: LanguageModel, prompt: Sequence[int], *, max_tokens: int, temperature: float = 1.0, seed: int | None = None
) -> Iterator[int]:
    """Yields the tokens that follow `prompt`. A temperature of 0 takes the likeliest each time."""
    if len(prompt) == 0:
        raise ValueError("prompt must hold at least one token")
    _check_temperature(temperature)
    generator = None if seed is None else torch.Generator().manual_seed(seed)
    cache = Cache()
    tokens = list(prompt)
    for _ in range(max_tokens):
        logits = model.head(_last_features(model, [tokens], cache))[0].cpu().double()
        _check_finite(logits)
        if temperature == 0:
            token = int(logits.argmax())
        else:
            token = int(torch.multinomial(((logits - logits.max()) / temperature).softmax(-1), 1, generator=generator))
        yield token
        tokens = [token]


@torch.no_grad()
def generate_batch(
    model: LanguageModel,
    prompts: Sequence[Sequence[int]],
    *,
    max_tokens: int | Sequence[int],
    stop: Collection[int] = (),
    temperature: float = 1.0,
    generator: torch.Generator | None = None,
    cache: Cache | None = None,
    images: Sequence[Tensor] | Tensor | None = None,
) -> list[Completion]:
    """Continues prompts of any lengths side by side, each until a token in `stop` or its `max_tokens`.

    Row i of `cache` is followed by `prompts[i]`, and ends up with the whole completion too, so that the next turn
    passes only what is new. A row with an empty prompt sits the turn out.
    """
    _check_temperature(temperature)
    limits = [max_tokens] * len(prompts) if isinstance(max_tokens, int) else list(max_tokens)
    if len(limits) != len(prompts) or min(limits, default=0) < 0:
        raise ValueError(f"max_tokens must be one number, or one for each of {len(prompts)} prompts, and not negative")
    completions = [Completion() for _ in prompts]
    if not any(map(len, prompts)):
        return completions
    stop, is_kept, cache = set(stop), cache is not None, cache or Cache()
    features = _prefill(model, prompts, cache, images)
    active = [row for row, prompt in enumerate(prompts) if len(prompt) and limits[row]]
    while active:
        # Every row draws at every step, so that its sample does not depend on when the others end.
        draws = torch.rand(len(prompts), dtype=torch.float64, generator=generator, device="cpu")[active]
        tokens, log_probs = _sample(model.head(features[active]), temperature, draws)
        inputs: list[list[int]] = [[] for _ in prompts]
        for row, token, log_prob in zip(active, tokens.tolist(), log_probs.tolist(), strict=True):
            completions[row].tokens.append(token)
            completions[row].log_probs.append(log_prob)
            completions[row].stopped = token in stop
            inputs[row] = [token]
        active = [row for row in active if not completions[row].stopped and len(completions[row].tokens) < limits[row]]
        if active or is_kept:
            features = _last_features(model, inputs, cache)
    return completions


def _prefill(
    model: LanguageModel, prompts: Sequence[Sequence[int]], cache: Cache, images: Sequence[Tensor] | Tensor | None
) -> Tensor:
    """Equal prompts with no past, such as a group of rollouts, are computed once."""
    distinct: dict[tuple[int, ...], int] = {}
    rows = [distinct.setdefault(tuple(prompt), len(distinct)) for prompt in prompts]
    if cache.lengths or images is not None or len(distinct) == len(prompts):
        return _last_features(model, prompts, cache, images)
    features = _last_features(model, list(distinct), cache)
    forked = cache.select(rows)
    cache._states, cache._lengths = forked._states, forked._lengths
    return features[rows]


def _last_features(
    model: LanguageModel, rows: Sequence[Sequence[int]], cache: Cache, images: Sequence[Tensor] | Tensor | None = None
) -> Tensor:
    lengths = list(map(len, rows))
    longest = max(lengths)
    tokens = torch.tensor([[*row, *[0] * (longest - len(row))] for row in rows], device=model.head.weight.device)
    features = model.features(tokens, cache=cache, lengths=lengths, images=images)
    return features[:, 0] if longest == 1 else features[range(len(rows)), [length - 1 for length in lengths]]


def _sample(logits: Tensor, temperature: float, draws: Tensor) -> tuple[Tensor, Tensor]:
    """A token for each row, and its log probability. `draws` are uniform in [0, 1)."""
    _check_finite(logits)
    logits = logits.double()
    log_probs = ((logits - logits.amax(-1, keepdim=True)) / (temperature or 1)).log_softmax(-1)
    if temperature == 0:
        tokens = logits.argmax(-1, keepdim=True)
    else:
        upto = log_probs.exp().cumsum(-1)
        tokens = torch.searchsorted(upto, draws.to(upto.device)[:, None] * upto[:, -1:], right=True)
    return tokens[:, 0], log_probs.gather(-1, tokens)[:, 0]


def _check_temperature(temperature: float) -> None:
    if not 0 <= temperature < math.inf:
        raise ValueError(f"temperature must be finite and not negative, not {temperature}")


def _check_finite(logits: Tensor) -> None:
    if not logits.amax(-1).isfinite().all():  # NaN wins a maximum; minus infinity only rules a token out
        raise FloatingPointError("the model's logits are not finite: its weights are damaged or too large")
