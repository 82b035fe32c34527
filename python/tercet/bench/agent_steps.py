"""`tercet bench agent`: what a tool step costs, beside the peers, and late in a long run."""

import itertools
import json
import os
import shutil
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

IN_MEMORY = Path("/dev/shm")  # where a sync costs nothing
PEERS = {"langgraph": ("langgraph.graph", "langgraph.checkpoint.sqlite"), "dbos": ("dbos",)}

_WARM_UP = 20
_COUNTED_STEPS = 100
_WINDOW = 50  # steps on either side of the one that is named
_NO_TRACING = {"LANGSMITH_TRACING": "false", "LANGCHAIN_TRACING_V2": "false", "LANGSMITH_TRACING_V2": "false"}


@dataclass(frozen=True)
class Timed:
    milliseconds: list[float]
    stored_bytes: int
    printed: dict[str, Any]


def output_of(command: Sequence[str | Path], text: str = "") -> str:
    done = subprocess.run(
        command, input=text, capture_output=True, text=True, env=os.environ | _NO_TRACING, check=False
    )
    if done.returncode != 0:
        raise OSError(f"{Path(command[0]).name} failed: {done.stderr.strip()[-2000:]}")
    return done.stdout


def commands(program: Path, python: Path, report: Callable[[str], None]) -> dict[str, list[str | Path]]:
    """Each takes a folder and a number of steps."""
    found: dict[str, list[str | Path]] = {"tercet": [program, "time-steps"]}
    for peer, modules in PEERS.items():
        try:
            output_of([python, "-c", f"import {', '.join(modules)}"])
            found[peer] = [python, Path(__file__).with_name("agent_peers.py"), peer]
        except OSError:
            report(f"left out: {python} cannot import {peer} (pip install langgraph langgraph-checkpoint-sqlite dbos)")
    return found


def time_steps(command: Sequence[str | Path], parent: Path, steps: int) -> Timed:
    with tempfile.TemporaryDirectory(prefix="tercet-bench-", dir=parent) as folder:
        printed = json.loads(output_of([*command, folder, str(steps)]))
        stored = sum(file.stat().st_size for file in Path(folder).iterdir())
    gaps = [(end - start) / 1e6 for start, end in itertools.pairwise(printed["nanoseconds"])]
    if len(gaps) != steps:
        raise OSError(f"{command[-1]} took {len(gaps)} steps, not {steps}")
    return Timed(gaps, stored, printed)


def count_syncs(command: Sequence[str | Path], parent: Path) -> float | None:
    """Calls of fsync and fdatasync in a step, as strace sees them. Two lengths of run take the start-up out."""
    if shutil.which("strace") is None:
        return None
    trace = parent / "syncs"
    totals = []
    for steps in (_COUNTED_STEPS, 2 * _COUNTED_STEPS):
        try:
            time_steps(["strace", "-f", "-o", trace, "-e", "trace=fsync,fdatasync", *command], parent, steps)
        except OSError:  # containers often forbid tracing
            return None
        totals.append(trace.read_text().count("sync("))
    return (totals[1] - totals[0]) / _COUNTED_STEPS


def time_two_syncs(parent: Path, steps: int) -> list[float]:
    """The floor: two pages of a file written over, and a sync after each."""
    samples = []
    with tempfile.TemporaryFile(dir=parent, buffering=0) as file:
        for _ in range(2 * steps):
            file.write(bytes(4096))
        os.fsync(file.fileno())
        file.seek(0)
        for _ in range(steps):
            start = time.perf_counter()
            for _ in range(2):
                file.write(bytes(4096))
                os.fdatasync(file.fileno())
            samples.append((time.perf_counter() - start) * 1e3)
    return samples


def compare(systems: dict[str, list[str | Path]], disk: Path, steps: int, rounds: int) -> dict[str, Any]:
    samples: dict[tuple[str, Path], list[float]] = {
        (name, place): [] for name in systems for place in (disk, IN_MEMORY)
    }
    floor: list[float] = []
    rows: dict[str, dict[str, Any]] = {name: {} for name in systems}
    for _ in range(rounds):  # in turns, so that the machine's moods fall on all alike
        floor += time_two_syncs(disk, min(steps, 200))
        for name, place in samples:
            timed = time_steps(systems[name], place, _WARM_UP + steps)
            samples[name, place] += timed.milliseconds[_WARM_UP:]
            rows[name]["version"] = timed.printed.get("version")
            if "commits" in timed.printed:
                rows[name]["durable_commits"] = timed.printed["commits"] / (_WARM_UP + steps)
    for name, row in rows.items():
        row["median_ms"] = statistics.median(samples[name, disk])
        row["mean_ms"] = statistics.fmean(samples[name, disk])
        row["without_sync_ms"] = statistics.median(samples[name, IN_MEMORY])
        row["syncs"] = count_syncs(systems[name], disk)
    return {"steps": steps, "rounds": rounds, "floor_ms": statistics.median(floor), "systems": rows}


def growth(command: Sequence[str | Path], disk: Path, last: int, rounds: int) -> dict[str, Any]:
    marks = sorted({100, min(1000, last), last})
    rows: dict[int, dict[str, float]] = {mark: {} for mark in marks}
    for figure, place in (("median_ms", disk), ("without_sync_ms", IN_MEMORY)):
        runs = [time_steps(command, place, marks[-1] + _WINDOW).milliseconds for _ in range(rounds)]
        for mark in marks:
            near = slice(max(0, mark - _WINDOW), mark + _WINDOW)
            rows[mark][figure] = statistics.median(sample for run in runs for sample in run[near])
    for mark in marks:
        rows[mark]["store_bytes"] = time_steps(command, IN_MEMORY, mark).stored_bytes
    return {"rounds": rounds, "rows": [{"step": mark, **row} for mark, row in rows.items()]}
