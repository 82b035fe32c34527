"""The order of a pass's products and communication: one after the other, or side by side in pieces.

Rows arrive in ranges, and the first product starts on each as it is there. They leave in ranges of columns, since
nearly every token has a row in the last range of rows. Every sum keeps its terms and their order, so the bits are the
same either way."""

import dataclasses
import itertools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from tercet.ep._arithmetic import HOPPER_PADDING, HOPPER_TILE_COLUMNS, Part, has_hopper_kernels
from tercet.ep._channel import Channel
from tercet.ep._native import EVERYTHING, Span
from tercet.ep._plan import MoonEPCommPlan

Product = Callable[[Part], None]
Work = Callable[[], None]

_ROW_CUTS = (1 / 16, 1 / 4)  # each range must arrive while the one before it is multiplied
_LAST_COLUMNS = 1 / 4
_MULTIPROCESSORS = 32
_LEAST_BYTES = 256 << 20  # of a rank's rows; below it, the extra kernels cost more than they hide


@dataclasses.dataclass(frozen=True)
class Schedule:
    """The cuts depend only on sizes that all ranks agree on."""

    row_cuts: tuple[int, ...]
    column_cuts: tuple[int, ...]
    multiprocessors: int  # which communication has to itself while it runs


def choose_schedule(channel: Channel, inner_width: int, multiprocessors: int | None) -> Schedule | None:
    """None where there is nothing to gain; but given `multiprocessors`, it overlaps at any size."""
    g, row = channel.geometry, channel.row
    pairs = g.tokens * g.top_k
    if g.ranks == 1 or not has_hopper_kernels(row, inner_width):
        return None
    if multiprocessors is None and pairs * row.bytes < _LEAST_BYTES:
        return None
    multiprocessors = multiprocessors or _MULTIPROCESSORS
    if channel.transport.uses_collectives:  # which sends all rows at once
        return Schedule((), (), multiprocessors)
    return Schedule(
        _cuts([pairs * fraction for fraction in _ROW_CUTS], HOPPER_PADDING, pairs),
        _cuts([row.width * (1 - _LAST_COLUMNS)], HOPPER_TILE_COLUMNS, row.width),
        multiprocessors,
    )


def _cuts(places: Sequence[float], unit: int, end: int) -> tuple[int, ...]:
    return tuple(sorted({cut for place in places if 0 < (cut := round(place / unit) * unit) < end}))


def _spans(cuts: Sequence[int]) -> list[Span]:
    return list(itertools.starmap(Span, itertools.pairwise((EVERYTHING.first, *cuts, EVERYTHING.last))))


class InTurn:
    first_rows = EVERYTHING

    def feed(self, product: Product, send: Callable[[Span], None], lend: Work) -> None:
        """The product that reads the rows, of which the first have been sent."""
        lend()
        product(Part())

    def drain(self, product: Product, combine: Callable[[Span], None]) -> None:
        """The product whose result goes back."""
        product(Part())
        combine(EVERYTHING)

    def finish(self, product: Product, plan: MoonEPCommPlan, communicate: Work) -> None:
        """The last gradient of the weights. What follows it needs only those of experts that have copies."""
        product(Part())
        communicate()


class Overlapped(InTurn):
    def __init__(self, channel: Channel, schedule: Schedule) -> None:
        self._channel, self._reserved = channel, schedule.multiprocessors
        self._rows, self._columns = _spans(schedule.row_cuts), _spans(schedule.column_cuts)
        self.first_rows = self._rows[0]

    def feed(self, product: Product, send: Callable[[Span], None], lend: Work) -> None:
        for rows, following in itertools.pairwise(self._rows):
            self._beside(product, Part(own_rows=rows, has_slots=False), send, following)
        self._beside(product, Part(own_rows=self._rows[-1], has_slots=False), lend)
        product(Part(own_rows=Span(0, 0)))

    def drain(self, product: Product, combine: Callable[[Span], None]) -> None:
        product(Part(columns=self._columns[0]))
        for done, columns in itertools.pairwise(self._columns):
            self._beside(product, Part(columns=columns), combine, done)
        combine(self._columns[-1])

    def finish(self, product: Product, plan: MoonEPCommPlan, communicate: Work) -> None:
        is_lent = _is_lent(plan)
        others = Part(own_matrices=~is_lent, has_slots=False)
        product(Part(own_matrices=is_lent))
        self._beside(product, others, communicate)

    def _beside(self, product: Product, part: Part, communicate: Callable[..., None], *arguments: Span) -> None:
        """The product is queued first, since with torch.distributed the host waits for the communication."""
        channel, device, reserved = self._channel, self._channel.row.device, self._reserved
        with channel.order.forked() as aside:
            product(part._replace(multiprocessors=_multiprocessors(device) - reserved))
            with aside, channel.confined(reserved):
                communicate(*arguments)
                if reserved > 1:  # a product takes them in pairs
                    product(part._replace(multiprocessors=reserved, joins_last=True))


def _multiprocessors(device: torch.device) -> int:
    return torch.cuda.get_device_properties(device).multi_processor_count if device.type == "cuda" else 0


def _is_lent(plan: MoonEPCommPlan) -> Tensor:
    own = plan._geometry.own_experts(plan._rank)
    load = plan.load[:, own.start : own.stop]
    return load.sum(0, dtype=load.dtype) != load[plan._rank]
