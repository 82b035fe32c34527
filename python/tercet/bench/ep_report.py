"""The tables and the charts of `tercet bench ep`."""

from collections.abc import Iterable, Sequence
from pathlib import Path

from tercet.bench.ep_cases import UNBALANCED, VARIANTS
from tercet.bench.ep_layer import Point
from tercet.bench.ep_overlap import ALONE, IN_TURN, Timing, hidden_part, in_turn_on

NVLINK_BYTES_PER_MS = 450e6  # an H100's, in one direction, from its data sheet

_MIB = 2**20
_KINDS = {
    "products": ("grouped_product",),
    "activation": ("activate",),
    "dispatch": ("scatter", "expand"),
    "combine": ("fold", "gather"),
    "weights and their gradients": ("lend", "collect"),
}


def print_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    lines = [header, *rows]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        print("  ".join(cell.rjust(width) for cell, width in zip(line, widths, strict=True)))
    print(flush=True)


def print_layer(points: Sequence[Point]) -> None:
    baseline = {point.maxvio: point.layer_ms for point in points if point.variant == UNBALANCED}
    print("The slowest rank's layer, forward and backward. Its time includes the weight copies that are beside it.")
    print_table(
        (
            "maxvio",
            "fullest rank",
            "",
            "layer ms",
            "of unbalanced",
            "weight copies ms",
            "on NVLink (model)",
            "experts copied",
            "peak MiB",
        ),
        (
            (
                f"{p.maxvio:.2f}",
                f"{p.rank_imbalance:+.1%}",
                p.variant,
                f"{p.layer_ms:.2f} +- {p.layer_error_ms:.2f}",
                f"{p.layer_ms / baseline[p.maxvio]:.3f}",
                f"{p.copying_ms:.2f}",
                f"{p.copied_bytes / NVLINK_BYTES_PER_MS:.2f}",
                str(p.copies),
                f"{p.peak_bytes / _MIB:,.0f}",
            )
            for p in points
        ),
    )
    for variant in VARIANTS:
        first, *_, last = (point for point in points if point.variant == variant)
        time, memory = last.layer_ms / first.layer_ms - 1, last.peak_bytes / first.peak_bytes - 1
        print(
            f"{variant}: from maxvio {first.maxvio:.1f} to {last.maxvio:.1f}, time {time:+.1%} and memory {memory:+.1%}"
        )
    print(flush=True)


def print_overlap(timings_by_weights: dict[str, dict[str, Timing]]) -> None:
    print("Forward and backward, as the mean of the ranks. 'On N' gives communication that many multiprocessors.")
    print("'Covered' is the part of the other kernels' time during which arithmetic runs too. 'Saved' is the part")
    print("of the time that communication adds to the arithmetic, in turn, which overlap takes off again.")

    def cells(timing: Timing, timings: dict[str, Timing]) -> list[str]:
        if timing.reserved is None:
            return ["", "", ""]
        rivals = (timings[in_turn_on(timing.reserved)], timings[IN_TURN])
        parts = (hidden_part(timings[ALONE], rival, timing) for rival in rivals)
        return [f"{timing.covered:.1%}", *(f"{part:.0%} +- {error:.0%}" for part, error in parts)]

    print_table(
        ("weights", "", "ms", "covered", "saved, of in turn on as many", "of in turn on all"),
        (
            (weights, name, f"{timing.ms:.2f}", *cells(timing, timings))
            for weights, timings in timings_by_weights.items()
            for name, timing in timings.items()
        ),
    )


def draw_timelines(path: Path, title: str, timings: Sequence[Timing]) -> None:
    from matplotlib.figure import Figure
    from matplotlib.patches import Patch

    figure = Figure(figsize=(12, 1.1 + 1.2 * len(timings)), layout="constrained")
    figure.suptitle(title)
    for panel, timing in zip(figure.subplots(len(timings), sharex=True, squeeze=False).flat, timings, strict=True):
        for kernel in timing.timeline:
            colour = next((f"C{i}" for i, names in enumerate(_KINDS.values()) if kernel.name in names), "gray")
            bar = (kernel.start_ms, kernel.end_ms - kernel.start_ms)
            panel.broken_barh([bar], (kernel.is_arithmetic - 0.4, 0.8), facecolor=colour, edgecolor="white", lw=0.2)
        panel.set_yticks([0, 1], ["communication", "arithmetic"])
        panel.set_title(timing.name, loc="left", fontsize=10)
    panel.set_xlabel("ms")
    kinds = [Patch(color=f"C{i}", label=kind) for i, kind in enumerate(_KINDS)]
    kinds.append(Patch(color="gray", label="planning and barriers"))
    figure.legend(handles=kinds, loc="outside lower center", ncols=len(kinds), frameon=False)
    figure.savefig(path, dpi=100)
    print(f"Wrote {path}\n")


def draw_chart(path: Path, title: str, points_by_shape: dict[str, list[Point]]) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 0.4 + 3.4 * len(points_by_shape)), layout="constrained")
    figure.suptitle(title)
    panels = figure.subplots(len(points_by_shape), 2, squeeze=False)
    for (time_panel, memory_panel), (name, points) in zip(panels, points_by_shape.items(), strict=True):
        for variant, marker in zip(VARIANTS, "o^s", strict=True):
            series = [point for point in points if point.variant == variant]
            places = range(len(series))
            time_panel.plot(places, [point.layer_ms for point in series], marker=marker, label=variant)
            memory_panel.plot(places, [point.peak_bytes / _MIB for point in series], marker=marker)
        for panel, label in (
            (time_panel, "slowest rank, forward + backward (ms)"),
            (memory_panel, "peak memory (MiB)"),
        ):
            panel.set_xticks(places, [f"{point.maxvio:.1f}" for point in series])
            panel.set(title=name, xlabel="maxvio", ylabel=label, ylim=(0, 1.1 * panel.get_ylim()[1]))
            panel.grid(alpha=0.3)
        time_panel.legend(loc="lower right")
    figure.savefig(path, dpi=110)
    print(f"Wrote {path}")
