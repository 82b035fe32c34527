"""The transport for ranks that cannot map each other's memory. The host reads the sizes of what it sends."""

import dataclasses
import zlib
from collections.abc import Sequence

import torch
from torch import Tensor

from tercet.ep import _protocol, _rows
from tercet.ep._loans import Loans
from tercet.ep._plan import MoonEPCommPlan
from tercet.ep._protocol import CALL_BITS, NOTE_BYTES, NOWHERE, Call
from tercet.ep._traffic import Cargo
from tercet.ep._transport import Parts, Step
from tercet.ep._window import Window
from tercet.ep._wire import Wire


@dataclasses.dataclass(frozen=True)
class Route:
    """Some of a plan's pairs, in the order that they travel."""

    pairs: Tensor  # indices into this rank's [tokens * K]
    sent: list[int]
    rows: Tensor  # of this rank's window
    received: list[int]


class Distributed:
    name = "distributed"
    maps_memory = False
    uses_collectives = True
    node_starts: tuple[int, ...] = ()

    def __init__(self, window: Window, wire: Wire) -> None:
        self.window, self.traffic = window, wire.traffic
        self._wire = wire
        self._sizes_hash = zlib.crc32(repr((window.geometry.arguments, window.row.width, window.row.dtype)).encode())
        self._node_of = list(range(window.geometry.ranks))

    def meet(self, step: Step) -> None:
        stamp = 0 if step.is_planning else int(step.plan._stamp)
        tag = (step.tag + (stamp + self._sizes_hash << CALL_BITS)) % 2**32
        tags, notes = self._swap_greetings(tag, bytes(NOTE_BYTES))
        if Call.refusal in tags:
            refuser = tags.index(Call.refusal)
            raise _protocol.refusal(refuser, notes[refuser].cpu().numpy().tobytes())
        for rank, theirs in enumerate(tags):
            if theirs != tag:
                raise _protocol.mismatch(rank, theirs, self.window.rank, tag)
        if step.is_planning:
            counts = self.window.counts
            counts.copy_(self._wire.broadcast(Call.of(tag).name, counts[self.window.rank]))

    def refuse(self, note: bytes) -> None:
        self._swap_greetings(Call.refusal, note)

    def leave(self) -> None:
        """A collective cannot be left without waiting, so peers that go on find out at their deadline."""

    def send_rows(self, step: Step, hidden: Tensor, weights: Tensor | None, scales: Tensor | None) -> None:
        window = self.window
        pairs, heads = self._routes(step.plan)
        tokens = heads.pairs // step.plan.K
        cargo = [(hidden, window.rows)] if scales is None else zip((hidden, scales), window.fp8_rows, strict=True)
        for given, target in cargo:
            target.index_copy_(0, heads.rows, self._send(heads, given.index_select(0, tokens), Cargo.rows))
        if weights is not None:
            window.weights[pairs.rows] = self._send(pairs, weights.view(-1)[pairs.pairs])
        if step.is_planning:
            window.links[pairs.rows] = self._send(pairs, window.pair_links[pairs.pairs])

    def fetch_rows(self, step: Step, hidden: Tensor, weights: Tensor | None) -> None:
        window, plan = self.window, step.plan
        pairs, heads = self._routes(plan)
        outgoing = window.rows.index_select(0, heads.rows)
        sums = self._wire.exchange("combine", outgoing, heads.received, heads.sent, Cargo.rows)
        places = torch.full_like(plan.dst, NOWHERE)
        places[heads.pairs] = torch.arange(len(sums), dtype=places.dtype, device=places.device)
        _rows.add_up(window, step, places, sums, hidden)
        if weights is not None:
            returned = self._wire.exchange("combine", window.weights[pairs.rows], pairs.received, pairs.sent)
            weights.zero_().view(-1)[pairs.pairs] = returned

    def lend_experts(self, step: Step, parts: Sequence[Parts]) -> None:
        loans = Loans(self._wire, step.plan, self._node_of)
        for part in parts:
            loans.lend(part)

    def collect_gradients(self, step: Step, parts: Sequence[Parts]) -> None:
        loans = Loans(self._wire, step.plan, self._node_of)
        for part in parts:
            loans.collect(part)

    def _swap_greetings(self, tag: int, note: bytes) -> tuple[list[int], Tensor]:
        """Of one size for every call and channel, since a collective whose sizes differ ends the process."""
        words = torch.frombuffer(bytearray(tag.to_bytes(4, "little") + note), dtype=torch.int32)
        call = "a failed call" if tag == Call.refusal else Call.of(tag).name
        greetings = self._wire.broadcast(call, words.to(self.window.row.device))
        return [word % 2**32 for word in greetings[:, 0].tolist()], greetings[:, 1:]

    def _swap_sizes(self, sizes: Tensor) -> tuple[list[int], list[int]]:
        """What this rank sends to each, and what it gets from each."""
        ones = [1] * len(sizes)
        return sizes.tolist(), self._wire.exchange("dispatch", sizes, ones, ones).tolist()

    def _send(self, route: Route, data: Tensor, cargo: Cargo = Cargo.control) -> Tensor:
        return self._wire.exchange("dispatch", data, route.sent, route.received, cargo)

    def _routes(self, plan: MoonEPCommPlan) -> list[Route]:
        """Of all pairs, and of the heads. A plan keeps them, so they are exchanged once."""
        routes: list[Route] = plan._routes.setdefault(self.name, [])
        if not routes:
            destinations = plan.dst.long()
            positions = torch.where(destinations < 0, ~destinations, destinations)
            for is_chosen in (destinations != NOWHERE, destinations >= 0):
                pairs = is_chosen.nonzero().flatten()
                chosen, order = positions[pairs].sort()
                sent, received = self._swap_sizes(torch.bincount(chosen // plan.NvS, minlength=plan.R))
                rows = self._wire.exchange("dispatch", chosen % plan.NvS, sent, received)
                routes.append(Route(pairs[order], sent, rows, received))
        return routes
