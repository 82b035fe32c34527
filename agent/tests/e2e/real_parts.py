"""Real servers and models for the tests of deployment, or a skip that says what is missing."""

import contextlib
import os
import random
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from agent_harness import ROOT


def llama_server():
    found = shutil.which("llama-server", path=f"{Path(sys.executable).parent}:{os.environ['PATH']}")
    return found or pytest.skip("llama.cpp's llama-server is not installed (scripts/fetch llama-server)")


def model_file(name="granite-4.0-350m.gguf"):
    path = ROOT / "build/models" / name
    return path if path.exists() else pytest.skip(f"the model {name} was not downloaded (scripts/fetch test-models)")


def build_meter(folder):
    """A native MCP server that finds its library by an absolute path."""
    folder.mkdir()
    compile_c = ["c++", "-x", "c"]
    library = b"int meter_reading(void) { return 4821; }"
    subprocess.run([*compile_c, "-shared", "-fPIC", "-", "-o", folder / "libmeter.so"], input=library, check=True)
    flags = [f"-L{folder}", f"-Wl,-rpath,{folder}", "-lmeter", "-o", folder / "meter"]
    subprocess.run([*compile_c, Path(__file__).with_name("meter_server.c"), *flags], check=True)
    return folder / "meter"


def free_port():
    """One that stays free: it lies below those that the kernel gives to the servers of other tests."""
    lowest_given = int(Path("/proc/sys/net/ipv4/ip_local_port_range").read_text().split()[0])
    while True:
        port = random.SystemRandom().randrange(lowest_given // 3, lowest_given)
        with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port


def listens(port):
    with socket.socket() as client:
        return client.connect_ex(("127.0.0.1", port)) == 0
