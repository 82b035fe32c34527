"""The exchange for a few tokens between GPUs that map each other's memory: see ep/cuda/inboxes.h."""

import itertools
from collections.abc import Callable

import torch
from torch import Tensor

from tercet.ep import _native, _rows
from tercet.ep._channel import Channel
from tercet.ep._native import address
from tercet.ep._plan import MoonEPCommPlan
from tercet.ep._protocol import Call
from tercet.ep._transport import Step
from tercet.ep._window import aligned


class Inboxes:
    def __init__(self, channel: Channel, allocate: Callable[[int], Tensor]) -> None:
        """It uses the channel's barrier, and its window for the rows. `allocate` gives bytes [ranks, that many]."""
        self._channel, g = channel, channel.geometry
        places, word = g.ranks * g.tokens, torch.int32.itemsize
        sizes = (g.ranks * word, *[places * g.top_k * word] * 2, *[places * channel.row.bytes] * 2)
        *starts, size = itertools.accumulate(map(aligned, sizes), initial=0)
        self._memory = memory = allocate(size)
        self._answers = address(memory[channel.window.rank]) + starts[-1], g.tokens * channel.row.bytes
        self._private = torch.empty(places * g.top_k + g.homed + 1, dtype=torch.int32, device=channel.row.device)
        self._arguments = (
            *(*channel.window.member, g.tokens, channel.row.bytes),
            *(number for start in starts for number in (address(memory) + start, memory.stride(0))),
            *map(address, self._private.tensor_split([places * g.top_k])),
        )

    def dispatch(
        self, plan: MoonEPCommPlan, ids: Tensor, given: tuple[Tensor, Tensor], tables: tuple[Tensor, Tensor], name: int
    ) -> None:
        """Into the window. Of the plan it fills in only the destinations and the segments. The ranks must agree on
        the `name` of the `tables`."""
        window, (hidden, weights), (routes, seen) = self._channel.window, given, tables
        start = self._start(plan)
        _native.library().post_tokens(
            *start, len(hidden), len(routes), *map(address, (ids, weights, hidden, routes, seen, plan.dst))
        )
        self._channel.transport.meet(self._step(Call.dispatch, plan, name))
        _native.library().open_inbox(*start, address(window.rows), address(window.weights), window.report_address)

    def combine(self, plan: MoonEPCommPlan, result: Tensor) -> None:
        window, step = self._channel.window, self._step(Call.combine, plan)
        _native.library().answer_tokens(*self._start(plan), address(window.rows))
        self._channel.transport.meet(step)
        _rows.gather_from(window, step, plan.dst, (*self._answers, 0, 0), result, None)

    def _start(self, plan: MoonEPCommPlan) -> tuple[int, ...]:
        return *_native.launch(self._channel.row.device), *self._arguments, address(plan._segment_ends)

    @staticmethod
    def _step(call: Call, plan: MoonEPCommPlan, *names: int) -> Step:
        return Step(call.tag("inboxes", *names), plan, is_planning=True)  # so that the barrier reads no stamp
