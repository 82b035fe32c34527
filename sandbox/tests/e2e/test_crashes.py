"""Killed servers and VMMs, panics, full disks and damaged files."""

import contextlib
import json
import os
import random
import shutil
import signal
import sqlite3
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from e2b import SandboxException
from harness import Server, background, eventually, is_alive, output

needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="needs root")


def detail(server, sandbox):
    return server.request("GET", f"/sandboxes/{sandbox.sandbox_id}")


def kill_vmms(server):
    for pid in server.vmms():
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)
        eventually(lambda pid=pid: not is_alive(pid))


def mark(sandbox, text):
    """Leaves the text in memory, and on the disk."""
    output(sandbox, f"echo {text} | tee /dev/shm/mark >/home/user/mark; sync")


def marks(sandbox):
    return output(sandbox, "echo 3 >/proc/sys/vm/drop_caches; cat /dev/shm/mark /home/user/mark", user="root").split()


def test_a_restarted_server_adopts_running_machines_and_leaves_no_orphan(start_server):
    server = start_server("--spare-machines", 2)
    running, paused = server.create(), server.create()
    mark(paused, "paused")
    paused.pause()
    mark(running, "first")
    running.create_snapshot()
    mark(running, "second")
    process = background(running, "read line; echo got $line", stdin=True)
    eventually(lambda: len(server.vmms()) == 3)

    server.kill()
    (survivor,) = eventually(lambda: len(server.vmms()) == 1 and server.vmms())  # spares end with their server
    server.flags = []
    server.start()
    assert server.vmms() == {survivor}
    handle = running.commands.connect(process.pid)
    running.commands.send_stdin(process.pid, "it\n")
    assert handle.wait().stdout == "got it\n"

    # What it wrote under the first server must be in a snapshot that the second takes.
    running.pause()
    assert marks(running.connect()) == ["second"] * 2
    assert marks(paused.connect()) == ["paused"] * 2
    running.kill()
    paused.kill()
    assert server.vmms() == set()


def test_other_servers_never_end_a_running_machine(start_server, tmp_path):
    server = start_server()
    sandbox = server.create()
    mark(sandbox, "kept")
    machines = server.vmms()
    server.kill()

    subprocess.run(["cp", "-al", server.state, tmp_path / "copy"], check=True)
    for shared in (tmp_path / "copy").glob("catalog*"):
        shared.unlink()
        shutil.copy(server.state / shared.name, shared)
    shutil.rmtree(tmp_path / "copy/network")
    start_server("--network", "user", state=tmp_path / "copy").close()

    network = "user" if "network: namespaces" in server.log() else "namespaces"
    for flag, other in ("--network", network), ("--accelerator", "kvm" if "tcg" in server.log() else "tcg"):
        refused = server.cli("serve", "--listen", "127.0.0.1:0", "--state", server.state, flag, other)
        assert f"sandboxes still run with {flag}" in refused.stderr
    server.start()
    assert server.vmms() == machines
    assert marks(sandbox) == ["kept"] * 2


def test_a_stopped_server_leaves_no_process_and_the_next_goes_on(start_server):
    server = start_server("--spare-machines", 1)
    sandbox = server.create()
    mark(sandbox, "kept")
    end = sandbox.get_info().end_at
    assert server.stop() == 0
    assert server.vmms() == set()
    time.sleep(1)
    server.start()
    assert (sandbox.get_info().end_at - end).total_seconds() >= 1
    assert marks(sandbox) == ["kept"] * 2
    assert detail(server, sandbox)[1]["crashes"] == 0


@pytest.mark.parametrize("with_server", [False, True], ids=["vmm", "vmm and server"])
def test_a_crashed_sandbox_goes_back_to_its_last_snapshot_or_is_gone(start_server, with_server):
    server = start_server()
    saved = server.create()
    mark(saved, "saved")
    unsaved = server.create(saved.create_snapshot().snapshot_id)
    mark(saved, "lost")
    if with_server:
        server.kill()
    kill_vmms(server)
    if with_server:
        server.start()
    eventually(lambda: detail(server, saved)[1]["crashes"] == 1)
    assert marks(saved) == ["saved"] * 2
    eventually(lambda: detail(server, unsaved)[0] == 404)
    assert "crashed before its first snapshot" in detail(server, unsaved)[1]["message"]
    assert len(server.vmms()) == 1


def test_snapshots_at_an_interval_bound_what_a_crash_loses(start_server):
    server = start_server()
    sandbox = server.create(metadata={"tercet.snapshot_every": "1"})
    mark(sandbox, "kept")
    sandbox.set_timeout(600)  # which waits for a snapshot that is under way
    before = set((server.state / "layers").iterdir())
    eventually(lambda: set((server.state / "layers").iterdir()) - before)
    sandbox.set_timeout(600)
    kill_vmms(server)
    eventually(lambda: detail(server, sandbox)[1]["crashes"] == 1)
    assert marks(sandbox) == ["kept"] * 2


def test_a_kernel_panic_touches_nothing_else(server, sandbox):
    victim = server.create()
    mark(victim, "saved")
    victim.fork()[0].kill()
    with pytest.raises(SandboxException):
        output(victim, "echo c >/proc/sysrq-trigger", user="root")
    eventually(lambda: detail(server, victim)[1]["crashes"] == 1)
    assert output(sandbox, "echo fine") == "fine"
    assert marks(victim) == ["saved"] * 2
    assert "Kernel panic" in str(server.request("GET", f"/sandboxes/{victim.sandbox_id}/logs")[1])
    victim.kill()


def test_what_was_acknowledged_survives_a_kill_at_any_moment(start_server):
    server = start_server()
    sandbox = server.create()
    chance, choices = random.Random(5), random.Random(6)
    acknowledged = written = 0
    snapshots = {}

    def write_next():
        nonlocal written
        written += 1
        sandbox.files.write("/dev/shm/step", str(written))
        output(sandbox, f"echo {written} >step; sync step")

    def work(server_lives, crashes):
        nonlocal acknowledged
        with contextlib.suppress(Exception):  # whichever way the kill shows
            while not killed.is_set():
                snapshot = sandbox.create_snapshot() if choices.random() < 2 / 3 else None
                if not snapshot:
                    sandbox.pause()
                if server_lives and detail(server, sandbox)[1]["crashes"] > crashes:
                    return  # the request may have come so late that it saved what the sandbox had gone back to
                if snapshot:
                    snapshots[snapshot.snapshot_id] = written
                acknowledged = written
                sandbox.connect()

    write_next()
    snapshots[sandbox.create_snapshot().snapshot_id] = acknowledged = written
    for round_ in range(12):
        write_next()
        killed, server_lives = threading.Event(), round_ % 4 == 3
        worker = threading.Thread(target=work, args=(server_lives, detail(server, sandbox)[1]["crashes"]))
        worker.start()
        time.sleep(chance.uniform(0, 0.25))
        killed.set()
        if not server_lives:
            server.kill()
        if round_ % 2:
            kill_vmms(server)
        worker.join()
        if not server_lives:
            server.start()

        sandbox.connect()
        steps = output(sandbox, "cat /dev/shm/step; echo; dd if=step iflag=direct bs=4k status=none").split()
        assert len(set(steps)) == 1
        assert (acknowledged if round_ % 2 else written) <= int(steps[0]) <= written
        eventually(lambda: len(server.vmms()) == 1)

    sandbox.kill()
    for snapshot in chance.sample(sorted(snapshots), min(4, len(snapshots))):
        restored = server.create(snapshot)
        assert restored.files.read("/dev/shm/step") == output(restored, "cat step") == str(snapshots[snapshot])
        restored.kill()


def test_a_server_killed_while_the_guest_stands_still_leaves_it_whole(start_server):
    server = start_server()
    sandbox = server.create()
    (vmm,) = server.vmms()
    mark(sandbox, "kept")

    def cut_a_snapshot_short():
        """Says whether it did: on a busy machine, the snapshot can be over first."""
        output(sandbox, "head -c 150M /dev/zero >/dev/shm/ballast")
        with ThreadPoolExecutor() as pool:
            reply = pool.submit(server.request, "POST", f"/sandboxes/{sandbox.sandbox_id}/snapshots", {})
            while "pipe_write" not in Path(f"/proc/{vmm}/wchan").read_text():
                if reply.done():
                    return False
            server.kill()
        server.start()
        return reply.exception()

    eventually(cut_a_snapshot_short)
    mark(sandbox, "later")
    restored = server.create(sandbox.create_snapshot().snapshot_id)
    assert marks(restored) == marks(sandbox) == ["later"] * 2


@needs_root
def test_a_full_disk_refuses_and_loses_nothing(start_server, state_with_base, tmp_path):
    volume = tmp_path / "volume"
    volume.mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=1g", "none", volume], check=True)
    try:
        shutil.copytree(state_with_base, volume / "state", ignore=shutil.ignore_patterns("network"))
        server = Server(volume / "state")
        server.log_path = tmp_path / "log"
        with contextlib.closing(server.start()):
            exercise_a_full_disk(server, volume / "filler")
    finally:
        subprocess.run(["umount", "--lazy", volume], check=True)


def exercise_a_full_disk(server, filler):
    running, paused, spare = server.create(), server.create(), server.create()
    mark(paused, "paused")
    paused.pause()
    mark(running, "running")
    output(running, "head -c 30M /dev/zero >/dev/shm/ballast; sync")  # more than the server keeps in hand
    subprocess.run(["dd", "if=/dev/zero", f"of={filler}", "bs=1M"], check=False, capture_output=True)

    for refused in running.pause, running.create_snapshot, running.fork:
        with pytest.raises(SandboxException, match="server's disk is full"):
            refused()
    assert running.files.read("/dev/shm/mark") == "running\n"
    assert spare.kill()

    # The guest waits for room, and sees no error. So does a restart in between.
    writer = background(running, "head -c 30M /dev/urandom | tee big | md5sum >sum; sync")
    eventually(lambda: "its guest waits for room" in server.log())
    server.kill()
    server.start()
    filler.unlink()
    assert running.commands.connect(writer.pid, timeout=300).wait().exit_code == 0
    running.pause()
    assert marks(running.connect()) == ["running"] * 2
    assert output(running, "md5sum <big") == output(running, "cat sum")
    assert marks(paused.connect()) == ["paused"] * 2


def test_a_damaged_layer_is_named_and_harms_only_its_sandbox(start_server):
    server = start_server()
    sandbox = server.create()
    before = set((server.state / "layers").iterdir())
    sandbox.pause()
    layer = max(set((server.state / "layers").iterdir()) - before, key=lambda path: path.stat().st_size)
    intact = layer.read_bytes()
    layer.write_bytes(intact[:5000] + bytes([intact[5000] ^ 1]) + intact[5001:])
    with pytest.raises(SandboxException, match=f"{layer.name} is damaged"):
        sandbox.connect()
    assert output(server.create(), "echo fine") == "fine"
    layer.write_bytes(intact)
    assert output(sandbox.connect(), "echo back") == "back"


def test_a_damaged_template_is_built_again_under_its_id(start_server):
    server = start_server()
    (template,) = server.request("GET", "/templates")[1]
    server.stop()
    with contextlib.closing(sqlite3.connect(server.state / "catalog.sqlite")) as catalog:
        manifest = json.loads(catalog.execute("SELECT manifest FROM snapshots").fetchone()[0])
    (server.state / "layers" / manifest["layers"][manifest["memory"][2]]).unlink()
    server.start()
    for _ in range(2):
        assert output(server.create(template["templateID"]), "echo fine") == "fine"


def test_an_emptied_catalog_is_refused_and_no_layer_is_collected(start_server):
    server = start_server()
    server.stop()
    layers = set((server.state / "layers").iterdir())
    (server.state / "catalog.sqlite").write_bytes(b"")
    refused = server.cli("serve", "--listen", "127.0.0.1:0", "--state", server.state)
    assert "is empty, but layers are stored" in refused.stderr
    assert set((server.state / "layers").iterdir()) == layers


def test_a_second_server_on_a_folder_is_refused(server):
    second = server.cli("serve", "--listen", "127.0.0.1:0", "--state", server.state)
    assert second.returncode != 0
    assert "another server is using" in second.stderr


def test_the_vmm_is_confined(start_server):
    server = start_server()
    sandboxes = [server.create(), server.create()]
    accounts = set()
    for pid in server.vmms():
        for thread in Path(f"/proc/{pid}/task").iterdir():
            try:
                lines = (thread / "status").read_text().splitlines()
            except (FileNotFoundError, ProcessLookupError):  # QEMU's workers come and go
                continue
            status = dict(line.split(":\t") for line in lines if ":\t" in line)
            assert (status["Seccomp"], status["NoNewPrivs"], int(status["CapEff"], 16)) == ("2", "1", 0)
            accounts |= set(status["Uid"].split())
        limits = {
            line[:26].strip(): line[26:].split()[0] for line in Path(f"/proc/{pid}/limits").read_text().splitlines()
        }
        assert all(limits[f"Max {name}"] != "unlimited" for name in ("address space", "file size", "core file size"))
    assert "0" not in accounts
    assert len(accounts) == (len(sandboxes) if os.geteuid() == 0 else 1)
