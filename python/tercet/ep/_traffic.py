"""Counts what a rank moves. A GPU's kernels do not count, so there only the network's figures mean anything."""

import collections
import enum


class Cargo(enum.Enum):
    rows = enum.auto()
    experts = enum.auto()  # weights or their gradients
    control = enum.auto()  # counts, routes and route weights


class Traffic:
    def __init__(self) -> None:
        self.network: collections.Counter[Cargo] = collections.Counter()
        """Bytes handed to torch.distributed for other ranks."""
        self.memory: collections.Counter[Cargo] = collections.Counter()
        """Bytes of rows and experts that were written to other ranks' memory, or read from it."""
