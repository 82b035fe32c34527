"""What a run has measured so far. Its checkpoints carry this, so that the figures cover a resumed run whole."""

import contextlib
import dataclasses
import time
from collections.abc import Iterator

import torch

from tercet.train.loop import Step

_LOAD_STEPS = 10  # the last steps, over which the experts' load is added up


@dataclasses.dataclass
class Progress:
    steps: int = 0
    seconds: dict[str, float] = dataclasses.field(default_factory=dict)
    expert_load: dict[str, list[list[int]]] = dataclasses.field(default_factory=dict)
    heldout_loss_before: float | None = None
    experts: int | None = None  # if some were added

    def add(self, step: Step, last: int) -> None:
        self.steps = step.step
        if step.step == 1:
            self.expert_load["first_step"] = step.routed.tolist()
        if step.step > last - _LOAD_STEPS:
            for name, load in (("before", step.without_bias), ("after", step.routed)):
                self.expert_load[name] = (load + torch.tensor(self.expert_load.get(name) or 0)).tolist()

    def grow(self, experts: int) -> None:
        self.experts = experts
        self.expert_load = {name: load for name, load in self.expert_load.items() if name == "first_step"}

    @contextlib.contextmanager
    def timing(self, phase: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self.seconds[phase] = self.seconds.get(phase, 0.0) + time.perf_counter() - start
