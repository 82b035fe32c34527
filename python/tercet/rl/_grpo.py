"""Group relative policy optimisation: an episode is pushed up by how much it beat the others of its task."""

import collections
import copy
import statistics
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from tercet.model import LanguageModel
from tercet.rl._episode import Episode
from tercet.train.placement import precision

CLIP = 0.2
TOKENS_PER_PASS = 8192


class _Sample(NamedTuple):
    tokens: tuple[int, ...]
    mask: tuple[bool, ...]
    advantage: float


def advantages(rewards: Sequence[float | None]) -> list[float]:
    """Standard scores within a group. A masked episode gets 0, and does not move the others'."""
    scored = [reward for reward in rewards if reward is not None]
    spread = statistics.pstdev(scored) if scored else 0
    if spread < 1e-6:
        return [0.0] * len(rewards)
    mean = statistics.fmean(scored)
    return [0.0 if reward is None else (reward - mean) / spread for reward in rewards]


class Grpo:
    """One gradient step on each batch of fresh episodes. The router's balancing bias stays as it is."""

    def __init__(self, model: LanguageModel, learning_rate: float, kl: float) -> None:
        self._model, self._kl = model.eval(), kl
        self.has_learned = False
        self._reference = copy.deepcopy(model).requires_grad_(False) if kl else None
        self._optimizer = torch.optim.AdamW(model.parameters(), learning_rate, (0.9, 0.99), weight_decay=0, fused=True)

    def step(self, episodes: Sequence[Episode], scores: Sequence[float]) -> dict[str, float]:
        """`scores` are the episodes' advantages. Returns means over the policy's tokens."""
        # A group soon holds many equal episodes. Each is computed once, and weighted.
        copies = collections.Counter[_Sample]()
        sampled: dict[_Sample, list[float]] = {}
        for episode, advantage in zip(episodes, scores, strict=True):
            sample = _Sample(tuple(episode.token_ids or ()), tuple(episode.mask or ()), advantage)
            if any(sample.mask):
                copies[sample] += 1
                sampled[sample] = episode.logprobs or []
        total = sum(sum(sample.mask) * count for sample, count in copies.items())
        if not total:
            return {}
        self._optimizer.zero_grad()
        means = torch.zeros(3)
        for samples in _passes(list(copies)):
            loss, sums = self._loss(samples, [sampled[sample] for sample in samples], [copies[s] for s in samples])
            (loss / total).backward()
            means += sums.cpu() / total
        norm = torch.nn.utils.clip_grad_norm_(self._model.parameters(), 1.0)
        if not norm.isfinite():
            raise FloatingPointError("the gradient is not finite; try a lower --learning-rate")
        # At the start the pull to the reference is only rounding, which Adam would scale up to full steps.
        self.has_learned = self.has_learned or any(sample.advantage for sample in copies)
        if self.has_learned:
            self._optimizer.step()
        return dict(zip(("kl", "entropy", "logprob_gap"), means.tolist(), strict=True)) | {"gradient_norm": float(norm)}

    def _loss(
        self, samples: Sequence[_Sample], sampled: Sequence[list[float]], copies: Sequence[int]
    ) -> tuple[Tensor, Tensor]:
        device = self._model.head.weight.device

        def padded(rows: Sequence[Sequence[float]]) -> Tensor:
            return pad_sequence([torch.tensor(row) for row in rows], batch_first=True).to(device)

        tokens, chosen = padded([s.tokens for s in samples]), padded([s.mask[1:] for s in samples])
        rows = chosen.nonzero()[:, 0]
        advantage = torch.tensor([sample.advantage for sample in samples], device=device)[rows]
        weight = torch.tensor(copies, device=device)[rows]

        def distribution(model: LanguageModel) -> Tensor:
            with precision(device):
                features = model.features(tokens[:, :-1], lengths=[len(sample.tokens) - 1 for sample in samples])
                logits: Tensor = model.head(features[chosen])
            return logits.float().log_softmax(-1)

        logprobs = distribution(self._model)
        gap = logprobs.gather(1, tokens[:, 1:][chosen][:, None])[:, 0] - padded(sampled)[:, 1:][chosen]
        # The ratio is 1 but for rounding, until a near tie sends a token to other experts than it had when sampled.
        ratio = gap.exp()
        gain = torch.minimum(ratio * advantage, ratio.clamp(1 - CLIP, 1 + CLIP) * advantage)
        kl = torch.zeros_like(gain)
        if self._reference is not None:
            with torch.no_grad():
                reference = distribution(self._reference)
            kl = (logprobs.exp() * (logprobs - reference)).sum(-1)
        with torch.no_grad():
            sums = (torch.stack((kl, -(logprobs.exp() * logprobs).sum(-1), gap.abs())) * weight).sum(1)
        return ((self._kl * kl - gain) * weight).sum(), sums


def _passes(samples: Sequence[_Sample]) -> Iterator[list[_Sample]]:
    batch: list[_Sample] = []
    for sample in sorted(samples, key=lambda sample: len(sample.tokens)):
        if batch and (len(batch) + 1) * len(sample.tokens) > TOKENS_PER_PASS:
            yield batch
            batch = []
        batch.append(sample)
    yield batch
