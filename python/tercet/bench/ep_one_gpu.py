"""Measurements on one GPU, with each of eight virtual ranks timed in turn."""

import dataclasses
import functools
import itertools
import random
import statistics
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from tercet.bench import ep_cases, ep_latency, ep_overlap
from tercet.bench.ep_cases import UNBALANCED, VARIANTS, Routing
from tercet.bench.ep_layer import Point, Rank
from tercet.bench.ep_virtual import Arena, VirtualGroup, refresh
from tercet.ep._arithmetic import HopperArithmetic, Matrices
from tercet.ep._engine import Experts
from tercet.ep._engines import LayerShape
from tercet.ep._plan import blank_plan
from tercet.ep._protocol import Call
from tercet.ep._reference import dense_experts, relative_error
from tercet.ep._rows import Rows
from tercet.ep._transport import Step
from tercet.ep._window import FP8_BLOCK

RANKS = 8
CHECKED_INNER_SIZE = 64
FEW_MULTIPROCESSORS = 32

RankCall = tuple[Rank, Callable[[], object]]

_DTYPE = torch.bfloat16


@dataclasses.dataclass(frozen=True)
class Movement:
    """One call, on the rank that moves its bytes most slowly."""

    call: str
    maxvio: float
    multiprocessors: int
    bytes: int  # of rows, read and written
    link_bytes: int  # those of them that would cross between GPUs
    ms: float


class OneGpu:
    def __init__(self, shape: LayerShape, device: torch.device, repeats: int) -> None:
        self._shape, self._device, self._repeats = shape, device, repeats
        # Eight ranks' weights do not fit, so all have the same ones, and the same slots.
        self._experts = ep_cases.draw_experts(shape, shape.num_experts // RANKS, _DTYPE, device)
        self._slots = Arena(RANKS, device, aliased=True)
        self._shuffler = random.Random(0)

    def layer_points(self, routings: Sequence[Routing]) -> Iterator[Point]:
        # The power limit moves the clock by a tenth from one step to the next. So each round times every routing,
        # variant and rank once, in a new order, and a rank's time is its mean.
        rounds = [[self._layer_round(routing) for routing in routings] for _ in range(self._repeats)]
        samples = torch.tensor(rounds).view(self._repeats, len(routings), len(VARIANTS), RANKS)
        for routing, by_variant in zip(routings, samples.movedim(0, -1), strict=True):
            batches = self._batches(routing)
            for variant, by_rank in zip(VARIANTS, by_variant, strict=True):
                ranks = self._group(routing, variant, batches)
                slowest = by_rank[by_rank.mean(1).argmax()].tolist()
                peak_bytes = max(rank.peak_bytes() for rank in ranks)
                yield Point.of(variant, routing, slowest, self._copying_ms(ranks), peak_bytes, ranks[0])

    def _layer_round(self, routing: Routing) -> list[float]:
        batches = self._batches(routing)
        calls = [(rank, rank.step) for variant in VARIANTS for rank in self._group(routing, variant, batches)]
        return [times[0] for times in self._samples(calls, self._shuffler.sample(calls, 3), 1)]

    def _copying_ms(self, ranks: Sequence[Rank]) -> float:
        gradients = [x.clone() for x in self._experts]
        return max(self._times([(rank, functools.partial(rank.copy_weights, gradients)) for rank in ranks]))

    def planning_us(self, routing: Routing) -> float:
        def make_plan(rank: Rank) -> None:
            channel = rank.engine.channel
            plan = blank_plan(channel.window, len(rank.batch.x))
            channel.make_plan(Step(Call.dispatch.tag(), plan, is_planning=True), rank.batch.ids)

        ranks = self._group(routing, ep_cases.BALANCED, self._batches(routing))
        return 1e3 * max(self._times([(rank, functools.partial(make_plan, rank)) for rank in ranks]))

    def movements(self, routing: Routing) -> Iterator[Movement]:
        ranks = self._group(routing, ep_cases.BALANCED, self._batches(routing))
        everything = torch.cuda.get_device_properties(self._device).multi_processor_count
        outside = torch.randn_like(ranks[0].engine.channel.window.rows)
        for zero_copy, limit in ((True, 0), (False, 0), (True, FEW_MULTIPROCESSORS)):
            for rank in ranks:
                rank.engine.channel.multiprocessors = limit
            for name, call in (("dispatch", _dispatch), ("combine", _combine)):
                times = self._times([(r, functools.partial(call, r, None if zero_copy else outside)) for r in ranks])
                label = f"{name}, {'zero-copy' if zero_copy else 'copying'}"
                each = [
                    Movement(label, routing.maxvio, limit or everything, *_bytes_moved(rank, name, zero_copy), ms)
                    for rank, ms in zip(ranks, times, strict=True)
                ]
                yield min(each, key=lambda movement: movement.bytes / movement.ms)

    def fp8_ms(self, routing: Routing) -> Iterator[tuple[str, float, float]]:
        """A dispatch of bfloat16 and one of FP8, on the slowest rank."""
        ranks = self._group(routing, ep_cases.BALANCED, self._batches(routing))
        window, x = ranks[0].engine.channel.window, ranks[0].batch.x
        values = x.to(torch.float8_e4m3fn).view(torch.uint8)
        scales = torch.rand(len(x), x.shape[1] // FP8_BLOCK, device=self._device)
        outside = [torch.empty_like(rows) for rows in (window.rows, *window.fp8_rows)]

        def dispatch(rank: Rank, is_fp8: bool, plans: bool, zero_copy: bool) -> None:
            channel, (hidden, ids, weights, _) = rank.engine.channel, rank.batch
            rows, fp8, fp8_scales = (channel.window.rows, *channel.window.fp8_rows) if zero_copy else outside
            given = Rows(values, weights, scales) if is_fp8 else Rows(hidden, weights)
            results = Rows(fp8, channel.window.weights, fp8_scales) if is_fp8 else Rows(rows, channel.window.weights)
            channel.dispatch(rank.plan, ids if plans else None, given, results)

        for label, plans, zero_copy, limit in (
            ("zero-copy", False, True, 0),
            ("zero-copy, with planning", True, True, 0),
            ("copying, with planning", True, False, 0),
            (f"zero-copy, {FEW_MULTIPROCESSORS} multiprocessors", False, True, FEW_MULTIPROCESSORS),
        ):
            for rank in ranks:
                rank.engine.channel.multiprocessors = limit
            calls = [(r, functools.partial(dispatch, r, fp8, plans, zero_copy)) for fp8 in (False, True) for r in ranks]
            times = self._times(calls)
            yield label, max(times[:RANKS]), max(times[RANKS:])

    def overlap_timings(self, routing: Routing, *, on_zeros: bool) -> dict[str, ep_overlap.Timing]:
        """With weights of zero the products draw less power, so the clock does not fall when more runs at once."""
        ranks = self._group(routing, ep_cases.BALANCED, self._batches(routing))
        if on_zeros:
            zeros = Experts(*map(torch.zeros_like, self._experts))
            for rank in ranks:
                rank.experts = zeros
        return ep_overlap.time_schedules(ranks, ep_overlap.schedules_for(ranks[0]), self._repeats)

    def decode_times(self, ranks: int, tokens: int, maxvio: float, seed: int) -> ep_latency.DecodeTimes:
        """`maxvio` is that of long runs: a short step's is higher by chance."""
        ids = ep_cases.draw_routing(self._shape, RANKS, maxvio, self._device, seed).ids.flatten(0, 1)
        steps = ids[torch.arange(2 * ranks * tokens, device=self._device) % len(ids)].view(2, ranks, tokens, -1)
        experts = Experts(*(x[: self._shape.num_experts // ranks] for x in self._experts))
        return ep_latency.decode_times(self._shape, steps, experts, Arena(ranks, self._device, aliased=True))

    def one_token_us(self, routing: Routing, capacity: int) -> float:
        """Planning, dispatch and combine of one token a rank, in a Buffer made for `capacity`."""
        batches = [ep_cases.draw_batch(self._shape, ids[:1], _DTYPE) for ids in routing.ids]
        shape = dataclasses.replace(self._shape, max_tokens=capacity)
        ranks = VirtualGroup(shape, batches, [self._experts] * RANKS, None).ranks

        def round_trip(rank: Rank) -> None:
            rank.make_plan()
            _combine(rank, None)

        return 1e3 * max(self._times([(rank, functools.partial(round_trip, rank)) for rank in ranks]))

    def product_teraflops(self, routing: Routing) -> dict[str, list[float]]:
        """The first projection's three products on one unbalanced rank, which PyTorch's can also make."""
        rank = self._group(routing, UNBALANCED, self._batches(routing))[0]
        matrices = self._experts.gate_up
        ends = rank.plan._segment_ends[: len(matrices)]
        inputs, outputs = (
            torch.randn(rank.plan.NvS, n, dtype=_DTYPE, device=self._device) for n in matrices.shape[:0:-1]
        )
        ours = functools.partial(HopperArithmetic, rank.plan, "swiglu")  # each has counters for only one pass
        gradients = torch.empty_like(matrices)
        results = torch.empty_like(inputs), torch.empty_like(outputs)
        calls: dict[str, list[Callable[[], object]]] = {
            "Tercet": [
                lambda: ours().make_outputs(inputs, results[1], Matrices(matrices, None)),
                lambda: ours().make_inputs(results[0], outputs, Matrices(matrices, None)),
                lambda: ours().make_matrices(inputs, outputs, Matrices(gradients, None)),
            ]
        }
        if hasattr(torch, "_grouped_mm"):
            calls["PyTorch"] = [
                lambda: torch._grouped_mm(inputs, matrices.mT, ends),
                lambda: torch._grouped_mm(outputs, matrices, ends),
                lambda: torch._grouped_mm(outputs.T, inputs, ends),
            ]
        flops = 2 * int(ends[-1]) * matrices[0].numel()
        times = [self._times([(rank, call) for call in rivals]) for rivals in zip(*calls.values(), strict=True)]
        return {name: [flops / ms[i] / 1e9 for ms in times] for i, name in enumerate(calls)}

    def _batches(self, routing: Routing) -> list[ep_cases.Batch]:
        return [ep_cases.draw_batch(self._shape, ids, _DTYPE) for ids in routing.ids]

    def _group(self, routing: Routing, variant: str, batches: Sequence[ep_cases.Batch]) -> list[Rank]:
        slots = None if variant == UNBALANCED else self._slots
        return VirtualGroup(routing.shape_for(variant, self._shape), batches, [self._experts] * RANKS, slots).ranks

    def _times(self, calls: Sequence[RankCall]) -> list[float]:
        """Each call's median in milliseconds."""
        return list(map(statistics.median, self._samples(calls, calls, self._repeats)))

    def _samples(self, calls: Sequence[RankCall], warm_up: Sequence[RankCall], count: int) -> list[list[float]]:
        events: list[list[list[torch.cuda.Event]]] = [[] for _ in calls]
        for rank, call in warm_up:
            self._refresh(rank)
            call()
        for _ in range(count):
            for index in self._shuffler.sample(range(len(calls)), len(calls)):
                rank, call = calls[index]
                self._refresh(rank)
                start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
                start.record()
                call()
                end.record()
                events[index].append([start, end])
        torch.cuda.synchronize()
        for rank, _ in calls:
            rank.engine.channel.check()
        return [[start.elapsed_time(end) for start, end in pairs] for pairs in events]

    def _refresh(self, rank: Rank) -> None:
        refresh(rank)
        torch.cuda._sleep(1_000_000)  # lets the host get ahead


def largest_error(shape: LayerShape, routing: Routing) -> float:
    """All ranks in lockstep, each with experts of its own but narrow ones, against float64.

    Overlap must change no bit."""
    shape = dataclasses.replace(shape, inner_size=CHECKED_INNER_SIZE)
    batches = [ep_cases.draw_batch(shape, ids, _DTYPE) for ids in routing.ids]
    device = routing.ids.device
    experts = ep_cases.draw_experts(shape, shape.num_experts, _DTYPE, device)
    shares = list(map(Experts, experts.gate_up.chunk(RANKS), experts.down.chunk(RANKS)))
    group = VirtualGroup(shape, batches, shares, Arena(RANKS, device))
    got: list[tuple[Tensor, ...]] = []
    for name, schedule in ep_overlap.schedules_for(group.ranks[0]).items():
        steps = group.together(functools.partial(Rank.step, schedule=schedule))
        results = [(output, back.hidden, back.weights, *(back.experts or ())) for output, back in steps]
        got = got or results
        if not all(map(torch.equal, itertools.chain(*got), itertools.chain(*results))):
            raise FloatingPointError(f"the layer is wrong: {name}, its results change")
    x, ids, weights, gradient = map(torch.cat, zip(*batches, strict=True))
    expected = dense_experts(x, ids, weights, *experts, gradient)
    errors = map(relative_error, map(torch.cat, zip(*got, strict=True)), expected)
    return float(torch.tensor(list(errors)).max())  # which keeps a NaN


def _dispatch(rank: Rank, outside: Tensor | None) -> None:
    channel = rank.engine.channel
    rows = channel.window.rows if outside is None else outside
    channel.dispatch(rank.plan, None, Rows(rank.batch.x, rank.batch.weights), Rows(rows, channel.window.weights))


def _combine(rank: Rank, outside: Tensor | None) -> None:
    channel = rank.engine.channel
    results = torch.empty_like(rank.batch.x), torch.empty_like(rank.batch.weights)
    channel.combine(rank.plan, (channel.window.rows if outside is None else outside, channel.window.weights), results)


def _bytes_moved(rank: Rank, call: str, zero_copy: bool) -> tuple[int, int]:
    """Counts rows from the plan. A head is the row in which a token crosses; the others are its duplicates."""
    plan, window = rank.plan, rank.engine.channel.window
    links = plan._links[: int(plan._segment_ends[-1])]
    is_head = (links >= 0) & (links % 2 == 1)
    padding = int((links < 0).sum())
    duplicates = len(links) - padding - int(is_head.sum())
    # In place, only a head with duplicates is touched again.
    heads = int((is_head & (links > 1)).sum() if zero_copy else is_head.sum())
    sent = plan.dst[plan.dst >= 0]
    rows = len(rank.batch.x) + len(sent) + heads + duplicates
    if call == "dispatch":
        rows += padding + (0 if zero_copy else heads)
    else:
        rows += heads
    return rows * window.row.bytes, int((sent // plan.NvS != window.rank).sum()) * window.row.bytes
