"""A STAND-IN for Firecracker and its jailer. It is neither, and proves nothing about them.

It takes their command line and requests, keeps their rules of order, and uses the jail's files, tap and sockets as they
do. The guest runs on QEMU, emulated, with a serial port in place of vsock. It stays root, and confines nothing.
Run it as: firecracker_stand_in.py VERSION LOG ARGUMENT..., where LOG gets a line of JSON for each request.
"""

import argparse
import contextlib
import ctypes
import fcntl
import http.server
import json
import mmap
import os
import select
import shutil
import signal
import socket
import socketserver
import struct
import subprocess
import sys
import threading
from pathlib import Path

PAGE, CHUNK = 4096, 1 << 20
NEW_MOUNTS, PIVOT_ROOT, SET_DEATH_SIGNAL, SET_TAP, TAP_FLAGS = 0x20000, 155, 1, 0x400454CA, 0x5002
QEMU = """-nodefaults -no-user-config -display none -no-reboot -serial stdio -bios qboot.rom -accel tcg,tb-size=32
    -machine microvm,memory-backend=ram,rtc=on,x-option-roms=off -cpu qemu64,+arat
    -global virtio-mmio.force-legacy=false -global migration.send-configuration=off
    -global migration.announce-rounds=0 -mon chardev=qmp,mode=control
    -device virtio-blk-device,drive=disk,discard=off,write-zeroes=off -device virtio-net-device,netdev=net
    -device virtio-serial-device -device virtserialport,chardev=agent"""
EMULATED = "reboot=t tsc=reliable tsc_early_khz=2500000 mitigations=off i8042.nokbd"
libc = ctypes.CDLL(None, use_errno=True)


class RefusedError(Exception):
    pass


def require(condition, message):
    if not condition:
        raise RefusedError(message)


def enter_jail(root):
    """The host stays in reach under /host, for QEMU."""
    os.chdir(root)
    Path("host").mkdir()
    assert libc.unshare(NEW_MOUNTS) == 0
    assert libc.syscall(PIVOT_ROOT, b".", b"host") == 0


def in_host():
    libc.prctl(SET_DEATH_SIGNAL, signal.SIGKILL)
    os.chroot("/host")
    os.chdir("/")


class Guest:
    def __init__(self, qemu, settings, origin=None, devices=None):
        self.settings, self.paused, self.connection = settings, False, None
        self.size = settings["/machine-config"]["mem_size_mib"] << 20
        ram = os.memfd_create("ram")
        os.ftruncate(ram, self.size)
        self.ram = mmap.mmap(ram, self.size)
        # What the last snapshot saw. As in Firecracker, that begins as a private mapping of the memory's file.
        self.saved = mmap.mmap(-1 if origin is None else origin, self.size, flags=mmap.MAP_PRIVATE)
        for at in range(0, self.size, CHUNK):
            if (chunk := self.saved[at : at + CHUNK]) != bytes(CHUNK):
                self.ram[at : at + CHUNK] = chunk

        tap = os.open("/host/dev/net/tun", os.O_RDWR)
        name = settings["/network-interfaces/eth0"]["host_dev_name"]
        fcntl.ioctl(tap, SET_TAP, struct.pack("16sH22x", name.encode(), TAP_FLAGS))
        (qmp, far_qmp), (self.agent, far_agent) = socket.socketpair(), socket.socketpair()
        self.scratch = os.memfd_create("devices")
        given = [ram, tap, self.scratch, far_qmp.fileno(), far_agent.fileno()]

        def reach(path):
            given.append(os.open(path, os.O_RDONLY))
            return f"/proc/self/fd/{given[-1]}"

        drive = settings.get("/drives/disk")
        disk = f"driver=file,locking=off,filename={reach(drive['path_on_host'])}" if drive else "driver=null-co"
        options = f"""{QEMU} -m {self.size}B -smp {settings["/machine-config"]["vcpu_count"]}
            -object memory-backend-file,id=ram,share=on,size={self.size},mem-path=/proc/self/fd/{ram}
            -chardev socket,id=qmp,fd={far_qmp.fileno()} -chardev socket,id=agent,fd={far_agent.fileno()}
            -blockdev node-name=disk,{disk} -netdev tap,id=net,fd={tap}""".split()
        if devices is None:
            source = settings["/boot-source"]
            require(Path(source["kernel_image_path"]).read_bytes()[:4] == b"\x7fELF", "Invalid Elf magic number")
            line = source["boot_args"].replace("TERCET_VSOCK=1", EMULATED)
            options += ["-kernel", reach(source["kernel_image_path"]), "-initrd", reach(source["initrd_path"])]
            options += ["-append", line]
        else:
            given.append(os.memfd_create("incoming"))
            os.pwrite(given[-1], devices, 0)
            options += ["-incoming", f"fd:{given[-1]}"]
        process = subprocess.Popen([qemu, *options], pass_fds=given, preexec_fn=in_host)  # noqa: PLW1509
        threading.Thread(target=lambda: os._exit(process.wait()), daemon=True).start()
        far_qmp.close()
        self.qmp = qmp.makefile("rw")
        self.ask("qmp_capabilities")
        while self.ask("query-status")["status"] == "inmigrate":
            continue
        self.listener = socket.socket(socket.AF_UNIX)
        self.listener.bind(settings["/vsock"]["uds_path"])
        self.listener.listen()
        threading.Thread(target=self.serve_vsock, daemon=True).start()

    def ask(self, command, **arguments):
        print(json.dumps({"execute": command, "arguments": arguments}), file=self.qmp, flush=True)
        while not {"return", "error"} & set(reply := json.loads(self.qmp.readline())):
            continue
        require("return" in reply, str(reply))
        return reply["return"]

    def serve_vsock(self):
        """A connection from before a snapshot stays open, and what is sent on it is lost."""
        clients = []
        while True:
            end = select.select([*clients, self.listener, self.agent], [], [])[0][0]
            with contextlib.suppress(OSError):
                if end is self.listener:
                    client = end.accept()[0]
                    if client.recv(32) == b"CONNECT 52\n":
                        client.sendall(b"OK 1073741824\n")
                        clients.append(client)
                        self.connection = client
                    continue
                data = b""
                try:
                    data = end.recv(65536)
                finally:
                    if not data and end is not self.agent:
                        clients.remove(end)
                if connection := self.connection:
                    if end is self.agent:
                        connection.sendall(data)
                    elif end is connection:
                        self.agent.sendall(data)

    def set_paused(self, paused):
        self.ask("stop" if paused else "cont")
        self.paused = paused

    def save(self, body):
        require(self.paused, "The microVM must be paused")
        whole = body.get("snapshot_type", "Full") == "Full"
        require(whole or self.settings["/machine-config"].get("track_dirty_pages"), "Dirty pages are not tracked")
        self.connection = None
        self.ask("xen-save-devices-state", filename=f"/proc/self/fd/{self.scratch}", live=False)
        devices = os.pread(self.scratch, 1 << 24, 0)
        Path(body["snapshot_path"]).write_bytes(json.dumps(self.settings).encode() + b"\n" + devices)
        file = os.open(body["mem_file_path"], os.O_WRONLY | os.O_CREAT)
        os.ftruncate(file, self.size)
        for start in range(0, self.size, CHUNK):
            if whole:
                self.write(file, start, CHUNK)
            elif self.ram[start : start + CHUNK] != self.saved[start : start + CHUNK]:
                for at in range(start, start + CHUNK, PAGE):
                    if self.ram[at : at + PAGE] != self.saved[at : at + PAGE]:
                        self.write(file, at, PAGE)
        os.fsync(file)
        os.close(file)

    def write(self, file, start, length):
        assert os.pwrite(file, memoryview(self.ram)[start : start + length], start) == length
        self.saved[start : start + length] = self.ram[start : start + length]


class Vmm:
    def __init__(self, qemu):
        self.qemu, self.settings, self.guest = qemu, {}, None

    def handle(self, method, path, body):
        guest = self.guest
        if (method, path) == ("GET", "/"):
            return {"state": "Not started" if guest is None else "Paused" if guest.paused else "Running"}
        if (method, path) == ("PATCH", "/vm"):
            require(guest, "The requested operation is not supported before starting the microVM")
            guest.set_paused(body["state"] == "Paused")
        elif (method, path) == ("PUT", "/snapshot/create"):
            require(guest, "The requested operation is not supported before starting the microVM")
            guest.save(body)
        else:
            require(method == "PUT" and not guest, "The requested operation is not supported after starting")
            self.configure(path, body)
        return None

    def configure(self, path, body):
        if path == "/actions":
            require("/boot-source" in self.settings, "Cannot start microvm without kernel configuration")
            self.guest = Guest(self.qemu, self.settings)
        elif path == "/snapshot/load":
            require(not self.settings, "Loading a snapshot is not allowed after configuring boot-specific resources")
            saved, _, devices = Path(body["snapshot_path"]).read_bytes().partition(b"\n")
            settings = json.loads(saved)
            tracks = body.get("track_dirty_pages") or body.get("enable_diff_snapshots")
            settings["/machine-config"]["track_dirty_pages"] = tracks
            self.guest = Guest(self.qemu, settings, os.open(body["mem_backend"]["backend_path"], os.O_RDONLY), devices)
            self.guest.set_paused(not body.get("resume_vm"))
        else:
            self.settings[path] = body


def serve(api_socket, vmm, log):
    class Handler(http.server.BaseHTTPRequestHandler):
        def do_PUT(self):
            body = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "null")
            os.write(log, json.dumps({"method": self.command, "path": self.path, "body": body}).encode() + b"\n")
            try:
                answer = vmm.handle(self.command, self.path, body)
                status = 200 if answer else 204
            except (RefusedError, OSError) as error:
                answer, status = {"fault_message": str(error)}, 400
            text = json.dumps(answer) if answer else ""
            with contextlib.suppress(OSError):
                self.wfile.write(f"HTTP/1.1 {status} \r\nContent-Length: {len(text)}\r\n\r\n{text}".encode())

        do_GET = do_PATCH = do_PUT

    socketserver.UnixStreamServer(api_socket, Handler).serve_forever()


def main(version, log, *arguments):
    if arguments == ("--version",):
        print(f"Stand-in v{version}")
        return
    split = arguments.index("--")
    jailer, firecracker = argparse.ArgumentParser(allow_abbrev=False), argparse.ArgumentParser(allow_abbrev=False)
    for flag in "--id", "--exec-file", "--uid", "--gid", "--chroot-base-dir":
        jailer.add_argument(flag, required=True)
    firecracker.add_argument("--api-sock", required=True)
    firecracker.add_argument("--level", choices=["Error", "Warning", "Info", "Debug"])
    jail, options = jailer.parse_args(arguments[:split]), firecracker.parse_args(arguments[split + 1 :])
    vmm, log = Vmm(shutil.which("qemu-system-x86_64")), os.open(log, os.O_WRONLY | os.O_APPEND | os.O_CREAT)
    enter_jail(Path(jail.chroot_base_dir, Path(jail.exec_file).name, jail.id, "root"))
    serve(options.api_sock, vmm, log)


def install(folder, version):
    """Makes `firecracker` and `jailer` in a new folder. Returns the environment in which a server finds them."""
    folder.mkdir()
    for name in "firecracker", "jailer":
        (folder / name).write_text(f'#!/bin/sh\nexec {sys.executable} -IS {__file__} {version} {folder}/log "$@"\n')
        (folder / name).chmod(0o755)
    return {**os.environ, "PATH": f"{folder}{os.pathsep}{os.environ['PATH']}"}


if __name__ == "__main__":
    main(*sys.argv[1:])
