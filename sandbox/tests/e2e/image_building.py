"""Builds small images from the host's Debian packages, and serves them from a real registry."""

import contextlib
import gzip
import hashlib
import io
import json
import mmap
import shutil
import socket
import subprocess
import tarfile
from pathlib import Path

import pytest
from harness import eventually

MODIFIED = 1_700_000_000
MUSL_LOADER = "lib/ld-musl-x86_64.so.1"

# Prints what the kernel says of each file under a folder, as one line of JSON. It needs no shell.
INSPECTOR = r"""
#define _GNU_SOURCE
#include <ftw.h>
#include <stdio.h>
#include <string.h>
#include <sys/sysmacros.h>
#include <sys/xattr.h>
#include <unistd.h>

static int show(const char* path, const struct stat* s, int kind, struct FTW* where) {
  static unsigned char data[1 << 16];
  static char names[1 << 16];
  unsigned low = 1, high = 0;
  FILE* file = S_ISREG(s->st_mode) ? fopen(path, "r") : NULL;
  for (size_t count; file && (count = fread(data, 1, sizeof data, file));)
    for (size_t i = 0; i < count; ++i) low = (low + data[i]) % 65521, high = (high + low) % 65521;
  if (file) fclose(file);
  int length = readlink(path, names, sizeof names);
  printf("{\"path\":\"%s\",\"mode\":%u,\"owner\":[%u,%u],\"links\":%lu,\"inode\":%lu,\"modified\":%ld,\"adler\":%u,"
         "\"device\":[%u,%u],\"target\":\"%.*s\",\"xattrs\":{", path, s->st_mode, s->st_uid, s->st_gid, s->st_nlink,
         s->st_ino, s->st_mtime, high << 16 | low, major(s->st_rdev), minor(s->st_rdev),
         length < 0 ? 0 : length, names);
  length = llistxattr(path, names, sizeof names);
  for (char* name = names; name < names + length; name += strlen(name) + 1) {
    printf("%s\"%s\":\"", name == names ? "" : ",", name);
    for (int size = lgetxattr(path, name, data, sizeof data), i = 0; i < size; ++i) printf("%02x", data[i]);
    putchar('"');
  }
  puts("}}");
  return 0;
}

int main(int count, char** arguments) { return count != 2 || nftw(arguments[1], show, 16, FTW_PHYS) != 0; }
"""


def host_program(name, package):
    found = shutil.which(name) or shutil.which(name, path="/usr/sbin:/sbin")
    if not found:
        pytest.skip(f"{name} is not installed (Debian's {package})")
    return Path(found)


def entry(path, data=b"", *, kind=tarfile.REGTYPE, xattrs=None, **fields):
    """`fields` are those of tarfile.TarInfo."""
    header = tarfile.TarInfo(path)
    header.type, header.size, header.mtime = kind, len(data), MODIFIED
    header.mode = 0o777 if kind == tarfile.SYMTYPE else 0o755
    header.pax_headers = {
        f"SCHILY.xattr.{name}": value.decode(errors="surrogateescape") for name, value in (xattrs or {}).items()
    }
    for name, value in fields.items():
        setattr(header, name, value)
    return header, data


def folder(path, **fields):
    return entry(path, kind=tarfile.DIRTYPE, **fields)


def symlink(path, target):
    return entry(path, kind=tarfile.SYMTYPE, linkname=target)


def hard_link(path, target):
    return entry(path, kind=tarfile.LNKTYPE, linkname=target)


def tar(entries):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w", format=tarfile.PAX_FORMAT, encoding="utf-8") as archive:
        for header, data in entries:
            archive.addfile(header, io.BytesIO(data))
    return buffer.getvalue()


def inspector_entries(scratch):
    """/bin/inspect, and the musl that it is linked to."""
    program = scratch / "inspect"
    compiler = host_program("musl-gcc", "musl-tools")
    subprocess.run([compiler, "-O1", "-xc", "-", "-o", program], input=INSPECTOR, text=True, check=True)
    return [entry("bin/inspect", program.read_bytes()), entry(MUSL_LOADER, Path("/", MUSL_LOADER).read_bytes())]


def busybox_entries(*commands):
    program = host_program("busybox", "busybox-static").read_bytes()
    return [entry("bin/busybox", program), *(symlink(f"bin/{name}", "busybox") for name in commands)]


def write_layout(path, layers, **settings):
    """An OCI layout with one image. `layers` are lists of entries or tar files, and `settings` such as Env=[...]."""
    blobs = path / "blobs/sha256"
    blobs.mkdir(parents=True)

    def describe(kind, digest):
        size = (blobs / digest).stat().st_size
        return {"mediaType": f"application/vnd.oci.image.{kind}", "digest": f"sha256:{digest}", "size": size}

    def add(kind, content):
        data = content if isinstance(content, bytes) else json.dumps(content).encode()
        digest = hashlib.sha256(data).hexdigest()
        (blobs / digest).write_bytes(data)
        return describe(kind, digest)

    def add_layer(layer):
        """Its digest when unpacked, and its descriptor."""
        if not isinstance(layer, Path):
            data = tar(layer)
            return hashlib.sha256(data).hexdigest(), add("layer.v1.tar+gzip", gzip.compress(data, 1, mtime=0))
        with layer.open("rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as data:
            digest = hashlib.sha256(data).hexdigest()
        shutil.copy(layer, blobs / digest)
        return digest, describe("layer.v1.tar", digest)

    added = [add_layer(layer) for layer in layers]
    rootfs = {"type": "layers", "diff_ids": [f"sha256:{digest}" for digest, _ in added]}
    manifest = {
        "schemaVersion": 2,
        "config": add("config.v1+json", {"os": "linux", "architecture": "amd64", "config": settings, "rootfs": rootfs}),
        "layers": [descriptor for _, descriptor in added],
    }
    (path / "index.json").write_text(json.dumps({"schemaVersion": 2, "manifests": [add("manifest.v1+json", manifest)]}))
    (path / "oci-layout").write_text('{"imageLayoutVersion": "1.0.0"}')
    return path


def copy_image(layout, destination):
    options = ["--quiet", "--dest-tls-verify=false"]
    skopeo = host_program("skopeo", "skopeo")
    subprocess.run([skopeo, "--insecure-policy", "copy", *options, f"oci:{layout}", destination], check=True)


@contextlib.contextmanager
def running_registry(scratch):
    """Yields its HOST:PORT."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    settings = {"version": "0.1", "http": {"addr": address}, "storage": {"filesystem": {"rootdirectory": "storage"}}}
    (scratch / "registry.yml").write_text(json.dumps(settings))
    command = [host_program("docker-registry", "docker-registry"), "serve", "registry.yml"]
    log = scratch / "registry.log"
    with log.open("w") as sink, subprocess.Popen(command, cwd=scratch, stdout=sink, stderr=sink) as process:
        try:
            eventually(lambda: "listening on" in log.read_text())
            yield address
        finally:
            process.kill()
