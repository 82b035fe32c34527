"""What a member fetches from real SeaweedFS, what it keeps, and what its guests do while S3 is away."""

import contextlib
import hashlib
import io
import mmap
import os
import random
import shutil
import signal
import tarfile
from pathlib import Path

import pytest
from fleet import Fleet
from harness import background, eventually, output
from image_building import busybox_entries, entry, write_layout

MIB = 1 << 20
CACHE_MIB = 16
RECEIVED = 's3_bytes_total{direction="received"}'
FILES = {f"/data/{number}": random.Random(number).randbytes(4 * MIB) for number in range(12)}
MARK = "this-is-the-image"
WAITING = "a guest's disk waits"


def publish(fleet, layout, *flags):
    """Makes the template "task" on a member that then leaves. Returns the name and size of its image's layer."""
    cache = layout.with_name("cache")
    cache.mkdir()
    for shared in Path(os.environ["TERCET_CACHE"]).glob("k*"):  # the kernel, and not the images
        (cache / shared.name).symlink_to(shared)
    builder = fleet.join("--local-images", environment={"TERCET_CACHE": str(cache)})
    pulled = builder.cli("pull", layout, "--name", "task", *flags, timeout=3000)
    assert pulled.returncode == 0, pulled.stderr
    (image,) = (layer for layer in (builder.state / "layers").iterdir() if is_image(layer))
    found = image.name, image.stat().st_size
    builder.close()
    shutil.rmtree(cache)
    shutil.rmtree(layout)
    return found


def is_image(layer):
    """The kernel's modules are EROFS too."""
    with layer.open("rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as data:
        return data[1024:1028] == b"\xe2\xe1\xf5\xe0" and data.find(MARK.encode()) > 0


def cached(member, name):
    return (member.state / "layers" / name).stat().st_blocks * 512


def sums(paths):
    return "\n".join(f"{hashlib.md5(FILES[path]).hexdigest()}  {path}" for path in paths)


@pytest.fixture(scope="module")
def published(site, tmp_path_factory):
    fleet = Fleet(site)
    try:
        files = [*busybox_entries("sh", "md5sum", "cat"), *(entry(path[1:], data) for path, data in FILES.items())]
        layout = write_layout(tmp_path_factory.mktemp("small") / "layout", [files, [entry(MARK)]], Env=["PATH=/bin"])
        yield fleet, *publish(fleet, layout, "--memory", 128)
    finally:
        fleet.close()


@pytest.fixture
def cold(published):
    """A member that has never seen the image."""
    member = published[0].join("--cache-size", CACHE_MIB)
    yield member
    for sandbox_id in published[0].stored("sandboxes/"):
        member.request("DELETE", f"/sandboxes/{sandbox_id}")
    member.close()


@contextlib.contextmanager
def s3_away(s3, how):
    s3.stop() if how == "killed" else s3.process.send_signal(signal.SIGSTOP)
    try:
        yield
    finally:
        s3.start() if how == "killed" else s3.process.send_signal(signal.SIGCONT)


def test_the_bucket_and_the_cache_keep_their_properties(site):
    site.run_native_tests("snapshot/tercet_sandbox_storage_test", "RealBucket.*:LayerCaches.*")


def test_an_image_is_fetched_as_it_is_read_and_evicted_past_the_bound(published, cold):
    _, image, image_bytes = published
    sandbox = cold.create_here("task")
    assert output(sandbox, "echo first") == "first"
    assert cached(cold, image) < image_bytes / 10

    before = cold.counter(RECEIVED)
    assert output(sandbox, "md5sum " + " ".join(FILES)) == sums(FILES)
    assert image_bytes * 0.9 < cold.counter(RECEIVED) - before < image_bytes * 1.5
    assert cached(cold, image) <= CACHE_MIB * MIB
    assert cold.counter("cache_evictions_total") > 0
    assert cold.counter('cache_blocks_total{result="miss"}') > 0

    sandbox.files.write("/note", "kept")
    sandbox.pause()
    eventually(lambda: cold.counter("layer_bytes") <= CACHE_MIB * MIB)
    assert sum(cached(cold, layer.name) for layer in (cold.state / "layers").iterdir()) <= (CACHE_MIB + 1) * MIB
    assert output(sandbox.connect(), "cat /note; md5sum /data/3") == "kept" + sums(["/data/3"])


@pytest.mark.parametrize("how", ["killed", pytest.param("frozen", marks=pytest.mark.long)])
def test_a_guest_waits_for_s3_and_can_be_removed_meanwhile(site, cold, how):
    patient, removed = cold.create_here("task"), cold.create_here("task")
    for sandbox in patient, removed:
        output(sandbox, "md5sum /bin/busybox")
    with s3_away(site.s3, how):
        reading = background(patient, "md5sum /data/5")
        background(removed, "md5sum /data/7")
        eventually(lambda: cold.log().count(WAITING) >= 2)
        status, error = cold.request("POST", f"/sandboxes/{patient.sandbox_id}/pause")
        assert (status, "S3" in error["message"]) == (503, True)
        assert removed.kill()
        assert len(cold.vmms()) == 1
    assert reading.wait().stdout.strip() == sums(["/data/5"])


@pytest.mark.long
def test_a_waiting_guest_outlives_its_server(site, cold):
    sandbox = cold.create_here("task")
    output(sandbox, "md5sum /bin/busybox")
    vmms = cold.vmms()
    with s3_away(site.s3, "killed"):
        background(sandbox, "md5sum /data/5 > /sum")
        eventually(lambda: WAITING in cold.log())
        cold.kill()
    cold.start()
    assert eventually(lambda: output(cold.connect(sandbox.sandbox_id), "cat /sum")) == sums(["/data/5"])
    assert output(sandbox, "md5sum " + " ".join(FILES)) == sums(FILES)
    assert cold.vmms() == vmms


def debian_with_python():
    """The layer of `base`, from the cache."""
    for blob in Path(os.environ["TERCET_CACHE"], "images-v1/blobs/sha256").iterdir():
        with contextlib.suppress(tarfile.ReadError), tarfile.open(blob, "r:") as archive:
            if "./usr/bin/python3" in archive.getnames():
                return blob
    raise AssertionError("base is not in the cache")


@pytest.mark.long
def test_the_first_command_needs_under_a_tenth_of_a_2_gib_image(site, tmp_path):
    system, filling = debian_with_python(), tmp_path / "filling.tar"
    with tarfile.open(filling, "w") as archive:
        for number in range(-((system.stat().st_size - 2064 * MIB) // (8 * MIB))):
            header, data = entry(f"data/{number}", os.urandom(8 * MIB))
            archive.addfile(header, io.BytesIO(data))
    layout = write_layout(tmp_path / "layout", [system, filling, [entry(MARK)]], Env=["PATH=/usr/bin"])
    filling.unlink()
    with contextlib.closing(Fleet(site)) as fleet:
        image, image_bytes = publish(fleet, layout)
        assert 2048 * MIB <= image_bytes < 2100 * MIB
        member = fleet.join()
        with member.create_here("task") as sandbox:
            for command in "echo 42", "python3 -c 'print(6 * 7)'":
                assert output(sandbox, command) == "42"
                fetched, requests = member.counter(RECEIVED), member.counter("s3_requests_total")
                print(
                    f"{command}: {fetched / MIB:.1f} MiB, {fetched / image_bytes:.1%} of {image_bytes / MIB:.0f} MiB,",
                    f"in {requests:.0f} requests; {cached(member, image) / MIB:.1f} of image",
                )
                assert fetched < image_bytes / 10
