"""The checkpoints that a run resumes from: weights and AdamW's moments, through torch.distributed.checkpoint.

Each rank writes its share into a folder that gets its name, step-N, only when it is whole."""

import contextlib
import dataclasses
import shutil
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from torch import Tensor
from torch.distributed.checkpoint.api import CheckpointException
from torch.distributed.checkpoint.state_dict_loader import load as load_shards
from torch.distributed.checkpoint.state_dict_saver import save as save_shards
from torch.distributed.tensor import DTensor

from tercet.train import files
from tercet.train.loop import MOMENTS, Trainer
from tercet.train.progress import Progress
from tercet.train.ranks import Ranks
from tercet.train.shard_reader import ShardReader, write_checksums

_VERSION = 1
_PROGRESS = "progress.json"
_PARTIAL = "partial"


def newest(folder: Path) -> Progress | None:
    """Clears away what a killed run left half written."""
    shutil.rmtree(folder / _PARTIAL, ignore_errors=True)
    if not (steps := _saved_steps(folder)):
        return None
    names = [field.name for field in dataclasses.fields(Progress) if field.name != "experts"]
    return Progress(**files.read_versioned(folder / f"step-{steps[-1]}" / _PROGRESS, _VERSION, *names))


def saved_steps(folder: Path) -> int:
    return max(_saved_steps(folder), default=0)


def save(folder: Path, trainer: Trainer, progress: Progress, ranks: Ranks) -> None:
    """Collective. Earlier checkpoints go once this one is whole."""
    partial = folder / _PARTIAL
    with _explained(f"cannot write {partial}"):
        save_shards(_state(trainer), checkpoint_id=partial, process_group=ranks.patient_world, no_dist=ranks.size == 1)
    write_checksums(partial, ranks)
    ranks.wait()
    if ranks.is_first:
        fields = {name: value for name, value in dataclasses.asdict(progress).items() if name != "experts" or value}
        files.write_versioned(partial / _PROGRESS, _VERSION, fields)
        files.sync_folder(partial)
        partial.rename(folder / f"step-{progress.steps}")
        files.sync_folder(folder)
        for step in _saved_steps(folder)[:-1]:
            shutil.rmtree(folder / f"step-{step}")


def load(folder: Path, trainer: Trainer, steps: int, ranks: Ranks) -> None:
    """Collective, on any number of ranks."""
    path, trainer.steps_done = folder / f"step-{steps}", steps
    state, reader = _state(trainer), ShardReader(path, ranks)
    with _explained(f"cannot read {path}"):
        load_shards(state, storage_reader=reader, process_group=ranks.patient_world, no_dist=ranks.size == 1)


def _saved_steps(folder: Path) -> list[int]:
    numbers = (path.name.removeprefix("step-") for path in folder.glob("step-*"))
    return sorted(int(number) for number in numbers if number.isdecimal())


def _state(trainer: Trainer) -> dict[str, Any]:
    """Views of the live tensors, so that loading into them is all that there is to do."""
    weights = trainer.model.state_dict()
    state: dict[str, Any] = {"model": weights, **{moment: {} for moment in MOMENTS}}
    for name, parameter in trainer.model.named_parameters():
        for moment, own in trainer.moments(parameter).items():
            state[moment][name] = _sharded_like(weights[name], own)
    return state


def _sharded_like(weight: Tensor, own: Tensor) -> Tensor:
    if not isinstance(weight, DTensor):
        return own
    return DTensor.from_local(own, weight.device_mesh, weight.placements, shape=weight.shape, stride=weight.stride())


@contextlib.contextmanager
def _explained(action: str) -> Iterator[None]:
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is (disabled|unavailable)")
            yield
    except CheckpointException as error:
        rank, (cause, _) = min(error.failures.items())
        raise OSError(f"{action}{f' on rank {rank}' if rank else ''}: {cause}") from error
