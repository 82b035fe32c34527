"""A program that holds a rank's replicas while torchrun restarts it: keeper.py AGENT LISTENER FILE...

The arguments are descriptors: of the agent's /proc/PID/stat, a socket, and memory files. It hands the files to whoever
of its user connects, and ends with the agent, which frees them. It needs the standard library alone."""

import contextlib
import os
import socket
import struct
import sys

_POLL_S = 0.2


def is_own_user(connection: socket.socket) -> bool:
    """Anyone can bind an abstract socket, or connect to one."""
    _, user, _ = struct.unpack("3i", connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
    return bool(user == os.geteuid())


def _lives(stat: int) -> bool:
    try:
        return os.pread(stat, 1024, 0).rpartition(b")")[2].split()[:1] not in ([], [b"Z"], [b"X"])
    except OSError:
        return False


def _keep(agent: int, listening: int, *files: int) -> None:
    with socket.socket(fileno=listening) as listener:
        listener.settimeout(_POLL_S)
        while _lives(agent):
            with contextlib.suppress(OSError), listener.accept()[0] as connection:
                if is_own_user(connection):
                    socket.send_fds(connection, [b"files"], files)


if __name__ == "__main__":
    _keep(*map(int, sys.argv[1:]))
