"""The chart of `tercet bench kda`: each row's times beside its floor."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path

_BAR_INCHES = 0.125


@dataclasses.dataclass(frozen=True)
class Times:
    label: str
    floor_ms: float
    ms: dict[str, float]  # of each implementation that ran


def prepare(path: Path) -> None:
    """Finds a path's faults before minutes of measuring."""
    if path.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise ValueError(f"--chart {path} must end in .png, .svg or .pdf")
    path.parent.mkdir(parents=True, exist_ok=True)


def draw(path: Path, title: str, names: Sequence[str], rows: Sequence[Times]) -> None:
    """Rows differ by a factor of thousands, so bars are in multiples of each one's floor."""
    from matplotlib.figure import Figure

    pitch = len(names) + 1
    figure = Figure(figsize=(10, 1.2 + _BAR_INCHES * pitch * len(rows)), layout="constrained")
    panel = figure.subplots()
    for place, name in enumerate(names):
        timed = [(i * pitch + place, row) for i, row in enumerate(rows) if name in row.ms]
        bars = panel.barh([y for y, _ in timed], [row.ms[name] / row.floor_ms for _, row in timed], 1, label=name)
        panel.bar_label(bars, [f"{row.ms[name]:.3g} ms" for _, row in timed], padding=3, fontsize=7)
    panel.axvline(1, color="black", linestyle="--", linewidth=1, label="the floor")
    panel.set_yticks([i * pitch + (len(names) - 1) / 2 for i in range(len(rows))], [row.label for row in rows])
    panel.set(xscale="log", xlabel="time, in multiples of the memory floor", ylim=(pitch * len(rows) - 1, -1))
    panel.set_xlim(min(0.8, panel.get_xlim()[0]), 1.4 * panel.get_xlim()[1])
    panel.xaxis.set_major_formatter("{x:g}")
    panel.tick_params(labelsize=9)
    panel.legend(loc="upper right")
    figure.suptitle(title)
    figure.savefig(path, dpi=110)
    print(f"Wrote {path}")
