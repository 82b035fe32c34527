"""Measurements with a real process for each rank, on the CPU or on a GPU each."""

import functools
import importlib
import importlib.util
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist

from tercet.bench import ep_cases
from tercet.bench.ep_cases import UNBALANCED, VARIANTS, Batch, Routing
from tercet.bench.ep_layer import Point, Rank
from tercet.ep._channel import Channel
from tercet.ep._connect import connect
from tercet.ep._engine import Engine
from tercet.ep._engines import LayerShape, find_engine, layer_geometry
from tercet.ep._group import Group
from tercet.ep._window import RowFormat

Call = Callable[[], object]
# Gives a library's dispatch, its combine, and what frees them.
Library = Callable[[LayerShape, Batch], tuple[Call, Call, Call]]


class Processes:
    def __init__(self, shape: LayerShape, device: torch.device, repeats: int) -> None:
        self._shape, self._repeats = shape, repeats
        self._group = Group(None, None, None)
        self._row = RowFormat(shape.hidden_size, torch.bfloat16 if device.type == "cuda" else torch.float32, device)
        own = layer_geometry(self._group.size, shape, self._row).own_experts(self._group.rank)
        self._experts = ep_cases.draw_experts(shape, len(own), self._row.dtype, device)
        self.transport = ""

    def layer_points(self, routing: Routing) -> Iterator[Point]:
        batch = ep_cases.draw_batch(self._shape, routing.ids[self._group.rank], self._row.dtype)
        ranks = [Rank(self._engine(routing, variant), batch, self._experts) for variant in VARIANTS]
        self.transport = ranks[0].engine.channel.transport.name
        for rank in ranks:
            rank.make_plan()
        layer_ms = self._samples([rank.step for rank in ranks])
        gradients = [x.clone() for x in self._experts]
        copying_ms = map(
            statistics.median, self._samples([functools.partial(r.copy_weights, gradients) for r in ranks])
        )
        for variant, rank, layer, copying in zip(VARIANTS, ranks, layer_ms, copying_ms, strict=True):
            peak_bytes = int(_largest(rank.peak_bytes()))
            rank.engine.channel.check()
            yield Point.of(variant, routing, layer, copying, peak_bytes, rank)

    def library_times(self, routing: Routing) -> dict[str, list[float]]:
        """Dispatch with its planning, and combine, of bfloat16 rows in each library that is installed."""
        batch = ep_cases.draw_batch(self._shape, routing.ids[self._group.rank], torch.bfloat16)
        libraries: dict[str, Library] = {"Tercet": functools.partial(_moonep_interface, "tercet.ep")}
        if self._row.device.type == "cuda" and importlib.util.find_spec("moonep"):
            libraries["MoonEP"] = functools.partial(_moonep_interface, "moonep")
        if self._row.device.type == "cuda" and importlib.util.find_spec("deep_ep"):
            libraries["DeepEP"] = _deep_ep
        times = {}
        for name, library in libraries.items():
            dispatch, combine, destroy = library(self._shape, batch)
            times[name] = list(map(statistics.median, self._samples([dispatch, combine], in_order=True)))
            destroy()
        return times

    def _engine(self, routing: Routing, variant: str) -> Engine:
        shape = routing.shape_for(variant, self._shape)
        if variant != UNBALANCED:
            return find_engine(self._group, shape, self._row)
        transport = connect(self._group, layer_geometry(self._group.size, shape, self._row), self._row, shape.transport)
        return Engine(Channel(self._group, transport), shape.inner_size, None)

    def _samples(self, calls: Sequence[Call], *, in_order: bool = False) -> list[list[float]]:
        """Each call's times in milliseconds, from when all ranks start it to when the last has finished."""
        times: list[list[float]] = [[] for _ in calls]
        for repeat in range(1 + self._repeats):
            for turn in range(len(calls)):
                index = turn if in_order else (turn + repeat) % len(calls)
                _largest(0)
                times[index].append(_largest(self._time(calls[index])))
        return [each[1:] for each in times]

    def _time(self, call: Call) -> float:
        if self._row.device.type == "cpu":
            began = time.perf_counter()
            call()
            return (time.perf_counter() - began) * 1e3
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        call()
        end.record()
        end.synchronize()
        return float(start.elapsed_time(end))


def _largest(value: float) -> float:
    tensor = torch.tensor(value, dtype=torch.float64)
    dist.all_reduce(tensor, dist.ReduceOp.MAX)
    return float(tensor)


def _moonep_interface(module: str, shape: LayerShape, batch: Batch) -> tuple[Call, Call, Call]:
    sizes = (shape.max_tokens, shape.hidden_size, shape.top_k, shape.num_experts, dist.get_world_size())
    buffer = importlib.import_module(module).Buffer(*sizes, num_sms=32)
    counts = torch.bincount(batch.ids.flatten(), minlength=shape.num_experts).int()
    last: list[Any] = []

    def dispatch() -> None:
        last[:] = buffer.dispatch(batch.x, batch.weights, batch.ids, counts, zero_copy=True)

    return dispatch, lambda: buffer.combine(last[3], last[0], zero_copy=True), buffer.destroy


def _deep_ep(shape: LayerShape, batch: Batch) -> tuple[Call, Call, Call]:
    buffer = importlib.import_module("deep_ep").ElasticBuffer(
        dist.group.WORLD,
        num_max_tokens_per_rank=shape.max_tokens,
        hidden=shape.hidden_size,
        num_topk=shape.top_k,
        use_fp8_dispatch=False,
        explicitly_destroy=True,
    )
    routing = {"topk_idx": batch.ids.long(), "topk_weights": batch.weights, "num_experts": shape.num_experts}
    last: list[Any] = []

    def dispatch() -> None:
        last[:] = buffer.dispatch(batch.x, **routing, expert_alignment=128, num_sms=32, do_expand=True)

    return dispatch, lambda: buffer.combine(last[0], handle=last[3]), buffer.destroy
