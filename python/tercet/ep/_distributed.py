"""The transport for ranks that cannot map each other's memory. The host reads the sizes of what it sends."""

import dataclasses
from collections.abc import Sequence

import torch
from torch import Tensor

from tercet.ep import _native, _protocol
from tercet.ep._native import address
from tercet.ep._plan import MoonEPCommPlan, tokens_of
from tercet.ep._protocol import CALL_BITS, NOTE_BYTES, NOWHERE, Call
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

    def __init__(self, window: Window, wire: Wire) -> None:
        self.window = window
        self._wire = wire

    def meet(self, step: Step) -> None:
        tag = step.tag if step.is_planning else (step.tag + (int(step.plan._stamp) << CALL_BITS)) % 2**32
        tags, notes, counts = self._swap_greetings(tag, bytes(NOTE_BYTES))
        if Call.refusal in tags:
            refuser = tags.index(Call.refusal)
            raise _protocol.refusal(refuser, notes[refuser].cpu().numpy().tobytes())
        for rank, theirs in enumerate(tags):
            if theirs != tag:
                raise _protocol.mismatch(rank, theirs, self.window.rank, tag)
        self.window.counts.copy_(counts)

    def refuse(self, note: bytes) -> None:
        self._swap_greetings(Call.refusal, note)

    def leave(self) -> None:
        """A collective cannot be left without waiting, so peers that go on find out at their deadline."""

    def send_rows(self, step: Step, hidden: Tensor, weights: Tensor | None) -> None:
        window = self.window
        pairs, heads = self._routes(step.plan)
        window.rows.index_copy_(0, heads.rows, self._send(heads, hidden.index_select(0, heads.pairs // step.plan.K)))
        if weights is not None:
            window.weights[pairs.rows] = self._send(pairs, weights.view(-1)[pairs.pairs])
        if step.is_planning:
            window.links[pairs.rows] = self._send(pairs, window.pair_links[pairs.pairs])

    def fetch_rows(self, step: Step, hidden: Tensor, weights: Tensor | None) -> None:
        window, plan = self.window, step.plan
        pairs, heads = self._routes(plan)
        sums = self._wire.exchange("combine", window.rows.index_select(0, heads.rows), heads.received, heads.sent)
        # The mapped transports' kernel adds them, as if they were the rows of rank 0, so the bits are the same.
        places = torch.full_like(plan.dst, NOWHERE)
        places[heads.pairs] = torch.arange(len(sums), dtype=places.dtype, device=places.device)
        _native.library().gather_rows(
            *_native.launch(window.row.device, step.multiprocessors),
            *window.member,
            *(tokens_of(plan), window.row.bytes, _native.ELEMENTS[window.row.dtype], address(places)),
            *(address(sums), 0, 0, 0, address(hidden), 0),
        )
        if weights is not None:
            returned = self._wire.exchange("combine", window.weights[pairs.rows], pairs.received, pairs.sent)
            weights.zero_().view(-1)[pairs.pairs] = returned

    def lend_experts(self, step: Step, parts: Sequence[Parts]) -> None:
        lent, sent, received = self._loans(step.plan)
        for own, pool, _ in parts:
            copies = self._wire.exchange("prefetch_weight", _as_bytes(own)[lent], sent, received)
            _as_bytes(pool[self.window.rank])[: len(copies)] = copies

    def collect_gradients(self, step: Step, parts: Sequence[Parts]) -> None:
        lent, sent, received = self._loans(step.plan)
        for own, pool, _ in parts:
            gradients = self._wire.exchange("reduce_grad", pool[self.window.rank, : sum(received)], received, sent)
            for expert in set(lent):
                total = own[expert].float()
                for gradient, lender in zip(gradients, lent, strict=True):
                    if lender == expert:
                        total += gradient
                own[expert] = total

    def _swap_greetings(self, tag: int, note: bytes) -> tuple[list[int], Tensor, Tensor]:
        """Of one size whatever the call, since a collective whose sizes differ between ranks ends the process."""
        counts = self.window.counts[self.window.rank]
        words = torch.frombuffer(bytearray(tag.to_bytes(4, "little") + note), dtype=torch.int32)
        call = "a failed call" if tag == Call.refusal else Call.of(tag).name
        greetings = self._wire.broadcast(call, torch.cat([words.to(counts.device), counts]))
        tags, notes, all_counts = greetings.split([1, len(words) - 1, len(counts)], dim=1)
        return [word % 2**32 for word in tags.flatten().tolist()], notes, all_counts

    def _send(self, route: Route, data: Tensor) -> Tensor:
        return self._wire.exchange("dispatch", data, route.sent, route.received)

    def _routes(self, plan: MoonEPCommPlan) -> list[Route]:
        """Of all pairs, and of the heads. A plan keeps them, so they are exchanged once."""
        if not plan._routes:
            destinations = plan.dst.long()
            positions = torch.where(destinations < 0, ~destinations, destinations)
            for is_chosen in (destinations != NOWHERE, destinations >= 0):
                pairs = is_chosen.nonzero().flatten()
                chosen, order = positions[pairs].sort()
                sizes = torch.bincount(chosen // plan.NvS, minlength=plan.R)
                ones = [1] * plan.R
                sent, received = sizes.tolist(), self._wire.exchange("dispatch", sizes, ones, ones).tolist()
                rows = self._wire.exchange("dispatch", chosen % plan.NvS, sent, received)
                plan._routes.append(Route(pairs[order], sent, rows, received))
        return plan._routes

    def _loans(self, plan: MoonEPCommPlan) -> tuple[list[int], list[int], list[int]]:
        """This rank's lent experts, in the order of their slots; how many each rank has; and how many it lends here."""
        geometry, rank = self.window.geometry, self.window.rank
        own = geometry.own_experts(rank)
        table = plan.experts_to_copy.tolist()
        by_rank = [[expert - own.start for expert in slots if expert in own] for slots in table]
        received = [sum(expert in geometry.own_experts(home) for expert in table[rank]) for home in range(plan.R)]
        return [expert for experts in by_rank for expert in experts], [len(experts) for experts in by_rank], received


def _as_bytes(parts: Tensor) -> Tensor:
    return parts.view(len(parts), parts.shape[1:].numel()).view(torch.uint8)
