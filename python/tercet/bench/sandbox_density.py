"""`tercet bench sandbox --only crowd churn`: thousands of sandboxes at once, and tens of thousands in turn."""

import collections
import contextlib
import http.client
import os
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

from tercet.bench.sandbox_server import MEMORY_MIB, Samples, Sandbox, Server, disk_mib, proc_mib, pss_mib

_LONGEST_IDLE_S = 20
_LOOK_INTERVAL_S = 30
_SETTLING_LIMIT_S = 600


class _Clients:
    """Enough threads to keep every core busy. A request that fails is counted, and never repeated."""

    def __init__(self, pool: ThreadPoolExecutor) -> None:
        self._pool = pool
        self.failures: list[Exception] = []

    def run(self, task: Callable[[int], None], count: int, meanwhile: Callable[[], None] = lambda: None) -> list[float]:
        """Calls task(0) to task(count - 1). Returns the milliseconds of each that succeeded."""
        numbers = iter(range(count))
        times: list[float] = []

        def work() -> None:
            for number in numbers:
                start = time.perf_counter()
                try:
                    task(number)
                    times.append((time.perf_counter() - start) * 1e3)
                except (OSError, http.client.HTTPException) as error:
                    self.failures.append(error)
                    print(f"failed: {error}", file=sys.stderr)

        try:
            for worker in [self._pool.submit(work) for _ in range(client_count())]:
                while wait([worker], _LOOK_INTERVAL_S).not_done:
                    print(f"  {len(times):,} of {count:,}", file=sys.stderr)
                    meanwhile()
                worker.result()
        finally:
            collections.deque(numbers, maxlen=0)  # so that an interruption stops the workers
        return times


def client_count() -> int:
    return 2 * len(os.sched_getaffinity(0))


def crowd(server: Server, count: int, rounds: int, samples: Samples) -> None:
    """Each sandbox runs a command in each round, and pauses by itself in between."""
    metadata = {"tercet.pause_when_idle": str(min(_LONGEST_IDLE_S, 2 + count // 10))}
    sandboxes: dict[int, Sandbox] = {}
    commands = [0] * count

    def use(number: int) -> None:
        if number not in sandboxes:
            sandboxes[number] = server.create(metadata=metadata)
        script = f"echo {number} >> /dev/shm/log; cat /dev/shm/log"
        commands[number] += 1
        if server.run(sandboxes[number], "/bin/bash", "-l", "-c", script) != f"{number}\n" * commands[number]:
            raise OSError(f"sandbox {sandboxes[number].id} lost its memory while paused")

    def look() -> None:
        guests = [memory for memory in map(_host_mib, server.machines(with_guest=True)) if memory]
        if guests:
            samples["crowd_running"].append(len(guests))
            samples["crowd_memory"].append(taken := sum(guests) + _host_mib(server.pid))
            samples["crowd_overcommit"].append(len(guests) * MEMORY_MIB / taken)

    disk_before, start = disk_mib(server.state), time.perf_counter()
    with ThreadPoolExecutor(client_count()) as pool:
        clients = _Clients(pool)
        for turn in range(1 + rounds):
            samples["crowd_wake" if turn else "crowd_create"] += clients.run(use, count, look)
            look()
            _settle(lambda: server.count("running") == 0, "the sandboxes did not pause")
        samples["crowd_time"] = [time.perf_counter() - start]
        samples["crowd_live"] = [server.count("paused")]
        _settle(lambda: _is_steady(server), "the state folder did not settle")
        samples["crowd_disk"] = [disk_mib(server.state) - disk_before]
        samples["crowd_server"] = [proc_mib(f"{server.pid}/status", "RssAnon")]
        live = list(sandboxes.values())
        clients.run(lambda number: server.kill(live[number]), len(live))
    samples["crowd_failed"] = [len(clients.failures)]
    if overcommits := samples.get("crowd_overcommit"):
        samples["crowd_overcommit_least"] = [min(overcommits)]


def churn(server: Server, cycles: int, samples: Samples) -> None:
    def cycle(_: int) -> None:
        sandbox = server.create()
        try:
            server.run(sandbox, "/bin/true")
        finally:
            server.kill(sandbox)

    with ThreadPoolExecutor(client_count()) as pool:
        # Network slots, connections and heaps are kept for reuse, so as many as the run needs are made first.
        together = threading.Barrier(client_count())

        def start_one(_: int) -> Sandbox:
            together.wait()
            return server.create()

        first = [server.create(), *pool.map(start_one, range(client_count()))]
        server.rest()
        server.kill(*first)
        clients = _Clients(pool)
        clients.run(cycle, min(cycles // 4, 100))

        before, processor_before, start = _holdings(server), _processor_ms(server), time.perf_counter()
        samples["churn_cycle"] = clients.run(cycle, cycles)
        samples["churn_time"] = [time.perf_counter() - start]
        for name, spent in _processor_ms(server).items():
            samples[f"churn_cpu_{name}"] = [(spent - processor_before[name]) / cycles]
        for name, held in _holdings(server).items():
            samples[f"churn_{name}_before"], samples[f"churn_{name}_after"] = [before[name]], [held]
    samples["churn_failed"] = [len(clients.failures)]


def _settle(condition: Callable[[], bool], complaint: str) -> None:
    deadline = time.monotonic() + _SETTLING_LIMIT_S
    while not condition():
        if time.monotonic() > deadline:
            raise OSError(complaint)
        time.sleep(0.25)


def _is_steady(server: Server) -> bool:
    """Unused layers are removed in the background."""
    before = disk_mib(server.state)
    time.sleep(1)
    return disk_mib(server.state) == before


def _host_mib(pid: int) -> float:
    """With its share of the layers that it maps, and its page tables. 0 once it has ended."""
    try:
        return pss_mib(pid) + proc_mib(f"{pid}/status", "VmPTE")
    except OSError:
        return 0


def _holdings(server: Server) -> dict[str, float]:
    server.rest()
    _settle(lambda: _is_steady(server), "the state folder did not settle")
    process, machines = Path(f"/proc/{server.pid}"), server.machines()
    descriptors = []
    for descriptor in (process / "fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            descriptors.append(str(descriptor.readlink()))
    return {
        "memory": proc_mib(f"{server.pid}/status", "RssAnon"),
        "descriptors": len(descriptors),
        "threads": len(list((process / "task").iterdir())),
        "namespaces": len({target for target in descriptors if target.startswith("net:")}),
        "links": (process / "net/dev").read_text().count(":"),
        "processes": len(machines),
        "disk": disk_mib(server.state),
    }


def _processor_ms(server: Server) -> dict[str, float]:
    """A VMM's time counts as its parent's children's once it has ended."""
    fields = Path(f"/proc/{server.pid}/stat").read_text().rpartition(")")[2].split()
    user, system, vmm_user, vmm_system = (int(ticks) * 1e3 / os.sysconf("SC_CLK_TCK") for ticks in fields[11:15])
    return {"server": user + system, "vmm": vmm_user + vmm_system, "client": time.process_time() * 1e3}
