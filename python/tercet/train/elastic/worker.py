"""One round in a worker: joining the others under the watch, and ending with the status that they end with."""

import contextlib
import os
import signal
from collections.abc import Callable

import torch.distributed as dist

from tercet.ep import CommunicationError
from tercet.ep._group import _choose_timeout
from tercet.train.elastic.watch import Watch
from tercet.train.ranks import NothingLeftToDo, Ranks


def fitting_expert_ranks(wanted: int | None, size: int) -> int:
    """No fewer than were wanted while there are that many ranks, since that would take more memory."""
    return next(count for count in range(min(wanted or size, size), size + 1) if size % count == 0)


def run(expert_ranks: int | None, deadline: float, job: Callable[[Ranks], int]) -> int:
    """Returns or raises on the rank that ends the run. The others exit with its status."""
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    if size == 1:
        return job(Ranks())
    expert_ranks = fitting_expert_ranks(expert_ranks, size)
    # The experts' own limit comes first, since ranks that wait there for a stuck one are late here too.
    watch = Watch(rank, size, deadline, patience=2 * _choose_timeout(None))
    try:
        store = watch.connect(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
        dist.init_process_group("gloo", store=store, rank=rank, world_size=size)
        status = job(Ranks(is_joined=True, expert_ranks=expert_ranks, meeting=watch.meeting))
    except NothingLeftToDo:
        watch.wait()
    except KeyboardInterrupt:
        watch.end(128 + signal.SIGINT)
        raise
    except Exception as error:
        if _is_about_a_peer(error):
            first = rank - rank % expert_ranks
            watch.give_up(error, {first + peer: f"is at fault: {error}" for peer in getattr(error, "ranks", ())})
        watch.end(128 + signal.SIGPIPE if isinstance(error, BrokenPipeError) else 1)
        raise
    watch.end(status)
    with contextlib.suppress(RuntimeError):  # the others may be gone already
        dist.destroy_process_group()
    return status


def _is_about_a_peer(error: Exception) -> bool:
    if isinstance(error, CommunicationError | dist.DistError | ConnectionRefusedError | ConnectionResetError):
        return True
    cause = error.__cause__
    is_gloos = isinstance(error, RuntimeError) and "gloo" in str(error).lower()
    return is_gloos or (isinstance(cause, Exception) and _is_about_a_peer(cause))
