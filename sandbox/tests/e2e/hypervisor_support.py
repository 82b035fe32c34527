"""What the tests of hypervisors share: a tiny image, and looks at a server that may run in a nested host."""

import os
import subprocess
from pathlib import Path

import firecracker_stand_in
import pytest
from harness import Server, output
from image_building import busybox_entries, entry, write_layout

COMMANDS = ("sh", "cat", "head", "hostname", "md5sum", "poweroff", "seq", "sleep", "sync", "tee", "wget")
SMALL_GUESTS = ("--local-images", "--memory", 128, "--disk", 64)


class LocalServer(Server):
    @property
    def pid(self):
        return self.process.pid

    def shell(self, command):
        return subprocess.run(command, shell=True, capture_output=True, text=True, check=True).stdout.strip()


def busybox_image(scratch):
    system = [*busybox_entries(*COMMANDS), entry("etc/passwd", b"root:x:0:0::/root:/bin/sh\n")]
    return write_layout(scratch / "image", [system], Env=["PATH=/bin"])


def stand_in_server(scratch, version, *flags, state=None):
    """Not yet started. The stand-in's requests are logged in scratch/programs/log."""
    if os.geteuid() != 0 or not Path("/dev/fuse").exists():
        pytest.skip("Firecracker's jail needs root and /dev/fuse")
    environment = firecracker_stand_in.install(scratch / "programs", version)
    return LocalServer(state or scratch / "state", "--accelerator", "kvm", *flags, env=environment)


def mark(sandbox, text):
    """In memory and on the disk."""
    output(sandbox, f"echo {text} >/dev/shm/mark; echo {text} >/mark; sync")


def marks(sandbox):
    return output(sandbox, "echo 3 >/proc/sys/vm/drop_caches; cat /dev/shm/mark /mark").split()


def vmms(server):
    """The live processes that the machines' folders name."""
    script = f"""for file in {server.state}/machines/*/process1; do
        pid=$(sed -n '7s/ .*//p' $file); grep -qs '^State:.[^Z]' /proc/$pid/status && echo $pid; done; true"""
    return set(server.shell(script).split())


def crashes(server, sandbox):
    return server.request("GET", f"/sandboxes/{sandbox.sandbox_id}")[1]["crashes"]
