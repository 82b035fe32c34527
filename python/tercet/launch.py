"""Runs a `tercet` command on several ranks of one machine, and joins a rank to the others. Not public."""

import contextlib
import logging
import os
import signal
import sys
from collections.abc import Iterator, Sequence

import torch
import torch.distributed as dist

from tercet import machine
from tercet.ep import CommunicationError
from tercet.train.processes import on_parents_death


def is_worker() -> bool:
    return "TORCHELASTIC_RUN_ID" in os.environ


def start_ranks(ranks: int, arguments: Sequence[str]) -> int:
    """Runs `tercet ARGUMENTS` under torchrun, and returns the exit status."""
    from torch.distributed import run as torchrun
    from torch.distributed.elastic.multiprocessing.api import SignalException
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

    os.environ.setdefault("OMP_NUM_THREADS", str(max(1, machine.usable_threads() // ranks)))
    stay_on_this_machine()
    # The ranks say what went wrong, which torchrun would follow with pages of its own.
    logging.disable(logging.ERROR)
    options = ["--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", str(ranks), "--no-python"]
    try:
        torchrun.run(torchrun.parse_args([*options, "--", *worker_command(), *arguments]))
    except SignalException as stop:
        return 128 + int(stop.sigval)
    except ChildFailedError as failure:
        rank, first = failure.get_first_failure()
        if first.exitcode < 0:
            print(f"tercet: error: rank {rank} was ended by {first.signal_name()}", file=sys.stderr)
        return max(1, int(first.exitcode))
    finally:
        logging.disable(logging.NOTSET)
    return 0


def stay_on_this_machine() -> None:
    """Sets what the agents and the ranks inherit."""
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN:  # under nohup the ranks go on
        os.environ.setdefault("TORCHELASTIC_SIGNALS_TO_HANDLE", "SIGTERM,SIGINT,SIGQUIT")


def worker_command() -> list[str]:
    # `python -m` would import from the current folder, which may be the user's data.
    script = f"import sys; sys.path[:] = {sys.path!r}; from tercet import launch; sys.exit(launch.work())"
    return [sys.executable, "-c", script]


def work(arguments: Sequence[str] | None = None) -> int:
    """What a launcher runs in each rank. If the launcher is killed, the ranks are asked to stop."""
    from tercet.cli import main

    on_parents_death(signal.SIGTERM)
    return main(arguments)


@contextlib.contextmanager
def joined(device: torch.device) -> Iterator[torch.device]:
    """Makes the default process group from torchrun's variables, and gives this rank's device."""
    backend = "gloo"
    if device.type == "cuda":
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
        torch.cuda.set_device(device)
        if not ranks_share_gpus():  # which NCCL refuses
            backend = "cpu:gloo,cuda:nccl"
    dist.init_process_group(backend)
    try:
        yield device
    except CommunicationError as error:
        raise ConnectionError(error) from error  # which the command prints without a traceback
    dist.destroy_process_group()


def ranks_share_gpus() -> bool:
    return int(os.environ["LOCAL_WORLD_SIZE"]) > torch.cuda.device_count()
