"""Real guests in both network modes, among stand-ins for the outside. sandbox/tests/net_* try every rule in detail."""

import contextlib
import ctypes
import fcntl
import os
import shutil
import signal
import socket
import socketserver
import subprocess
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from e2b import ALL_TRAFFIC, SandboxException, Template
from harness import PROGRAM, Server, background, eventually, output

HOST, FAR, METADATA, RESOLVER = "192.0.2.1", "203.0.113.9", "169.254.169.254", "127.0.0.153"
GATEWAY = "host.tercet.internal"
NOBODY, NEW_MOUNTS, NEW_NETWORK, BIND = 65534, 0x20000, 0x40000000, 0x1000
LIBC = ctypes.CDLL(None, use_errno=True)
HEARD = set()  # the connections on which a stand-in has read a line

pytestmark = pytest.mark.skipif(os.geteuid() != 0, reason="the stand-in network and the second user need root")


class Echo(socketserver.StreamRequestHandler):
    def handle(self):
        with contextlib.suppress(OSError):
            for line in self.rfile:
                HEARD.add(self.client_address)
                self.wfile.write(line)


def far_answer(query):
    question = query[12 : query.index(0, 12) + 5]
    answers = [bytes.fromhex("c00c 0001 0001 00000001 0004") + socket.inet_aton(FAR)] * (question[-3] == 1)
    counts = bytes((0, 1, 0, len(answers), 0, 0, 0, 0))
    return query[:2] + b"\x81\x80" + counts + question + b"".join(answers)


class EveryNameIsFar(socketserver.DatagramRequestHandler):
    def handle(self):
        self.wfile.write(far_answer(self.packet))


class EveryNameIsFarOverTcp(socketserver.StreamRequestHandler):
    def handle(self):
        answer = far_answer(self.rfile.read(int.from_bytes(self.rfile.read(2), "big")))
        self.wfile.write(len(answer).to_bytes(2, "big") + answer)


class Stream(socketserver.ThreadingTCPServer):
    daemon_threads = allow_reuse_address = True


@contextlib.contextmanager
def serving(server):
    with server:
        threading.Thread(target=server.serve_forever, args=(0.02,)).start()
        try:
            yield server.server_address[1]
        finally:
            server.shutdown()


def shell(script):
    subprocess.run(["sh", "-ec", script], check=True)


def make_outside(host_pid):
    assert LIBC.unshare(NEW_NETWORK) == 0
    shell(f"""ip link add eth0 up type veth peer name stand-in netns {host_pid}; ip address add 192.0.2.2/24 dev eth0
              ip link set lo up; ip address add {FAR} dev lo; ip address add {METADATA} dev lo""")
    return Stream(("0.0.0.0", 80), Echo)


@pytest.fixture(scope="module")
def ports():
    """Starts the stand-ins, and gives the host's two ports: one to open, and one that stays closed."""
    with contextlib.ExitStack() as stack:
        fcntl.flock(stack.enter_context(Path(__file__).open()), fcntl.LOCK_EX)  # parallel workers share the network
        with ThreadPoolExecutor(1) as thread:
            stack.enter_context(serving(thread.submit(make_outside, os.getpid()).result()))
        stack.callback(shell, "ip link delete stand-in")
        shell(f"""ip address add {HOST}/24 dev stand-in; ip link set stand-in up
                  ip route add {FAR} via 192.0.2.2; ip route add {METADATA} via 192.0.2.2""")
        stack.enter_context(serving(socketserver.UDPServer((RESOLVER, 53), EveryNameIsFar)))
        stack.enter_context(serving(Stream((RESOLVER, 53), EveryNameIsFarOverTcp)))
        yield [stack.enter_context(serving(Stream((address, 0), Echo))) for address in ("127.0.0.1", "0.0.0.0")]


def share(source, target):
    """Links a large file that anyone may read, and copies any other."""
    status = Path(source).stat()
    with contextlib.suppress(OSError):
        if status.st_size > 8 << 20 and status.st_mode & 4:
            return os.link(source, target)
    return shutil.copy2(source, target)


@pytest.fixture(scope="module", params=["namespaces", "user"])
def own_server(request, ports, state_with_base):
    """In user mode it runs as nobody, and must find that mode by itself."""
    user = NOBODY if request.param == "user" else 0
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "resolv.conf").write_text(f"nameserver {RESOLVER}\n")
        program = shutil.copy(PROGRAM, folder)
        cache = Path(os.environ["TERCET_CACHE"])
        if user:  # which builds its own template, since one belongs to its network mode
            for part in *cache.glob("images-v*"), *cache.glob("kernels-v*"):
                shutil.copytree(part, folder / "cache" / part.name, copy_function=share)
            cache = folder / "cache"
            shell(f"find {folder} '(' -type d -o -links 1 ')' -exec chown {user}:{user} {{}} +")
        else:
            shutil.copytree(state_with_base / "layers", folder / "state/layers", copy_function=os.link)
            shutil.copy(state_with_base / "catalog.sqlite", folder / "state")

        def become_the_operator():
            assert LIBC.unshare(NEW_MOUNTS) == 0
            assert LIBC.mount(bytes(folder / "resolv.conf"), b"/etc/resolv.conf", None, BIND, None) == 0
            os.setgroups([])
            os.setgid(user)
            os.setuid(user)

        options = {"preexec_fn": become_the_operator, "env": {**os.environ, "TERCET_CACHE": str(cache)}, "cwd": "/"}
        server = Server(folder / "state", "--host-port", ports[0], program=program, **options)
        try:
            assert f"network: {request.param}" in server.start().log()
            yield server
        finally:
            server.close()


@pytest.fixture
def guest(own_server):
    created = own_server.create()
    yield created
    created.kill()


def exchange(address, port):
    return f"(exec 3<>/dev/tcp/{address}/{port} && echo hello >&3 && read -t 20 -u 3 reply && echo $reply)"


def reaches(sandbox, address, port=80):
    return output(sandbox, f"{exchange(address, port)} || true", user="root") == "hello"


def address_of(sandbox):
    return output(sandbox, "ip -4 -brief address show eth0").split()[2:]


def test_a_guest_reaches_the_outside_and_the_opened_port_and_nothing_else(guest, ports):
    opened, closed = ports
    assert reaches(guest, "far.example")
    assert reaches(guest, GATEWAY, opened)
    for address, port in (HOST, closed), (METADATA, 80):
        socket.create_connection((address, port), 10).close()
        assert not reaches(guest, address, port)
    assert not reaches(guest, GATEWAY, closed)


def test_a_long_transfer_arrives_whole(guest):
    script = f"""head -c 3M /dev/urandom | base64 -w 8000 > sent; exec 3<>/dev/tcp/{FAR}/80
                 cat sent >&3 & head -c $(stat -c %s sent) <&3 | cmp - sent && echo same"""
    assert output(guest, script) == "same"


def test_without_outbound_access_only_the_opened_port_is_left(own_server, ports):
    with own_server.create(allow_internet_access=False) as sandbox:
        assert not reaches(sandbox, FAR)
        assert output(sandbox, "RES_OPTIONS='timeout:1 attempts:1' getent hosts far.example || true") == ""
        assert reaches(sandbox, GATEWAY, ports[0])


def test_a_restored_guests_first_connection_may_be_a_refused_one(guest, ports):
    assert reaches(guest, FAR)  # so that the fork sends no ARP request, from which its new VMM would learn of it
    with guest.fork(count=1)[0] as fork:
        assert "Connection refused" in output(fork, f"{exchange(HOST, ports[1])} 2>&1 || true")
        assert reaches(fork, FAR)


@pytest.mark.long
def test_a_build_has_the_network_of_a_sandbox_and_does_not_pass_it_on(own_server, ports):
    places = ("far.example", 80), (GATEWAY, ports[0]), (HOST, ports[1])
    script = "; ".join(f"{exchange(*place)} >>heard || echo refused >>heard" for place in places)
    recipe = Template().from_template("base").run_cmd(script).set_start_cmd(exchange(FAR, 80), "true")
    Template.build(recipe, "online", **own_server.options)
    with own_server.create("online", allow_internet_access=False) as sandbox:
        assert output(sandbox, "cat heard").split() == ["hello", "hello", "refused"]
        assert not reaches(sandbox, FAR)


def test_forks_have_their_own_addresses_and_all_talk_at_once(guest):
    assert reaches(guest, FAR)  # so that the forks inherit a filled ARP cache
    family = [guest, *guest.fork(count=3)]
    addresses = [address for sandbox in family for address in address_of(sandbox)]
    assert len(set(addresses)) == len(addresses) == 4
    script = f"exec 3<>/dev/tcp/{FAR}/80; echo >&3; read word; echo $word >&3; read -u3; read -u3; echo $REPLY"
    HEARD.clear()
    calls = [background(sandbox, script, stdin=True) for sandbox in family]
    eventually(lambda: len(HEARD) == 4)  # each now holds a connection
    for sandbox, call in zip(family, calls, strict=True):
        sandbox.commands.send_stdin(call.pid, sandbox.sandbox_id + "\n")
    assert [call.wait().stdout.strip() for call in calls] == [sandbox.sandbox_id for sandbox in family]
    for fork in family[1:]:
        fork.kill()


def hold_connection(sandbox):
    """Returns a function that says whether the connection still works."""
    script = f"""exec 3<>/dev/tcp/{FAR}/80; touch /tmp/open; until [ -e /tmp/go ]; do sleep 0.1; done
                 echo alive >&3; read -t 60 -u 3 reply; [ $? -le 128 ] && echo ${{reply:-ended}} > /tmp/result"""
    background(sandbox, script).disconnect()
    eventually(lambda: sandbox.files.exists("/tmp/open"))

    def still_works():
        sandbox.files.write("/tmp/go", "")
        return eventually(lambda: output(sandbox, "cat /tmp/result || true")) == "alive"

    return still_works


def test_switching_outbound_off_ends_a_connection(own_server, guest):
    still_works = hold_connection(guest)
    for allowed in False, True:
        change = {"allow_internet_access": allowed}
        assert own_server.request("PUT", f"/sandboxes/{guest.sandbox_id}/network", change)[0] == 204
        assert reaches(guest, FAR) == allowed
    assert not still_works()


def fetches(sandbox, host, address=None):
    """Whether the far server echoes an HTTP request for the host."""
    request = rf"GET / HTTP/1.1\r\nHost: {host}\r\n\r\n"
    script = (
        f"(exec 3<>/dev/tcp/{address or host}/80 && printf '{request}' >&3 && read -t 60 -u 3 verb _ && echo $verb)"
    )
    return output(sandbox, script + " || true") == "GET"


ONE_DOMAIN = {"allow_out": ["*.allowed.example"], "deny_out": [ALL_TRAFFIC]}


def keeps_to_one_domain(sandbox):
    refused = not fetches(sandbox, "far.example", FAR) and not output(sandbox, "getent hosts far.example || true")
    return refused and fetches(sandbox, "www.allowed.example")


def test_rules_are_shown_and_change_while_the_guest_runs(own_server):
    with own_server.create(network=ONE_DOMAIN) as sandbox:
        assert ONE_DOMAIN.items() <= sandbox.get_info().network.items()
        assert keeps_to_one_domain(sandbox)
        assert output(sandbox, "RES_OPTIONS=use-vc getent hosts a.allowed.example").split()[0] == FAR
        with pytest.raises(SandboxException, match="Domains can only be allowed"):
            sandbox.update_network({"deny_out": ["far.example"]})
        sandbox.update_network({"allow_out": [FAR + "/30"], "deny_out": [ALL_TRAFFIC]})
        still_works = hold_connection(sandbox)
        sandbox.update_network({"deny_out": [FAR]})
        assert not still_works()
        sandbox.update_network({})
        assert reaches(sandbox, "far.example")
        assert "deny_out" not in sandbox.get_info().network


def test_rules_last_over_a_fork_a_pause_and_a_killed_server(own_server):
    with own_server.create(network=ONE_DOMAIN) as original, original.fork(count=1)[0] as fork:
        assert fetches(fork, "www.allowed.example", FAR)  # as from an answer that the original had cached
        original.pause()
        own_server.kill()
        own_server.start()
        assert keeps_to_one_domain(fork)
        assert keeps_to_one_domain(own_server.connect(original.sandbox_id))


@pytest.mark.long
def test_rules_last_over_a_crash_a_boot_and_a_stopped_server(own_server):
    with own_server.create() as sandbox:
        sandbox.pause()
        own_server.connect(sandbox.sandbox_id).update_network(ONE_DOMAIN)  # later than its last snapshot
        for pid in own_server.vmms():
            os.kill(pid, signal.SIGKILL)
        eventually(lambda: own_server.request("GET", f"/sandboxes/{sandbox.sandbox_id}")[1]["crashes"])
        assert keeps_to_one_domain(sandbox)
        sandbox.pause(keep_memory=False)
        assert keeps_to_one_domain(own_server.connect(sandbox.sandbox_id))
        own_server.stop()
        own_server.start()
        assert keeps_to_one_domain(sandbox)


def test_a_resumed_guest_keeps_its_address_and_learns_that_its_connections_are_gone(own_server, guest, ports):
    address, still_works = address_of(guest), hold_connection(guest)
    guest.pause()
    own_server.connect(guest.sandbox_id)
    assert address_of(guest) == address
    assert reaches(guest, "far.example")
    assert reaches(guest, GATEWAY, ports[0])
    assert not still_works()


def test_connections_and_rules_outlast_a_killed_server(own_server, guest, ports):
    still_works = hold_connection(guest)
    with own_server.create(allow_internet_access=False) as offline:
        own_server.kill()
        own_server.start()
        assert still_works()
        assert reaches(guest, "far.example")
        assert reaches(guest, GATEWAY, ports[0])
        assert not reaches(guest, HOST, ports[1])
        assert not reaches(offline, FAR)
