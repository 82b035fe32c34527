"""How much of a layer's communication is hidden behind its products, on one GPU with virtual ranks."""

import dataclasses
import functools
import math
import random
import re
import statistics
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from tercet.bench.ep_layer import Rank
from tercet.bench.ep_virtual import refresh
from tercet.ep._arithmetic import Matrices
from tercet.ep._engine import Manner, Saved
from tercet.ep._overlap import Schedule, choose_schedule

ALONE, IN_TURN = "arithmetic alone", "in turn"

_RESERVED_MULTIPROCESSORS = (32, 16)
_ARITHMETIC = ("grouped_product", "activate")


class Kernel(NamedTuple):
    name: str
    start_ms: float
    end_ms: float

    @property
    def is_arithmetic(self) -> bool:
        return self.name in _ARITHMETIC


@dataclasses.dataclass(frozen=True)
class Timing:
    """A layer's forward and backward pass, as the mean over the ranks."""

    name: str
    reserved: int | None  # multiprocessors, if it overlaps
    rounds_ms: list[float]
    timeline: list[Kernel]  # of one step, on the rank that lends the most

    @property
    def ms(self) -> float:
        return statistics.mean(self.rounds_ms)

    @property
    def covered(self) -> float:
        """The part of the other kernels' time during which a kernel of the arithmetic runs too."""
        others = [kernel for kernel in self.timeline if not kernel.is_arithmetic]
        arithmetic = _busy_ms([kernel for kernel in self.timeline if kernel.is_arithmetic])
        return 1 - (_busy_ms(self.timeline) - arithmetic) / _busy_ms(others) if others else math.nan


def hidden_part(alone: Timing, in_turn: Timing, overlapped: Timing) -> tuple[float, float]:
    """Of the time that communication adds to the arithmetic, the part that overlap saves; and its standard error."""
    part = (in_turn.ms - overlapped.ms) / (in_turn.ms - alone.ms)
    rounds = zip(alone.rounds_ms, in_turn.rounds_ms, overlapped.rounds_ms, strict=True)
    misses = [(slow - fast) - part * (slow - least) for least, slow, fast in rounds]
    spread = statistics.stdev(misses) / math.sqrt(len(misses)) if len(misses) > 1 else math.nan
    return part, spread / (in_turn.ms - alone.ms)


def schedules_for(rank: Rank) -> dict[str, Schedule | None]:
    choose = functools.partial(choose_schedule, rank.engine.channel, rank.engine.inner_width)
    return {IN_TURN: None} | {f"overlapped on {n}": found for n in _RESERVED_MULTIPROCESSORS if (found := choose(n))}


def in_turn_on(multiprocessors: int) -> str:
    return f"{IN_TURN} on {multiprocessors}"


def time_schedules(ranks: Sequence[Rank], schedules: dict[str, Schedule | None], rounds: int) -> dict[str, Timing]:
    """Steps follow each other without a pause, as in training."""
    refresh(ranks[0])
    saved = _saved_by(ranks[0])
    steps: dict[str, Callable[[Rank], object]] = {ALONE: functools.partial(_arithmetic_alone, saved=saved)}
    steps |= {name: functools.partial(Rank.step, schedule=schedule) for name, schedule in schedules.items()}
    for count in (schedule.multiprocessors for schedule in schedules.values() if schedule):
        steps[in_turn_on(count)] = functools.partial(_confined_step, multiprocessors=count)
    times: dict[str, list[float]] = {name: [] for name in steps}
    shuffler = random.Random(0)
    for _ in range(1 + rounds):
        order = shuffler.sample(list(steps), len(steps))
        events = {name: [_timed(steps[name], rank) for rank in ranks] for name in order}
        torch.cuda.synchronize()
        for name, pairs in events.items():
            times[name].append(statistics.mean(start.elapsed_time(end) for start, end in pairs))
    lender = max(ranks, key=lambda rank: int(rank.plan.remote_stats[1]))
    lender.engine.channel.check()
    reserved = {name: schedule.multiprocessors for name, schedule in schedules.items() if schedule}
    return {
        name: Timing(name, reserved.get(name), times[name][1:], _timeline(step, lender)) for name, step in steps.items()
    }


def _confined_step(rank: Rank, multiprocessors: int) -> None:
    with rank.engine.channel.confined(multiprocessors):
        rank.step()


def _timed(step: Callable[[Rank], object], rank: Rank) -> tuple[torch.cuda.Event, torch.cuda.Event]:
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    refresh(rank)
    start.record()
    step(rank)
    end.record()
    return start, end


def _saved_by(rank: Rank) -> Saved:
    x, ids, weights, _ = rank.batch
    return rank.engine.forward(x, ids, weights, rank.experts, Manner("swiglu"), keep=True)[1]


def _arithmetic_alone(rank: Rank, saved: Saved) -> None:
    """A step's six products and two activations, on rows that are there already."""
    window, arithmetic = rank.engine.channel.window, rank.engine.arithmetic(rank.plan, "swiglu")
    slots = [pool[window.rank] for pool in rank.engine.pools]
    gate_up, down = map(Matrices, rank.experts, slots)
    gradients = list(map(Matrices, map(torch.empty_like, rank.experts), slots))
    projected, values, back = (saved.rows.new_empty(rank.plan.NvS, n * rank.engine.inner_width) for n in (2, 1, 2))
    arithmetic.make_outputs(saved.rows, projected, gate_up)
    arithmetic.activate(projected, saved.weights, values)
    arithmetic.make_outputs(values, window.rows, down)
    arithmetic.make_inputs(values, window.rows, down)
    arithmetic.activate_backward(projected, saved.weights, values, (back, window.weights))
    arithmetic.make_matrices(values, window.rows, gradients[1])
    arithmetic.make_inputs(window.rows, back, gate_up)
    arithmetic.make_matrices(saved.rows, back, gradients[0])


def _timeline(step: Callable[[Rank], object], rank: Rank) -> list[Kernel]:
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        refresh(rank)
        torch.cuda._sleep(50_000_000)  # so that the host is ahead, as it is in the timed steps
        step(rank)
        torch.cuda.synchronize()
    events = sorted((e for e in profile.events() if e.device_type.name == "CUDA"), key=lambda e: e.time_range.start)
    events = events[1 + max(index for index, event in enumerate(events) if "spin_kernel" in event.name) :]
    origin = events[0].time_range.start
    return [
        Kernel(_short_name(e.name), (e.time_range.start - origin) / 1e3, (e.time_range.end - origin) / 1e3)
        for e in events
    ]


def _short_name(name: str) -> str:
    ours = re.search(r"tercet::ep::cuda::\(anonymous namespace\)::(\w+)", name)
    return ours[1] if ours else "other"


def _busy_ms(kernels: Sequence[Kernel]) -> float:
    """They are in the order of their starts."""
    busy = end = 0.0
    for kernel in kernels:
        busy += max(0.0, kernel.end_ms - max(end, kernel.start_ms))
        end = max(end, kernel.end_ms)
    return busy
