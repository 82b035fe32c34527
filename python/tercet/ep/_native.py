"""The compiled library (python/bindings/ep.cpp), and how it wants its arguments."""

import contextlib
import functools
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple

import torch
from torch import Tensor

from tercet import native

LIBRARY_PATH = Path(__file__).parents[1] / "lib" / "libtercet_ep_ffi.so"
ELEMENTS = {torch.bfloat16: 0, torch.float32: 1}

_AMPERE = (8, 0)
_FUNCTIONS = (
    *("has_cuda", "measure", "granularity", "allocate_shareable", "map_shareable"),
    *("gpu_barrier", "arrive", "wait_for_peers", "conclude"),
    *("count_pairs", "place_pairs", "scatter_rows", "expand_rows", "fold_rows", "gather_rows"),
    *("lend_experts", "collect_gradients", "clear_slots", "grouped_product", "gated_activation"),
    *("post_tokens", "open_inbox", "answer_tokens"),
)


class Span(NamedTuple):
    """From `first` up to but without `last`."""

    first: int
    last: int

    def times(self, unit: int) -> "Span":
        return Span(*(min(end * unit, EVERYTHING.last) for end in self))


EVERYTHING = Span(0, 2**31 - 1)


@functools.cache
def library() -> SimpleNamespace:
    return native.load_library(LIBRARY_PATH, _FUNCTIONS)


def address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def index_of(device: torch.device) -> int:
    return -1 if device.type == "cpu" else device.index


def launch(device: torch.device, multiprocessors: int = 0) -> tuple[int, int, int]:
    """What every step's arguments start with."""
    if device.type == "cpu":
        return -1, 0, 0
    return device.index, torch._C._cuda_getCurrentRawStream(device.index), multiprocessors


def using(device: torch.device) -> contextlib.AbstractContextManager[object]:
    """The library makes a call's GPU the current one. This puts the caller's back."""
    return torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext()


def resolve_device(device: torch.device | str | int | None) -> torch.device:
    """By default the current GPU, if there is one. A GPU gets its index."""
    if device is None:
        device = "cuda" if torch.cuda.is_available() else "cpu"
    device = torch.device(device)
    if device.type == "cpu":
        return torch.device("cpu")
    if device.type != "cuda":
        raise ValueError(f"expert parallelism runs on the CPU and on CUDA GPUs, not on {device}")
    if not library().has_cuda():
        raise ValueError('this build of Tercet has no CUDA kernels; pass device="cpu", or see docs/install.md')
    if torch.version.hip is not None or torch.cuda.get_device_capability(device) < _AMPERE:
        name = torch.cuda.get_device_name(device)
        raise ValueError(f"expert parallelism needs an NVIDIA GPU of compute capability 8.0 or later, not {name}")
    return torch.device("cuda", torch.cuda.current_device() if device.index is None else device.index)
