"""Pause, fork and snapshot, on memory, processes and disk together."""

import hashlib
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from e2b import Sandbox, SandboxNotFoundException, SandboxState
from harness import background, eventually, output

# Keeps a running hash in memory, and logs each step to the disk. Any lost or repeated step breaks the chain.
COUNTER = """
import hashlib, os, time
ballast, step, digest = bytearray(4 << 20), 0, b""
log = os.open("/home/user/chain", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
while True:
    step += 1
    at = step * 40961 % (len(ballast) - 32)
    ballast[at : at + 32] = digest = hashlib.sha256(digest).digest()
    os.write(log, f"{step} {digest.hex()}\\n".encode())
    os.fsync(log)
    time.sleep(0.1)
"""


def start_counter(sandbox):
    sandbox.files.write("counter.py", COUNTER)
    background(sandbox, "python counter.py").disconnect()
    eventually(lambda: sandbox.files.exists("chain"))


def counted(sandbox):
    digest, lines = b"", sandbox.files.read("chain").splitlines()
    for step, line in enumerate(lines, 1):
        digest = hashlib.sha256(digest).digest()
        assert line == f"{step} {digest.hex()}"
    return len(lines)


def assert_still_counting(sandbox):
    before = counted(sandbox)
    eventually(lambda: counted(sandbox) > before)


def from_disk(sandbox, command):
    return output(sandbox, f"sync; echo 3 >/proc/sys/vm/drop_caches; {command}", user="root")


def state_of(server, sandbox):
    return Sandbox.get_info(sandbox.sandbox_id, **server.options).state


def test_pause_leaves_no_process_and_resume_goes_on_mid_computation(start_server):
    server = start_server()
    sandbox = server.create()
    start_counter(sandbox)
    for _ in range(3):
        assert len(server.vmms()) == 1
        sandbox.pause()
        assert server.vmms() == set()
        assert list((server.state / "machines").iterdir()) == []
        sandbox.connect()
        assert_still_counting(sandbox)


def test_writes_survive_the_second_and_later_pauses(sandbox):
    for round_ in range(5):
        output(sandbox, f"echo {round_} >>/dev/shm/memory; echo {round_} >>cached; echo {round_} >>synced; sync synced")
        sandbox.pause()
        sandbox.connect()
    assert from_disk(sandbox, "cat /dev/shm/memory /home/user/{cached,synced}").split() == list("01234" * 3)


def test_the_clock_is_right_after_a_resume_and_in_a_fork(sandbox):
    sandbox.pause()
    time.sleep(3)
    for start in sandbox.connect, lambda: sandbox.fork()[0]:
        before = time.time()  # a clock is late by as long as its time took to arrive
        guest = start()
        now = float(output(guest, "date +%s.%N"))
        assert before - 0.1 < now < time.time() + 1
    guest.kill()


def test_forks_share_the_past_and_nothing_after_it(sandbox):
    start_counter(sandbox)
    output(sandbox, "echo shared >file; echo shared >/dev/shm/file")
    family = [sandbox, *sandbox.fork(count=3)]
    identities = [
        output(guest, "head -c16 /dev/urandom | od -An -tx8; hostname; hostname -I; cat /etc/machine-id").split()
        for guest in family
    ]
    assert all(len(set(column)) == len(family) for column in zip(*identities, strict=True))
    for number, guest in enumerate(family):
        output(guest, f"echo {number} | tee -a file /dev/shm/file")
    sandbox.kill()
    for number, guest in enumerate(family[1:], 1):
        assert from_disk(guest, "cat /home/user/file /dev/shm/file").split() == ["shared", str(number)] * 2
        assert_still_counting(guest)
        guest.kill()


def test_any_snapshot_starts_a_sandbox_after_the_others_are_gone(start_server):
    server = start_server()
    sandbox = server.create(envs={"KEPT": "yes"})
    snapshots = []
    for step in range(3):
        output(sandbox, f"echo {step} | tee -a file /dev/shm/file")
        older_layers = set((server.state / "layers").iterdir())
        snapshots.append(sandbox.create_snapshot().snapshot_id)
    assert set((server.state / "layers").iterdir()) - older_layers
    sandbox.kill()
    for unwanted in snapshots[0], snapshots[2]:
        assert Sandbox.delete_snapshot(unwanted, **server.options)
    eventually(lambda: set((server.state / "layers").iterdir()) <= older_layers)
    again = server.create(snapshots[1])
    assert from_disk(again, "cat /home/user/file /dev/shm/file; echo $KEPT").split() == ["0", "1", "0", "1", "yes"]
    again.kill()


def test_a_long_chain_under_traffic_keeps_every_device_working_and_is_collected(start_server):
    """Snapshots land in the middle of disk requests and of bytes that flow both ways on the link."""
    server = start_server()
    template_layers = set((server.state / "layers").iterdir())
    sandbox = server.create()
    start_counter(sandbox)
    payload = bytes(range(251)) * 2000
    done = False

    def echo_files():
        rounds = 0
        while not done or not rounds:
            sandbox.files.write("/dev/shm/traffic", payload)
            assert sandbox.files.read("/dev/shm/traffic", format="bytes") == payload
            rounds += 1

    with ThreadPoolExecutor() as pool:
        traffic = pool.submit(echo_files)
        try:
            for _ in range(200):
                snapshot = sandbox.create_snapshot(name="latest").snapshot_id
        finally:
            done = True
        traffic.result()

    restored = server.create(snapshot)
    for guest in sandbox, restored:
        from_disk(guest, "true")
        assert_still_counting(guest)
    # At most 32 layers of memory, 32 of disk and one of devices, besides the template's.
    restored.kill()
    sandbox.pause()
    Sandbox.delete_snapshot(snapshot, **server.options)
    eventually(lambda: len(set((server.state / "layers").iterdir()) - template_layers) <= 65)
    sandbox.kill()
    eventually(lambda: set((server.state / "layers").iterdir()) == template_layers)


def test_scattered_memory_is_saved_whole(sandbox):
    """Every other page is written, which is far more runs than a restore maps."""
    program = """
import hashlib, mmap, os, sys
memory = mmap.mmap(-1, 48 << 20)
for line in sys.stdin:
    if line.strip() != "sum":
        for page in range(int(line), len(memory) >> 12, 2 + int(line)):
            memory[page << 12] = 1 + int(line)
    print(hashlib.md5(memory).hexdigest(), file=open("sums", "a"), flush=True)
"""
    sandbox.files.write("scatter.py", program)
    sandbox.files.write("sums", "")
    process = background(sandbox, "python scatter.py", stdin=True)

    def ask(guest, line):
        before = len(guest.files.read("sums").split())
        guest.commands.send_stdin(process.pid, f"{line}\n")
        return eventually(lambda: guest.files.read("sums").split()[before:])[0]

    for step in range(4):
        expected = ask(sandbox, step)
        (fork,) = sandbox.fork()
        assert ask(fork, "sum") == expected
        fork.kill()
    assert ask(sandbox, "sum") == expected


def test_a_name_starts_sandboxes_while_it_moves(server, sandbox):
    name = sandbox.create_snapshot(name="moving").snapshot_id
    with ThreadPoolExecutor(2) as pool:
        starts = [pool.submit(lambda: server.create(name).kill()) for _ in range(10)]
        while not all(start.done() for start in starts):
            sandbox.create_snapshot(name="moving")
    assert all(start.result() for start in starts)
    assert Sandbox.delete_snapshot(name, **server.options)


def test_a_timeout_kills(server):
    sandbox = server.create(timeout=1)
    eventually(lambda: server.request("GET", f"/sandboxes/{sandbox.sandbox_id}")[0] == 404)
    with pytest.raises(SandboxNotFoundException):
        sandbox.connect()


def test_auto_pause_loses_nothing_and_a_request_resumes(server):
    sandbox = server.create(lifecycle={"on_timeout": "pause", "auto_resume": True})
    for round_ in range(2):
        output(sandbox, f"echo {round_} | tee -a file /dev/shm/file")
        sandbox.set_timeout(1)
        eventually(lambda: state_of(server, sandbox) == SandboxState.PAUSED)
    assert output(sandbox, "cat file /dev/shm/file").split() == list("0101")
    assert state_of(server, sandbox) == SandboxState.RUNNING
    sandbox.kill()


def test_an_idle_sandbox_pauses_but_not_during_a_command_and_still_times_out(server):
    sandbox = server.create(metadata={"tercet.pause_when_idle": "1"})
    assert output(sandbox, "sleep 2; echo kept | tee /dev/shm/file") == "kept"
    eventually(lambda: state_of(server, sandbox) == SandboxState.PAUSED)
    assert output(sandbox, "cat /dev/shm/file") == "kept"
    sandbox.set_timeout(3)
    eventually(lambda: server.request("GET", f"/sandboxes/{sandbox.sandbox_id}")[0] == 404)


def test_a_pause_without_memory_keeps_only_the_disk(server, sandbox):
    output(sandbox, "echo kept >file; echo lost >/dev/shm/file")
    assert server.request("POST", f"/sandboxes/{sandbox.sandbox_id}/pause", {"memory": False})[0] == 204
    sandbox.connect()
    assert output(sandbox, "cat file; ls /dev/shm") == "kept"


def test_a_template_sets_cpus_memory_and_disk(server):
    pulled = server.cli("pull", "base", "--name", "shaped", "--cpus", 2, "--memory", 3500, "--disk", 64)
    assert pulled.returncode == 0, pulled.stderr
    sandbox = server.create("shaped")
    start_counter(sandbox)
    (fork,) = sandbox.fork()
    sandbox.kill()
    fork.pause()
    fork.connect()
    assert_still_counting(fork)
    cpus, kibibytes = output(fork, "nproc; awk '/MemTotal/ {print $2}' /proc/meminfo").split()
    assert (cpus, round(int(kibibytes) / 3500 / 1024, 1)) == ("2", 1.0)
    assert "No space left" in output(fork, "head -c 80M /dev/zero 2>&1 >big || true")
    fork.kill()
