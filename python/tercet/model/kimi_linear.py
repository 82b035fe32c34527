"""Hugging Face's Kimi Linear checkpoints, in and out. One table of names serves both ways."""

import contextlib
import json
import os
import shutil
import uuid
from pathlib import Path
from typing import Any, NamedTuple

import safetensors
import torch
from torch import Tensor

from tercet.model import kimi_linear_config
from tercet.model.checkpoint import check_finite, whole_state, write_tensors
from tercet.model.config import Config
from tercet.model.language_model import LanguageModel

_INDEX = "model.safetensors.index.json"
_SHARD_BYTES = 5 * 10**9
_ALWAYS_FLOAT32 = ("A_log", "dt_bias", "bias")  # small, and rounding them changes the decay and the routing

# Their name, and ours, for the tensors that are the same in both.
_MODEL = {"model.embed_tokens": "embedding", "model.norm": "norm", "lm_head": "head"}
_NORMS = {"input_layernorm": "attention_norm", "post_attention_layernorm": "feed_forward_norm"}
_KDA = {
    "f_a_proj": "decay_down",
    "f_b_proj": "decay_up",
    "b_proj": "beta",
    "g_a_proj": "gate_down",
    "g_b_proj": "gate",
    "o_norm": "norm",
    "o_proj": "output",
}
_MLA = {"kv_a_proj_with_mqa": "latent", "kv_a_layernorm": "latent_norm", "o_proj": "output"}
_QUERY_LATENT = {"q_a_proj": "query_latent", "q_a_layernorm": "query_norm", "q_b_proj": "query"}
_FEED_FORWARD = {"gate_proj": "gate", "up_proj": "up", "down_proj": "output"}


class _Interleaved(NamedTuple):
    """Their one matrix for MLA's keys and values, which takes a head's rows from each of our two in turn."""

    key: Tensor  # [heads, size, latent width]
    value: Tensor

    @property
    def shape(self) -> torch.Size:
        return torch.Size(((self.key.numel() + self.value.numel()) // self.key.shape[2], self.key.shape[2]))

    def clone(self) -> Tensor:
        return torch.cat([self.key, self.value], dim=1).flatten(0, 1)

    def copy_(self, source: Tensor) -> None:
        heads = source.unflatten(0, (len(self.key), -1))
        self.key.copy_(heads[:, : self.key.shape[1]])
        self.value.copy_(heads[:, self.key.shape[1] :])


_Views = dict[str, Tensor | _Interleaved]


def import_kimi_linear(directory: str | os.PathLike[str], *, dtype: torch.dtype = torch.float32) -> LanguageModel:
    """Reads a folder with config.json and safetensors files onto the CPU, one tensor at a time."""
    folder = Path(directory)
    if not (folder / "config.json").is_file():
        raise FileNotFoundError(f"there is no config.json in {folder}")
    try:
        with contextlib.ExitStack() as files:
            readers = [files.enter_context(safetensors.safe_open(path, "pt")) for path in _weight_files(folder)]
            stored = {_plain_name(name): (reader, name) for reader in readers for name in reader.keys()}  # noqa: SIM118
            config = kimi_linear_config.read(_read_json(folder / "config.json"), len(stored))
            with torch.device("meta"):
                model = LanguageModel(config)
            is_stacked = any(name.endswith((".conv1d.weight", ".gate_up_proj")) for name in stored)
            _check_shapes(_views(config, model.state_dict(), is_stacked), stored)
            state = {
                name: torch.empty(x.shape, dtype=torch.float32 if name.endswith(_ALWAYS_FLOAT32) else dtype)
                for name, x in model.state_dict().items()
            }
            for their_name, view in _views(config, state, is_stacked).items():
                reader, name = stored[_plain_name(their_name)]
                view.copy_(reader.get_tensor(name))
        check_finite(state)
    except (safetensors.SafetensorError, ValueError, TypeError) as error:
        raise ValueError(f"cannot import {folder}: {error}") from error
    model.load_state_dict(state, assign=True)
    return model


def export_kimi_linear(model: LanguageModel, directory: str | os.PathLike[str]) -> None:
    """Writes a new or empty folder, whole or not at all, in the layout of Moonshot's released checkpoint."""
    folder = Path(directory).resolve()
    settings = kimi_linear_config.write(model.config) | {"dtype": str(model.head.weight.dtype).removeprefix("torch.")}
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise FileExistsError(f"{folder} exists, and is not an empty folder")
    views = _views(model.config, whole_state(model), is_stacked=False)
    partial = folder.with_name(f".{folder.name}.{uuid.uuid4().hex}")
    partial.mkdir(parents=True)
    try:
        _write_weights(views, model.head.weight.itemsize, partial)
        (partial / "config.json").write_text(json.dumps(settings, indent=2) + "\n")
        partial.replace(folder)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def _views(config: Config, state: dict[str, Tensor], is_stacked: bool) -> _Views:
    """Each of their tensors as a view of ours. transformers can also save some `is_stacked`, as it holds them."""
    views = _weights(_MODEL, state)
    for layer in range(config.layers):
        block = _under(f"blocks.{layer}.", state)
        attention = _under("attention.", block)
        attention_views = _mla_views(config, attention) if config.is_mla(layer) else _kda_views(attention, is_stacked)
        feed_forward = _weights(_FEED_FORWARD, _under("feed_forward.", block))
        parts = {"": _weights(_NORMS, block), "self_attn.": attention_views}
        if config.is_sparse(layer):
            parts["block_sparse_moe."] = _expert_views(_under("experts.", block), is_stacked)
            parts["block_sparse_moe.shared_experts."] = feed_forward
        else:
            parts["mlp."] = feed_forward
        views |= {f"model.layers.{layer}.{part}{name}": x for part in parts for name, x in parts[part].items()}
    return views


def _kda_views(state: dict[str, Tensor], is_stacked: bool) -> _Views:
    views = _weights(_KDA, state) | {"A_log": state["A_log"].view(1, 1, -1, 1), "dt_bias": state["dt_bias"]}
    views |= {f"{name}_proj.weight": x for name, x in zip("qkv", state["qkv.weight"].chunk(3), strict=True)}
    filters = state["convolution.weight"][:, None]
    if is_stacked:
        return views | {"conv1d.weight": filters}
    return views | {f"{name}_conv1d.weight": x for name, x in zip("qkv", filters.chunk(3), strict=True)}


def _mla_views(config: Config, state: dict[str, Tensor]) -> _Views:
    views = _weights(_MLA | (_QUERY_LATENT if config.mla_query_width else {"q_proj": "query"}), state)
    key, value = (state[f"{name}.weight"].unflatten(0, (config.mla_heads, -1)) for name in ("key", "value"))
    return views | {"kv_b_proj.weight": _Interleaved(key, value)}


def _expert_views(state: dict[str, Tensor], is_stacked: bool) -> _Views:
    router, gate_up, down = state["router.weight"], state["gate_up"], state["down"]
    views: _Views = {"gate.weight": router, "gate.e_score_correction_bias": state.get("bias", torch.zeros(len(router)))}
    if is_stacked:
        return views | {"experts.gate_up_proj": gate_up, "experts.down_proj": down}
    for name, matrices in zip(("w1", "w3", "w2"), (*gate_up.chunk(2, dim=1), down), strict=True):
        views |= {f"experts.{expert}.{name}.weight": matrix for expert, matrix in enumerate(matrices)}
    return views


def _weights(names: dict[str, str], state: dict[str, Tensor]) -> _Views:
    return {f"{theirs}.weight": state[f"{ours}.weight"] for theirs, ours in names.items()}


def _under(prefix: str, state: dict[str, Tensor]) -> dict[str, Tensor]:
    return {name.removeprefix(prefix): x for name, x in state.items() if name.startswith(prefix)}


def _plain_name(name: str) -> str:
    """The same for each of the spellings that Moonshot and transformers write."""
    return name.replace(".block_sparse_moe.", ".mlp.").replace(".forget_gate.", ".")


def _check_shapes(views: _Views, stored: dict[str, tuple[Any, str]]) -> None:
    for their_name, view in views.items():
        if _plain_name(their_name) not in stored:
            raise ValueError(f"it lacks the tensor {their_name}")
        reader, name = stored[_plain_name(their_name)]
        if (shape := reader.get_slice(name).get_shape()) != list(view.shape):
            raise ValueError(f"{name} is {shape}, but config.json makes it {list(view.shape)}")
    if unused := set(stored) - set(map(_plain_name, views)):
        raise ValueError(f"config.json has no place for the tensor {stored[min(unused)][1]}")


def _read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path.name} is not JSON: {error}") from error


def _weight_files(folder: Path) -> list[Path]:
    if (folder / "model.safetensors").is_file():
        return [folder / "model.safetensors"]
    if not (folder / _INDEX).is_file():
        raise FileNotFoundError(f"{folder} has neither model.safetensors nor {_INDEX}")
    index = _read_json(folder / _INDEX)
    if not isinstance(index, dict) or not isinstance(index.get("weight_map"), dict):
        raise ValueError(f"{_INDEX} has no weight_map")
    names = sorted(set(index["weight_map"].values()))
    if missing := [name for name in names if Path(name).name != name or not (folder / name).is_file()]:
        raise FileNotFoundError(f"{folder} lacks {missing[0]}, which {_INDEX} names")
    return [folder / name for name in names]


def _write_weights(views: _Views, item_bytes: int, folder: Path) -> None:
    shards: dict[int, list[str]] = {}
    total = 0
    for name, view in views.items():
        shards.setdefault(total // _SHARD_BYTES, []).append(name)
        total += view.shape.numel() * item_bytes
    files: dict[str, str] = {}
    for number, names in enumerate(shards.values(), 1):
        file = f"model-{number:05}-of-{len(shards):05}.safetensors" if len(shards) > 1 else "model.safetensors"
        write_tensors({name: views[name].clone() for name in names}, folder / file, {"format": "pt"})
        files |= dict.fromkeys(names, file)
    if len(shards) > 1:
        (folder / _INDEX).write_text(json.dumps({"metadata": {"total_size": total}, "weight_map": files}, indent=2))
