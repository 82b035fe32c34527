"""Times an elastic run's recovery from each kind of loss, beside a restart from the checkpoint, and its replicas.

    python bench/recovery.py [--repeats N] [--device cuda] [FLAGS OF tercet train]

A recovery lasts from the kill until the restarted ranks have finished their first step."""

import argparse
import contextlib
import json
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import torch

from tercet import machine
from tercet.train import resizing, run_folder
from tercet.train.resizing import Roster

RANKS = 4
COST_STEPS = 100


class Run:
    def __init__(self, out: Path, *flags: str) -> None:
        self.out = out
        self._command = [sys.executable, "-m", "tercet", "train", "--elastic", "--resume", "--out", str(out)]
        self._command += ["--ranks", str(RANKS), *flags]
        self.start()

    def start(self) -> None:
        self.process = subprocess.Popen(self._command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)

    def wait_until(self, condition: Callable[[], bool]) -> None:
        while not condition():
            if self.process.poll() is not None:
                raise SystemExit(f"this ended with status {self.process.returncode}: {' '.join(self._command)}")
            time.sleep(0.01)

    def take_steps(self, count: int) -> None:
        goal = run_folder.logged_steps(self.out) + count
        self.wait_until(lambda: run_folder.logged_steps(self.out) >= goal)

    def time(self, disturb: Callable[[Roster], object]) -> float:
        self.take_steps(12)
        before, start = Roster.read(self.out), time.monotonic()
        disturb(before)
        self.wait_until(lambda: Roster.read(self.out).members != before.members)
        self.take_steps(1)
        return time.monotonic() - start

    def stop(self) -> None:
        self.process.terminate()
        self.process.wait()


def recoveries(folder: Path, flags: Sequence[str], repeats: int) -> dict[str, list[float]]:
    def kill_node(roster: Roster) -> None:
        assert roster.members[2].agent is not None
        os.kill(roster.members[2].agent.pid, signal.SIGKILL)

    def kill_worker(roster: Roster) -> None:
        os.kill(roster.members[2].worker.pid, signal.SIGKILL)

    def grow(_: Roster) -> None:
        resizing.run(run.out, RANKS, None, None)

    def kill_and_start_again(roster: Roster) -> None:
        kill_worker(roster)
        run.process.wait()
        run.start()

    times: dict[str, list[float]] = {}
    elastic = {"a worker is killed": kill_worker, "a node is lost": kill_node, "a rank joins": grow}
    plain = {"--no-elastic, and the command again": kill_and_start_again}
    for name, more, cases in (("elastic", [], elastic), ("plain", ["--no-elastic", "--save-every", "10"], plain)):
        run = Run(folder / name, *flags, "--steps", "100000", *more)
        try:
            for label, disturb in list(cases.items()) * repeats:
                with contextlib.redirect_stdout(None):
                    times.setdefault(label, []).append(run.time(disturb))
        finally:
            run.stop()
    return times


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    arguments, flags = parser.parse_known_args()
    flags += ["--device", arguments.device]
    print(f"{RANKS} ranks on {machine.device_name(torch.device(arguments.device))}")
    with tempfile.TemporaryDirectory() as name:
        for label, times in recoveries(Path(name), flags, arguments.repeats).items():
            print(f"{label:<38}{statistics.median(times):6.2f} s (from {min(times):.2f} to {max(times):.2f})")
        run = Run(Path(name, "cost"), *flags, "--steps", str(COST_STEPS), "--save-every", "10")
        run.process.wait()
        summary = json.loads((run.out / run_folder.SUMMARY).read_text())
    seconds = summary["seconds"]
    print(f"{summary['parameters']:,} parameters; a step takes {1e3 * seconds['training'] / COST_STEPS:.0f} ms")
    for phase in ("replication", "checkpoints"):
        share = seconds[phase] / seconds["training"]
        print(f"{phase} every 10 steps: {1e4 * seconds[phase] / COST_STEPS:.0f} ms each, {share:.1%} of the training")


if __name__ == "__main__":
    main()
