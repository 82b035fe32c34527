"""A model on disk: one safetensors file, whose metadata holds the format's version and the configuration."""

import dataclasses
import json
import os
import shutil
import uuid
from pathlib import Path

import safetensors
import safetensors.torch
import torch

from tercet.model.config import Config, VisionConfig
from tercet.model.language_model import LanguageModel

FILE_NAME = "model.safetensors"
VERSION = 1

# The fields of the first release. A later one is written only if it is in use, so that release reads what it can run.
_FIRST_FIELDS = frozenset(
    {"vocab_size", "width", "layers", "norm_epsilon", "feed_forward_width", "experts", "experts_per_token"}
    | {"expert_width", "kda_heads", "kda_head_size", "convolution_width", "gate_lower_bound"}
    | {"mla_every", "mla_heads", "mla_head_size", "mla_latent_width"}
)


def save(model: LanguageModel, directory: str | os.PathLike[str], *, overwrite: bool = False) -> Path:
    """Writes `directory`/model.safetensors, whole or not at all, and returns its path."""
    path = Path(directory) / FILE_NAME
    if path.exists() and not overwrite:
        raise FileExistsError(f"{path} exists; pass overwrite=True to replace it")
    tensors = whole_state(model)
    path.parent.mkdir(parents=True, exist_ok=True)
    metadata = {
        "format": "pt",  # the key and value that Hugging Face's tools look for
        "tercet.version": str(VERSION),
        "tercet.config": _write_config(model.config),
    }
    partial = path.with_name(f".{FILE_NAME}.{uuid.uuid4().hex}")
    partial.mkdir()  # a folder, since safetensors may make a temporary file of its own
    try:
        write_tensors(tensors, partial / FILE_NAME, metadata)
        (partial / FILE_NAME).replace(path)
    finally:
        shutil.rmtree(partial, ignore_errors=True)
    return path


def load(path: str | os.PathLike[str]) -> LanguageModel:
    """Reads a checkpoint, given its directory or its file, onto the CPU, in float32."""
    file = Path(path) / FILE_NAME if Path(path).is_dir() else Path(path)
    if not file.is_file():
        raise FileNotFoundError(f"there is no checkpoint at {file}")
    try:
        with safetensors.safe_open(file, framework="pt") as reader:
            config = _read_config(reader.metadata() or {})
            tensors = {name: reader.get_tensor(name) for name in reader.keys()}  # noqa: SIM118 (not a dict)
        tensors = {name: x.float() if x.is_floating_point() else x for name, x in tensors.items()}
        check_finite(tensors)
        if (layers := config.layers + (config.vision.layers if config.vision else 0)) > len(tensors):
            raise ValueError(f"its {len(tensors)} tensors are too few for {layers} layers")
        with torch.device("meta"):
            model = LanguageModel(config)
        model.load_state_dict(tensors, assign=True)
    except (safetensors.SafetensorError, ValueError, TypeError, RuntimeError) as error:
        raise ValueError(f"cannot load {file}: {error}") from error
    return model


def is_ours(path: Path) -> bool:
    """Whether a folder or file holds a checkpoint that `save` wrote."""
    try:
        with safetensors.safe_open(path / FILE_NAME if path.is_dir() else path, framework="pt") as reader:
            return "tercet.version" in (reader.metadata() or {})
    except (safetensors.SafetensorError, OSError):
        return False


def write_tensors(tensors: dict[str, torch.Tensor], path: Path, metadata: dict[str, str]) -> None:
    """Without a copy in memory, synced, and with the mode of any other new file."""
    path.touch()
    mode = path.stat().st_mode
    try:
        safetensors.torch.save_file(tensors, path, metadata)
    except safetensors.SafetensorError as error:
        raise OSError(f"cannot write {path}: {error}") from error
    path.chmod(mode)
    with path.open("rb") as file:
        os.fsync(file.fileno())


def whole_state(model: LanguageModel) -> dict[str, torch.Tensor]:
    """The model's tensors on the CPU, if they are fit to be stored."""
    if any(len(layer.own_experts) < model.config.experts for layer in model._routed_experts()):
        raise ValueError("this rank holds only some of the model's experts, so it cannot save the model")
    tensors = {name: tensor.cpu().contiguous() for name, tensor in model.state_dict().items()}
    check_finite(tensors)  # such a file would not load, and might replace one that does
    return tensors


def check_finite(tensors: dict[str, torch.Tensor]) -> None:
    for name, tensor in tensors.items():
        if not tensor.float().isfinite().all():
            raise ValueError(f"the weight {name} holds NaN or infinity")


def _write_config(config: Config) -> str:
    fields, defaults = dataclasses.asdict(config), dataclasses.asdict(Config())
    return json.dumps({name: x for name, x in fields.items() if name in _FIRST_FIELDS or x != defaults[name]})


def _read_config(metadata: dict[str, str]) -> Config:
    version = metadata.get("tercet.version")
    if version is None or "tercet.config" not in metadata:
        raise ValueError("it is not a Tercet checkpoint; import_kimi_linear reads Hugging Face's Kimi Linear")
    if version != str(VERSION):
        raise ValueError(f"its format is version {version}, and this release reads version {VERSION}; upgrade Tercet")
    fields = json.loads(metadata["tercet.config"])
    unknown = set(fields) - {field.name for field in dataclasses.fields(Config)}
    if isinstance(fields, dict) and isinstance(fields.get("vision"), dict):
        known = {field.name for field in dataclasses.fields(VisionConfig)}
        unknown |= {f"vision.{name}" for name in set(fields["vision"]) - known}
    if unknown:
        raise ValueError(
            f"its model has settings that this release lacks ({', '.join(sorted(unknown))}); upgrade Tercet"
        )
    return Config(**fields)
