"""Finds a layer its engine: the one that an earlier layer of the same shape made, or a new one."""

import dataclasses
import functools
import math
import warnings
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

from tercet.ep import _sharing
from tercet.ep._arithmetic import HOPPER_PADDING, has_hopper_kernels
from tercet.ep._channel import Channel
from tercet.ep._connect import connect
from tercet.ep._decoder import Decoder
from tercet.ep._engine import Engine
from tercet.ep._geometry import Geometry
from tercet.ep._group import Group
from tercet.ep._window import RowFormat

_MOST_EXPERTS = 4096
_ENGINES: "weakref.WeakValueDictionary[object, Any]" = weakref.WeakValueDictionary()

Shared = TypeVar("Shared", Engine, Decoder)


@dataclasses.dataclass(frozen=True)
class LayerShape:
    hidden_size: int
    inner_size: int
    num_experts: int
    top_k: int
    max_tokens: int
    tolerance: float
    transport: str


def find_engine(group: Group, shape: LayerShape, row: RowFormat) -> Engine:
    """Collective."""

    def make() -> Engine:
        channel = _new_channel(group, shape, row)
        return Engine(channel, shape.inner_size, functools.partial(_allocate, channel) if group.size > 1 else None)

    return _find(group, (shape, row), make)


def find_decoder(group: Group, shape: LayerShape, row: RowFormat, slots: int) -> Decoder:
    """Collective."""

    def make() -> Decoder:
        channel = _new_channel(group, shape_of_seats(group.size, shape, slots), row)
        return Decoder(channel, shape.num_experts, shape.inner_size, functools.partial(_allocate, channel))

    return _find(group, (shape, row, slots), make)


def shape_of_seats(ranks: int, shape: LayerShape, slots: int) -> LayerShape:
    """With an endless tolerance no plan moves a pair, and a rank has room for all of them."""
    homed = math.ceil(shape.num_experts / ranks)
    seats = homed + min(slots, homed) * (ranks > 1)
    if ranks * seats > _MOST_EXPERTS:
        raise ValueError(f"LowLatency allows {_MOST_EXPERTS} experts and slots on all ranks, not {ranks * seats}")
    return dataclasses.replace(shape, num_experts=ranks * seats, tolerance=math.inf)


@torch.inference_mode(False)
def _find(group: Group, sizes: tuple[object, ...], make: Callable[[], Shared]) -> Shared:
    key = (group.process_group if group.size > 1 else None, group.timeout, sizes)
    engine: Shared | None = _ENGINES.get(key)
    # Ranks collect their garbage at different times, so one may still have an engine that another has lost.
    if not all(group.gather("sharing slots", engine is not None and not engine.channel.is_broken)) or engine is None:
        engine = _ENGINES[key] = make()
    return engine


def layer_geometry(ranks: int, shape: LayerShape, row: RowFormat) -> Geometry:
    return Geometry.of(
        ranks=ranks,
        experts=shape.num_experts,
        tokens=shape.max_tokens,
        top_k=shape.top_k,
        padding=HOPPER_PADDING if has_hopper_kernels(row, shape.inner_size) else 1,
        tolerance=shape.tolerance,
    )


def _new_channel(group: Group, shape: LayerShape, row: RowFormat) -> Channel:
    if row.device.type == "cuda" and not has_hopper_kernels(row, shape.inner_size):
        warnings.warn(
            "tercet.ep.MoE multiplies one expert at a time, and waits for the GPU to learn their sizes: its grouped "
            "product needs bfloat16, widths that are multiples of 8, and compute capability 9.0",
            stacklevel=2,
        )
    return Channel(group, connect(group, layer_geometry(group.size, shape, row), row, shape.transport))


def _allocate(channel: Channel, size: int) -> Tensor:
    group, device = channel.group, channel.row.device
    if channel.maps_memory and group.size > 1:
        return _sharing.share(group, size, device, channel.transport.node_starts)
    return torch.empty(size, dtype=torch.uint8, device=device).expand(group.size, size)
