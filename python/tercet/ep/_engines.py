"""Finds a layer its engine: the one that an earlier layer of the same shape made, or a new one."""

import dataclasses
import warnings
import weakref

import torch
from torch import Tensor

from tercet.ep import _sharing
from tercet.ep._arithmetic import HOPPER_PADDING, has_hopper_kernels
from tercet.ep._channel import Channel
from tercet.ep._connect import connect
from tercet.ep._engine import Engine
from tercet.ep._geometry import Geometry
from tercet.ep._group import Group
from tercet.ep._window import RowFormat

_ENGINES: "weakref.WeakValueDictionary[object, Engine]" = weakref.WeakValueDictionary()


@dataclasses.dataclass(frozen=True)
class LayerShape:
    hidden_size: int
    inner_size: int
    num_experts: int
    top_k: int
    max_tokens: int
    tolerance: float
    transport: str


@torch.inference_mode(False)
def find_engine(group: Group, shape: LayerShape, row: RowFormat) -> Engine:
    """Collective."""
    key = (group.process_group if group.size > 1 else None, group.timeout, shape, row)
    engine = _ENGINES.get(key)
    # Ranks collect their garbage at different times, so one may still have an engine that another has lost.
    if not all(group.gather("sharing slots", engine is not None and not engine.channel.is_broken)) or engine is None:
        engine = _ENGINES[key] = _new_engine(group, shape, row)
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


def _new_engine(group: Group, shape: LayerShape, row: RowFormat) -> Engine:
    if row.device.type == "cuda" and not has_hopper_kernels(row, shape.inner_size):
        warnings.warn(
            "tercet.ep.MoE multiplies one expert at a time, and waits for the GPU to learn their sizes: its grouped "
            "product needs bfloat16, widths that are multiples of 8, and compute capability 9.0",
            stacklevel=2,
        )
    channel = Channel(group, connect(group, layer_geometry(group.size, shape, row), row, shape.transport))

    def allocate(size: int) -> Tensor:
        if channel.maps_memory:
            return _sharing.share(group, size, row.device, channel.transport.node_starts)
        return torch.empty(size, dtype=torch.uint8, device=row.device).expand(group.size, size)

    return Engine(channel, shape.inner_size, allocate if group.size > 1 else None)
