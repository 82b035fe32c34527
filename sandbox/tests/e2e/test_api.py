"""The control plane, and the routing and guarding of the data plane."""

import datetime
import json
import re
import socket
import uuid
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import e2b.api.client.api
import httpx
import jsonschema
import pytest
import yaml
from e2b import (
    AuthenticationException,
    Sandbox,
    SandboxException,
    SandboxNotFoundException,
    SandboxQuery,
    SandboxState,
    Template,
)
from e2b.exceptions import SandboxNotRunningException
from harness import ROOT, background, eventually, output
from image_building import entry, tar
from prometheus_client.parser import text_string_to_metric_families

CONTRACT = yaml.safe_load((ROOT / "sandbox/api/openapi.yaml").read_text())
NO_SUCH_ID = "i" + "0" * 24


@pytest.fixture
def api(server):
    with httpx.Client(base_url=server.url, headers={"X-API-Key": server.key}, timeout=120) as client:
        yield client


@pytest.fixture
def stranger(server):
    with httpx.Client(base_url=server.url, timeout=120) as client:
        yield client


def routes_of_the_sdk():
    for module in sorted(Path(e2b.api.client.api.__file__).parent.glob("*/[a-z]*.py")):
        method, url = re.search(r'"method": "(\w+)",\s+"url": f?"([^"]+)"', module.read_text()).groups()
        yield module.parent.name, method.upper(), re.sub(r"{\w+}", NO_SUCH_ID, url)


def test_every_route_of_the_sdk_is_served_or_refused_on_purpose(api):
    routes = list(routes_of_the_sdk())
    assert len(routes) > 40
    refused = set()
    for group, method, path in routes:
        reply = api.request(method, path)
        assert reply.status_code < 500 or reply.status_code == 501, (method, path, reply.text)
        kind = reply.json().get("error_code") if reply.is_error else None
        assert kind != "unknown_route", (method, path)
        if kind == "not_supported" and group in ("sandboxes", "snapshots"):
            refused.add(path)
    assert refused == {f"/unstable/sandboxes/{NO_SUCH_ID}/record"}


@pytest.mark.parametrize(
    ("method", "path", "status"),
    [("GET", "/nothing", 404), ("PUT", "/sandboxes", 405), ("POST", f"/sandboxes/{NO_SUCH_ID}/newer", 501)],
)
def test_an_unknown_route_is_named(api, method, path, status):
    reply = api.request(method, path)
    assert reply.status_code == reply.json()["code"] == status
    assert f"{method} {path}" in reply.json()["message"]


def test_every_operation_answers_as_the_contract_says(api):
    untried = {(method, path) for path, item in CONTRACT["paths"].items() for method in item if method != "parameters"}

    def call(method, path, name="", body=None, item="", **query):
        untried.discard((method, path))
        data = {"content" if isinstance(body, bytes) else "json": body}
        reply = api.request(method, path.format(id=name, build=item, hash=item, member=item), **data, params=query)
        promise = CONTRACT["paths"][path][method]["responses"].get(str(reply.status_code))
        assert promise, (method, path, reply.text)
        promise = CONTRACT["components"]["responses"].get(promise.get("$ref", "").split("/")[-1], promise)
        if "content" not in promise:
            assert not reply.content
            return None
        kind = reply.headers["Content-Type"].split(";")[0]
        schema = {**promise["content"][kind]["schema"], "components": CONTRACT["components"]}
        values = [reply.text] if kind == "text/plain" else [json.loads(line) for line in reply.text.splitlines()]
        for value in values:
            jsonschema.Draft202012Validator(schema).validate(value)
        return values[-1]

    made = [call("post", path, body={"templateID": "base"})["sandboxID"] for path in ("/sandboxes", "/v2/sandboxes")]
    one, base = made[0], call("get", "/templates/aliases/{id}", "base")["templateID"]
    snapshot = call("post", "/sandboxes/{id}/snapshots", one)["snapshotID"]
    made.append(call("post", "/sandboxes/{id}/fork", one)[0]["sandbox"]["sandboxID"])
    for method, action, body in [
        ("post", "timeout", {"timeout": 99}),
        ("post", "refreshes", {"duration": 200}),
        ("put", "network", {"allow_internet_access": False}),
        ("put", "paused-retention", {"pausedRetentionSeconds": None}),
        ("post", "pause", {"requireHealthyGuest": True}),
        ("post", "resume", None),
        ("post", "connect", {"timeout": 9}),
    ]:
        call(method, "/sandboxes/{id}/" + action, one, body)
    call("post", "/v2/sandboxes/{id}/connect", one)
    sampled = eventually(lambda: call("get", "/sandboxes/metrics", sandbox_ids=f"{one},{NO_SUCH_ID}")["sandboxes"])
    assert sampled.keys() == {one}
    assert call("get", "/v2/templates/{id}", "base:default")["templateID"] == base
    assert "--local-images" not in call("post", "/tercet/templates", body={"image": "/no/such.tar"})["error"]["message"]
    dropped, kept = (call("post", path, body={"name": "contract"}) for path in ("/v2/templates", "/v3/templates"))
    built, status = kept["templateID"], "/templates/{id}/builds/{build}/status"
    call("delete", "/tercet/templates/{id}/builds/{build}", built, item=dropped["buildID"])
    assert "cancelled" in call("get", status, built, item=dropped["buildID"])["reason"]["message"]
    call("put", "/tercet/uploads/{hash}", body=tar([entry("file")]), item="a" * 64)
    assert call("get", "/templates/{id}/files/{hash}", built, item="a" * 64)["present"]
    call("post", "/v2/templates/{id}/builds/{build}", built, {"fromTemplate": "base"}, kept["buildID"])
    eventually(lambda: call("get", status, built, item=kept["buildID"])["status"] != "building")
    assert call("post", "/templates/tags", body={"target": "contract", "tags": ["v1"]})["buildID"] == kept["buildID"]
    assert call("get", "/v2/templates/{id}", built)["defaultBuild"]["tags"] == ["v1", "default"]
    call("delete", "/templates/tags", body={"name": "contract", "tags": ["default"]})
    assert [tag["tag"] for tag in call("get", "/templates/{id}/tags", built)] == ["v1"]
    assert [build["status"] for build in call("get", "/templates/{id}/builds", built)] == ["ready", "error"]
    for method in "post", "delete":
        assert "no member of a fleet" in call(method, "/tercet/members/{member}/drain", item="tercet")["message"]
    call("get", "/tercet/ready")
    for method, path in sorted(untried):
        if method == "get":
            assert call(method, path, one), path
    for name in snapshot, built:
        call("delete", "/templates/{id}", name)
    for name in made:
        call("delete", "/sandboxes/{id}", name)
    assert not untried


def test_the_key_is_required_everywhere_but_in_health_checks(server, stranger):
    assert re.fullmatch(r"e2b_[0-9a-f]{40}", server.key)
    assert (server.state / "api-key").stat().st_mode & 0o777 == 0o600
    for path, item in CONTRACT["paths"].items():
        for method in item.keys() - {"parameters"}:
            for headers in {}, {"X-API-Key": server.key[:-1]}:
                reply = stranger.request(method, re.sub(r"{\w+}", NO_SUCH_ID, path), headers=headers)
                assert reply.status_code == {"/health": 200, "/tercet/ready": 204}.get(path, 401), (method, path)
    with pytest.raises(AuthenticationException):
        server.create(api_key="e2b_" + "0" * 40)


def test_prometheus_reads_the_metrics(server, sandbox, stranger):
    server.request("GET", f"/sandboxes/{NO_SUCH_ID}")
    text = stranger.get("/metrics", headers={"Authorization": f"Bearer {server.key}"}).text
    values = {
        (sample.name.removeprefix("tercet_sandbox_"), *sample.labels.values()): sample.value
        for family in text_string_to_metric_families(text)
        for sample in family.samples
    }
    for key in [
        ("sandboxes", "running"),
        ("layer_bytes",),
        ("operation_seconds_count", "create"),
        ("requests_total", "get", "404"),
    ]:
        assert values[key] >= 1
    assert ("crashes_total",) in values
    assert sandbox.sandbox_id not in text


@pytest.mark.parametrize(
    ("body", "status", "words"),
    [
        (b"", 400, "templateID"),
        (b'{"templateID": "base",}', 400, "not JSON"),
        (b'{"templateID": "\xff"}', 400, "not JSON"),
        (b"[]", 400, "JSON object"),
        (b"[" * 100_000, 400, "nested"),
        (b" " * (3 << 20), 413, "larger than"),
        (b'{"templateID": "base", "timeout": "soon"}', 400, "timeout"),
        (b'{"templateID": "/no/such/image.tar"}', 404, "/no/such/image.tar"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_malformed_body_gets_a_clear_error(api, body, status, words):
    reply = api.post("/v2/sandboxes", content=body)
    assert (reply.status_code, reply.json()["code"]) == (status, status)
    assert words in reply.json()["message"]
    assert api.get("/health").is_success


@pytest.mark.parametrize("query", ["limit=0", "limit=x", "state=asleep", "order=up", "nextToken=x", "startedAfter=1"])
def test_a_malformed_query_is_named(api, query):
    reply = api.get(f"/v2/sandboxes?{query}")
    assert reply.status_code == 400
    assert query.split("=")[0] in reply.json()["message"]


def test_what_is_not_http_is_answered_and_dropped(server):
    with socket.create_connection(("127.0.0.1", server.port), timeout=60) as client:
        client.sendall(b"\x16\x03\x01\x02\x00 a TLS greeting\r\n\r\n")
        assert client.makefile("rb").read().startswith(b"HTTP/1.1 400")


@pytest.mark.parametrize(
    ("options", "field"),
    [
        ({"network": {"dns_servers": ["192.0.2.53"]}}, "network.dnsServers"),
        ({"volume_mounts": {"/data": "volume"}}, "volumeMounts"),
        ({"mcp": {}}, "mcp"),
        ({"cpu_count": 7}, "cpuCount"),
    ],
)
def test_an_option_that_the_server_lacks_is_refused_by_name(server, options, field):
    metadata = {"test": uuid.uuid4().hex}
    with pytest.raises(SandboxException, match=field):
        server.create(metadata=metadata, **options)
    assert not Sandbox.list(SandboxQuery(metadata=metadata), **server.options).next_items()


def test_listing_filters_orders_and_pages(server):
    metadata = {"a b&c=%20": f"é+/{uuid.uuid4()}%41"}
    made = [server.create(metadata=metadata) for _ in range(3)]
    made[1].pause()
    first, second, third = (sandbox.sandbox_id for sandbox in made)

    def pages(order=None, **filters):
        pager = Sandbox.list(SandboxQuery(**{"metadata": metadata, **filters}), limit=2, order=order, **server.options)
        return [[info.sandbox_id for info in pager.next_items()] for _ in iter(lambda: pager.has_next, False)]

    assert pages() == [[third, second], [first]]
    assert pages("asc") == [[first, second], [third]]
    assert pages(state=[SandboxState.PAUSED]) == [[second]]
    assert pages(started_after=made[1].get_info().started_at, template="base") == [[third, second]]
    assert pages(metadata={**metadata, "other": "x"}) == pages(template="other") == [[]]
    assert made[0].get_info().metadata == metadata
    assert second not in [info["sandboxID"] for info in server.request("GET", "/sandboxes")[1]]
    for sandbox in made:
        assert sandbox.kill()


def test_only_set_timeout_shortens_a_life(server, sandbox):
    def seconds_left():
        return (sandbox.get_info().end_at - datetime.datetime.now(datetime.UTC)).total_seconds()

    sandbox.set_timeout(10_000)
    sandbox.connect(timeout=5)
    server.request("POST", f"/sandboxes/{sandbox.sandbox_id}/refreshes", {"duration": 20})
    assert 9_000 < seconds_left() <= 10_000
    server.request("POST", f"/sandboxes/{sandbox.sandbox_id}/refreshes", {"duration": 20_000})
    assert seconds_left() > 19_000
    sandbox.set_timeout(0)
    eventually(lambda: not sandbox.is_running())
    with pytest.raises(SandboxNotFoundException):
        sandbox.get_info()


def test_a_snapshot_goes_by_its_id_its_name_and_its_tags(server, sandbox):
    name = f"team/{uuid.uuid4().hex}"
    sandbox.files.write("step", "1")
    first, replaced = sandbox.create_snapshot(), sandbox.create_snapshot(name)
    sandbox.files.write("step", "2")
    tagged, second = sandbox.create_snapshot(f"{name}:v2"), sandbox.create_snapshot(f"{name}:default")
    assert (first.names, second.names, tagged.names) == ([], [f"{name}:default"], [f"{name}:v2"])
    for reference, step in (first.snapshot_id, "1"), (replaced.snapshot_id, "2"):
        with server.create(reference) as started:
            assert started.files.read("step") == step

    def listed(**filters):
        return [snapshot.snapshot_id for snapshot in sandbox.list_snapshots(**filters).next_items()]

    assert listed() == [second.snapshot_id, tagged.snapshot_id, first.snapshot_id]
    assert listed(name=name) == [second.snapshot_id, tagged.snapshot_id]
    assert listed(name=f"{name}:v2") == [tagged.snapshot_id]
    assert Template.exists(name, **server.options)
    assert "base" in [name for template in Template.list(**server.options).next_items() for name in template.names]
    for reference in name, f"{name}:v2", first.snapshot_id:
        assert Sandbox.delete_snapshot(reference, **server.options)
    assert not Sandbox.delete_snapshot(name, **server.options)
    assert not Template.exists(name, **server.options)


def test_a_snapshot_says_what_it_cost(api, sandbox):
    reply = api.post(f"/sandboxes/{sandbox.sandbox_id}/snapshots")
    assert float(reply.headers["Server-Timing"].removeprefix("stall;dur=")) > 0
    assert int(reply.headers["Tercet-Written-Bytes"]) > 0
    api.delete(f"/templates/{reply.json()['snapshotID']}")


def test_retries_with_one_idempotency_key_make_one_sandbox(server):
    key = str(uuid.uuid4())
    with ThreadPoolExecutor() as pool:
        made = list(pool.map(lambda _: server.create(idempotency_key=key), range(3)))
    assert len({sandbox.sandbox_id for sandbox in made}) == 1
    with pytest.raises(SandboxException, match="another request"):
        server.create(idempotency_key=key, timeout=1)
    made[0].kill()


def test_the_logs_are_the_console(api, sandbox):
    output(sandbox, "echo '<0>a mark' > /dev/kmsg", user="root")
    path = f"/v2/sandboxes/{sandbox.sandbox_id}/logs?search=a+mark"
    assert len(eventually(lambda: api.get(path).json()["logs"])) == 1


def test_a_token_opens_its_own_sandbox_only(server, api, sandbox, stranger):
    def status(sandbox_id, **headers):
        return stranger.get("/files?path=/etc/passwd", headers={"E2b-Sandbox-Id": sandbox_id, **headers}).status_code

    insecure = api.post("/sandboxes", json={"templateID": "base", "secure": False}).json()
    own = api.get(f"/sandboxes/{sandbox.sandbox_id}").json()["envdAccessToken"]
    assert status(sandbox.sandbox_id, **{"X-Access-Token": own}) == 200
    assert status(sandbox.sandbox_id) == 401
    assert status(sandbox.sandbox_id, **{"X-Access-Token": insecure["envdAccessToken"]}) == 401
    assert status(insecure["sandboxID"]) == 200
    assert status(NO_SUCH_ID) == 502
    for path in "/files?path=/etc/passwd", "/files?path=/etc/passwd&signature=v1_x":
        assert stranger.get(path).status_code == 401
    api.delete(f"/sandboxes/{insecure['sandboxID']}")


def test_a_signed_url_opens_one_file_of_one_sandbox(sandbox, stranger):
    sandbox.files.write("a b+c", "original")
    with sandbox.fork()[0] as fork:
        assert stranger.post(fork.upload_url("a b+c"), files={"file": ("other", b"fork")}).is_success
        assert stranger.get(fork.download_url("a b+c")).text == "fork"
        assert not fork.files.exists("other")
    url = sandbox.download_url("a b+c", use_signature_expiration=600)
    assert stranger.get(url).text == "original"
    assert stranger.post(url, files={"file": b""}).status_code == 401
    assert stranger.get(url + "&username=root").status_code == 401
    assert stranger.get(sandbox.download_url("a b+c", use_signature_expiration=-5)).status_code == 401


def test_the_sdk_can_tell_that_a_sandbox_is_not_running(sandbox):
    assert sandbox.pause()
    assert not sandbox.pause()
    with pytest.raises(SandboxNotRunningException, match="paused"):
        sandbox.commands.run("true")
    sandbox.kill()
    for action in lambda: sandbox.commands.run("true"), lambda: sandbox.files.read("a"):
        with pytest.raises(SandboxNotRunningException):
            action()


def test_a_command_that_is_running_learns_that_its_sandbox_was_killed(sandbox):
    command = background(sandbox, "sleep 600")
    sandbox.kill()
    with pytest.raises(SandboxNotRunningException, match="killed or reached its end of life"):
        command.wait()


def test_a_stranger_cannot_wake_a_sandbox(server, stranger):
    with server.create(lifecycle={"on_timeout": "pause", "auto_resume": True}) as sandbox:
        sandbox.pause()
        assert stranger.get("/health", headers={"E2b-Sandbox-Id": sandbox.sandbox_id}).status_code == 401
        assert sandbox.get_info().state == SandboxState.PAUSED
        assert output(sandbox, "echo awake") == "awake"


def test_a_resume_without_memory_reboots(sandbox):
    output(sandbox, "echo kept > file; touch /dev/shm/lost")
    sandbox.pause()
    sandbox.connect(on_resume="reboot")
    assert output(sandbox, "cat file; ls /dev/shm") == "kept"
