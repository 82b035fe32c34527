"""The memory of a rank that its peers write and read, and the planner's private memory beside it."""

import ctypes
import dataclasses
import functools
import math
from collections.abc import Callable

import torch
from torch import Tensor

from tercet.ep import _protocol
from tercet.ep._geometry import Geometry

FP8_BLOCK = 128  # values that share a scale

_ALIGNMENT = 1024  # bytes


@dataclasses.dataclass(frozen=True)
class RowFormat:
    width: int
    dtype: torch.dtype
    device: torch.device

    @property
    def bytes(self) -> int:
        return self.width * self.dtype.itemsize


class Window:
    def __init__(self, geometry: Geometry, rank: int, row: RowFormat, allocate: Callable[[int], Tensor]) -> None:
        """`allocate` gives bytes [ranks, at least that many], or [1, ...] if the peers' are out of reach."""
        self.geometry, self.rank, self.row = geometry, rank, row
        parts = (
            (torch.uint8, (geometry.header_bytes,)),
            (torch.int32, (geometry.ranks, geometry.experts + _protocol.COUNT_TRAILER)),
            (torch.int32, (geometry.rows,)),
            (torch.float32, (geometry.rows,)),
            (row.dtype, (geometry.rows, row.width)),
        )
        sizes = [math.prod(shape) * dtype.itemsize for dtype, shape in parts]
        rooms = list(map(aligned, sizes))
        memory = allocate(sum(rooms))
        is_private = len(memory) == 1
        own = memory[0 if is_private else rank]
        self.bytes = own.nbytes
        self._stride = 0 if is_private else memory.stride(0)
        self.header, self.counts, self.links, self.weights, self.rows = (
            piece[:size].view(dtype).view(shape)
            for piece, size, (dtype, shape) in zip(own[: sum(rooms)].split(rooms), sizes, parts, strict=True)
        )
        counts_at = rooms[0]
        self._all_counts = memory[:, counts_at : counts_at + sizes[1]].view(torch.int32).unflatten(1, self.counts.shape)
        if is_private:
            self.header.zero_()

        self.scratch = torch.empty(geometry.scratch_ints, dtype=torch.int32, device=row.device)
        self.pair_links = torch.empty(geometry.tokens * geometry.top_k, dtype=torch.int32, device=row.device)
        self._report_memory = torch.zeros(
            ctypes.sizeof(_protocol.Report), dtype=torch.uint8, device="cpu", pin_memory=row.device.type == "cuda"
        )
        self.report_address = self._report_memory.data_ptr()
        self.report = _protocol.Report.from_address(self.report_address)
        self.member = (*geometry.arguments, rank, self.header.data_ptr())

    @functools.cached_property
    def fp8_rows(self) -> tuple[Tensor, Tensor]:
        """Bytes [rows, width] and float32 scales, in the memory of `rows`."""
        count, width = self.rows.shape
        values, rest = self.rows.view(-1).view(torch.uint8).tensor_split([count * width])
        return values.view(count, width), rest.view(torch.float32)[: count * width // FP8_BLOCK].view(count, -1)

    def publish_counts(self, counts: Tensor) -> None:
        """Into every window that it can reach."""
        self._all_counts[:, self.rank, : len(counts)] = counts

    def peers(self, part: Tensor) -> tuple[int, int]:
        """Where rank 0's `part` is, and the bytes from each rank's to the next."""
        return part.data_ptr() - self.rank * self._stride, self._stride


def aligned(size: int) -> int:
    return -(-size // _ALIGNMENT) * _ALIGNMENT


def alias(part: Tensor) -> Tensor:
    """The same memory as a tensor of its own: to autograd, writing one part of a window must not change the others."""
    return part.new_empty(0).set_(part.untyped_storage(), int(part.storage_offset()), part.shape, part.stride())
