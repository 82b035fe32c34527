"""`tercet sandbox up --ray` on a real Ray of two nodes, each in a network namespace with no route out."""

import contextlib
import importlib.util
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import fleet
import httpx
import pytest
from e2b import Sandbox
from harness import PATIENCE_S, PROGRAM, Server, eventually, is_alive, output
from image_building import busybox_entries, write_layout

# The second keeps Ray from finding its own address by way of a public one.
RAY_SETTINGS = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
RAY_SETTINGS |= {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": os.urandom(32).hex()}


def test_the_native_program_says_where_up_is():
    result = subprocess.run([PROGRAM, "up", "--ray", "--etcd", "URL"], capture_output=True, text=True, check=False)
    assert result.returncode == 1
    assert "Python package" in result.stderr


class Cluster:
    def __init__(self, site, cleanup):
        self.site, self.cleanup = site, cleanup
        self.stores = fleet.Fleet(site)
        self.folder = tempfile.mkdtemp(prefix="ray")  # short, for the sake of its sockets
        cleanup.callback(shutil.rmtree, self.folder)
        self.log = site.folder / "up.log"
        self.head = None
        self.head = self.add_node()

    def add_node(self):
        host = self.site.new_host()
        host.state = self.site.folder / host.address
        self.cleanup.callback(self.clear, host)
        script = [sys.executable, Path(__file__).with_name("ray_node.py"), self.folder, host.address]
        command = [*host.launcher, *script, *([self.head.address] if self.head else [])]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        host.ray = self.cleanup.enter_context(subprocess.Popen(command, env=os.environ | RAY_SETTINGS, **pipes))
        assert host.ray.stdout.readline() == b"ready\n"
        return host

    def clear(self, host):
        eventually(lambda: not self.server_on(host))
        for pid in Server(host.state).vmms():
            os.kill(pid, signal.SIGKILL)

    def up(self, *flags):
        command = [*self.head.launcher, sys.executable, "-m", "tercet", "sandbox", "up", "--ray", "--program", PROGRAM]
        command += ["--address", f"{self.head.address}:6379", "--state", self.site.folder / "{node}"]
        command += ["--etcd", self.stores.etcd_url, "--s3", self.stores.s3_url, "--spare-machines", "0", *flags]
        environment = os.environ | RAY_SETTINGS | self.site.s3.environment | {"RAY_TMPDIR": self.folder}
        with self.log.open("w") as log:
            process = subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, stderr=log, text=True)
        self.cleanup.enter_context(process)
        self.cleanup.callback(process.kill)
        return process

    def options_from(self, up):
        lines = [up.stdout.readline() for _ in range(3)]
        assert all(line.startswith("export E2B_") for line in lines), self.log.read_text()
        return {line[len("export E2B_") :].split("=")[0].lower(): line.strip().split("=")[1] for line in lines}

    def await_ready(self, host, times=1):
        eventually(lambda: self.log.read_text().count(f"{host.address}: ready at") >= times)

    def processes_on(self, host):
        """The first words of each command in a namespace that this test made."""
        namespace = Path(f"/proc/{host.holder.pid}/ns/net").readlink()
        for process in Path("/proc").glob("[0-9]*"):
            with contextlib.suppress(OSError):
                if (process / "ns/net").readlink() == namespace:
                    yield int(process.name), (process / "cmdline").read_text().split("\0")[:2]

    def server_on(self, host):
        return next((pid for pid, words in self.processes_on(host) if words == [str(PROGRAM), "serve"]), None)

    def keeper_on(self, host):
        return next(pid for pid, words in self.processes_on(host) if words[0].startswith("ray::Keeper"))


@pytest.fixture
def cluster(site):
    with contextlib.ExitStack() as cleanup:
        made = Cluster(site, cleanup)
        yield made
        print(made.log.read_text())


@pytest.mark.long
@pytest.mark.skipif(not importlib.util.find_spec("ray"), reason="Ray is not installed: pip install ray")
def test_a_fleet_lives_and_ends_on_ray(cluster, tmp_path):
    head = cluster.head
    assert cluster.up("--no-such-flag").wait(PATIENCE_S) == 1
    assert "--no-such-flag" in cluster.log.read_text()

    up = cluster.up("--local-images")
    options = cluster.options_from(up)
    image = write_layout(tmp_path / "image", [busybox_entries("sh", "cat")], Env=["PATH=/bin"])
    sandbox = Sandbox.create(str(image), timeout=3600, request_timeout=PATIENCE_S, **options)
    output(sandbox, "echo one >/dev/shm/note")

    def note():
        return output(Sandbox.connect(sandbox.sandbox_id, timeout=3600, **options), "cat /dev/shm/note")

    def members_up():
        reply = httpx.get(options["api_url"] + "/tercet/members", headers={"X-API-Key": options["api_key"]})
        return sum(member["state"] == "up" for member in reply.json())

    # A killed server is replaced, and adopts its guest. Neither has a worker's handicaps.
    server, vmms = cluster.server_on(head), Server(head.state).vmms()
    assert Path(f"/proc/{server}/oom_score_adj").read_text() == "0\n"
    assert os.getpriority(os.PRIO_PROCESS, server) == os.getpriority(os.PRIO_PROCESS, 0)
    os.kill(server, signal.SIGKILL)
    cluster.await_ready(head, 2)
    assert note() == "one"
    assert vmms
    assert vmms == Server(head.state).vmms()

    # When its worker is lost, a server saves before it stops.
    output(sandbox, "echo two >/dev/shm/note")
    os.kill(cluster.keeper_on(head), signal.SIGKILL)
    cluster.await_ready(head, 3)
    assert note() == "two"

    late = cluster.add_node()
    cluster.await_ready(late)
    eventually(lambda: members_up() == 2)

    output(sandbox, "echo three >/dev/shm/note")
    up.send_signal(signal.SIGINT)
    assert up.wait(PATIENCE_S) == 0
    assert not any(cluster.server_on(host) or Server(host.state).vmms() for host in (head, late))

    up = cluster.up()
    options = cluster.options_from(up) | {name: options[name] for name in ("api_url", "sandbox_url")}
    cluster.await_ready(head)
    cluster.await_ready(late)
    assert note() == "three"

    late.ray.stdin.close()
    eventually(lambda: f"{late.address}: the node has left" in cluster.log.read_text() and members_up() == 1)
    assert note() == "three"

    output(sandbox, "echo four >/dev/shm/note")
    server = cluster.server_on(head)
    up.kill()
    eventually(lambda: not is_alive(server))
    assert not Server(head.state).vmms()
    cluster.options_from(cluster.up())
    assert note() == "four"
