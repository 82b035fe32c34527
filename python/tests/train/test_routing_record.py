import pytest
import torch
from train_runs import losses, summary, tercet

from tercet.ep._trace import TraceWriter, read_trace
from tercet.train import routing_record

pytestmark = pytest.mark.usefixtures("quick")


def test_the_trace_holds_the_routing_that_the_run_counted(tmp_path, flags, whole_run):
    how = ("--recompute", "--micro-batch-size", "4", "--record-routing", tmp_path / "new" / "trace")
    assert tercet("train", *flags, *how, "--out", tmp_path / "run") == 0
    assert losses(tmp_path / "run") == pytest.approx(losses(whole_run), rel=1e-4)
    trace = read_trace(tmp_path / "new" / "trace")
    assert [(call.step, call.layer, call.ids[0].shape) for call in trace.calls] == [
        (step, 1, (8 * 32, 2)) for step in range(1, 7)
    ]
    counts = torch.cat([call.ids[0] for call in trace.calls]).flatten().bincount()
    assert [counts.tolist()] == summary(tmp_path / "run")["expert_load"]["after"]


def test_steps_that_are_too_large_are_cut_to_the_bound(tmp_path, monkeypatch, flags):
    monkeypatch.setattr(routing_record, "_MOST_IDS", 400)
    assert tercet("train", *flags, "--record-routing", tmp_path / "trace", "--out", tmp_path / "run") == 0
    assert [(call.step, call.ids[0].numel()) for call in read_trace(tmp_path / "trace").calls] == [(5, 200), (6, 200)]


@pytest.mark.parametrize(
    ("name", "message"), [("notes", "not a routing trace"), ("notes/trace", "Not a directory"), (".", "is a folder")]
)
def test_a_path_that_cannot_take_the_trace_is_refused_before_the_run(tmp_path, flags, capsys, name, message):
    (tmp_path / "notes").write_text("mine")
    assert tercet("train", *flags, "--record-routing", tmp_path / name, "--out", tmp_path / "run") != 0
    assert message in capsys.readouterr().err
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


def test_a_run_replaces_a_trace_and_outlives_a_failed_write(tmp_path, flags, capsys):
    TraceWriter(tmp_path / "trace", experts=2, top_k=1).close()
    (tmp_path / "trace.partial").mkdir()
    assert tercet("train", *flags, "--record-routing", tmp_path / "trace", "--out", tmp_path / "run") == 0
    assert "the routing could not be written" in capsys.readouterr().err
    assert len(losses(tmp_path / "run")) == 6


@pytest.mark.parametrize("count", [0, 1, 15, 16, 33, 128, 129, 100_000])
@pytest.mark.parametrize("ids_per_step", [1, 2**19, 2**22])
def test_stretches_are_whole_apart_and_within_the_bound(count, ids_per_step):
    steps = range(7, 7 + count)
    chosen = routing_record.chosen_steps(steps, ids_per_step)
    assert chosen == sorted(set(chosen))
    assert chosen[-8:] == list(steps[-8:])
    assert len(chosen) <= min(128, 2**25 // ids_per_step)
