"""One member, whose transactions are lost, come late, or find a damaged record."""

import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor, wait

import pytest
from etcd_relay import EtcdRelay
from fleet import Fleet, small_image
from harness import PATIENCE_S, eventually, output


@pytest.fixture(scope="module")
def relay(site):
    with contextlib.closing(EtcdRelay(site.etcd.url, site.address)) as shared:
        yield shared


@pytest.fixture(scope="module")
def fleet(site, relay, tmp_path_factory):
    with contextlib.closing(Fleet(site, "--local-images", "--memory", 128)) as shared:
        shared.etcd_url = f"{relay.url}/{shared.name}"
        pulled = shared.join("--lease", 15).cli("pull", small_image(tmp_path_factory.mktemp("image")), "--name", "base")
        assert pulled.returncode == 0, pulled.stderr
        yield shared


@pytest.fixture
def member(fleet):
    fleet.await_whole()
    return fleet.members[0]


def key_of(fleet, sandbox):
    return fleet.key(f"sandboxes/{sandbox.sandbox_id}")


def is_paused_in_etcd(fleet, sandbox):
    return '"phase":"paused"' in fleet.stored("sandboxes/")[sandbox.sandbox_id]


def test_a_commit_whose_answer_was_lost_is_put_right(fleet, relay, member):
    with member.create() as sandbox:
        sandbox.pause()
        with relay.catching(key_of(fleet, sandbox)) as caught:
            assert member.request("POST", f"/sandboxes/{sandbox.sandbox_id}/connect", {"timeout": 600})[0] == 503
            caught[0]()
            assert not is_paused_in_etcd(fleet, sandbox)
        eventually(lambda: is_paused_in_etcd(fleet, sandbox))


def test_a_commit_that_comes_after_the_next_changes_nothing(fleet, relay, member):
    with member.create() as sandbox:
        with relay.catching(key_of(fleet, sandbox)) as caught:
            assert member.request("POST", f"/sandboxes/{sandbox.sandbox_id}/pause")[0] == 503
        sandbox.set_timeout(700)
        assert not caught[0]().json().get("succeeded")
        assert not is_paused_in_etcd(fleet, sandbox)
        assert output(sandbox, "echo runs") == "runs"


def test_a_kill_that_has_failed_leaves_a_working_sandbox_or_is_finished_later(fleet, relay, member):
    sandbox = member.create()
    path = f"/sandboxes/{sandbox.sandbox_id}"
    released = threading.Event()
    with relay.catching(key_of(fleet, sandbox)):
        assert member.request("DELETE", path)[0] == 503
    assert output(sandbox, "echo runs") == "runs"

    # A kill cuts the link to the guest at once, if another request has the sandbox.
    holding = relay.catching(key_of(fleet, sandbox), lambda: released.wait(PATIENCE_S))
    with holding as caught, ThreadPoolExecutor() as pool:
        pool.submit(member.request, "POST", f"{path}/timeout", {"timeout": 700})
        eventually(lambda: caught)
        killed = pool.submit(member.request, "DELETE", path)
        wait([killed], 1)
        released.set()
        assert killed.result()[0] == 503
    eventually(
        lambda: (
            member.request("GET", path)[0] == 404
            or member.cli("exec", sandbox.sandbox_id, "--", "sleep", 0).returncode == 0
        )
    )
    sandbox.kill()
    assert fleet.stored("sandboxes/") == fleet.stored("wards/") == {}


def test_a_join_that_comes_late_does_not_take_the_place_of_the_next(fleet, relay, member):
    key = fleet.key(f"members/{member.id}/lease")

    def lease():
        return fleet.site.etcd.call("kv/range", key=key).get("kvs", [{}])[0].get("lease")

    with relay.catching(key) as caught:
        fleet.site.etcd.call("lease/revoke", ID=lease())
        eventually(lambda: caught)
    renewed = eventually(lease)
    assert not caught[0]().json().get("succeeded")
    assert lease() == renewed


def test_a_damaged_record_harms_only_its_sandbox(fleet, member):
    whole, damaged = member.create(), member.create()
    whole.files.write("note", "kept")
    member.kill()
    stored = fleet.stored("sandboxes/")[damaged.sandbox_id]
    fleet.site.etcd.call("kv/put", key=key_of(fleet, damaged), value=stored[:-20].encode())
    member.start()
    assert whole.files.read("note") == "kept"
    assert [each["sandboxID"] for each in member.request("GET", "/v2/sandboxes")[1]] == [whole.sandbox_id]
    status, error = member.request("GET", f"/sandboxes/{damaged.sandbox_id}")
    assert (status, f"{damaged.sandbox_id} is damaged" in error["message"]) == (500, True), error
    assert damaged.kill()
    assert whole.kill()
    assert fleet.stored("sandboxes/") == fleet.stored("wards/") == {}
    assert not member.vmms()
