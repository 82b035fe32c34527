"""Our side of Firecracker, against a stand-in for it: the choice, the requests, and what is left on the host."""

import contextlib
import json
import os
import re
import signal
import subprocess
from pathlib import Path

import jsonschema
import pytest
import yaml
from e2b import SandboxException
from harness import PATIENCE_S, PROGRAM, background, eventually, output
from hypervisor_support import SMALL_GUESTS, busybox_image, crashes, mark, marks, stand_in_server, vmms

SCHEMAS = [path for path in os.environ.get("TERCET_FIRECRACKER_SCHEMAS", "").split(os.pathsep) if path]
FIRECRACKER = (*SMALL_GUESTS, "--hypervisor", "firecracker")


def refusal(server):
    command = [PROGRAM, "serve", "--listen", "127.0.0.1:0", "--state", server.state, *server.flags]
    result = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE_S, check=False, **server.popen)
    assert result.returncode == 1
    return result.stderr


def live_through_everything(scratch, version):
    """Returns the requests that it took."""
    with contextlib.closing(stand_in_server(scratch, version, *FIRECRACKER).start()) as server:
        sandbox = server.create(f"oci:{busybox_image(scratch)}")
        mark(sandbox, "first")
        (fork,) = sandbox.fork()
        mark(sandbox, "second")
        assert str(scratch) not in Path("/proc/self/mountinfo").read_text()

        server.kill()
        server.flags = ["--hypervisor", "qemu"]
        assert "sandboxes still run with --hypervisor firecracker" in refusal(server)
        for settled in server.state.glob("machines/*/settled"):
            settled.unlink()  # as when the server dies between a snapshot and its commit
        server.flags = ["--hypervisor", "auto"]
        server.start()
        assert marks(fork) == ["first"] * 2
        sandbox.pause()
        assert marks(sandbox.connect()) == ["second"] * 2
        assert crashes(server, sandbox) == crashes(server, fork) == 0
    assert list((server.state / "machines").iterdir()) == []
    return [json.loads(line) for line in (scratch / "programs/log").read_text().splitlines()]


def test_a_sandbox_lives_through_a_fork_a_killed_server_and_a_pause(tmp_path):
    requests = live_through_everything(tmp_path, "1.16.1")
    kinds = [request["body"]["snapshot_type"] for request in requests if request["path"] == "/snapshot/create"]
    assert kinds == ["Diff", "Diff", "Full"]


@pytest.mark.parametrize(
    ("version", "flags", "message"),
    [
        ("1.16.1", ["--hypervisor", "auto"], r"hypervisor: firecracker 1.16.1 \(unverified"),
        ("1.11.0", ["--hypervisor", "auto"], r'hypervisor: qemu \(.* is version "1.11.0", .* from 1.12 to 1.16\)'),
        ("1.16.1", ["--hypervisor", "auto", "--network", "user"], r"hypervisor: qemu \(.* network mode namespaces\)"),
        ("1.16.1", [], r"\Aaccelerator: kvm"),
    ],
)
def test_firecracker_is_taken_only_when_asked_for_and_usable(tmp_path, version, flags, message):
    with contextlib.closing(stand_in_server(tmp_path, version, *flags).start()) as server:
        assert re.search(message, server.log())


def test_a_firecracker_that_cannot_be_used_is_refused_with_the_reason(tmp_path):
    server = stand_in_server(tmp_path, "1.17.0", *FIRECRACKER)
    assert 'is version "1.17.0"' in refusal(server)
    (tmp_path / "programs/firecracker").write_text("#!/bin/sh\necho Firecracker v1.15.1\n")
    (tmp_path / "programs/jailer").write_text("#!/bin/sh\necho Jailer v1.16.1\n")
    assert "the jailer is version 1.16.1, and Firecracker 1.15.1" in refusal(server)


def test_a_jailer_that_fails_is_quoted_and_leaves_nothing(tmp_path):
    server = stand_in_server(tmp_path, "1.16.1", *FIRECRACKER)
    (tmp_path / "programs/jailer").write_text(
        '#!/bin/sh\ntest "$1" = --version && echo Jailer v1.16.1 || echo no way\n'
    )
    with contextlib.closing(server.start()):
        status, reply = server.request("POST", "/sandboxes", {"templateID": f"oci:{busybox_image(tmp_path)}"})
        assert (status, reply["message"]) == (503, "cannot start Firecracker: it has ended (no way)")
        assert list((server.state / "machines").iterdir()) == []


def test_the_kernel_stops_a_vmm_whose_tether_is_let_go(tmp_path):
    with contextlib.closing(stand_in_server(tmp_path, "1.16.1", *FIRECRACKER, "--spare-machines", 1)) as server:
        server.state.mkdir()
        os.mkfifo(server.state / "tether")
        with (server.state / "tether").open("r+b", buffering=0):  # as a fleet's server and watchdog hold it
            server.start()
            (pid,) = eventually(lambda: vmms(server))
            assert "(stopped)" not in Path(f"/proc/{pid}/status").read_text()
        eventually(lambda: "(stopped)" in Path(f"/proc/{pid}/status").read_text())
        os.kill(int(pid), signal.SIGCONT)


@pytest.mark.long
def test_a_full_disk_holds_the_guest_and_loses_nothing(tmp_path):
    volume = tmp_path / "volume"
    volume.mkdir()
    server = stand_in_server(tmp_path, "1.16.1", *FIRECRACKER, state=volume / "state")
    server.log_path = tmp_path / "log"
    with contextlib.ExitStack() as stack:
        subprocess.run(["mount", "-t", "tmpfs", "-o", "size=400m", "none", volume], check=True)
        stack.callback(subprocess.run, ["umount", "--lazy", volume], check=True)
        stack.enter_context(contextlib.closing(server.start()))
        template = f"oci:{busybox_image(tmp_path)}"
        sandbox, doomed = server.create(template), server.create(template)
        mark(sandbox, "kept")
        output(sandbox, "head -c 20000000 /dev/urandom >/dev/shm/ballast")  # more than the server keeps in hand
        digest = output(sandbox, "md5sum </dev/shm/ballast")
        subprocess.run(["dd", "if=/dev/zero", f"of={volume}/filler", "bs=1M"], check=False, capture_output=True)

        with pytest.raises(SandboxException, match="server's disk is full"):
            sandbox.create_snapshot()
        write = "head -c 25000000 /dev/urandom | tee /big | md5sum >/sum; sync"
        writer = background(sandbox, write)
        background(doomed, write)
        eventually(lambda: server.log().count("its guest waits for room") == 2)
        assert doomed.kill()
        server.kill()
        server.start()
        (volume / "filler").unlink()
        assert sandbox.commands.connect(writer.pid, timeout=PATIENCE_S).wait().exit_code == 0
        sandbox.pause()
        assert marks(sandbox.connect()) == ["kept"] * 2
        assert output(sandbox, "md5sum </big; md5sum </dev/shm/ballast").split("\n") == [
            output(sandbox, "cat /sum"),
            digest,
        ]
        assert len(vmms(server)) == 1


class Schema:
    """Firecracker's OpenAPI file. Like the program, it allows no field that it does not name."""

    def __init__(self, path):
        document = yaml.safe_load(Path(path).read_text())
        self.version, self.paths, self.definitions = (
            document["info"]["version"],
            document["paths"],
            document["definitions"],
        )
        for definition in self.definitions.values():
            if "properties" in definition:
                definition["additionalProperties"] = False
        # An error in the files before 1.14: the program takes a list here, as the later ones say.
        if self.version.startswith(("1.12.", "1.13.")):
            self.definitions["CpuConfig"]["properties"]["cpuid_modifiers"]["type"] = "array"

    def check(self, method, path, body):
        routes = [route for name, route in self.paths.items() if re.fullmatch(re.sub(r"{\w+}", r"\\w+", name), path)]
        operations = [route[method.lower()] for route in routes if method.lower() in route]
        if not operations:
            raise jsonschema.ValidationError(f"there is no {method} {path}")
        bodies = [part["schema"] for part in operations[0].get("parameters", []) if part["in"] == "body"]
        schema = {"allOf": bodies or [{"type": "null"}], "definitions": self.definitions}
        jsonschema.Draft4Validator(schema).validate(body)


NO_SCHEMA = pytest.mark.skip(reason="TERCET_FIRECRACKER_SCHEMAS names no firecracker.yaml")


@pytest.fixture(params=SCHEMAS or [pytest.param(None, marks=NO_SCHEMA)])
def schema(request):
    return Schema(request.param)


def test_every_request_agrees_with_the_published_schema(schema, tmp_path):
    requests = live_through_everything(tmp_path, schema.version)
    for request in requests:
        schema.check(**request)
    source = (Path(__file__).parents[2] / "vm/firecracker/firecracker_api.cpp").read_text()
    in_source = set(re.findall(r'(?:put\(|request\("[A-Z]+", )"(/[^"]*)"', source))
    assert in_source - {"/balloon"} == {request["path"] for request in requests} - {"/balloon"}


@pytest.mark.parametrize(
    ("method", "path", "body"),
    [
        ("PUT", "/vm", {"state": "Paused"}),
        ("PATCH", "/vm", {"state": "paused"}),
        ("PUT", "/snapshot/create", {"snapshot_path": "/devices"}),
        ("PUT", "/vsock", {"guest_cid": 3, "uds_path": "/vsock", "port": 52}),
        ("PUT", "/machine-config", {"vcpu_count": 33, "mem_size_mib": 128}),
    ],
)
def test_the_schema_refuses_a_wrong_request(schema, method, path, body):
    with pytest.raises(jsonschema.ValidationError):
        schema.check(method, path, body)
