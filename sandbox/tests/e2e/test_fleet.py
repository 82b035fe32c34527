"""Three members, real etcd and real SeaweedFS. Each test leaves the fleet whole, and without sandboxes."""

import contextlib
import json
import os
import signal
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import pytest
from e2b import Template
from fleet import CHOSEN, Fleet, small_image
from fleet_load import Heartbeats, Load
from harness import PATIENCE_S, PROGRAM, background, eventually, output


@pytest.fixture(scope="module")
def trio(site, tmp_path_factory):
    shared = Fleet(site, "--local-images", "--memory", 128)
    try:
        for _ in range(3):
            shared.join()
        shared.await_whole()
        pulled = shared.members[0].cli("pull", small_image(tmp_path_factory.mktemp("image")), "--name", "base")
        assert pulled.returncode == 0, pulled.stderr
        yield shared
    finally:
        shared.close()


@pytest.fixture
def fleet(trio):
    yield trio
    trio.await_whole()
    for sandbox_id in trio.stored("sandboxes/"):
        assert trio.members[0].request("DELETE", f"/sandboxes/{sandbox_id}")[0] in (204, 404)
    for snapshot in trio.members[0].request("GET", "/snapshots")[1]:
        trio.members[0].request("DELETE", f"/templates/{snapshot['snapshotID']}")
    assert trio.stored("wards/") == {}
    eventually(lambda: not any(member.vmms() for member in trio.members))


def state_of(pid):
    return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0]


def are_frozen(member):
    return {state_of(pid) for pid in member.vmms()} == {"T"}


def watchdogs(member):
    wanted = f"tercet-watchdog\0watchdog\0{member.state}\0".encode()
    found = []
    for process in Path("/proc").glob("[0-9]*"):
        try:
            if (process / "cmdline").read_bytes() == wanted:
                found.append(int(process.name))
        except OSError:
            continue
    return found


@contextlib.contextmanager
def draining(*members):
    """So that they take no sandbox of another's, however long that one is away."""
    for member in members:
        assert member.request("POST", f"/tercet/members/{member.id}/drain")[0] == 204
    try:
        yield
    finally:
        for member in members:
            member.request("DELETE", f"/tercet/members/{member.id}/drain")


def crashes(member, sandbox):
    return member.request("GET", f"/sandboxes/{sandbox.sandbox_id}")[1]["crashes"]


def readiness(member):
    return httpx.get(f"{member.url}/tercet/ready", timeout=PATIENCE_S).status_code


def described(asked, member):
    return next(each for each in asked.request("GET", "/tercet/members")[1] if each["memberID"] == member.id)


def test_etcd_the_indexes_and_the_collector_keep_their_properties(site):
    site.run_native_tests("cluster/tercet_sandbox_cluster_test", "RealFleet.*")


def test_any_member_answers_for_any_sandbox(fleet):
    a, b, c = fleet.members
    assert {(member.state / "api-key").read_text() for member in fleet.members} == {a.key + "\n"}
    made = a.create_here(metadata={"task": "one"})
    sandbox = b.connect(made.sandbox_id)
    assert sandbox.get_host(80) == f"80-{made.sandbox_id}.localhost:{b.port}"
    data = os.urandom(3 << 20)
    sandbox.files.write("data", data)
    assert c.connect(made.sandbox_id).files.read("data", format="bytes") == data
    assert httpx.get(sandbox.download_url("data"), timeout=PATIENCE_S).content == data
    assert httpx.get(sandbox.download_url("data").replace("=v1_", "=v1_x"), timeout=PATIENCE_S).status_code == 401
    assert output(sandbox, "seq 20000").split() == [str(n) for n in range(1, 20001)]

    background(sandbox, "nc -ll -p 8000 -e /bin/sh /echo-server").disconnect()
    with socket.create_connection((c.host, c.port), PATIENCE_S) as raw, raw.makefile("rb") as heard:
        head = (
            f"GET / HTTP/1.1\r\nHost: 8000-{made.sandbox_id}.localhost\r\nConnection: Upgrade\r\nUpgrade: echo\r\n\r\n"
        )
        raw.sendall(head.encode())
        answer, seen = (b"".join(iter(heard.readline, b"\r\n")) for _ in range(2))
        assert answer.startswith(b"HTTP/1.1 101")
        assert seen.startswith(b"GET / ")
        assert b"tercet-fleet" not in seen.lower()
        raw.sendall(b"through two members\n")
        assert heard.readline() == b"through two members\n"

    other = c.create_here()
    listed = {each["sandboxID"]: each["clientID"] for each in b.request("GET", "/v2/sandboxes")[1]}
    assert listed == {made.sandbox_id: a.id, other.sandbox_id: c.id}
    usage = b.request("GET", f"/sandboxes/metrics?sandbox_ids={made.sandbox_id},{other.sandbox_id},none")[1]
    assert usage["sandboxes"].keys() == listed.keys()

    assert sandbox.kill()
    for member in fleet.members:
        assert member.request("GET", f"/sandboxes/{made.sandbox_id}")[0] == 404
        assert member.request("GET", "/sandboxes/%2F")[0] == 404
    assert not sandbox.is_running()


def test_snapshots_and_templates_belong_to_the_whole_fleet(fleet, tmp_path):
    a, b, c = fleet.members
    (tmp_path / "given").write_text("uploaded")
    Template.build(Template(file_context_path=tmp_path).from_template("base").copy("given", "/"), "made", **b.options)
    sandbox = c.create_here("made")
    sandbox.files.write("/tmp/note", "first")
    sandbox.create_snapshot(name="latest")
    sandbox.files.write("/tmp/note", "second")
    sandbox.create_snapshot(name="latest")
    sandbox.kill()
    assert output(a.create_here("latest"), "cat /given /tmp/note") == "uploadedsecond"
    assert [each["names"] for each in b.request("GET", "/snapshots")[1]] == [["latest:default"]]
    for name in "latest", "made":
        assert a.request("DELETE", f"/templates/{name}")[0] == 204
        assert c.request("GET", f"/templates/aliases/{name}")[0] == 404
    assert [len(fleet.stored(index)) for index in ("sources/", "names/", "by-template/", "by-build-name/")] == [
        1,
        1,
        1,
        0,
    ]


def test_new_sandboxes_go_to_their_layers_until_others_are_much_emptier(fleet):
    a, b, _ = fleet.members
    origin = a.create_here()
    snapshot = origin.create_snapshot().snapshot_id
    origin.kill()
    fleet.await_whole()
    assert [fleet.owner(b.create(snapshot).sandbox_id) for _ in range(2)] == [a, a]
    assert any(fleet.owner(b.create(snapshot).sandbox_id) != a for _ in range(3 * os.cpu_count() + 8))

    def create(member):
        headers = {"X-API-Key": a.key, "Idempotency-Key": "once"}
        return httpx.post(f"{member.url}/sandboxes", json={"templateID": "base"}, headers=headers, timeout=PATIENCE_S)

    with ThreadPoolExecutor() as pool:
        assert len({reply.json()["sandboxID"] for reply in pool.map(create, fleet.members)}) == 1


def test_a_create_whose_answer_was_lost_is_repeated_where_it_was_made(fleet):
    a, b, c = fleet.members
    origin = a.create_here()
    body = {"templateID": origin.create_snapshot().snapshot_id, "timeout": 600}
    origin.kill()
    fleet.await_whole()
    keys = [{"Idempotency-Key": f"lost-{number}"} for number in range(2)]
    a.machine.mute(a.port)
    try:
        clients = [b.post_unheard("/sandboxes", body, key) for key in keys]
        made = eventually(lambda: len(stored := fleet.stored("sandboxes/")) == len(keys) and set(stored))
        for client in clients:
            client.close()
    finally:
        a.machine.reconnect()
    for member in b, c:  # which makes them the better places
        member.create_here(body["templateID"]).kill()
    assert {c.request("POST", "/sandboxes", body, key)[1]["sandboxID"] for key in keys} == made


def test_a_drained_or_stopped_member_loses_nothing(fleet):
    a, b, c = fleet.members
    running, paused = a.create_here(), a.create_here()
    process = background(running, "sleep 1000")
    process.disconnect()
    for sandbox in running, paused:
        sandbox.files.write("/dev/shm/note", sandbox.sandbox_id)
    paused.pause()

    drained = b.cli("drain", a.url, "--json")
    assert json.loads(drained.stdout)["state"] == "draining", drained.stderr
    assert not a.vmms()
    assert b.request("GET", f"/sandboxes/{paused.sandbox_id}")[1]["state"] == "paused"
    assert fleet.owner(a.create().sandbox_id) in (b, c)
    assert f"{a.url} draining" in " ".join(c.cli("members").stdout.split())
    assert [readiness(member) for member in fleet.members] == [503, 204, 204]
    assert c.cli("drain", a.id, "--undo").returncode == 0

    second = eventually(lambda: fleet.owner(running.sandbox_id))
    assert second.stop() == 0
    for sandbox in running, paused:
        assert a.connect(sandbox.sandbox_id).files.read("/dev/shm/note") == sandbox.sandbox_id
        assert crashes(a, sandbox) == 0
    assert process.pid in [each.pid for each in running.commands.list()]
    second.start()


def test_a_drain_waits_for_a_build(fleet):
    a, b, _ = fleet.members
    build = a.request("POST", "/v3/templates", {"name": "unfinished"}, CHOSEN)[1]
    drain = subprocess.Popen(
        [PROGRAM, "drain", a.id], env={**os.environ, **b.variables}, stderr=subprocess.PIPE, text=True
    )
    with drain:
        try:
            assert "1 builds are left" in drain.stderr.readline()
        finally:
            b.request("DELETE", f"/tercet/templates/{build['templateID']}/builds/{build['buildID']}")
    assert (drain.returncode, b.cli("drain", a.id, "--undo").returncode) == (0, 0)


def test_a_member_that_stops_first_passes_on_the_answers_that_it_owes(fleet):
    a, b, c = fleet.members
    with draining(b, c):
        assert described(b, c)["state"] == "draining"  # so b knows it, and chooses a
        a.machine.mute(a.port)
        try:
            client = b.post_unheard("/sandboxes", {"templateID": "base", "timeout": 600})
            (made,) = eventually(lambda: fleet.stored("sandboxes/"))
            b.process.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                b.process.wait(0.5)
        finally:
            a.machine.reconnect()
        status = b.await_end()
        b.start()
    with contextlib.closing(client):
        assert (json.load(client.getresponse()).get("sandboxID"), status) == (made, 0)


def test_a_member_that_alone_cannot_reach_s3_is_passed_over_and_stops_only_once_it_can(fleet):
    a, b, _ = fleet.members
    running, paused = a.create_here(), a.create_here()
    running.files.write("note", "unsaved")
    paused.pause()
    a.machine.refuse(fleet.site.s3.url.rpartition(":")[2])
    try:
        assert a.request("POST", f"/sandboxes/{running.sandbox_id}/snapshots")[0] == 503
        eventually(lambda: "S3" in described(b, a)["trouble"])
        assert a not in {
            fleet.owner(each.sandbox_id) for each in (a.create(), b.create(), b.connect(paused.sandbox_id))
        }
        a.machine.reconnect()
        eventually(lambda: not described(b, a)["trouble"])

        a.machine.refuse(fleet.site.s3.url.rpartition(":")[2])
        a.process.terminate()
        eventually(lambda: "the stop waits" in a.log())
    finally:
        a.machine.reconnect()
    assert a.await_end() == 0
    assert (b.connect(running.sandbox_id).files.read("note"), crashes(b, running)) == ("unsaved", 0)
    a.start()


def test_a_request_waits_while_a_new_member_has_the_address_of_a_lost_one(fleet):
    a, b, _ = fleet.members
    sandbox = a.create_here()
    sandbox.pause()
    former = a.id
    a.kill()
    (a.state / "member1").write_text(f"rebooted since {former}\n")
    assert a.start().id != former
    assert described(b, a)["url"] == a.url
    assert b.request("POST", f"/sandboxes/{sandbox.sandbox_id}/connect", {"timeout": 600})[0] == 201


def test_a_member_is_killed_under_load(fleet):
    a, b, _ = fleet.members
    with Heartbeats(fleet) as heartbeats:
        watched, unsaved = heartbeats.start_in(a), a.create_here()
        with Load(fleet) as load:
            load.await_progress()
            a.kill()
            heartbeats.await_move(watched)
            assert are_frozen(a)
            load.await_progress()
            a.start()
            eventually(lambda: len(a.vmms()) <= len(load.sandboxes) and fleet.owner(watched.sandbox_id) != a)
            load.await_progress()
        assert len(heartbeats.places(watched)) == 2
    assert crashes(b, watched) == 1
    assert "its member was lost" in b.request("GET", f"/sandboxes/{unsaved.sandbox_id}")[1]["message"]


def test_a_member_is_cut_off_under_load(fleet):
    a, b, _ = fleet.members
    with Heartbeats(fleet) as heartbeats:
        watched = heartbeats.start_in(a)
        (stale_vmm,) = a.vmms()
        with Load(fleet) as load:
            load.await_progress()
            a.machine.cut_off()
            try:
                os.kill(*watchdogs(a), signal.SIGKILL)  # the server must replace it without etcd
                heartbeats.await_move(watched)
                assert are_frozen(a)
                load.await_progress()
            finally:
                a.machine.reconnect()
            fleet.await_whole()
            assert stale_vmm not in a.vmms()
            load.await_progress()
        assert len(heartbeats.places(watched)) == 2
    assert crashes(a, watched) == crashes(b, watched) == 1


def test_s3_stops_under_load(fleet):
    a = fleet.members[0]
    sandbox = a.create_here()
    sandbox.files.write("note", "unsaved")
    with Load(fleet) as load:
        load.await_progress()
        fleet.site.s3.stop()
        try:
            status, error = a.request("POST", f"/sandboxes/{sandbox.sandbox_id}/pause")
            assert (status, "S3" in error["message"]) == (503, True)
            assert sandbox.files.read("note") == "unsaved"
        finally:
            fleet.site.s3.start()
        load.await_progress()
    assert crashes(a, sandbox) == 0


@pytest.mark.parametrize("how", ["killed", pytest.param("frozen", marks=pytest.mark.long)])
def test_etcd_stops_under_load(fleet, how):
    """A frozen etcd ends every lease when it wakes. A restarted one renews them."""
    a, etcd = fleet.members[0], fleet.site.etcd
    with Heartbeats(fleet) as heartbeats:
        watched = heartbeats.start_in(a)
        watched.files.write("note", "unsaved")
        ending = a.request("GET", f"/sandboxes/{watched.sandbox_id}")[1]["endAt"]
        with Load(fleet) as load:
            load.await_progress()
            etcd.stop() if how == "killed" else etcd.process.send_signal(signal.SIGSTOP)
            try:
                eventually(lambda: are_frozen(a))
                status, error = a.request("GET", f"/sandboxes/{watched.sandbox_id}")
                assert (status, "lease" in error["message"]) == (503, True)
                assert a.request("GET", "/v2/sandboxes")[0] == readiness(a) == 503
            finally:
                etcd.start() if how == "killed" else etcd.process.send_signal(signal.SIGCONT)
            load.await_progress()
        assert heartbeats.places(watched) == [a.host]
    eventually(lambda: a.request("GET", f"/sandboxes/{watched.sandbox_id}")[1]["endAt"] > ending)
    assert (watched.files.read("note"), crashes(a, watched)) == ("unsaved", 0)


def test_guests_freeze_at_once_if_the_watchdog_dies_with_the_server(fleet):
    a = fleet.members[0]
    sandbox = a.create_here()
    sandbox.files.write("note", "unsaved")
    (first,) = watchdogs(a)
    os.kill(first, signal.SIGKILL)
    (second,) = eventually(lambda: set(watchdogs(a)) - {first})
    with draining(*fleet.members[1:]):
        a.kill()
        os.kill(second, signal.SIGKILL)
        eventually(lambda: are_frozen(a))
        a.start()
    assert (sandbox.files.read("note"), crashes(a, sandbox)) == ("unsaved", 0)


def test_a_commit_with_a_stale_epoch_is_refused(fleet):
    a, b, _ = fleet.members
    sandbox = a.create_here()
    epoch, generation, _, rest = fleet.stored("sandboxes/")[sandbox.sandbox_id].split(" ", 3)
    taken = f"{int(epoch) + 1:020} {generation} {b.id} {rest}"
    etcd = fleet.site.etcd
    etcd.call("kv/put", key=fleet.key(f"sandboxes/{sandbox.sandbox_id}"), value=taken.encode())
    etcd.call("kv/deleterange", key=fleet.key(f"wards/{a.id}/{sandbox.sandbox_id}"))
    etcd.call("kv/put", key=fleet.key(f"wards/{b.id}/{sandbox.sandbox_id}"))
    status, error = a.request("POST", f"/sandboxes/{sandbox.sandbox_id}/pause")
    assert (status, "epoch 1 is stale" in error["message"]) == (503, True)
    assert fleet.stored("sandboxes/")[sandbox.sandbox_id] == taken
    eventually(lambda: not a.vmms())


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--memory", "256"], "all members must have the same"),
        (["--network", "user"], 'has "namespaces" where this one has "user"'),
        (["--etcd", "{etcd}-other"], "a fleet that this etcd does not know"),
        (["--s3", "{s3}-other"], "uses another bucket"),
        (["--s3", "{s3_server}/mistyped"], "refuses to list the bucket"),
        (["--etcd", "{s3}"], "cannot use etcd"),
        (["--etcd", "ftp://host"], "is no URL of etcd"),
        (["--advertise", "http://host"], "HOST or HOST:PORT"),
        (["--state", "{single}"], "a single server's sandboxes"),
        (["--state", "{member}"], "another server is using"),
    ],
)
def test_a_member_that_does_not_fit_is_told_why(fleet, tmp_path, flags, words):
    (tmp_path / "single").mkdir()
    (tmp_path / "single/catalog.sqlite").touch()
    names = {
        "etcd": fleet.etcd_url,
        "s3": fleet.s3_url,
        "s3_server": fleet.site.s3.url,
        "single": tmp_path / "single",
        "member": fleet.members[0].state,
    }
    given = {"--state": tmp_path / "new", "--etcd": fleet.etcd_url, "--s3": fleet.s3_url, "--memory": "128"}
    given |= {"--listen": "127.0.0.1:0", "--spare-machines": "0", flags[0]: flags[1].format(**names)}
    command = [*fleet.members[0].launcher, PROGRAM, "serve", *(word for pair in given.items() for word in pair)]
    environment = {**os.environ, **fleet.site.s3.environment}
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=PATIENCE_S, check=False)
    assert (result.returncode, words in result.stderr) == (1, True), result.stderr
