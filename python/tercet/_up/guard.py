"""Runs a server out of Ray's reach, and stops it gently when standard input ends. Nodes get this file as text.

When a worker ends, Ray kills its children and its process group, which would leave the server no time to save.
"""

import json
import os
import subprocess
import sys
import threading
from pathlib import Path


def shed_workers_handicaps(niceness: int) -> None:
    """Ray's workers yield the processor, and are the first to go when memory runs out. Guests would inherit that."""
    try:
        Path("/proc/self/oom_score_adj").write_text("0")
        os.setpriority(os.PRIO_PROCESS, 0, niceness)
    except OSError as error:
        print(f"keeping the low priority of Ray's workers: {error.strerror}", file=sys.stderr, flush=True)


def main(niceness: int, command: list[str]) -> None:
    if os.fork() != 0:
        return
    os.setsid()
    shed_workers_handicaps(niceness)
    server = subprocess.Popen(command, stdin=subprocess.DEVNULL)

    def stop_when_let_go() -> None:
        os.read(0, 1)
        server.terminate()  # only once: a second signal would cut the saving short

    threading.Thread(target=stop_when_let_go, daemon=True).start()
    print(json.dumps({"status": server.wait()}), flush=True)


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2:])
