"""Runs that lose and gain ranks. The faults are real signals, at points that elastic_runs chooses."""

import os
import random
import re
import signal
import socket
import subprocess
import sys
import time

import elastic_runs
import pytest
import torch
from elastic_runs import namers, resumptions, sizes, wait_until
from train_runs import losses, summary, tercet

from tercet.model import load
from tercet.train import resizing, run_folder
from tercet.train.elastic.replicas import guardians

STEPS = 30
ROUNDING = 1e-4


@pytest.fixture(scope="module")
def longer(flags):
    return ["train", *flags, "--steps", STEPS]


@pytest.fixture(scope="module")
def undisturbed(tmp_path_factory, longer):
    out = tmp_path_factory.mktemp("undisturbed")
    assert tercet(*longer, "--out", out) == 0
    return out


def assert_matches(out, undisturbed):
    assert losses(out) == pytest.approx(losses(undisturbed), rel=ROUNDING)
    assert summary(out)["heldout_loss"] == pytest.approx(summary(undisturbed)["heldout_loss"], rel=ROUNDING)
    torch.testing.assert_close(load(out).state_dict(), load(undisturbed).state_dict(), rtol=0, atol=10 * ROUNDING)


def test_a_node_is_lost_and_three_go_on_and_grow_back_to_four(tmp_path, longer, undisturbed):
    events = [["gradients", 15, 2, ["lose", 2]], ["logging", 22, 0, ["--ranks", 4]]]
    done = elastic_runs.run(tmp_path, events, *longer, "--ranks", 4, "--out", tmp_path / "run")
    assert done.returncode == 0, done.stderr
    assert namers(done.stderr, 2) == {0, 1, 3}
    assert sizes(done.stderr) == [3, 4]
    assert resumptions(done.stdout) == [(10, "memory"), (22, "memory")]
    assert_matches(tmp_path / "run", undisturbed)
    assert {path.name for path in (tmp_path / "run/tercet-state").iterdir()} == {"lock", "run.json", f"step-{STEPS}"}


def test_a_worker_that_is_killed_in_any_phase_is_named_and_restarted(tmp_path, longer, undisturbed):
    events = [
        ["forward", 7, 0, "kill"],
        ["restoring", None, 1, "kill"],
        ["replicating", 10, 2, "kill"],
        ["committing", 15, 1, "kill"],
        ["saving", 20, 0, "kill"],
        ["evaluating", None, 2, "kill"],
    ]
    layout = ("--ranks", 3, "--replicate-every", 5, "--save-every", 20)
    done = elastic_runs.run(tmp_path, events, *longer, *layout, "--out", tmp_path / "run")
    assert done.returncode == 0, done.stderr
    for (_, _, rank, _), said in zip(events, done.stderr.split("going on with 3 ranks")[:-1], strict=True):
        assert namers(said, rank) == {0, 1, 2} - {rank}
    steps = [step for step, source in resumptions(done.stdout) if source == "memory"]
    assert steps[:3] + steps[4:] == [5, 5, 5, 15, 30]
    assert steps[3] in (10, 15)  # the others may have committed, and they hold every piece
    assert_matches(tmp_path / "run", undisturbed)


@pytest.mark.parametrize(
    ("point", "step", "rank"),
    [
        ("gradients", 12, 0),
        *(pytest.param(point, step, 1, marks=pytest.mark.long) for point, step in [("joining", None), ("forward", 12)]),
        *(pytest.param(point, 20, 2, marks=pytest.mark.long) for point in ("replicating", "saving")),
    ],
)
def test_a_frozen_rank_is_named_by_every_survivor(tmp_path, longer, undisturbed, point, step, rank):
    layout = ("--ranks", 3, "--deadline", 8, "--save-every", 20, "--out", tmp_path / "run")
    done = elastic_runs.run(tmp_path, [[point, step, rank, "freeze"]], *longer, *layout)
    assert done.returncode == 0, done.stderr
    assert namers(done.stderr.partition("going on")[0], rank) == {0, 1, 2} - {rank}
    assert_matches(tmp_path / "run", undisturbed)


@pytest.mark.long
@pytest.mark.parametrize("point", ["forward", "gradients"])
def test_a_rank_that_answers_but_is_stuck_is_named(tmp_path, monkeypatch, longer, undisturbed, point):
    monkeypatch.setenv("TERCET_EP_TIMEOUT", "5")
    done = elastic_runs.run(tmp_path, [[point, 12, 1, "hang"]], *longer, "--ranks", 3, "--out", tmp_path / "run")
    assert done.returncode == 0, done.stderr
    assert namers(done.stderr, 1) >= {0, 2}
    assert_matches(tmp_path / "run", undisturbed)


def test_with_two_neighbours_lost_the_rest_go_back_to_the_checkpoint(tmp_path, longer, undisturbed):
    layout = ("--ranks", 4, "--expert-ranks", 2, "--save-every", 15, "--out", tmp_path / "run")
    done = elastic_runs.run(tmp_path, [["logging", 23, 0, ["lose", 1, 2]]], *longer, *layout)
    assert done.returncode == 0, done.stderr
    assert "too many replicas were lost" in done.stderr
    assert resumptions(done.stdout)[-1] == (15, "checkpoint")
    assert sizes(done.stderr)[-1] == 2
    assert_matches(tmp_path / "run", undisturbed)


@pytest.mark.long
def test_workers_that_cannot_be_forks_restart_too(tmp_path, longer, undisturbed):
    (tmp_path / "no-forks").touch()
    events = [["forward", 12, 1, "kill"], ["logging", 15, 0, ["--ranks", 1]], ["gradients", 22, 0, "fault"]]
    done = elastic_runs.run(tmp_path, events, *longer, "--ranks", 2, "--out", tmp_path / "run")
    assert done.returncode == 0, done.stderr
    assert resumptions(done.stdout) == [(10, "memory"), (15, "memory"), (20, "memory")]
    assert_matches(tmp_path / "run", undisturbed)


def test_a_fault_that_always_returns_ends_the_run(tmp_path, longer):
    done = elastic_runs.run(tmp_path, [["forward", 1, 0, "kill"]] * 5, *longer, "--elastic", "--out", tmp_path / "run")
    assert done.returncode == 1
    assert "failed 5 times without getting past step 0" in done.stderr


@pytest.mark.long
def test_under_torchrun_itself_a_node_is_lost_and_another_joins(tmp_path, longer, undisturbed):
    out, gate = tmp_path / "run", tmp_path / "gate"
    events = [["gradients", 15, 2, ["lose", 2]], ["logging", 22, 0, ["await", str(gate)]]]
    _, *script = elastic_runs.command(tmp_path, events, *longer, "--elastic", "--resume", "--out", out)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    store = torch.distributed.TCPStore("127.0.0.1", port, is_master=True, wait_for_workers=False)
    beats = "is_host=0,last_call_timeout=5,keep_alive_interval=1,keep_alive_max_attempt=8"
    options = f"--nnodes 2:3 --max-restarts 9 --local-addr 127.0.0.1 --rdzv-backend c10d --rdzv-conf {beats}".split()
    torchrun = [sys.executable, "-m", "torch.distributed.run", *options, "--rdzv-endpoint", f"127.0.0.1:{store.port}"]
    variables = elastic_runs.environment(tmp_path) | {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}
    with (tmp_path / "log").open("a") as log:

        def start():
            return subprocess.Popen([*torchrun, *script], env=variables, stdout=log, stderr=log)

        agents = [start() for _ in range(3)]
        try:
            wait_until((tmp_path / "gate.asked").exists)
            assert len(resizing.Roster.read(out).members) == 2
            agents.append(start())
            wait_until(lambda: "closing signal SIGTERM" in (tmp_path / "log").read_text().partition("step 21/")[2])
            gate.touch()
            statuses = sorted(agent.wait(elastic_runs.PATIENCE_S) for agent in agents)
        finally:
            for agent in agents:
                agent.kill()
    said = (tmp_path / "log").read_text()
    assert statuses == [-signal.SIGKILL, 0, 0, 0], said
    assert re.findall(r"for each of (\d) ranks", said) == ["3", "2", "3"]
    assert [source for _, source in resumptions(said)] == ["memory", "memory"]
    assert_matches(out, undisturbed)
    elastic_runs.assert_nothing_is_left(tmp_path)


def strike(process, out, draw):
    """Kills a worker or a node, in a step or in a restart, unless the run ends first."""
    goal = run_folder.logged_steps(out) + draw.choice([0, 0, 1, 4, 9, 14])
    wait_until(lambda: run_folder.logged_steps(out) >= goal or process.poll() is not None)
    time.sleep(draw.uniform(0, 0.4))
    while process.poll() is None and not (out / "summary.json").exists():
        agents = children(process.pid)
        if workers := [(agent, worker) for agent in agents for worker in children(agent)]:
            is_node = len(agents) > 2 and draw.random() < 0.4
            try:
                os.kill(draw.choice(workers)[not is_node], signal.SIGKILL)
            except ProcessLookupError:
                continue
            if len(agents) == 2:
                tercet("resize", out, "--ranks", 4)
            return


def children(pid):
    try:
        with open(f"/proc/{pid}/task/{pid}/children") as file:  # noqa: PTH123
            return [int(child) for child in file.read().split()]
    except OSError:
        return []


@pytest.mark.parametrize(("seed", "kills"), [(0, 3), pytest.param(1, 50, marks=pytest.mark.long)])
def test_seeded_kills_at_random_moments(tmp_path, longer, undisturbed, seed, kills):
    draw, done = random.Random(seed), 0
    while done < kills:
        (folder := tmp_path / str(len(list(tmp_path.iterdir())))).mkdir()
        out = folder / "run"
        command = elastic_runs.command(folder, [], *longer, "--ranks", 4, "--deadline", 10, "--out", out)
        with (
            (folder / "log").open("a") as log,
            subprocess.Popen(command, env=elastic_runs.environment(folder), stdout=log, stderr=log) as process,
        ):
            try:
                for _ in range(min(4, kills - done)):  # five in a row without a step would end the run
                    strike(process, out, draw)
                status = process.wait(elastic_runs.PATIENCE_S)
            finally:
                process.kill()
        said = (folder / "log").read_text()
        assert (status, "Traceback" in said) == (0, False), said
        assert_matches(out, undisturbed)
        elastic_runs.assert_nothing_is_left(folder)
        done += said.count("was ended by SIGKILL")


@pytest.mark.parametrize("seed", range(20))
def test_each_piece_is_guarded_on_another_node(seed):
    draw = random.Random(seed)
    nodes = sorted(draw.choices(range(5), k=draw.randint(1, 12)))
    for node, guardian in zip(nodes, guardians(nodes), strict=True):
        assert guardian is None if len(set(nodes)) == 1 else nodes[guardian] != node


def test_an_interrupt_that_comes_with_a_failure_still_saves(tmp_path, longer, undisturbed):
    out = tmp_path / "run"
    done = elastic_runs.run(tmp_path, [["forward", 15, 1, "interrupt and kill"]], *longer, "--ranks", 2, "--out", out)
    assert done.returncode == 128 + signal.SIGINT
    assert "stopped after step 11;" in done.stderr
    assert tercet("train", "--resume", "--out", out, "--device", "cpu") == 0
    assert_matches(out, undisturbed)


def test_an_interrupt_while_the_data_is_read_leaves_no_folder(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    command = elastic_runs.command(tmp_path, [], "train", "--data", pipe, "--ranks", 2, "--out", tmp_path / "run")
    with (
        subprocess.Popen(command, env=elastic_runs.environment(tmp_path), stderr=subprocess.PIPE, text=True) as process,
        pipe.open("w", buffering=1) as data,
    ):
        data.write("some text\n")
        wait_until((tmp_path / "run/tercet-state/tokens").exists)
        process.send_signal(signal.SIGINT)
        assert process.communicate()[1].strip() == "tercet: interrupted"
    assert process.returncode == 128 + signal.SIGINT
    assert not (tmp_path / "run").exists()


def test_a_folder_stays_taken_between_rounds(tmp_path, longer, capsys):
    with run_folder.reserved(tmp_path):
        assert tercet(*longer, "--resume", "--out", tmp_path) == 1
    assert "another process is training" in capsys.readouterr().err


def test_a_program_that_has_used_pytorch_can_start_ranks(tmp_path, monkeypatch, flags, whole_run):
    monkeypatch.setattr(os, "fork", None)  # a fork of this process could hang in OpenMP
    assert tercet("train", *flags, "--elastic", "--out", tmp_path) == 0
    assert losses(tmp_path) == pytest.approx(losses(whole_run), rel=ROUNDING)
