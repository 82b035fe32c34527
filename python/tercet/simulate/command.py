"""`tercet ep simulate`."""

import argparse
import collections
import itertools
import os
from collections.abc import Iterable

import torch
from tqdm import tqdm

from tercet import machine
from tercet.bench import kda_chart
from tercet.bench.ep_cases import SHAPES
from tercet.ep._low_latency import MOST_TOKENS
from tercet.ep._trace import Routing, read_trace
from tercet.simulate import report, routing
from tercet.simulate.cluster import Cluster, read_cluster
from tercet.simulate.costs import Cost, Layer, cost_of
from tercet.simulate.strategies import DECODING, Setting, Strategy, strategies_for

_STEPS, _SKEW, _DRIFT = 12, 1.0, 0.02


def run(arguments: argparse.Namespace) -> int:
    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(min(4, machine.usable_threads()))
    cluster = read_cluster(arguments.cluster) if arguments.cluster else Cluster()
    shape = SHAPES[arguments.shape]
    layer = Layer(arguments.hidden_size or shape.hidden_size, arguments.inner_size or shape.inner_size)
    experts, calls, source = _calls(arguments, cluster.ranks)
    kda_chart.prepare(arguments.chart)
    setting = Setting(
        cluster, experts, not arguments.inference, arguments.spare_slots, arguments.period, arguments.tolerance
    )
    steps = simulate(tqdm(calls, unit="call", disable=None, leave=False), setting, layer)
    (report.print_json if arguments.json else report.print_text)(steps, setting, layer, source)
    report.draw(arguments.chart, steps, setting)
    if not arguments.json:
        print(f"Wrote {arguments.chart}")
    return 0


def simulate(calls: Iterable[Routing], setting: Setting, layer: Layer) -> report.Steps:
    layers: dict[int, dict[str, Strategy]] = collections.defaultdict(lambda: strategies_for(setting))
    steps: report.Steps = {name: {} for name in strategies_for(setting)}
    for step, its_calls in itertools.groupby(calls, lambda call: call.step):
        costs: dict[str, list[Cost]] = collections.defaultdict(list)
        for call in its_calls:
            if max(map(len, call.ids)) > MOST_TOKENS:
                steps.pop(DECODING, None)
            for name in steps:
                costs[name].append(cost_of(layers[call.layer][name].decide(call.ids), setting, layer))
        for name in steps:
            steps[name][step] = report.mean(costs[name])
    return steps


def _calls(arguments: argparse.Namespace, ranks: int) -> tuple[int, Iterable[Routing], str]:
    """The number of experts, the calls, and words for them."""
    tokens, seed = arguments.tokens, arguments.seed
    if arguments.trace:
        if arguments.skew is not None or arguments.drift is not None:
            raise ValueError("--skew and --drift shape a synthetic trace, so they cannot go with --trace")
        trace = read_trace(arguments.trace)
        how = f"{tokens:,} tokens a rank, drawn from each call's" if tokens else "its own tokens"
        source = f"{arguments.trace}, {trace.top_k} of {trace.experts} experts, {how}"
        return trace.experts, routing.replay(trace, ranks, tokens, arguments.steps, seed), source
    shape = SHAPES[arguments.shape]
    skew, drift = (usual if x is None else x for x, usual in ((arguments.skew, _SKEW), (arguments.drift, _DRIFT)))
    sizes = (ranks, tokens or shape.max_tokens, shape.top_k)
    source = f"synthetic (skew {skew:g}, drift {drift:g}), {shape.top_k} of {shape.num_experts} experts"
    calls = routing.synthesise(shape.num_experts, sizes, arguments.steps or _STEPS, skew, drift, seed)
    return shape.num_experts, calls, f"{source}, {sizes[1]:,} tokens a rank"
