"""`tercet bench agent`: runs the measurements, and prints them."""

import json
import os
import platform
import re
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from tercet import native
from tercet.bench import agent_memory, agent_steps

_NAMES = {"tercet": "Tercet", "langgraph": "LangGraph", "dbos": "DBOS"}
_STEPS_A_ROUND = 1000
_QUERIES = 1000


def run(
    rows: Sequence[str],
    steps: int,
    rounds: int,
    memories: int,
    embedder: Path | None,
    peers: Path | None,
    as_json: bool,
) -> int:
    program = native.program("tercet-agent")
    if embedder is None and {"recall", "footprint"} & set(rows):
        _say("left out: recall and footprint need --embedder DIR, such as the folder that `tercet agent init` fetched")
    # /tmp is often in memory, where nothing is durable.
    with tempfile.TemporaryDirectory(prefix="tercet-bench-", dir=os.environ.get("TMPDIR") or "/var/tmp") as name:
        folder = Path(name).resolve()
        report: dict[str, Any] = {"version": 1, "machine": _describe_machine(folder)}
        for row in rows:
            if row in ("recall", "footprint") and embedder is None:
                continue
            _say(f"measuring: {row}")
            if row == "step":
                systems = agent_steps.commands(program, peers or Path(sys.executable), _say)
                report[row] = agent_steps.compare(systems, folder, min(steps, _STEPS_A_ROUND), rounds)
            elif row == "growth":
                report[row] = agent_steps.growth([program, "time-steps"], folder, steps, rounds)
            elif embedder and row == "recall":
                queries = max(1, min(_QUERIES, memories // 10))
                report[row] = agent_memory.recall(program, folder, embedder.absolute(), max(10, memories), queries)
            elif embedder:
                report[row] = agent_memory.footprint(program, folder, embedder.absolute(), max(1, memories // 10))
    print(json.dumps(report, indent=2) if as_json else "\n".join(render(report)))
    return 0


def _say(text: str) -> None:
    print(text, file=sys.stderr)


def _describe_machine(folder: Path) -> str:
    model = re.search(r"^model name\s*: (.*)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    file_system = agent_steps.output_of(["df", "--output=fstype", folder]).split()[-1]
    return (
        f"{model[1] if model else platform.machine()}, {len(os.sched_getaffinity(0))} cores, "
        f"load {os.getloadavg()[0]:.1f}; Linux {platform.release()}; state on {file_system}"
    )


def _render_steps(step: Mapping[str, Any]) -> Iterator[str]:
    yield f"\nA tool step in ms, with an instant model and tool. {step['rounds']} runs of {step['steps']:,} steps."
    yield f"{'':<24}{'median':>9}{'mean':>9}{'without sync':>14}{'syncs':>9}"
    ours = step["systems"]["tercet"]
    for name, row in step["systems"].items():
        syncs = "no strace" if row["syncs"] is None else f"{row['syncs']:.2f}"
        label = f"{_NAMES[name]} {row['version'] or ''}"
        yield f"{label:<24}{row['median_ms']:>9.3f}{row['mean_ms']:>9.3f}{row['without_sync_ms']:>14.3f}{syncs:>10}"
    yield f"{'two bare synced writes':<24}{step['floor_ms']:>9.3f}"
    yield f"Tercet makes {ours['durable_commits']:.2f} durable commits in a step"
    for name, row in step["systems"].items():
        if row is not ours:
            yield (
                f"{_NAMES[name]} takes {row['median_ms'] / ours['median_ms']:.1f}x as long, "
                f"and {row['without_sync_ms'] / ours['without_sync_ms']:.1f}x without sync"
            )


def render(report: Mapping[str, Any]) -> Iterator[str]:
    yield report["machine"]
    if "step" in report:
        yield from _render_steps(report["step"])
    if "growth" in report:
        yield f"\n{'A long run, in ms':<24}{'median':>9}{'without sync':>14}{'store, KiB':>13}"
        for row in report["growth"]["rows"]:
            label, stored = f"around step {row['step']:,}", row["store_bytes"] / 1024
            yield f"{label:<24}{row['median_ms']:>9.3f}{row['without_sync_ms']:>14.3f}{stored:>13,.0f}"
    if "recall" in report:
        yield (
            "\nRecall over {memories:,} memories of {dimensions} dimensions, with {queries:,} other lines as queries\n"
            "recall@10 {recall_at_10:.3f} in {median_ms:.2f} ms (p99 {p99_ms:.2f}); {embedding_ms:.1f} ms to embed\n"
            "a whole `recall` command takes {command_s:.2f} s; adding the memories took {adding_s:.0f} s"
        ).format_map(report["recall"])
    if "footprint" in report:
        yield (
            "\nPeak resident memory with {memories:,} memories and the embedder\n"
            "{run_mib:.0f} MiB in a run of {steps} steps that recall and remember; {remember_mib:.0f} MiB to add them"
        ).format_map(report["footprint"])
