"""`tercet bench ep`: time and memory against imbalance, beside an unbalanced all-to-all on the same kernels."""

import contextlib
import dataclasses
import io
from collections.abc import Sequence
from pathlib import Path

import torch
import torch.distributed as dist

from tercet import launch, machine
from tercet.bench import ep_cases, ep_latency, ep_one_gpu, measure
from tercet.bench.ep_layer import Point
from tercet.bench.ep_overlap import IN_TURN
from tercet.bench.ep_processes import Processes
from tercet.bench.ep_report import (
    NVLINK_BYTES_PER_MS,
    draw_chart,
    draw_timelines,
    print_layer,
    print_overlap,
    print_table,
)
from tercet.ep._engines import LayerShape

_ERROR_LIMIT = 1e-2
_DECODE_CASES = ((8, 1), (8, 16), (8, 128), (32, 128))  # ranks, and tokens on each


@dataclasses.dataclass(frozen=True)
class Options:
    device: str
    shapes: Sequence[str] | None
    ranks: int | None
    tokens: int | None
    repeats: int
    seed: int
    chart: Path


def run(options: Options, argv: Sequence[str]) -> int:
    device, _ = machine.choose_device(options.device)
    options.chart.parent.mkdir(parents=True, exist_ok=True)
    names = options.shapes or (("moonep", "k3") if device.type == "cuda" else ("small",))
    shapes = {name: ep_cases.SHAPES[name] for name in names}
    if options.tokens:
        shapes = {name: dataclasses.replace(shape, max_tokens=options.tokens) for name, shape in shapes.items()}
    if launch.is_worker():
        with launch.joined(device) as own_device, contextlib.ExitStack() as stack:
            if dist.get_rank() != 0:
                stack.enter_context(contextlib.redirect_stdout(io.StringIO()))
            _run_processes(shapes, own_device, options)
        return 0
    if device.type == "cpu" or options.ranks:
        return launch.start_ranks(options.ranks or max(2, min(8, machine.usable_threads())), argv)

    device = torch.device("cuda", torch.cuda.current_device())
    title = f"{machine.device_name(device)}, {ep_one_gpu.RANKS} virtual ranks"
    print(f"{title}; PyTorch {torch.__version__}. Every byte stays in this GPU's memory: nothing here measures NVLink.")
    points = {name: _run_virtual(name, shape, device, options) for name, shape in shapes.items()}
    draw_chart(options.chart, title, points)
    return 0


def _introduce(name: str, shape: LayerShape) -> None:
    print(
        f"\n== {name}: {shape.max_tokens:,} tokens a rank, {shape.num_experts} experts, top {shape.top_k}, "
        f"width {shape.hidden_size:,}, inner width {shape.inner_size:,}\n",
        flush=True,
    )


def _run_processes(shapes: dict[str, LayerShape], device: torch.device, options: Options) -> None:
    ranks = dist.get_world_size()
    title = f"{machine.device_name(device)}; {ranks} processes"
    print(f"{title}; PyTorch {torch.__version__}")
    if device.type == "cuda" and launch.ranks_share_gpus():
        print("The ranks take turns on the same GPU, so these times say nothing of a machine with one GPU each.")
    points: dict[str, list[Point]] = {}
    for name, shape in shapes.items():
        _introduce(name, shape)
        routings = [ep_cases.draw_routing(shape, ranks, maxvio, device, options.seed) for maxvio in ep_cases.MAXVIOS]
        processes = Processes(shape, device, options.repeats)
        points[name] = [point for routing in routings for point in processes.layer_points(routing)]
        print_layer(points[name])
        print(f"Zero-copy calls on bfloat16 rows, without weight copies. Our transport is {processes.transport!r}.")
        print_table(
            ("maxvio", "", "plan and dispatch ms", "combine ms"),
            (
                (f"{routing.maxvio:.2f}", library, *(f"{ms:.3f}" for ms in times))
                for routing in routings
                for library, times in processes.library_times(routing).items()
            ),
        )
    if dist.get_rank() == 0:
        draw_chart(options.chart, title, points)


def _run_virtual(name: str, shape: LayerShape, device: torch.device, options: Options) -> list[Point]:
    _introduce(name, shape)
    routings = [ep_cases.draw_routing(shape, ep_one_gpu.RANKS, m, device, options.seed) for m in ep_cases.MAXVIOS]
    error = ep_one_gpu.largest_error(shape, routings[-1])
    print(
        f"At inner width {ep_one_gpu.CHECKED_INNER_SIZE}, the output and gradients are within {error:.1e} of float64.\n"
    )
    if not error <= _ERROR_LIMIT:
        raise FloatingPointError(f"the layer is wrong: its error must be at most {_ERROR_LIMIT:.0e}")

    gpu = ep_one_gpu.OneGpu(shape, device, options.repeats)
    print_table(
        ("maxvio", "planning, from ids to destinations, us"),
        ((f"{routing.maxvio:.2f}", f"{gpu.planning_us(routing):.1f}") for routing in routings),
    )
    copy_rate = measure.copy_bytes_per_ms(device)
    print(f"A large copy reads and writes {copy_rate / 1e6:,.0f} GB/s. Link times are a model: bytes over 450 GB/s.")
    print_table(
        ("maxvio", "", "multiprocessors", "MB", "ms", "of a copy's rate", "link MB", "modelled link ms"),
        (
            (
                *(f"{m.maxvio:.2f}", m.call, str(m.multiprocessors), f"{m.bytes / 1e6:,.0f}", f"{m.ms:.3f}"),
                f"{m.bytes / m.ms / copy_rate:.1%}",
                *(f"{m.link_bytes / 1e6:,.0f}", f"{m.link_bytes / NVLINK_BYTES_PER_MS:.2f}"),
            )
            for routing in (routings[0], routings[-1])
            for m in gpu.movements(routing)
        ),
    )
    print_table(
        ("Buffer for", "one token a rank, there and back, us"),
        (
            (f"{n:,} tokens", f"{gpu.one_token_us(routings[0], n):.1f}")
            for n in (ep_latency.DECODE_TOKENS, shape.max_tokens)
        ),
    )
    print_table(
        ("grouped product, TFLOP/s", "outputs", "inputs' gradient", "weights' gradient"),
        ((who, *(f"{rate:.0f}" for rate in rates)) for who, rates in gpu.product_teraflops(routings[0]).items()),
    )
    points = list(gpu.layer_points(routings))
    print_layer(points)
    print(f"From here on, maxvio is {routings[1].maxvio:.1f} unless a table says otherwise.\n")
    _print_fp8(gpu, routings[1])
    _print_overlap(gpu, routings[1], name, options.chart)
    _print_decoding(gpu, options.seed)
    _print_planning(shape, device, options.seed)
    return points


def _print_fp8(gpu: ep_one_gpu.OneGpu, routing: ep_cases.Routing) -> None:
    print_table(
        ("dispatch", "bfloat16 ms", "FP8 ms", "times as fast"),
        ((how, f"{wide:.3f}", f"{fp8:.3f}", f"{wide / fp8:.2f}") for how, wide, fp8 in gpu.fp8_ms(routing)),
    )


def _print_overlap(gpu: ep_one_gpu.OneGpu, routing: ep_cases.Routing, name: str, chart: Path) -> None:
    timings = {weights: gpu.overlap_timings(routing, on_zeros=weights == "zero") for weights in ("random", "zero")}
    print_overlap(timings)
    shown = [timing for timing in timings["random"].values() if timing.reserved or timing.name == IN_TURN]
    title = f"{name}: one virtual rank's forward and backward pass"
    draw_timelines(chart.with_stem(f"{chart.stem}-{name}-timeline"), title, shown)


def _print_decoding(gpu: ep_one_gpu.OneGpu, seed: int) -> None:
    print("Decoding, as CUDA graphs, in us: with a plan at each call, and with LowLatency.")
    calls = ("exchange: planned", "LowLatency", "layer: planned", "LowLatency, no copies", "LowLatency")
    print_table(
        ("ranks", "tokens", "maxvio", *calls, "copies"),
        (
            [f"{number:,.0f}" for number in (ranks, tokens, maxvio, *gpu.decode_times(ranks, tokens, maxvio, seed))]
            for ranks, tokens in _DECODE_CASES
            for maxvio in ((1, 20) if tokens == ep_latency.DECODE_TOKENS else (1,))
        ),
    )


def _print_planning(shape: LayerShape, device: torch.device, seed: int) -> None:
    print("Planning, from ids to destinations, as a CUDA graph, in us. Popularities are log-normal with a sigma of 1.")
    print_table(
        ("ranks", "one node", f"nodes of {ep_latency.RANKS_PER_NODE}", f"and {ep_latency.HELD_SLOTS} kept copies"),
        (
            (str(ranks), *(f"{us:.0f}" for us in ep_latency.planning_us(shape, ranks, device, seed)))
            for ranks in ep_latency.PLANNED_RANKS
        ),
    )
