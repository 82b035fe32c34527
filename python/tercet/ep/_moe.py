"""The layer."""

import contextlib
import dataclasses
import math
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch._compile import _disable_dynamo
from torch.autograd.function import once_differentiable
from torch.nn import functional

from tercet.ep import _checks, _native, _plan, _shards
from tercet.ep._arithmetic import ACTIVATIONS
from tercet.ep._connect import transport_choice
from tercet.ep._decoder import Decoder
from tercet.ep._decoding import Decoding
from tercet.ep._engine import Engine, Experts, Manner, Saved
from tercet.ep._engines import LayerShape, find_decoder, find_engine
from tercet.ep._geometry import Geometry, real_number, whole_number
from tercet.ep._group import Group
from tercet.ep._keeping import CHANGED, Keeping
from tercet.ep._overlap import choose_schedule
from tercet.ep._planner import capacity_for, whole_shares

_LEAST_CAPACITY = 256  # tokens
_MOST_MULTIPROCESSORS = 64  # about half of an H100's
_SHARDED = ("gate_up", "down")


class MoE(nn.Module):
    """Gated feed-forward experts, shared out among a group's ranks and balanced at every call. See docs/ep.md.

    Every rank of the group must call it, and its backward pass, even with no tokens. `gate_up` and `down` hold the
    experts in `own_experts`. Their gradients cover all ranks' tokens; the router's cover this rank's.
    """

    _shares: tuple[int, ...] = ()
    _overlap = True
    _num_sms: int | None = None
    _decoding: Decoding | None = None
    _latest_decoder: Decoder | None = None  # outlives its LowLatency, for check() and for the next one

    def __init__(
        self,
        hidden_size: int,
        inner_size: int,
        num_experts: int,
        top_k: int,
        max_tokens: int | None = None,
        *,
        group: dist.ProcessGroup | None = None,
        num_ep_ranks: int | None = None,
        activation: str = "swiglu",
        router: bool = True,
        tolerance: float = 0.0,
        timeout: float | None = None,
        transport: str | None = None,
        overlap: bool = True,
        num_sms: int | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self._group = Group(group, num_ep_ranks, timeout)
        if num_ep_ranks not in (None, self._group.size):
            raise ValueError(f"num_ep_ranks is {num_ep_ranks}, but the group has {self._group.size} ranks")
        if max_tokens is None and self._group.size > 1:
            raise ValueError("with several ranks, max_tokens must say how many tokens a rank may hold")
        if activation not in ACTIVATIONS:
            raise ValueError(f"activation must be one of {', '.join(ACTIVATIONS)}, not {activation!r}")
        self._shape = shape = LayerShape(
            whole_number("hidden_size", hidden_size),
            whole_number("inner_size", inner_size),
            whole_number("num_experts", num_experts),
            whole_number("top_k", top_k),
            0 if max_tokens is None else whole_number("max_tokens", max_tokens),
            real_number("tolerance", tolerance),
            transport_choice(transport),
        )
        if router and top_k > num_experts:
            raise ValueError(f"the router cannot choose {top_k} of {num_experts} experts")
        self.activation = activation
        if not isinstance(overlap, bool):
            raise TypeError(f"overlap must be True or False, not {overlap!r}")
        if num_sms is not None and not overlap:
            raise ValueError("num_sms is what overlapped communication may take, so it needs overlap=True")
        self._overlap = overlap
        self._num_sms = None if num_sms is None else whole_number("num_sms", num_sms, _MOST_MULTIPROCESSORS)
        self.own_experts = Geometry.of(
            ranks=self._group.size,
            experts=shape.num_experts,
            tokens=shape.max_tokens,
            top_k=shape.top_k,
            padding=1,
            tolerance=tolerance,
        ).own_experts(self._group.rank)
        count = len(self.own_experts)
        self.router = nn.Linear(hidden_size, num_experts, bias=False, device=device, dtype=dtype) if router else None
        self.gate_up = nn.Parameter(torch.empty(count, 2 * inner_size, hidden_size, device=device, dtype=dtype))
        self.down = nn.Parameter(torch.empty(count, hidden_size, inner_size, device=device, dtype=dtype))
        self._engines: dict[tuple[torch.device, torch.dtype, int], Engine] = {}
        self._decoders: weakref.WeakSet[Decoder] = weakref.WeakSet()
        self._keeping = Keeping()
        self.reset_parameters()
        if self._group.size > 1:
            # DDP reads this of the outermost module only, and spells its names in both ways.
            self._ddp_params_and_buffers_to_ignore = [dot + name for name in _SHARDED for dot in ("", ".")]

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """As nn.Linear's. An expert depends on the seed and on its own number, and not on the number of ranks."""
        if self.gate_up.is_meta:
            return
        seed = int(torch.randint(2**31, (), device="cpu"))
        generator = torch.Generator(self.gate_up.device)
        for index, expert in enumerate(self.own_experts):
            generator.manual_seed(seed + expert)
            for matrix in (self.gate_up[index], self.down[index]):
                bound = 1 / math.sqrt(matrix.shape[1])
                matrix.uniform_(-bound, bound, generator=generator)

    def extra_repr(self) -> str:
        shape = self._shape
        sizes = f"{shape.hidden_size}, {shape.inner_size}, num_experts={shape.num_experts}, top_k={shape.top_k}"
        return f"{sizes}, own_experts={self.own_experts}, activation={self.activation}"

    def __getstate__(self) -> dict[str, Any]:
        passing = ("_keeping", "_decoding", "_decoders", "_latest_decoder")
        return {name: value for name, value in super().__getstate__().items() if name not in passing} | {"_engines": {}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state | {"_keeping": Keeping(), "_decoders": weakref.WeakSet()})

    @property
    def shares(self) -> tuple[float, ...]:
        """The fraction of all pairs that each rank computes. Set it to the same numbers on every rank, or to None."""
        shares = self._shares or (1,) * self._group.size
        return tuple(share / sum(shares) for share in shares)

    @shares.setter
    def shares(self, given: Sequence[float] | None) -> None:
        self._shares = whole_shares(given, self._group.size)

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        """As DTensors, or distributed checkpoints would take each rank's experts for replicas, and keep one rank's."""
        super()._save_to_state_dict(destination, prefix, keep_vars)
        for key in (prefix + name for name in _SHARDED):
            if self._group.size > 1 and type(destination.get(key)) is Tensor:
                destination[key] = _shards.as_shard(destination[key], self._shape.num_experts, self._group)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *others: Any) -> None:
        for name in _SHARDED:
            if self._group.size > 1 and prefix + name in state_dict and type(getattr(self, name)) is nn.Parameter:
                state_dict[prefix + name] = _shards.own_part(
                    state_dict[prefix + name], self._shape.num_experts, self.own_experts, self._group
                )
        super()._load_from_state_dict(state_dict, prefix, *others)

    def route(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Each token's `top_k` experts by sigmoid score, and weights that add up to 1. It works in float32."""
        if self.router is None:
            raise ValueError("this layer has no router, so it needs expert_ids and route_weights")
        with torch.autocast(x.device.type, enabled=False):
            logits, ids = functional.linear(x.float(), self.router.weight.float()).topk(self._shape.top_k)
            return ids, functional.logsigmoid(logits).softmax(-1)

    def forward(self, x: Tensor, expert_ids: Tensor | None = None, route_weights: Tensor | None = None) -> Tensor:
        """x is [..., hidden_size]. The routing, if it is given, is [..., top_k], and an id of -1 is no expert."""
        run = _run_uncompiled if torch.compiler.is_compiling() else MoE._run
        return run(self, x, expert_ids, route_weights)

    def check(self) -> None:
        """Waits for every call so far, and raises the first thing that went wrong."""
        for channel in [engine.channel for engine in self._engines.values()] + [x.channel for x in self._decoders]:
            channel.order.finish()
            channel.check()

    def _run(self, x: Tensor, ids: Tensor | None, weights: Tensor | None) -> Tensor:
        shape, device = self._shape, self.gate_up.device
        casts = device.type != "meta" and torch.is_autocast_enabled(device.type)
        dtype = torch.get_autocast_dtype(device.type) if casts else self.gate_up.dtype
        leading = x.shape[:-1] if isinstance(x, Tensor) else torch.Size()
        if decoding := self._decoding:
            typed = decoding.typed_as(dtype, device, lambda: self._find_decoder(decoding, dtype))
            channel = typed.decoder.channel
            with typed.decoder.lock, channel.admitting():
                _checks.token_count(channel.window, leading.numel(), "LowLatency's max_tokens", decoding.max_tokens)
                tensors = self._checked(x, ids, weights, dtype, casts)
                typed.admit(tensors, (self.gate_up, self.down))
            return typed.forward(self.activation, *tensors).view(x.shape)

        engine = self._engine_for(dtype, leading.numel())
        schedule = choose_schedule(engine.channel, shape.inner_size, self._num_sms) if self._overlap else None
        manner = Manner(self.activation, self._shares, self._keeping.copies_for(engine), schedule)
        with engine.lock, engine.channel.admitting():
            _checks.token_count(
                engine.channel.window, leading.numel(), "max_tokens", shape.max_tokens or leading.numel()
            )
            tensors = self._checked(x, ids, weights, dtype, casts)
            self._keeping.check_unchanged((self.gate_up, self.down))
        keep = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)
        result: Tensor = _Experts.apply(engine, manner, keep, *tensors)
        # FSDP loses its backward hook if an output that counts as a view is then changed in place.
        output: Tensor = torch.ops.aten._unsafe_view(result, x.shape)
        return output

    def _checked(
        self, x: Tensor, ids: Tensor | None, weights: Tensor | None, dtype: torch.dtype, casts: bool
    ) -> tuple[Tensor, ...]:
        """The ids, the tokens, the route weights and the experts, as an engine takes them."""
        shape, device = self._shape, self.gate_up.device
        leading = x.shape[:-1] if isinstance(x, Tensor) else torch.Size()
        _checks.tensor("x", x, (*leading, shape.hidden_size), None if casts else [dtype], device)
        if ids is None and weights is None:
            ids, weights = self.route(x)
        ids = _checks.tensor("expert_ids", ids, (*leading, shape.top_k), [torch.int32, torch.int64], device)
        weights = _checks.tensor("route_weights", weights, ids.shape, None, device)
        if ids.dtype == torch.int64:  # wrapping could turn a bad id into a good one
            ids = ids.clamp(-(2**31), 2**31 - 1).int()
        count, width, inner = len(self.own_experts), shape.hidden_size, shape.inner_size
        return (
            ids.reshape(-1, shape.top_k),
            x.to(dtype).reshape(-1, width),
            weights.float().reshape(-1, shape.top_k),
            _checks.tensor("gate_up", self.gate_up, (count, 2 * inner, width), None, device).to(dtype),
            _checks.tensor("down", self.down, (count, width, inner), None, device).to(dtype),
        )

    def _find_decoder(self, decoding: Decoding, dtype: torch.dtype) -> Decoder:
        """Collective."""
        shape, device = dataclasses.replace(self._shape, max_tokens=decoding.max_tokens), self.gate_up.device
        settings = {"activation": self.activation, "dtype": dtype, "device": device.type, "slots": decoding.slots}
        self._group.agree("LowLatency's first call", **dataclasses.asdict(shape), **settings, period=decoding.period)
        row = _checks.row_format(shape.hidden_size, dtype, _native.resolve_device(device))
        self._latest_decoder = decoder = find_decoder(self._group, shape, row, decoding.slots)
        self._decoders.add(decoder)
        return decoder

    def _engine_for(self, dtype: torch.dtype, tokens: int) -> Engine:
        # Alone and with no limit, capacities double. The smaller engines stay, since a CUDA graph may use them.
        most = self._shape.max_tokens or max(_LEAST_CAPACITY, 1 << (tokens - 1).bit_length())
        capacity = capacity_for(most, self._shares)
        key = (self.gate_up.device, dtype, capacity)
        if key not in self._engines:
            if self._group.size > 1 and any(other != capacity for *_, other in self._engines):
                self._drop_engines(dtype)
            # If the peers have a channel already, that is where they wait to hear of a bad type.
            older = next(iter(self._engines.values()), None)
            settings = {"activation": self.activation, "dtype": dtype, "device": self.gate_up.device.type}
            settings |= {"shares": self.shares, "overlap": self._overlap, "has num_sms": self._num_sms is not None}
            if older is None:
                self._group.agree("MoE's first call", **dataclasses.asdict(self._shape), **settings)
            with older.channel.admitting() if older else contextlib.nullcontext():
                row = _checks.row_format(self._shape.hidden_size, dtype, _native.resolve_device(self.gate_up.device))
            if older is not None:
                self._group.agree("MoE's first call in a new type", **settings)
            self._engines[key] = find_engine(self._group, dataclasses.replace(self._shape, max_tokens=capacity), row)
        return self._engines[key]

    def _drop_engines(self, dtype: torch.dtype) -> None:
        """Collective. New shares need a receive buffer of another size."""
        in_use = max(self._engines.values(), key=lambda engine: engine.channel.row.dtype == dtype)
        in_use.channel.announce(self._shares)
        self._engines = {}
        self._keeping.drop_pools()


@contextlib.contextmanager
def keep_copies(model: nn.Module, slots: int = 4) -> Iterator[None]:
    """While the weights stay as they are, each MoE in `model` keeps up to `slots` copies a rank from call to call.

    Its plans then use those before they make new ones. All ranks must enter and leave at the same calls."""
    slots = whole_number("slots", slots)
    layers = [layer._keeping for layer in layers_of(model)]
    if any(layer.slots for layer in layers):
        raise RuntimeError("a layer of this model is inside keep_copies already")
    for layer in layers:
        layer.slots = slots
    try:
        yield
    finally:
        watches = [layer.end() for layer in layers]
    if any(watch.settle() for watch in watches):
        raise RuntimeError(CHANGED)


def layers_of(model: nn.Module) -> list[MoE]:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
    layers = [module for module in model.modules() if isinstance(module, MoE)]
    if not layers:
        raise ValueError(f"this {type(model).__name__} has no tercet.ep.MoE layer")
    return layers


# The lazy form, since importing the compiler takes a second.
_run_uncompiled = _disable_dynamo(MoE._run)


class _Experts(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, engine: Engine, manner: Manner, keep: bool, *tensors: Tensor) -> Tensor:
        ids, hidden, weights, *experts = map(_checks.readable, tensors)
        with engine.lock, torch.autocast(hidden.device.type, enabled=False):
            result, saved = engine.channel.order.run(
                lambda: engine.forward(hidden, ids, weights, Experts(*experts), manner, keep=keep)
            )
        if keep:
            ctx.engine, ctx.manner, ctx.plan = engine, manner, saved.plan
            # Activation checkpointing makes the rows anew, and with other copies held, by another plan.
            plan = _plan.memory_of(saved.plan)
            ctx.save_for_backward(plan, saved.rows, saved.weights, saved.gate_up, *tensors[-2:])
        return result

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        engine: Engine = ctx.engine
        plan, (memory, *tensors) = ctx.plan, ctx.saved_tensors
        if not engine.channel.transport.uses_collectives or memory[-1] != plan._stamp:  # which keeps its routes
            plan = _plan.blank_plan(engine.channel.window, _plan.tokens_of(plan), memory)
        with engine.lock, torch.autocast(gradient.device.type, enabled=False):
            with engine.channel.admitting():
                for name, weight in zip(_SHARDED, tensors[-2:], strict=True):
                    _checks.has_memory(name, weight)
                gradient, rows, weights, projected, *experts = map(_checks.readable, (gradient, *tensors))
            saved = Saved(plan, rows, weights, projected)
            result = engine.channel.order.run(
                lambda: engine.backward(
                    saved, gradient, Experts(*experts), ctx.manner, of_experts=any(ctx.needs_input_grad[-2:])
                )
            )
        return None, None, None, None, result.hidden, result.weights, *(result.experts or (None, None))
