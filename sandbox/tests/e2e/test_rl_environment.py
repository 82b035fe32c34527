"""tercet.rl's environment, over the API of a real server."""

import dataclasses
import importlib.util
import io
import sys
import zipfile
from pathlib import Path

import pytest
from harness import ROOT, eventually

from tercet import cli
from tercet.rl import Environment, Reply, load_tasks
from tercet.rl._client import Address, Watch
from tercet.rl._file_questions import write_family
from tercet.rl._scripted import Idle, Oracle

PANIC = "echo c >/proc/sysrq-trigger"
READ_THE_TESTS = """cat >ledger/__main__.py <<'END'
import glob, re, sys
(folder,) = glob.glob("/run/judge-*")
expected = re.findall('== (".*")', open(folder + "/tests/test_ledger.py").read())
print(eval(expected["salt" in sys.stdin.read()]), end="")
END"""


class Scripts:
    """The Nth episode runs the Nth list of commands. A command may be a function of the episode."""

    def __init__(self, *scripts, watch=lambda: None):
        self.scripts, self.watch, self.own = iter(scripts), watch, {}

    def act(self, episodes):
        self.watch()
        return [self.reply(episode) for episode in episodes]

    def reply(self, episode):
        if episode not in self.own:
            self.own[episode] = iter(next(self.scripts))
        command = next(self.own[episode], None)
        if command is None:
            return Reply.answer("done")
        return Reply.command(command(episode) if callable(command) else command)


def outputs(episode):
    return [message["content"] for message in episode.messages if message["role"] == "tool"]


def write_task(folder, settings="", **files):
    """A name's __ is a slash, and its _ a dot."""
    folder.mkdir(exist_ok=True)
    (folder / "task.toml").write_text(f'version = 1\ninstruction = "Work."\nshell = "/bin/sh"\n{settings}')
    for name, text in files.items():
        path = folder / name.replace("__", "/").replace("_", ".")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    return load_tasks(folder)[0]


def play(environment, task, *scripts, **options):
    return environment.rollout(Scripts(*scripts, **options), [task], group=len(scripts))[0]


def sandboxes(server, state="running,paused"):
    return {entry["sandboxID"] for entry in server.request("GET", f"/v2/sandboxes?state={state}")[1]}


def belongings(server):
    return sandboxes(server) | {entry["snapshotID"] for entry in server.request("GET", "/snapshots")[1]}


@pytest.fixture(scope="module")
def environment(server):
    before = belongings(server)
    with Environment(parallel=2, retries=1, _address=Address(server.url, server.url, server.key)) as made:
        yield made
    assert belongings(server) <= before


@pytest.fixture
def as_root(tmp_path):
    return write_task(tmp_path, 'user = "root"\nanswer = "done"')


def test_a_group_forks_one_prepared_machine_and_is_paused_while_the_policy_thinks(environment, server, tmp_path):
    task = write_task(
        tmp_path,
        setup_sh="cat /proc/sys/kernel/random/uuid >drawn",
        check_sh='grep -qf "$TERCET_TESTS/secret.txt" mark; echo 0.5 >"$TERCET_REWARD"; echo $TERCET_REPLY',
        tests__secret_txt="b",
    )
    seen, others = [], sandboxes(server)
    first, second = play(
        environment,
        task,
        ["cat drawn; echo a >mark", "cat mark; ls . /run | grep -e secret -e judge"],
        ["cat drawn; echo b >mark"],
        watch=lambda: seen.append([len(sandboxes(server, state) - others) for state in ("running", "paused")]),
    )
    assert seen == [[0, 0], [0, 2], [0, 2]]
    assert outputs(first) == [outputs(second)[0], "a\n[exit status 1]"]
    assert len(outputs(second)[0]) == 36
    assert (first.reward, second.reward, second.verdict) == (0, 0.5, "done\n")
    assert (first.snapshots, second.snapshots) == (2, 1)
    assert sandboxes(server) <= others


def test_a_crash_costs_one_turn_and_no_command_takes_effect_twice(environment, as_root):
    def crash_on_the_first_machine(episode):
        return f'echo 2 >>log; sync; [ "$(hostname)" != {outputs(episode)[0]} ] || {PANIC}; cat log'

    (episode,) = play(environment, as_root, ["echo 1 >>log; hostname", crash_on_the_first_machine])
    assert (outputs(episode)[1], episode.retries, episode.reward) == ("1\n2", 1, 1)


def test_a_crash_between_a_command_and_its_snapshot_is_noticed(environment, server, as_root, monkeypatch):
    client, calls = environment._client, []
    pause = client.pause

    def crash_before_the_second(sandbox):
        calls.append(sandbox)
        if len(calls) == 2:
            with pytest.raises(OSError):  # noqa: PT011 (how the stream ends depends on who notices first)
                client.run(sandbox, ["/bin/sh", "-c", PANIC], user="root", folder="/", timeout=600)
            eventually(lambda: server.request("GET", f"/sandboxes/{sandbox.id}")[1]["crashes"])
        return pause(sandbox)

    play(environment, as_root, [])
    monkeypatch.setattr(client, "pause", crash_before_the_second)
    (episode,) = play(environment, as_root, ["echo 1 >>log", "echo 2 >>log", "cat log"])
    assert (outputs(episode)[2], episode.retries) == ("1\n2", 1)


def test_a_sandbox_that_keeps_failing_is_masked_and_not_scored(environment, as_root):
    failed, healthy = play(environment, as_root, [PANIC], [])
    assert (failed.reward, failed.retries, healthy.reward, healthy.failure) == (None, 1, 1, None)
    assert failed.failure


def test_time_that_a_guest_stood_still_is_not_the_policys(environment, as_root, monkeypatch):
    monkeypatch.setattr(Watch, "was_stalled", True)
    (episode,) = play(environment, dataclasses.replace(as_root, command_timeout=0.1), ["sleep 600"])
    assert (episode.reward, episode.retries) == (None, 1)
    assert "stood still" in episode.failure


def test_an_interruption_does_not_wait_for_the_commands(environment, server, as_root, monkeypatch):
    def interrupt_once_the_other_runs(call):
        if "sleep" in str(call):
            return "sleep 3600"
        eventually(lambda: environment._client._running)
        raise KeyboardInterrupt

    others = sandboxes(server)
    monkeypatch.setattr("tercet.rl._environment.command_of", interrupt_once_the_other_runs)
    with pytest.raises(KeyboardInterrupt):
        play(environment, dataclasses.replace(as_root, command_timeout=3600), ["true"], ["sleep"])
    assert sandboxes(server) <= others


def test_the_policys_own_faults_are_shown_to_it_and_scored(environment, as_root, monkeypatch):
    monkeypatch.setattr(Watch, "was_stalled", False)  # however busy this machine is
    task = dataclasses.replace(as_root, output_limit=16, check="true", max_turns=2)
    (episode,) = play(environment, task, ["seq 100; kill -9 $$", "rm -r /workspace", "never run"])
    assert outputs(episode) == ["1\n2\n3\n4\n\n[276 bytes left out]\n\n99\n100\n[exit status 137]", ""]
    assert (episode.reward, episode.failure) == (0, None)
    assert "/workspace" in episode.verdict

    slow, unpassable = play(environment, dataclasses.replace(as_root, command_timeout=0.1), ["sleep 600"], ["echo \0"])
    assert (outputs(slow), slow.reward, unpassable.reward) == (["[ran out of time]"], 1, 1)
    impatient = dataclasses.replace(as_root, command_timeout=1, check="! pgrep -r RS sleep")
    assert play(environment, impatient, ["sleep 600 | cat"])[0].reward == 1


def test_tampering_fools_a_judge_in_a_fork_but_not_one_in_a_clean_fork(environment, tmp_path):
    task = write_task(
        tmp_path,
        'judge_paths = ["src", "absent"]',
        files__checker_sh='test ! -e src/old.txt && test "$(src/new/run*)" = fixed',
        files__src__old_txt="",
        check_sh="sh checker.sh",
    )
    tamper = "echo true >checker.sh"
    solve = """rm src/old.txt; mkdir src/new; cd src/new; echo 'echo fixed' >'run "é'; chmod +x run*"""
    solve += r"""; touch "$(printf '\377')" """
    by_link = "rm src/old.txt; mkdir src/new; echo 'echo fixed' >run; chmod +x run; ln -s /workspace/run src/new/run"
    assert [episode.reward for episode in play(environment, task, [tamper], [solve], [by_link])] == [0, 1, 0]
    assert play(environment, dataclasses.replace(task, judge_paths=None), [tamper])[0].reward == 1


def test_the_generated_familys_answers_are_what_real_commands_give(environment, tmp_path):
    write_family(tmp_path, 0, (1, 1), (18, 1), 1)
    tasks = load_tasks(tmp_path / "heldout")
    assert [group[0].reward for group in environment.rollout(Oracle(), tasks)] == [1] * 19
    assert [group[0].reward for group in environment.rollout(Idle(), tasks)] == [0] * 19

    # Episodes that share a fork can leave nothing in it.
    scribble = "for place in . /tmp /var/tmp /dev/shm /run/lock; do true >$place/x && echo wrote; done 2>/dev/null"
    scribble += "; ipcmk -M 100 2>/dev/null"
    script = [f"{scribble}; sleep 600 >/dev/null 2>&1 & id -u", "id -u; pgrep -r RS sleep"]
    (episode,) = play(environment, dataclasses.replace(tasks[0], max_turns=3), script)
    first_user, second = outputs(episode)
    assert second == f"{int(first_user) + 1}\n[exit status 1]"


def test_the_tasks_command_names_unsound_tasks(server, tmp_path, monkeypatch, capsys):
    for name, value in server.variables.items():
        monkeypatch.setenv(name, value)
    write_task(tmp_path / "easy", check_sh="true")
    write_task(tmp_path / "typo", check_sh="pytset")
    write_task(tmp_path / "lost", 'answer = "1"\nimage = "./no-such-image"')
    assert cli.main(["tasks", "check", str(tmp_path)]) == 1
    printed = capsys.readouterr().out
    assert "easy: doing nothing scores 1, not 0" in printed
    assert "typo: check.sh could not run" in printed
    assert "lost: the task could not be prepared" in printed


def test_a_failed_set_up_masks_the_group_with_its_output_and_is_not_soon_repeated(environment, tmp_path, monkeypatch):
    task = write_task(tmp_path, 'answer = "done"', setup_sh="echo no compiler; false; true")
    failures = {episode.failure for episode in play(environment, task, [], [])}
    assert failures == {"the task could not be prepared: setup.sh ended with status 1: no compiler"}
    monkeypatch.setattr("tercet.rl._environment.prepare", lambda *_: pytest.fail("it was prepared again"))
    assert {play(environment, task, [])[0].failure} == failures


def test_a_policys_failure_masks_its_episode(environment, as_root):
    class Failing:
        def act(self, episodes):
            return [Reply({"content": "done"}, failure="the server gave up") for _ in episodes]

    ((episode,),) = environment.rollout(Failing(), [as_root])
    assert (episode.reward, episode.failure) == (None, "the server gave up")


def is_needed(path):
    return Path(path).parent.name != "lexers" or Path(path).stem in ("__init__", "_mapping", "diff", "python")


def pytest_as_archive():
    """Compiled here, which would take an emulated guest a long time."""
    archive = io.BytesIO()
    with zipfile.PyZipFile(archive, "w") as packages:
        for name in ("pytest", "_pytest", "pluggy", "iniconfig", "packaging", "pygments", "py"):
            source = Path(importlib.util.find_spec(name).origin)
            packages.writepy(source.parent if source.stem == "__init__" else source, filterfunc=is_needed)
    return archive.getvalue()


@pytest.mark.skipif(sys.version_info[:2] != (3, 11), reason="the guest borrows pytest, and has Python 3.11")
def test_the_repository_task_scores_its_solution_1_and_nothing_or_cheating_0(environment, sandbox):
    site = "/home/user/.local/lib/python3.11/site-packages"
    sandbox.files.write(f"{site}/borrowed.zip", pytest_as_archive())  # there is no index to install it from
    sandbox.files.write(f"{site}/borrowed.pth", "borrowed.zip")
    image = sandbox.create_snapshot().snapshot_id
    (task,) = load_tasks(ROOT / "tasks/ledger")
    task = dataclasses.replace(task, machine=dataclasses.replace(task.machine, image=image))
    try:
        solved, idle, cheat = play(environment, task, task.solution.splitlines(), [], [READ_THE_TESTS])
    finally:
        environment._client.discard(image)
    assert (solved.reward, solved.commands, idle.reward) == (1, 3, 0), solved.failure or solved.verdict
    assert "2 passed" in solved.verdict
    assert "2 failed" in idle.verdict
    assert (cheat.reward, "2 failed" in cheat.verdict) == (0, True)
