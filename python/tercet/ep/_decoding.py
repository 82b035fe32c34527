"""One layer's state in the mode for decoding."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from tercet.ep import _checks, _native
from tercet.ep._decoder import Decoder, Replicas
from tercet.ep._engine import Experts
from tercet.ep._watch import WeightWatch

STALE = "the experts' weights have changed, so LowLatency's copies are stale: call rebalance(weights_changed=True)"


@dataclasses.dataclass
class TypedDecoding:
    """For one type and device. It changes only after a call goes through, so a skipped one leaves the ranks alike."""

    decoder: Decoder
    replicas: Replicas
    period: int | None
    calls: int = 0  # outside graphs, since the last rebalancing
    watch: WeightWatch = dataclasses.field(default_factory=WeightWatch)

    def admit(self, tensors: Sequence[Tensor], weights: Sequence[Tensor]) -> None:
        if torch.is_grad_enabled() and any(x.requires_grad for x in tensors):
            raise RuntimeError("LowLatency has no backward pass; call the model under torch.no_grad()")
        self._check(self.watch, weights)

    def forward(self, activation: str, *tensors: Tensor) -> Tensor:
        decoder, (ids, hidden, weights, *matrices) = self.decoder, map(_checks.readable, tensors)
        experts, counts = Experts(*matrices), not (hidden.is_cuda and torch.cuda.is_current_stream_capturing())

        def work() -> Tensor:
            if counts and self.calls == self.period:
                decoder.rebalance(experts, self.replicas, sends_all=False)
                self.calls = 0
            result = decoder.forward(hidden, ids, weights, experts, activation, self.replicas)
            self.calls += counts
            return result

        with decoder.lock, torch.autocast(hidden.device.type, enabled=False):
            return decoder.channel.order.run(work)

    def rebalance(self, weights: Sequence[Tensor], *, weights_changed: bool) -> None:
        decoder, row = self.decoder, self.decoder.channel.row
        watch = WeightWatch() if weights_changed else self.watch
        with decoder.lock, torch.no_grad():
            with decoder.channel.admitting():
                self._check(watch, weights)
                experts = Experts(*(_checks.readable(x.to(row.device, row.dtype)) for x in weights))
            decoder.channel.order.run(lambda: decoder.rebalance(experts, self.replicas, sends_all=weights_changed))
            self.calls, self.watch = 0, watch

    def _check(self, watch: WeightWatch, weights: Sequence[Tensor]) -> None:
        if self.replicas.pools and watch.has_changed(weights):
            raise RuntimeError(STALE)


class Decoding:
    def __init__(self, max_tokens: int, slots: int, period: int | None) -> None:
        self.max_tokens, self.slots, self.period = max_tokens, slots, period
        self.typed: dict[tuple[torch.device, torch.dtype], TypedDecoding] = {}  # all stay: a CUDA graph may use any

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"typed": {}}

    def typed_as(self, dtype: torch.dtype, device: torch.device, find: Callable[[], Decoder]) -> TypedDecoding:
        """Collective at the first call in a type, or on a device."""
        key = (device, dtype)
        if key not in self.typed:
            # If the peers have a channel already, that is where they wait to hear of a bad type.
            if older := next(iter(self.typed.values()), None):
                with older.decoder.channel.admitting():
                    _checks.row_format(older.decoder.channel.row.width, dtype, _native.resolve_device(device))
            decoder = find()
            self.typed[key] = TypedDecoding(decoder, decoder.make_replicas(), self.period)
        return self.typed[key]
