"""Arguments are checked here, once, because the native steps take bare addresses."""

from collections.abc import Collection, Sequence

import torch
from torch import Tensor

from tercet.ep import _native, _sharing
from tercet.ep._plan import MoonEPCommPlan
from tercet.ep._transport import Parts
from tercet.ep._window import FP8_BLOCK, RowFormat, Window

GPU_ALIGNMENT = 16  # bytes


def tensor(
    name: str, x: object, shape: Sequence[int | str], dtypes: Collection[torch.dtype] | None, device: torch.device
) -> Tensor:
    """A size that is given as a name may be anything."""
    if not isinstance(x, Tensor):
        raise TypeError(f"{name} must be a tensor, not {'None' if x is None else type(x).__name__}")
    if type(x).__torch_dispatch__ is not Tensor.__torch_dispatch__ or x.layout != torch.strided:
        raise TypeError(f"{name} must be a plain dense tensor; for a DTensor, pass to_local()")
    if dtypes is not None and x.dtype not in dtypes:
        raise TypeError(f"{name} must be {' or '.join(map(str, dtypes))}, not {x.dtype}")
    if x.device != device:
        raise ValueError(f"{name} must be on {device}, not {x.device}")
    if x.ndim != len(shape) or any(not isinstance(n, str) and n != m for n, m in zip(shape, x.shape, strict=True)):
        raise ValueError(f"{name} must be [{', '.join(map(str, shape))}], not {list(x.shape)}")
    has_memory(name, x)
    return x


def has_memory(name: str, x: Tensor) -> None:
    if not x.untyped_storage().nbytes() and x.numel():
        raise ValueError(f"{name}'s memory has been freed, as FSDP frees a parameter that it has not gathered")


def readable(x: Tensor) -> Tensor:
    """x's values as the kernels can read them: a copy only if it is strided, or misaligned on a GPU."""
    x = x.detach()
    if x.is_contiguous() and not (x.is_cuda and x.data_ptr() % GPU_ALIGNMENT):
        return x
    return x.clone(memory_format=torch.contiguous_format)


def tokens(row: RowFormat, given: object) -> tuple[Tensor, Tensor | None]:
    """A dispatch's tokens and no scales; or for FP8, their bytes and their scales."""
    if isinstance(given, Tensor) and given.dtype == torch.float8_e4m3fn:
        raise TypeError("FP8 tokens need their scales: pass hidden_sh as a tuple (values, scales)")
    if not isinstance(given, tuple | list):
        return readable(tensor("hidden_sh", given, ("S", row.width), [row.dtype], row.device)), None
    if len(given) != 2:
        raise ValueError(f"as a tuple, hidden_sh must be (values, scales), not {len(given)} items")
    if row.width % FP8_BLOCK:
        raise ValueError(f"FP8 tokens have a scale for every {FP8_BLOCK} values, so H cannot be {row.width}")
    values = tensor("hidden_sh's values", given[0], ("S", row.width), [torch.float8_e4m3fn], row.device)
    scales = tensor("hidden_sh's scales", given[1], (len(values), row.width // FP8_BLOCK), [torch.float32], row.device)
    return readable(values.detach().view(torch.uint8)), readable(scales)


def row_format(width: int, dtype: torch.dtype, device: torch.device) -> RowFormat:
    if dtype not in _native.ELEMENTS:
        raise TypeError(f"tokens must be torch.bfloat16 or torch.float32, not {dtype}")
    row = RowFormat(width, dtype, device)
    if device.type == "cuda" and row.bytes % GPU_ALIGNMENT:
        raise ValueError(f"on a GPU the width must be a multiple of {GPU_ALIGNMENT // dtype.itemsize}, not {width}")
    return row


def token_count(window: Window, tokens: int, limit_name: str, limit: int) -> None:
    if tokens > limit:
        raise ValueError(f"too many tokens: rank {window.rank} has {tokens}, and {limit_name} is {limit}")


def plan(window: Window, given: object, layout: tuple[int, int]) -> MoonEPCommPlan:
    if not isinstance(given, MoonEPCommPlan):
        raise TypeError(f"plan must be what dispatch returned, not {'None' if given is None else type(given).__name__}")
    theirs = (given._geometry, given._rank, given.dst.device, given.experts_to_copy.shape[1], len(given._segment_ends))
    if theirs != (window.geometry, window.rank, window.row.device, *layout):
        raise ValueError("plan comes from a Buffer with other sizes, another rank or another device")
    return given


def parts(
    window: Window, names: tuple[str, str], given: tuple[object, object], dtypes: Collection[torch.dtype] | None
) -> Parts:
    """Both are written in place, or too large to copy unasked, so their layout must be right."""
    g, device = window.geometry, window.row.device
    own, pool = given
    trailing = own.shape[1:] if isinstance(own, Tensor) else ()
    own = tensor(names[0], own, ("experts", *trailing), dtypes, device)
    pool = tensor(names[1], pool, (g.ranks, g.homed, *trailing), [own.dtype], device)
    if _sharing.is_local_first(pool):
        raise ValueError(f"{names[1]} must be in rank order, so it cannot be made with local_first=True")
    count = len(g.own_experts(window.rank))
    if len(own) not in (count, g.homed) or not pool.numel():
        raise ValueError(f"{names[0]} must hold rank {window.rank}'s {count} experts, not {list(own.shape)}")
    if not own.is_contiguous() or not pool[0].is_contiguous():
        raise ValueError(f"{names[0]} must be contiguous, and so must each rank's part of {names[1]}")
    return Parts(own.detach(), pool.detach(), names[0])
