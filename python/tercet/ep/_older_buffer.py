"""MoonEP's older interface, in which one tensor holds all E experts and then B slots."""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn import functional

from tercet.ep import _checks, _native, _sharing
from tercet.ep._buffer import PROJECTIONS, Buffer
from tercet.ep._channel import Channel
from tercet.ep._geometry import whole_number
from tercet.ep._native import address
from tercet.ep._older_planner import OlderPlanner
from tercet.ep._ordering import Event
from tercet.ep._plan import MoonEPCommPlan
from tercet.ep._transport import Parts

_MOST_SLOTS = 4096


class OlderBuffer(Buffer):
    """What `Buffer(..., B=...)` makes."""

    def __init__(
        self,
        S: int,
        H: int,
        K: int,
        E: int,
        num_ep_ranks: int,
        num_sms: int | None = None,
        token_padding: int = 128,
        B: int | None = None,
        group: dist.ProcessGroup | None = None,
        *others: Any,
        **keywords: Any,
    ) -> None:
        super().__init__(S, H, K, E, num_ep_ranks, num_sms, token_padding, group, *others, **keywords)
        homed = self._geometry.homed
        self._group.agree("Buffer()", B=homed if B is None else B)
        self._slots = homed if B is None else whole_number("B", B, _MOST_SLOTS)
        self._choose_planner()
        self._ctx = {"NvS": self._geometry.rows}  # vLLM reads it

    def prefetch_weight(  # type: ignore[override]
        self,
        plan: MoonEPCommPlan | None = None,
        async_finish: bool = False,
        *,
        full_gate_weight: Tensor | None = None,
        full_up_weight: Tensor | None = None,
        full_down_weight: Tensor | None = None,
        full_gate_scale: Tensor | None = None,
        full_up_scale: Tensor | None = None,
        full_down_scale: Tensor | None = None,
    ) -> Event | None:
        """In each tensor, copies row e to row E + b if slot b has expert e. No other rank takes part."""
        given = locals()
        channel = self._live()
        plan = self._checked(plan)
        names = [f"full_{x}_{kind}" for kind in ("weight", "scale") for x in PROJECTIONS]
        tensors = [self._full(name, given[name]) for name in [n for n in names if given[n] is not None] or names[:1]]

        def work() -> None:
            if channel.row.device.type == "cpu":  # where a tensor may be strided
                copies = [pair for pair in enumerate(plan.experts_to_copy[plan._rank].tolist()) if pair[1] >= 0]
                for full, (slot, expert) in itertools.product(tensors, copies):
                    full[plan.E + slot] = full[expert]
                return
            # As one rank that owns all experts, and lends them to itself.
            table = functional.pad(plan.experts_to_copy[plan._rank], (0, plan.E), value=-1)[: plan.E]
            alone = dataclasses.replace(channel.geometry, ranks=1, experts=len(table))
            start = (
                *_native.launch(channel.row.device, channel.multiprocessors),
                *alone.arguments,
                0,
                address(channel.window.header),
            )
            for full in tensors:
                _native.library().lend_experts(
                    *start, address(table), full[0].nbytes, address(full), address(full[plan.E]), 0
                )

        return self._run(work, async_finish, plan, tensors)

    def reduce_grad(  # type: ignore[override]
        self,
        plan: MoonEPCommPlan | None = None,
        async_finish: bool = False,
        full_gate_grad: Tensor | None = None,
        full_up_grad: Tensor | None = None,
        full_down_grad: Tensor | None = None,
        gate_reduce_buffer: Tensor | None = None,
        up_reduce_buffer: Tensor | None = None,
        down_reduce_buffer: Tensor | None = None,
    ) -> Event | None:
        """Adds the reduce buffers' slots to this rank's experts' rows, and zeroes the slots that it used."""
        given = locals()
        names = [(f"full_{x}_grad", f"{x}_reduce_buffer") for x in PROJECTIONS]
        return self._move_parts(self._reduce, plan, async_finish, names, given, _native.ELEMENTS)

    def _follow(self, first_tokens: object) -> None:
        super()._follow(first_tokens)
        self._choose_planner()

    def _choose_planner(self) -> None:
        channel = self._live()
        channel.planner = OlderPlanner(channel.transport.node_starts, slots=self._slots)

    def _reduce(
        self, channel: Channel, plan: MoonEPCommPlan, parts: Sequence[Parts], *, pools_are_shared: bool
    ) -> None:
        table = plan.experts_to_copy[:, : self._geometry.homed].contiguous()
        super()._reduce(
            channel, dataclasses.replace(plan, experts_to_copy=table), parts, pools_are_shared=pools_are_shared
        )

    def _parts(self, names: tuple[str, str], given: tuple[object, object], dtypes: Any) -> Parts:
        g, window = self._geometry, self._live().window
        if self._slots < g.homed:
            raise ValueError(f"training needs a slot for each copy, so B must be {g.homed} or more, not {self._slots}")
        full, own = self._full(names[0], given[0]), g.own_experts(window.rank)
        pool = _checks.tensor(names[1], given[1], (g.ranks, self._slots, *full.shape[1:]), None, full.device)
        return super()._parts(names, (full[own.start : own.stop], pool[:, : g.homed]), dtypes)

    def _full(self, name: str, given: object) -> Tensor:
        trailing = given.shape[1:] if isinstance(given, torch.Tensor) else ()
        shape = (self._geometry.experts + self._slots, *trailing)
        full = _checks.tensor(name, given, shape, None, self._live().row.device)
        if _sharing.is_partial(full):
            raise ValueError(
                f"{name} is from create_nvl_dist_tensor, which could not map every rank's experts; pass a tensor "
                "that holds them all, or use the interface without B"
            )
        if full.is_cuda and not full.is_contiguous():
            raise ValueError(f"{name} must be contiguous")
        return full.detach()
