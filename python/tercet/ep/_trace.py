"""Routing traces: which experts each token chose. docs/ep-simulate.md gives the format."""

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save
from torch import Tensor

_FORMAT = "tercet-routing"
_VERSION = 1
_MOST_EXPERTS = 4096
_MOST_RANKS = 4096
_KEY = re.compile(r"(\d{1,9})/(\d{1,9})/(\d{1,9})", re.ASCII)


class Routing(NamedTuple):
    """One call of one layer."""

    step: int
    layer: int
    ids: list[Tensor]  # int32 [tokens, top_k] for each rank


class Trace(NamedTuple):
    experts: int
    top_k: int
    calls: list[Routing]  # by step, then by layer


class TraceWriter:
    """The file appears, whole, at `close`."""

    def __init__(self, path: str | os.PathLike[str], *, experts: int, top_k: int) -> None:
        self._path, self._experts, self._top_k = Path(path), experts, top_k
        self._tensors: dict[str, Tensor] = {}

    def add(self, step: int, layer: int, ids: Sequence[Tensor]) -> None:
        """Further passes of a step through a layer add to its tokens."""
        for rank, own in enumerate(ids):
            key, rows = f"{step}/{layer}/{rank}", own.detach().reshape(-1, self._top_k).to("cpu", torch.int16)
            self._tensors[key] = torch.cat([self._tensors.get(key, rows[:0]), rows])

    def close(self) -> None:
        partial = self._path.with_name(f"{self._path.name}.partial")
        about = {"format": _FORMAT, "version": str(_VERSION), "experts": str(self._experts)}
        partial.write_bytes(save(self._tensors, about))
        partial.replace(self._path)


def is_trace(path: Path) -> bool:
    try:
        with safe_open(path, "pt") as file:
            return bool((file.metadata() or {}).get("format") == _FORMAT)
    except (SafetensorError, OSError):
        return False


def read_trace(path: Path) -> Trace:
    try:
        with path.open("rb"), safe_open(path, "pt") as file:  # Python's own errors name the file and the cause
            about = file.metadata() or {}
        return _trace_of(_experts_in(about), load_file(path))
    except SafetensorError as error:
        raise ValueError(f"{path} is not a routing trace, which is a safetensors file: {error}") from error
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from error


def _experts_in(about: dict[str, str]) -> int:
    if about.get("format") != _FORMAT:
        raise ValueError(f'it is not a routing trace: its metadata lacks "format": "{_FORMAT}"')
    if about.get("version") != str(_VERSION):
        raise ValueError(f"it has version {about.get('version')}, and this release reads version {_VERSION}")
    text = about.get("experts", "")
    if not (text.isdecimal() and 1 <= int(text) <= _MOST_EXPERTS):
        raise ValueError(f'"experts" in its metadata must be from 1 to {_MOST_EXPERTS}, not {text!r}')
    return int(text)


def _trace_of(experts: int, tensors: dict[str, Tensor]) -> Trace:
    calls: dict[tuple[int, int], dict[int, Tensor]] = {}
    for key, given in tensors.items():
        if not (match := _KEY.fullmatch(key)):
            raise ValueError(f"a tensor must be named STEP/LAYER/RANK, not {key!r}")
        if given.ndim != 2 or given.is_floating_point() or given.is_complex() or given.dtype == torch.bool:
            raise ValueError(f"{key} must be integers [tokens, top_k], not {given.dtype} {list(given.shape)}")
        ids = given.long()
        if len(bad := ids[(ids < -1) | (ids >= experts)]):
            raise ValueError(f"{key} names expert {int(bad[0])}; ids are from 0 to {experts - 1}, or -1 for none")
        step, layer, rank = map(int, match.groups())
        if rank >= _MOST_RANKS:
            raise ValueError(f"{key} names rank {rank}; a trace has at most {_MOST_RANKS} ranks")
        calls.setdefault((step, layer), {})[rank] = ids.int()
    widths = sorted({ids.shape[1] for ids in tensors.values()})
    if len(widths) != 1:
        raise ValueError(f"its tensors disagree on top_k: {widths}" if widths else "it holds no routing")
    ranks, none = range(max(map(max, calls.values())) + 1), torch.empty(0, widths[0], dtype=torch.int32)
    ordered = [Routing(*call, [ids.get(rank, none) for rank in ranks]) for call, ids in sorted(calls.items())]
    return Trace(experts, widths[0], ordered)
