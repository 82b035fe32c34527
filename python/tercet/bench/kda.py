"""`tercet bench kda`: the rows, their inputs and floors, and the table."""

import dataclasses
import functools
import itertools
import os
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch

from tercet import machine
from tercet.bench import kda_chart, kda_peers, measure
from tercet.bench.kda_peers import Implementation, Inputs, Kernel

HEAD_SIZE = 128

_MIXED_LENGTHS = (1300, 547, 2048, 963, 271, 3063)
_SHORT_LENGTH = 64
_UNDERFILLING = ((12, 8192), (12, 131072), (96, 512))  # heads and tokens
_DECODE_BATCHES = (1, 16, 256)
_LEAVES = ("q", "k", "v", "g", "beta", "A_log", "dt_bias", "initial_state")
_LABEL_WIDTH, _CELL_WIDTH = 54, 27


@dataclasses.dataclass(frozen=True)
class Case:
    row: str
    label: str
    heads: int
    lengths: Sequence[int]
    backward: bool = False


def run(
    device_choice: str,
    rows: Sequence[str],
    names: Sequence[str] | None,
    heads: int | None,
    tokens: int | None,
    chart: Path | None = None,
) -> int:
    """Returns 1 if any measurement failed."""
    if chart is not None:
        kda_chart.prepare(chart)
    device, obstacle = machine.choose_device(device_choice)
    torch.set_num_threads(machine.usable_threads())
    print(f"{machine.device_name(device)}; PyTorch {torch.__version__}")
    if obstacle:
        print(f"Not on the GPU: {obstacle}")
    implementations = _load(names, device)
    bytes_per_ms = measure.copy_bytes_per_ms(device)
    print(
        f"Heads of {HEAD_SIZE}, {'bfloat16' if device.type == 'cuda' else 'float32'}, float32 state in and out. "
        "Median times with the cache flushed; MiB is peak extra memory.\n"
        f"The floor is the time to read the inputs and write the results at a copy's {bytes_per_ms / 1e6:,.0f} GB/s.\n"
    )
    print(" " * _LABEL_WIDTH + f"{'floor':>12}" + "".join(f"{name:>{_CELL_WIDTH}}" for name in implementations))
    failed, charted = False, []
    for case in cases(device, heads, tokens):
        if case.row in rows and any(case.row in each.kernels for each in implementations.values()):
            times, is_whole = _print_row(case, implementations, device, bytes_per_ms)
            failed |= not is_whole
            charted.append(times)
    if chart is not None and charted:
        kda_chart.draw(chart, f"Kimi Delta Attention on {machine.device_name(device)}", list(implementations), charted)
    return int(failed)


def cases(device: torch.device, heads: int | None, tokens: int | None) -> Iterator[Case]:
    on_gpu = device.type == "cuda"
    has_all_shapes = on_gpu and heads is None and tokens is None
    scaling_heads, longest = heads or (12 if on_gpu else 1), tokens or 1 << 20
    heads, tokens = heads or (96 if on_gpu else 8), tokens or (8192 if on_gpu else 2048)
    packings = {f"{tokens:,} tokens": [tokens]}
    if on_gpu:  # the CPU's peers take no packed batches
        packings[f"{tokens:,} mixed"] = _divide(tokens, _MIXED_LENGTHS)
        packings[f"8 x {tokens // 8:,}"] = _divide(tokens, [1] * 8)
    for row, title in (("prefill", "prefill"), ("unbounded", "prefill, unbounded gate")):
        for packing, lengths in packings.items():
            yield Case(row, f"{title}, {_heads(heads)}, {packing}", heads, lengths)
        if on_gpu and row == "prefill" and (count := tokens // _SHORT_LENGTH):
            yield Case(row, f"{title}, {_heads(heads)}, {count:,} x {_SHORT_LENGTH}", heads, [_SHORT_LENGTH] * count)
    if has_all_shapes:
        for packing, lengths in packings.items():
            yield Case("prefill", f"prefill, 64 heads, {packing}", 64, lengths)
        for count, length in _UNDERFILLING:
            yield Case("prefill", f"prefill, {count} heads, {length:,} tokens", count, [length])
        yield Case("prefill", "prefill, 12 heads, 64 x 128", 12, [128] * 64)
    for packing, lengths in list(packings.items())[:2]:
        yield Case("train", f"forward + backward, {_heads(heads)}, {packing}", heads, lengths, backward=True)
    for batch in _DECODE_BATCHES:
        yield Case("decode", f"decode, {_heads(heads)}, batch of {batch}", heads, [1] * batch)
    # With its gradients, the longest length needs more memory than most hosts have.
    with_gradients = (6, 4, 2, 0) if on_gpu else (6, 4, 2)
    for title, backward, shifts in (("forward", False, (6, 4, 2, 0)), ("forward + backward", True, with_gradients)):
        for length in (longest >> shift for shift in shifts if longest >> shift):
            label = f"scaling, {title}, {_heads(scaling_heads)}, {length:,} tokens"
            yield Case("scaling", label, scaling_heads, [length], backward)


def make_inputs(case: Case, device: torch.device) -> Inputs:
    torch.manual_seed(0)
    dtype = torch.bfloat16 if device.type == "cuda" else torch.float32
    shape = (1, sum(case.lengths), case.heads)
    x: Inputs = {name: torch.randn(*shape, HEAD_SIZE, device=device, dtype=dtype) for name in "qkvg"}
    x["beta"] = torch.randn(shape, device=device, dtype=dtype)
    x["A_log"] = torch.rand(case.heads, device=device)
    x["dt_bias"] = torch.rand(case.heads * HEAD_SIZE, device=device)
    x["initial_state"] = torch.randn(len(case.lengths), case.heads, HEAD_SIZE, HEAD_SIZE, device=device).mul_(0.1)
    x["cu_seqlens"] = torch.tensor([0, *case.lengths], device=device).cumsum(0) if len(case.lengths) > 1 else None
    x["lower_bound"] = None if case.row == "unbounded" else -5.0
    for name in _LEAVES:
        x[name].requires_grad_(case.backward)
    return x


def floor_bytes(x: Inputs, backward: bool) -> int:
    """Forward reads q, k, v, g and the state, and writes o and the state. Backward reads those inputs again, with o's
    gradient, and writes their gradients."""
    tensors, states = (5 + 9, 2 + 2) if backward else (5, 2)
    return int(tensors * x["q"].nbytes + states * x["initial_state"].nbytes)


def _heads(count: int) -> str:
    return f"{count} head{'s' * (count > 1)}"


def _divide(tokens: int, shares: Sequence[int]) -> list[int]:
    ends = [tokens * end // sum(shares) for end in itertools.accumulate(shares, initial=0)]
    return [end - start for start, end in itertools.pairwise(ends)]


def _load(names: Sequence[str] | None, device: torch.device) -> dict[str, Implementation]:
    suitable = kda_peers.names_for(device)
    implementations = {}
    for name in names or suitable:
        if name not in suitable:
            raise ValueError(f"--impl {name} is not timed on {device.type}; choose from {', '.join(suitable)}")
        try:
            implementations[name] = kda_peers.load(name)
        except Exception as error:  # a peer's import can fail in any way
            if names:
                raise ValueError(f"--impl {name} does not load: {error}") from error
            print(f"  {name}: left out ({error})")
        else:
            print(f"  {name}: {implementations[name].description}")
    return implementations


def _inputs_if_they_fit(case: Case, device: torch.device) -> Inputs:
    item_size = 2 if device.type == "cuda" else 4
    needed = case.heads * HEAD_SIZE * (4 * item_size * sum(case.lengths) + 4 * HEAD_SIZE * len(case.lengths))
    message = (
        f'the inputs of "{case.label}" take {needed / 1e9:,.1f} GB, which cannot be allocated on {device.type}; '
        "lower --heads or --tokens"
    )
    # Linux may grant more than it has, and then kill the process that touches it.
    if device.type == "cpu" and needed > os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"):
        raise ValueError(message)
    try:
        return make_inputs(case, device)
    except RuntimeError as error:
        if not any(words in str(error) for words in ("out of memory", "allocate memory", "overflow")):
            raise
        raise ValueError(message) from error


def _print_row(
    case: Case, implementations: dict[str, Implementation], device: torch.device, bytes_per_ms: float
) -> tuple[kda_chart.Times, bool]:
    """Also returns whether every measurement succeeded."""
    x = _inputs_if_they_fit(case, device)
    times = kda_chart.Times(case.label, floor_bytes(x, case.backward) / bytes_per_ms, {})
    print(f"{case.label:<{_LABEL_WIDTH}}{_format_ms(times.floor_ms):>12}", end="", flush=True)
    failures = []
    for name, implementation in implementations.items():
        try:
            cell, ms = _cell(case, implementation, x, device)
            if ms is not None:
                times.ms[name] = ms
        except Exception as error:  # one that runs out of memory must not cost the others their figures
            cell = "failed"
            failures.append(f"tercet: {name} failed: {type(error).__name__}: {error}")
        print(f"{cell:>{_CELL_WIDTH}}", end="", flush=True)
    print(flush=True)
    for failure in failures:
        print(failure, file=sys.stderr)
    return times, not failures


def _cell(case: Case, implementation: Implementation, x: Inputs, device: torch.device) -> tuple[str, float | None]:
    kernel = implementation.kernels.get(case.row)
    if kernel is None:
        return "-", None
    if any(length % implementation.token_multiple for length in case.lengths):
        return f"needs a multiple of {implementation.token_multiple}", None
    call: measure.Call = functools.partial(kernel, x)
    if case.backward:
        call = functools.partial(_forward_and_backward, kernel, x, torch.randn_like(x["v"]))
    with torch.inference_mode(not case.backward):
        ms = measure.median_ms(call, device)
        cell = _format_ms(ms)
        if case.row in ("train", "scaling"):
            cell += f", {measure.extra_bytes(call, device) / 2**20:,.0f} MiB"
        elif device.type == "cuda":
            cell += f", host {measure.host_us(call):,.0f} us"
    return cell, ms


def _forward_and_backward(kernel: Kernel, x: Inputs, gradient: torch.Tensor) -> object:
    return torch.autograd.grad(kernel(x)[0], [x[name] for name in _LEAVES], gradient)


def _format_ms(ms: float) -> str:
    return f"{ms:,.{4 if ms < 0.1 else 3 if ms < 10 else 1}f} ms"
