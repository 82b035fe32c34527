"""Work for a fleet to do while a test breaks it, and what must hold of that work."""

import itertools
import random
import socket
import threading
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor

import httpx
from harness import background, eventually


class Heartbeats:
    """Guests send datagrams, and the sender's address tells where each runs, whatever the members believe."""

    def __init__(self, fleet):
        self.socket = socket.socket(type=socket.SOCK_DGRAM)
        self.socket.bind((fleet.site.address, 0))
        self.heard = defaultdict(list)
        self.listener = threading.Thread(target=self.listen)

    def __enter__(self):
        self.listener.start()
        return self

    def __exit__(self, *_):
        self.socket.sendto(b"", self.socket.getsockname())
        self.listener.join()
        self.socket.close()

    def listen(self):
        while (datagram := self.socket.recvfrom(1000))[0]:
            self.heard[datagram[0].decode().split()[-1]].append(datagram[1][0])

    def start_in(self, member):
        """A new sandbox that beats, with a snapshot to come back from."""
        sandbox = member.create_here()
        relay = "syslogd -R {}:{}; until [ -S /dev/log ]; do usleep 50000; done".format(*self.socket.getsockname())
        background(
            sandbox, f"{relay}; while :; do echo {sandbox.sandbox_id}; usleep 200000; done | logger"
        ).disconnect()
        eventually(lambda: self.places(sandbox))
        sandbox.create_snapshot()
        return sandbox

    def places(self, sandbox):
        """In the order heard. Two copies that ran at once would alternate."""
        return [host for host, _ in itertools.groupby(self.heard[sandbox.sandbox_id])]

    def await_move(self, sandbox):
        eventually(lambda: len(self.places(sandbox)) > 1)


class Load:
    """A sandbox on each member counts, in its memory and on its disk, and is paused or snapshotted after each step.

    Each step goes through any member, and may fail. A count that was acknowledged as stored must never be undone.
    """

    PLACES = ("/dev/shm/count", "/count")

    def __init__(self, fleet):
        self.members = fleet.members
        self.sandboxes = [member.create_here() for member in fleet.members]
        self.stored = dict.fromkeys((sandbox.sandbox_id for sandbox in self.sandboxes), 0)
        self.tokens = {sandbox.sandbox_id: sandbox._envd_access_token for sandbox in self.sandboxes}
        self.client = httpx.Client(
            timeout=httpx.Timeout(30, connect=1), limits=httpx.Limits(max_keepalive_connections=0)
        )
        self.ending = False
        self.pool = ThreadPoolExecutor(len(self.sandboxes))

    def __enter__(self):
        for sandbox in self.sandboxes:
            for place in self.PLACES:
                sandbox.files.write(place, "0")
            sandbox.pause()
        self.workers = [self.pool.submit(self.work, name, random.Random(seed)) for seed, name in enumerate(self.stored)]
        return self

    def __exit__(self, *_):
        self.ending = True
        self.pool.shutdown()
        self.client.close()
        for worker in self.workers:
            worker.result()

    def await_progress(self):
        """Until each sandbox has stored two more counts, so that one was read back after this was called."""
        before = dict(self.stored)

        def has_gone_on():
            for worker in self.workers:
                assert not worker.done(), worker.result()
            return all(self.stored[name] >= count + 2 for name, count in before.items())

        eventually(has_gone_on)

    def work(self, name, chance):
        def send(method, path, headers, **options):
            reply = self.client.request(method, member.url + path, headers=headers, **options)
            assert reply.status_code not in (404, 500), reply.text
            # A request that is under way when its guest ends may get 502, but must not say that the sandbox is gone.
            assert "was not found" not in reply.text, reply.text
            return reply.raise_for_status()

        control = {"X-API-Key": self.members[0].key}
        guest = {"E2b-Sandbox-Id": name, "X-Access-Token": self.tokens[name]}
        while not self.ending:
            count, member = self.stored[name], chance.choice(self.members)
            try:
                send("POST", f"/sandboxes/{name}/connect", control, json={"timeout": 600})
                for place in self.PLACES:
                    found = send("GET", "/files", guest, params={"path": place}).text
                    assert found in (str(count), str(count + 1)), f"{name} has {found!r} in {place}, not {count}"
                    send(
                        "POST",
                        "/files",
                        guest,
                        params={"path": f"{place}.new"},
                        files={"file": str(count + 1).encode()},
                    )
                    send(
                        "POST",
                        "/filesystem.Filesystem/Move",
                        guest,
                        json={"source": f"{place}.new", "destination": place},
                    )
                before = send("GET", f"/sandboxes/{name}", control).json()["crashes"]
                written = [send("GET", "/files", guest, params={"path": place}).text for place in self.PLACES]
                if chance.random() < 0.7:
                    send("POST", f"/sandboxes/{name}/pause", control)
                else:
                    send("POST", f"/sandboxes/{name}/snapshots", control, json={"name": f"of-{name}"})
                # One that has gone back in between was stored without this step's writes.
                after = send("GET", f"/sandboxes/{name}", control).json()["crashes"]
                if before == after and written == [str(count + 1)] * 2:
                    self.stored[name] = count + 1
            except httpx.HTTPError:
                pass
            time.sleep(0.3)
