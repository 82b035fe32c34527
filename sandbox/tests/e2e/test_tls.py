"""`serve --tls-cert --tls-key`, with clients that trust a private authority."""

import os
import shutil
import socket
import ssl
import subprocess
import sys

import certifi
import httpx
import pytest
from authority import Authority
from harness import PROGRAM, Server
from test_proxy import GUEST_SERVER
from websockets.sync.client import connect

# In a process of its own, since the SDK reads its authorities once.
SDK_PROGRAM = """
import pytest, random
from e2b import Sandbox, SandboxException, Template

Template.build(Template(file_context_path=".").from_template("base").copy("server.py", "/server.py"), "uploaded")
sandbox = Sandbox.create("uploaded", timeout=600)
sandbox.commands.run("python3 /server.py", background=True, timeout=0).disconnect()
data = random.Random(1).randbytes(3 << 20)
sandbox.files.write("data", data)
assert sandbox.files.read("data", format="bytes") == data
assert sandbox.commands.run("seq 50000").stdout.split() == [str(n) for n in range(1, 50001)]
with Sandbox.create("uploaded") as doomed:
    command = doomed.commands.run("sleep 600", background=True, timeout=0)
with pytest.raises(SandboxException, match="sandbox was killed"):
    command.wait()
print(sandbox.sandbox_id, sandbox.download_url("/server.py"))
"""


@pytest.fixture(scope="module")
def authority(tmp_path_factory):
    return Authority(tmp_path_factory.mktemp("authority"))


@pytest.fixture(scope="module")
def trust(authority):
    return ssl.create_default_context(cafile=authority.root)


@pytest.fixture(scope="module")
def secure(tmp_path_factory, state_with_base, authority):
    state = shutil.copytree(state_with_base, tmp_path_factory.mktemp("secure") / "state")
    chain, key = authority.issue("served", "DNS:*.example.test,DNS:localhost")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SSL_CERT_FILE", str(authority.root))
        patch.setattr("urllib.request._opener", None)
        patch.setenv("CURL_CA_BUNDLE", certifi.where())
        server = Server(state, "--tls-cert", chain, "--tls-key", key).start()
        yield server
        server.close()
    shutil.rmtree(state)


def test_the_sdk_the_command_and_a_websocket_work(secure, trust, tmp_path):
    assert secure.url == f"https://localhost:{secure.port}"  # the certificate is not for 127.0.0.1
    (tmp_path / "server.py").write_text(GUEST_SERVER)
    environment = {**os.environ, **secure.variables}
    printed = subprocess.check_output([sys.executable, "-c", SDK_PROGRAM], env=environment, cwd=tmp_path, text=True)
    sandbox, link = printed.split()
    assert link.startswith("https://")
    assert httpx.get(link, verify=trust, timeout=120).text == GUEST_SERVER

    wait = "until (: >/dev/tcp/127.0.0.1/8000) 2>/dev/null; do sleep 0.1; done; cat"
    assert secure.cli("exec", sandbox, "--", "bash", "-c", wait, input="through").stdout == "through"
    headers = {"E2b-Sandbox-Id": sandbox, "E2b-Sandbox-Port": "8000"}
    with connect(
        f"wss://localhost:{secure.port}/socket", ssl=trust, additional_headers=headers, open_timeout=120
    ) as peer:
        peer.send("hello")
        assert peer.recv(120) == "hello"


def test_the_server_is_silent_until_it_is_asked(secure, trust):
    """A ticket that arrives while the first request is written breaks the WebSocket client above."""
    with trust.wrap_socket(socket.create_connection(("127.0.0.1", secure.port)), server_hostname="localhost") as tls:
        tls.sendall(b"GET /health HTTP/1.1\r\n\r\n")
        assert tls.recv(12) == b"HTTP/1.1 200"
        assert tls.version() == "TLSv1.3"
        assert not tls.session.has_ticket


def test_a_client_that_is_set_up_wrongly_learns_why(secure, monkeypatch):
    reply = httpx.get(f"http://127.0.0.1:{secure.port}/health")
    assert reply.status_code == 400
    assert "use https://" in reply.json()["message"]
    monkeypatch.delenv("SSL_CERT_FILE")
    refused = secure.cli("ls")
    assert refused.returncode == 1
    assert "SSL_CERT_FILE" in refused.stderr


def test_a_renewal_needs_no_restart_however_it_is_saved(secure, authority, trust):
    def served():
        with trust.wrap_socket(
            socket.create_connection(("127.0.0.1", secure.port)), server_hostname="localhost"
        ) as tls:
            return tls.getpeercert()["subject"][0][0][1]

    forms = {
        "plain": str.encode,
        "windows": lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
        "powershell": lambda text: text.encode("utf-16"),
        "pasted": lambda text: ("Issued to us:\n  " + text.replace("\n", " \n\n  ")).encode(),
        "joined": lambda text: text.replace("-----\n-----", "-" * 10).strip().encode(),
        "reversed": lambda text: "-----BEGIN".join(["", *text.split("-----BEGIN")[:0:-1]]).encode(),
    }
    for name, save in forms.items():
        before = served()
        chain, key = authority.issue(name)
        (authority.folder / "served.pem").write_bytes(save(chain.read_text()))
        assert served() == before
        (authority.folder / "served.key").write_bytes(save(key.read_text()))
        assert served() == name
    assert "the earlier certificate is served meanwhile" in secure.log()


def test_a_wrong_file_is_refused_before_the_start(authority, tmp_path):
    chain, key = authority.issue("good")
    locked, binary, cut = tmp_path / "locked", tmp_path / "binary", tmp_path / "cut"
    subprocess.run(["openssl", "pkey", "-in", key, "-out", locked, "-aes128", "-passout", "pass:secret"], check=True)
    subprocess.run(["openssl", "x509", "-in", chain, "-out", binary, "-outform", "DER"], check=True)
    cut.write_text(chain.read_text()[:-100])
    for given_chain, given_key, blamed, words in [
        (key, chain, key, "swapped"),
        (chain, chain, chain, "BEGIN PRIVATE KEY"),
        (chain, authority.folder / "root.key", "root.key", "not the key of any certificate"),
        (chain, locked, locked, "passphrase"),
        (binary, key, binary, "converts to PEM"),
        (cut, key, cut, "certificate 2 is damaged"),
        (tmp_path / "absent", key, "absent", "No such file"),
        ("", key, "", "No such file"),
        (chain, tmp_path, tmp_path, "Is a directory"),
        ("/dev/zero", key, "/dev/zero", "larger than 1 MiB"),
        (chain, None, None, "--tls-cert requires --tls-key"),
    ]:
        command = [
            PROGRAM,
            "serve",
            "--listen",
            "127.0.0.1:0",
            "--state",
            tmp_path / "state",
            "--tls-cert",
            given_chain,
        ]
        command += ["--tls-key", given_key] if given_key else []
        refused = subprocess.run(command, capture_output=True, text=True, timeout=120, check=False)
        assert refused.returncode != 0
        assert words in refused.stderr
        assert blamed is None or f"{blamed} for TLS" in refused.stderr
    assert not (tmp_path / "state").exists()
