"""What `moonep.buffer` offers: tensors that all ranks map, for the pools of prefetch_weight and reduce_grad."""

import math
import warnings
from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from tercet.ep import _native, _sharing
from tercet.ep._geometry import whole_number
from tercet.ep._group import Group

__all__ = ["create_nvl_dist_tensor", "get_vmm_granularity", "local_first_chunk_index", "pad_dim0_for_alignment"]

_ENOUGH = "which is all that a prefetch buffer or a reduce buffer needs"


def get_vmm_granularity(*, device: torch.device | str | None = None) -> int:
    """The bytes that a rank's chunk must be a multiple of. A GPU's also suit the CPU."""
    return _sharing.granularity(_native.resolve_device(device))


def pad_dim0_for_alignment(
    chunk_shape: Sequence[int], dtype: torch.dtype, *, device: torch.device | str | None = None
) -> int:
    """The least first dimension, no smaller than the given one, that makes the chunk a multiple of the granularity."""
    first, *rest = _sizes(chunk_shape)
    unit = get_vmm_granularity(device=device)
    step = unit // math.gcd(unit, math.prod(rest) * dtype.itemsize)
    return -(-first // step) * step


def local_first_chunk_index(owner_rank: int, local_rank: int, world_size: int) -> int:
    return (owner_rank - local_rank) % world_size


def create_nvl_dist_tensor(
    chunk_shape: Sequence[int],
    dtype: torch.dtype,
    local_rank: int,
    world_size: int,
    group: dist.ProcessGroup | None = None,
    local_first: bool = False,
    *,
    device: torch.device | str | None = None,
    timeout: float | None = None,
) -> Tensor:
    """Collective. Zeros [world_size * chunk_shape[0], ...], of which each rank holds one chunk and can reach all."""
    ranks = Group(group, world_size, timeout)
    device = _native.resolve_device(device)
    ranks.agree(
        "create_nvl_dist_tensor()",
        chunk_shape=list(chunk_shape),
        dtype=dtype,
        world_size=world_size,
        device=device.type,
    )
    for rank, claimed in enumerate(ranks.gather("create_nvl_dist_tensor()", [int(local_rank), int(world_size)])):
        if claimed != [rank, ranks.size]:
            raise ValueError(f"rank {rank} of {ranks.size} passed local_rank={claimed[0]} and world_size={claimed[1]}")
    first, *rest = _sizes(chunk_shape)
    if (padded := pad_dim0_for_alignment(chunk_shape, dtype, device=device)) != first:
        raise ValueError(
            f"the chunk's first dimension must be padded from {first} to {padded}: see pad_dim0_for_alignment"
        )
    size = first * math.prod(rest) * dtype.itemsize
    if size >= 2**56:
        raise ValueError(f"a chunk of {size} bytes is more than any machine can map")
    nodes = _sharing.find_nodes(ranks)
    try:
        memory = _sharing.share(ranks, size, device, nodes, local_first=local_first)
        if nodes:
            warnings.warn(f"only this node's chunks are real, {_ENOUGH}", stacklevel=2)
    except _sharing.CannotShareError as error:
        warnings.warn(f"only this rank's chunk is real, {_ENOUGH}: {error}", stacklevel=2)
        memory = _sharing.stand_in(ranks, size, device, local_first=local_first)
    return memory.view(dtype).view(ranks.size * first, *rest)


def _sizes(chunk_shape: Sequence[int]) -> list[int]:
    if len(chunk_shape) == 0:
        raise ValueError("chunk_shape must have at least one dimension")
    return [whole_number("each size in chunk_shape", size, most=2**56) for size in chunk_shape]
