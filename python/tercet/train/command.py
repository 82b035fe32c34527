"""`tercet train` in one process, as the launcher of several ranks, or as one of them."""

import os
from collections.abc import Sequence
from pathlib import Path

from tercet import launch, machine
from tercet.train import job, loop
from tercet.train.placement import place
from tercet.train.ranks import Ranks


def run(
    data: Path | None, steps: int, out: Path | None, seed: int, device: str, ranks: int | None, argv: Sequence[str]
) -> int:
    """Returns the exit status."""
    if launch.is_worker():
        started = int(os.environ["WORLD_SIZE"])
        if ranks not in (None, started):
            raise ValueError(f"--ranks is {ranks}, but torchrun started {started}")
        ranks = started
    if ranks is None or ranks == 1:
        return job.run(data, steps, out, seed, place(device), Ranks())
    if ranks > loop.BATCH:
        raise ValueError(f"a step has {loop.BATCH} windows of text to share out, so it cannot use {ranks} ranks")
    if not launch.is_worker():
        machine.choose_device(device)  # so that its error shows once
        return launch.start_ranks(ranks, argv)
    with launch.joined(place(device)) as own_device:
        return job.run(data, steps, out, seed, own_device, Ranks(is_joined=True))
