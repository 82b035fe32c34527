"""summary.json, and report.html: one page with no script, which loads nothing."""

import base64
import contextlib
import html
import io
import json
import warnings
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from tercet.machine import device_name
from tercet.rl._episode import Message, command_of
from tercet.train import files
from tercet.train.run_folder import METRICS, SUMMARY

REPORT = "report.html"
VERSION = 1

_BEFORE, _AFTER = "#a9b1bb", "#2563c9"
_PHASES = {
    "pretrain": "pretraining",
    "finetune": "fine-tuning",
    "prepare": "preparing sandboxes",
    "generate": "RL: generating",
    "commands": "RL: commands",
    "judge": "RL: judging",
    "update": "RL: updating",
}
_STYLE = """
body { font: 16px/1.5 system-ui, sans-serif; color: #1c2430; max-width: 68rem; margin: 2rem auto; padding: 0 1rem }
.grid { display: grid; grid-template-columns: repeat(auto-fit, minmax(min(24rem, 100%), 1fr)); gap: 0 2rem }
.grid > * { min-width: 0 }
h2 { font-size: 1.1rem; margin: 1.5rem 0 .2rem } img { width: 100% } .lead { font-size: 1.3rem }
.note { color: #56606e; font-size: .9rem; margin: 0 }
pre { background: #f3f5f8; padding: .6rem; margin: .2rem 0 1rem; white-space: pre-wrap; overflow-wrap: anywhere }
"""


def write(out: Path, summary: Mapping[str, Any], device: torch.device) -> None:
    summary = {**summary, "device": device_name(device)}
    files.write_versioned(out / SUMMARY, VERSION, summary)
    folders = {"pretrain": out / "pretrain", "finetune": out / "finetune", "rl": out}
    curves = {name: _steps(folder / METRICS) for name, folder in folders.items()}
    files.write_whole(out / REPORT, page(summary, curves).encode(errors="replace").decode())
    print(f"\nWrote {out / SUMMARY} and {out / REPORT}", flush=True)


def page(summary: Mapping[str, Any], curves: Mapping[str, Sequence[Mapping[str, Any]]]) -> str:
    samples = "".join(
        f'<div class="grid">{_transcript("Before RL", pair["before"])}{_transcript("After RL", pair["after"])}</div>'
        for pair in summary.get("samples", ())
    )
    return f"""<!doctype html>
<html lang="en"><head><meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<title>Tercet run</title><style>{_STYLE}</style></head><body>
<h1>Tercet run</h1>
<p class="lead">{html.escape(_headline(summary))}</p>
<p class="note">{html.escape(" ".join(_facts(summary)))}</p>
<div class="grid">{"".join(_charts(summary, curves))}</div>
{"<h2>The first held-out tasks</h2>" * bool(samples)}{samples}
</body></html>
"""


def _steps(path: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []


def _headline(summary: Mapping[str, Any]) -> str:
    if summary.get("rl_skipped"):
        return f"RL was skipped, since sandboxes cannot run here: {summary['rl_skipped']}"
    if summary.get("stopped"):
        before = summary["heldout_success_before"]
        measured = "" if before is None else f" Held-out success was {before:.2f} before RL."
        return f"The run stopped after {summary['rl_steps']:,} steps: {summary['stopped']}.{measured}"
    if summary["heldout_success_after"] is None:
        return "No held-out tasks were given."
    control = " This is a control: rewards were shuffled within each group." * summary["options"]["shuffle_rewards"]
    before, after = summary["heldout_success_before"], summary["heldout_success_after"]
    masked = summary.get("heldout_masked", {})
    without = (
        " That leaves out {before:,} and {after:,} masked episodes.".format(**masked) if any(masked.values()) else ""
    )
    return f"Held-out success was {before:.2f} before RL, and {after:.2f} after.{without}{control}"


def _facts(summary: Mapping[str, Any]) -> Iterator[str]:
    if "parameters" in summary:
        yield "{parameters:,} parameters, pretrained to {heldout_bits_per_byte:.2f} bits per held-out byte.".format(
            **summary
        )
    if "episodes" in summary:
        yield (
            "{episodes:,} episodes ran {commands:,} commands in microVMs. {full_cycle_episodes:,} episodes were "
            "forked, snapshotted, paused and judged in a fork; {masked_episodes:,} were masked. "
            "{retries:,} commands or checks were retried."
        ).format(**summary)
    yield f"{summary['total_seconds'] / 60:.1f} minutes on {summary['device']}."


def _charts(summary: Mapping[str, Any], curves: Mapping[str, Sequence[Mapping[str, Any]]]) -> Iterator[str]:
    if summary["heldout_success_after"] is not None:
        overall = {when: summary[f"heldout_success_{when}"] for when in ("before", "after")}
        rows = [("all tasks", overall), *summary["heldout_by_kind"].items()][:20]
        rows = [(kind, row) for kind, row in rows if None not in row.values()]
        axes = _axes("mean reward", "")
        axes.set(xlim=(0, 1.08), xticks=np.linspace(0, 1, 6))
        _paired_bars(axes, [kind[:30] for kind, _ in rows], {when: [row[when] for _, row in rows] for when in overall})
        yield _section("Held-out success", f"{summary['heldout_episodes']:,} episodes, sampled at temperature 1.", axes)
    for name, title, field, label in (
        ("rl", "Reward in training", "reward", "mean reward"),
        ("pretrain", "Pretraining loss", "loss", "nats per token"),
        ("finetune", "Fine-tuning loss", "loss", "nats per token of the assistant"),
    ):
        if points := [(step["step"], step[field]) for step in curves[name] if step[field] is not None]:
            axes = _axes("step", label)
            steps, values = np.array(points).T
            window = np.ones(min(10, len(points))) / min(10, len(points))
            axes.plot(steps, values, color=_BEFORE, linewidth=0.8)
            axes.plot(np.convolve(steps, window, "valid"), np.convolve(values, window, "valid"), color=_AFTER)
            if name == "rl":
                axes.set_ylim(-0.02, 1.02)
            yield _section(title, "Each step, and the mean of ten.", axes)
    if (load := summary.get("expert_load", {})).get("after"):
        axes = _axes("experts of each sparse layer", "tokens, over an even share")
        for offset, when, colour in (-0.2, "before", _BEFORE), (0.2, "after", _AFTER):
            tokens = np.array(load[when])
            layers, experts = tokens.shape
            places = np.arange(layers)[:, None] * (experts + 1) + np.arange(experts)
            shares = tokens / tokens.mean(1, keepdims=True)
            axes.bar(places.ravel() + offset, shares.ravel(), 0.4, color=colour, label=f"{when} balancing")
        axes.set_xticks(places.mean(1), [str(layer + 1) for layer in range(layers)])
        axes.axhline(1, color="black", linewidth=0.6)
        _legend(axes)
        yield _section("Expert load", "Pretraining's last ten steps, routed without and with the balancing bias.", axes)
    axes = _axes("seconds", "")
    seconds = {label: summary["seconds"][phase] for phase, label in _PHASES.items() if phase in summary["seconds"]}
    axes.bar_label(axes.barh(list(seconds), list(seconds.values()), color=_AFTER), fmt="%.0f", padding=3)
    axes.invert_yaxis()
    yield _section("Where the time went", "Wall-clock time. RL's includes the evaluations.", axes)


def _axes(horizontal: str, vertical: str) -> Axes:
    axes = Figure((5.6, 3.4), layout="constrained").add_subplot(xlabel=horizontal, ylabel=vertical)
    axes.spines[["top", "right"]].set_visible(False)
    return axes


def _paired_bars(axes: Axes, labels: Sequence[str], values: Mapping[str, Sequence[float]]) -> None:
    places = np.arange(len(labels))
    for offset, when, colour in (-0.2, "before", _BEFORE), (0.2, "after", _AFTER):
        bars = axes.barh(places + offset, values[when], 0.4, color=colour, label=f"{when} RL")
        axes.bar_label(bars, fmt="%.2f", padding=3, fontsize=8)
    axes.set_yticks(places, labels, parse_math=False)
    axes.invert_yaxis()
    _legend(axes)


def _legend(axes: Axes) -> None:
    axes.legend(loc="lower center", bbox_to_anchor=(0.5, 1), ncols=2, frameon=False)


def _section(title: str, note: str, axes: Axes) -> str:
    image = io.BytesIO()
    assert isinstance(axes.figure, Figure)
    # Labels stay text, so the browser finds a font for any script.
    with rc_context({"svg.fonttype": "none"}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from")
        axes.figure.savefig(image, format="svg")
    source = f"data:image/svg+xml;base64,{base64.b64encode(image.getvalue()).decode()}"
    return f'<section><h2>{title}</h2><p class="note">{note}</p><img alt="{title}" src="{source}"></section>'


def _transcript(when: str, episode: Mapping[str, Any]) -> str:
    outcome = f"masked: {episode['failure']}" if episode["reward"] is None else f"reward {episode['reward']:g}"
    text = "\n".join(line.replace("\n", "\n" + " " * 8) for message in episode["messages"] for line in _lines(message))
    if verdict := episode.get("verdict", "").strip():
        text += "\ncheck:  " + verdict.replace("\n", "\n" + " " * 8)
    return f'<div><p class="note">{when}, {html.escape(outcome)}</p><pre>{html.escape(text)}</pre></div>'


def _lines(message: Message) -> Iterator[str]:
    label = {"user": "task:   ", "assistant": "answer: ", "tool": "output: "}[message["role"]]
    if message.get("content") or not message.get("tool_calls"):
        yield f"{label}{message.get('content') or ''}"
    for call in message.get("tool_calls", ()):
        shown = json.dumps(call.get("function"))
        with contextlib.suppress(ValueError):
            shown = command_of(call)
        yield f"runs:   {shown}"
