import json
from pathlib import Path

import pytest
from train_runs import SMALL, tercet

from tercet.train import report, sampling


@pytest.fixture(scope="session")
def flags(tmp_path_factory):
    """Of a run with all of K3's parts, a tokenizer and many documents."""
    folder = tmp_path_factory.mktemp("inputs")
    (folder / "model.json").write_text(json.dumps(SMALL))
    paragraphs = Path(json.__file__).read_text().split("\n\n")
    (folder / "text.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in paragraphs))
    sizes = ["--vocab-size", "384", "--steps", "6", "--context", "32", "--device", "cpu"]
    return ["--data", folder / "text.jsonl", "--model", folder / "model.json", *sizes]


@pytest.fixture(scope="session")
def whole_run(tmp_path_factory, flags):
    out = tmp_path_factory.mktemp("whole")
    assert tercet("train", *flags, "--out", out) == 0
    return out


@pytest.fixture
def quick(monkeypatch):
    """Without the picture and the long sample, which take longer than these runs."""
    monkeypatch.setattr(report, "plot_losses", lambda *_: None)
    how = sampling.Sampling
    monkeypatch.setattr(sampling, "Sampling", lambda count, *rest: how(min(count, 20), *rest))
