"""`tercet bench sandbox`: what is measured, and how."""

import collections
import contextlib
import functools
import itertools
import json
import os
import platform
import re
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tercet.bench import sandbox_density, sandbox_qemu, sandbox_report
from tercet.bench.sandbox_server import MEMORY_MIB, SPARES, Samples, Sandbox, Server, disk_mib, proc_mib, pss_mib, serve

_DIRTY_MIB = 10
_DIRTY_FILES = 16  # written in turn, so that a snapshot does not simply replace the one before it
_FORKS = 16
_BURST = 4 * SPARES
_IDLE_S = 2


def run(
    rows: Sequence[str],
    repeats: int,
    accelerator: str,
    running: int,
    paused: int,
    as_json: bool,
    *,
    live: int = 2000,
    rounds: int = 2,
    cycles: int = 20_000,
) -> int:
    for ending in (signal.SIGTERM, signal.SIGHUP):  # which must not leave the server and its guests behind
        signal.signal(ending, lambda number, _: sys.exit(128 + number))
    samples: Samples = collections.defaultdict(list)
    # /tmp is often in memory, where nothing is durable.
    with tempfile.TemporaryDirectory(prefix="tercet-bench-", dir=os.environ.get("TMPDIR") or "/var/tmp") as name:
        folder = Path(name).resolve()
        with serve(folder / "state", accelerator) as server:
            recipe = sandbox_qemu.Recipe.of(server)  # which also builds the template
            setting = _describe(server, recipe.machine[0])
            steps: dict[str, Callable[[], None]] = {
                "qemu": lambda: samples.update(sandbox_qemu.measure(recipe, folder, max(1, repeats // 20))),
                "start": lambda: _time_starts(server, repeats, samples),
                "snapshot": lambda: _time_snapshots(server, max(2, repeats), samples),
                "fork": lambda: _time_forks(server, max(1, repeats // 10), samples),
                "density": lambda: _fill(server, running, paused, samples),
                "crowd": lambda: sandbox_density.crowd(server, live, rounds, samples),
                "churn": lambda: sandbox_density.churn(server, cycles, samples),
            }
            for row, step in steps.items():
                if row in rows:
                    print(f"measuring: {row}", file=sys.stderr)
                    server.rest()
                    step()
        if "start" in rows:
            with serve(folder / "state", accelerator, spares=0) as server:
                server.kill(server.create())
                _time_rested_starts(server, max(1, repeats // 4), samples, "_no_spares")
    report = sandbox_report.summarize(setting, samples)
    print(json.dumps(report, indent=2) if as_json else sandbox_report.render(report))
    return 0


@contextlib.contextmanager
def _timed(into: list[float]) -> Iterator[None]:
    start = time.perf_counter()
    yield
    into.append((time.perf_counter() - start) * 1e3)


def _replying(server: Server, start: Callable[[], Sandbox], into: list[float]) -> Sandbox:
    with _timed(into):
        sandbox = start()
        server.ask(sandbox)
    return sandbox


def _time_starts(server: Server, repeats: int, samples: Samples) -> None:
    _time_rested_starts(server, repeats, samples, "")
    for _ in range(max(1, repeats // 4)):
        server.rest()
        with _timed(samples["create_command"]):
            sandbox = server.create()
            server.run(sandbox, "/bin/true")
        server.pause(sandbox)
        server.rest()
        with _timed(samples["resume_command"]):
            server.run(server.resume(sandbox), "/bin/true")
        server.kill(sandbox)

    server.rest()
    burst = [_replying(server, server.create, samples["create_burst"]) for _ in range(min(repeats, _BURST))]
    for sandbox in burst:
        server.pause(sandbox)
    server.rest()
    for sandbox in burst:
        _replying(server, functools.partial(server.resume, sandbox), samples["resume_burst"])
    server.kill(*burst)


def _time_rested_starts(server: Server, repeats: int, samples: Samples, suffix: str) -> None:
    for _ in range(repeats):
        server.rest()
        sandbox = _replying(server, server.create, samples[f"create{suffix}"])
        server.run(sandbox, "/bin/true")  # so that there is something to resume beside the template
        with _timed(samples[f"pause{suffix}"]):
            server.pause(sandbox)
        server.rest()
        _replying(server, functools.partial(server.resume, sandbox), samples[f"resume{suffix}"])
        server.kill(sandbox)


def _dirty(server: Server, sandbox: Sandbox, turn: int) -> None:
    target = f"of=/dev/shm/{turn % _DIRTY_FILES}"
    server.run(sandbox, "dd", "if=/dev/urandom", target, "bs=1M", f"count={_DIRTY_MIB}", "iflag=fullblock")


def _time_snapshots(server: Server, count: int, samples: Samples) -> None:
    sandbox = server.create()
    server.rest()
    snapshots = []
    for turn in range(count):
        _dirty(server, sandbox, turn)
        with _timed(samples["snapshot"]):
            reply = server.snapshot(sandbox)
        written = int(reply.headers["Tercet-Written-Bytes"]) / 2**20
        if written < _DIRTY_MIB:
            raise OSError(f"a snapshot wrote {written:.1f} MiB, though the guest had dirtied {_DIRTY_MIB}")
        samples["snapshot_written"].append(written)
        samples["snapshot_stall"].append(reply.stall_ms())
        snapshots.append(reply.json()["snapshotID"])
    server.kill(sandbox)
    for snapshot, row in ((snapshots[1], "restore_second"), (snapshots[-1], "restore_last")) * max(1, count // 20):
        server.rest()
        server.kill(_replying(server, functools.partial(server.create, snapshot), samples[row]))
    for snapshot in snapshots:
        server.control("DELETE", f"/templates/{snapshot}")


def _time_forks(server: Server, repeats: int, samples: Samples) -> None:
    original = server.create()
    others = server.machines(with_guest=True)
    with ThreadPoolExecutor(_FORKS) as pool:
        for turn in range(repeats):
            server.run(original, "/bin/true")
            server.rest()
            with _timed(samples["forks"]):
                forks, stall = server.fork(original, _FORKS)
                list(pool.map(server.ask, forks))
            samples["fork_stall"].append(stall)
            if turn == 0:
                time.sleep(_IDLE_S)
                samples["fork_pss"] = [pss_mib(pid) for pid in server.machines(with_guest=True) - others]
                if len(samples["fork_pss"]) != _FORKS:
                    raise OSError(f"found {len(samples['fork_pss'])} VMMs for {_FORKS} forks")
            server.kill(*forks)
            # Apart from the times above, which the watching would slow.
            for count, row in ((1, "fork_gap_one"), (_FORKS, "fork_gap")):
                server.run(original, "/bin/true")
                server.rest()
                with _longest_gap(server, original, pool, samples[row]):
                    forks, _ = server.fork(original, count)
                server.kill(*forks)
    server.kill(original)


@contextlib.contextmanager
def _longest_gap(server: Server, sandbox: Sandbox, pool: ThreadPoolExecutor, into: list[float]) -> Iterator[None]:
    """Between two replies of a guest that is asked without a break."""
    replies: list[float] = []
    begun, over = threading.Event(), threading.Event()

    def keep_asking() -> None:
        try:
            while True:
                last = over.is_set()
                server.ask(sandbox)
                replies.append(time.perf_counter())
                begun.set()
                if last:
                    return
        finally:
            begun.set()

    asking = pool.submit(keep_asking)
    try:
        begun.wait()
        yield
    finally:
        over.set()
    asking.result()
    into.append(max(later - earlier for earlier, later in itertools.pairwise(replies)) * 1e3)


def _fill(server: Server, running: int, paused: int, samples: Samples) -> None:
    def start(number: int) -> Sandbox:
        sandbox = server.create()
        server.run(sandbox, "sh", "-c", f"echo {number} > /dev/shm/number")
        return sandbox

    def start_and_pause(number: int) -> Sandbox:
        server.pause(sandbox := start(number))
        return sandbox

    disk_before, memory_before = disk_mib(server.state), proc_mib("meminfo", "MemAvailable")
    with ThreadPoolExecutor(sandbox_density.client_count()) as pool:
        with _timed(samples["density_pausing"]):
            asleep = list(pool.map(start_and_pause, range(paused)))
        with _timed(samples["density_starting"]):
            awake = list(pool.map(start, range(running)))
        server.rest()
        with _timed(samples["density_replying"]):
            list(pool.map(server.ask, awake))
        for state in ("running", "paused"):
            samples[f"density_{state}"] = [server.count(state)]
        samples["density_pss"] = [sum(map(pss_mib, {server.pid, *server.machines()}))]
        samples["density_memory"] = [memory_before - proc_mib("meminfo", "MemAvailable")]
        samples["density_disk"] = [disk_mib(server.state) - disk_before]
        for number in range(0, paused, max(1, paused // 20)):
            server.rest()
            sandbox = _replying(server, functools.partial(server.resume, asleep[number]), samples["density_resume"])
            if server.run(sandbox, "cat", "/dev/shm/number") != f"{number}\n":
                raise OSError(f"sandbox {sandbox.id} lost its memory while paused")
        list(pool.map(server.kill, awake + asleep))


def _describe(server: Server, qemu: str) -> dict[str, str | int]:
    def output(*command: str) -> str:
        return subprocess.run(command, capture_output=True, text=True, check=False).stdout.partition("\n")[0]

    cpu = re.search(r"^model name\s*: (.*)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    return {
        "cpu": cpu[1] if cpu else platform.machine(),
        "cores": len(os.sched_getaffinity(0)),
        "memory_gib": round(proc_mib("meminfo", "MemTotal") / 1024),
        "linux": platform.release(),
        "file_system": output("findmnt", "-no", "FSTYPE", "-T", str(server.state)),
        "qemu": output(qemu, "--version").partition("version ")[2].partition(" ")[0],
        "accelerator": server.metric(r'accelerator="(\w+)"'),
        "network": server.metric(r'network="(\w+)"'),
        "guest_mib": MEMORY_MIB,
        "spares": server.spares,
    }
