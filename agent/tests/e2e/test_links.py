"""The boundary, and an outbox with `serve` as its receiver."""

import contextlib
import json
import socket
import ssl
import subprocess

import pytest
from agent_harness import IMPATIENT, QUICK_LINKS, WAITING, eventually
from peers import KEY, Served, own_network
from real_parts import free_port
from scripted_model import BackgroundServer, JsonHandler, ScriptedModel, call, say

OUTSIDE = "10.77.0.1"  # exists only in the test's own network
ORDER = ["critical", "log", "metadata"]


class Signpost(JsonHandler):
    """Sends every request on to the outside: by a redirect, or by an agent's card."""

    def do_GET(self):
        target = self.server.owner.target
        if self.path.endswith("agent-card.json"):
            self.send(200, {"supportedInterfaces": [{"url": target, "protocolBinding": "JSONRPC"}]})
            return
        self.send_response(307)
        self.send_header("Location", target + self.path)
        self.send_header("Content-Length", "0")
        self.end_headers()

    def do_POST(self):
        self.read_json()
        self.do_GET()


def test_nothing_reaches_a_host_outside_the_boundary(agent):
    with own_network(OUTSIDE), contextlib.ExitStack() as servers:
        outside = servers.enter_context(socket.create_server((OUTSIDE, 0)))
        model = servers.enter_context(contextlib.closing(ScriptedModel()))
        signpost = servers.enter_context(contextlib.closing(BackgroundServer(Signpost)))
        signpost.target = url = f"http://{OUTSIDE}:{outside.getsockname()[1]}"
        for settings, name in [
            ({"model": {"url": url}}, "the model"),
            ({"mcp": [{"name": "m", "url": url}]}, 'the MCP server "m"'),
            ({"a2a": [{"name": "a", "url": url}]}, 'the agent "a"'),
            ({"sandbox": {"url": url}}, "the sandbox server"),
            ({"outbox": {"url": url}}, "the outbox's receiver"),
            ({"model": {"url": signpost.origin}}, "the redirect from the model"),
            ({"mcp": [{"name": "m", "url": signpost.origin}]}, 'the redirect from the MCP server "m"'),
            ({"a2a": [{"name": "a", "url": signpost.origin}]}, 'the address in the card of the agent "a"'),
        ]:
            config = agent.configure(
                **{"model": {"url": model.url}, "boundary": {"allow": ["10.78.0.0/16"]}} | settings
            )
            errors = agent("run", config, "task", status=1).stderr
            assert name in errors
            assert f"{url} is outside the boundary" in errors

        model.script(say("direct"))
        proxies = dict.fromkeys(["http_proxy", "HTTP_PROXY", "ALL_PROXY"], url) | {"no_proxy": "", "NO_PROXY": ""}
        assert agent("run", agent.configure(model={"url": model.url}), "task", env=proxies).stdout == "direct\n"
        outside.setblocking(False)
        with pytest.raises(BlockingIOError):
            outside.accept()

        inside = servers.enter_context(contextlib.closing(ScriptedModel(OUTSIDE)))
        inside.script(say("declared"))
        signpost.target = inside.origin
        config = agent.configure(model={"url": signpost.origin + "/v1"}, boundary={"allow": ["10.77.0.0/16"]})
        assert agent("run", config, "task").stdout == "declared\n"


def test_a_site_can_have_its_own_certificate_authority(agent, model, tmp_path):
    make = "openssl req -x509 -newkey ed25519 -nodes -keyout key.pem -out ca.pem -subj /CN=site"
    subprocess.run([*make.split(), "-addext", "subjectAltName=IP:127.0.0.1"], cwd=tmp_path, check=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(tmp_path / "ca.pem", tmp_path / "key.pem")
    model.server.socket = context.wrap_socket(model.server.socket, server_side=True)
    model.script(say("trusted"))
    settings = {"model": {"url": model.url.replace("http", "https")}, "link": QUICK_LINKS | IMPATIENT}
    assert "certificate" in agent("run", agent.configure(**settings), "task", status=WAITING).stderr
    assert agent("run", agent.configure(**settings, boundary={"ca_file": "ca.pem"}), "task").stdout == "trusted\n"


def test_work_goes_on_offline_and_the_outbox_catches_up_in_order(agent, model, configure, ledger, tmp_path):
    port = free_port()
    outbox = {"url": f"http://127.0.0.1:{port}", "api_key_env": "KEY", "linger": 0.5}
    model.script(call("append", text="a"), call("append", text="b"), say("done"))
    done = agent("run", configure(outbox=outbox), "task", env={"KEY": KEY})
    assert ledger.texts() == ["a", "b"]
    waiting = int(done.stderr.split(" messages wait")[0].split()[-1])

    with socket.create_server(("127.0.0.1", port)) as broken:  # so that the device itself has met a failure
        device = Served(agent, agent.configure(outbox=outbox, link=QUICK_LINKS))  # with no model, it only sends
        broken.settimeout(300)
        broken.accept()[0].close()
    eventually(lambda: "offline" in agent("status").stdout)
    site = Served(agent, "--state", tmp_path / "site", port=port)
    eventually(lambda: "link outbox is online" in device.log.read_text())
    eventually(lambda: not any(agent.json("status")["outbox"].values()))
    arrived = [(ORDER.index(message["priority"]), message["body"]["position"]) for message in site.inbox()]
    assert arrived == sorted(set(arrived))
    assert len(arrived) == waiting
    assert {priority for priority, _ in arrived} == {0, 1, 2}
    assert "link outbox is transitioning" in device.log.read_text()
    device.stop()
    site.stop()


def test_the_receiver_ignores_duplicates_even_after_a_crash(agent):
    def delivery(sender, *keys):
        return {
            "version": 1,
            "sender": sender,
            "messages": [{"key": key, "priority": "log", "body": 1} for key in keys],
        }

    sending = "a-key-that-only-delivers"
    flags = ["--api-key-env", "KEY", "--outbox-key-env", "SENDING"]
    site = Served(agent, flags=flags, env={"SENDING": sending})
    assert site.request("/outbox", delivery("a", "1", "2"), key=sending) == (200, {"received": 2, "duplicates": 0})
    assert site.request("/inbox", key=sending)[0] == site.request("/outbox", delivery("a", "9"), key="")[0] == 401
    site.kill()
    site = Served(agent)
    assert site.request("/outbox", delivery("a", "2", "3", "3"))[1] == {"received": 3, "duplicates": 2}
    assert site.request("/outbox", delivery("b", "1"))[1]["duplicates"] == 0
    assert site.request("/outbox", delivery("b", "2", ""))[0] == site.request("/inbox?after=x")[0] == 400
    assert [message["sender"] + message["key"] for message in site.inbox()] == ["a1", "a2", "a3", "b1"]
    assert site.request(f"/inbox?after={site.inbox()[2]['number']}")[1]["messages"] == site.inbox()[3:]
    assert "names no model" in json.dumps(site.request("/.well-known/agent-card.json"))
    site.stop()


def test_the_key_is_made_once_and_read_however_it_is_saved(agent):
    Served(agent, flags=()).stop()
    file = agent.state / "api-key"
    assert file.stat().st_mode & 0o077 == 0
    key = file.read_text().strip()
    for encoding in "utf-8-sig", "utf-16":
        file.write_text(f"\r\n{key} \r\n", encoding)
        site = Served(agent, flags=())
        assert site.request("/inbox", key=key)[0] == 200
        site.stop()
    file.write_text("short\n")
    assert "at least 16" in agent("serve", "--listen", "127.0.0.1:0", status=1).stderr
