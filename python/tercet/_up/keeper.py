"""The Ray actor on each node. It is sent by value and imports only the standard library, so nodes need no Tercet."""

import collections
import contextlib
import json
import os
import shutil
import subprocess
import sys
import sysconfig
import threading
from typing import IO, Any

MOST_UNREPORTED_LINES = 1000


class Keeper:
    def __init__(self, guard_source: str) -> None:
        self._guard_source = guard_source
        self._guard: subprocess.Popen[str] | None = None
        self._lines: collections.deque[str] = collections.deque(maxlen=MOST_UNREPORTED_LINES)
        self._facts: dict[str, Any] = {}

    def start(self, command: list[str], environment: dict[str, str]) -> dict[str, Any]:
        self.stop()
        program = shutil.which(command[0], path=sysconfig.get_path("scripts")) or shutil.which(command[0])
        if program is None:
            return {"lines": [], "ending": f"{command[0]} is not installed there"}
        niceness = os.getpriority(os.PRIO_PROCESS, os.getppid())
        self._guard = subprocess.Popen(
            [sys.executable, "-I", "-c", self._guard_source, str(niceness), program, *command[1:]],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            env=os.environ | environment,
            errors="replace",
        )
        self._guard.wait()  # it has forked
        self._facts = {}
        threading.Thread(target=self._listen, args=(self._guard.stdout, self._guard.stderr), daemon=True).start()
        return self.report()

    def stop(self) -> dict[str, Any]:
        if self._guard and self._guard.stdin:
            self._guard.stdin.close()
        return self.report()

    def report(self) -> dict[str, Any]:
        """The log's new `lines`; once the server is ready, its `variables`; once it has ended, its `ending`."""
        facts = dict(self._facts)
        return {**facts, "lines": [self._lines.popleft() for _ in range(len(self._lines))]}

    def _listen(self, results: IO[str], log: IO[str]) -> None:
        def read_log() -> None:
            with log:
                for line in log:
                    self._lines.append(line.rstrip("\n"))

        logger = threading.Thread(target=read_log, daemon=True)
        logger.start()
        status = None
        with results:
            for line in results:
                with contextlib.suppress(ValueError):
                    result = json.loads(line)
                    status = result.get("status")
                    if "E2B_API_KEY" in result:
                        self._facts["variables"] = result
                    if "error" in result:
                        self._lines.append(result["error"])
        logger.join()
        self._facts["ending"] = describe_ending(status)


def describe_ending(status: int | None) -> str:
    """Empty after a stop in which all was saved."""
    if status is None:
        return "its guard was lost"
    if status < 0:
        return f"signal {-status}"
    return f"exit status {status}" if status else ""
