import contextlib
import io
import json
import math
import os
import signal
import subprocess
import sys
import termios
from pathlib import Path

import pytest
import torch

from tercet import machine
from tercet.cli import main
from tercet.model import LanguageModel, load, save
from tercet.train import corpus, pretraining, stopping
from tercet.train.loop import Trainer
from tercet.train.settings import DEFAULT_MODEL

SENTENCE = "the quick brown fox jumps over the lazy dog. "


@pytest.fixture
def text(tmp_path):
    path = tmp_path / "text.txt"
    path.write_text(SENTENCE * 500)
    return str(path)


@pytest.fixture(autouse=True)
def small_batches(monkeypatch):
    monkeypatch.setattr(pretraining, "CONTEXT", 32)
    monkeypatch.setattr(corpus, "HELD_OUT_TOKENS", 1024)


def new_model():
    torch.manual_seed(0)
    return LanguageModel(DEFAULT_MODEL)


@contextlib.contextmanager
def hang_up_set_to(handler):
    """The tests themselves may run under nohup, which children inherit."""
    previous = signal.signal(signal.SIGHUP, handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGHUP, previous)


def metrics_of(directory):
    return [json.loads(line) for line in (directory / "metrics.jsonl").read_text().splitlines()]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_train_learns_the_text_and_generate_recites_it(tmp_path, text, capsys, device):
    out = tmp_path / "run"
    assert main(["train", "--data", text, "--steps", "40", "--out", str(out), "--device", device]) == 0
    printed = capsys.readouterr().out
    metrics = metrics_of(out)
    assert [line["step"] for line in metrics] == list(range(1, 41))
    assert all(set(line) == {"step", "loss", "tokens_per_s"} and line["tokens_per_s"] > 0 for line in metrics)
    assert metrics[0]["loss"] == pytest.approx(math.log(256), abs=0.5)
    summary = json.loads((out / "summary.json").read_text())
    assert summary["heldout_bits_per_byte"] < 0.5 < 4 < summary["baseline_bits_per_byte"]
    assert f"{summary['heldout_bits_per_byte']:.3f} bits per byte" in printed
    assert f"{summary['baseline_bits_per_byte']:.3f} bits per byte" in printed
    assert "step 40/40" in printed
    assert "lazy dog" in printed
    assert (out / "loss.png").read_bytes().startswith(b"\x89PNG")

    assert (
        main(["generate", str(out), "the quick", "--max-tokens", "35", "--temperature", "0", "--device", device]) == 0
    )
    assert capsys.readouterr().out == SENTENCE[:44] + "\n"


def test_default_runs_read_the_standard_library_and_get_a_folder_each(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert main(["train", "--steps", "2", "--device", "cpu"]) == 0
    first = Path("runs/latest").resolve()
    assert main(["train", "--steps", "2", "--device", "cpu"]) == 0
    second = Path("runs/latest").resolve()
    assert first != second
    assert [line["loss"] for line in metrics_of(first)] == pytest.approx([line["loss"] for line in metrics_of(second)])
    assert "the Python standard library" in capsys.readouterr().out


@pytest.mark.parametrize("name", ["model.safetensors", "metrics.jsonl"])
def test_an_earlier_run_is_left_alone(tmp_path, text, capsys, name):
    (tmp_path / name).write_text("earlier")
    assert main(["train", "--data", text, "--out", str(tmp_path)]) == 1
    assert "holds an earlier run" in capsys.readouterr().err
    assert (tmp_path / name).read_text() == "earlier"


@pytest.mark.parametrize(("prompt", "start"), [("café", b"caf?"), ("bad \udce9", b"bad ?"), ("", b"")])
def test_any_prompt_prints_in_an_ascii_locale(tmp_path, monkeypatch, prompt, start):
    save(new_model(), tmp_path)
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), "ascii", write_through=True))
    assert main(["generate", str(tmp_path), prompt, "--max-tokens", "20", "--seed", "0"]) == 0
    assert sys.stdout.buffer.getvalue().startswith(start)
    assert len(sys.stdout.buffer.getvalue()) > len(start) + 1


def test_bad_data_leaves_no_folder_behind(tmp_path, capsys):
    assert main(["train", "--data", str(tmp_path / "nothing"), "--out", str(tmp_path / "run")]) == 1
    assert "nothing does not exist" in capsys.readouterr().err
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_a_stopped_run_keeps_its_model(tmp_path, text, number):
    command = [sys.executable, "-m", "tercet", "train", "--data", text, "--steps", "9999", "--out", tmp_path / "run"]
    with (
        hang_up_set_to(signal.SIG_DFL),
        subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process,
    ):
        assert any(line.startswith("step 1/") for line in process.stdout), process.stderr.read()
        process.send_signal(number)
        errors = process.communicate()[1]
    assert process.returncode == 128 + number
    assert f"stopped after step {len(metrics_of(tmp_path / 'run'))};" in errors
    assert not torch.equal(load(tmp_path / "run").head.weight, new_model().head.weight)


def test_a_run_whose_terminal_closes_keeps_its_model(tmp_path, text):
    command = [sys.executable, "-m", "tercet", "train", "--data", text, "--steps", "9999", "--out", tmp_path / "run"]
    screen, terminal = os.openpty()
    termios.tcsetwinsize(terminal, (24, 120))
    with hang_up_set_to(signal.SIG_DFL), subprocess.Popen(command, stdout=terminal, stderr=terminal) as process:
        os.close(terminal)
        shown = b""
        while b"bits per byte" not in shown:
            shown += os.read(screen, 4096)
        os.close(screen)
        process.send_signal(signal.SIGHUP)
    assert process.returncode == 128 + signal.SIGHUP
    assert load(tmp_path / "run").head.weight.isfinite().all()
    assert (tmp_path / "run" / "loss.png").exists()


def test_a_run_under_nohup_ignores_a_hang_up():
    with hang_up_set_to(signal.SIG_IGN), stopping.deferred_stop() as signals:
        signal.raise_signal(signal.SIGHUP)
    assert signals == []


def test_latest_moves_only_to_a_run_with_a_checkpoint(tmp_path, text, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert main(["train", "--data", text, "--steps", "1"]) == 0
    first, loss = Path("runs/latest").resolve(), Trainer._summed_loss
    monkeypatch.setattr(Trainer, "_summed_loss", lambda *args: loss(*args) * math.nan)
    assert main(["train", "--data", text, "--steps", "1"]) == 1
    assert Path("runs/latest").resolve() == first


@pytest.mark.usefixtures("text")
@pytest.mark.parametrize("out", [[], ["--out", "."]])
def test_earlier_runs_inside_the_data_are_not_trained_on(tmp_path, monkeypatch, capsys, out):
    monkeypatch.chdir(tmp_path)
    assert main(["train", "--data", ".", "--steps", "1", *out]) == 0
    first = capsys.readouterr().out
    assert main(["train", "--data", ".", "--steps", "1"]) == 0
    second, errors = capsys.readouterr()
    assert first.splitlines()[0] == second.splitlines()[0]  # the bytes of text
    assert "training run" in errors


def test_a_diverged_run_stops_with_the_last_finite_model(tmp_path, text, monkeypatch, capsys):
    loss, factors = Trainer._summed_loss, iter([1, 1, math.nan])
    monkeypatch.setattr(Trainer, "_summed_loss", lambda *args: loss(*args) * next(factors))
    assert main(["train", "--data", text, "--out", str(tmp_path / "run")]) == 1
    assert "not finite at step 3" in capsys.readouterr().err
    assert len(metrics_of(tmp_path / "run")) == 2
    assert all(parameter.isfinite().all() for parameter in load(tmp_path / "run").parameters())


def test_an_unsuitable_gpu_is_explained(tmp_path, text, monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(machine, "why_no_gpu", lambda: "it is an A100")
    assert machine.choose_device("auto") == (torch.device("cpu"), "it is an A100")
    assert main(["train", "--data", text, "--out", str(tmp_path / "run"), "--device", "cuda"]) == 1
    assert "cannot use --device cuda: it is an A100" in capsys.readouterr().err


@pytest.mark.parametrize(("limit", "expected"), [("150000 100000", 2), ("max 100000", 32)])
def test_threads_follow_a_container_limit(tmp_path, monkeypatch, limit, expected):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 64)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(32)))
    (tmp_path / "cpu.max").write_text(limit + "\n")
    assert machine.usable_threads(tmp_path / "cpu.max") == expected


@pytest.mark.parametrize("arguments", [["--steps", "0"], ["--steps", "1.5"], ["--seed", "-1"], ["--data", ""]])
def test_a_bad_flag_is_named(arguments, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["train", *arguments])
    assert f"argument {arguments[0]}:" in capsys.readouterr().err


def test_help_does_not_load_pytorch():
    result = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "tercet", "--help"], capture_output=True, text=True, check=True
    )
    assert "generate" in result.stdout
    assert "torch" not in result.stderr


def test_the_loss_curve_comparison_runs(tmp_path):
    script = Path(__file__).parents[3] / "bench" / "loss_curves.py"
    command = [sys.executable, script, "--steps", "2", "--device", "cpu", "--plot", tmp_path / "curves.png"]
    assert "the curves match" in subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert (tmp_path / "curves.png").exists()
