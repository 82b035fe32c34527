"""Files and watchers, through the SDK and through the route that it uses."""

import gzip
import hashlib
import io
import random
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
from e2b import (
    AuthenticationException,
    FileNotFoundException,
    FileType,
    InvalidArgumentException,
    NotEnoughSpaceException,
    SandboxException,
)
from harness import eventually, output

NOISE = random.Random(1).randbytes(3_000_001)


@pytest.fixture(scope="module")
def box(server):
    with server.create() as created:
        yield created


@pytest.fixture(scope="module")
def client(server, box):
    token = box.connection_config.sandbox_headers["X-Access-Token"]
    headers = {"E2b-Sandbox-Id": box.sandbox_id, "X-Access-Token": token}
    with httpx.Client(base_url=server.url, headers=headers, timeout=60) as opened:
        yield opened


def sh(sandbox, command, **options):
    return output(sandbox, command, shell=["/bin/sh", "-c"], **options)


def changes_until(watcher, last):
    seen = []
    eventually(lambda: seen.extend((each.type.value, each.name) for each in watcher.get_new_events()) or last in seen)
    return seen


@pytest.mark.parametrize("options", [{}, {"use_octet_stream": True}, {"gzip": True}])
@pytest.mark.parametrize("size", [0, 65_536, len(NOISE)])
def test_a_file_goes_there_and_back(box, options, size):
    box.files.write("there/and back", NOISE[:size], **options)
    assert box.files.read("~/there/and back", "bytes", gzip="gzip" in options) == NOISE[:size]


def test_transfers_live_through_a_pause(sandbox):
    def pieces():
        yield NOISE
        eventually(lambda: sandbox.files.exists("large"))  # the SDK asks for more before the request has arrived
        sandbox.pause()
        sandbox.connect()
        yield NOISE

    sandbox.files.write("large", pieces())
    assert (
        sh(sandbox, "md5sum < large; cat large large large large > larger")[:32] == hashlib.md5(NOISE * 2).hexdigest()
    )
    stream = sandbox.files.read("larger", "stream")
    first = next(stream)
    sandbox.pause()
    sandbox.connect()
    assert first + b"".join(stream) == NOISE * 8


def test_many_files_are_written_at_once(box):
    def write(group):
        box.files.write_files([{"path": f"many/{group}/é {n}", "data": io.BytesIO(b"x" * n)} for n in range(5)])

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(write, range(8)))
    listed = [(found.path, found.size) for found in box.files.list("many", 2) if found.type == FileType.FILE]
    assert listed == [(f"/home/user/many/{group}/é {n}", n) for group in range(8) for n in range(5)]
    assert len(box.files.list("many")) == 8


def test_the_user_owns_what_is_made_and_metadata_follows_a_move(box):
    box.files.write("/srv/new/file", "x", metadata={"Key": "value"})
    moved = box.files.rename("/srv/new/file", "/srv/other/file", user="root")
    assert (moved.owner, moved.permissions, moved.metadata) == ("user", "-rw-r--r--", {"key": "value"})
    assert [(found.name, found.owner) for found in box.files.list("/srv")] == [("new", "user"), ("other", "root")]
    assert box.files.write("/srv/other/file", "y").metadata is None
    assert box.files.get_info("/srv/other/file").metadata is None


def test_odd_names_links_and_times_do_not_break_a_listing(box):
    sh(box, r"""mkdir /dev/shm/odd; cd /dev/shm/odd; touch -d @99999999999999 "$(printf 'bad\377"\n.')" """)
    sh(box, "cd /dev/shm/odd; ln -s nowhere broken; ln -s . loop")
    listed = [(found.name, found.type, found.symlink_target) for found in box.files.list("/dev/shm/odd", 50)]
    assert listed == [
        ('bad\ufffd"\n.', FileType.FILE, None),
        ("broken", FileType.SYMLINK, "nowhere"),
        ("loop", FileType.DIR, "/dev/shm/odd"),
    ]
    box.files.remove("/dev/shm/odd/loop")
    assert len(box.files.list("/dev/shm/odd")) == 2


def test_the_images_folders_can_be_renamed_and_its_hard_links_stay_linked(box):
    assert sh(box, "echo joined >> /usr/bin/perlbug; tail -n 1 /usr/bin/perlthanks", user="root") == "joined"
    box.files.rename("/usr/share/misc", "/usr/share/moved")
    assert not box.files.exists("/usr/share/misc")


def test_what_cannot_be_done_says_why(box):
    sh(box, "mkfifo /tmp/pipe")
    for action, kind, words in [
        (lambda: box.files.read("missing"), FileNotFoundException, "/home/user/missing"),
        (lambda: box.files.read("/tmp"), InvalidArgumentException, "is a directory"),
        (lambda: box.files.read("/tmp/pipe"), InvalidArgumentException, "not a regular file"),
        (lambda: box.files.write("/tmp/pipe", "x"), SandboxException, "cannot open"),
        (lambda: box.files.write("/tmp", NOISE), InvalidArgumentException, "is a directory"),
        (lambda: box.files.write("/etc/passwd/x", "x"), InvalidArgumentException, "path is a file: /etc/passwd"),
        (lambda: box.files.write("x", "x", user="who"), AuthenticationException, "who"),
        (lambda: box.files.write("x", "x", metadata={"a": "b" * 5000}), InvalidArgumentException, "4096"),
        (lambda: box.files.list("/etc/passwd"), InvalidArgumentException, "not a directory"),
        (lambda: box.files.remove(""), InvalidArgumentException, "empty"),
        (lambda: box.files.rename("missing", "unmade/x"), FileNotFoundException, "missing"),
    ]:
        with pytest.raises(kind, match=words):
            action()
    assert not box.files.exists("unmade")


def test_a_full_disk_is_named(box):
    sh(box, "mkdir /small; mount -t tmpfs -o size=1m small /small", user="root")
    with pytest.raises(NotEnoughSpaceException, match="/small/file"):
        box.files.write("/small/file", NOISE)


def test_a_hung_file_system_stalls_only_its_own_calls(box):
    sh(box, "fsfreeze -f /var/lib/docker", user="root")
    with ThreadPoolExecutor() as pool:
        stalled = pool.submit(box.files.write, "/var/lib/docker/file", "x")
        eventually(lambda: "D" in sh(box, "cut -d' ' -f3 /proc/1/task/*/stat || true"))  # a thread may just end
        sh(box, "fsfreeze -u /var/lib/docker", user="root")
        assert stalled.result().name == "file"


def test_ranges_modes_and_files_of_unknown_size(box, client):
    where = {"path": "ranged"}
    raw = {"Content-Type": "application/octet-stream"}
    client.post("/files", params={**where, "mode": "750"}, content=NOISE, headers=raw).raise_for_status()
    cut = client.post(
        "/files", params=where, content=gzip.compress(b"x")[:8], headers={**raw, "Content-Encoding": "gzip"}
    )
    assert (cut.status_code, "gzip" in cut.json()["message"]) == (400, True)
    assert box.files.get_info("ranged").mode == 0o750
    for asked, expected in ("5-9", NOISE[5:10]), ("2900000-", NOISE[2_900_000:]), ("-3", NOISE[-3:]):
        reply = client.get("/files", params=where, headers={"Range": f"bytes={asked}"})
        assert (reply.status_code, reply.content) == (206, expected)
    assert client.get("/files", params=where, headers={"Range": "bytes=4000000-"}).status_code == 416
    assert box.files.read("/sys/class/net/lo/mtu") == "65536\n"


def test_a_client_that_leaves_frees_the_guest(box, client):
    sh(box, "truncate -s 4G sparse")
    with client.stream("GET", "/files", params={"path": "sparse"}) as reply:
        assert reply.headers["Content-Length"] == str(4 << 30)
    eventually(lambda: sh(box, "ls /proc/1/task") == "1")


def test_health_metrics_and_variables(box, client):
    assert client.get("/health").status_code == 204
    assert client.get("/envs").json()["E2B_SANDBOX_ID"] == box.sandbox_id
    metrics = client.get("/metrics").json()
    assert 0 < metrics["mem_used"] < metrics["mem_total"] <= 512 << 20
    assert client.post("/init").status_code == 404


def test_a_watcher_follows_new_and_moved_folders_through_a_pause(sandbox):
    sandbox.files.make_dir("watched")
    watcher = sandbox.files.watch_dir("watched", recursive=True)
    sh(sandbox, "mkdir -p watched/a/b/c; : > watched/a/b/c/file")
    sandbox.pause()
    sandbox.connect()
    created = {name for kind, name in changes_until(watcher, ("create", "a/b/c/file")) if kind == "create"}
    assert created == {"a", "a/b", "a/b/c", "a/b/c/file"}
    sandbox.files.rename("watched/a", "watched/z")
    sandbox.files.remove("watched/z/b/c/file")
    removal = ("remove", "z/b/c/file")
    assert changes_until(watcher, removal) == [("rename", "a"), ("create", "z"), removal]
    watcher.stop()


def test_a_streaming_watcher_reports_entries(box, client):
    box.files.make_dir("streamed")
    request = b'{"path": "streamed", "include_entry": true}'
    body = len(request).to_bytes(5, "big") + request
    headers = {"Content-Type": "application/connect+json"}
    with client.stream("POST", "/filesystem.Filesystem/WatchDir", content=body, headers=headers) as reply:
        pieces = reply.iter_bytes()
        assert b'"start"' in next(pieces)
        box.files.make_dir("streamed/new")
        assert b'"path":"/home/user/streamed/new"' in next(pieces)
    eventually(lambda: "inotify" not in sh(box, "ls -l /proc/1/fd || true", user="root"))
