import dataclasses
import re
import sys

import pytest

from tercet import cli
from tercet.bench import model as bench
from tercet.model import latent_attention


@pytest.fixture(autouse=True)
def few_steps(monkeypatch):
    for name, value in {"_WARM_UP_STEPS": 0, "_TIMED_STEPS": 1, "_MOST_TOKENS_KEPT": 16, "_LOSS_PIECE": 16}.items():
        monkeypatch.setattr(bench, name, value)
    monkeypatch.setattr(bench, "_DECODED", 9)
    monkeypatch.setattr(latent_attention, "_MOST_ABSORBED", 8)
    for name in ("_CPU", "_GPU"):
        monkeypatch.setattr(bench, name, dataclasses.replace(getattr(bench, name), piece=16))


def run(device, *arguments):
    return cli.main(["bench", "model", "--device", device, "--preset", "tiny", "--tokens", "40", *arguments])


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_both_rows_run(device, capsys):
    assert run(device, "--impl", "ours", "full") == 0
    printed = capsys.readouterr().out
    rows = re.findall(r"^ +40 +(\w+) +([\d,]+) +[\d,]+ +[\d,]+ +([\d.]+)$", printed, re.MULTILINE)
    assert [(name, size) for name, size, _ in rows] == [("ours", "1,036,550"), ("full", "957,248")]
    assert all(5.4 < float(loss) < 6.1 for *_, loss in rows)  # guessing among 256 tokens costs 5.55
    assert re.search(r"prefill: 40 tokens in pieces of 16.*\ndecode: 9 tokens.*\n(.*\n)?check: .*: within", printed)


def test_a_missing_peer_and_wrong_decoding_both_fail(monkeypatch, capsys):
    monkeypatch.setattr(bench.os, "environ", dict(bench.os.environ))
    monkeypatch.setitem(sys.modules, "fla", None)
    assert run("cpu", "--only", "train", "--impl", "fla") == 1
    assert "fla  failed: ModuleNotFoundError" in capsys.readouterr().out
    monkeypatch.setattr(latent_attention, "_mix_latents", lambda q, latents, position: q)
    assert run("cpu", "--only", "long") == 1
    assert "FAILED" in capsys.readouterr().out
