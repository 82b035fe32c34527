"""One layer's state in the mode for decoding."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from tercet.ep import _checks
from tercet.ep._decoder import Decoder, Replicas
from tercet.ep._engine import Experts
from tercet.ep._watch import WeightWatch

_CHANGED = "the experts' weights have changed, so LowLatency's copies are stale: call rebalance(weights_changed=True)"


class Decoding:
    def __init__(self, max_tokens: int, slots: int, period: int | None) -> None:
        self.max_tokens, self.slots, self.period = max_tokens, slots, period
        self._calls = 0  # outside graphs, since the last rebalancing
        self._watch = WeightWatch()
        self._ready: tuple[Decoder, Replicas] | None = None

    def decoder_for(self, dtype: torch.dtype, device: torch.device, find: Callable[[], Decoder]) -> Decoder:
        """Collective at the first call, and if the type or the device changes."""
        row = self._ready and self._ready[0].channel.row
        if not self._ready or not row or (row.dtype, row.device) != (dtype, device):
            decoder = find()
            self._ready, self._calls, self._watch = (decoder, decoder.make_replicas()), 0, WeightWatch()
        return self._ready[0]

    def admit(self, tensors: Sequence[Tensor], weights: Sequence[Tensor]) -> None:
        if torch.is_grad_enabled() and any(x.requires_grad for x in tensors):
            raise RuntimeError("LowLatency has no backward pass; call the model under torch.no_grad()")
        self._check_unchanged(weights)

    def forward(self, activation: str, *tensors: Tensor) -> Tensor:
        assert self._ready
        (decoder, replicas), (ids, hidden, weights, *matrices) = self._ready, map(_checks.readable, tensors)
        experts = Experts(*matrices)

        def work() -> Tensor:
            if not (hidden.is_cuda and torch.cuda.is_current_stream_capturing()):
                if self._calls == self.period:
                    self._calls = 0
                    decoder.rebalance(experts, replicas, sends_all=False)
                self._calls += 1
            return decoder.forward(hidden, ids, weights, experts, activation, replicas)

        with decoder.lock, torch.autocast(hidden.device.type, enabled=False):
            return decoder.channel.order.run(work)

    def rebalance(self, weights: Sequence[Tensor], *, weights_changed: bool) -> None:
        if weights_changed:
            self._watch = WeightWatch()
        if self._ready is None:
            return
        decoder, replicas = self._ready
        with decoder.lock, torch.no_grad():
            with decoder.channel.admitting():
                self._check_unchanged(weights)
                row = decoder.channel.row
                given = (_checks.tensor("each weight", x, x.shape, None, row.device) for x in weights)
                experts = Experts(*(_checks.readable(x.to(row.dtype)) for x in given))
            self._calls = 0
            decoder.channel.order.run(lambda: decoder.rebalance(experts, replicas, sends_all=weights_changed))

    def _check_unchanged(self, weights: Sequence[Tensor]) -> None:
        if self._ready and self._ready[1].pools and self._watch.has_changed(weights):
            raise RuntimeError(_CHANGED)
