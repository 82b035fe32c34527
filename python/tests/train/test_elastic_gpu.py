"""Elastic runs on GPUs, which the ranks may share. As long tests, the same run on the CPU in bfloat16."""

import itertools
import json
import math
import os
import random
import statistics

import elastic_runs
import pytest
import step_journal
from elastic_runs import namers, resumptions, sizes
from train_runs import losses, summary, tercet

from tercet.train import logs
from tercet.train.elastic import gpus, host_memory, pinning

STEPS = 24
PATIENCE_S = 150
# Each rank rounds its part of a gradient to bfloat16, by up to this. The steps' roundings are independent, so two runs
# drift apart as the root of their number. That the state arrives whole is checked exactly, by the journal.
ROUNDING = 2**-8


@pytest.fixture(params=[pytest.param("cuda", marks=pytest.mark.gpu), pytest.param("cpu", marks=pytest.mark.long)])
def device(request):
    return request.param


@pytest.fixture
def train(tmp_path, flags, device):
    (tmp_path / "model.json").write_text(json.dumps({"preset": "tiny", "layers": 2, "mla_every": 2}))
    how = ["--model", tmp_path / "model.json", "--steps", STEPS, "--precision", "bf16", "--device", device]
    return ["train", *flags, *how]


@pytest.fixture
def disturbed(tmp_path, train, device, quick):
    def run(events, *layout):
        arguments = (*train, "--elastic", *layout, "--out", tmp_path / "run")
        patience = PATIENCE_S if device == "cuda" else elastic_runs.PATIENCE_S
        done = elastic_runs.run(tmp_path, events, *arguments, has_journal=True, patience=patience)
        assert done.returncode == 0
        steps = step_journal.read(tmp_path)
        print_times(tmp_path, events, steps)
        assert {step["device"] for step in steps} == {device}
        assert_each_step_began_as_the_one_before_ended(steps)
        return done, steps

    return run


def print_times(folder, events, steps):
    for index, event in enumerate(events):
        then = (folder / f"happened-{index}").stat().st_mtime
        before = [step for step in steps if step["time"] < then][-1]
        kind = [before[key] for key in ("round", "experts", "share")]
        changed = (step for step in steps if [step[key] for key in ("round", "experts", "share")] != kind)
        first = next(step for step in changed if step["time"] > then)
        print(f"{event}: step {first['step']} ended {first['time'] - then:.1f} s later, on {first['ranks']} ranks")
    print(f"seconds in all: {summary(folder / 'run')['seconds']}")


def assert_each_step_began_as_the_one_before_ended(steps):
    ended = {}
    for step in steps:
        assert step["counters"] == [step["step"]], step
        if (before := ended.get(step["step"] - 1)) and before["experts"] == step["experts"]:
            assert step["before"] == before["after"], (before, step)
        ended[step["step"]] = step
    assert sorted(ended) == list(range(1, STEPS + 1))


def assert_follows_one_rank(folder, train):
    assert tercet(*train, "--out", folder / "alone") == 0
    ours, theirs = ([*losses(out), summary(out)["heldout_loss"]] for out in (folder / "run", folder / "alone"))
    differences = [abs(our / their - 1) for our, their in zip(ours, theirs, strict=True)]
    print("each loss's relative difference, then the held-out's:", *(f"{x:.1e}" for x in differences))
    assert all(difference < ROUNDING * math.sqrt(step) for step, difference in enumerate(differences, 1))
    assert statistics.mean(differences) < ROUNDING


def test_a_node_is_lost_and_two_go_on_and_grow_back(tmp_path, train, disturbed):
    """The others have queued their first barrier when it goes, so their GPU spins."""
    events = [["forward", 13, 1, ["lose", 1]], ["logging", 17, 0, ["--ranks", 3]]]
    done, steps = disturbed(events, "--ranks", 3)
    assert namers(done.stderr, 1) == {0, 2}
    assert sizes(done.stderr) == [2, 3]
    assert resumptions(done.stdout) == [(10, "memory"), (17, "memory")]
    assert [ranks for ranks, _ in itertools.groupby(step["ranks"] for step in steps)] == [3, 2, 3]
    assert_follows_one_rank(tmp_path, train)
    assert "cannot page-lock" not in done.stderr
    assert "imports PyTorch anew" not in done.stderr


def test_a_frozen_rank_is_named_by_ranks_that_wait_for_their_device(tmp_path, train, disturbed):
    done, _ = disturbed([["forward", 12, 1, "freeze"]], "--ranks", 3, "--deadline", 15)
    assert namers(done.stderr, 1) == {0, 2}
    assert done.stderr.count("rank 1 has been silent for 12 s") == 2
    assert "rank 0 was ended" not in done.stderr  # they left by themselves
    assert "rank 2 was ended" not in done.stderr
    assert resumptions(done.stdout) == [(10, "memory")]
    assert_follows_one_rank(tmp_path, train)


def test_steps_that_a_stuck_rank_or_a_fault_has_spoilt_are_not_kept(tmp_path, monkeypatch, train, disturbed):
    """Each of them would have been replicated and saved."""
    monkeypatch.setenv("TERCET_EP_TIMEOUT", "12")
    events = [["forward", 10, 1, "hang"], ["gradients", 20, 1, "fault"]]
    done, _ = disturbed(events, "--ranks", 2, "--deadline", 10, "--replicate-every", 5, "--save-every", 10)
    stuck, faulty, _ = done.stderr.split("going on with 2 ranks")
    assert "rank 0: rank 1 is at fault: rank 1 did not reach dispatch" in stuck
    assert "rank 0: rank 1 has a fault on its GPU (CUDA error" in faulty
    assert resumptions(done.stdout) == [(5, "memory"), (15, "memory")]
    assert_follows_one_rank(tmp_path, train)


def test_shares_and_added_experts_last_through_a_kill(tmp_path, monkeypatch, train, disturbed):
    events = [["logging", 4, 0, ["--shares", 3, 1]], ["logging", 12, 0, ["--experts", 11]], ["forward", 15, 1, "kill"]]
    done, steps = disturbed(events, "--ranks", 2)
    assert [(steps[index]["share"], steps[index]["experts"]) for index in (3, 4, -1)] == [
        (0.5, 8),
        (0.75, 8),
        (0.75, 11),
    ]
    assert resumptions(done.stdout) == [(12, "memory")]
    assert all(count > 0 for count in summary(tmp_path / "run")["expert_load"]["after"][0])
    record = logs.Logs.record

    def growing(self, step, **options):
        record(self, step, **options)
        if step.step == 12:
            assert tercet("resize", tmp_path / "alone", "--experts", 11) == 0

    monkeypatch.setattr(logs.Logs, "record", growing)
    assert_follows_one_rank(tmp_path, train)


def test_a_slot_is_pinned_once_and_never_outlasts_its_mapping(monkeypatch):
    calls = []
    monkeypatch.setattr(pinning, "_call", lambda name, *values: calls.append([x.value for x in values[:2]]))
    files = [os.memfd_create("slot") for _ in range(2)]
    slot, places = host_memory.Slot(*files), []
    for count in (5, 5, 9):
        places.append(slot.begin(count).data_ptr())
        slot.pin()
    del slot
    for file in files:
        os.close(file)
    assert calls == [[places[0], 20], [places[1]], [places[2], 36], [places[2]]]


@pytest.mark.parametrize(
    ("wishes", "chosen"),
    [
        ([("abcd", 0), ("abcd", 1), ("abcd", 3), ("abcd", 2)], "abdc"),  # the last has rejoined
        ([("abcd", 0), ("abcd", 1), ("abcd", 0), ("abcd", 1)], "abcd"),  # two torchruns on one machine
        ([("ab", 0), ("ab", 1), ("cd", 0), ("cd", 1)], "abcd"),  # on two machines
        ([("abc", 4), ("abc", 0), ("abc", 3)], "bac"),  # ranks that had to share need not any more
        ([("a", 0), ("a", 1), ("a", 2)], "aaa"),
    ],
)
def test_ranks_keep_their_gpus_and_a_new_one_takes_a_free_one(wishes, chosen):
    assert gpus.assign([gpus.Wish(*wish) for wish in wishes]) == list(chosen)


def test_no_gpu_has_two_ranks_more_than_another():
    draw = random.Random(0)
    for _ in range(200):
        visible = "abcdefgh"[: draw.randint(1, 8)]
        chosen = gpus.assign([gpus.Wish(visible, draw.randrange(12)) for _ in range(draw.randint(1, 12))])
        users = [chosen.count(gpu) for gpu in visible]
        assert max(users) - min(users) <= 1


@pytest.mark.parametrize(
    ("error", "fault"),
    [
        (RuntimeError("CUDA error: uncorrectable ECC error\nFor debugging"), "CUDA error: uncorrectable ECC error"),
        (OSError("cannot write run: CUDA failed to launch: unknown error"), "CUDA failed to launch: unknown error"),
        (OSError("out of memory; try --recompute: CUDA out of memory."), None),
        (ValueError("line 3 is not JSON: 'CUDA error'"), None),
    ],
)
def test_only_a_fault_of_the_gpu_is_worth_a_restart(error, fault):
    assert gpus.fault_in(error) == fault
