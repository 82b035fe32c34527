"""The contract of a hypervisor: one table of cases, which runs on each of them."""

import contextlib
import hashlib
import json
import os
import shutil
import subprocess
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from e2b import SandboxException
from harness import PATIENCE_S, background, eventually, output
from hypervisor_support import SMALL_GUESTS, LocalServer, busybox_image, crashes, mark, marks, stand_in_server, vmms
from image_building import host_program
from nested_host import NestedHost, NestedServer
from seaweed import free_ports

# The order lets the cases that take only some of these share their servers with the rest.
REAL_FIRECRACKERS = ["firecracker", pytest.param("firecracker-on-nested-kvm", marks=pytest.mark.long)]
FIRECRACKERS = [*REAL_FIRECRACKERS, pytest.param("firecracker-stand-in", marks=pytest.mark.long)]
PLACES = [*FIRECRACKERS, "qemu", pytest.param("qemu-on-nested-kvm", marks=pytest.mark.long)]

# Calls the agent's vsock port through the loopback. The agent must hang up.
CALLER = r"""
#include <stdio.h>
#include <sys/socket.h>
#include <unistd.h>

int main(void) {
  struct { unsigned short family, unused; unsigned port, cid, rest; } agent = {AF_VSOCK, 0, 52, 1, 0};
  int end = socket(AF_VSOCK, SOCK_STREAM, 0), connected = connect(end, (void*)&agent, sizeof agent);
  char byte;
  printf("connected %d, read %ld", connected, read(end, &byte, 1));
}
"""


def real_firecracker():
    found = [shutil.which(name) for name in ("firecracker", "jailer")]
    if not all(found):
        pytest.skip("the programs firecracker and jailer are not in PATH")
    return [Path(path) for path in found]


@pytest.fixture(scope="module", params=PLACES)
def place(request, tmp_path_factory):
    """A running server with its template built."""
    hypervisor, port, scratch = (
        request.param.partition("-")[0],
        free_ports("127.0.0.1", 1)[0],
        tmp_path_factory.mktemp("place"),
    )
    flags = [*SMALL_GUESTS, "--hypervisor", hypervisor, "--host-port", port, "--spare-machines", 1]
    image = busybox_image(scratch)
    with contextlib.ExitStack() as stack:
        programs = real_firecracker() if request.param in ("firecracker", "firecracker-on-nested-kvm") else []
        if request.param.endswith("nested-kvm"):
            host = stack.enter_context(contextlib.closing(NestedHost(scratch / "outer", programs, image)))
            path = os.pathsep.join(["/usr/sbin", *(str(program.parent) for program in programs)])
            server, image = NestedServer(host, "state", port, *flags, "--accelerator", "kvm", path=path), host.image
        elif request.param.endswith("stand-in"):
            server = stand_in_server(scratch, "1.16.1", *flags)
        elif programs and (os.geteuid() != 0 or not {"vmx", "svm"} & set(Path("/proc/cpuinfo").read_text().split())):
            pytest.skip("Firecracker needs root, and a processor with VMX or SVM")
        else:
            server = LocalServer(scratch / "state", *flags)
        server.port = port
        stack.callback(lambda: print(server.log()))
        server.start()
        stack.callback(server.close)
        server.options["request_timeout"] = PATIENCE_S
        server.template = f"oci:{image}"
        server.create(server.template).kill()
        yield server


@pytest.fixture
def guest(place):
    place.options["request_timeout"] = PATIENCE_S
    yield place.create(place.template)
    for sandbox in place.request("GET", "/v2/sandboxes")[1]:
        place.request("DELETE", f"/sandboxes/{sandbox['sandboxID']}")


def test_a_guest_runs_commands_and_moves_files(guest):
    assert output(guest, "hostname") == guest.sandbox_id
    data = os.urandom(700_000)
    guest.files.write("/data", data)
    output(guest, "sync; echo 3 >/proc/sys/vm/drop_caches")
    assert guest.files.read("/data", format="bytes") == data


def test_a_guest_reaches_the_host_before_and_after_a_pause(place, guest):
    fetch = f"wget -O /dev/null http://host.tercet.internal:{place.port}/health && echo reached"
    assert output(guest, fetch) == "reached"
    guest.pause()
    assert output(guest.connect(), fetch) == "reached"


def test_each_pause_keeps_memory_processes_and_disk(guest):
    waiting = background(guest, "read line; echo got $line", stdin=True)
    for text in "first", "second":
        mark(guest, text)
        guest.pause()
        assert marks(guest.connect()) == [text] * 2
    guest.commands.send_stdin(waiting.pid, "it\n")
    assert waiting.wait().stdout == "got it\n"


def test_forks_share_the_past_and_nothing_after_it(guest):
    mark(guest, "past")
    family = [guest, *guest.fork(count=2)]
    for member in family:
        assert marks(member) == ["past"] * 2
        mark(member, member.sandbox_id)
    assert [marks(member) for member in family] == [[member.sandbox_id] * 2 for member in family]
    assert len({output(member, "head -c 16 /dev/urandom | md5sum") for member in family}) == 3


def test_a_stream_loses_nothing_to_snapshots(guest):
    counting = background(guest, "i=0; until test -e /stop; do seq $((i+1)) $((i+=500)); sleep 0.02; done")
    with ThreadPoolExecutor() as pool:
        result = pool.submit(counting.wait)
        for _ in range(3):
            guest.create_snapshot()
            output(guest, "true")
        output(guest, "echo >/stop")
        numbers = result.result(PATIENCE_S).stdout.split()
    assert numbers
    assert numbers == [str(number + 1) for number in range(len(numbers))]


def test_a_snapshot_stores_only_what_has_changed(place, guest):
    def stored_by_a_snapshot():
        def layers():
            return set(place.shell(f"stat -c %s:%n {place.state}/layers/* 2>/dev/null; true").split())

        before = layers()
        guest.create_snapshot()
        return sum(int(layer.partition(":")[0]) for layer in layers() - before)

    output(guest, "head -c 12000000 /dev/urandom >/dev/shm/ballast")
    assert stored_by_a_snapshot() > 12e6
    assert stored_by_a_snapshot() < 4e6


def test_a_pause_without_memory_keeps_the_disk(guest):
    mark(guest, "kept")
    guest.pause(keep_memory=False)
    assert output(guest.connect(), "cat /mark /dev/shm/mark; true") == "kept"


def test_a_restored_guest_takes_a_drive(place, guest):
    drives = json.dumps([{"driveID": "extra", "diskSizeMB": 16}])
    sandbox = place.create(guest.create_snapshot().snapshot_id, metadata={"tercet.drives": drives})
    output(sandbox, "echo kept >/mnt/extra/file; sync")
    sandbox.pause()
    assert output(sandbox.connect(), "echo 3 >/proc/sys/vm/drop_caches; cat /mnt/extra/file") == "kept"


def test_a_killed_server_costs_no_guest_its_life(place, guest):
    mark(guest, "first")
    (fork,) = guest.fork()
    mark(guest, "second")
    churn = "until test -e /stop; do head -c 300000 /dev/urandom | tee /big | md5sum >/sum; sync; done"
    writer = background(guest, f"set -e; {churn}")
    eventually(lambda: len(vmms(place)) == 3)

    place.kill()
    survivors = eventually(lambda: len(found := vmms(place)) == 2 and found)  # the spare ends with its server
    place.start()
    assert survivors <= vmms(place)
    output(guest, "echo >/stop")
    assert guest.commands.connect(writer.pid, timeout=PATIENCE_S).wait().exit_code == 0
    assert marks(fork) == ["first"] * 2
    guest.pause()
    assert marks(guest.connect()) == ["second"] * 2
    assert output(guest, "md5sum </big") == output(guest, "cat /sum")
    assert crashes(place, guest) == crashes(place, fork) == 0


@pytest.mark.parametrize("command", ["echo c >/proc/sysrq-trigger", "poweroff -f"], ids=["panic", "poweroff"])
def test_a_guest_that_ends_goes_back_to_its_snapshot(place, guest, command):
    mark(guest, "saved")
    guest.create_snapshot()
    mark(guest, "lost")
    with pytest.raises(SandboxException):
        output(guest, command)
    eventually(lambda: crashes(place, guest) == 1)
    assert marks(guest) == ["saved"] * 2
    console = str(place.request("GET", f"/sandboxes/{guest.sandbox_id}/logs")[1])
    assert ("Kernel panic" in console) == ("sysrq" in command)


def test_a_killed_vmm_is_replaced(place, guest):
    mark(guest, "saved")
    guest.create_snapshot()
    place.shell(f"kill -KILL {' '.join(vmms(place))}")
    eventually(lambda: crashes(place, guest) == 1)
    assert marks(guest) == ["saved"] * 2


def test_a_vmm_can_be_frozen(place, guest):
    mark(guest, "kept")
    pids = " ".join(vmms(place))
    place.shell(f"kill -STOP {pids}; sleep 0.1; kill -CONT {pids}")
    assert marks(guest) == ["kept"] * 2
    assert crashes(place, guest) == 0


def test_a_stopped_server_leaves_nothing_running_and_the_next_goes_on(place, guest):
    mark(guest, "kept")
    place.stop()
    assert place.shell(f"ls {place.state}/machines") == ""
    # Keepers name their folders. The brackets keep grep from finding itself.
    assert place.shell(f"grep -ls '{place.state}/[m]achines' /proc/*/cmdline; true") == ""
    place.start()
    assert marks(guest.connect()) == ["kept"] * 2


@pytest.mark.parametrize("place", FIRECRACKERS, indirect=True)
def test_a_server_killed_during_a_snapshot_leaves_firecracker_whole(place, guest):
    mark(guest, "kept")
    digest = output(guest, "head -c 8000000 /dev/urandom | tee /dev/shm/ballast | md5sum")
    (folder,) = place.shell(f"cd {place.state}/machines; dirname */*.data | sort -u").split()
    with ThreadPoolExecutor() as pool:
        reply = pool.submit(place.request, "POST", f"/sandboxes/{guest.sandbox_id}/snapshots", {})
        watch = f"while test -e {place.state}/machines/{folder}/settled; do :; done; kill -STOP {place.pid}"
        place.shell(f"timeout 60 sh -c '{watch}'; true")  # on a busy machine, the snapshot can be over first
        place.kill()
        reply.exception()
    place.start()
    (fork,) = guest.fork()
    assert marks(fork) == marks(guest) == ["kept"] * 2
    assert output(fork, "md5sum </dev/shm/ballast") == digest
    assert crashes(place, guest) == 0


@pytest.mark.parametrize("place", FIRECRACKERS, indirect=True)
def test_firecrackers_of_one_snapshot_map_one_file(place, guest):
    guest.fork(count=2)
    maps = " ".join(f"/proc/{pid}/maps" for pid in vmms(place))
    devices = place.shell(f"grep -H ' /memory$' {maps} | sed -E 's/:[^ ]* [^ ]* [^ ]* / /' | cut -d' ' -f1,2 | sort -u")
    assert sorted(Counter(devices.split()[1::2]).values()) == [1, 2]


@pytest.mark.parametrize("place", REAL_FIRECRACKERS, indirect=True)
def test_firecracker_is_confined(place, guest):
    output(guest, "true")
    (pid,) = [pid for pid in vmms(place) if "disk" in place.shell(f"ls /proc/{pid}/root")]
    fields = place.shell(f"cat /proc/{pid}/task/*/status | grep -E '^(Uid|CapEff|NoNewPrivs):' | sort -u").split()
    assert fields[:4] == ["CapEff:", "0" * 16, "NoNewPrivs:", "1"]
    assert "0" not in fields[5:]
    assert "Seccomp:\t2" in place.shell(f"cat /proc/{pid}/status")
    assert "etc" not in place.shell(f"ls /proc/{pid}/root").split()
    assert output(guest, "cat /proc/cpuinfo").split().count("svm") == 0


@pytest.mark.parametrize("place", REAL_FIRECRACKERS, indirect=True)
def test_a_guests_own_process_cannot_pose_as_the_host(guest, tmp_path):
    compiler = host_program("musl-gcc", "musl-tools")
    subprocess.run([compiler, "-static", "-xc", "-", "-o", tmp_path / "call"], input=CALLER, text=True, check=True)
    guest.files.write("/call", (tmp_path / "call").read_bytes())
    assert output(guest, "/proc/1/exe -q -- vsock_loopback; busybox chmod +x /call; /call") == "connected 0, read 0"


@pytest.mark.parametrize("place", REAL_FIRECRACKERS, indirect=True)
def test_firecrackers_that_outgrow_the_budget_take_turns(place, guest):
    family = [guest, *guest.fork(count=3, timeout=3600)]  # of 40 MiB each
    flags = place.flags
    place.kill()
    place.flags = [*flags, "--memory-budget", "128", "--admission-wait", "300"]
    place.start()
    place.flags = flags
    copies = "for i in $(seq 20); do cat /bin/busybox; done"
    for command in [background(member, f"{copies} >/dev/shm/ballast") for member in family]:
        command.wait()
    eventually(lambda: "waits on the disk" in place.log())
    digest = hashlib.md5(20 * host_program("busybox", "busybox-static").read_bytes()).hexdigest()
    assert [output(member, "md5sum </dev/shm/ballast") for member in family] == [f"{digest}  -"] * 4
    assert [crashes(place, member) for member in family] == [0] * 4
    for member in family:
        member.kill()
    place.stop()
    place.start()


@pytest.mark.parametrize("place", FIRECRACKERS, indirect=True)
def test_firecracker_ends_with_its_keeper(place, guest):
    mark(guest, "saved")
    guest.create_snapshot()
    place.shell(f"kill -KILL $(cut -d' ' -f1 {place.state}/machines/*/keeper1)")
    eventually(lambda: crashes(place, guest) == 1)
    assert marks(guest) == ["saved"] * 2
