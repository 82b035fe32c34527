"""Fleets that differ from the usual one: full members, TLS, and an etcd of three that asks for credentials."""

import contextlib
import json
import os
import shutil
import subprocess
import sys

import pytest
from authority import Authority
from fleet import CHOSEN, Etcd, Fleet, small_image
from harness import PROGRAM, eventually, output

pytestmark = pytest.mark.long


@pytest.fixture
def fleet(site):
    with contextlib.closing(Fleet(site, "--local-images", "--memory", 128)) as own:
        yield own


def pull_base(member, folder):
    pulled = member.cli("pull", small_image(folder), "--name", "base")
    assert pulled.returncode == 0, pulled.stderr


def test_a_full_member_leaves_new_forked_and_resumed_sandboxes_to_another(fleet, tmp_path):
    roomy, tight = fleet.join(), fleet.join("--memory-budget", 128, "--admission-wait", 0)
    pull_base(roomy, tmp_path)
    paused = tight.create_here()
    paused.files.write("/note", "kept")
    paused.pause()
    original = tight.create_here()
    original.files.write("/note", "forked")
    fleet.await_whole()

    forks = original.fork(count=8)
    assert {output(fork, "cat /note /proc/sys/kernel/hostname") for fork in forks} == {
        f"forked{fork.sandbox_id}" for fork in forks
    }
    assert roomy in {fleet.owner(fork.sandbox_id) for fork in forks}

    def is_full():
        return tight.request("POST", "/sandboxes", {"templateID": "base"}, CHOSEN)[0] == 429

    eventually(is_full)
    assert tight.connect(paused.sandbox_id).files.read("/note") == "kept"
    assert fleet.owner(paused.sandbox_id) == roomy
    assert fleet.owner(tight.create().sandbox_id) == roomy


def test_what_is_removed_leaves_the_bucket(fleet, tmp_path):
    member = fleet.join("--collect-every", 1)
    pull_base(member, tmp_path)
    needed = {kind: fleet.objects(kind) for kind in ("layers", "manifests")}
    sandbox = member.create()
    for number in range(5):
        sandbox.files.write(f"/note{number}", str(number))
        sandbox.pause()
        sandbox.connect()
    eventually(lambda: len(fleet.objects("manifests")) == len(needed["manifests"]) + 1)
    member.stop()
    other = fleet.join("--collect-every", 1)
    assert output(other.connect(sandbox.sandbox_id), "cat /note*") == "01234"
    other.connect(sandbox.sandbox_id).kill()
    eventually(lambda: {kind: fleet.objects(kind) for kind in needed} == needed)


def test_a_backup_of_etcd_is_restored_and_the_key_is_changed(fleet, site, tmp_path):
    etcd = Etcd(tmp_path / "etcd", site.address).start()
    fleet.etcd_url = etcd.url

    def etcdctl(*words):
        return subprocess.check_output([Etcd.tool(), "--endpoints", etcd.url, *words], text=True)

    try:
        member = fleet.join()
        pull_base(member, tmp_path / "image")
        sandbox = member.create()
        for note in "backed up", "later":
            sandbox.connect().files.write("/note", note)
            sandbox.pause()
            if note == "backed up":
                etcdctl("snapshot", "save", tmp_path / "backup")
        member.stop()
        etcd.stop()
        shutil.rmtree(etcd.folder / "data")
        peers = [f"--initial-cluster=etcd={etcd.peer_url}", f"--initial-advertise-peer-urls={etcd.peer_url}"]
        etcdctl("snapshot", "restore", tmp_path / "backup", "--name=etcd", "--data-dir", etcd.folder / "data", *peers)
        etcd.start()
        charter = json.loads(etcdctl("get", "--print-value-only", "/tercet/charter")) | {"api_key": "e2b_" + "5" * 40}
        etcdctl("put", "/tercet/charter", json.dumps(charter))

        assert member.start().key == charter["api_key"]
        assert member.connect(sandbox.sandbox_id).files.read("/note") == "backed up"
        fleet.close()
    finally:
        etcd.stop()


def test_members_speak_tls_to_each_other(fleet, tmp_path):
    """The one that is asked trusts no authority, and knows the other by its key alone."""
    chain, key = Authority(tmp_path).issue("member", "DNS:member.test")
    plain, secure = fleet.join(), fleet.join("--tls-cert", chain, "--tls-key", key)
    pull_base(plain, tmp_path / "image")
    assert plain.cli("drain", plain.id).returncode == 0
    sandbox = plain.create()
    assert fleet.owner(sandbox.sandbox_id) == secure
    data = os.urandom(2 << 20)
    sandbox.files.write("data", data)
    assert sandbox.files.read("data", format="bytes") == data
    assert {each["url"][:5] for each in plain.request("GET", "/tercet/members")[1]} == {"http:", "https"}


def test_an_etcd_of_three_with_tls_and_a_password_loses_each_server_in_turn(fleet, site, tmp_path):
    authority = Authority(tmp_path)
    chain, key = authority.issue("etcd", f"IP:{site.address}")
    flags = ["--cert-file", chain, "--key-file", key]
    servers = [Etcd(tmp_path / f"etcd{number}", site.address, *flags, scheme="https") for number in range(3)]
    fleet.etcd_url = ",".join(server.url for server in servers)
    trust = {"ETCDCTL_CACERT": str(authority.root)}

    def etcdctl(*words, endpoints=fleet.etcd_url):
        command = [Etcd.tool(), "--endpoints", endpoints, *words]
        return subprocess.run(command, env={**os.environ, **trust}, capture_output=True, check=False).returncode == 0

    try:
        for server in servers:
            server.launch(servers)
        eventually(lambda: etcdctl("user", "add", "root:secret"))
        assert etcdctl("auth", "enable")
        with pytest.raises(AssertionError, match="invalid user ID or password"):
            fleet.join(environment={**trust, "ETCDCTL_USER": "root:wrong"})
        member = fleet.join("--lease", 15, environment={**trust, "ETCDCTL_USER": "root:secret"})
        pull_base(member, tmp_path / "image")
        sandbox = member.create()
        for server in servers:
            server.stop()
            eventually(lambda: member.request("POST", f"/sandboxes/{sandbox.sandbox_id}/snapshots")[0] == 201)
            server.launch(servers)
            eventually(lambda server=server: etcdctl("--user", "root:secret", "get", "any", endpoints=server.url))
        assert member.request("GET", f"/sandboxes/{sandbox.sandbox_id}")[1]["crashes"] == 0
        fleet.close()
    finally:
        for server in servers:
            server.stop()


def test_the_benchmark_counts_what_operations_ask_of_etcd_and_s3(fleet, site, tmp_path):
    command = [sys.executable, "-m", "tercet", "bench", "fleet", "--etcd", fleet.etcd_url, "--s3", fleet.s3_url]
    environment = {**os.environ, **site.s3.environment, "PATH": f"{PROGRAM.parent}:{os.environ['PATH']}"}
    printed = subprocess.check_output([*command, "--sandboxes", "3", "--json"], env={**environment, "TMPDIR": tmp_path})
    rows = json.loads(printed)["rows"]
    assert (rows["a command"]["S3 requests"], rows["kill"]["S3 requests"]) == (0, 0)
    assert rows["pause after it"]["S3 KiB sent"] > 100
    assert fleet.stored("sandboxes/") == {}
    assert not list(tmp_path.iterdir())
