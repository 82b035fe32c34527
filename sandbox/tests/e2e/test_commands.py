"""Commands and terminals, through the SDK and through the protocol that it speaks."""

import base64
import contextlib
import json
import struct
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
from e2b import (
    AuthenticationException,
    CommandExitException,
    InvalidArgumentException,
    NotFoundException,
    PtySize,
    SandboxException,
    TimeoutException,
)
from harness import background, eventually, output
from image_building import busybox_entries, entry, write_layout

QUICK = ["/bin/sh", "-c"]  # A login shell takes several times as long to start.


@pytest.fixture(scope="module")
def box(server):
    with server.create(envs={"FROM": "sandbox", "KEPT": "sandbox"}) as created:
        yield created


def sh(sandbox, command, **options):
    return output(sandbox, command, shell=QUICK, **options)


def start(sandbox, command, **options):
    return background(sandbox, command, **{"shell": QUICK, **options})


def numbers(count):
    return "".join(f"{number}\n" for number in range(1, count + 1))


def running(sandbox):
    return {process.pid for process in sandbox.commands.list()}


def agent_peak_kib(sandbox):
    return int(sandbox.files.read("/proc/1/status").split("VmHWM:")[1].split()[0])


def envelope(message):
    text = json.dumps(message).encode()
    return struct.pack(">BI", 0, len(text)) + text


@contextlib.contextmanager
def post(server, sandbox, method, body, kind, **headers):
    token = sandbox.connection_config.sandbox_headers["X-Access-Token"]
    headers |= {"E2b-Sandbox-Id": sandbox.sandbox_id, "X-Access-Token": token, "Content-Type": kind}
    url = f"{server.url}/process.Process/{method}"
    with httpx.stream("POST", url, content=body, headers=headers, timeout=60) as reply:
        yield reply


def streamed(server, sandbox, method, body, **headers):
    """Yields each message as it arrives."""
    rest = b""
    with post(server, sandbox, method, body, "application/connect+json", **headers) as reply:
        for piece in reply.iter_bytes():
            rest += piece
            while len(rest) >= (end := 5 + int.from_bytes(rest[1:5], "big")):
                yield json.loads(rest[5:end])
                rest = rest[end:]
    assert not rest


def test_a_commands_stream_lives_through_pauses_and_snapshots(sandbox):
    command = start(sandbox, "seq 1000000; read line; echo $line >&2", stdin=True)
    with ThreadPoolExecutor() as pool:
        result = pool.submit(command.wait)
        for _ in range(3):
            sandbox.pause()
            sandbox.connect()
            sandbox.create_snapshot()
        command.send_stdin("still here\n")
        assert result.result().stderr == "still here\n"
        assert result.result().stdout == numbers(1_000_000)


def test_a_fork_has_the_process_but_not_its_listener(sandbox):
    command = start(sandbox, "read line; echo $line", stdin=True)
    with sandbox.fork()[0] as fork:
        again = fork.commands.connect(command.pid)
        again.send_stdin("fork\n")
        assert again.wait().stdout == "fork\n"
    command.send_stdin("original\n")
    assert command.wait().stdout == "original\n"


def test_the_agents_memory_does_not_grow_with_output(sandbox):
    before = agent_peak_kib(sandbox)
    flood = "head -c 40000000 /dev/zero"
    unread = start(sandbox, flood)
    abandoned = start(sandbox, f"read line; {flood}; echo end", stdin=True)
    abandoned.disconnect()
    abandoned.send_stdin("\n")
    eventually(lambda: abandoned.pid not in running(sandbox))
    assert unread.pid in running(sandbox)  # It waits for its listener.
    assert len(unread.wait().stdout) == 40_000_000
    assert agent_peak_kib(sandbox) - before < 8 << 10
    assert sandbox.commands.connect(abandoned.pid).wait().stdout.endswith("\0" * (1 << 19) + "end\n")


def test_output_is_never_truncated(box):
    result = start(box, "seq 200000 >&2 & seq 300000; wait; printf 'no newline'").wait()
    assert result.stdout == numbers(300_000) + "no newline"
    assert result.stderr == numbers(200_000)
    with ThreadPoolExecutor(12) as pool:
        sizes = list(pool.map(lambda size: len(sh(box, f"head -c {size} /dev/zero")), range(65_530, 65_542)))
    assert sizes == list(range(65_530, 65_542))
    typed = []
    terminal = box.pty.create(PtySize(24, 80), timeout=300)
    box.pty.send_stdin(terminal.pid, b"exec seq 20000\n")
    terminal.wait(on_pty=typed.append)
    assert b"".join(typed).decode().replace("\r", "").endswith(numbers(20_000))


@pytest.mark.parametrize("child", ["sleep 600", "while echo tick; do sleep 0.05; done", "yes"])
def test_a_background_child_does_not_keep_a_command_from_returning(box, child):
    pid = int(start(box, f"({child}) & echo $! >&2").wait().stderr)
    assert sh(box, f"sleep 0.2; kill {pid} && echo alive") == "alive"
    eventually(lambda: not box.files.exists(f"/proc/{pid}"))  # An orphan is reaped.


def test_every_listener_gets_the_output_and_a_late_one_the_end(box):
    command = start(box, "cat; exit 3", stdin=True)
    second = box.commands.connect(command.pid)
    box.commands.stream_input(command.pid, ["a", "b" * 300_000, b"c"])
    command.close_stdin()
    for handle in command, second:
        with pytest.raises(CommandExitException) as failure:
            handle.wait()
        assert (failure.value.stdout, failure.value.error) == ("a" + "b" * 300_000 + "c", "exit status 3")
    with pytest.raises(CommandExitException, match="code 3"):
        box.commands.connect(command.pid).wait()
    assert not command.kill()


def test_a_timeout_ends_the_process_even_with_nobody_listening(box):
    with pytest.raises(TimeoutException):
        sh(box, "exec sleep 600", timeout=0.5)
    for seconds in 1, 4, 16, 64:  # on a busy machine, the time can run out before the start is heard of
        with contextlib.suppress(TimeoutException):
            command = start(box, "exec sleep 600", timeout=seconds)
            break
    command.disconnect()
    eventually(lambda: not running(box))
    with pytest.raises(CommandExitException) as failure:
        box.commands.connect(command.pid).wait()
    assert (failure.value.exit_code, failure.value.error) == (-1, "signal: killed")


def test_a_command_has_its_user_folder_and_environment(box):
    script = 'echo "$(id -un) $PWD $HOME $FROM $KEPT $E2B_SANDBOX_ID $PATH" > /dev/stdout'
    seen = output(box, script, envs={"FROM": "command", "PATH": "/mine:/bin"})
    assert seen == f"user /home/user /home/user command sandbox {box.sandbox_id} /mine:/bin"
    assert sh(box, "id -u; id -G; pwd", user="4321:99", cwd="/tmp").split() == ["4321", "99", "/tmp"]
    inherited = "nice; cat /proc/self/oom_score_adj; grep -E 'Sig(Blk|Ign)' /proc/self/status; ls /proc/$$/fd"
    assert sh(box, inherited).split() == ["0", "0", "SigBlk:", "0" * 16, "SigIgn:", "0" * 16, "0", "1", "2"]


@pytest.mark.parametrize(
    ("options", "kind", "words"),
    [
        ({"user": "nobody-at-all"}, AuthenticationException, "invalid username: 'nobody-at-all'"),
        ({"cwd": "/missing"}, InvalidArgumentException, "cwd '/missing' does not exist"),
        ({"cwd": "/root"}, InvalidArgumentException, "working folder.*Permission denied"),
        ({"envs": {"A=B": "c"}}, InvalidArgumentException, "'A=B' cannot name"),
        ({"envs": {"A": "b\0"}}, InvalidArgumentException, "NUL"),
        ({"envs": {"A": "b" * (5 << 20)}}, InvalidArgumentException, "4 MiB"),
        ({"shell": ["missing"]}, NotFoundException, "'missing'.*not in PATH"),
        ({"shell": ["/etc/passwd"]}, InvalidArgumentException, "Permission denied"),
    ],
)
def test_a_command_that_cannot_start_says_why(box, options, kind, words):
    with pytest.raises(kind, match=words):
        box.commands.run("true", **options)


def test_a_terminal_has_job_control_and_a_size(box):
    terminal = box.pty.create(PtySize(rows=24, cols=80), timeout=300)
    box.pty.resize(terminal.pid, PtySize(rows=31, cols=97))
    box.pty.send_stdin(terminal.pid, b"sh -c 'stty size; exec sleep 601'\n")
    seen = b""
    for _, _, piece in terminal:
        seen += piece
        if b"31 97" in seen:
            break
    eventually(lambda: sh(box, "pgrep -xf 'sleep 601' || true"))  # a shell can lose a signal as it execs
    box.pty.send_stdin(terminal.pid, b"\x03")
    box.pty.send_stdin(terminal.pid, b"exit\n")
    with pytest.raises(CommandExitException, match="code 130"):
        terminal.wait()


def test_the_agent_outlives_a_guest_that_runs_out_of_memory(sandbox):
    sh(sandbox, "kill -9 1; echo 1 > /proc/sys/vm/overcommit_memory", user="root")
    with pytest.raises(CommandExitException) as failure:
        sh(sandbox, "exec dd if=/dev/zero of=/dev/null bs=1G count=1")
    assert failure.value.error == "signal: killed"
    assert sh(sandbox, "echo alive") == "alive"


def test_killing_the_sandbox_ends_its_commands(sandbox):
    command = start(sandbox, "sleep 600")
    sandbox.kill()
    with pytest.raises(SandboxException, match="sandbox was killed"):
        command.wait()


def test_keepalives_tags_and_signals(server, box):
    script = "trap 'echo caught; exit' TERM; touch /tmp/trapped; while :; do sleep 0.1; done"
    request = envelope({"process": {"cmd": "sh", "args": ["-c", script]}, "tag": "mine"})
    events = (each.get("event") for each in streamed(server, box, "Start", request, **{"Keepalive-Ping-Interval": "1"}))
    assert "start" in next(events)
    assert next(events) == {"keepalive": {}}
    eventually(lambda: box.files.exists("/tmp/trapped"))
    body = json.dumps({"process": {"tag": "mine"}, "signal": "SIGNAL_SIGTERM"})
    with post(server, box, "SendSignal", body, "application/json") as reply:
        assert json.loads(reply.read()) == {}
    assert {"data": {"stdout": base64.b64encode(b"caught\n").decode()}} in list(events)


@pytest.mark.parametrize(
    ("body", "words"),
    [
        (b"", "no message"),
        (b"\0\0", "envelope"),
        (b"\0\xff\xff\xff\xff", "64 MiB"),
        (envelope({})[:-1], "ends inside"),
        (envelope([]), "JSON object"),
        (envelope({"process": {"cmd": "true", "args": [1]}}), "'args' must be a list of strings"),
        (envelope({"process": {"cmd": "true"}, "pty": {"size": {"cols": -1}}}), "'cols' must be a whole number"),
    ],
)
def test_a_malformed_call_gets_a_clear_error(server, box, body, words):
    [last] = streamed(server, box, "Start", body)
    assert last["error"]["code"] == "invalid_argument"
    assert words in last["error"]["message"]


def test_a_bare_image_gets_sh_for_bash_and_modules_and_is_told_when_it_has_no_shell(server, tmp_path):
    profile = b'PATH=/elsewhere; for script in /etc/profile.d/*.sh; do . "$script"; done'
    files = [*busybox_entries("sh", "echo"), entry("etc/profile", profile), entry("etc/profile.d/other.sh")]
    image = write_layout(tmp_path / "image", [files], Env=["PATH=/opt:/bin"], WorkingDir="/not/yet")
    with server.create(str(image)) as created:
        assert output(created, "echo $0 $PWD $PATH") == "/bin/sh /not/yet /opt:/bin"
        # There is no modprobe either.
        sh(created, "busybox ip link add one type bridge; busybox ip link add type veth; : < /dev/fuse")
        assert {"bridge", "veth", "fuse"} <= set(created.files.read("/proc/modules").split())
        created.files.remove("/bin/sh")
        with pytest.raises(InvalidArgumentException, match="no shell"):
            created.commands.run("true")
        assert output(created, "direct", shell=["echo"]) == "direct"


def test_identity_files_follow_a_fork_and_keep_the_users_lines(sandbox):
    sh(sandbox, "echo '10.1.2.3 mine' >> /etc/hosts", user="root")
    script = "cat /etc/hostname /etc/machine-id; getent -s files hosts mine host.tercet.internal $(uname -n)"
    with sandbox.fork()[0] as fork:
        name, machine, *hosts = sh(fork, script).split()
        assert name == sh(fork, "uname -n") != sh(sandbox, "uname -n")
    assert machine != sh(sandbox, "cat /etc/machine-id")
    assert hosts == ["10.1.2.3", "mine", "198.18.0.1", "host.tercet.internal", "127.0.1.1", name]


def test_an_idle_agent_never_wakes(sandbox):
    script = "grep ctxt /proc/1/status; sleep 0.5; grep ctxt /proc/1/status"
    # The server asks for usage now and then, so one quiet half second is the proof.
    eventually(lambda: len(set(sh(sandbox, f'sleep 0.1; echo "$({script})"').split("\n"))) == 2)


def test_a_port_is_found_on_ipv6_loopback_and_on_the_guests_own_address(server, box):
    script = r"""
import socket
with socket.socket(type=socket.SOCK_DGRAM) as probe:
    probe.connect(("198.18.0.1", 9))
    own = probe.getsockname()[0]
listeners = socket.create_server(("::1", 8001), family=socket.AF_INET6), socket.create_server((own, 8002))
print(flush=True)
for listener in listeners:
    with listener.accept()[0] as client:
        client.recv(65536)
        client.sendall(b"HTTP/1.0 200 OK\r\n\r\nhere")
"""
    next(iter(start(box, script, shell=["python3", "-Sc"])))
    for port in "8001", "8002":
        headers = {"E2b-Sandbox-Id": box.sandbox_id, "E2b-Sandbox-Port": port}
        assert httpx.get(server.url, headers=headers, timeout=60).text == "here"
