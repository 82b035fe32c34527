"""`tercet resize`: more experts, and other shares."""

import json
import random
import signal

import elastic_runs
import pytest
import torch
from train_runs import losses, signal_after, summary, tercet

from tercet.model import load
from tercet.train import logs
from tercet.train.settings import Settings
from tercet.train.workload import divide, passes_per_step

pytestmark = pytest.mark.usefixtures("quick")


def after_step(monkeypatch, step, action):
    record = logs.Logs.record

    def replacement(self, recorded, **options):
        record(self, recorded, **options)
        if recorded.step == step:
            action()

    monkeypatch.setattr(logs.Logs, "record", replacement)


def grown(out, flags, *, is_stopped):
    with pytest.MonkeyPatch.context() as patch:
        if is_stopped:
            patch.setattr(logs.Logs, "record", signal_after(3, signal.SIGTERM))
        after_step(patch, 3, lambda: tercet("resize", out, "--experts", 7))
        assert tercet("train", *flags, "--out", out) == (128 + signal.SIGTERM) * is_stopped
    return out


def test_new_experts_begin_as_their_parents_and_the_run_resumes_with_them(tmp_path, flags, whole_run):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(logs.Logs, "record", signal_after(3, signal.SIGTERM))
        tercet("train", *flags, "--out", tmp_path / "before")
    before, after = load(tmp_path / "before").state_dict(), load(grown(tmp_path / "run", flags, is_stopped=True))
    assert after.config.experts == 7
    for name, tensor in after.state_dict().items():
        assert torch.equal(tensor[: len(before[name])], before[name])
    layer = after.blocks[1].experts
    assert torch.equal(layer.down[4:], layer.down[:3])
    likeness = torch.cosine_similarity(layer.router.weight[4:], layer.router.weight[:3])
    assert 0.9 < likeness.min() <= likeness.max() < 0.9999

    assert tercet("train", "--resume", "--out", tmp_path / "run", "--device", "cpu") == 0
    assert losses(tmp_path / "run") == losses(grown(tmp_path / "straight", flags, is_stopped=False))
    assert losses(tmp_path / "run")[:3] == losses(whole_run)[:3]
    assert all(count > 0 for count in summary(tmp_path / "run")["expert_load"]["after"][0])


def test_several_ranks_take_shares_and_experts_and_keep_them_through_a_kill(tmp_path, flags):
    events = [["logging", 1, 0, ["--shares", 3, 1, 2]], ["logging", 3, 0, ["--experts", 7]], ["forward", 5, 1, "kill"]]
    done = elastic_runs.run(tmp_path, events, "train", *flags, "--ranks", 3, "--out", tmp_path / "run")
    assert done.returncode == 0, done.stderr
    assert done.stderr.count("shares are 50%, 17%, 33%") == 2
    assert "Resumed after step 3, from memory" in done.stdout
    alone = grown(tmp_path / "alone", flags, is_stopped=False)
    assert losses(tmp_path / "run") == pytest.approx(losses(alone), rel=1e-4)
    torch.testing.assert_close(load(tmp_path / "run").state_dict(), load(alone).state_dict(), rtol=0, atol=1e-3)


def test_requests_that_cannot_be_met_are_refused_and_leave_the_run_alone(
    tmp_path, monkeypatch, flags, whole_run, capsys
):
    def refused(cause, *arguments):
        assert tercet("resize", tmp_path, *arguments) == 1
        assert cause in capsys.readouterr().err

    def ask():
        assert tercet("resize", tmp_path) == 0
        assert "Step 2, with 4 experts" in capsys.readouterr().out
        refused("can only be added", "--experts", 4)
        refused("4096", "--experts", 5000)
        refused("started with --ranks or --elastic", "--ranks", 2)
        refused("each of the 1 ranks, not 2", "--shares", 1, 2)
        (tmp_path / "tercet-state/live/wanted-experts.json").write_text(json.dumps({"version": 1, "experts": "many"}))

    refused("holds no run")
    after_step(monkeypatch, 2, ask)
    assert tercet("train", *flags, "--out", tmp_path) == 0
    assert "a request is ignored" in capsys.readouterr().err
    assert losses(tmp_path) == losses(whole_run)
    refused("is finished")


def test_a_slow_rank_gets_fewer_examples():
    parts = divide(Settings(batch_size=14), 4, (2, 2, 1, 2))
    assert [sum(map(len, own)) for own in parts] == [4, 4, 2, 4]


@pytest.mark.parametrize("seed", range(40))
def test_every_example_has_one_place_and_no_pass_is_empty_or_too_large(seed):
    draw = random.Random(seed)
    ranks, most = draw.randint(1, 6), draw.choice([None, 2, 3, 7])
    settings = Settings(batch_size=draw.randint(ranks, 40), micro_batch_size=most)
    parts = divide(settings, ranks, [draw.randint(1, 9) for _ in range(ranks)] * (seed % 4 > 0))
    assert sorted(place for own in parts for part in own for place in part) == list(range(settings.batch_size))
    (passes,) = {len(own) for own in parts}
    assert passes >= passes_per_step(settings, ranks)
    assert all(0 < len(part) <= (most or 40) for own in parts for part in own)
