"""The tercet-sandbox program, as a user at a shell meets it."""

import contextlib
import fcntl
import json
import os
import pty
import random
import select
import signal
import struct
import subprocess
import sys
import termios
from pathlib import Path

import pytest
from harness import PROGRAM, background, eventually, is_alive, output
from image_building import busybox_entries, entry, write_layout

RUN = [PROGRAM, "run", "--no-outbound"]


def succeed(server, *arguments, **options):
    result = server.cli(*arguments, **options)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout) if "--json" in arguments else result.stdout.strip()


@contextlib.contextmanager
def started(*command, variables=None, **options):
    options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, **options}
    with subprocess.Popen(command, env={**os.environ, **(variables or {})}, **options) as process:
        try:
            yield process
        finally:
            process.kill()


def children_of(process):
    tasks = Path(f"/proc/{process.pid}/task").iterdir()
    threads = {task.name for task in tasks}
    found = set()
    for status in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(OSError):
            if status.read_text().rpartition(")")[2].split()[1] in threads:
                found.add(int(status.parent.name))
    return found


@pytest.fixture(scope="module")
def image_without_a_shell(tmp_path_factory):
    entries = [*busybox_entries("cat", "sleep"), entry("greeting", b"hello\n")]
    return write_layout(tmp_path_factory.mktemp("image") / "layout", [entries])


def test_the_tercet_command_forwards_every_argument(server):
    command = [sys.executable, "-c", "from tercet.cli import main; main()", "sandbox", "ls", "--templates", "--json"]
    forwarded = subprocess.run(command, env={**os.environ, **server.variables}, capture_output=True, check=True)
    assert json.loads(forwarded.stdout) == json.loads(server.cli("ls", "--templates", "--json").stdout)


def test_run_needs_no_server_and_no_shell_and_builds_once(image_without_a_shell):
    def run(*command):
        arguments = [*RUN, "./layout", "--", *command]
        options = {"capture_output": True, "input": "and input", "text": True, "timeout": 300}
        return subprocess.run(arguments, cwd=image_without_a_shell.parent, check=False, **options)

    first = run("cat", "/greeting", "-")
    assert (first.returncode, first.stdout) == (0, "hello\nand input"), first.stderr
    second = run("no-such-program")
    assert second.returncode == 127
    assert "no-such-program" in second.stderr
    assert "booting" not in second.stderr


def test_runs_at_the_same_time_pass_on_ctrl_c_and_leave_nothing():
    command = [*RUN, "base", "--", "sh", "-c", "trap 'exit 7' INT; echo ready; while :; do sleep 0.1; done"]
    with started(*command) as interrupted, started(*command) as killed:
        assert interrupted.stdout.readline() == killed.stdout.readline() == b"ready\n"
        machines = children_of(interrupted) | children_of(killed)
        assert len(machines) >= 2
        interrupted.send_signal(signal.SIGINT)
        killed.kill()
        assert interrupted.wait(120) == 7
    eventually(lambda: not any(map(is_alive, machines)))


def test_exec_passes_arguments_bytes_and_status(server, sandbox):
    script = 'cat; printf "%s|" "$@" "$A" "$PWD" "$(id -un)" >&2; exit 3'
    words = ["--json", "a b", "", "[x,y]", "$HOME", "--"]
    data = random.Random(1).randbytes(600_000)
    flags = ["-e", "A=[1,2]=3", "-w", "/tmp", "-u", "root"]
    result = server.cli(
        "exec", *flags, sandbox.sandbox_id, "--", "sh", "-c", script, "sh", *words, input=data, text=False
    )
    assert result.stdout == data
    assert result.stderr.decode().split("|") == [*words, "[1,2]=3", "/tmp", "root", ""]
    assert result.returncode == 3

    result = server.cli("exec", "--json", sandbox.sandbox_id, "--", "sh", "-c", "echo out; kill -TERM $$", input="")
    assert json.loads(result.stdout) == {"exitCode": 143, "stdout": "out\n", "stderr": ""}


def test_exec_ends_with_its_reader_or_its_sandbox(server, sandbox):
    with started(PROGRAM, "exec", sandbox.sandbox_id, "yes", variables=server.variables) as process:
        process.stdout.readline()
        process.stdout.close()
        assert process.wait(120) == 128 + signal.SIGPIPE
    eventually(lambda: not sandbox.commands.list())
    command = [PROGRAM, "exec", sandbox.sandbox_id, "--", "sh", "-c", "echo ready; sleep 600"]
    with started(*command, variables=server.variables) as process:
        process.stdout.readline()
        sandbox.kill()
        assert process.wait(120) == 125


def test_shell_is_a_raw_terminal_that_follows_its_window(server, sandbox):
    ours, theirs = pty.openpty()
    modes = termios.tcgetattr(theirs)

    def resize(rows, columns):
        fcntl.ioctl(ours, termios.TIOCSWINSZ, struct.pack("4H", rows, columns, 0, 0))

    def expect(text, typed):
        os.write(ours, typed)
        seen = b""
        while text not in seen:
            assert select.select([ours], [], [], 60)[0], seen
            seen += os.read(ours, 4096)

    resize(30, 100)
    with started(
        PROGRAM, "shell", sandbox.sandbox_id, variables=server.variables, stdin=theirs, stdout=theirs
    ) as shell:
        expect(b"$ ", b"")
        expect(b"30 100", b"stty size\r")
        resize(40, 120)
        shell.send_signal(signal.SIGWINCH)
        expect(b"<40 120>", b'until [ "$(stty size)" != "30 100" ]; do :; done; echo "<$(stty size)>"\r')
        expect(b"=42", b"sh -c 'echo =$((6 * 7)); exec sleep 600'\r")
        eventually(lambda: output(sandbox, "pgrep -x sleep || true"))  # a shell can lose a signal as it execs
        expect(b"$ ", b"\x03")
        os.write(ours, b"exit 5\r")
        assert shell.wait(120) == 5
    assert termios.tcgetattr(theirs) == modes
    os.close(ours)
    os.close(theirs)


def test_cp_takes_a_folder_there_and_back(server, sandbox, tmp_path):
    def describe(root):
        return {
            path.relative_to(root): str(path.readlink())
            if path.is_symlink()
            else path.is_dir() or (path.read_bytes(), path.stat().st_mode & 0o100)
            for path in root.rglob("*")
        }

    source = tmp_path / "tree"
    (source / "deep/empty").mkdir(parents=True)
    (source / "deep/a b&c%20+é").write_bytes(random.Random(2).randbytes(1 << 20))
    (source / "nothing").touch()
    (source / "script").write_text("#!/bin/sh\necho ran\n")
    (source / "script").chmod(0o755)
    (source / "link").symlink_to("deep")
    (source / "dangling").symlink_to("../absent")

    assert succeed(server, "cp", "--json", source, f"{sandbox.sandbox_id}:")["files"] == 5
    assert output(sandbox, "tree/script") == "ran"
    succeed(server, "cp", f"{sandbox.sandbox_id}:tree", tmp_path / "back")
    assert describe(tmp_path / "back") == describe(source)
    succeed(server, "cp", f"{sandbox.sandbox_id}:tree/script", tmp_path)
    assert server.cli("cp", f"{sandbox.sandbox_id}:absent", tmp_path / "script").returncode == 1
    assert (tmp_path / "script").read_text().endswith("echo ran\n")


def test_cp_does_not_write_through_a_link_that_a_guest_left(server, sandbox, tmp_path):
    outside = tmp_path / "outside"
    outside.mkdir()
    output(sandbox, f"mkdir -p first second/way; ln -s {outside} first/way; touch second/way/planted")
    succeed(server, "cp", f"{sandbox.sandbox_id}:first", tmp_path / "copy")
    assert server.cli("cp", f"{sandbox.sandbox_id}:second/.", tmp_path / "copy").returncode == 1
    assert not list(outside.iterdir())


def test_a_sandboxs_life_from_the_command_line(server):
    one = succeed(server, "create", "-m", "owner=\x1b[2Jme", "-e", "A=1")
    assert succeed(server, "pause", one, "--json")["state"] == "paused"
    table = succeed(server, "ls")
    assert next(line for line in table.splitlines() if one in line).split()[:3] == [one, "paused", "base"]
    assert "\x1b" not in table
    assert succeed(server, "resume", "--json", one)["state"] == "running"
    forks = succeed(server, "fork", one, "-n", 2).split()
    assert (
        succeed(server, "exec", forks[1], "sh", "-c", 'echo $A "$@"', "sh", "ls", "--", "[a,b]", input="")
        == "1 ls -- [a,b]"
    )
    snapshot = succeed(server, "snapshot", one, "--name", f"of-{one}")
    assert snapshot in [item["snapshotID"] for item in succeed(server, "ls", "--snapshots", "--json")]

    result = server.cli("rm", "--json", one, "absent", *forks, f"of-{one}")
    assert (result.returncode, json.loads(result.stdout)) == (1, [one, *forks, f"of-{one}"])
    assert "absent" in json.loads(result.stderr)["error"]
    assert not {one, *forks} & {item["sandboxID"] for item in succeed(server, "ls", "--json")}


def test_pull_makes_a_template_of_a_chosen_size(server, image_without_a_shell):
    sizes = ["--cpus", 2, "--memory", 256, "--disk", 512]
    result = server.cli("pull", "./layout", "--name", "small", *sizes, cwd=image_without_a_shell.parent)
    assert "booting small" in result.stderr
    (listed,) = [item for item in succeed(server, "ls", "--templates", "--json") if item["names"] == ["small"]]
    assert [listed[key] for key in ("templateID", "cpuCount", "memoryMB", "diskSizeMB")] == [
        result.stdout.strip(),
        *sizes[1::2],
    ]
    one = succeed(server, "create", "small")
    assert succeed(server, "exec", one, "cat", "/sys/devices/system/cpu/online", input="") == "0-1"
    succeed(server, "rm", one, "small")


@pytest.mark.parametrize(
    ("arguments", "variables", "status", "words"),
    [
        (["ls"], {"E2B_API_URL": ""}, 1, "E2B_API_URL is not set"),
        (["ls"], {"E2B_API_URL": "http://127.0.0.1:1"}, 1, "cannot reach the server"),
        (["ls"], {"E2B_API_KEY": "e2b_00"}, 1, "API key"),
        (["pause", "absent"], {}, 1, "absent"),
        (["exec", "absent", "true"], {}, 125, "absent"),
        (["exec", "absent", "--typo", "true"], {}, 2, "--typo"),
        (["cp", "a", "b"], {}, 1, "ID:PATH"),
        (["pull", "/absent.tar"], {}, 1, "/absent.tar"),
        (["create", "-e", "NAME"], {}, 2, "NAME=VALUE"),
        (["fork", "id", "-n", "0"], {}, 2, "--count"),
        (["serve", "--listen", "3000", "--state", "unused"], {}, 1, "HOST:PORT"),
    ],
)
def test_a_mistake_is_explained(server, tmp_path, arguments, variables, status, words):
    variables = {**os.environ, **server.variables, **variables}
    result = subprocess.run(
        [PROGRAM, *arguments], env=variables, cwd=tmp_path, capture_output=True, text=True, check=False
    )
    assert (result.returncode, result.stdout) == (status, "")
    assert words in result.stderr


def test_serve_refuses_a_port_or_a_folder_in_use(server, tmp_path):
    result = server.cli("serve", "--listen", f"127.0.0.1:{server.port}", "--state", tmp_path / "state")
    assert "already in use" in result.stderr
    assert not (tmp_path / "state").exists()
    result = server.cli("serve", "--listen", "127.0.0.1:0", "--state", server.state)
    assert result.returncode == 1
    assert str(server.state) in result.stderr


def test_serve_takes_an_operators_key_and_stops_with_a_stream_open(start_server):
    first = start_server()
    first.stop()
    key = "e2b_" + "ab" * 20
    (first.state / "api-key").write_bytes(f"\ufeff\r\n{key}\r\n\r\n".encode())
    command = [PROGRAM, "serve", "--listen", f"127.0.0.1:{first.port}", "--state", first.state, "--spare-machines", "0"]
    with started(*command, stderr=subprocess.PIPE, text=True) as process:
        variables = {**first.variables, "E2B_API_KEY": key}
        assert {process.stdout.readline() for _ in variables} == {f"export {a}={b}\n" for a, b in variables.items()}
        assert [process.stderr.readline().split(":")[0] for _ in range(2)] == ["accelerator", "network"]
        stream = background(first.create(api_key=key), "sleep 600")
        process.send_signal(signal.SIGINT)
        assert process.wait(120) == 0
        stream.disconnect()
    assert not first.vmms()
