"""A stretch of calls in which a layer's weights do not change."""

from collections.abc import Sequence

from torch import Tensor

from tercet.ep._engine import Engine
from tercet.ep._kept import KeptCopies
from tercet.ep._watch import WeightWatch

CHANGED = "the experts' weights changed inside keep_copies; leave it before you change them"


class Keeping:
    """One layer's. Its pools outlast a stretch, since making them takes milliseconds."""

    def __init__(self) -> None:
        self.slots = 0  # outside a stretch
        self._watch = WeightWatch()
        self._stretches = 0
        self._copies: dict[Engine, KeptCopies] = {}
        self._pools: dict[Engine, list[Tensor]] = {}

    def end(self) -> WeightWatch:
        for copies in self._copies.values():
            copies.is_valid = False  # a backward pass may still have them
        self._stretches += bool(self._copies)
        watch, self.slots, self._watch, self._copies = self._watch, 0, WeightWatch(), {}
        return watch

    def drop_pools(self) -> None:
        self._copies, self._pools = {}, {}

    def check_unchanged(self, weights: Sequence[Tensor]) -> None:
        if self.slots and self._watch.has_changed(weights):
            raise RuntimeError(CHANGED)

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
            self._copies[engine] = KeptCopies(engine.channel, self._pools[engine], self._stretches)
        return self._copies[engine]
