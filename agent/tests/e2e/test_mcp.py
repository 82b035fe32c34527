"""The agent's MCP client, against the official SDK's server."""

import contextlib
import json

import pytest
from agent_harness import GROWING_TIMEOUTS, IMPATIENT, IN_DOUBT, WAITING
from peers import peer_command, running_peer
from real_parts import free_port
from scripted_model import call, results, say, together

ORDER = {"lines": [{"part": "A-1", "count": 2}, {"part": "B-22", "count": 3}], "site": "Köln"}


@pytest.fixture
def effects(tmp_path):
    return tmp_path / "effects.jsonl"


def read_effects(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


@contextlib.contextmanager
def mcp_table(effects, transport, *flags):
    if transport == "stdio":
        yield {"command": peer_command("mcp_peer.py", effects, *flags), "env": {"GIVEN": "yes"}}
    else:
        with running_peer("mcp_peer.py", effects, "--port", 0, *flags) as url:
            yield {"url": url}


@pytest.mark.parametrize(
    "setting", ["stdio", "stdio --handshake", "http", "http --handshake", "http --handshake --json"]
)
def test_tools_are_listed_checked_and_called(agent, model, configure, effects, setting):
    words = 'a "line"\nand another 😀'
    model.script(
        call("order", lines=[{"part": "A-1", "count": 0}], site="x"),
        call("order", ORDER),
        together(call("echo", text=words), call("photograph"), call("refuse")),
        together(call("variable", name="GIVEN"), call("variable", name="AGENT_SECRET")),
        say("done"),
    )
    with mcp_table(effects, *setting.split()) as table:
        agent("run", configure(mcp=[table]), "order", env={"AGENT_SECRET": "kept"})

    assert "lines[0].count: must be more than 0" in json.dumps(model.requests[1])
    ordered, echoed, photograph, refusal, given, secret = results(model.requests[-1])[-6:]
    assert (ordered, echoed) == ("5 parts for Köln, None", words)
    assert photograph == "[image image/png, not shown]"
    assert "the valve is locked" in refusal
    assert (given, secret) == ("yes" if "stdio" in setting else "unset", "unset")
    [effect] = read_effects(effects)
    assert effect["version"] == ("2025-11-25" if "--handshake" in setting else "2026-07-28")
    assert effect["key"] == agent.log(kind="calling")[0]["id"]
    assert effect["header"] == (effect["key"] if "http" in setting else None)


@pytest.mark.parametrize(
    ("setting", "how"),
    [
        ("stdio", "exit"),
        ("http", "exit"),
        ("http --handshake", "exit"),
        ("http --handshake", "terminate"),
        ("http", "hang"),
    ],
)
def test_a_server_that_dies_or_hangs_leaves_the_call_in_doubt(agent, model, configure, effects, setting, how):
    for timeout in GROWING_TIMEOUTS if how == "hang" else [120]:
        model.script(call("end", how=how))
        with mcp_table(effects, *setting.split()) as table:
            report = agent.json("run", configure(mcp=[table | {"timeout": timeout}]), "end it", status=IN_DOUBT)
        if read_effects(effects):
            break
    assert [effect["key"] for effect in read_effects(effects)] == [report["call_in_doubt"]["id"]]


def test_an_idempotent_call_is_repeated_with_its_key(agent, model, configure, effects):
    model.script(call("end", how="exit"), lambda request: say(results(request)[0]))
    with mcp_table(effects, "stdio") as table:
        assert agent("run", configure(mcp=[table | {"idempotent": ["end"]}]), "end it").stdout == "survived\n"
    first, second = read_effects(effects)
    assert first["key"] == second["key"]


def test_a_call_waits_for_its_server_and_survives_a_restart(agent, model, configure, effects):
    with contextlib.ExitStack() as peer:
        port = free_port()
        url = peer.enter_context(running_peer("mcp_peer.py", effects, "--port", port, "--handshake"))

        def restart(_request):  # the new process does not know the session
            peer.close()
            peer.enter_context(running_peer("mcp_peer.py", effects, "--port", port, "--handshake"))
            return call("order", ORDER)

        model.script(restart, lambda _request: peer.close() or call("order", ORDER | {"speed": "fast"}))
        config = configure(mcp=[{"name": "stores", "url": url}], link=IMPATIENT)
        report = agent.json("run", config, "order", status=WAITING)
    assert "cannot reach the MCP server" in report["reason"]
    assert len(read_effects(effects)) == 1
