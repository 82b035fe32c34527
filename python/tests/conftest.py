import functools
import os

import pytest
import torch

from tercet.kda import UnsupportedError, _native

if workers := os.environ.get("PYTEST_XDIST_WORKER_COUNT"):
    torch.set_num_threads(max(1, torch.get_num_threads() // int(workers)))


@functools.cache
def why_no_gpu():
    if not torch.cuda.is_available():
        return "no CUDA GPU"
    try:
        _native.require_gpu(torch.cuda.current_device())
    except UnsupportedError as error:
        return str(error)
    return None


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and (reason := why_no_gpu()):
        pytest.skip(reason)


def pytest_runtest_teardown(item):
    # Parallel workers share one GPU.
    if item.get_closest_marker("gpu") and torch.cuda.is_initialized() and torch.cuda.memory_reserved() > 2**30:
        torch.cuda.empty_cache()
