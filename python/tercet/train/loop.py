"""The optimisation, and the held-out loss. Nothing here reads or writes a file."""

import dataclasses
import math
import time
from collections.abc import Iterator

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn import functional

from tercet.ep import MoE
from tercet.model import Config, LanguageModel
from tercet.train.corpus import Corpus
from tercet.train.placement import precision
from tercet.train.ranks import Ranks

MODEL = Config(feed_forward_width=128, experts=8, experts_per_token=2, expert_width=64)
BATCH = 8
CONTEXT = 128
PEAK_LEARNING_RATE = 4e-3
HELD_OUT_WINDOWS = 512

_ALONE = Ranks()


@dataclasses.dataclass(frozen=True)
class Step:
    """One line of metrics.jsonl."""

    step: int
    loss: float  # nats per token
    tokens_per_s: float


def new_model(seed: int, device: torch.device, ranks: Ranks = _ALONE) -> LanguageModel:
    """The weights are drawn on the CPU, so that a seed means the same on every device and number of ranks."""
    torch.manual_seed(seed)
    if ranks.size == 1:
        return LanguageModel(MODEL).to(device)
    most_tokens = math.ceil(BATCH / ranks.size) * CONTEXT
    return LanguageModel(MODEL, expert_group=dist.group.WORLD, max_tokens=most_tokens).to(device)


def train(model: LanguageModel, corpus: Corpus, steps: int, seed: int, ranks: Ranks = _ALONE) -> Iterator[Step]:
    layers = [module for module in model.modules() if isinstance(module, torch.nn.Linear | MoE)]
    matrices = [parameter for layer in layers for parameter in layer.parameters(recurse=False)]
    others = [parameter for parameter in model.parameters() if all(parameter is not m for m in matrices)]
    groups = [{"params": matrices, "weight_decay": 0.1}, {"params": others, "weight_decay": 0.0}]
    optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.99), fused=True)
    generator = torch.Generator().manual_seed(seed)
    for step in range(1, steps + 1):
        start = time.perf_counter()
        windows = corpus.training_windows(BATCH, CONTEXT, generator)
        own = ranks.share_of(windows)
        loss = _loss(model, own) * (len(own) / len(windows))
        optimizer.zero_grad()
        torch.autograd.backward(loss)
        loss, norm = ranks.finish_gradients(model, loss)
        if not norm.isfinite():
            raise FloatingPointError(f"the gradient is not finite at step {step} (the loss is {loss.item()})")
        torch.nn.utils.clip_grads_with_norm_(model.parameters(), 1.0, norm, foreach=True)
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
