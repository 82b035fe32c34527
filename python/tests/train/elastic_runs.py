"""A `tercet` in which things happen at chosen points: python elastic_runs.py FOLDER ARGUMENTS.

FOLDER/events.json lists [point, step, rank, action]. Each happens once, and not before the one above it."""

import contextlib
import faulthandler
import json
import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import step_journal
import torch

from tercet import launch
from tercet.cli import main
from tercet.train import logs, loop, pieces, report, sampling, sharded
from tercet.train.elastic import host_memory, launcher, watch
from tercet.train.elastic.seat import Order
from tercet.train.ranks import Ranks

PATIENCE_S = 600
POINTS = {
    "joining": (watch.Watch, "connect"),
    "restoring": (pieces.LiveState, "load"),
    "forward": (loop.Trainer, "_summed_loss"),
    "gradients": (Ranks, "finish_gradients"),
    "logging": (logs.Logs, "record"),
    "replicating": (pieces.LiveState, "pack"),
    "committing": (host_memory.Slot, "commit"),
    "saving": (sharded, "write_checksums"),
    "evaluating": (loop.Trainer, "held_out_loss"),
}


def command(folder, events, *arguments):
    (folder / "events.json").write_text(json.dumps(events))
    return [sys.executable, __file__, *map(str, (folder, *arguments))]


def environment(folder, *, has_gpus=False):
    """TERCET_TEST_RUN tells the run's processes from all others."""
    quiet = {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"} | ({} if has_gpus else {"CUDA_VISIBLE_DEVICES": ""})
    return os.environ | quiet | {"TERCET_TEST_RUN": str(folder)}


def run(folder, events, *arguments, has_journal=False, patience=PATIENCE_S):
    """What the run said is printed, for a test that fails."""
    variables = environment(folder, has_gpus="cuda" in arguments)
    if has_journal:
        (folder / "journal").touch()
    paths, line = (folder / "stdout", folder / "stderr"), command(folder, events, *arguments)
    with paths[0].open("a") as stdout, paths[1].open("a") as stderr:
        process = subprocess.Popen(line, env=variables, stdout=stdout, stderr=stderr)
    try:
        process.wait(patience)
    except subprocess.TimeoutExpired:
        _show_stacks_and_kill(folder)
    done = subprocess.CompletedProcess(line, process.wait(), *(path.read_text() for path in paths))
    print(done.stdout, done.stderr, f"status {done.returncode}", sep="\n")
    assert len(list(folder.glob("happened-*"))) == len(events), done.stderr
    assert "Traceback" not in done.stderr, done.stderr
    assert "leaked" not in done.stderr
    assert_nothing_is_left(folder)
    return done


def _show_stacks_and_kill(folder):
    for number in (signal.SIGUSR1, signal.SIGKILL):
        for pid in processes_of(folder):
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, number)
            time.sleep(0.1 * (number == signal.SIGUSR1))  # or their lines mix


def resumptions(text):
    return [
        (int(step), source) for step, source in re.findall(r"[Rr]esumed after step (\d+), from (?:the )?(\w+)", text)
    ]


def sizes(text):
    return [int(size) for size in re.findall(r"going on with (\d+) rank", text)]


def namers(text, rank):
    return {int(namer) for namer in re.findall(rf"rank (\d+): rank {rank} ", text)}


def wait_until(condition):
    end = time.monotonic() + PATIENCE_S
    while not (result := condition()):
        assert time.monotonic() < end
        time.sleep(0.01)
    return result


def processes_of(folder):
    found = []
    for path in Path("/proc").glob("[0-9]*/environ"):
        with contextlib.suppress(OSError):
            if f"TERCET_TEST_RUN={folder}".encode() in path.read_bytes().split(b"\0"):
                found.append(int(path.parent.name))
    return found


def assert_nothing_is_left(folder):
    """Replicas and windows are memory files without a name, which go with their last process."""
    wait_until(lambda: not processes_of(folder))
    assert not list(Path("/dev/shm").glob("*tercet*"))


def _act(action):
    if action == "kill":
        os.kill(os.getpid(), signal.SIGKILL)
    elif action == "freeze":
        os.kill(os.getpid(), signal.SIGSTOP)
    elif action == "interrupt and kill":
        os.kill(Order.inherited().launcher[0], signal.SIGINT)
        os.kill(os.getpid(), signal.SIGKILL)
    elif action == "hang":
        time.sleep(PATIENCE_S)
    elif action == "fault":
        if not torch.cuda.is_initialized():
            raise RuntimeError("CUDA error: simulated")
        torch.zeros(1, device="cuda")[torch.ones(1, dtype=torch.int64, device="cuda")].item()  # out of range
    elif action[0] == "lose":  # these ranks' nodes
        roster = json.loads(Path(_out(), "tercet-state/live/roster.json").read_text())
        for rank in action[1:]:
            os.kill(roster["members"][rank][2][0], signal.SIGKILL)
        time.sleep(PATIENCE_S)
    elif action[0] == "await":  # a file, for which it has asked by another
        Path(action[1] + ".asked").touch()
        wait_until(Path(action[1]).exists)
    else:
        assert main(["resize", _out(), *map(str, action)]) == 0


def _out():
    return sys.argv[sys.argv.index("--out") + 1]


def _arm(folder):
    events, present = json.loads((folder / "events.json").read_text()), [0]

    def wrap(point, function):
        def wrapper(*arguments, **options):
            if point == "step":
                present[0] = arguments[0].steps_done + 1
            for index in [index for index in range(len(events)) if not (folder / f"happened-{index}").exists()][:1]:
                where, step, rank, action = events[index]
                if (where, rank) == (point, int(os.environ.get("RANK", "0"))) and step in (None, present[0]):
                    (folder / f"happened-{index}").touch()
                    _act(action)
            return function(*arguments, **options)

        return wrapper

    if (folder / "journal").exists():
        step_journal.keep(folder)
    if (folder / "no-forks").exists():
        launcher._may_fork = lambda _: False
    for point, (owner, name) in {**POINTS, "step": (loop.Trainer, "step")}.items():
        setattr(owner, name, wrap(point, getattr(owner, name)))
    report.plot_losses = sampling.print_continuation = lambda *_: None
    launch.worker_command = lambda: [sys.executable, __file__, str(folder)]  # for workers that cannot be forks
    faulthandler.register(signal.SIGUSR1)


if __name__ == "__main__":
    _arm(Path(sys.argv.pop(1)))
    os.environ[launcher.FRESH] = "1"  # so that the workers are forks, and inherit the events
    sys.exit(main())
