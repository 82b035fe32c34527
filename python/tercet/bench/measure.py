"""Time and memory of one call, on a GPU or the CPU."""

import itertools
import os
import statistics
import time
from collections.abc import Callable

import torch

Call = Callable[[], object]

_WARM_UP_MS = 25
_MEASURE_MS = 200
_LEAST_REPEATS = 3
_BURST_CALLS = 20
_FLUSH_BYTES = 256 << 20  # more than any last-level cache that one process has to itself


def median_ms(call: Call, device: torch.device, repeats: int | None = None) -> float:
    """The method of triton.testing.do_bench: warm up, then time calls that each start with a flushed cache."""
    flush = torch.empty(_FLUSH_BYTES // 4, dtype=torch.int32, device=device)
    time_calls = _time_on_gpu if device.type == "cuda" else _time_on_cpu
    if repeats is not None:
        return statistics.median(time_calls(call, flush, 1 + repeats)[1:])
    estimate = time_calls(call, flush, 1)[0]  # this call also compiles and tunes, in peers that do
    if device.type == "cuda":
        estimate = statistics.median(time_calls(call, flush, 5))
    estimate = max(estimate, 0.1 if device.type == "cuda" else 10)  # about what a flush takes
    for _ in range(int(_WARM_UP_MS / estimate)):
        call()
    return statistics.median(time_calls(call, flush, max(_LEAST_REPEATS, int(_MEASURE_MS / estimate))))


def host_us(call: Call) -> float:
    """How long the host takes to queue one call on a GPU. A burst is too short to fill the queue."""
    bursts = []
    for _ in range(5):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(_BURST_CALLS):
            call()
        bursts.append((time.perf_counter() - start) / _BURST_CALLS * 1e6)
    return statistics.median(bursts)


def copy_bytes_per_ms(device: torch.device) -> float:
    """Bytes read plus bytes written by a large copy."""
    source = torch.randn(1 << (28 if device.type == "cuda" else 26), device=device)
    target = torch.empty_like(source)
    return 2 * source.nbytes / median_ms(lambda: target.copy_(source), device)


def extra_bytes(call: Call, device: torch.device) -> int:
    """The most memory that `call` holds in tensors at one time, its results included."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        call()
        return torch.cuda.max_memory_allocated() - before
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # without a GPU the profiler prints an error that is none
    with torch.autograd.profiler.profile(profile_memory=True, use_kineto=False) as profile:
        call()
    events = sorted((e for e in profile.kineto_results.events() if e.name() == "[memory]"), key=lambda e: e.start_ns())
    return int(max(itertools.accumulate((event.nbytes() for event in events), initial=0)))


def _time_on_gpu(call: Call, flush: torch.Tensor, repeats: int) -> list[float]:
    events = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(repeats)]
    for start, end in events:
        flush.zero_()
        start.record()
        call()
        end.record()
    torch.cuda.synchronize()
    return [start.elapsed_time(end) for start, end in events]


def _time_on_cpu(call: Call, flush: torch.Tensor, repeats: int) -> list[float]:
    times = []
    for _ in range(repeats):
        flush.add_(1)  # zero_() may write past the cache
        start = time.perf_counter()
        call()
        times.append((time.perf_counter() - start) * 1e3)
    return times
