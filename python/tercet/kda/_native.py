"""Loads the compiled library (python/bindings) on first use, and says what it can run on."""

import functools
from pathlib import Path
from types import SimpleNamespace

import torch

from _tercet_fla_hook import is_on
from tercet import native
from tercet.kda._errors import UnsupportedError

LIBRARY_PATH = Path(__file__).parents[1] / "lib" / "libtercet_kda_ffi.so"

_OLDEST_GPU = (8, 0)
_FUNCTIONS = ("forward", "serve", "backward", "summarize", "force_portable", "has_cuda", "cuda_error", "cpu_target")


@functools.cache
def library() -> SimpleNamespace:
    loaded = native.load_library(LIBRARY_PATH, _FUNCTIONS)
    loaded.force_portable(is_portable_forced())
    return loaded


def is_portable_forced() -> bool:
    return is_on("TERCET_KDA_PORTABLE", "0")


def has_cuda() -> bool:
    """Whether this build holds the CUDA kernels. It says nothing about the machine."""
    return bool(library().has_cuda())


def cpu_target() -> str:
    """The vector instructions that the CPU kernels use on this machine."""
    return str(library().cpu_target())


@functools.cache
def require_gpu(index: int) -> None:
    """Raises UnsupportedError unless the kernels can run on this CUDA device."""
    if not has_cuda():
        raise UnsupportedError("no-cuda-build", "q is on a GPU, but this build of Tercet has no CUDA kernels")
    if torch.version.hip is not None or torch.cuda.get_device_capability(index) < _OLDEST_GPU:
        name = torch.cuda.get_device_name(index)
        raise UnsupportedError(
            "gpu", f"q is on {name}; the kernels need an NVIDIA GPU of compute capability 8.0 or later"
        )
    if error := library().cuda_error():
        raise UnsupportedError("driver", f"the CUDA runtime that Tercet was built with cannot start: {error}")
