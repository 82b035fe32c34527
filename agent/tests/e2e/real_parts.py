"""Real servers and models for the tests of deployment, or a skip that says what is missing."""

import os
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
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def listens(port):
    with socket.socket() as client:
        return client.connect_ex(("127.0.0.1", port)) == 0
