"""Page-locks host memory that PyTorch did not allocate, so that a GPU copies to it directly.

It asks the driver. After a refusal from the runtime, PyTorch would blame its next kernel."""

import ctypes
import functools
import weakref
from collections.abc import Callable

from torch import Tensor


def pin(memory: Tensor, owner: object) -> Callable[[], object]:
    """For the current GPU, until the result is called or `owner` goes. The memory stays mapped for that long."""
    _call("cuMemHostRegister_v2", ctypes.c_void_p(memory.data_ptr()), ctypes.c_size_t(memory.nbytes), 0)
    unpin = weakref.finalize(owner, _unpin, memory)
    unpin.atexit = False
    return unpin


def _unpin(memory: Tensor) -> None:
    _call("cuMemHostUnregister", ctypes.c_void_p(memory.data_ptr()))


@functools.cache
def _driver() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def _call(name: str, *arguments: object) -> None:
    if status := getattr(_driver(), name)(*arguments):
        raise OSError(f"{name} gave CUDA error {status}")
