"""These tests run real servers, real microVMs and the real E2B SDK, in a network namespace with no route out."""

import ctypes
import fcntl
import os
import shutil
import socket
import struct
import subprocess
from pathlib import Path

import fleet
import pytest
from harness import PROGRAM, ROOT, Server

NEW_MOUNTS, NEW_USERS, NEW_NETWORK = 0x20000, 0x10000000, 0x40000000
SET_INTERFACE_FLAGS, UP_AND_LOOPBACK = 0x8914, 0x9


def isolate():
    """Moves this process into namespaces of its own. Returns why not, if it cannot."""
    user, group = os.geteuid(), os.getegid()
    libc = ctypes.CDLL(None, use_errno=True)
    if libc.unshare(NEW_NETWORK | (NEW_USERS if user else NEW_MOUNTS)) != 0:
        return f"cannot make a network namespace: {os.strerror(ctypes.get_errno())}"
    if user:
        for name, text in ("setgroups", "deny"), ("uid_map", f"{user} {user} 1"), ("gid_map", f"{group} {group} 1"):
            Path("/proc/self", name).write_text(text)
    else:
        subprocess.run(["mount", "--make-rprivate", "/"], check=True)
    with socket.socket() as any_socket:
        fcntl.ioctl(any_socket, SET_INTERFACE_FLAGS, struct.pack("16sH22x", b"lo", UP_AND_LOOPBACK))
    return None


def pytest_configure(config):
    config.sandbox_obstacle = None
    os.environ.setdefault("TERCET_CACHE", str(ROOT / "build/sandbox-cache"))
    for name in [name for name in os.environ if name.startswith("E2B_")]:
        del os.environ[name]
    if not PROGRAM.exists() or not shutil.which("qemu-system-x86_64"):
        config.sandbox_obstacle = "tercet-sandbox or QEMU is not installed"
    elif not hasattr(config, "workerinput"):  # parallel workers inherit the namespaces
        # The kernel and the base image come from the package mirror, so they are built while that can be reached.
        subprocess.run([PROGRAM, "run", "--network", "user", "--no-outbound", "base", "--", "true"], check=True)
        os.environ["TERCET_TEST_OBSTACLE"] = isolate() or ""
    config.sandbox_obstacle = config.sandbox_obstacle or os.environ["TERCET_TEST_OBSTACLE"]
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        del os.environ[name]


def pytest_runtest_setup(item):
    if item.config.sandbox_obstacle:
        pytest.skip(item.config.sandbox_obstacle)


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    """One for the whole run. Tests that stop, kill or count take `start_server`."""
    flags = ["--local-images", "--image-metadata-key", "image", "--spare-machines", 2]
    shared = Server(tmp_path_factory.mktemp("shared") / "state", *flags)
    yield shared.start()
    shared.close()
    shutil.rmtree(shared.state)


@pytest.fixture
def sandbox(server):
    created = server.create()
    yield created
    created.kill()


@pytest.fixture(scope="session")
def state_with_base(tmp_path_factory):
    """A stopped server's folder with the template built. Copying it is quicker than booting again."""
    first = Server(tmp_path_factory.mktemp("first") / "state").start()
    first.create().kill()
    first.close()
    yield first.state
    shutil.rmtree(first.state)


@pytest.fixture(scope="session")
def site(tmp_path_factory):
    """etcd and S3, for any number of fleets."""
    if reason := fleet.obstacle():
        pytest.skip(reason)
    shared = fleet.Site(tmp_path_factory.mktemp("site"))
    try:
        yield shared.start()
    finally:
        shared.close()


@pytest.fixture
def start_server(tmp_path, state_with_base):
    """start_server(*flags, state=None) starts a server of the test's own. Its layers are hard links: copy to alter."""
    started = []

    def start(*flags, state=None, **options):
        if state is None:
            state = tmp_path / f"state{len(started)}"
            state.mkdir()
            shutil.copy(state_with_base / "catalog.sqlite", state)
            shutil.copytree(state_with_base / "layers", state / "layers", copy_function=os.link)
        started.append(Server(state, *flags, **options))
        return started[-1].start()

    yield start
    for own in started:
        own.close()
        shutil.rmtree(own.state, ignore_errors=True)
