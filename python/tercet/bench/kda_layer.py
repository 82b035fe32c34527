"""The convolution and the gated norm beside their floors, and a whole KDA layer beside FLA's."""

import argparse
import dataclasses
import functools
import importlib
import os
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from tercet.bench.measure import Call, copy_bytes_per_ms, median_ms
from tercet.kda import gated_rms_norm, short_convolution
from tercet.model import Config, preset
from tercet.model.delta_attention import DeltaAttention
from tercet.model.layout import Layout

_HEAD_SIZE = 128
_WIDTH = 4
_DRAFTS = 4
_MIXED_SHARES = (1300, 547, 2048, 963, 271, 3063)
_HOST_CALLS = 200
_GRAPH_CALLS = 10
_PROFILED_CALLS = 10
_ROUNDS = 3
_CUBLAS_NAMES = ("nvjet", "gemm", "cublas")


@dataclasses.dataclass(frozen=True)
class Row:
    name: str
    call: Call
    moved_bytes: int  # the least that must be read and written
    in_graph: bool = False


def kernel_rows(tokens: int, heads: int, sequences: int, device: torch.device) -> Iterator[Row]:
    random = functools.partial(torch.randn, dtype=torch.bfloat16, device=device)
    channels = 3 * heads * _HEAD_SIZE
    x, weight = random(1, tokens, channels), random(channels, _WIDTH)
    ends = torch.tensor((0, *_MIXED_SHARES), device=device).cumsum(0) * tokens // sum(_MIXED_SHARES)
    for name, bounds in (("one sequence", None), ("mixed", ends)):
        convolve = functools.partial(short_convolution, cu_seqlens=bounds)
        yield Row(f"convolution, {name}", functools.partial(convolve, x, weight), 2 * x.nbytes)
        yield Row("  its backward pass", _backward_of(convolve, x, weight), 3 * x.nbytes)

    # Each call of a graph has its own pool, so that none finds its states in the cache.
    for drafts in (1, _DRAFTS):
        new = random(_GRAPH_CALLS, sequences, drafts, channels)
        pools = random(_GRAPH_CALLS, sequences * drafts, _WIDTH - 1, channels)
        slots = torch.randperm(sequences * drafts, device=device).view(sequences, drafts).squeeze(1)
        moved = 2 * new[0].nbytes + pools[0].nbytes * (drafts + 1) // drafts
        yield Row(f"decode, {sequences} x {drafts} tokens", _decoder(new, weight, pools, slots), moved, in_graph=True)

    o, gate, scale = random(1, tokens, heads, _HEAD_SIZE), random(1, tokens, heads, _HEAD_SIZE), random(_HEAD_SIZE)
    yield Row("gated norm", lambda: gated_rms_norm(o, gate, scale), 3 * o.nbytes)
    yield Row("  its backward pass", _backward_of(gated_rms_norm, o, gate, scale), 5 * o.nbytes)


def _backward_of(function: Callable[..., Any], *inputs: Tensor) -> Call:
    leaves = [x.detach().requires_grad_() for x in inputs]
    y = _first(function(*leaves))
    grad_y = torch.randn_like(y)
    return lambda: torch.autograd.grad(y, leaves, grad_y, retain_graph=True)


def _first(results: Tensor | Sequence[Any]) -> Tensor:
    return results if isinstance(results, Tensor) else results[0]


def _decoder(new: Tensor, weight: Tensor, pools: Tensor, slots: Tensor) -> Call:
    """The caller keeps the tensors alive, since a graph does not."""

    def decode() -> None:
        for x, pool in zip(new, pools, strict=True):
            short_convolution(x, weight, pool=pool, slots=slots)

    if not new.is_cuda:
        return decode
    decode()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        decode()
    return graph.replay


def report_kernels(tokens: int, heads: int, sequences: int, device: torch.device) -> None:
    bandwidth = copy_bytes_per_ms(device)
    print(f"bfloat16, {tokens} tokens, {heads} heads of {_HEAD_SIZE}; a copy moves {bandwidth / 1e6:.0f} GB/s")
    print(f"{'':32}{'ms':>9}{'floor':>9}{'of a copy':>11}")
    for row in kernel_rows(tokens, heads, sequences, device):
        ms = median_ms(row.call, device) / (_GRAPH_CALLS if row.in_graph else 1)
        floor = row.moved_bytes / bandwidth
        print(f"{row.name:32}{ms:9.3f}{floor:9.3f}{floor / ms:11.0%}")


@torch.no_grad()
def report_host_time(device: torch.device) -> None:
    random = functools.partial(torch.randn, dtype=torch.bfloat16, device=device)
    x, weight, pool = random(1, 1, _HEAD_SIZE), random(_HEAD_SIZE, _WIDTH), random(1, _WIDTH - 1, _HEAD_SIZE)
    slots, scale = torch.zeros(1, dtype=torch.int32, device=device), random(_HEAD_SIZE)
    calls: dict[str, Call] = {
        "convolution": lambda: short_convolution(x, weight, pool=pool, slots=slots),
        "gated norm": lambda: gated_rms_norm(x, x, scale),
    }
    for name, call in calls.items():
        print(f"host time of the {name}: {min(_seconds_per_call(call) for _ in range(3)) * 1e6:.1f} µs")


def _seconds_per_call(call: Call) -> float:
    start = time.perf_counter()
    for _ in range(_HOST_CALLS):
        call()
    return (time.perf_counter() - start) / _HOST_CALLS


def fla_layer(config: Config) -> Any:
    """None if FLA's layers are not installed."""
    os.environ.update(TERCET_FLA="0", FLA_FLASH_KDA="0")  # FLA must mean FLA's own kernels
    try:
        layers = importlib.import_module("fla.layers.kda")
    except ImportError as error:
        print(f"FLA's layer is left out: {error}")
        return None
    return layers.KimiDeltaAttention(
        hidden_size=config.width,
        head_dim=config.kda_head_size,
        num_heads=config.kda_heads,
        safe_gate=config.gate_lower_bound is not None,
        lower_bound=config.gate_lower_bound,
    )


def kernel_ms(call: Call) -> tuple[float, float]:
    """A GPU's time in one call's matrix products and in its other kernels, without any wait for the host."""
    with torch.profiler.profile() as profile:
        for _ in range(_PROFILED_CALLS):
            call()
        torch.cuda.synchronize()
    products = rest = 0.0
    for event in profile.key_averages():
        if event.device_type.name == "CUDA":
            if any(word in event.key for word in _CUBLAS_NAMES):
                products += event.device_time_total
            else:
                rest += event.device_time_total
    return products / _PROFILED_CALLS / 1e3, rest / _PROFILED_CALLS / 1e3


def layer_step(layer: torch.nn.Module, x: Tensor, arguments: Sequence[Any], train: bool) -> Call:
    if not train:
        return torch.no_grad()(lambda: layer(x, *arguments))
    leaves, grad_y = [x, *layer.parameters()], torch.randn_like(x)
    return lambda: torch.autograd.grad(layer(x, *arguments)[0], leaves, grad_y)


def report_layer(name: str, tokens: int, device: torch.device, train: bool) -> None:
    config = preset(name, kda_low_rank_gate=True)  # as in FLA's layer, so that both multiply the same matrices
    x = torch.randn(1, tokens, config.width, dtype=torch.bfloat16, device=device, requires_grad=True)
    with device:
        layers = {"ours": (DeltaAttention(config), [Layout([tokens], [0], device), None, False])}
        if device.type == "cuda" and (theirs := fla_layer(config)) is not None:
            layers["FLA's"] = theirs, []
    for backward in (False, True) if train else (False,):
        steps = {owner: layer_step(layer.bfloat16(), x, given, backward) for owner, (layer, given) in layers.items()}
        # They take turns, since a GPU's clock falls as it warms.
        rounds = [[median_ms(step, device) for step in steps.values()] for _ in range(_ROUNDS)]
        times = [statistics.median(of_layer) for of_layer in zip(*rounds, strict=True)]
        print(f"layer of {name}, {'forward + backward' if backward else 'prefill'}")
        for (owner, step), ms in zip(steps.items(), times, strict=True):
            line = f"  {owner:6}{ms:7.2f} ms, {ms / times[0]:.2f} times ours"
            if x.is_cuda:
                line += "; kernels: {:.2f} in matrix products, {:.2f} in the rest".format(*kernel_ms(step))
            print(line)


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m tercet.bench.kda_layer", description=__doc__)
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--tokens", type=int, help="8192 on a GPU, 2048 on the CPU")
    parser.add_argument("--heads", type=int, help="of the kernels' rows: 96 on a GPU, 16 on the CPU")
    parser.add_argument("--layers", nargs="*", metavar="PRESET", help="1b, kimi-linear and k3; small on the CPU")
    parser.add_argument("--no-backward", action="store_true", help="of the layers, for which FLA tunes for minutes")
    options = parser.parse_args(argv)
    device = torch.device(options.device)
    on_gpu = device.type == "cuda"
    tokens = options.tokens or (8192 if on_gpu else 2048)
    print(torch.cuda.get_device_name() if on_gpu else f"CPU, {torch.get_num_threads()} threads")
    report_kernels(tokens, options.heads or (96 if on_gpu else 16), 256 if on_gpu else 32, device)
    report_host_time(device)
    default_layers = ("1b", "kimi-linear", "k3") if on_gpu else ("small",)
    for name in default_layers if options.layers is None else options.layers:
        report_layer(name, tokens, device, train=not options.no_backward)


if __name__ == "__main__":
    main()
