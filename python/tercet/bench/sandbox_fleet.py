"""`tercet bench fleet`: what each operation on a sandbox asks of etcd and S3, by the counters of one member."""

import functools
import json
import os
import re
import signal
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TypeVar

from tercet.bench.sandbox_server import Sandbox, Server, serve

_Result = TypeVar("_Result")
_Figures = dict[str, float]

_IDLE_S = 10
# Each column's heading, its line in /metrics, and its unit in those of that line.
_COLUMNS = (
    ("etcd requests", "etcd_requests_total", 1),
    ("etcd writes", "etcd_writes_total", 1),
    ("etcd KiB sent", 'etcd_bytes_total{direction="sent"}', 1024),
    ("etcd KiB read", 'etcd_bytes_total{direction="received"}', 1024),
    ("S3 requests", "s3_requests_total", 1),
    ("S3 KiB sent", 's3_bytes_total{direction="sent"}', 1024),
    ("S3 KiB read", 's3_bytes_total{direction="received"}', 1024),
)


class _Meter:
    """Counts for each sandbox, less what the member does by itself in the same time."""

    def __init__(self, server: Server) -> None:
        self._server = server
        before, start = self._read(), time.perf_counter()
        time.sleep(_IDLE_S)
        self._idle = {
            name: (count - before[name]) / (time.perf_counter() - start) for name, count in self._read().items()
        }
        self.rows = {"an idle member, each second": self._idle}

    def _read(self) -> _Figures:
        lines = {heading: rf"^tercet_sandbox_{re.escape(line)} (\S+)" for heading, line, _ in _COLUMNS}
        return {heading: float(self._server.metric(lines[heading])) / unit for heading, _, unit in _COLUMNS}

    def measure(self, label: str, calls: Sequence[Callable[[], _Result]]) -> list[_Result]:
        before, start = self._read(), time.perf_counter()
        results, times = [], []
        for call in calls:
            began = time.perf_counter()
            results.append(call())
            times.append((time.perf_counter() - began) * 1e3)
        elapsed = time.perf_counter() - start
        self.rows[label] = {
            name: (count - before[name] - self._idle[name] * elapsed) / len(calls)
            for name, count in self._read().items()
        } | {"median ms": statistics.median(times)}
        return results


def _measure(server: Server, count: int) -> dict[str, _Figures]:
    server.kill(server.create())  # which builds and uploads the template
    server.rest()
    meter = _Meter(server)
    sandboxes = meter.measure("create", [server.create] * count)

    def each(label: str, action: Callable[[Sandbox], _Result]) -> list[_Result]:
        server.rest()
        return meter.measure(label, [functools.partial(action, sandbox) for sandbox in sandboxes])

    def command(sandbox: Sandbox) -> str:
        return server.run(sandbox, "/bin/bash", "-l", "-c", "date >> /tmp/log")

    each("a command", command)
    each("pause after it", server.pause)
    each("resume", server.resume)
    for sandbox in sandboxes:
        command(sandbox)
    snapshots = each("snapshot after another", server.snapshot)
    forks = each("one fork", lambda sandbox: server.fork(sandbox, 1)[0][0])
    each("kill", server.kill)
    server.kill(*forks)
    for snapshot in snapshots:
        server.control("DELETE", f"/templates/{snapshot.json()['snapshotID']}")
    return meter.rows


def run(etcd: str, s3: str, count: int, as_json: bool) -> int:
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    with (
        tempfile.TemporaryDirectory(prefix="tercet-bench-", dir=os.environ.get("TMPDIR") or "/var/tmp") as name,
        serve(
            Path(name, "state").resolve(), "auto", spares=min(count, 16), flags=("--etcd", etcd, "--s3", s3)
        ) as server,
    ):
        if sum(member["state"] != "gone" for member in server.control("GET", "/tercet/members").json()) > 1:
            raise OSError("the fleet has other members. Add a path of the benchmark's own to --etcd and to --s3")
        rows = _measure(server, count)
    if as_json:
        print(json.dumps({"version": 1, "sandboxes": count, "rows": rows}, indent=2))
        return 0
    headings = [*(heading for heading, _, _ in _COLUMNS), "median ms"]
    print(" " * 28 + "".join(f"{heading:>15}" for heading in headings))
    for label, figures in rows.items():
        print(f"{label:<28}" + "".join(f"{figures[name]:>15,.1f}" for name in headings if name in figures))
    return 0
