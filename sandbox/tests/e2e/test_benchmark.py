"""That `tercet bench sandbox` runs and reports what it measured. No time is judged here."""

import json
import os
import subprocess
import sys

from harness import PROGRAM

from tercet import bench
from tercet.bench import sandbox_report


def test_every_row_is_measured_without_pytorch_and_nothing_is_left(tmp_path):
    program = "import sys; sys.modules['torch'] = None; from tercet.cli import main; sys.exit(main())"
    flags = ["--only", *bench.SANDBOX_ROWS, "--repeats", "1", "--running", "2", "--paused", "1", "--json"]
    flags += ["--live", "2", "--rounds", "1", "--cycles", "12"]
    environment = {**os.environ, "TMPDIR": str(tmp_path), "PATH": f"{PROGRAM.parent}:{os.environ['PATH']}"}
    command = [sys.executable, "-c", program, "bench", "sandbox", *flags]
    report = json.loads(subprocess.check_output(command, env=environment, timeout=900))

    rows = report["rows"]
    assert {name for name, _, _ in sandbox_report._ROWS} - rows.keys() == {"snapshot_early", "snapshot_late"}
    assert (rows["density_running"]["median"], rows["density_paused"]["median"]) == (2, 1)
    median = {name: row["median"] for name, row in rows.items()}
    assert (median["crowd_live"], median["crowd_failed"], median["churn_failed"]) == (2, 0, 0)
    for held, slack in {
        "descriptors": 0,
        "threads": 0,
        "namespaces": 0,
        "processes": 0,
        "disk": 2,
        "memory": 8,
    }.items():
        assert median[f"churn_{held}_after"] <= median[f"churn_{held}_before"] + slack, held
    assert report["ratios"]["qemu_boot/create"] == rows["qemu_boot"]["median"] / rows["create"]["median"]
    assert f"on {report['setting']['accelerator']};" in sandbox_report.render(report)
    assert not list(tmp_path.iterdir())


def test_figures_come_from_the_right_samples():
    report = sandbox_report.summarize({}, {"snapshot": range(1, 201), "qemu_save": [201]})
    assert (report["rows"]["snapshot"]["median"], report["rows"]["snapshot"]["p99"]) == (100.5, 198)
    assert report["ratios"] == {"qemu_save/snapshot": 2, "snapshot_late/snapshot_early": 195.5 / 6.5}
