"""A real fleet for tests: etcd and SeaweedFS on a bridge, and each member in a network namespace of its own."""

import base64
import json
import os
import random
import shutil
import signal
import subprocess
import urllib.request
from pathlib import Path

import httpx
import pytest
from harness import PATIENCE_S, PROGRAM, Server, eventually
from image_building import busybox_entries, entry, write_layout
from seaweed import Seaweed, free_ports

LEASE_S = 6
CHOSEN = {"Tercet-Fleet-Chosen": "1"}  # as between members: the one that is asked makes the sandbox itself
# Accepts any upgrade, and then echoes the request's head and all that follows.
ECHO_SERVER = rb"""#!/bin/sh
printf 'HTTP/1.1 101 OK\r\nConnection: Upgrade\r\nUpgrade: echo\r\n\r\n'
exec cat
"""


def obstacle():
    """Why no fleet can be made here, if so."""
    if os.geteuid() != 0:
        return "a fleet's namespaces and bridge need root"
    missing = [name for name in ("etcd", "weed") if not shutil.which(name)]
    return missing and f"{' and '.join(missing)} must be installed: scripts/fetch etcd seaweedfs"


def small_image(path):
    """Stands in for `base`: storing Debian would take SeaweedFS longer than the tests."""
    tools = busybox_entries("sh", "cat", "logger", "nc", "printf", "seq", "sleep", "syslogd", "usleep")
    files = [*tools, entry("echo-server", ECHO_SERVER), entry("tmp/.keep")]
    return write_layout(path, [files], Env=["PATH=/bin"], WorkingDir="/tmp")


def run(*words):
    subprocess.run([str(word) for word in words], check=True)


class Etcd:
    """Keeps its data and its port over restarts."""

    def __init__(self, folder, host, *flags, scheme="http"):
        self.folder = Path(folder)
        self.flags = [str(flag) for flag in flags]
        port, peer_port = free_ports(host, 2)
        self.url, self.peer_url = f"{scheme}://{host}:{port}", f"http://{host}:{peer_port}"
        self.process = None

    @staticmethod
    def tool():
        return Path(shutil.which("etcd")).resolve().with_name("etcdctl")

    def launch(self, cluster=None):
        self.folder.mkdir(parents=True, exist_ok=True)
        flags = {
            "name": self.folder.name,
            "data-dir": self.folder / "data",
            "listen-client-urls": self.url,
            "advertise-client-urls": self.url,
            "listen-peer-urls": self.peer_url,
            "initial-advertise-peer-urls": self.peer_url,
            "initial-cluster": ",".join(f"{each.folder.name}={each.peer_url}" for each in cluster or [self]),
        }
        command = ["etcd", *(f"--{name}={value}" for name, value in flags.items()), *self.flags]
        with (self.folder / "log").open("a") as log:
            self.process = subprocess.Popen(command, stdout=log, stderr=log)
        return self

    def start(self):
        eventually(self.launch().answers)
        return self

    def answers(self):
        assert self.process.poll() is None, (self.folder / "log").read_text()
        try:
            return "header" in self.call("kv/range", key=b"any")
        except OSError:
            return False

    def call(self, method, **fields):
        body = json.dumps(fields, default=lambda value: base64.b64encode(value).decode()).encode()
        with urllib.request.urlopen(f"{self.url}/v3/{method}", body, timeout=10) as reply:
            return json.load(reply)

    def stop(self):
        if self.process:
            self.process.kill()
            self.process.wait()
        self.process = None


class Host:
    """A network namespace on the site's bridge."""

    def __init__(self, site, number):
        self.address = f"{site.subnet}.{number}"
        self.holder = subprocess.Popen(["unshare", "--net", "cat"], stdin=subprocess.PIPE)
        namespace = Path(f"/proc/{self.holder.pid}/ns/net")
        eventually(lambda: namespace.readlink() != Path("/proc/self/ns/net").readlink())
        self.launcher = ("nsenter", f"--net={namespace}")
        link = f"{site.bridge}-{number}"
        run("ip", "link", "add", link, "type", "veth", "peer", "name", "eth0", "netns", self.holder.pid)
        run("ip", "link", "set", link, "master", site.bridge, "up")
        run(*self.launcher, "ip", "address", "add", f"{self.address}/24", "dev", "eth0")
        for name in "lo", "eth0":
            run(*self.launcher, "ip", "link", "set", name, "up")

    def cut_off(self):
        """Drops its TCP without a word. Datagrams still pass, so its guests can be heard."""
        chains = "chain i { type filter hook input priority 0; iifname eth0 meta l4proto tcp drop; }; "
        chains += "chain o { type filter hook output priority 0; oifname eth0 meta l4proto tcp drop; }"
        run(*self.launcher, "nft", f"table ip cut {{ {chains}; }}")

    def mute(self, port):
        """Requests to that port arrive, and their answers do not."""
        chain = f"chain o {{ type filter hook output priority 0; tcp sport {port} tcp flags & psh != 0 drop; }}"
        run(*self.launcher, "nft", f"table ip cut {{ {chain}; }}")

    def refuse(self, port):
        """Its connections to that port of other hosts fail at once."""
        chain = f"chain o {{ type filter hook output priority 0; tcp dport {port} reject with tcp reset; }}"
        run(*self.launcher, "nft", f"table ip cut {{ {chain}; }}")

    def reconnect(self):
        run(*self.launcher, "nft", "table ip cut; delete table ip cut")

    def close(self):
        self.holder.communicate()


class Site:
    """What fleets can share: the bridge, etcd and S3."""

    def __init__(self, folder):
        self.folder = Path(folder)
        for number in random.SystemRandom().sample(range(256), 256):  # parallel workers share a namespace
            self.bridge, self.subnet = f"site{number}", f"10.77.{number}"
            if subprocess.run(["ip", "link", "add", self.bridge, "type", "bridge"], check=False).returncode == 0:
                break
        self.address = f"{self.subnet}.1"
        run("ip", "address", "add", f"{self.address}/24", "dev", self.bridge)
        # Or the bridge would change its hardware address as hosts come and go.
        run("ip", "link", "set", self.bridge, "address", f"02:00:00:00:77:{number:02x}", "up")
        self.hosts = []
        self.fleets = 0
        self.etcd = Etcd(self.folder / "etcd", self.address)
        self.s3 = Seaweed(self.folder / "s3", self.address)

    def start(self):
        self.etcd.start()
        self.s3.start()
        return self

    def run_native_tests(self, program, pattern):
        """GoogleTest's cases that need these servers."""
        path = PROGRAM.parents[1] / program
        if not path.exists():
            pytest.skip("the C++ tests are not built beside this tercet-sandbox")
        urls = {"TERCET_TEST_S3": f"{self.s3.url}/tercet", "TERCET_TEST_ETCD": self.etcd.url}
        options = {"env": {**os.environ, **self.s3.environment, **urls}, "capture_output": True, "text": True}
        result = subprocess.run([path, f"--gtest_filter={pattern}"], timeout=PATIENCE_S, check=False, **options)
        assert (result.returncode, "SKIPPED" in result.stdout) == (0, False), result.stdout + result.stderr

    def new_host(self):
        self.hosts.append(Host(self, len(self.hosts) + 2))
        return self.hosts[-1]

    def close(self):
        self.etcd.stop()
        self.s3.close()
        for host in self.hosts:
            host.close()
        run("ip", "link", "delete", self.bridge)
        shutil.rmtree(self.etcd.folder / "data", ignore_errors=True)


class Member(Server):
    def __init__(self, state, machine, *flags, **options):
        super().__init__(state, *flags, **options)
        self.machine = machine
        self.host, self.launcher = machine.address, machine.launcher

    def start(self):
        super().start()
        self.options["request_timeout"] = PATIENCE_S
        self.id = self.log().rpartition("fleet: member ")[2].partition(",")[0]
        return self

    def create_here(self, template="base", **options):
        return self.create(template, headers=CHOSEN, **options)

    def counter(self, name):
        """The value of a line of /metrics, such as 's3_bytes_total{direction="received"}'."""
        text = httpx.get(f"{self.url}/metrics", headers={"X-API-Key": self.key}, timeout=PATIENCE_S).text
        (line,) = (line for line in text.splitlines() if line.startswith(f"tercet_sandbox_{name} "))
        return float(line.rpartition(" ")[2])

    def close(self):
        if self.process and self.process.poll() is None:
            self.process.send_signal(signal.SIGCONT)
            self.stop()
        self.process = None
        super().close()
        shutil.rmtree(self.state, ignore_errors=True)


class Fleet:
    """Has its own keys in the site's etcd, and its own prefix in the site's bucket."""

    def __init__(self, site, *flags):
        site.fleets += 1
        self.site = site
        self.name = f"fleet{site.fleets}"
        self.flags = flags
        self.etcd_url, self.s3_url = f"{site.etcd.url}/{self.name}", f"{site.s3.url}/tercet/{self.name}"
        self.members = []

    def prepare(self, *flags, environment=None, **options):
        """A member that has not been started."""
        state = self.site.folder / f"{self.name}-member{len(self.members)}"
        joining = ["--etcd", self.etcd_url, "--s3", self.s3_url, *([] if "--lease" in flags else ["--lease", LEASE_S])]
        options["env"] = {**os.environ, **self.site.s3.environment, **(environment or {})}
        self.members.append(Member(state, self.site.new_host(), *joining, *self.flags, *flags, **options))
        return self.members[-1]

    def join(self, *flags, **options):
        return self.prepare(*flags, **options).start()

    def key(self, name):
        return f"/{self.name}/tercet/{name}".encode()

    def stored(self, prefix):
        """What etcd holds under the prefix, by the rest of each key."""
        start = self.key(prefix)
        entries = self.site.etcd.call("kv/range", key=start, range_end=start + b"\xff").get("kvs", [])
        return {
            base64.b64decode(entry["key"])[len(start) :].decode(): base64.b64decode(entry.get("value", "")).decode()
            for entry in entries
        }

    def owner(self, sandbox_id):
        """The member that etcd names, if any."""
        name = self.stored("sandboxes/")[sandbox_id].split()[2]
        return next((member for member in self.members if getattr(member, "id", None) == name), None)

    def objects(self, kind):
        """The names under "layers" or "manifests" in the bucket, as SeaweedFS's own file server lists them."""
        url = f"http://{self.site.address}:{self.site.s3.ports['filer.port']}/buckets/tercet/{self.name}/{kind}/"
        reply = httpx.get(url, params={"limit": 100_000}, headers={"Accept": "application/json"}, timeout=PATIENCE_S)
        entries = reply.json()["Entries"] if reply.status_code != 404 else []
        return {entry["FullPath"].rpartition("/")[2] for entry in entries or []}

    def await_whole(self):
        """Until each running member sees all of them up, and no other."""
        running = [member for member in self.members if member.process and member.process.poll() is None]

        def sees_all(member):
            status, listed = member.request("GET", "/tercet/members")
            states = (
                {each["memberID"]: each["state"] for each in listed if each["state"] != "gone"} if status == 200 else {}
            )
            is_sure = member.request("GET", "/sandboxes/none")[0] == 404
            return is_sure and states == {each.id: "up" for each in running}

        eventually(lambda: all(map(sees_all, running)))

    def close(self):
        for member in self.members:
            if member.process:
                member.close()
