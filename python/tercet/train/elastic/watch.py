"""Names the ranks that end, freeze or get stuck, whatever this one is doing, and then ends this one.

A thread keeps a connection to every other rank. It needs neither the process group nor the store, which may have gone
with the rank in question. A rank that gives up first says why, so that nobody takes it for the cause."""

import contextlib
import dataclasses
import datetime
import json
import os
import secrets
import selectors
import socket
import threading
import time
from collections.abc import Iterator, Mapping
from typing import Any, NoReturn

from torch._C._distributed_c10d import Store, TCPStore

RESTART = os.EX_TEMPFAIL  # the status of a worker that wants to be started again

_SILENT_SHARE = 0.8  # of the deadline; the rest is for noticing and saying so
_LINGER_S = 2.0  # at most, for the other survivors to hear
_LONGEST_LINE = 1 << 16


@dataclasses.dataclass(eq=False)
class _Link:
    connection: socket.socket
    rank: int | None  # None until it has said
    unread: bytes = b""


class Watch:
    def __init__(self, rank: int, size: int, deadline: float, patience: float) -> None:
        """`patience` is how long a rank that answers may keep this one waiting in a meeting."""
        self._rank, self._size, self._deadline, self._patience = rank, size, deadline, patience
        self._tick = min(deadline / 20, 1.0)
        self._token = secrets.token_hex(16)
        self._lock = threading.RLock()
        self._selector = selectors.DefaultSelector()
        self._links: dict[int, _Link] = {}
        self._silence = {peer: 0.0 for peer in range(size) if peer != rank}
        self._meetings = dict.fromkeys(range(size), 0)
        self._waited: float | None = None  # in the present meeting
        self._lost: dict[int, str] = {}
        self._informed: set[int] = set()
        self._has_ended = False
        self._thread = threading.Thread(target=self._run, name="tercet-watch", daemon=True)
        self._thread.start()

    def connect(self, host: str, port: int) -> Store:
        """Returns the store that the first rank serves."""
        while self._rank and not _is_listening(host, port):  # the store's own retries are seconds apart
            time.sleep(0.02)
        timeout = datetime.timedelta(seconds=2 * self._deadline)
        store = TCPStore(host, port, is_master=self._rank == 0, timeout=timeout, wait_for_workers=False)
        with socket.create_connection((host, port)) as route:
            listener = socket.create_server((route.getsockname()[0], 0), family=route.family, backlog=self._size)
        with self._lock:
            self._selector.register(listener, selectors.EVENT_READ)
        store.set(f"tercet-watch/{self._rank}", json.dumps([*listener.getsockname()[:2], self._token]))
        # Each as soon as it is there, so that a missing rank does not hide the others.
        unmet = list(range(self._rank))
        while unmet:
            for peer in [peer for peer in unmet if store.check([f"tercet-watch/{peer}"])]:
                self._call(peer, *json.loads(store.get(f"tercet-watch/{peer}")))
                unmet.remove(peer)
            time.sleep(0.01 * bool(unmet))
        return store

    @contextlib.contextmanager
    def meeting(self) -> Iterator[None]:
        """Around a collective that all ranks reach at about the same time."""
        with self._lock:
            self._meetings[self._rank] += 1
            self._waited = 0.0
        try:
            yield
        finally:
            with self._lock:
                self._waited = None

    def give_up(self, error: Exception, suspects: Mapping[int, str]) -> NoReturn:
        """After a collective has failed. A death shows here at about the same moment, and is the better reason."""
        self._thread.join(_LINGER_S)
        with self._lock:
            if not self._lost:
                self._name(suspects or {self._rank: f"could not reach the others ({str(error)[:500]})"})
        self.wait()

    def wait(self) -> NoReturn:
        """Until another rank says how the run has ended."""
        self._thread.join()
        os._exit(RESTART)

    def end(self, status: int) -> None:
        """The other ranks exit with this status, and this one is left to return it."""
        with self._lock:
            self._has_ended = True
            self._tell_all({"end": status})

    def _call(self, peer: int, host: str, port: int, token: str) -> None:
        try:
            link = _Link(socket.create_connection((host, port), 2 * self._deadline), peer)
        except OSError as error:
            with self._lock:
                self._name({peer: "has ended" if isinstance(error, ConnectionError) else f"is out of reach ({error})"})
            return
        with self._lock:
            self._listen_to(link)
            _send(link, {"rank": self._rank, "token": token})
            self._admit(peer, link)

    def _run(self) -> None:
        last, lingered = time.monotonic(), 0.0
        while True:
            events = self._selector.select(max(0.0, last + self._tick - time.monotonic()))
            with self._lock:
                if self._has_ended:
                    return
                for key, _ in events:
                    if isinstance(key.data, _Link):
                        self._read(key.data)
                    elif isinstance(key.fileobj, socket.socket):
                        with contextlib.suppress(OSError):
                            self._listen_to(_Link(key.fileobj.accept()[0], None))
                if (now := time.monotonic()) >= last + self._tick:
                    # Time in which this process did not run either, as on a laptop that slept, counts for little.
                    passed, last = min(now - last, 3 * self._tick), now
                    lingered += passed * bool(self._lost)
                    self._beat(passed)
                if self._lost and (lingered > _LINGER_S or set(self._silence) <= {*self._informed, *self._lost}):
                    os._exit(RESTART)

    def _beat(self, passed: float) -> None:
        own = self._meetings[self._rank]
        self._tell_all({"meetings": own})
        for peer in self._silence:
            self._silence[peer] += passed
        limit = _SILENT_SHARE * self._deadline
        # Ranks find each other through the first. Without it, nothing is known of those not yet met.
        could_meet = self._rank == 0 or (0 in self._links and self._silence[0] < limit / 2)
        for peer, silence in self._silence.items():
            if silence > limit and peer in self._links and peer not in self._informed:
                self._name({peer: f"has been silent for {limit:g} s"})
            elif silence > limit and peer not in self._links and (could_meet or peer == 0):
                self._name({peer: f"has not joined within {limit:g} s"})
        if self._waited is not None and not self._lost:
            self._waited += passed
            if self._waited > self._patience:
                late = [peer for peer, count in self._meetings.items() if count < own]
                self._name(dict.fromkeys(late, f"has kept the others waiting for {self._patience:g} s"))

    def _read(self, link: _Link) -> None:
        try:
            data = link.connection.recv(_LONGEST_LINE)
            *lines, link.unread = (link.unread + data).split(b"\n")
            for line in lines:
                self._hear(link, json.loads(line))
            if data and (link.rank is not None or len(link.unread) < _LONGEST_LINE):
                return
        except BlockingIOError:
            return
        except (OSError, ValueError, RecursionError):
            pass
        self._selector.unregister(link.connection)
        link.connection.close()
        if link.rank is not None and link.rank not in self._informed:
            self._name({link.rank: "has ended"})

    def _hear(self, link: _Link, message: Any) -> None:
        if link.rank is None:
            if not isinstance(message, dict) or message.get("token") != self._token:
                raise ValueError("it is not a rank of this run")
            self._admit(message["rank"], link)
            return
        self._silence[link.rank] = 0.0
        self._meetings[link.rank] = message.get("meetings", self._meetings[link.rank])
        if "lost" in message:
            self._informed.add(link.rank)
            self._name({int(rank): reason for rank, reason in message["lost"].items()})
        if "end" in message:
            self._tell_all(message)
            os._exit(message["end"])

    def _listen_to(self, link: _Link) -> None:
        link.connection.setblocking(False)
        link.connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._selector.register(link.connection, selectors.EVENT_READ, link)

    def _admit(self, peer: int, link: _Link) -> None:
        link.rank, self._links[peer], self._silence[peer] = peer, link, 0.0
        if self._lost:
            _send(link, {"lost": self._lost})

    def _name(self, ranks: Mapping[int, str]) -> None:
        if news := {rank: reason for rank, reason in ranks.items() if rank not in self._lost}:
            self._lost |= news
            self._tell_all({"lost": news})
            lines = (f"tercet: rank {self._rank}: rank {rank} {reason}\n" for rank, reason in news.items())
            with contextlib.suppress(OSError):  # not through sys.stderr, whose lock the main thread may hold
                os.write(2, "".join(lines).encode())

    def _tell_all(self, message: Mapping[str, Any]) -> None:
        for link in self._links.values():
            _send(link, message)


def _send(link: _Link, message: Mapping[str, Any]) -> None:
    with contextlib.suppress(OSError):  # reading finds out why
        link.connection.sendall(json.dumps(message).encode() + b"\n")


def _is_listening(host: str, port: int) -> bool:
    try:
        socket.create_connection((host, port), 1.0).close()
    except OSError:
        return False
    return True
