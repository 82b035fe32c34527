"""A host with a working KVM on any machine: one of our own emulated sandboxes, in which a second server runs."""

import contextlib
import io
import json
import os
import re
import select
import shlex
import signal
import socket
import socketserver
import subprocess
import tarfile
import threading
from pathlib import Path

from harness import PROGRAM, Server, background, eventually, output
from image_building import host_program

HOME = Path("/var/lib/containers")  # on ext4, and not under overlayfs
TUNNEL_PORT = 7000
FIRMWARE = ("qboot.rom", "kvmvapic.bin", "linuxboot_dma.bin")

# The proxy passes an upgraded connection on as it is, so the inner server's routing headers get through.
TUNNEL = f"""
import select, socket, socketserver

class Handler(socketserver.StreamRequestHandler):
    def handle(self):
        port = int(self.rfile.readline().split()[1][1:])
        while self.rfile.readline().strip():
            pass
        with socket.create_connection(("127.0.0.1", port)) as inner:
            self.wfile.write(b"HTTP/1.1 101 OK\\r\\nUpgrade: tunnel\\r\\nConnection: Upgrade\\r\\n\\r\\n")
            other = {{inner: self.request, self.request: inner}}
            while data := (end := select.select(other, [], [])[0][0]).recv(65536):
                other[end].sendall(data)

socketserver.ThreadingTCPServer(("127.0.0.1", {TUNNEL_PORT}), Handler).serve_forever()
"""


def libraries_of(program):
    listing = subprocess.run(["ldd", program], capture_output=True, text=True, check=False).stdout
    return [Path(path) for path in re.findall(r"=> (/\S+)", listing)]


def host_files(programs, image):
    """A tar file of what a server needs. `programs` are copied to the same paths."""
    cache = Path(os.environ["TERCET_CACHE"])
    programs = [*programs, host_program("nft", "nftables"), host_program("qemu-system-x86_64", "qemu-system-x86")]
    files = {path: path for program in programs for path in (program, *libraries_of(program))}
    files |= {path: path for path in libraries_of(PROGRAM)}
    files |= {path: path for name in FIRMWARE for path in Path("/usr/share").glob(f"qemu/{name}")}
    files[Path("/usr/bin/tercet-sandbox")] = PROGRAM
    files[HOME / "cache/kernels-v1"] = cache / "kernels-v1"
    files[HOME / "image"] = image
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w", dereference=True) as archive:
        for name, source in files.items():
            archive.add(source, str(name).lstrip("/"))
    return buffer.getvalue()


class NestedHost:
    def __init__(self, state, programs, image):
        self.outer = Server(state, "--accelerator", "tcg", "--memory", 2048).start()
        self.sandbox = self.outer.create(timeout=7200)
        self.sandbox.files.write(str(HOME / "files.tar"), host_files(programs, image), user="root", request_timeout=900)
        self.shell(f"cd {HOME}; tar -C / --skip-old-files -xf files.tar; rm files.tar; modprobe kvm_amd")
        self.sandbox.files.write("/tmp/tunnel.py", TUNNEL)
        background(self.sandbox, "python3 /tmp/tunnel.py")
        eventually(lambda: f":{TUNNEL_PORT}" in self.shell("ss -ltn"))
        self.image = HOME / "image"

    def shell(self, command):
        return output(self.sandbox, command, user="root", timeout=900)

    def dial(self, port):
        tunnel = socket.create_connection(("127.0.0.1", self.outer.port))
        route = f"E2b-Sandbox-Id: {self.sandbox.sandbox_id}\r\nE2b-Sandbox-Port: {TUNNEL_PORT}"
        upgrade = "Upgrade: tunnel\r\nConnection: Upgrade"
        tunnel.sendall(f"GET /{port} HTTP/1.1\r\nHost: outer\r\n{route}\r\n{upgrade}\r\n\r\n".encode())
        head = b""
        while not head.endswith(b"\r\n\r\n") and (byte := tunnel.recv(1)):
            head += byte
        if not head.startswith(b"HTTP/1.1 101"):
            tunnel.close()
            raise ConnectionRefusedError(head)
        return tunnel

    def close(self):
        self.outer.close()


class NestedServer(Server):
    """A server in a nested host, which answers on the same port here."""

    def __init__(self, host, name, port, *flags, path):
        super().__init__(HOME / name, *flags)
        self.host, self.port, self.path = host, port, path
        self.shell = host.shell

        class Forwarder(socketserver.BaseRequestHandler):
            def handle(self):
                with contextlib.suppress(OSError), host.dial(port) as inner:
                    other = {inner: self.request, self.request: inner}
                    while data := (end := select.select(other, [], [])[0][0]).recv(65536):
                        other[end].sendall(data)

        self.forwarder = socketserver.ThreadingTCPServer(("127.0.0.1", port), Forwarder)
        self.forwarder.daemon_threads = True
        threading.Thread(target=self.forwarder.serve_forever, daemon=True).start()

    def start(self):
        command = ["serve", "--json", "--listen", f"127.0.0.1:{self.port}", "--state", str(self.state), *self.flags]
        environment = f"TERCET_CACHE={HOME}/cache PATH={shlex.quote(self.path)}:$PATH"
        line = f"{environment} exec tercet-sandbox {shlex.join(command)} 2>>{self.log_path}"
        handle = background(self.host.sandbox, line, user="root")
        text = ""
        for printed, _, _ in handle:
            if (text := text + (printed or "")).rstrip().endswith("}"):
                break
        assert text, self.log()
        self.pid = handle.pid
        handle.disconnect()
        self.variables = json.loads(text)
        self.url, self.key = self.variables["E2B_API_URL"], self.variables["E2B_API_KEY"]
        self.options = {"api_url": self.url, "sandbox_url": self.url, "api_key": self.key}
        return self

    def stop(self, how=signal.SIGTERM):
        self.shell(f"kill -{int(how)} {self.pid}; while test -e /proc/{self.pid}; do sleep 0.2; done")

    def close(self):
        self.forwarder.shutdown()
        self.forwarder.server_close()

    def log(self):
        return self.shell(f"cat {self.log_path}")
