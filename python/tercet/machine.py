"""What this machine has, and what our kernels can use of it. Not public."""

import contextlib
import math
import os
import platform
import re
from pathlib import Path

import torch

from tercet.kda import UnsupportedError, _native


def why_no_gpu(index: int = 0) -> str | None:
    """Why our kernels cannot run on this GPU, or None if they can."""
    if not torch.backends.cuda.is_built():
        return f"PyTorch {torch.__version__} is a build without CUDA"
    if not torch.cuda.is_available():
        return "PyTorch finds no GPU"
    try:
        _native.require_gpu(index)
    except UnsupportedError as error:
        return re.sub(r"^q is on (a GPU, but )?", "", str(error))
    return None


def choose_device(choice: str) -> tuple[torch.device, str | None]:
    """The device for "auto", "cpu" or "cuda", and the reason if "auto" passes over a GPU."""
    if choice == "cpu":
        return torch.device("cpu"), None
    obstacle = why_no_gpu()
    if obstacle is None:
        return torch.device("cuda"), None
    if choice == "cuda":
        raise ValueError(f"cannot use --device cuda: {obstacle}")
    has_gpu = torch.cuda.is_available() or Path("/dev/nvidiactl").exists()
    return torch.device("cpu"), obstacle if has_gpu else None


def usable_threads(cpu_limit_file: Path = Path("/sys/fs/cgroup/cpu.max")) -> int:
    """PyTorch counts the host's cores, which in a container can be many times what it may use."""
    threads = torch.get_num_threads()
    if "OMP_NUM_THREADS" not in os.environ:
        threads = min(threads, len(os.sched_getaffinity(0)))
        with contextlib.suppress(OSError, ValueError):  # no such file, or "max" for no limit
            quota, period = map(int, cpu_limit_file.read_text().split())
            threads = min(threads, math.ceil(quota / period))
    return threads


def usable_memory(limit_file: Path = Path("/sys/fs/cgroup/memory.max")) -> int:
    """In bytes, within a container's limit."""
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    with contextlib.suppress(OSError, ValueError):  # no such file, or "max" for no limit
        memory = min(memory, int(limit_file.read_text()))
    return memory


def device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    model = re.search(r"^model name\s*: (.*)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    threads = torch.get_num_threads()
    return f"{model[1] if model else platform.machine()}, {_native.cpu_target()}, {threads} thread{'s' * (threads > 1)}"
