"""What a worker leaves for its successors, and takes from those before it."""

import math

import torch

from tercet import machine
from tercet.model import Config, count_parameters
from tercet.train import run_folder
from tercet.train.elastic.host_memory import open_slots
from tercet.train.elastic.replicas import Replicas
from tercet.train.elastic.seat import Seat
from tercet.train.logs import note
from tercet.train.loop import Trainer
from tercet.train.placement import parameters_on_a_rank
from tercet.train.plan import Start
from tercet.train.progress import Progress
from tercet.train.ranks import Ranks

_BYTES_PER_PARAMETER = 48  # a weight and two moments, in two places and two generations
_TRAINING_BYTES_PER_PARAMETER = 16
_MOST_OF_MEMORY = 0.6  # for both; the rest is for activations and saving


class Recovery:
    """Every rank must call each method."""

    def __init__(self, seat: Seat, ranks: Ranks, start: Start) -> None:
        self._ranks, self._every = ranks, seat.replicate_every
        self._neighbours = ranks.everyone(seat.host).count(seat.host)
        plan = start.directory / run_folder.PLAN
        run, logged = ranks.from_first(lambda: (repr(run_folder.stamp(plan)), run_folder.logged_steps(start.directory)))
        self._replicas = Replicas(open_slots(seat.agent, seat.local_rank), ranks, seat.node, run)
        self._generation = self._replicas.newest(range(start.progress.steps, logged + 1))
        self.progress = self._generation.progress if self._generation else start.progress
        if ranks.is_first and not self._generation and self._replicas.are_any_left:
            fallback = f"the checkpoint of step {self.progress.steps}" if self.progress.steps else "its beginning"
            note(f"too many replicas were lost, so the run goes back to {fallback}")

    @property
    def has_replicas(self) -> bool:
        return self._generation is not None

    def restore(self, trainer: Trainer) -> None:
        assert self._generation is not None
        self._replicas.restore(self._generation, trainer)

    def check_room(self, config: Config, device: torch.device) -> None:
        """Replicas must not be what makes a run too large."""
        ranks = self._ranks
        replicas = _BYTES_PER_PARAMETER * math.ceil(count_parameters(config).total / ranks.size) * self._neighbours
        on_the_host = parameters_on_a_rank(config, ranks) if device.type == "cpu" else 0
        training = _TRAINING_BYTES_PER_PARAMETER * on_the_host * self._neighbours
        if ranks.any(replicas + training > _MOST_OF_MEMORY * machine.usable_memory())[0] and self._every:
            self._every = 0
            if ranks.is_first:
                note(f"there is no room for {replicas / 2**30:.1f} GiB of replicas, so a restart reads the checkpoint")

    def is_due(self, step: int, *, has_changed: bool) -> bool:
        return self._every > 0 and (has_changed or step % self._every == 0)

    def replicate(self, trainer: Trainer, progress: Progress) -> None:
        self._replicas.write(trainer, progress)
