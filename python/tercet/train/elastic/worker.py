"""One round in a worker: joining the others under the watch, and ending with the status that they end with."""

import contextlib
import datetime
import os
import signal
from collections.abc import Callable

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import HashStore, Store

from tercet.ep import CommunicationError
from tercet.ep._group import _choose_timeout
from tercet.train.elastic import gpus
from tercet.train.elastic.watch import RESTART, Watch
from tercet.train.logs import last_note
from tercet.train.ranks import NothingLeftToDo, Ranks

Job = Callable[[Ranks, torch.device], int]

_LEAST_NCCL_TIMEOUT_S = 600.0  # PyTorch's default


def fitting_expert_ranks(wanted: int | None, size: int) -> int:
    """No fewer than were wanted while there are that many ranks, since that would take more memory."""
    return next(count for count in range(min(wanted or size, size), size + 1) if size % count == 0)


def run(job: Job, device: torch.device, preferred_gpu: int, expert_ranks: int | None, deadline: float) -> int:
    """Returns or raises on the rank that ends the run. The others exit with its status."""
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    if size == 1:
        return _run_alone(job, device, preferred_gpu)
    expert_ranks = fitting_expert_ranks(expert_ranks, size)
    # The experts' own limit comes first, since ranks that wait there for a stuck one are late here too.
    patience = 2 * _choose_timeout(None)
    watch = Watch(rank, size, deadline, patience)
    try:
        store = watch.connect(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
        device, uses_nccl = gpus.take(device, preferred_gpu, store, rank, size)  # NCCL refuses ranks that share a GPU
        if uses_nccl:
            _join_with_nccl(store, rank, size, patience)
        else:
            dist.init_process_group("gloo", store=store, rank=rank, world_size=size)
        status = job(Ranks(is_joined=True, expert_ranks=expert_ranks, meeting=watch.meeting), device)
    except NothingLeftToDo:
        watch.wait()
    except KeyboardInterrupt:
        watch.end(128 + signal.SIGINT)
        raise
    except Exception as error:
        if fault := gpus.fault_in(error):
            watch.give_up(error, {rank: f"has a fault on its GPU ({fault})"})
        if _is_about_a_peer(error):
            first = rank - rank % expert_ranks
            watch.give_up(error, {first + peer: f"is at fault: {error}" for peer in getattr(error, "ranks", ())})
        watch.end(128 + signal.SIGPIPE if isinstance(error, BrokenPipeError) else 1)
        raise
    watch.end(status)
    if uses_nccl:  # whose orderly end may wait for the others, and they are gone
        with contextlib.suppress(OSError):
            print(end="", flush=True)
        os._exit(status)
    with contextlib.suppress(RuntimeError):  # the others may be gone already
        dist.destroy_process_group()
    return status


def _run_alone(job: Job, device: torch.device, preferred_gpu: int) -> int:
    try:
        return job(Ranks(), gpus.take(device, preferred_gpu, HashStore(), 0, 1)[0])
    except Exception as error:
        if not (fault := gpus.fault_in(error)):
            raise
        last_note(f"rank 0 has a fault on its GPU ({fault})")
        os._exit(RESTART)


def _join_with_nccl(store: Store, rank: int, size: int, patience: float) -> None:
    # torchrun's choice, 1, aborts a failed collective before the process, so the stream goes on with half a sum.
    os.environ["TORCH_NCCL_ASYNC_ERROR_HANDLING"] = "3"
    # Later than the watch, which has names. This is for a collective that all ranks have reached.
    timeout = datetime.timedelta(seconds=max(2 * patience, _LEAST_NCCL_TIMEOUT_S))
    dist.init_process_group("cpu:gloo,cuda:nccl", store=store, rank=rank, world_size=size, timeout=timeout)


def _is_about_a_peer(error: Exception) -> bool:
    if isinstance(error, CommunicationError | dist.DistError | ConnectionRefusedError | ConnectionResetError):
        return True
    cause = error.__cause__
    is_gloos = isinstance(error, RuntimeError) and "gloo" in str(error).lower()
    return is_gloos or (isinstance(cause, Exception) and _is_about_a_peer(cause))
