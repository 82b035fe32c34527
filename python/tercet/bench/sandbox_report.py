"""`tercet bench sandbox`: from samples to figures, ratios and a table."""

import math
import statistics
from collections.abc import Mapping, Sequence
from typing import Any

# Each row's name in JSON, label and unit.
_ROWS = (
    ("create", "create, to the guest's first reply", "ms"),
    ("create_command", "  to the end of a first command", "ms"),
    ("create_burst", "  back to back, so that the spare VMMs run out", "ms"),
    ("create_no_spares", "  without spare VMMs", "ms"),
    ("resume", "resume, to the guest's first reply", "ms"),
    ("resume_command", "  to the end of a first command", "ms"),
    ("resume_burst", "  back to back, so that the spare VMMs run out", "ms"),
    ("resume_no_spares", "  without spare VMMs", "ms"),
    ("pause", "pause after one command, durable", "ms"),
    ("snapshot", "snapshot with 10 MiB dirty, durable", "ms"),
    ("snapshot_stall", "  the guest's stall, as the server reports it", "ms"),
    ("snapshot_written", "  written", "MiB"),
    ("snapshot_early", "  the 2nd to the 11th", "ms"),
    ("snapshot_late", "  the last 10", "ms"),
    ("restore_second", "  create from the 2nd, to the first reply", "ms"),
    ("restore_last", "  create from the last", "ms"),
    ("forks", "16 forks, all replying", "ms"),
    ("fork_stall", "  the original's stall, as the server reports it", "ms"),
    ("fork_gap", "  the longest gap in the original's replies", "ms"),
    ("fork_gap_one", "  the same during a single fork", "ms"),
    ("fork_pss", "  an idle fork's memory (PSS)", "MiB"),
    ("qemu_boot", "plain QEMU: cold boot, to the first reply", "ms"),
    ("qemu_save", "  full save of the fresh guest, durable", "ms"),
    ("qemu_saved", "  written", "MiB"),
    ("qemu_restore", "  restore, to the first reply", "ms"),
    ("density_running", "density: running", ""),
    ("density_paused", "  paused", ""),
    ("density_pausing", "  to create, use and pause the paused ones", "ms"),
    ("density_starting", "  to create and use the running ones", "ms"),
    ("density_replying", "  for all the running ones to reply", "ms"),
    ("density_resume", "  to resume one more, to the first reply", "ms"),
    ("density_pss", "  memory of the server and its VMMs (PSS)", "MiB"),
    ("density_memory", "  fall in the host's available memory", "MiB"),
    ("density_disk", "  growth of the state folder", "MiB"),
    ("crowd_live", "crowd: live sandboxes", ""),
    ("crowd_failed", "  failed requests", ""),
    ("crowd_create", "  create and a first command", "ms"),
    ("crowd_wake", "  a command that wakes its sandbox", "ms"),
    ("crowd_time", "  all rounds", "s"),
    ("crowd_running", "  running at once", ""),
    ("crowd_memory", "  what those and the server take of the host", "MiB"),
    ("crowd_overcommit", "  their nominal memory over that", "x"),
    ("crowd_overcommit_least", "  the same at its least", "x"),
    ("crowd_server", "  the server's own memory, with all paused", "MiB"),
    ("crowd_disk", "  growth of the state folder", "MiB"),
    ("churn_cycle", "churn: create, run and kill", "ms"),
    ("churn_failed", "  failed cycles", ""),
    ("churn_time", "  all cycles", "s"),
    ("churn_cpu_vmm", "  a cycle's processor time in the VMM", "ms"),
    ("churn_cpu_server", "    in the server", "ms"),
    ("churn_cpu_client", "    in this client", "ms"),
    *(
        (f"churn_{name}_{when}", f"  {label} before" if when == "before" else "    after", unit)
        for name, label, unit in (
            ("memory", "the server's own memory", "MiB"),
            ("descriptors", "its descriptors", ""),
            ("threads", "its threads", ""),
            ("namespaces", "its network namespaces", ""),
            ("links", "the host's network links", ""),
            ("processes", "VMM processes", ""),
            ("disk", "the state folder", "MiB"),
        )
        for when in ("before", "after")
    ),
)

# Each is one median over another.
_RATIOS = (
    ("qemu_boot", "create", "create is {}x as fast as a cold boot"),
    ("qemu_boot", "resume", "resume is {}x as fast as a cold boot"),
    ("qemu_boot", "resume_no_spares", "resume without spare VMMs is {}x as fast as a cold boot"),
    ("qemu_restore", "resume", "resume is {}x as fast as a full restore"),
    ("qemu_save", "snapshot", "a snapshot is {}x as fast as a full save"),
    ("snapshot_late", "snapshot_early", "the last snapshots take {}x as long as the first"),
)


def summarize(setting: Mapping[str, object], measured: Mapping[str, Sequence[float]]) -> dict[str, Any]:
    samples = dict(measured)
    if len(series := samples.get("snapshot", ())) > 20:
        samples.update(snapshot_early=series[1:11], snapshot_late=series[-10:])
    rows: dict[str, dict[str, Any]] = {
        name: {"unit": unit, "median": statistics.median(values), "p99": _p99(values), "samples": list(values)}
        for name, _, unit in _ROWS
        if (values := samples.get(name))
    }
    ratios = {
        f"{over}/{under}": rows[over]["median"] / rows[under]["median"]
        for over, under, _ in _RATIOS
        if over in rows and under in rows
    }
    return {"version": 1, "setting": dict(setting), "rows": rows, "ratios": ratios}


def render(report: Mapping[str, Any]) -> str:
    heading = (
        "{cpu}, {cores} cores, {memory_gib} GiB; Linux {linux}; state on {file_system}\n"
        "QEMU {qemu} on {accelerator}; network: {network}; {guest_mib} MiB guests; {spares} spare VMMs\n"
        "Through the HTTP API. Unless a row says otherwise, the spare VMMs are ready before each sample.\n"
        "With fewer than 100 samples, p99 is the largest.\n"
    )
    lines = [heading.format_map(report["setting"]), f"{'median':>64}{'p99':>16}{'samples':>13}"]
    for name, label, unit in _ROWS:
        if row := report["rows"].get(name):
            median, p99 = (f"{row[figure]:>12,.{1 if unit else 0}f} {unit:<3}" for figure in ("median", "p99"))
            count = len(row["samples"])
            lines.append(f"{label:<52}{median}{p99}{count:>9}" if count > 1 else f"{label:<52}{median}".rstrip())
    lines.append("")
    lines += [
        sentence.format(f"{ratio:.1f}")
        for over, under, sentence in _RATIOS
        if (ratio := report["ratios"].get(f"{over}/{under}"))
    ]
    if snapshots := report["rows"].get("snapshot"):
        series = snapshots["samples"]
        lines.append(f"snapshot 2 took {series[1]:.1f} ms, and snapshot {len(series)} took {series[-1]:.1f} ms")
    return "\n".join(lines).rstrip()


def _p99(values: Sequence[float]) -> float:
    return sorted(values)[math.ceil(len(values) * 99 / 100) - 1]
