"""The optimisation, and the held-out loss. Nothing here writes a file."""

import dataclasses
import math
import time
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from tercet.ep import MoE
from tercet.model import Config, LanguageModel
from tercet.train.batches import IGNORED, Batch, Example, Examples, batch_of, share
from tercet.train.placement import precision
from tercet.train.ranks import Ranks
from tercet.train.settings import Settings, usual_learning_rate
from tercet.train.workload import divide

MOMENTS = ("exp_avg", "exp_avg_sq")

_MOST_LOGITS = 1 << 28  # held at once
_NOTHING = Example(np.zeros(2, np.int64), np.zeros(2, np.bool_))  # a rank must call the experts when the others do


@dataclasses.dataclass(frozen=True)
class Step:
    step: int
    loss: float  # nats per learned token
    tokens_per_s: float
    learning_rate: float
    gradient_norm: float
    routed: Tensor  # the tokens that each expert got, [layers with experts, experts]
    without_bias: Tensor  # where they would have gone without balancing


class Trainer:
    """Every rank must call each method. A step's result does not depend on how its batch is shared out."""

    def __init__(
        self,
        config: Config,
        data: Examples,
        end_of_text: int,
        settings: Settings,
        device: torch.device,
        ranks: Ranks,
        shares: Sequence[int] = (),
    ) -> None:
        """`shares` has each rank's part of the examples and of the experts' work, unless they are equal."""
        self.steps_done = 0
        self._data, self._end_of_text, self._settings = data, end_of_text, settings
        self.device, self._ranks = device, ranks
        parts = divide(settings, ranks.size, shares)
        self._own_parts, self._most_examples = parts[ranks.rank], max(len(part) for own in parts for part in own)
        # The weights are drawn on the CPU, so that a seed means the same on every device and number of ranks.
        torch.manual_seed(settings.seed)
        most_tokens = None if ranks.expert_group is None else self._most_examples * data.longest
        self.model = LanguageModel(config, expert_group=ranks.expert_group, max_tokens=most_tokens).to(device)
        self.model.recompute = settings.recompute
        self.optimizer = _new_optimizer(self.model)
        first = ranks.rank - ranks.rank % ranks.expert_ranks
        for layer in self.model._routed_experts() if shares else ():
            layer.shares = shares[first : first + ranks.expert_ranks]

    def moments(self, parameter: Tensor) -> dict[str, Tensor]:
        """The optimiser's own tensors, which are made for `steps_done` if it has none yet."""
        if not (state := self.optimizer.state[parameter]):
            state.update({moment: torch.zeros_like(parameter) for moment in MOMENTS})
            state["step"] = torch.tensor(self.steps_done, dtype=torch.float32, device=parameter.device)
        return {moment: state[moment] for moment in MOMENTS}

    def step(self) -> Step:
        start, step = time.perf_counter(), self.steps_done + 1
        batches = self._own_batches(step)
        tokens, learned = self._ranks.sum(sum(sum(batch.lengths) for batch in batches), _learned_count(batches))
        self.optimizer.zero_grad()
        loss = torch.zeros((), device=self.device)
        for batch in batches:
            part = self._summed_loss(batch) / learned
            torch.autograd.backward(part)
            loss += part.detach()
        if self._ranks.size > 1:
            self.wait_for_device()
        loss, norm = self._ranks.finish_gradients(self.model, loss)
        if not norm.isfinite():
            raise FloatingPointError(f"the gradient is not finite at step {step} (the loss is {loss.item()})")
        torch.nn.utils.clip_grads_with_norm_(self.model.parameters(), 1.0, norm, foreach=True)
        peak = self._settings.learning_rate or usual_learning_rate(self.model.config)
        rate = peak * schedule(step, self._settings.steps)
        for group in self.optimizer.param_groups:
            group["lr"] = rate
        self.optimizer.step()
        with self._ranks.meeting():
            loads = [load.cpu() for load in self.model.balance_experts(self._ranks.world)]
        self.steps_done = step
        return Step(step, loss.item(), tokens / (time.perf_counter() - start), rate, norm.item(), *loads)

    @torch.no_grad()
    def held_out_loss(self) -> float | None:
        """In nats per learned token."""
        examples = self._data.held_out_examples()
        parts = math.ceil(len(examples) / (self._most_examples * self._ranks.size)) * self._ranks.size
        own = (share(len(examples), part, parts) for part in range(self._ranks.rank, parts, self._ranks.size))
        batches = [batch_of([examples[i] for i in part] or [_NOTHING], self._end_of_text) for part in own]
        own_total = sum(self._summed_loss(batch).item() for batch in batches)
        self.wait_for_device()
        total, count = self._ranks.sum(own_total, _learned_count(batches))
        return total / count if count else None

    def wait_for_device(self) -> None:
        """Raises if the experts missed a rank. A GPU goes on after that, with NaN or with a part of a gradient."""
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)
            for layer in self.model._routed_experts():
                layer.check()

    def _own_batches(self, step: int) -> list[Batch]:
        size, seed = self._settings.batch_size, self._settings.seed
        return [
            batch_of([self._data.training_example((step - 1) * size + i, seed) for i in part], self._end_of_text)
            for part in self._own_parts
        ]

    def _features(self, batch: Batch) -> Tensor:
        lengths = batch.lengths if len(set(batch.lengths)) > 1 else None
        with precision(self.device, self._settings.precision):
            return self.model.features(batch.inputs.to(self.device), lengths=lengths, documents=batch.documents)

    def _summed_loss(self, batch: Batch) -> Tensor:
        targets = batch.targets.flatten()
        learned = (targets != IGNORED).nonzero()[:, 0]
        features = self._features(batch).flatten(0, 1).index_select(0, learned.to(self.device))
        targets, rows = targets[learned].to(self.device), _MOST_LOGITS // self.model.config.vocab_size
        if len(targets) <= rows:
            return self._cross_entropy(features, targets)
        chunks = zip(features.split(rows), targets.split(rows), strict=True)
        return torch.stack([checkpoint(self._cross_entropy, *chunk, use_reentrant=False) for chunk in chunks]).sum()

    def _cross_entropy(self, features: Tensor, targets: Tensor) -> Tensor:
        with precision(self.device, self._settings.precision):
            logits = self.model.head(features)
        return functional.cross_entropy(logits.float(), targets, reduction="sum")


def schedule(step: int, steps: int) -> float:
    """Rises over the first 5% of the steps, holds, and falls towards zero over the last half."""
    return min(1.0, step / (0.05 * steps), (steps + 1 - step) / (0.5 * steps))


def _new_optimizer(model: LanguageModel) -> torch.optim.AdamW:
    layers = [module for module in model.modules() if isinstance(module, torch.nn.Linear | MoE)]
    decayed = {id(p) for layer in layers for p in layer.parameters(recurse=False) if p.ndim > 1}
    groups = [
        {"params": [p for p in model.parameters() if id(p) in decayed], "weight_decay": 0.1},
        {"params": [p for p in model.parameters() if id(p) not in decayed], "weight_decay": 0.0},
    ]
    return torch.optim.AdamW(groups, betas=(0.9, 0.99), fused=True)


def _learned_count(batches: Sequence[Batch]) -> int:
    return sum(int((batch.targets != IGNORED).sum()) for batch in batches)
