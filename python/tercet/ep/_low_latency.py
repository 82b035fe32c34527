"""The mode for decoding."""

from torch import nn

from tercet.ep._decoding import STALE, Decoding, TypedDecoding
from tercet.ep._geometry import whole_number
from tercet.ep._moe import MoE, layers_of

MOST_TOKENS = 512


class LowLatency:
    """Inside `with`, each MoE in `model` takes a shorter way, for at most `max_tokens` a rank and with no gradient.

    A layer keeps up to `slots` copies a rank, also from one `with` to the next, and chooses them anew by the load of
    every `period` calls. All ranks must enter, leave and rebalance at the same calls. See docs/ep-serving.md."""

    def __init__(self, model: nn.Module, max_tokens: int = 128, slots: int = 2, period: int | None = 256) -> None:
        settings = (
            whole_number("max_tokens", max_tokens, MOST_TOKENS),
            whole_number("slots", slots, least=0),
            None if period is None else whole_number("period", period),
        )
        self._layers = {layer: Decoding(*settings) for layer in layers_of(model)}

    def __enter__(self) -> "LowLatency":
        if any(layer._decoding for layer in self._layers):
            raise RuntimeError("a layer of this model is inside LowLatency already")
        for layer, decoding in self._layers.items():
            layer._decoding = decoding
        return self

    def __exit__(self, error_type: object, *_: object) -> None:
        for layer in self._layers:
            layer._decoding = None
        if error_type is None and any(typed.watch.settle() for _, typed in self._each()):
            raise RuntimeError(STALE)

    def rebalance(self, *, weights_changed: bool = False) -> None:
        """Collective. Chooses the copies by the load since the last time. After a change, it sends them all again."""
        if not isinstance(weights_changed, bool):
            raise TypeError(f"weights_changed must be True or False, not {weights_changed!r}")
        for layer, typed in self._each():
            typed.rebalance((layer.gate_up, layer.down), weights_changed=weights_changed)

    def _each(self) -> list[tuple[MoE, TypedDecoding]]:
        return [(layer, typed) for layer, decoding in self._layers.items() for typed in decoding.typed.values()]
