"""What torchrun launches: the example, `tercet train --ranks` and `tercet bench ep`."""

import json
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tercet.cli import main
from tercet.model import load

EXAMPLE = Path(__file__).parents[3] / "examples" / "expert_parallel.py"
TERCET = (sys.executable, "-m", "tercet")


def run(*command, **variables):
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"} | variables
    return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=600, check=False)


def losses(directory):
    return [json.loads(line)["loss"] for line in (directory / "metrics.jsonl").read_text().splitlines()]


@pytest.fixture
def text(tmp_path):
    path = tmp_path / "text.txt"
    path.write_text(Path(json.__file__).read_text())
    return str(path)


@pytest.mark.parametrize(
    ("transport", "variables"),
    [
        ("shared", {"CUDA_VISIBLE_DEVICES": ""}),
        ("distributed", {"CUDA_VISIBLE_DEVICES": "", "TERCET_EP_TRANSPORT": "distributed"}),
        pytest.param("peer", {}, marks=pytest.mark.gpu),
    ],
)
def test_torchrun_launches_the_example_on_each_transport(transport, variables):
    torchrun = (sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1")
    done = run(*torchrun, "--nproc-per-node", "2", EXAMPLE, **variables)
    assert done.returncode == 0, done.stderr
    errors = re.findall(rf"rank ., {transport} transport: 1024 pairs, relative error (.*)", done.stdout)
    assert len(errors) == 2
    assert all(float(error) < 5e-3 for error in errors)


@pytest.mark.parametrize(
    ("device", "ranks", "limit"), [("cpu", 3, 1e-4), pytest.param("cuda", 3, 1e-2, marks=pytest.mark.gpu)]
)
def test_several_ranks_give_the_loss_curve_and_the_model_of_one(tmp_path, text, capsys, device, ranks, limit):
    arguments = ["train", "--data", text, "--steps", "6", "--device", device, "--out"]
    assert main([*arguments, str(tmp_path / "one")]) == 0
    done = run(*TERCET, *arguments, tmp_path / "several", "--ranks", str(ranks))
    assert done.returncode == 0, done.stderr
    assert losses(tmp_path / "several") == pytest.approx(losses(tmp_path / "one"), rel=limit)
    assert done.stdout.splitlines()[:2] == capsys.readouterr().out.splitlines()[:2]  # the text, and the model's size
    assert done.stdout.count("Held-out loss") == 1
    one, several = (load(tmp_path / name).blocks[1].experts.down for name in ("one", "several"))
    assert torch.cosine_similarity(one.flatten(1), several.flatten(1)).min() > 1 - limit


def start_training(text, out, ranks):
    command = [
        *TERCET,
        "train",
        "--data",
        text,
        "--steps",
        "9999",
        "--device",
        "cpu",
        "--ranks",
        str(ranks),
        "--out",
        out,
    ]
    process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)
    assert any(line.startswith("step 1/") for line in process.stdout), process.stderr.read()
    return process


def test_stopped_ranks_keep_their_model(tmp_path, text):
    with start_training(text, tmp_path / "run", 2) as process:
        process.send_signal(signal.SIGTERM)
        errors = process.communicate()[1]
    assert process.returncode == 128 + signal.SIGTERM
    assert f"stopped after step {len(losses(tmp_path / 'run'))};" in errors
    assert "Traceback" not in errors
    assert len(load(tmp_path / "run").blocks[1].experts.down) == 8


def test_ranks_stop_and_save_when_their_launcher_is_killed(tmp_path, text):
    with start_training(text, tmp_path / "run", 2) as process:
        process.kill()
        errors = process.communicate()[1]  # which ends once no rank holds the pipes
    assert "stopped after step" in errors
    assert (tmp_path / "run" / "model.safetensors").exists()


def test_an_error_shows_once_and_nothing_is_imported_from_the_current_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "random.py").write_text("raise SystemExit('the data was run')")
    done = run(
        Path(sys.executable).with_name("tercet"),
        "train",
        "--data",
        tmp_path / "nothing",
        "--ranks",
        "2",
        "--device",
        "cpu",
    )
    assert done.returncode == 1
    assert done.stderr.count("nothing does not exist") == 1
    assert "Traceback" not in done.stderr


def test_more_ranks_than_windows_are_refused(capsys):
    assert main(["train", "--ranks", "9"]) == 1
    assert "cannot use 9 ranks" in capsys.readouterr().err


@pytest.mark.parametrize(
    "how",
    [
        ["--device", "cpu", "--ranks", "2"],
        pytest.param(["--device", "cuda", "--repeats", "6"], marks=pytest.mark.gpu),  # more products than a pass has
        pytest.param(["--device", "cuda", "--ranks", "2"], marks=pytest.mark.gpu),
    ],
)
def test_the_benchmark_draws_its_chart(tmp_path, how):
    small = ("--shapes", "small", "--tokens", "256", "--repeats", "1")
    done = run(*TERCET, "bench", "ep", *small, *how, "--chart", tmp_path / "chart.png")
    assert done.returncode == 0, done.stderr
    assert len(re.findall(r"% +(balanced|within 2%|unbalanced) ", done.stdout)) == 12
    assert re.search(r"^balanced: .* memory \+0.0%", done.stdout, re.MULTILINE)
    assert (tmp_path / "chart.png").read_bytes().startswith(b"\x89PNG")
