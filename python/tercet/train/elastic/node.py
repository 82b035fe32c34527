"""A node on this machine: torchrun's agent with one worker. Its rendezvous is a pipe to the launcher, which sees a
node end at once, where torchrun's own must wait for heartbeats to run out."""

import logging
import os
import signal
import sys
import traceback
from collections.abc import Sequence
from multiprocessing.connection import Connection
from typing import Any, NoReturn

from torch._C._distributed_c10d import HashStore
from torch.distributed.elastic.agent.server.api import RunResult, WorkerGroup, WorkerSpec
from torch.distributed.elastic.agent.server.local_elastic_agent import LocalElasticAgent
from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs, SignalException
from torch.distributed.elastic.rendezvous import RendezvousHandler, RendezvousInfo, RendezvousStoreInfo

from tercet import launch
from tercet.train.elastic.seat import Order
from tercet.train.processes import Process, on_parents_death

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


def run(pipe: Connection, launcher: Process, arguments: Sequence[str], may_fork: bool) -> None:
    """In a fork of the launcher, which blocked the signals. It reports "waiting", "started" and "ended"."""
    os.setsid()
    on_parents_death(signal.SIGTERM)
    _reset_signals()
    signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
    if not launcher.is_alive:
        return
    logging.disable(logging.ERROR)  # the ranks say what went wrong
    os.environ["TORCH_ELASTIC_WORKER_IDENTICAL"] = "1"  # so the agents need no store between them
    program, *script = launch.worker_command()
    spec = WorkerSpec(
        role="trainer",
        local_world_size=1,
        rdzv_handler=_Rendezvous(pipe),
        entrypoint=_forked_worker if may_fork else program,
        args=tuple(arguments) if may_fork else (*script, *arguments),
        max_restarts=sys.maxsize,  # the launcher knows when to give up
        monitor_interval=0.05,
    )
    try:
        _Agent(spec, pipe).run()
    except (SignalException, EOFError, ConnectionError):
        return


class _Rendezvous(RendezvousHandler):
    def __init__(self, pipe: Connection) -> None:
        self._pipe = pipe

    def next_rendezvous(self) -> RendezvousInfo:
        self._pipe.send(("waiting", None))
        order: Order = self._pipe.recv()
        order.export()
        return RendezvousInfo(HashStore(), order.rank, order.size, RendezvousStoreInfo("127.0.0.1", order.port))

    def num_nodes_waiting(self) -> int:
        return 0  # the workers stop by themselves for a node that is to join

    def get_backend(self) -> str:
        return "tercet"

    def get_run_id(self) -> str:
        return "tercet"

    def is_closed(self) -> bool:
        return False

    def set_closed(self) -> None:
        raise NotImplementedError("the launcher ends the run")

    def shutdown(self) -> bool:
        return True


class _Agent(LocalElasticAgent):
    def __init__(self, spec: WorkerSpec, pipe: Connection) -> None:
        super().__init__(spec, DefaultLogsSpecs(os.devnull), start_method="fork")
        self._pipe = pipe

    def _start_workers(self, worker_group: WorkerGroup) -> dict[int, Any]:
        pids: dict[int, Any] = super()._start_workers(worker_group)
        self._worker = Process.of(pids[0])
        self._pipe.send(("started", self._worker))
        return pids

    def _monitor_workers(self, worker_group: WorkerGroup) -> RunResult:
        result: RunResult = super()._monitor_workers(worker_group)
        for failure in result.failures.values():
            self._pipe.send(("ended", failure.exitcode))
        if not result.failures and not self._worker.exists:
            self._pipe.send(("ended", 0))
            os._exit(0)
        return result


def _forked_worker(*arguments: str) -> NoReturn:
    """It has PyTorch already, which is most of what a restart would cost."""
    _reset_signals()
    if signal.getsignal(signal.SIGINT) == signal.SIG_DFL:
        signal.signal(signal.SIGINT, signal.default_int_handler)
    logging.disable(logging.NOTSET)
    status = 1
    try:
        status = launch.work(arguments)
        print(end="", flush=True)
    except KeyboardInterrupt:
        status = 128 + signal.SIGINT
    except Exception:
        traceback.print_exc()
    finally:
        os._exit(status)


def _reset_signals() -> None:
    for number in (*STOP_SIGNALS, signal.SIGQUIT):
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, signal.SIG_DFL)
