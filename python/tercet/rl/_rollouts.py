"""Where training's episodes are played: in this process, or on Ray's workers."""

import collections
from collections.abc import Sequence
from typing import NamedTuple, Protocol

import torch

from tercet.rl._environment import Environment
from tercet.rl._episode import Episode
from tercet.rl._task import Task
from tercet.rl._tercet_policy import TercetPolicy


class Played(NamedTuple):
    groups: list[list[Episode]]
    seconds: dict[str, float]
    """By phase."""


class Rollouts(Protocol):
    def play(self, tasks: Sequence[Task], group: int, seed: int) -> Played:
        """With the policy's weights as they are now."""


class LocalRollouts:
    def __init__(self, environment: Environment, policy: TercetPolicy) -> None:
        self._environment, self._policy = environment, policy

    def play(self, tasks: Sequence[Task], group: int, seed: int) -> Played:
        self._policy._generator = torch.Generator().manual_seed(seed)
        self._environment._seconds = collections.defaultdict(float)
        return Played(self._environment.rollout(self._policy, tasks, group=group), self._environment._seconds)
