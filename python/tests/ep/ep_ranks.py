"""Runs a function on several ranks, each a real process, and the back ends that the tests run on."""

import multiprocessing
import os
import pickle
import tempfile
import time
import traceback
import warnings
from pathlib import Path
from typing import NamedTuple

import pytest
import torch
import torch.distributed as dist

from tercet.ep import _sharing

PATIENCE_S = 240  # a test that takes longer has hung
DIED = "died"

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(
    ["torch", "torch.distributed", "tercet.ep", "pytest", "torch._dynamo", "torch.distributed.tensor"]
)


class Backend(NamedTuple):
    device: str
    transport: str
    process_group: str = "gloo"

    @property
    def options(self):
        return {"device": self.device, "transport": "distributed" if self.transport == "distributed" else None}

    @property
    def ranks_per_node(self):
        return 2 if self.transport == "nodes" else None

    def param(self):
        return pytest.param(self, id="-".join(self), marks=[pytest.mark.gpu] if self.device == "cuda" else [])


SHARED = Backend("cpu", "shared")
GLOO = Backend("cpu", "distributed")
NODES = Backend("cpu", "nodes")  # of two ranks each
PEER = Backend("cuda", "peer")
PEER_BESIDE_NCCL = Backend("cuda", "peer", "nccl")
NCCL = Backend("cuda", "distributed", "nccl")
GPU_NODES = Backend("cuda", "nodes", "nccl")
GPU_OVER_GLOO = Backend("cuda", "distributed")


def on(*backends):
    return pytest.mark.parametrize("backend", [backend.param() for backend in backends])


on_every_transport = on(SHARED, GLOO, PEER, NCCL)
on_each_device = on(SHARED, PEER)


def run_ranks(count, backend, function, *arguments, may_die=()):
    """Calls function(rank, backend, *arguments) on each rank, and returns what each returned."""
    with tempfile.TemporaryDirectory() as folder:
        processes = [
            _CONTEXT.Process(target=_be_rank, args=(rank, count, Path(folder), backend, function, arguments))
            for rank in range(count)
        ]
        for process in processes:
            process.start()
        try:
            return _collect(processes, Path(folder), may_die)
        finally:
            for process in processes:
                process.kill()
                process.join()


def _collect(processes, folder, may_die):
    results, deadline = {}, time.monotonic() + PATIENCE_S
    while len(results) < len(processes):
        assert time.monotonic() < deadline, f"only ranks {sorted(results)} finished"
        for rank, process in enumerate(processes):
            is_alive = process.is_alive()
            if rank not in results and (folder / f"{rank}.done").exists():
                failure, results[rank] = pickle.loads((folder / f"{rank}.done").read_bytes())
                assert failure is None, f"on rank {rank}:\n{failure}"
            elif rank not in results and not is_alive:
                assert rank in may_die, f"rank {rank} ended with status {process.exitcode}"
                results[rank] = DIED
        time.sleep(0.01)
    return [results[rank] for rank in range(len(processes))]


def _be_rank(rank, count, folder, backend, function, arguments):
    try:
        torch.set_num_threads(1)
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        if backend.transport == "nodes":
            _sharing._host = lambda: f"machine {rank // 2}"
            warnings.filterwarnings("ignore", message="only this node's chunks")
        if backend.device == "cuda":
            torch.cuda.set_device(rank % torch.cuda.device_count())
        if backend.process_group == "nccl" and count > torch.cuda.device_count():
            # NCCL refuses ranks on one GPU unless it takes them for separate machines.
            os.environ.update(NCCL_HOSTID=f"rank-{rank}", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
        dist.init_process_group(backend.process_group, f"file://{folder}/store", rank=rank, world_size=count)
        warnings.filterwarnings("error", message=".*tercet.ep.*")  # no test takes a fallback unawares
        outcome = None, function(rank, backend, *arguments)
    except BaseException:
        outcome = traceback.format_exc(), None
    (folder / f"{rank}.part").write_bytes(pickle.dumps(outcome))
    (folder / f"{rank}.part").rename(folder / f"{rank}.done")
    time.sleep(PATIENCE_S)  # a rank that has finished is still there for the others


def fill_new_tensors_with_nan():
    """torch.use_deterministic_algorithms, without the seconds that it takes to import the compiler."""
    torch._C._set_deterministic_algorithms(True, warn_only=True)
    warnings.filterwarnings("ignore", message=".*deterministic.*")


def wait_for_all(name):
    """A barrier that needs no collective, since the process group may have failed."""
    store = dist.distributed_c10d._get_default_store()
    store.add(name, 1)
    while store.add(name, 0) < dist.get_world_size():
        time.sleep(0.01)
