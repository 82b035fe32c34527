"""Loss curves as pictures."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path


def trailing_mean(values: Sequence[float], span: int) -> list[float]:
    return [sum(values[max(0, end - span) : end]) / min(end, span) for end in range(1, len(values) + 1)]


def plot_losses(
    path: Path, title: str, curves: Mapping[str, Sequence[float]], levels: Mapping[str, float], unit: str = "byte"
) -> None:
    """Draws `curves` (nats at each step) and horizontal `levels` (bits), all in bits per `unit`."""
    from matplotlib.figure import Figure  # late, since only one rank draws

    figure = Figure(figsize=(8, 4.5), layout="constrained")
    axes = figure.subplots()
    for index, (label, losses) in enumerate(curves.items()):
        bits = [loss / math.log(2) for loss in losses]
        steps = range(1, len(bits) + 1)
        span = min(100, max(1, len(bits) // 40))
        axes.plot(steps, bits, color=f"C{index}", alpha=0.25, linewidth=0.7, marker="o" if len(bits) < 20 else "")
        label_with_span = f"{label}, mean of {span} steps" if span > 1 else label
        axes.plot(steps, trailing_mean(bits, span), "--" if index else "-", color=f"C{index}", label=label_with_span)
    for index, (label, level) in enumerate(levels.items(), start=len(curves)):
        axes.axhline(level, color=f"C{index}", linestyle="--", linewidth=1.2, label=f"{label}: {level:.2f}")
    axes.set(title=title, xlabel="step", ylabel=f"bits per {unit}", xlim=(0, None), ylim=(0, None))
    axes.locator_params(axis="x", integer=True)
    axes.grid(alpha=0.3)
    axes.legend(loc="upper right")
    figure.savefig(path, dpi=120)
