"""Memory that goes back, admission, and guests that misbehave. Small budgets keep the host out of danger."""

import os
import re
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import pytest
from e2b import BuildException, CommandExitException, RateLimitException, Template
from harness import background, eventually, output

AUTO_RESUME = {"on_timeout": "pause", "auto_resume": True}


def metric(server, name):
    text = httpx.get(f"{server.url}/metrics", headers={"X-API-Key": server.key}).text
    return float(re.search(rf"^tercet_sandbox_{name} (\S+)", text, re.MULTILINE)[1])


def private_mib(pid):
    return int(re.search(r"RssAnon:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) / 1024


def fill(name, mib):
    """Writes a file in memory whose every MiB is /dev/shm/seed, which `intact` checks."""
    seed = "[ -f seed ] || head -c 1M /dev/urandom >seed"
    return f"cd /dev/shm; {seed}; cat $(yes seed | head -{mib}) >{name}"


def intact(sandbox, name, mib):
    script = f'cd /dev/shm; s=$(cat $(yes seed | head -{mib}) | cksum); [ "$s" = "$(cksum <{name})" ] && echo same'
    return output(sandbox, script) == "same"


def test_freed_memory_leaves_the_host_and_the_snapshot_and_takes_nothing_else(start_server):
    server = start_server()
    sandbox = server.create()
    stored = metric(server, "layer_bytes")
    output(sandbox, f"{fill('kept', 8)}; {fill('saved', 120)}")
    (twin,) = sandbox.fork()
    twin.pause()
    (vmm,) = server.vmms()
    assert Path(f"/proc/{vmm}/oom_score_adj").read_text() == "1000\n"

    output(sandbox, fill("unsaved", 100))
    full = private_mib(vmm)
    output(sandbox, "rm /dev/shm/saved /dev/shm/unsaved")
    eventually(lambda: private_mib(vmm) < full - 80)
    assert intact(twin.connect(), "saved", 120)  # whose layer both map
    twin.kill()

    server.kill()
    server.start()
    eventually(lambda: sandbox.pause() and sandbox.connect() and shrunk(server, stored + 60 * 2**20))
    output(sandbox, fill("again", 100))
    sandbox.pause()
    assert intact(sandbox.connect(), "again", 100)
    assert intact(sandbox, "kept", 8)


def shrunk(server, size):
    time.sleep(1.1)  # in which the guest may report more, and layers are collected
    return metric(server, "layer_bytes") < size


def fill_server(server):
    """Returns the sandboxes that fit, and the refusal of the next."""
    created = []
    while True:
        reply = httpx.post(
            f"{server.url}/sandboxes", json={"templateID": "base"}, headers={"X-API-Key": server.key}, timeout=300
        )
        if reply.status_code != 201:
            return created, reply
        created.append(reply.json()["sandboxID"])
        assert len(created) < 20


def test_a_full_server_refuses_every_kind_of_start_and_loses_nothing(start_server):
    server = start_server("--memory-budget", 128, "--admission-wait", 0)
    assert metric(server, "memory_budget_bytes") == 128 * 2**20
    paused = server.create(lifecycle=AUTO_RESUME)
    output(paused, "echo kept >/dev/shm/mark")
    paused.pause()
    # A newcomer counts for more than it takes, so the server is full for good only once nothing is free at rest.
    running = []
    while metric(server, "memory_used_bytes") < 56 * 2**20:
        created, refusal = fill_server(server)
        running += created
        for sandbox_id in created:
            output(server.connect(sandbox_id), "true")
        time.sleep(0.2)
    refusal = fill_server(server)[1]
    assert (refusal.status_code, refusal.headers["Retry-After"]) == (429, "2")
    assert "no memory" in refusal.json()["message"]
    with pytest.raises(RateLimitException):
        server.create(retries=0)
    with pytest.raises(RateLimitException):
        output(paused, "true")
    assert server.request("POST", f"/sandboxes/{paused.sandbox_id}/connect", {"timeout": 600})[0] == 429
    assert server.request("POST", f"/sandboxes/{paused.sandbox_id}/fork", {"count": 3})[0] == 429
    with pytest.raises(BuildException, match="no memory"):
        Template.build(Template().from_template("base").run_cmd("true"), "late", **server.options)

    for sandbox_id in running:
        server.request("DELETE", f"/sandboxes/{sandbox_id}")
    assert output(paused, "cat /dev/shm/mark") == "kept"


def test_a_request_leaves_the_queue_with_its_client_or_the_server(start_server):
    server = start_server("--memory-budget", 128, "--admission-wait", 3600)
    resumed, woken = server.create(), server.create(lifecycle=AUTO_RESUME)
    for sandbox in resumed, woken:
        sandbox.pause()

    def overfill():
        waiting = [server.post_unheard("/sandboxes", {"templateID": "base", "timeout": 600}) for _ in range(24)]
        eventually(lambda: metric(server, "waiting") >= 12)
        return waiting

    clients = [
        *overfill(),
        server.post_unheard(f"/sandboxes/{resumed.sandbox_id}/connect", {"timeout": 600}),
        server.post_unheard(f"/sandboxes/{resumed.sandbox_id}/fork", {"count": 12}),
        server.post_unheard("/", {}, {"Host": woken.get_host(8000)}),
    ]
    for client in clients:
        client.close()
    eventually(lambda: metric(server, "waiting") == 0)

    clients = overfill()
    assert server.stop() == 0
    for client in clients:
        client.close()


@pytest.mark.long
def test_a_burst_queues_until_there_is_room_and_none_of_it_fails(start_server):
    server = start_server("--memory-budget", 128, "--admission-wait", 300)

    def use(number):
        sandbox = server.create(retries=0, request_timeout=300)
        try:
            return output(sandbox, f"echo {number}")
        finally:
            sandbox.kill()

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(use, range(8))) == list("01234567")
    assert (metric(server, "waiting"), metric(server, "memory_used_bytes")) == (0, 0)


@pytest.mark.long
def test_guests_that_outgrow_the_budget_together_all_finish_whole(start_server):
    server = start_server("--memory-budget", 200, "--admission-wait", 300)
    sandboxes = [server.create() for _ in range(3)]
    for command in [background(sandbox, fill("large", 120)) for sandbox in sandboxes]:
        command.wait()
    assert all(intact(sandbox, "large", 120) for sandbox in sandboxes)
    eventually(lambda: metric(server, "memory_used_bytes") <= 200 * 2**20)
    assert sum(map(private_mib, server.vmms())) < 250
    assert metric(server, "crashes_total") == 0


@pytest.mark.long
def test_guests_take_turns_on_the_disk_when_even_their_vmms_do_not_fit(start_server):
    server = start_server()
    sandboxes = [server.create() for _ in range(5)]
    for sandbox in sandboxes:
        output(sandbox, f"{fill('kept', 2)}; python3 -c 'import json'")
    server.kill()
    server.flags = ["--memory-budget", "128"]
    server.start()
    eventually(lambda: len(server.vmms()) < 5 and metric(server, "memory_used_bytes") <= 128 * 2**20)
    assert "waits on the disk" in server.log()
    for sandbox in sandboxes:
        assert sandbox.get_info().state == "running"
        assert intact(sandbox, "kept", 2)
    slow = [background(sandbox, "sleep 3; echo woke") for sandbox in sandboxes]
    assert [command.wait().stdout for command in slow] == ["woke\n"] * 5


@pytest.mark.long
def test_a_build_that_outgrows_the_budget_finishes_whole(start_server):
    server = start_server("--memory-budget", 200)
    recipe = Template().from_template("base").run_cmd(f"{fill('step', 200)}; rm step")
    recipe = recipe.set_start_cmd(f"{fill('large', 200)}; touch done", "test -f /dev/shm/done")
    Template.build(recipe, "large", memory_mb=512, cpu_count=1, **server.options)
    assert intact(server.create("large"), "large", 200)


def test_a_fork_bomb_a_full_disk_a_glutton_and_endless_output_harm_only_their_sandboxes(start_server):
    server = start_server("--memory-budget", 1024, "--memory", 160, "--disk", 32)
    bomb = server.create()
    (bombs_vmm,) = server.vmms()
    neighbour, hoarder, talker = (server.create() for _ in range(3))

    with pytest.raises(CommandExitException, match="No space left"):
        output(hoarder, "cat /dev/zero >hoard")
    with pytest.raises(CommandExitException):
        output(hoarder, "exec tail /dev/zero")
    assert output(hoarder, "rm hoard; echo well >file; cat file") == "well"

    before = private_mib(server.process.pid)
    background(talker, "yes >/dev/console", user="root")
    background(talker, "cat /dev/zero").disconnect()
    unread = background(talker, "cat /dev/zero")
    background(bomb, "f() { f | f & }; f 2>/dev/null; sleep infinity", user="root")
    eventually(lambda: private_mib(bombs_vmm) > 90)
    assert output(neighbour, "echo well") == "well"
    bomb.commands.list(request_timeout=300)
    assert talker.commands.kill(unread.pid)
    assert private_mib(server.process.pid) < before + 32

    assert all(sandbox.kill() for sandbox in (bomb, hoarder, talker))
    assert (len(server.vmms()), metric(server, "crashes_total")) == (1, 0)


@pytest.mark.long
def test_guests_that_spin_yield_to_the_server_and_to_their_neighbours(start_server):
    """Needs a host that nothing else keeps busy."""
    server = start_server()
    neighbour = server.create()
    (quiet,) = server.vmms()
    for _ in range(len(os.sched_getaffinity(0)) + 1):
        background(server.create(), "while :; do :; done")
    eventually(lambda: all(os.getpriority(os.PRIO_PROCESS, pid) == 15 for pid in server.vmms() - {quiet}))
    assert os.getpriority(os.PRIO_PROCESS, quiet) == os.getpriority(os.PRIO_PROCESS, 0)
    assert output(neighbour, "echo well") == "well"
