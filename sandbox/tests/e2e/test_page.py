"""The web page in Chromium: against a real server, and against a stand-in for a large fleet."""

import base64
import contextlib
import http.server
import json
import shutil
import threading
import types
import urllib.parse

import httpx
import pytest
from browser import Browser
from e2b import CommandExitException
from fleet import Fleet
from harness import PATIENCE_S, Server, background, eventually, output
from image_building import busybox_entries, write_layout
from selenium.webdriver.common.keys import Keys

MARKUP = "<img src=x onerror=document.title=1></pre><script>document.title=2</script>"


@pytest.fixture(scope="module")
def browser():
    chromium = Browser()
    yield chromium
    chromium.driver.quit()


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """It makes no links: Chromium would take each for a change of network, and drop its requests."""
    own = Server(tmp_path_factory.mktemp("page") / "state", "--network", "user").start()
    yield own
    own.close()
    shutil.rmtree(own.state)


@pytest.fixture(scope="module")
def family(server):
    """first -> fork, which is killed -> snapshot -> heir"""
    first = server.create(
        metadata={"family": "page", MARKUP: MARKUP + "\u202e", **dict.fromkeys("abcdefghijkl", "word " * 9)}
    )
    (fork,) = first.fork(count=1)
    snapshot = fork.create_snapshot(name="page-test").snapshot_id
    fork.kill()
    heir = server.create(snapshot, metadata={"family": "page"})
    heir.pause()
    yield types.SimpleNamespace(first=first, fork=fork, heir=heir)
    first.kill()
    heir.kill()
    server.request("DELETE", f"/templates/{snapshot}")


def assert_is_sound(browser):
    assert browser.script("return document.querySelectorAll('main img, main script').length") == 0
    assert browser.driver.title == "Tercet sandboxes"
    assert browser.texts("#trouble") == []
    assert browser.driver.get_log("browser") == []


def test_the_key_is_asked_for_and_goes_nowhere_else(server, browser, family):
    url = f"http://localhost:{server.port}/"
    browser.open(url)
    browser.await_text("#sign-in", "API key")
    browser.press("e2b_" + "0" * 40, Keys.ENTER)
    browser.await_text("#refusal", "not this server's key")
    assert family.first.sandbox_id not in browser.driver.page_source
    browser.press(f"export E2B_API_KEY={server.key}", Keys.ENTER)
    browser.await_text(".row", family.first.sandbox_id)
    browser.driver.refresh()
    browser.await_text(".row", family.first.sandbox_id)

    events = [json.loads(entry["message"])["message"] for entry in browser.driver.get_log("performance")]
    sent = [event["params"] for event in events if event["method"] == "Network.requestWillBeSent"]
    urls = [one["request"]["url"] for one in sent if one["documentURL"].startswith(url)]
    assert urls
    assert all(one.startswith(url) and server.key not in one for one in urls)
    assert browser.script("return [document.cookie, localStorage.length]") == ["", 0]
    assert server.key not in browser.driver.page_source + server.log()
    with pytest.raises(Exception, match="TrustedHTML"):
        browser.script("document.body.innerHTML = '<b>markup</b>'")

    browser.driver.get(f"http://{family.first.get_host(49983)}/health")
    assert browser.script("return [location.hostname.split('-')[0], sessionStorage.length]") == ["49983", 0]
    browser.driver.get(url)
    browser.await_text("nav", "Sandboxes")
    browser.click("#sign-out")
    browser.await_text("#sign-in", "API key")
    assert browser.script("return sessionStorage.length") == 0


def test_names_and_output_stay_text(server, browser, family):
    sandbox = family.first
    browser.sign_in(server.url, server.key)
    browser.await_text(".row", sandbox.sandbox_id)
    browser.press("/")
    browser.press("ONERROR", Keys.ENTER)
    browser.press(Keys.ENTER)
    browser.await_text("dl", f"{MARKUP}={MARKUP}\\u202e")
    assert browser.script("return [...document.querySelectorAll('dd')].every(dd => dd.clientHeight >= dd.scrollHeight)")

    command = rf"echo '{MARKUP}'; printf '\e[31m10%%\r99%%\e[0m\n\b\xff\xe2\x82'; "
    command += r"sleep 0.1; printf '\xac'; echo no >&2; exit 3"
    with pytest.raises(CommandExitException):
        output(sandbox, command)
    browser.await_text(".end.failed", "exit status 3")
    assert browser.texts(".command") == [command]
    assert "".join(browser.texts(".stdout")) == f"{MARKUP}\n99%\n\\u0008\ufffd€"
    assert browser.texts(".stderr") == ["no\n"]

    output(sandbox, f"echo '<0>{MARKUP}' >/dev/kmsg", user="root")
    browser.click("#show-console")
    browser.await_text("#console", MARKUP)
    assert_is_sound(browser)


def test_the_tree_holds_together_past_a_killed_fork(server, browser, family):
    browser.sign_in(server.url + "/#tree", server.key)
    browser.await_text(".row", family.heir.sandbox_id)
    browser.press("/")
    browser.press("family=page", Keys.ENTER)
    rows = "[...document.querySelectorAll('[role=treeitem]')]"
    facts = "[row.ariaLevel, row.querySelector('.mark').classList[1], row.querySelector('.mark').textContent]"
    assert browser.script(f"return {rows}.map(row => {facts})") == [
        ["1", "template", "base"],
        ["2", "running", family.first.sandbox_id],
        ["3", "ended", family.fork.sandbox_id],
        ["4", "snapshot", "page-test:default"],
        ["5", "paused", family.heir.sandbox_id],
    ]
    browser.press(Keys.DOWN, Keys.LEFT)
    assert len(browser.texts("[role=treeitem]")) == 2
    browser.press(Keys.RIGHT, Keys.END, Keys.ENTER)
    browser.await_text("dl", "paused")
    assert family.heir.get_info().state == "paused"

    browser.press("3")
    browser.await_text("td", "(this one)")
    browser.press("4")
    browser.await_text("figure", "stall in a fork")
    assert browser.texts("figure circle")
    colours = set()
    for scheme in "dark", "light":
        browser.prefer(scheme)
        colours.add(browser.script("return getComputedStyle(document.body).backgroundColor"))
    assert len(colours) == 2
    assert_is_sound(browser)


def test_only_the_end_of_a_flood_is_kept(server, sandbox):
    route = f"/tercet/sandboxes/{sandbox.sandbox_id}/output"
    whole = background(sandbox, "seq 100000").wait().stdout
    sandbox.pause()
    kept = server.request("GET", route)[1]
    text = b"".join(base64.b64decode(entry["data"]) for entry in kept["entries"][:-1]).decode()
    assert kept["skipped"]
    assert 0 < len(text) <= 128 << 10
    assert whole.endswith(text)
    assert server.request("GET", f"{route}?after={kept['last']}")[1] == {**kept, "entries": [], "skipped": False}


@pytest.mark.long
def test_a_member_shows_what_runs_on_another(site, browser, tmp_path):
    image = write_layout(tmp_path / "image", [busybox_entries("sh")], Env=["PATH=/bin"])
    with contextlib.closing(Fleet(site, "--local-images")) as fleet:
        near, far = fleet.join(), fleet.join()
        fleet.await_whole()
        with far.create_here(str(image), request_timeout=PATIENCE_S) as first, first.fork(count=1)[0] as fork:
            output(fork, "echo from afar")
            browser.sign_in(f"{near.url}/#tree/{fork.sandbox_id}", near.key)
            browser.await_text(".stdout", "from afar")
            browser.await_text("dl", f"Forked from{first.sandbox_id}")
            browser.await_text("[aria-level='3']", fork.sandbox_id)
            browser.press("3")
            browser.await_text("td a", far.url)
            assert_is_sound(browser)


def large_fleet(count=12_000, chain=6_000):
    """Answers by path. The first sandboxes are one long line of forks."""
    ids = [f"i{number:024x}" for number in range(count)]
    common = {"templateID": "t0", "alias": MARKUP, "cpuCount": 1, "memoryMB": 512, "endAt": "2099-01-01T00:00:00Z"}
    sandboxes = [
        {
            **common,
            "sandboxID": name,
            "clientID": f"m{number % 3}",
            "state": "paused" if number % 4 else "running",
            "startedAt": f"2026-01-01T00:00:00.{number:06}Z",
            "metadata": {"task": f"task-{number}."},
            "ancestors": ids[max(number - 2, 0) : number][::-1] if number < chain else [],
        }
        for number, name in enumerate(ids)
    ]
    sizes = {"running": 1000, "paused": 3000, "memoryMB": 24576, "freeMemoryMB": 6144, "cpuCount": 2}
    members = [
        {**sizes, "memberID": "m0", "name": "one", "url": "http://one.test", "state": "up", "self": True},
        {**sizes, "memberID": "m1", "name": "two", "url": "http://two.test", "state": "draining", "self": False},
        {**sizes, "memberID": "m2", "name": MARKUP, "url": "javascript:alert(1)", "state": "gone", "self": False},
    ]
    return {"/v2/sandboxes": sandboxes, "/snapshots": [], "/tercet/members": members}


@pytest.fixture
def stand_in(server):
    """Gives a large fleet's lists, and passes the rest on to the real server."""
    lists = large_fleet()
    real = httpx.Client(base_url=server.url, headers={"X-API-Key": server.key}, timeout=120)

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            path, _, query = self.path.partition("?")
            if path in lists:
                start = int(dict(urllib.parse.parse_qsl(query)).get("nextToken", 0))
                end = start + 10_000
                headers = {"X-Next-Token": str(end)} if end < len(lists[path]) else {}
                reply = httpx.Response(200, json=lists[path][start:end], headers=headers)
            else:
                reply = real.get(self.path)
            self.send_response_only(reply.status_code)
            for name, value in reply.headers.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(reply.content)

    with real, http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as fleet:
        threading.Thread(target=fleet.serve_forever, args=[0.05]).start()
        yield fleet
        fleet.shutdown()


def test_thousands_of_sandboxes_take_few_elements(server, browser, stand_in):
    browser.sign_in(f"http://127.0.0.1:{stand_in.server_port}", server.key)
    browser.await_text(".summary", "3,000 running · 9,000 paused")
    assert "task-11999." in browser.texts(".cursor")[0]
    browser.press(Keys.END)
    assert "task-0." in browser.texts(".cursor")[0]
    assert len(browser.texts(".row")) < 60
    browser.press("/")
    browser.press("two task-7777.")
    assert browser.texts(".rows .id") == [f"i{7777:024x}"]

    browser.click("nav a[href='#tree']")
    browser.await_text("[role=treeitem]", "12,000 below")
    browser.press("/")
    browser.press("task-5999.", Keys.ENTER)
    browser.press(Keys.END)
    assert "level 6,001" in browser.texts(".cursor")[0]
    assert len(browser.texts(".row")) < 60

    browser.press("3")
    browser.await_text("td", MARKUP)
    assert browser.texts("td a") == ["http://two.test"]
    assert_is_sound(browser)
    stand_in.shutdown()
    stand_in.server_close()
    browser.press("1")
    assert eventually(lambda: browser.texts("#trouble"))[0].startswith("What you see may be out of date")
