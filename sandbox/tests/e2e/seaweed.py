"""Real SeaweedFS as the tests' S3. Start it only in a network namespace with no route out."""

import json
import os
import random
import shutil
import socket
import subprocess
import time
import urllib.request
from pathlib import Path

ACCESS_KEY, SECRET_KEY = "tercet-tests", "not/a+real=secret"
SERVICES = ("master", "volume", "filer", "s3")
PATIENCE_S = 300


def sockets_of(port):
    """SeaweedFS puts them here whatever it is told, where all network namespaces see them."""
    return list(Path("/tmp").glob(f"seaweedfs-*-{port}.sock"))


def free_ports(host, count):
    """Below the range that the kernel hands out, so that no connection takes one while the server is stopped."""
    ports = set()
    while len(ports) < count:
        port = random.SystemRandom().randrange(10000, 32000)
        with socket.socket() as probe:
            try:
                probe.bind((host, port))
            except OSError:
                continue
        if not sockets_of(port):
            ports.add(port)
    return list(ports)


class Seaweed:
    """Keeps its data and its ports over restarts. `process` is the S3 server, and can be sent SIGSTOP and SIGCONT.

    SeaweedFS's master lets nothing be stored in its first 15 s, whatever its flags. So share one among tests. It is a
    process of its own, which stop() leaves running.
    """

    def __init__(self, folder, host="127.0.0.1"):
        self.folder = Path(folder)
        self.host = host
        self.master = None
        self.process = None
        names = [f"{service}.port{kind}" for service in SERVICES for kind in ("", ".grpc")]
        self.ports = dict(zip(names, free_ports(host, len(names)), strict=True))
        self.url = f"http://{host}:{self.ports['s3.port']}"
        self.environment = {
            "AWS_ACCESS_KEY_ID": ACCESS_KEY,
            "AWS_SECRET_ACCESS_KEY": SECRET_KEY,
            "AWS_ENDPOINT_URL": self.url,
            "AWS_REGION": "us-east-1",
        }

    def start(self):
        """Returns once objects can be stored."""
        self.folder.mkdir(parents=True, exist_ok=True)
        credentials = [{"accessKey": ACCESS_KEY, "secretKey": SECRET_KEY}]
        identity = {"name": "tests", "credentials": credentials, "actions": ["Admin", "Read", "Write", "List"]}
        (self.folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
        port, grpc = self.ports["master.port"], self.ports["master.port.grpc"]
        master = {"port": port, "port.grpc": grpc, "mdir": ".", "peers": "none", "telemetry": "false"}
        self.master = self.master or self.launch("master", {**master, "volumeSizeLimitMB": 16384})
        flags = {
            **self.ports,
            "dir": ".",
            "master": "false",
            "master.telemetry": "false",
            "master.peers": f"{self.host}:{port}.{grpc}",
            "volume.max": 200,
            "volume.minFreeSpace": 0,
            "filer.localSocket": "filer.sock",
            "s3": "true",
            "s3.localSocket": "s3.sock",
            "s3.config": "s3.json",
            "s3.iam": "false",
            "s3.port.iceberg": 0,
        }
        self.process = self.launch("server", flags)
        deadline = time.monotonic() + PATIENCE_S
        while not self.is_ready():
            assert (self.master.poll(), self.process.poll()) == (None, None), self.log()
            assert time.monotonic() < deadline, self.log()
            time.sleep(0.1)
        return self

    def launch(self, role, flags):
        flags = {**flags, "ip": self.host, "ip.bind": self.host}
        command = ["weed", "-logtostderr", role, *(f"-{name}={value}" for name, value in flags.items())]
        environment = {"PATH": os.environ["PATH"], "WEED_MASTER_VOLUME_GROWTH_COPY_1": "1"}
        with (self.folder / "log").open("a") as log:
            return subprocess.Popen(command, cwd=self.folder, env=environment, stdout=log, stderr=log)

    def log(self):
        return (self.folder / "log").read_text(errors="replace")

    def is_ready(self):
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        assign = f"http://{self.host}:{self.ports['master.port']}/dir/assign"
        try:
            for url in f"{self.url}/status", assign, assign:  # the master grants its very first at any time
                direct.open(url, timeout=10).close()
        except OSError:
            return False
        return True

    def stop(self):
        """As in a crash, which is also quickest. What it has acknowledged is in its files."""
        if self.process:
            self.process.kill()
            self.process.wait()
        self.process = None

    def close(self):
        self.stop()
        if self.master:
            self.master.kill()
            self.master.wait()
        for port in self.ports.values():
            for leftover in sockets_of(port):
                leftover.unlink()
        shutil.rmtree(self.folder, ignore_errors=True)
