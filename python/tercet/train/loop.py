"""The optimisation, and the held-out loss. Nothing here reads or writes a file."""

import dataclasses
import math
import time
from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn import functional

from tercet.model import Config, LanguageModel
from tercet.train.corpus import Corpus
from tercet.train.placement import precision

BATCH = 8
CONTEXT = 128
PEAK_LEARNING_RATE = 4e-3
HELD_OUT_WINDOWS = 512


@dataclasses.dataclass(frozen=True)
class Step:
    """One line of metrics.jsonl."""

    step: int
    loss: float  # nats per token
    tokens_per_s: float


def new_model(seed: int, device: torch.device) -> LanguageModel:
    """The weights are drawn on the CPU, so that a seed means the same on every device."""
    torch.manual_seed(seed)
    return LanguageModel(Config()).to(device)


def train(model: LanguageModel, corpus: Corpus, steps: int, seed: int) -> Iterator[Step]:
    matrices = [module.weight for module in model.modules() if isinstance(module, torch.nn.Linear)]
    others = [parameter for parameter in model.parameters() if all(parameter is not m for m in matrices)]
    groups = [{"params": matrices, "weight_decay": 0.1}, {"params": others, "weight_decay": 0.0}]
    optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.99), fused=True)
    generator = torch.Generator().manual_seed(seed)
    for step in range(1, steps + 1):
        start = time.perf_counter()
        windows = corpus.training_windows(BATCH, CONTEXT, generator)
        loss = _loss(model, windows)
        optimizer.zero_grad()
        torch.autograd.backward(loss)
        if not torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=True).isfinite():
            raise FloatingPointError(f"the gradient is not finite at step {step} (the loss is {loss.item()})")
        for group in optimizer.param_groups:
            group["lr"] = learning_rate(step, steps)
        optimizer.step()
        yield Step(step, loss.item(), windows[:, 1:].numel() / (time.perf_counter() - start))


def learning_rate(step: int, steps: int) -> float:
    """Rises over the first 5% of the steps, holds, and falls towards zero over the last half."""
    return PEAK_LEARNING_RATE * min(1.0, step / (0.05 * steps), (steps + 1 - step) / (0.5 * steps))


@torch.no_grad()
def bits_per_byte(model: LanguageModel, windows: Tensor) -> float:
    return sum(_loss(model, batch).item() * len(batch) for batch in windows.split(BATCH)) / len(windows) / math.log(2)


def _loss(model: LanguageModel, windows: Tensor) -> Tensor:
    windows = windows.to(model.head.weight.device)
    with precision(windows.device):
        logits = model(windows[:, :-1])
    return functional.cross_entropy(logits.flatten(0, 1).float(), windows[:, 1:].flatten())
