"""What a channel needs of the way that its ranks reach each other."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from torch import Tensor

from tercet.ep._native import EVERYTHING, Span
from tercet.ep._plan import MoonEPCommPlan
from tercet.ep._traffic import Traffic
from tercet.ep._window import Window


class Parts(NamedTuple):
    """One projection's weights, scales or gradients."""

    own: Tensor  # [own experts, ...]
    pool: Tensor  # [ranks, slots, ...]; a transport that maps no memory touches only this rank's
    name: str = ""


class Step(NamedTuple):
    """One call, as every rank must make it."""

    tag: int
    plan: MoonEPCommPlan
    is_planning: bool = False  # the plan is still blank
    multiprocessors: int = 0  # 0 for all
    due: Span = (
        EVERYTHING  # a dispatch's rows, or a combine's columns; only a transport without collectives splits them
    )


class Transport(Protocol):
    """A call starts with `meet`, and then takes one of the four movements. Each returns with its data in place."""

    name: str
    window: Window
    traffic: Traffic
    maps_memory: bool  # of some of its peers
    uses_collectives: bool
    node_starts: tuple[int, ...]  # empty unless it has two levels

    def meet(self, step: Step) -> None:
        """Waits until all ranks have reached this call, and so have finished with what it overwrites. When it is
        planning, every window then holds all counts."""

    def refuse(self, note: bytes) -> None:
        """Takes the place of a whole call, which then fails on every rank."""

    def leave(self) -> None:
        """Tells the peers, without waiting for them, that no more calls will come."""

    def send_rows(self, step: Step, hidden: Tensor, weights: Tensor | None, scales: Tensor | None) -> None:
        """To the windows: each token's heads, each pair's weight, and when planning, its link. With scales, the tokens
        are bytes of FP8."""

    def fetch_rows(self, step: Step, hidden: Tensor, weights: Tensor | None) -> None:
        """From the windows: the sum of each token's heads, and each pair's weight."""

    def lend_experts(self, step: Step, parts: Sequence[Parts]) -> None: ...

    def collect_gradients(self, step: Step, parts: Sequence[Parts]) -> None: ...
