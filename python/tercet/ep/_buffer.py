"""MoonEP's Buffer, as an adapter over a channel."""

import functools
import sys
import warnings
from collections.abc import Callable, Collection, Sequence
from typing import Any, ParamSpec, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from tercet.ep import _checks, _native, _plan, _sharing
from tercet.ep._channel import Channel
from tercet.ep._connect import connect, transport_choice
from tercet.ep._errors import CommunicationError
from tercet.ep._geometry import Geometry, real_number, whole_number
from tercet.ep._group import Group
from tercet.ep._ordering import Event, HostEvent
from tercet.ep._plan import MoonEPCommPlan
from tercet.ep._rows import Rows
from tercet.ep._transport import Parts
from tercet.ep._window import alias

PROJECTIONS = ("gate", "up", "down")
_BACKGROUND_MULTIPROCESSORS = 32
_B_POSITION = 7
_Arguments = ParamSpec("_Arguments")
_Given = TypeVar("_Given", Tensor, Tensor | None)


def _pointing_to_b(method: Callable[_Arguments, Event | None]) -> Callable[_Arguments, Event | None]:
    """MoonEP's older interface has B as an option, so a call can be the first sign of it."""

    @functools.wraps(method)
    def checked(*arguments: _Arguments.args, **keywords: _Arguments.kwargs) -> Event | None:
        if older := [name for name in keywords if name.startswith("full_")]:
            raise TypeError(f"{older[0]} is of MoonEP's older interface: pass B, or B=None, to Buffer to select it")
        return method(*arguments, **keywords)

    return checked


class Buffer:
    """Moves tokens to their experts and back, so that every rank computes the same number. See docs/ep.md.

    Each rank holds at most S tokens of width H, and each token names K of E experts. Constructing it is collective, and
    so is every call: all ranks make the same calls in the same order. Passing B selects MoonEP's older interface.
    """

    def __new__(cls, *arguments: Any, **keywords: Any) -> "Buffer":
        if cls is Buffer and _passes_b(arguments, keywords):
            from tercet.ep._older_buffer import OlderBuffer  # which needs this class

            return super().__new__(OlderBuffer)
        return super().__new__(cls)

    def __init__(
        self,
        S: int,
        H: int,
        K: int,
        E: int,
        num_ep_ranks: int,
        num_sms: int | None = None,
        token_padding: int = 128,
        group: dist.ProcessGroup | None = None,
        comm_stream_priority: int = -1,
        enable_pdl: bool = True,
        explicitly_destroy: bool = False,
        *,
        tolerance: float = 0.0,
        timeout: float | None = None,
        device: torch.device | str | int | None = None,
        dtype: torch.dtype = torch.bfloat16,
        transport: str | None = None,
    ) -> None:
        self._channel: Channel | None = None
        if isinstance(group, int):
            raise TypeError(f"group must be a process group that this rank is in, not {group}")
        self._group = Group(group, num_ep_ranks, timeout)
        self._transport_choice = transport_choice(transport)
        self._may_move = device is None
        device = _native.resolve_device(device)
        # Agreement comes first: a rank that stopped at its own bad size would leave the others to time out.
        sizes = {"S": S, "H": H, "K": K, "E": E, "num_ep_ranks": num_ep_ranks, "token_padding": token_padding}
        self._group.agree(
            "Buffer()",
            **sizes,
            tolerance=real_number("tolerance", tolerance),
            dtype=dtype,
            device=device.type,
            transport=self._transport_choice,
        )
        S, H, K, E, ranks, padding = (whole_number(name, size) for name, size in sizes.items())
        if ranks != self._group.size:
            raise ValueError(f"num_ep_ranks is {ranks}, but the group has {self._group.size} ranks")
        self._geometry = Geometry.of(ranks=ranks, experts=E, tokens=S, top_k=K, padding=padding, tolerance=tolerance)
        self._num_sms = None if num_sms is None else whole_number("num_sms", num_sms)
        self._stream_priority = comm_stream_priority
        self._explicitly_destroy = explicitly_destroy
        self._connect(H, dtype, device)

    __new__.__wrapped__ = __init__  # type: ignore[attr-defined]  # for inspect.signature

    def __del__(self) -> None:
        channel = getattr(self, "_channel", None)
        if channel is None or sys.is_finalizing():
            return
        if self._explicitly_destroy:
            warnings.warn("a Buffer with explicitly_destroy=True was not destroyed", ResourceWarning, stacklevel=1)
        channel.order.finish()  # the side stream may still use memory that is about to be freed

    @property
    def destroyed(self) -> bool:
        return self._channel is None

    @property
    def transport(self) -> str:
        """The one in use: "peer" (GPU memory), "shared" (CPU memory), "nodes" or "distributed"."""
        return self._live().transport.name

    @property
    def hidden_nvsh_buffer_view(self) -> Tensor:
        return alias(self._live().window.rows)

    @property
    def router_weight_buffer_view(self) -> Tensor:
        return alias(self._live().window.weights)

    def check(self) -> None:
        """Waits for every call so far, and raises the first thing that went wrong."""
        channel = self._live()
        channel.order.finish()
        channel.check()

    def destroy(self) -> None:
        """Waits for this rank's calls, and tells the peers that it has left. Views keep their memory alive."""
        channel, self._channel = self._channel, None
        if channel is None:
            return
        channel.leave()
        if channel.has_unreported_error:
            try:
                channel.check()
            except (CommunicationError, ValueError) as error:
                warnings.warn(f"a Buffer was destroyed with an error pending: {error}", RuntimeWarning, stacklevel=2)

    def dispatch(
        self,
        hidden_sh: Tensor | tuple[Tensor, Tensor],
        route_weights_sk: Tensor | None = None,
        topk_experts_sk: Tensor | None = None,
        tokens_per_expert: Tensor | None = None,
        plan: MoonEPCommPlan | None = None,
        async_finish: bool = False,
        *,
        inter_rank_sync: bool = True,
        zero_copy: bool = False,
        router_weights_zero_copy: bool = False,
    ) -> tuple[Any, ...]:
        """Returns (rows [NvS, H], their weights or None, cu_seqlens, plan), and an event after them if asynchronous.

        Given a plan it sends the same way again, and cu_seqlens is None. Tokens of FP8 are a pair, values and scales,
        and so are their rows."""
        self._follow(hidden_sh[0] if isinstance(hidden_sh, tuple | list) and hidden_sh else hidden_sh)
        channel = self._live()
        window, g, row = channel.window, channel.geometry, channel.row
        with channel.admitting():
            hidden, scales = _checks.tokens(row, hidden_sh)
            _checks.token_count(window, len(hidden), "S", g.tokens)
            pairs = (len(hidden), g.top_k)
            weights = ids = ends = weights_out = None
            if route_weights_sk is not None:
                weights = _checks.tensor("route_weights_sk", route_weights_sk, pairs, [torch.float32], row.device)
                weights = _checks.readable(weights)
                weights_out = alias(window.weights) if router_weights_zero_copy else torch.empty_like(window.weights)
            if plan is None:
                ids = _checks.readable(
                    _checks.tensor("topk_experts_sk", topk_experts_sk, pairs, [torch.int32], row.device)
                )
                if tokens_per_expert is not None:  # the ids are counted anew, so a wrong histogram does no harm
                    _checks.tensor("tokens_per_expert", tokens_per_expert, (g.experts,), [torch.int32], row.device)
                plan = channel.planner.blank_plan(window, len(hidden))
                ends = torch.empty_like(plan._segment_ends)
            elif _plan.tokens_of(self._checked(plan)) != len(hidden):
                raise ValueError(f"hidden_sh has {len(hidden)} tokens, but the plan is for {_plan.tokens_of(plan)}")
            given = Rows(_apart(hidden, window.rows), _apart(weights, window.weights), _apart(scales, window.rows))
            result_like = alias if zero_copy else torch.empty_like
            if scales is None:
                results = Rows(result_like(window.rows), weights_out)
            else:
                results = Rows(result_like(window.fp8_rows[0]), weights_out, result_like(window.fp8_rows[1]))

        def work() -> None:
            channel.dispatch(plan, ids, given, results)
            if ends is not None:
                ends.copy_(plan._segment_ends)

        event = self._run(work, async_finish, plan, (*given, *results, ids, ends))
        rows = results.values if scales is None else (results.values.view(torch.float8_e4m3fn), results.scales)
        return (rows, weights_out, ends, plan, event) if async_finish else (rows, weights_out, ends, plan)

    def combine(
        self,
        plan: MoonEPCommPlan | None = None,
        hidden_nvsh: Tensor | None = None,
        route_weights_nvs: Tensor | None = None,
        async_finish: bool = False,
        inter_rank_sync: bool = True,
        *,
        zero_copy: bool = False,
        router_weights_zero_copy: bool = False,
    ) -> tuple[Tensor, Tensor | None, Event | None]:
        """Returns (the unweighted sum of each token's rows, the weights in [S, K] order or None, an event or None)."""
        channel = self._live()
        window, row = channel.window, channel.row
        with channel.admitting():
            plan = self._checked(plan)
            rows = _row_input("hidden_nvsh", hidden_nvsh, window.rows, zero_copy)
            hidden = rows.new_empty(_plan.tokens_of(plan), row.width)
            weights = weights_out = None
            if route_weights_nvs is not None:
                weights = _row_input("route_weights_nvs", route_weights_nvs, window.weights, router_weights_zero_copy)
                weights_out = weights.new_empty(len(hidden), plan.K)
        work = functools.partial(channel.combine, plan, (rows, weights), (hidden, weights_out))
        return hidden, weights_out, self._run(work, async_finish, plan, (rows, weights, hidden, weights_out))

    @_pointing_to_b
    def prefetch_weight(
        self,
        plan: MoonEPCommPlan | None = None,
        async_finish: bool = False,
        *,
        local_gate_weight: Tensor | None = None,
        local_up_weight: Tensor | None = None,
        local_down_weight: Tensor | None = None,
        gate_prefetch_buffer: Tensor | None = None,
        up_prefetch_buffer: Tensor | None = None,
        down_prefetch_buffer: Tensor | None = None,
        local_gate_scale: Tensor | None = None,
        local_up_scale: Tensor | None = None,
        local_down_scale: Tensor | None = None,
        gate_scale_prefetch_buffer: Tensor | None = None,
        up_scale_prefetch_buffer: Tensor | None = None,
        down_scale_prefetch_buffer: Tensor | None = None,
    ) -> Event | None:
        """Fills the slots that the plan uses. Any of the six pairs may be left out, and each may be of any type."""
        given = locals()
        names = [(f"local_{x}_weight", f"{x}_prefetch_buffer") for x in PROJECTIONS]
        names += [(f"local_{x}_scale", f"{x}_scale_prefetch_buffer") for x in PROJECTIONS]
        return self._move_parts(Channel.lend_experts, plan, async_finish, names, given, None)

    @_pointing_to_b
    def reduce_grad(
        self,
        plan: MoonEPCommPlan | None = None,
        async_finish: bool = False,
        *,
        local_gate_grad: Tensor | None = None,
        local_up_grad: Tensor | None = None,
        local_down_grad: Tensor | None = None,
        gate_reduce_buffer: Tensor | None = None,
        up_reduce_buffer: Tensor | None = None,
        down_reduce_buffer: Tensor | None = None,
    ) -> Event | None:
        """Adds the copies' gradients to their experts' own, and zeroes the used slots. Any pair may be left out."""
        given = locals()
        names = [(f"local_{x}_grad", f"{x}_reduce_buffer") for x in PROJECTIONS]
        return self._move_parts(self._reduce, plan, async_finish, names, given, _native.ELEMENTS)

    def _reduce(
        self, channel: Channel, plan: MoonEPCommPlan, parts: Sequence[Parts], *, pools_are_shared: bool
    ) -> None:
        channel.collect_gradients(plan, parts, pools_are_shared=pools_are_shared)
        channel.clear_slots(plan, parts)

    def _checked(self, plan: object) -> MoonEPCommPlan:
        channel = self._live()
        return _checks.plan(channel.window, plan, channel.planner.slots_and_segments(channel.geometry))

    def _parts(
        self, names: tuple[str, str], given: tuple[object, object], dtypes: Collection[torch.dtype] | None
    ) -> Parts:
        return _checks.parts(self._live().window, names, given, dtypes)

    def _connect(self, width: int, dtype: torch.dtype, device: torch.device) -> None:
        transport = connect(
            self._group, self._geometry, _checks.row_format(width, dtype, device), self._transport_choice
        )
        self._channel = Channel(self._group, transport, self._stream_priority)

    def _follow(self, first_tokens: object) -> None:
        """MoonEP's constructor names no device, so even beside a GPU the first tokens may choose the CPU."""
        may_move, self._may_move = self._may_move, False
        row = self._live().row
        if may_move and isinstance(first_tokens, Tensor) and first_tokens.is_cpu and row.device.type != "cpu":
            self._connect(row.width, row.dtype, first_tokens.device)

    def _live(self) -> Channel:
        if self._channel is None:
            raise RuntimeError("this Buffer has been destroyed")
        return self._channel

    def _move_parts(
        self,
        move: Callable[..., None],
        plan: MoonEPCommPlan | None,
        async_finish: bool,
        names: Sequence[tuple[str, str]],
        given: dict[str, object],
        dtypes: Collection[torch.dtype] | None,
    ) -> Event | None:
        channel = self._live()
        with channel.admitting():
            plan = self._checked(plan)
            used = [(own, pool) for own, pool in names if given[own] is not None or given[pool] is not None] or names[
                :1
            ]
            parts = [self._parts(pair, (given[pair[0]], given[pair[1]]), dtypes) for pair in used]
        shared = all(_sharing.is_shared(pool, self._group) for _, pool, _ in parts)
        if channel.maps_memory and not shared:
            message = "tercet.ep moves experts through torch.distributed, as a pool is not from create_nvl_dist_tensor"
            warnings.warn(message, stacklevel=3)
        work = functools.partial(move, channel, plan, parts, pools_are_shared=shared)
        return self._run(
            work, async_finish, plan, [x for part in parts for x in (part.own, part.pool)], uses_group=not shared
        )

    def _run(
        self,
        work: Callable[[], None],
        async_finish: bool,
        plan: MoonEPCommPlan,
        tensors: Sequence[Tensor | None],
        *,
        uses_group: bool = False,
    ) -> Event | None:
        channel = self._live()
        # A call that the caller waits for has nothing to leave room for.
        channel.multiprocessors = self._num_sms or (_BACKGROUND_MULTIPROCESSORS if async_finish else 0)
        # Another thread's collectives would race with the caller's own.
        if async_finish and (
            channel.row.device.type == "cuda" or not (channel.transport.uses_collectives or uses_group)
        ):
            return channel.order.start(work, (*tensors, *vars(plan).values()))
        channel.order.run(work)
        return HostEvent() if async_finish else None


def _passes_b(arguments: Sequence[object], keywords: Collection[str]) -> bool:
    """B comes eighth, where the newer interface has the group. If that is None, what follows tells which it is."""
    if "B" in keywords or len(arguments) <= _B_POSITION:
        return "B" in keywords
    given, *later = arguments[_B_POSITION:]
    if given is None:
        return "group" in keywords or (bool(later) and not isinstance(later[0], int))
    return hasattr(given, "__index__") and given != dist.GroupMember.NON_GROUP_MEMBER


def _apart(x: _Given, part: Tensor) -> _Given:
    """A copy if it lies in that part of the window, where peers would overwrite it while it is being sent."""
    if x is not None and x.data_ptr() < part.data_ptr() + part.nbytes and part.data_ptr() < x.data_ptr() + x.nbytes:
        return x.clone()
    return x


def _row_input(name: str, given: object, own: Tensor, is_zero_copy: bool) -> Tensor:
    x = _checks.readable(_checks.tensor(name, given, own.shape, [own.dtype], own.device))
    if is_zero_copy and x.data_ptr() != own.data_ptr():
        raise ValueError(f"for a zero-copy combine, {name} must be the Buffer's own view")
    return x
