import json
import os
from pathlib import Path

import pytest
import safetensors
import safetensors.torch
import torch

from tercet.model import LanguageModel, generate, load, save

# Written by the first release, with the logits that it computed. Every later release must read it: never rewrite it.
VERSION_1 = Path(__file__).parent / "version_1"


@pytest.mark.parametrize("folder", [VERSION_1, VERSION_1.with_name("version_1_sparse")])
def test_a_version_1_checkpoint_gives_the_logits_that_it_always_gave(folder):
    expected = json.loads((folder / "logits.json").read_text())
    logits = load(folder)(torch.tensor([expected["tokens"]]))[0, -1]
    torch.testing.assert_close(logits, torch.tensor(expected["last_logits"]), rtol=0, atol=1e-4)


def test_a_version_1_checkpoint_with_every_part_of_k3_gives_the_logits_that_it_always_gave():
    folder = VERSION_1.with_name("version_1_k3")
    expected = json.loads((folder / "logits.json").read_text())
    logits = load(folder)(torch.tensor([expected["tokens"]]), images=torch.tensor([expected["image"]]))[0, -1]
    torch.testing.assert_close(logits, torch.tensor(expected["last_logits"]), rtol=0, atol=1e-4)


def test_a_model_that_the_first_release_can_run_is_saved_with_only_its_settings(tmp_path):
    source = VERSION_1.with_name("version_1_sparse") / "model.safetensors"
    before, after = (safetensors.safe_open(file, "pt").metadata() for file in (source, save(load(source), tmp_path)))
    assert json.loads(after["tercet.config"]) == json.loads(before["tercet.config"])


@pytest.mark.parametrize("folder", [VERSION_1, VERSION_1.with_name("version_1_k3")])
def test_round_trip(tmp_path, folder):
    model = LanguageModel(load(folder).config)
    path = save(model, tmp_path / "new" / "folder")
    for loaded in (load(path), load(str(path.parent))):
        assert loaded.config == model.config
        torch.testing.assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)
        assert all(parameter.requires_grad for parameter in loaded.parameters())


def test_saving_replaces_nothing_unasked_and_a_failed_save_keeps_the_old_file(tmp_path, monkeypatch):
    model = load(VERSION_1)
    path = save(model, tmp_path)
    before = path.read_bytes()
    other = LanguageModel(model.config)
    with pytest.raises(FileExistsError, match="overwrite=True"):
        save(other, tmp_path)

    def disk_full(_):
        raise OSError("No space left on device")

    monkeypatch.setattr(os, "fsync", disk_full)
    with pytest.raises(OSError, match="No space"):
        save(other, tmp_path, overwrite=True)
    assert list(tmp_path.iterdir()) == [path]
    assert path.read_bytes() == before


@pytest.mark.parametrize(
    ("version", "settings", "message"),
    [
        (None, {}, "not a Tercet checkpoint"),
        ("2", {}, "version 2.*upgrade"),
        ("1", {"towers": 8}, r"lacks \(towers\)"),
        ("1", {"vision": {"image_token": 0, "frames": 4}}, r"lacks \(vision\.frames\)"),
        ("1", {"vision": {"image_token": 0, "layers": 10**9}}, "too few"),
        ("1", {"width": 12}, "size mismatch"),
        ("1", {"width": "wide"}, "width must be"),
        ("1", {"layers": 10**9}, "too few"),
    ],
)
def test_a_file_that_cannot_be_used_says_why(tmp_path, version, settings, message):
    source = VERSION_1 / "model.safetensors"
    with safetensors.safe_open(source, "pt") as reader:
        config = json.loads(reader.metadata()["tercet.config"]) | settings
    metadata = {"tercet.version": version, "tercet.config": json.dumps(config)} if version else None
    safetensors.torch.save_file(safetensors.torch.load_file(source), tmp_path / source.name, metadata)
    with pytest.raises(ValueError, match=message):
        load(tmp_path)


def test_a_missing_or_cut_file_is_named(tmp_path):
    with pytest.raises(FileNotFoundError, match="no checkpoint"):
        load(tmp_path)
    (tmp_path / "model.safetensors").write_bytes((VERSION_1 / "model.safetensors").read_bytes()[:-10])
    with pytest.raises(ValueError, match=r"cannot load .*model\.safetensors"):
        load(tmp_path)


@pytest.mark.parametrize("value", [torch.nan, -torch.inf])
def test_weights_that_are_not_finite_are_neither_saved_nor_loaded(tmp_path, value):
    model = load(VERSION_1)
    path = save(model, tmp_path)
    model.head.weight.data[1, 1] = value
    with pytest.raises(ValueError, match=r"head\.weight holds NaN or infinity"):
        save(model, tmp_path, overwrite=True)
    assert load(path).head.weight.isfinite().all()
    with safetensors.safe_open(path, "pt") as reader:
        metadata = reader.metadata()
    safetensors.torch.save_file(model.state_dict(), tmp_path / "damaged", metadata)
    with pytest.raises(ValueError, match=r"cannot load .*head\.weight holds NaN or infinity"):
        load(tmp_path / "damaged")


@pytest.mark.parametrize("temperature", [0, 1])
def test_finite_weights_that_overflow_give_no_sample(temperature):
    model = load(VERSION_1)
    model.norm.weight.data.fill_(1e30)
    model.head.weight.data.mul_(1e30)
    with pytest.raises(FloatingPointError, match="logits are not finite"):
        next(generate(model, [1], max_tokens=1, temperature=temperature))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_a_checkpoint_of_any_float_type_runs_on_the_cpu(tmp_path, dtype):
    model, tokens = load(VERSION_1).to(dtype), torch.tensor([[1, 2, 3]])
    torch.testing.assert_close(load(save(model, tmp_path))(tokens), model.float()(tokens))
