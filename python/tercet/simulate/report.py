"""The table, the JSON and the chart."""

import dataclasses
import json
import statistics
from collections.abc import Callable, Iterable
from pathlib import Path

from tercet.bench.ep_report import print_table
from tercet.simulate.costs import Cost, Layer
from tercet.simulate.strategies import Setting

Steps = dict[str, dict[int, Cost]]  # by strategy and step; each is the mean of the step's layers

LABEL = "A model, not a measurement"

_MIB = 2**20
_PANELS: dict[str, Callable[[Cost], float]] = {
    "slowest rank (ms)": lambda cost: cost.total_ms,
    "on the network (MiB)": lambda cost: (cost.network_row_bytes + cost.network_expert_bytes) / _MIB,
    "within nodes (MiB)": lambda cost: (cost.node_row_bytes + cost.node_expert_bytes) / _MIB,
    "memory for each layer (MiB)": lambda cost: cost.layer_memory_bytes / _MIB,
    "memory that layers share (MiB)": lambda cost: cost.shared_memory_bytes / _MIB,
    "fullest rank / mean": lambda cost: cost.fullest_rank_over_mean,
}


def mean(costs: Iterable[Cost]) -> Cost:
    return Cost(*map(statistics.fmean, zip(*map(dataclasses.astuple, costs), strict=True)))


def print_text(steps: Steps, setting: Setting, layer: Layer, source: str) -> None:
    means = [mean(costs.values()) for costs in steps.values()]
    print(f"{LABEL}: bytes are counted, and times follow from the cluster's rates, with no overlap.")
    print(f"Cluster  {setting.cluster}")
    print(f"Routing  {source}")
    print(f"Layer    {layer.hidden_size} x {layer.inner_size} in bfloat16, {_passes(setting)}\n")

    def row(label: str, figure: Callable[[Cost], float], form: str = ",.0f") -> list[str]:
        return [label, *(format(figure(cost), form) for cost in means)]

    def peak(label: str) -> list[str]:
        return [f"peak {label}", *(f"{max(map(_PANELS[label], costs.values())):,.0f}" for costs in steps.values())]

    print_table(
        [f"one layer, mean of {len(next(iter(steps.values())))} steps", *steps],
        [
            *(row(label, _PANELS[label], ",.2f") for label in ("fullest rank / mean", "slowest rank (ms)")),
            row("of which products", lambda cost: cost.compute_ms, ",.2f"),
            row("moving rows", lambda cost: cost.rows_ms, ",.2f"),
            row("moving experts", lambda cost: cost.experts_ms, ",.2f"),
            row("on the network (MiB)", _PANELS["on the network (MiB)"]),
            row("of which experts", lambda cost: cost.network_expert_bytes / _MIB),
            row("within nodes (MiB)", _PANELS["within nodes (MiB)"]),
            row("of which experts", lambda cost: cost.node_expert_bytes / _MIB),
            row("moved to rebalance, untimed (MiB)", lambda cost: cost.migration_bytes / _MIB),
            peak("memory for each layer (MiB)"),
            peak("memory that layers share (MiB)"),
        ],
    )


def print_json(steps: Steps, setting: Setting, layer: Layer, source: str) -> None:
    strategies = {
        name: [{"step": step, "total_ms": cost.total_ms, **dataclasses.asdict(cost)} for step, cost in costs.items()]
        for name, costs in steps.items()
    }
    inputs = {**dataclasses.asdict(setting), **layer._asdict(), "routing": source}
    print(json.dumps({"version": 1, "label": LABEL, **inputs, "strategies": strategies}, indent=2))


def draw(path: Path, steps: Steps, setting: Setting) -> None:
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator

    figure, cluster = Figure(figsize=(12, 6), layout="constrained"), setting.cluster
    figure.suptitle(f"{LABEL}: one layer on {cluster.nodes} x {cluster.ranks_per_node} ranks, {_passes(setting)}")
    for panel, (label, value) in zip(figure.subplots(2, 3).flat, _PANELS.items(), strict=True):
        for (name, costs), marker in zip(steps.items(), "s^oD", strict=False):
            panel.plot(list(costs), list(map(value, costs.values())), marker=marker, markersize=3, label=name)
        panel.set(xlabel="step", title=label, ylim=(0, 1.1 * panel.get_ylim()[1]))
        panel.xaxis.set_major_locator(MaxNLocator(integer=True))
        panel.grid(alpha=0.3)
    figure.axes[0].legend(loc="lower right")
    figure.savefig(path, dpi=100)


def _passes(setting: Setting) -> str:
    return "forward and backward" if setting.is_training else "forward only"
