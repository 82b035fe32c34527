import json
import math

import numpy as np
import pytest
import tokenizers
import torch
from train_runs import SMALL, losses, scalars, summary, tercet

from tercet.model import preset
from tercet.train import loop, stages
from tercet.train.batches import Example
from tercet.train.ranks import Ranks
from tercet.train.settings import Settings

pytestmark = pytest.mark.usefixtures("quick")

SENTENCE = "the quick brown fox jumps over the lazy dog . "
CONFIG = preset("tiny", **{name: value for name, value in SMALL.items() if name != "preset"})
CPU = torch.device("cpu")


def test_a_run_records_its_losses_times_and_expert_load(whole_run):
    assert losses(whole_run)[0] == pytest.approx(math.log(384), abs=0.5)
    assert dict(scalars(whole_run, "train/loss")) == pytest.approx(dict(enumerate(losses(whole_run), start=1)))
    fields = summary(whole_run)
    assert scalars(whole_run, "held_out/loss") == [(6, pytest.approx(fields["heldout_loss"]))]
    assert set(fields["seconds"]) == {"data", "training", "checkpoints", "evaluation"}
    first, before, after = (np.array(fields["expert_load"][name]) for name in ("first_step", "before", "after"))
    assert (first.sum(), before.sum(), after.sum()) == (8 * 32 * 2, 6 * 8 * 32 * 2, 6 * 8 * 32 * 2)
    assert after.max() < before.max()


@pytest.mark.parametrize(
    ("how", "least", "most"),
    [(["--micro-batch-size", "3", "--recompute"], 0, 1e-5), (["--precision", "bf16"], 1e-6, 1e-2)],
)
def test_other_ways_to_compute_give_the_same_curve(tmp_path, monkeypatch, flags, whole_run, how, least, most):
    monkeypatch.setattr(loop, "_MOST_LOGITS", 384 * 50)
    assert tercet("train", *flags, *how, "--out", tmp_path) == 0
    assert least <= max(abs(a / b - 1) for a, b in zip(losses(tmp_path), losses(whole_run), strict=True)) < most


def test_a_packed_document_learns_nothing_of_its_neighbour():
    class Given:
        longest = 16

        def __init__(self, *rows):
            self.held_out_examples = lambda: [Example(np.array(row)) for row in rows]

    def loss(*rows):
        return loop.Trainer(CONFIG, Given(*rows), 255, Settings(), CPU, Ranks()).held_out_loss()

    assert loss([1, 2, 3, 255, 4, 5, 6]) == pytest.approx(loss([1, 2, 3, 255], [255, 4, 5, 6]), rel=1e-6)
    assert loss([1, 2, 3, 254, 4, 5, 6]) != pytest.approx(loss([1, 2, 3, 254], [254, 4, 5, 6]), rel=1e-4)


def test_a_model_over_the_users_tokenizer_recites_its_text(tmp_path, capsys):
    inner = tokenizers.Tokenizer(tokenizers.models.WordLevel(unk_token="?"))
    inner.pre_tokenizer, inner.decoder = tokenizers.pre_tokenizers.Metaspace(), tokenizers.decoders.Metaspace()
    inner.train_from_iterator([SENTENCE], tokenizers.trainers.WordLevelTrainer(special_tokens=["?"]))
    inner.save(str(tmp_path / "words.json"))
    settings = Settings(steps=30, context=16, model=CONFIG)
    result = stages.pretrain(tmp_path / "run", [SENTENCE * 99], settings, device=CPU, tokenizer=tmp_path / "words.json")
    assert result.summary == summary(tmp_path / "run")
    # Ten words in 46 bytes, of which one comes twice.
    assert result.summary["baseline_bits_per_byte"] == pytest.approx((math.log2(10) - 0.2) * 10 / 46, rel=0.05)
    capsys.readouterr()
    assert tercet("generate", result.directory, "the quick", "--max-tokens", "7", "--temperature", "0") == 0
    assert capsys.readouterr().out == "the quick brown fox jumps over the lazy dog\n"


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--model", "huge"], "neither a file nor one of tiny, small"),
        (["--model", "k3"], "choose a smaller model"),
        (["--model", "typo.json"], "Config has no field widht"),
        (["--tokenizer", "typo.json"], "is not a tokenizer.json"),
        (["--vocab-size", "260"], "at least 269"),
        (["--ranks", "4", "--expert-ranks", "3"], "must divide"),
        (["--ranks", "3", "--micro-batch-size", "1"], "must be a multiple of the 3 ranks"),
    ],
)
def test_a_bad_choice_is_named_and_leaves_no_folder(tmp_path, monkeypatch, flags, capsys, arguments, cause):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "typo.json").write_text(json.dumps({"widht": 64}))
    assert tercet("train", *flags[:2], *arguments, "--out", "run") == 1
    assert cause in capsys.readouterr().err
    assert not (tmp_path / "run").exists()


def test_a_tokenizer_in_the_output_folder_is_not_overwritten(tmp_path, flags):
    (tmp_path / "tokenizer.json").write_text("mine")
    assert tercet("train", *flags, "--out", tmp_path) == 1
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("tokenizer.json", "mine")]
