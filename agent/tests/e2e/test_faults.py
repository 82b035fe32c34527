"""Crashes, full disks and damage, among them the faults that users of other runtimes have reported."""

import collections
import json
import os
import re
import shutil
import sqlite3
import subprocess
import sys
from pathlib import Path

import pytest
from agent_harness import IMPATIENT, IN_DOUBT, WAITING, Agent, eventually
from real_parts import free_port
from scripted_model import call, results, say, tool_names


def require(*command):
    path = os.environ["PATH"] + ":/usr/sbin:/sbin"
    if not shutil.which(command[0], path=path):
        pytest.skip(f"{command[0]} is not installed")
    trial = subprocess.run(command, capture_output=True, text=True, check=False, env={"PATH": path})
    if trial.returncode:
        pytest.skip(f"{command[0]} does not work here: {trial.stderr}")


def write_a_then_b(request):
    written = len(results(request))
    return say("done") if written == 2 else call("append", text="ab"[written])


def traced(agent, *injections):
    """The same agent under strace, which can kill it or fail a write at any chosen system call."""
    require("strace", "-o/dev/null", "true")
    trace = [
        f"-o{agent.folder}/trace",
        "-etrace=pwrite64,fdatasync,fsync,write",
        "-s200",
        "-EASAN_OPTIONS=detect_leaks=0",
    ]
    return Agent(agent.folder, ["strace", *trace, *(f"-einject={each}" for each in injections)])


def commits_of(agent, config):
    """For each durable commit of a run: its first write, its sync, and the progress that was printed next."""
    agent("run", config, "warm up")
    shutil.copytree(agent.state, agent.folder / "warm")
    traced(agent)("run", config, "write", "--id", "job")
    commits, counts, first_writes = [], collections.Counter(), {}
    for name, file, rest in re.findall(r"^(\w+)\((\d+)(.*)", (agent.folder / "trace").read_text(), re.MULTILINE):
        counts[name] += 1
        if name == "pwrite64":
            first_writes.setdefault(file, counts[name])
        elif name != "write" and file in first_writes:
            commits.append({"write": first_writes.pop(file), "sync": (name, counts[name]), "next": ""})
        elif commits and file == "2":
            commits[-1]["next"] += rest
    return commits


def start_again(agent, ledger):
    shutil.rmtree(agent.state)
    shutil.copytree(agent.folder / "warm", agent.state)
    ledger.file.unlink(missing_ok=True)


def test_kills_at_random_points_while_the_link_flaps():
    require("unshare", "--map-root-user", "--net", "nft", "list", "ruleset")
    command = [sys.executable, Path(__file__).with_name("fault_run.py"), "--kills", "30", "--seed", "6"]
    done = subprocess.run(command, capture_output=True, text=True, check=False, timeout=600)
    assert done.returncode == 0, done.stderr
    counts = json.loads(done.stdout)
    assert counts["kills"] == 30
    assert counts["effects"] > 20, "the kills fell where nothing was happening"


def test_a_kill_on_either_side_of_every_commit_repeats_nothing(agent, model, ledger, configure):
    model.script(write_a_then_b)
    config = configure()
    commits = commits_of(agent, config)
    assert sum("result" in commit["next"] for commit in commits) == 2
    verdicts = set()
    for commit in commits:
        sync, number = commit["sync"]
        slow_disk = f"{sync}:delay_exit=80000:when={max(number - 1, 1)}"
        for injections in (
            [f"pwrite64:signal=KILL:when={commit['write']}", slow_disk],
            [f"{sync}:signal=KILL:when={number}"],
        ):
            start_again(agent, ledger)
            traced(agent, *injections)("run", config, "write", "--id", "job", status=-9)
            after = agent("run", config, "write", "--id", "job", "--json", status=None)
            if after.returncode == IN_DOUBT:
                acted = json.loads(after.stdout)["call_in_doubt"]["id"] in str(ledger.entries())
                verdicts.add(acted)
                after = agent("resume", "--settle", "done" if acted else "retry")
            assert (after.returncode, ledger.texts()) == (0, ["a", "b"]), injections
    assert verdicts == {True, False}


def test_a_tool_step_costs_two_durable_commits(agent, model, configure):
    model.script(write_a_then_b)
    commits = commits_of(agent, configure())
    steps = [re.search(r"step \d \w+", commit["next"])[0] for commit in commits if "step" in commit["next"]]
    assert steps[1:] == ["step 1 decided", "step 1 result", "step 2 decided", "step 2 result", "step 3 answered"]
    shown = [index for index, commit in enumerate(commits) if "step" in commit["next"]]
    assert shown[-1] - shown[0] == 5


@pytest.mark.parametrize("error", ["ENOSPC", "EIO"])
def test_one_failed_write_after_a_tool_returns_loses_no_result(agent, model, ledger, configure, error):
    model.script(write_a_then_b)
    config = configure()
    commit = next(commit for commit in commits_of(agent, config) if "result" in commit["next"])
    start_again(agent, ledger)
    assert (
        "trying again" in traced(agent, f"pwrite64:error={error}:when={commit['write']}")("run", config, "write").stderr
    )
    assert [result["id"] for result in agent.log(kind="result")] == [entry["key"] for entry in ledger.entries()]
    assert (results(model.requests[-1]), ledger.texts()) == (["wrote a", "wrote b"], ["a", "b"])


def test_the_store_grows_linearly_after_a_large_result(agent, model, configure):
    sizes = []
    for turns in 0, 100, 200:
        model.script(call("lines", count=42_000), *(call("echo", text=str(turn)) for turn in range(turns)), say("ok"))
        agent("run", configure(), "read", "--quiet", "--state", f"state{turns}")
        sizes.append(sum(file.stat().st_size for file in (agent.folder / f"state{turns}").glob("agent.db*")))
    assert 1_000_000 < sizes[0] < 1_300_000
    assert max(sizes[1] - sizes[0], sizes[2] - sizes[1]) < 100 * 1200


@pytest.mark.parametrize(
    ("flags", "texts", "told"),
    [
        (["done", "--result", "receipt 7"], ["x"], "receipt 7"),
        (["failed"], ["x"], "Error: An operator found that the call failed."),
        (["retry"], ["x", "x"], "wrote x"),
    ],
)
def test_a_call_in_doubt_stops_the_run_until_it_is_settled(agent, model, ledger, configure, flags, texts, told):
    model.script(call("append", text="x", gate=True), say("ok"))
    process = agent.start("run", configure(), "write")
    key = eventually(ledger.entries)[0]["key"]
    process.kill()
    process.communicate()
    ledger.open_gate()
    assert agent.json("ls")[0]["status"] == "interrupted"
    for _ in range(2):
        message = agent("resume", status=IN_DOUBT).stderr
    assert key in message
    assert "--settle done" in message
    assert agent.json("status")["in_doubt"][0]["call_in_doubt"]["tool"] == "append"
    assert "without a result" in agent("fork", "--at", 1, status=1).stderr

    agent("resume", "--settle", *flags)
    assert (ledger.texts(), results(model.requests[-1])) == (texts, [told])
    assert {entry["key"] for entry in ledger.entries()} == {key}
    assert "no call in doubt" in agent("resume", "--settle", "done", status=1).stderr


def test_an_idempotent_call_in_doubt_is_made_again_with_its_key(agent, model, ledger, configure):
    model.script(call("deposit", text="x", die=True), say("ok"))
    agent("run", configure(), "write")
    assert [each["id"] for each in agent.log(kind="calling")] == [ledger.entries()[0]["key"]] * 2
    assert (ledger.texts(), results(model.requests[-1])) == (["x"], ["wrote x"])


def test_a_server_that_was_never_reached_holds_up_only_what_needs_it(agent, model, ledger, configure):
    far = {"name": "far", "url": f"http://127.0.0.1:{free_port()}"}
    assert "mcp:far is down" in agent("run", configure(mcp=[far], link=IMPATIENT), "job", status=WAITING).stderr
    assert model.requests == []

    model.script(call("append", text="local"), call("far_away"))
    agent("run", configure(mcp=[far, {"command": ledger.command}], link=IMPATIENT), "job", status=WAITING)
    assert ledger.texts() == ["local"]
    assert "append" in tool_names(model.requests[0])
    assert "mcp:far cannot be reached" in model.requests[0]["messages"][0]["content"]


@pytest.fixture
def small_disk(agent):
    """Gives the agent a state folder of 2 MiB, and is the path of a file that can fill it."""
    mount = f"mount -t tmpfs -o size=2m small {agent.state}"
    agent.state.mkdir()
    require("unshare", "--map-root-user", "--mount", "sh", "-c", mount)
    command = ["unshare", "--map-root-user", "--mount", "sh", "-c", f"{mount} && echo && read _"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        holder.stdout.readline()
        agent.prefix = ["nsenter", f"--target={holder.pid}", "--user", "--mount", "--preserve-credentials"]
        yield Path(f"/proc/{holder.pid}/root{agent.state}/ballast")


def fill(ballast):
    with pytest.raises(OSError, match="No space"):
        ballast.write_bytes(bytes(4 << 20))


def test_a_full_disk_is_named_and_the_run_goes_on_once_there_is_room(agent, model, ledger, configure, small_disk):
    def fill_then_call(request):
        fill(small_disk)
        return call("append", text="never " * 5000)

    model.script(call("append", text="a"), fill_then_call, call("append", text="b", gate=True), say("ok"))
    assert "is full" in agent("run", configure(), "write", status=1).stderr
    assert ledger.texts() == ["a"]
    small_disk.unlink()

    process = agent.start("resume")
    eventually(lambda: ledger.texts() == ["a", "b"])
    fill(small_disk)
    ledger.open_gate()
    message = process.communicate()[1]
    assert process.returncode == 1
    assert re.search("is full.*has run, and its result was not recorded: wrote b", message)
    small_disk.unlink()

    agent("resume", status=IN_DOUBT)
    assert agent("resume", "--settle", "done").stdout == "ok\n"
    assert ledger.texts() == ["a", "b"]
    agent("status", "--verify")


def change_a_result(file):
    file.write_bytes(file.read_bytes().replace(b"wrote a", b"wrote z"))


def drop_the_last_record(file):
    with sqlite3.connect(file) as database:
        database.execute("delete from records where key = (select max(key) from records)")
    database.close()


@pytest.mark.parametrize(
    "damage",
    [
        change_a_result,
        drop_the_last_record,
        lambda file: file.write_bytes(file.read_bytes()[:6000]),
        lambda file: file.write_bytes(b"not a database" * 1000),
    ],
)
def test_a_damaged_store_is_named_and_nothing_is_run_from_it(agent, model, ledger, configure, damage):
    model.script(write_a_then_b)
    agent("run", configure(budget={"steps": 1}), "write", status=5)
    damage(agent.state / "agent.db")
    for command in ["resume", "--max-steps", 9], ["log"], ["status", "--verify"], ["fork", "--at", 1]:
        message = agent(*command, status=1).stderr
        assert "damaged" in message
        assert str(agent.state) in message
    assert ledger.texts() == ["a"]
