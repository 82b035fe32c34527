"""A `tercet` in which things happen at chosen points: python elastic_runs.py FOLDER ARGUMENTS.

FOLDER/events.json lists [point, step, rank, action]. Each happens once, and not before the one above it."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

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


def environment(folder):
    """TERCET_TEST_RUN tells the run's processes from all others."""
    quiet = {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
    return os.environ | quiet | {"TERCET_TEST_RUN": str(folder)}


def run(folder, events, *arguments):
    options = {"capture_output": True, "text": True, "timeout": PATIENCE_S, "env": environment(folder)}
    done = subprocess.run(command(folder, events, *arguments), check=False, **options)
    assert len(list(folder.glob("happened-*"))) == len(events), done.stderr
    assert "Traceback" not in done.stderr, done.stderr
    assert "leaked" not in done.stderr
    assert_nothing_is_left(folder)
    return done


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

    for point, (owner, name) in {**POINTS, "step": (loop.Trainer, "step")}.items():
        setattr(owner, name, wrap(point, getattr(owner, name)))
    report.plot_losses = sampling.print_continuation = lambda *_: None


if __name__ == "__main__":
    _arm(Path(sys.argv.pop(1)))
    os.environ[launcher.FRESH] = "1"  # so that the workers are forks, and inherit the events
    sys.exit(main())
