"""`--ranks N` on one machine: a node for each rank, and a new round whenever a worker or a node comes or goes."""

import contextlib
import dataclasses
import gc
import importlib
import itertools
import multiprocessing
import os
import signal
import socket
import subprocess
import threading
import time
from collections.abc import Sequence
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from pathlib import Path

import torch

from tercet import launch, machine
from tercet.train import resizing, run_folder, sharded
from tercet.train.elastic import gpus, node
from tercet.train.elastic.seat import Order
from tercet.train.elastic.watch import RESTART
from tercet.train.logs import last_note
from tercet.train.processes import Process
from tercet.train.stopping import deferred_stop

FRESH = "TERCET_ELASTIC_LAUNCHER"  # set for a process that has done nothing but start the command

_POLL_S = 0.05
_MOST_SAVING_ROUNDS = 2
_MOST_FUTILE_ROUNDS = 5
_RESTARTING = {RESTART, *(128 + number for number in node.STOP_SIGNALS)}  # and death by a signal
_LATE_IMPORTS = ("torch._dynamo", "torch.distributed.device_mesh")  # which every round would repeat


@dataclasses.dataclass(eq=False)
class _Node:
    child: BaseProcess
    agent: Process
    pipe: Connection
    place: int
    rank: int | None = None  # while it takes part in a round
    worker: Process | None = None
    killed: Process | None = None  # for being late
    is_waiting: bool = False

    def processes(self) -> list[Process]:
        return [process for process in (self.worker, self.agent) if process]


def can_run_here(*, is_fresh: bool) -> bool:
    """A fork hangs if PyTorch has started its threads. `is_fresh` says that the command itself imported PyTorch."""
    is_alone = threading.active_count() == 1 and not multiprocessing.current_process().daemon
    return bool(os.environ.pop(FRESH, "")) or (is_fresh and is_alone)


def run_apart(arguments: Sequence[str]) -> int:
    """Runs the command in a new process, and passes signals on to it."""
    command = [*launch.worker_command(), *arguments]
    with deferred_stop() as signals, subprocess.Popen(command, env=os.environ | {FRESH: "1"}) as process:
        while (status := process.poll()) is None:
            time.sleep(_POLL_S)
            while signals:
                process.send_signal(signals.pop())
    return status if status >= 0 else 128 - status


def start(ranks: int, arguments: Sequence[str], out: Path | None, device: str, *, resume: bool, deadline: float) -> int:
    """Returns the exit status."""
    if out and not (resume and out.is_dir()):
        run_folder.check_unused(out)
    launch.stay_on_this_machine()
    for name in _LATE_IMPORTS:
        importlib.import_module(name)
    if may_fork := _may_fork(device):
        gc.freeze()  # so that the forks share these pages, and do not walk them
    is_new = not (out and out.exists())
    directory = out or run_folder.make_default()
    try:
        directory.mkdir(parents=True, exist_ok=True)
        with run_folder.reserved(directory), deferred_stop() as signals:
            return _Launcher(arguments, directory, deadline, is_default=not out, may_fork=may_fork).run(ranks, signals)
    finally:
        gc.unfreeze()  # or Triton reports leaks at exit
        with contextlib.suppress(OSError):  # unless the run began
            if is_new:
                directory.rmdir() if out else os.removedirs(directory)


def _may_fork(choice: str) -> bool:
    """Whether workers can be forks of this process. It raises if they cannot have the device, so that it shows once."""
    if choice != "cpu" and gpus.work_in_a_fork():
        return True
    if machine.choose_device(choice)[0].type == "cuda":
        last_note("CUDA has been started in the launcher, so each restart imports PyTorch anew")
    return not torch.cuda.is_available()  # autograd refuses a fork once it has seen a GPU


class _Launcher:
    def __init__(
        self, arguments: Sequence[str], out: Path, deadline: float, *, is_default: bool, may_fork: bool
    ) -> None:
        self._arguments, self._out, self._deadline = arguments, out, deadline
        self._is_default, self._may_fork = is_default, may_fork
        self._itself = Process.of(os.getpid())
        self._earlier_plan = run_folder.stamp(out / run_folder.PLAN)
        self._earlier_log = run_folder.stamp(out / run_folder.METRICS)
        self._requests = resizing.Requests(out, self._itself)
        self._nodes: list[_Node] = []
        self._port = socket.socket()
        self._round = self._furthest_step = self._futile_rounds = 0
        self._status: int | None = None  # once the run is over
        self._stop = self._saving_rounds = 0  # the signal that ends the run, and the rounds since
        self._has_failed = self._has_signal = False  # in this round
        self._waited: float | None = 0.0  # for the next round, or None while this one goes well

    def run(self, ranks: int, signals: list[int]) -> int:
        try:
            self._resize(ranks)
            while self._status is None:
                self._stop = signals[0] if signals else 0
                self._advance()
                self._listen()
            self._wait_for_workers()
            return self._status
        finally:
            self._port.close()
            for each in list(self._nodes):
                self._remove(each)

    def _listen(self) -> None:
        # Counted in polls, so that a pause of this process is not held against the others.
        if not wait([each.pipe for each in self._nodes], _POLL_S) and self._waited is not None:
            self._waited += _POLL_S
        for each in list(self._nodes):
            is_alive = each.child.is_alive()
            with contextlib.suppress(EOFError, OSError):
                while each.pipe.poll():
                    self._hear(each, *each.pipe.recv())
            if not is_alive:
                if code := each.child.exitcode:
                    self._has_failed = True
                    last_note(f"{'a node' if each.rank is None else f'the node of rank {each.rank}'} {_fate(code)}")
                self._remove(each)

    def _hear(self, sender: _Node, kind: str, value: object) -> None:
        if isinstance(value, Process):
            sender.worker = value
            return
        self._waited = self._waited or 0.0
        if kind == "waiting":
            sender.is_waiting, sender.rank, sender.worker = True, None, None
        elif isinstance(value, int):
            self._has_failed |= value < 0 or value == RESTART
            if value < 0 and -value not in node.STOP_SIGNALS:
                last_note(f"rank {sender.rank} {_fate(value)}")
            if value >= 0 and value not in _RESTARTING and self._status is None:
                self._status = value

    def _advance(self) -> None:
        if self._stop:
            self._pass_on_the_signal()
        if self._stop and all(each.is_waiting for each in self._nodes):
            self._save_or_end()
        elif not self._nodes:
            self._fail("no node is left")
        elif all(each.is_waiting for each in self._nodes):
            self._resize(self._requests.take_ranks() or len(self._nodes))
            if all(each.is_waiting for each in self._nodes):
                self._begin_round()
        elif self._waited is not None:
            self._kill_frozen()
            if self._waited > self._deadline:  # by now every survivor has named whoever is missing
                self._kill_late()

    def _pass_on_the_signal(self) -> None:
        """To the first rank alone, which stops the others."""
        self._kill_frozen()
        for each in self._nodes:
            if each.rank == 0 and each.worker and not self._has_signal:
                each.worker.send(self._stop)
                self._has_signal = True

    def _save_or_end(self) -> None:
        """If a failure came with the signal, the newest steps are only in the replicas."""
        step, saved = self._steps_taken(), sharded.saved_steps(self._out / run_folder.STATE)
        if step > saved and self._nodes and self._saving_rounds < _MOST_SAVING_ROUNDS:
            self._saving_rounds += 1
            self._begin_round()
            return
        if step > saved:
            last_note(f"stopped without saving; --resume takes the steps after step {saved} again")
        self._status = self._status or 128 + self._stop

    def _steps_taken(self) -> int:
        """An earlier command's log does not count. Each round writes the file anew."""
        is_earlier = run_folder.stamp(self._out / run_folder.METRICS) == self._earlier_log
        return 0 if is_earlier else run_folder.logged_steps(self._out)

    def _begin_round(self) -> None:
        step, size = self._steps_taken(), len(self._nodes)
        self._futile_rounds = 0 if step > self._furthest_step else self._futile_rounds + self._has_failed
        self._furthest_step = max(step, self._furthest_step)
        if self._futile_rounds >= _MOST_FUTILE_ROUNDS:
            self._fail(f"the ranks failed {self._futile_rounds} times without getting past step {self._furthest_step}")
            return
        if self._round:
            last_note(f"going on with {size} rank{'s' * (size > 1)}")
        self._round += 1
        self._has_failed, self._has_signal, self._waited = False, bool(self._stop), None
        port = self._reserve_port()
        for rank, each in enumerate(self._nodes):
            each.rank, each.is_waiting = rank, False
            order = Order(
                rank=rank,
                size=size,
                port=port,
                threads=None if "OMP_NUM_THREADS" in os.environ else max(1, machine.usable_threads() // size),
                place=each.place,
                out=str(self._out),
                is_restart=run_folder.stamp(self._out / run_folder.PLAN) != self._earlier_plan,
                becomes_latest=self._is_default,
                stop=self._stop,
                launcher=self._itself,
            )
            with contextlib.suppress(OSError):  # the others will miss it
                each.pipe.send(order)

    def _reserve_port(self) -> int:
        """While it is bound here and does not listen, the store can bind it, and no other program is given it."""
        self._port.close()
        self._port = socket.socket()
        self._port.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        self._port.bind(("", 0))
        return int(self._port.getsockname()[1])

    def _resize(self, ranks: int) -> None:
        for each in self._nodes[ranks:]:
            self._remove(each)
        while len(self._nodes) < ranks:
            self._nodes.append(self._new_node())

    def _new_node(self) -> _Node:
        context = multiprocessing.get_context("fork")
        own_end, its_end = context.Pipe()
        child = context.Process(target=node.run, args=(its_end, self._itself, self._arguments, self._may_fork))
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, node.STOP_SIGNALS)
        try:
            child.start()
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
            its_end.close()
        taken = {each.place for each in self._nodes}
        place = next(place for place in itertools.count() if place not in taken)
        return _Node(child, Process.of(child.pid or 0), own_end, place)

    def _kill_frozen(self) -> None:
        """torchrun would first ask them to stop, and wait half a minute."""
        for each in self._nodes:
            for process in each.processes():
                if process.is_stopped:
                    process.send(signal.SIGKILL)

    def _kill_late(self) -> None:
        """A node's replicas are worth keeping, so its agent gets another deadline once its worker is killed.

        A worker that is stuck in a GPU's driver may never go, and its agent would wait for it."""
        for each in self._nodes:
            if not each.is_waiting:
                is_workers_turn = each.worker and each.worker.is_alive and each.worker != each.killed
                each.killed = each.worker if each.worker and is_workers_turn else each.agent
                each.killed.send(signal.SIGKILL)
        self._waited = 0.0

    def _wait_for_workers(self) -> None:
        """One may have an error to print."""
        end = time.monotonic() + self._deadline
        while time.monotonic() < end and any(each.worker and each.worker.is_alive for each in self._nodes):
            self._kill_frozen()
            self._listen()

    def _remove(self, gone: _Node) -> None:
        for process in gone.processes():
            process.send(signal.SIGKILL)
        gone.child.join()
        end = time.monotonic() + self._deadline
        while gone.worker and gone.worker.is_alive and time.monotonic() < end:  # it may hold the folder's lock
            time.sleep(0.005)
        gone.pipe.close()
        self._nodes.remove(gone)

    def _fail(self, reason: str) -> None:
        last_note(f"error: {reason}; --resume continues the run in {self._out} from its last checkpoint")
        self._status = 1


def _fate(code: int) -> str:
    if code > 0:
        return f"failed with status {code}"
    return f"was ended by {signal.Signals(-code).name if -code in set(signal.Signals) else f'signal {-code}'}"
