"""Images as a real guest's kernel sees them, and what root may do in that guest."""

import json
import random
import stat
import struct
import tarfile
import zlib

import pytest
from e2b import CommandExitException, SandboxException
from harness import output
from image_building import (
    MODIFIED,
    busybox_entries,
    copy_image,
    entry,
    folder,
    hard_link,
    host_program,
    inspector_entries,
    running_registry,
    symlink,
    tar,
    write_layout,
)

CAP_NET_RAW = struct.pack("<5I", 0x02000001, 1 << 13, 0, 0, 0)
# The owner, user 1234, the group, the mask and others.
ACL = struct.pack("<I", 2) + b"".join(
    struct.pack("<HHi", *rule) for rule in [(1, 6, -1), (2, 4, 1234), (4, 0, -1), (16, 4, -1), (32, 0, -1)]
)
TYPES = {
    tarfile.REGTYPE: stat.S_IFREG,
    tarfile.DIRTYPE: stat.S_IFDIR,
    tarfile.SYMTYPE: stat.S_IFLNK,
    tarfile.CHRTYPE: stat.S_IFCHR,
    tarfile.BLKTYPE: stat.S_IFBLK,
    tarfile.FIFOTYPE: stat.S_IFIFO,
}


def varied_files():
    """Each is unusual in some way, and all must reach the guest as they are."""
    chance = random.Random(1)
    entries = [
        folder("varied", mode=0o1777, xattrs={"user.on-folder": b"1"}),
        entry("varied/ping", b"x", mode=0o6711, uid=4_000_000_000, gid=70_000),
        entry("varied/capable", b"x", xattrs={"security.capability": CAP_NET_RAW, "trusted.a": b"\xff\0\n"}),
        entry("varied/shared", b"x", mode=0o640, xattrs={"system.posix_acl_access": ACL}),
        entry("varied/holes", bytes(2 << 20) + b"middle" + bytes(2 << 20), xattrs={"user.a": b"b"}),
        entry("varied/disk", kind=tarfile.BLKTYPE, devmajor=259, devminor=70_000),
        entry("varied/null", kind=tarfile.CHRTYPE, devmajor=1, devminor=3),
        entry("varied/pipe", kind=tarfile.FIFOTYPE, mtime=5_000_000_000),
        entry("varied/caf\u00e9 e\u0301", b"x"),
        symlink("varied/short", "ping"),
        symlink("varied/long", "x" * 4095),
    ]
    for number in range(150):
        name = chance.choice("!-az\u00e9") * chance.randrange(1, 120) + str(number)
        size = chance.choice([0, 4032, 4096, 8192]) + chance.choice([0, 0, 1, chance.randrange(4096)])
        xattrs = {"user.padding": chance.randbytes(chance.randrange(5000))} if number % 5 == 0 else None
        entries.append(entry(f"varied/{name}", chance.randbytes(size), xattrs=xattrs))
    return entries


LOWER = [
    entry("layered/deleted", b"old"),
    entry("layered/replaced", b"old"),
    entry("layered/opaque/old"),
    entry("layered/now-a-file/old"),
    entry("layered/real/old"),
    symlink("layered/link", "../../../layered/real"),
]
MIDDLE = [
    hard_link("layered/twin", "layered/replaced"),
    hard_link("layered/triplet", "layered/replaced"),
    hard_link("layered/survivor", "layered/deleted"),
]
UPPER = [
    entry("layered/.wh.deleted"),
    entry("layered/replaced", b"new"),
    entry("layered/opaque/new"),
    entry("layered/opaque/.wh..wh..opq"),
    entry("layered/now-a-file"),
    entry("layered/link/new"),
]


@pytest.fixture(scope="module")
def inspector(tmp_path_factory):
    return inspector_entries(tmp_path_factory.mktemp("inspector"))


@pytest.fixture(scope="module")
def registry(tmp_path_factory):
    with running_registry(tmp_path_factory.mktemp("registry")) as address:
        yield address


@pytest.fixture(scope="module")
def musl_image(registry, inspector, tmp_path_factory):
    system = [
        *inspector,
        *busybox_entries("sh", "id", "cat"),
        entry("etc/passwd", b"root:x:0:0::/root:/bin/sh\napp:x:1234:1235::/srv:/bin/sh\n"),
        entry("etc/group", b"root:x:0:\napp:x:1235:\n"),
        folder("srv/work", uid=1234),
    ]
    layers = [system + LOWER, varied_files() + MIDDLE, UPPER]
    settings = {"Env": ["PATH=/bin", "GREETING=a=b c"], "User": "app", "WorkingDir": "/srv/work"}
    name = f"{registry}/tasks/musl:v1"
    copy_image(write_layout(tmp_path_factory.mktemp("musl"), layers, **settings), f"docker://{name}")
    return name


@pytest.fixture(scope="module")
def musl_sandbox(server, musl_image):
    created = server.create(musl_image)
    yield created
    created.kill()


def by_path(listing):
    return {found.pop("path"): found for found in map(json.loads, listing.splitlines())}


def test_a_template_name_may_be_a_musl_image_with_its_own_settings(musl_sandbox):
    assert output(musl_sandbox, 'id -u; id -g; pwd; echo "$GREETING"').split("\n") == [
        "1234",
        "1235",
        "/srv/work",
        "a=b c",
    ]
    assert output(musl_sandbox, "cat /varied/shared") == "x"  # only its ACL allows this


def test_every_kind_of_file_reaches_the_guest_unchanged(musl_sandbox):
    found = by_path(output(musl_sandbox, "inspect /varied", user="root"))
    for header, data in varied_files():
        xattrs = {
            name.removeprefix("SCHILY.xattr."): value.encode(errors="surrogateescape").hex()
            for name, value in header.pax_headers.items()
        }
        seen = found.pop(f"/{header.name}")
        assert seen == {
            "mode": TYPES[header.type] | header.mode,
            "owner": [header.uid, header.gid],
            "links": 2 if header.isdir() else 1,
            "inode": seen["inode"],
            "modified": header.mtime,
            "adler": zlib.adler32(data),
            "device": [header.devmajor, header.devminor],
            "target": header.linkname,
            "xattrs": xattrs,
        }, header.name
    assert not found


def test_whiteouts_opaque_folders_and_hard_links_across_layers(musl_sandbox):
    listing = by_path(output(musl_sandbox, "inspect /layered"))
    found = {path.removeprefix("/layered/"): seen for path, seen in listing.items() if path != "/layered"}
    remaining = "link now-a-file opaque opaque/new real real/new real/old replaced survivor triplet twin"
    assert " ".join(sorted(found)) == remaining
    assert found["twin"] == found["triplet"]
    assert [found[name]["links"] for name in ("twin", "replaced", "survivor")] == [2, 1, 1]
    assert found["survivor"]["modified"] == MODIFIED
    assert output(musl_sandbox, "cd /layered; cat twin replaced survivor") == "oldnewold"


def test_a_metadata_key_may_name_the_image(server, musl_image):
    with server.create(metadata={"image": musl_image}) as created:
        assert output(created, "echo $GREETING") == "a=b c"


def test_an_unknown_image_is_an_error_and_never_base(server, registry):
    unknown = f"{registry}/tasks/missing:v1"
    with pytest.raises(SandboxException, match=f"no image .*{unknown}"):
        server.create(unknown)
    with pytest.raises(SandboxException, match=f"no image .*{unknown}"):
        server.create(metadata={"image": unknown})
    with pytest.raises(SandboxException, match="neither a template nor an image"):
        server.create("No Such Template")


def test_a_saved_image_without_a_shell_or_accounts(server, inspector, tmp_path):
    saved = tmp_path / "saved.tar"
    copy_image(write_layout(tmp_path / "layout", [inspector], User="65532"), f"docker-archive:{saved}:bare:v1")
    with server.create(str(saved)) as created:
        created.files.write("/tmp/note", "text")
        result = server.cli("exec", created.sandbox_id, "--", "inspect", "/tmp/note")
        assert result.returncode == 0, result.stderr
        note = by_path(result.stdout)["/tmp/note"]
        assert (note["adler"], note["owner"][0]) == (zlib.adler32(b"text"), 65532)
        with pytest.raises((SandboxException, CommandExitException), match="no shell"):
            created.commands.run("true")


def test_base_has_its_user_and_tools_and_nothing_of_the_host(sandbox):
    assert output(sandbox, "id -un; id -u; pwd; sudo id -u").split() == ["user", "1000", "/home/user", "0"]
    sandbox.commands.run("hash python python3 pip git curl ps ip && test -s /etc/ssl/certs/ca-certificates.crt")
    sandbox.commands.run("cmp /etc/apt/sources.list /usr/share/doc/apt/examples/sources.list")
    assert output(sandbox, "grep -rs Acquire:: /etc/apt/apt.conf.d; ls /etc/apt/sources.list.d") == ""
    # Python would compile its library again in each sandbox if a file's time had changed on the way.
    assert output(sandbox, "python -BSv -c 'import keyword' 2>&1 | grep -c 'keyword.*pyc matches'") == "1"


def test_root_mounts_a_loop_disk(sandbox):
    script = """set -e
        truncate -s 8M /disk; mkfs.ext4 -q /disk; mount -o loop /disk /mnt
        echo kept > /mnt/file; findmnt -no SOURCE /mnt; umount /mnt
        debugfs -R 'cat file' /disk"""
    assert output(sandbox, script, user="root").split() == ["/dev/loop0", "kept"]


def test_root_runs_a_container_with_runc(sandbox):
    runc = host_program("runc", "runc").read_bytes()
    sandbox.files.write("/runc", runc, user="root")
    sandbox.files.write("/bundle/rootfs.tar", tar(busybox_entries("sh", "hostname", "ls")), user="root")
    script = """set -e
        cd /bundle; mkdir rootfs; tar -C rootfs -xf rootfs.tar; chmod +x /runc
        /runc spec
        sed -i '/"terminal"/s/true/false/; s|"sh"|"sh", "-c", "echo $$; hostname; ls /sys/class/net"|' config.json
        /runc run inner"""
    assert output(sandbox, script, user="root", timeout=120).split() == ["1", "runc", "lo"]
