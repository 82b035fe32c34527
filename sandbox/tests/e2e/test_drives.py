"""Data disks: images and empty room, through every operation on a sandbox."""

import json
import random
import uuid

import pytest
from e2b import Sandbox, SandboxException, SandboxQuery
from harness import output
from image_building import copy_image, entry, folder, running_registry, symlink, write_layout

BULK_BYTES = 8 << 20


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    files = [
        folder("set"),
        entry("set/words", b"alpha"),
        entry("bulk", random.Random(1).randbytes(BULK_BYTES)),
        symlink("latest", "/set"),
    ]
    return {"image": str(write_layout(tmp_path_factory.mktemp("corpus") / "layout", [files]))}


def with_drives(*drives):
    return {"tercet.drives": json.dumps(drives)}


def all_kinds(corpus):
    return with_drives(
        {"mountPath": "/scratch/my copy", "source": corpus, "subPath": "latest", "readOnly": False, "diskSizeMB": 16},
        {"driveID": "corpus", "source": corpus},
        {"mountPath": "/scratch", "diskSizeMB": 32},
    )


def write(sandbox, word):
    output(sandbox, f"echo {word} > /scratch/note; echo {word} > '/scratch/my copy/words'", user="root")


def words(sandbox):
    return output(sandbox, "cat /scratch/note '/scratch/my copy/words' /mnt/corpus/set/words").split()


def test_a_drive_over_tmp_is_for_all_users(server):
    with server.create(metadata=with_drives({"mountPath": "/tmp", "diskSizeMB": 16})) as sandbox:
        assert output(sandbox, "stat -c %a /tmp") == "1777"


def test_an_image_is_read_only_and_an_empty_drive_has_its_own_room(server, corpus):
    with server.create(metadata=all_kinds(corpus)) as sandbox:
        assert sandbox.files.read("/scratch/my copy/words") == "alpha"
        assert output(sandbox, "ls -A /scratch") == "my copy"
        assert "Read-only" in output(sandbox, "touch /mnt/corpus/new 2>&1 || true", user="root")
        assert "No space" in output(sandbox, "head -c 40M /dev/zero 2>&1 >/scratch/full || true")
        assert 16 << 20 < sandbox.files.get_info("/scratch/full").size < 32 << 20
        assert output(sandbox, "echo fine > elsewhere && cat elsewhere") == "fine"


def test_drives_go_with_forks_snapshots_and_pauses(server, corpus):
    with server.create(metadata=all_kinds(corpus)) as original:
        write(original, "one")
        snapshot = original.create_snapshot().snapshot_id
        with original.fork(count=1)[0] as fork:
            write(fork, "two")
            fork.pause()
            assert words(server.connect(fork.sandbox_id)) == ["two", "two", "alpha"]
        assert words(original) == ["one", "one", "alpha"]
    with pytest.raises(SandboxException, match="has a drive at '/scratch' already"):
        server.create(snapshot, metadata=with_drives({"mountPath": "/scratch", "diskSizeMB": 16}))
    with server.create(snapshot, metadata=with_drives({"driveID": "more", "diskSizeMB": 16})) as later:
        assert words(later) == ["one", "one", "alpha"]
        write(later, "three")
        later.files.write("/mnt/more/note", "four")
        later.pause(keep_memory=False)
        assert words(server.connect(later.sandbox_id)) == ["three", "three", "alpha"]
        assert later.files.read("/mnt/more/note") == "four"
    Sandbox.delete_snapshot(snapshot, **server.options)


@pytest.mark.long
def test_sandboxes_share_an_image_and_keep_their_drives_when_the_server_is_killed(start_server, corpus):
    own = start_server("--local-images")

    def stored_bytes():
        return sum(layer.stat().st_size for layer in (own.state / "layers").iterdir())

    sandbox, before = own.create(metadata=all_kinds(corpus)), stored_bytes()
    own.create(metadata=all_kinds(corpus))
    assert stored_bytes() == before
    write(sandbox, "one")
    output(sandbox, "sync; echo 3 > /proc/sys/vm/drop_caches", user="root")
    own.kill()
    own.start()
    assert words(sandbox) == ["one", "one", "alpha"]
    assert output(sandbox, "wc -c < <(cat /mnt/corpus/bulk)") == str(BULK_BYTES)


@pytest.mark.long
def test_a_registry_is_not_asked_again_for_each_sandbox(server, corpus, tmp_path):
    with running_registry(tmp_path) as registry:
        copy_image(corpus["image"], f"docker://{registry}/corpus:v1")
        drive = {"driveID": "corpus", "source": {"image": f"{registry}/corpus:v1"}}
        requests = []
        for _ in range(2):
            with server.create(metadata=with_drives(drive)) as sandbox:
                assert sandbox.files.read("/mnt/corpus/set/words") == "alpha"
            requests.append((tmp_path / "registry.log").read_text().count("GET /v2/corpus/manifests/"))
    assert requests[0] == requests[1] > 0


def test_a_drive_that_cannot_be_mounted_leaves_no_sandbox(server, corpus):
    mark = {"test": uuid.uuid4().hex}
    for drive, reason in (
        ({"driveID": "a", "source": corpus, "subPath": "missing"}, "folder '/missing'"),
        ({"mountPath": "/etc/passwd", "diskSizeMB": 16}, "/etc/passwd"),
        ({"driveID": "a", "source": {"image": corpus["image"] + "-missing"}}, "layout-missing"),
    ):
        with pytest.raises(SandboxException, match=reason):
            server.create(metadata=mark | with_drives(drive))
    assert not Sandbox.list(SandboxQuery(metadata=mark), **server.options).next_items()


@pytest.mark.long
def test_the_command_attaches_drives_and_sets_rules(server, corpus):
    flags = ["--drive", f"path=/data,image={corpus['image']},subpath=set,size=16", "--allow-out", "a.test"]
    made = server.cli("create", "--no-outbound", *flags, "base")
    with server.connect(made.stdout.strip()) as sandbox:
        assert output(sandbox, "touch /data/new; ls /data").split() == ["new", "words"]
        assert sandbox.get_info().network["allow_out"] == ["a.test"]
    assert "not size=1G" in server.cli("create", "--drive", "path=/data,size=1G").stderr
