import importlib.util
import re
import sys
import types

import pytest
import torch

from tercet import doctor
from tercet.bench import kda, kda_peers, measure
from tercet.cli import main
from tercet.kda import _native

CPU = torch.device("cpu")
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


@pytest.fixture(autouse=True)
def quick_and_contained(monkeypatch):
    monkeypatch.setattr(measure, "_FLUSH_BYTES", 1024)
    monkeypatch.setattr(measure, "_MEASURE_MS", 1)
    for variable in ("TERCET_FLA", "FLA_FLASH_KDA"):  # the benchmark sets them; this puts them back
        monkeypatch.setenv(variable, "1")


@pytest.mark.parametrize("device", DEVICES)
def test_every_row_gives_a_floor_and_a_time(capsys, device):
    assert main(["bench", "kda", "--impl", "ours", "--heads", "1", "--tokens", "128", "--device", device]) == 0
    printed = capsys.readouterr().out
    assert (torch.cuda.get_device_name() if device == "cuda" else _native.cpu_target()) in printed
    for case in kda.cases(torch.device(device), heads=1, tokens=128):
        assert re.search(rf"^{re.escape(case.label)} +[\d.]+ ms +[\d.,]+ ms", printed, re.MULTILINE), case.label


def test_the_chart_has_the_printed_rows(capsys, tmp_path):
    command = ["bench", "kda", "--impl", "ours", "--only", "decode", "--heads", "1", "--device", "cpu", "--chart"]
    assert main([*command, str(tmp_path / "chart.txt")]) == 1
    assert "must end in .png" in capsys.readouterr().err
    assert main([*command, str(tmp_path / "new" / "chart.svg")]) == 0
    assert (tmp_path / "new" / "chart.svg").read_text().count("decode, 1 head, batch of") == 3


def test_the_default_gpu_rows_have_the_published_shapes():
    cases = list(kda.cases(torch.device("cuda"), None, None))
    prefill = [(case.heads, case.lengths) for case in cases if case.row == "prefill"]
    packings = [[8192], [1300, 547, 2048, 963, 271, 3063], [1024] * 8]
    assert prefill == [
        *((96, lengths) for lengths in [*packings, [64] * 128]),
        *((64, lengths) for lengths in packings),
        *((12, [8192]), (12, [131072]), (96, [512]), (12, [128] * 64)),
    ]
    assert [len(case.lengths) for case in cases if case.row == "unbounded"] == [1, 6, 8]
    assert max(sum(case.lengths) for case in cases) == 1 << 20


@pytest.mark.skipif(importlib.util.find_spec("transformers") is None, reason="transformers is not installed")
@pytest.mark.parametrize("row", ["prefill", "unbounded"])
def test_a_peer_is_timed_on_the_same_problem(row):
    x = kda.make_inputs(kda.Case(row, "", 2, [70]), CPU)
    ours, peer = (kda_peers.load(name).kernels[row](x) for name in ("ours", "transformers"))
    torch.testing.assert_close(ours, peer, rtol=0, atol=1e-4)


def test_missing_and_failing_peers_are_reported(monkeypatch, capsys):
    def absent():
        raise ImportError("no such module")

    failing = kda_peers.Implementation("a stand-in", {"prefill": lambda x: 1 / 0})
    monkeypatch.setitem(kda_peers._LOADERS, "fla_naive", absent)
    monkeypatch.setitem(kda_peers._LOADERS, "transformers", lambda: failing)
    assert main(["bench", "kda", "--only", "prefill", "--tokens", "64", "--device", "cpu"]) == 1
    printed, errors = capsys.readouterr()
    assert "fla_naive: left out (no such module)" in printed
    assert re.search(r" ms +[\d.]+ ms +failed\n$", printed)
    assert "transformers failed: ZeroDivisionError" in errors
    assert main(["bench", "kda", "--impl", "fla_naive", "--device", "cpu"]) == 1
    assert "--impl fla_naive does not load" in capsys.readouterr().err


def test_a_peer_that_cannot_take_a_length_says_so_and_fails_nothing(monkeypatch, capsys):
    fla = types.SimpleNamespace(__version__="stand-in", naive_chunk_kda=lambda *_, **__: 1 / 0)
    monkeypatch.setitem(sys.modules, "fla", fla)
    monkeypatch.setitem(sys.modules, "fla.ops.kda.naive", fla)
    command = ["bench", "kda", "--only", "prefill", "--impl", "ours", "fla_naive", "--device", "cpu", "--tokens"]
    assert main([*command, "100"]) == 0
    assert re.search(r" ms +[\d.]+ ms +needs a multiple of 64\n$", capsys.readouterr().out)
    assert main([*command, "128"]) == 1
    assert "ZeroDivisionError" in capsys.readouterr().err


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("heads", ["4096", "2147483647"])
def test_a_size_that_cannot_be_allocated_is_a_clear_error(capsys, device, heads):
    assert main(["bench", "kda", "--impl", "ours", "--heads", heads, "--tokens", "2147483647", "--device", device]) == 1
    assert f"cannot be allocated on {device}; lower --heads or --tokens" in capsys.readouterr().err


@pytest.mark.parametrize("device", DEVICES)
def test_extra_memory_is_the_peak_not_the_total(device):
    def call():
        for size in (1024, 4096, 2048):
            torch.empty(size, dtype=torch.uint8, device=device)

    assert measure.extra_bytes(call, torch.device(device)) == 4096


def test_doctor_tries_the_kernels_and_explains_the_drop_in(monkeypatch, capsys):
    monkeypatch.setenv("TERCET_FLA", "0")
    assert main(["doctor"]) == 0
    printed = capsys.readouterr().out
    assert re.search(rf"KDA on the CPU +yes: .*{_native.cpu_target()}", printed)
    assert re.search("FLA drop-in +off: TERCET_FLA=0", printed)
    assert re.search("Firecracker +unverified", printed)


@pytest.mark.parametrize(
    ("installed", "verdict"), [(True, "so opt-in: .*/bin/firecracker"), (False, "and not usable here: firecracker is")]
)
def test_doctor_calls_firecracker_unverified(monkeypatch, installed, verdict):
    monkeypatch.setattr(doctor.shutil, "which", lambda name, **_: f"/bin/{name}" if installed else None)
    monkeypatch.setattr(doctor.os, "access", lambda *_, **__: True)
    monkeypatch.setattr(doctor.os, "geteuid", lambda: 0)
    assert re.match(f"unverified, {verdict}", doctor._firecracker_path())


def test_doctor_tries_a_layer_of_experts(monkeypatch, capsys):
    assert main(["doctor"]) == 0
    assert "ranks on this machine use shared memory" in capsys.readouterr().out
    monkeypatch.setattr(doctor.ep.MoE, "forward", lambda _, x: x)
    assert main(["doctor"]) == 1


def test_doctor_fails_on_a_wrong_result(monkeypatch, capsys):
    monkeypatch.setattr(doctor, "chunk_kda", lambda q, k, v, *_, **__: (v, None))
    assert main(["doctor"]) == 1
    assert re.search("KDA on the CPU +FAILED", capsys.readouterr().out)
