"""A guest's ports, through the server's proxy."""

import hashlib
import http.client
import json
import random
import socket

import httpx
import pytest
from harness import background, eventually
from websockets.sync.client import connect

PORT = 8000
GUEST_SERVER = r"""
import base64, hashlib, json, socket, socketserver

class Handler(socketserver.StreamRequestHandler):
    def handle(self):
        path = self.rfile.readline().split()[1].decode()
        lines = iter(self.rfile.readline, b"\r\n")
        headers = {name.lower(): value.strip() for name, _, value in (line.decode().partition(":") for line in lines)}
        say = self.wfile.write
        if path == "/socket":
            key = headers["sec-websocket-key"] + "258EAFA5-E914-47DA-95CA-C5AB0DC85B11"
            say(b"HTTP/1.1 101 OK\r\nUpgrade: websocket\r\nConnection: Upgrade\r\nSec-WebSocket-Accept: %s\r\n\r\n"
                % base64.b64encode(hashlib.sha1(key.encode()).digest()))
            while True:
                kind, size, *mask = self.rfile.read(6)
                say(bytes([kind, size & 127, *(b ^ mask[i % 4] for i, b in enumerate(self.rfile.read(size & 127)))]))
                if kind == 0x88:
                    break
        elif path == "/echo":
            say(b"HTTP/1.0 200 OK\r\n\r\n")
            left = int(headers["content-length"])
            while left:
                left -= say(self.rfile.read1(min(left, 65536)))
        elif path == "/garbage":
            say(b"not HTTP at all\r\n\r\n")
        else:
            seen = {**headers, "path": path, "guest": socket.gethostname()}
            say(b"HTTP/1.0 200 OK\r\n\r\n" + json.dumps(seen).encode())

socketserver.ThreadingTCPServer(("127.0.0.1", 8000), Handler).serve_forever()
"""


@pytest.fixture(scope="module")
def client(server):
    with httpx.Client(base_url=server.url, timeout=120) as shared:
        yield shared


def host_of(sandbox, port=PORT):
    return {"Host": sandbox.get_host(port)}


@pytest.fixture(scope="module")
def serving(server, client):
    with server.create() as sandbox:
        sandbox.files.write("server.py", GUEST_SERVER)
        background(sandbox, "python3 server.py").disconnect()
        eventually(lambda: client.get("/", headers=host_of(sandbox)).is_success)
        yield sandbox


@pytest.fixture(scope="module")
def serving_snapshot(server, serving):
    snapshot = serving.create_snapshot().snapshot_id
    yield snapshot
    server.request("DELETE", f"/templates/{snapshot}")


def test_a_port_is_reached_by_host_name_or_by_headers(server, client, serving):
    assert serving.get_host(PORT) == f"{PORT}-{serving.sandbox_id}.localhost:{server.port}"
    for headers in host_of(serving), {"E2b-Sandbox-Id": serving.sandbox_id, "E2b-Sandbox-Port": str(PORT)}:
        assert client.get("/sandboxes?a=%2F+b", headers=headers).json()["path"] == "/sandboxes?a=%2F+b"


def test_a_guest_never_sees_the_servers_secrets(server, client, serving):
    token = server.request("GET", f"/sandboxes/{serving.sandbox_id}")[1]["envdAccessToken"]
    secrets = {"X-API-Key": server.key, "Authorization": f"Bearer {server.key}", "X-Access-Token": token}
    seen = client.get("/", headers={**host_of(serving), **secrets, "Cookie": "its=own"}).text
    assert "its=own" in seen
    assert server.key not in seen
    assert token not in seen


def test_a_large_body_streams_both_ways(server, serving):
    body = random.Random(1).randbytes(4 << 20)
    connection = http.client.HTTPConnection("127.0.0.1", server.port, timeout=120)
    connection.request("POST", "/echo", headers={**host_of(serving), "Content-Length": str(len(body))})
    reply = connection.getresponse()
    echoed = hashlib.sha256()
    for start in range(0, len(body), 1 << 16):
        connection.send(body[start : start + (1 << 16)])
        echoed.update(reply.read(1 << 16))
    assert reply.read() == b""
    assert echoed.digest() == hashlib.sha256(body).digest()
    connection.close()


def test_a_websocket_lasts_through_a_pause(server, serving):
    raw = socket.create_connection(("127.0.0.1", server.port))
    with connect(f"ws://{serving.get_host(PORT)}/socket", sock=raw, open_timeout=120, ping_interval=None) as websocket:
        websocket.send("before")
        assert websocket.recv(120) == "before"
        serving.pause()
        websocket.send("during")
        serving.connect()
        assert websocket.recv(120) == "during"


def test_each_request_of_a_connection_is_routed_and_checked(server, serving, serving_snapshot):
    network = {"allow_public_traffic": False, "mask_request_host": "inner.test:${PORT}"}
    connection = http.client.HTTPConnection("127.0.0.1", server.port, timeout=120)
    connection.connect()
    first_socket = connection.sock

    def get(headers):
        connection.request("GET", "/v2/sandboxes", headers=headers)
        reply = connection.getresponse()
        return reply.status, json.load(reply)

    with server.create(serving_snapshot, network=network) as private:
        status, seen = get({**host_of(private), "E2b-Traffic-Access-Token": private.traffic_access_token})
        assert (status, seen["guest"], seen["host"]) == (200, private.sandbox_id, f"inner.test:{PORT}")
        assert private.traffic_access_token not in json.dumps(seen)
        assert get(host_of(private))[0] == 403
        assert get(host_of(serving))[1]["guest"] == serving.sandbox_id
        assert get({"X-API-Key": server.key})[0] == 200
        assert get({})[0] == 401
    assert connection.sock is first_socket
    connection.close()


def test_what_cannot_be_reached_is_a_502_that_says_why(client, serving):
    for path, headers, words in [
        ("/", host_of(serving, 9), "port is not open"),
        ("/garbage", host_of(serving), "no valid answer"),
        ("/", {"Host": f"80-i{'0' * 24}.localhost"}, "was not found"),
    ]:
        reply = client.get(path, headers=headers)
        assert reply.status_code == 502
        assert words in reply.json()["message"]


def test_traffic_resumes_a_sandbox_that_allows_it(server, client, serving_snapshot):
    with server.create(serving_snapshot, lifecycle={"on_timeout": "pause", "auto_resume": True}) as sandbox:
        sandbox.pause()
        assert client.get("/", headers=host_of(sandbox)).json()["guest"] == sandbox.sandbox_id
