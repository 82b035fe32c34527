"""Servers that run as processes beside a test, and a network of the test's own."""

import contextlib
import ctypes
import json
import os
import subprocess
import sys
import urllib.error
import urllib.request
from pathlib import Path

import pytest
from agent_harness import SANITIZER_MARKS

NEW_NETWORK = 0x40000000
KEY = "a-key-for-these-tests"


def peer_command(script, *arguments):
    return [sys.executable, str(Path(__file__).with_name(script)), *map(str, arguments)]


@contextlib.contextmanager
def running_peer(script, *arguments):
    """Gives the URL that the script prints."""
    with subprocess.Popen(peer_command(script, *arguments), stdout=subprocess.PIPE) as process:
        try:
            yield json.loads(process.stdout.readline())["url"]
        finally:
            process.kill()


@contextlib.contextmanager
def own_network(*addresses):
    """Puts this thread, and what it starts, in a network namespace that has these addresses and no route out."""
    libc = ctypes.CDLL(None, use_errno=True)
    with Path("/proc/thread-self/ns/net").open() as home:
        if libc.unshare(NEW_NETWORK) != 0:
            pytest.skip(f"cannot make a network namespace: {os.strerror(ctypes.get_errno())}")
        try:
            subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
            for address in addresses:
                subprocess.run(["ip", "address", "add", address, "dev", "lo"], check=True)
            yield
        finally:
            assert libc.setns(home.fileno(), NEW_NETWORK) == 0


class Served:
    """`tercet agent serve`, with the key KEY unless the flags leave that out."""

    def __init__(self, agent, *arguments, port=0, flags=("--api-key-env", "KEY"), env=None):
        self.log = agent.folder / "serve.log"
        with self.log.open("a") as log:
            listen = ["--listen", f"127.0.0.1:{port}", "--json"]
            self.process = agent.start(
                "serve", *arguments, *listen, *flags, env={"KEY": KEY, **(env or {})}, stderr=log
            )
        line = self.process.stdout.readline()
        assert line, self.log.read_text()
        self.url = json.loads(line)["url"]
        self.port = int(self.url.rpartition(":")[2])

    def request(self, path, body=None, key=KEY, headers=None):
        data = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
        request = urllib.request.Request(self.url + path, data, {"Authorization": f"Bearer {key}", **(headers or {})})
        try:
            reply = urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=120)
        except urllib.error.HTTPError as error:
            reply = error
        with reply:
            return reply.status, json.load(reply)

    def inbox(self):
        return self.request("/inbox?limit=1000")[1]["messages"]

    def stop(self):
        self.process.terminate()
        self.process.communicate(timeout=120)
        assert not any(mark in self.log.read_text() for mark in SANITIZER_MARKS), self.log.read_text()
        assert self.process.returncode == 0

    def kill(self):
        self.process.kill()
        self.process.communicate()
