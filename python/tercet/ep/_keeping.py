"""A stretch of calls in which a layer's weights do not change."""

from collections.abc import Sequence

import torch
from torch import Tensor

from tercet.ep._engine import Engine
from tercet.ep._kept import KeptCopies

_SAMPLES = 64  # of each matrix


class Keeping:
    """One layer's. Its pools outlast a stretch, since making them takes milliseconds."""

    def __init__(self) -> None:
        self.slots = 0  # outside a stretch
        self._marks: list[tuple[int, bytes]] | None = None
        self._copies: dict[Engine, KeptCopies] = {}
        self._pools: dict[Engine, list[Tensor]] = {}

    def end(self) -> None:
        for copies in self._copies.values():
            copies.is_valid = False  # a backward pass may still have them
        self.slots, self._marks, self._copies = 0, None, {}

    def drop_pools(self) -> None:
        self._copies, self._pools = {}, {}

    def check_unchanged(self, weights: Sequence[Tensor]) -> None:
        if self.slots:
            marks = list(map(_mark, weights))
            if self._marks not in (None, marks):
                raise RuntimeError("the experts' weights changed inside keep_copies; leave it before you change them")
            self._marks = marks

    def copies_for(self, engine: Engine) -> KeptCopies | None:
        """Collective."""
        if not self.slots or not engine.pools:
            return None
        if engine not in self._copies:
            slots = min(self.slots, engine.channel.geometry.homed)
            if engine not in self._pools or self._pools[engine][0].shape[1] != slots:
                engine.channel.announce("keep_copies")
                engine.channel.group.agree("keep_copies", slots=slots)
                self._pools[engine] = engine.make_pools(slots)
            self._copies[engine] = KeptCopies(engine.channel, self._pools[engine])
        return self._copies[engine]


def _mark(weights: Tensor) -> tuple[int, bytes]:
    """The version, and a sample of the bits: fused optimisers, FSDP and inference mode write without a new version."""
    version = 0 if weights.is_inference() else weights._version
    if not weights.is_cpu:  # no copies are kept there, and the host must not wait
        return version, b""
    matrices = weights.detach().flatten(1)
    sample = matrices[:, :: matrices.shape[1] // _SAMPLES | 1].contiguous()
    return version, sample.flatten().view(torch.uint8).numpy().tobytes()
