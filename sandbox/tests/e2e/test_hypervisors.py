"""The contract of a hypervisor: one table of cases, which runs on each of them."""

import contextlib
import os
import shutil
import socket
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from e2b import SandboxException
from harness import PATIENCE_S, background, eventually, output
from hypervisor_support import SMALL_GUESTS, LocalServer, busybox_image, crashes, mark, marks, stand_in_server, vmms
from nested_host import NestedHost, NestedServer

PLACES = [
    "qemu",
    "firecracker",
    "firecracker-stand-in",
    pytest.param("qemu-on-nested-kvm", marks=pytest.mark.long),
    pytest.param("firecracker-on-nested-kvm", marks=pytest.mark.long),
]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def real_firecracker():
    found = [shutil.which(name) for name in ("firecracker", "jailer")]
    if not all(found):
        pytest.skip("the programs firecracker and jailer are not in PATH")
    return [Path(path) for path in found]


@pytest.fixture(scope="module", params=PLACES)
def place(request, tmp_path_factory):
    """A running server with its template built."""
    hypervisor, port, scratch = request.param.partition("-")[0], free_port(), tmp_path_factory.mktemp("place")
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
