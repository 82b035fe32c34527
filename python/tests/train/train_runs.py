"""Small runs, and a `tercet` that is killed at a chosen point: python train_runs.py POINT ARGUMENTS."""

import json
import os
import signal
import sys

from tercet.cli import main
from tercet.train import logs, sharded

SMALL = {
    "preset": "tiny",
    "width": 32,
    "layers": 2,
    "mla_every": 2,
    "kda_heads": 1,
    "kda_head_size": 16,
    "mla_heads": 1,
    "feed_forward_width": 32,
    "experts": 4,
    "expert_width": 16,
    "expert_latent_width": 16,
}


def tercet(*arguments):
    return main([str(argument) for argument in arguments])


def losses(directory):
    return [json.loads(line)["loss"] for line in (directory / "metrics.jsonl").read_text().splitlines()]


def summary(directory):
    return json.loads((directory / "summary.json").read_text())


def scalars(directory, name):
    """As TensorBoard shows them."""
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    return [
        (event.step, event.value) for event in EventAccumulator(str(directory / "tensorboard")).Reload().Scalars(name)
    ]


def signal_after(step, number):
    """A replacement for Logs.record."""
    record = logs.Logs.record

    def replacement(self, recorded, **options):
        record(self, recorded, **options)
        if recorded.step == step:
            self.sync()
            os.kill(os.getpid(), number)

    return replacement


def _killed_while_saving(save_shards):
    calls = iter([False, True])

    def replacement(*arguments, **options):
        save_shards(*arguments, **options)
        if next(calls):
            os.kill(os.getpid(), signal.SIGKILL)

    return replacement


if __name__ == "__main__":
    if sys.argv[1] == "second-save":
        sharded.save_shards = _killed_while_saving(sharded.save_shards)
    else:
        logs.Logs.record = signal_after(int(sys.argv[1]), signal.SIGKILL)
    sys.exit(main(sys.argv[2:]))
