"""`--record-routing`: each token's experts, in stretches of consecutive steps that are spread over the run."""

import contextlib
import tempfile
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor

from tercet.ep._trace import TraceWriter, is_trace
from tercet.model import Config, LanguageModel
from tercet.train.logs import last_note
from tercet.train.ranks import Ranks

_MOST_IDS = 1 << 25  # of two bytes each
_MOST_STRETCHES = 8
_LONGEST_STRETCH = 16


def chosen_steps(steps: range, ids_per_step: int) -> list[int]:
    """The last stretch ends with the last step. There are two steps even if they are too large."""
    affordable = min(len(steps), max(2, _MOST_IDS // ids_per_step))
    length = min(affordable, _LONGEST_STRETCH)
    count = min(affordable // max(length, 1), _MOST_STRETCHES)
    starts = (
        (len(steps) - length) * index // (count - 1) if count > 1 else len(steps) - length for index in range(count)
    )
    return [step for start in starts for step in steps[start : start + length]]


def check_recordable(config: Config) -> None:
    if not any(map(config.is_sparse, range(config.layers))):
        raise ValueError("--record-routing needs a model with experts")


def check_writable(path: Path) -> None:
    if path.is_dir():
        raise IsADirectoryError(f"--record-routing {path} is a folder; name a file")
    if path.exists() and not (path.is_file() and (not path.stat().st_size or is_trace(path))):
        raise FileExistsError(f"--record-routing would replace {path}, which is not a routing trace")
    try:
        tempfile.TemporaryFile(dir=next(folder for folder in path.absolute().parents if folder.exists())).close()
    except OSError as error:
        raise OSError(f"--record-routing cannot write {path}: {error.strerror}") from error


class RoutingRecord:
    """Every rank has one, and the first writes. The file is brought up to date after each stretch."""

    def __init__(self, path: Path, config: Config, steps: range, tokens_per_step: int, ranks: Ranks) -> None:
        self._path, self._ranks = path, ranks
        self._layers = [index for index in range(config.layers) if config.is_sparse(index)]
        ids_per_token = len(self._layers) * config.experts_per_token
        self._steps = set(chosen_steps(steps, tokens_per_step * ids_per_token))
        is_too_large = 2 * tokens_per_step * ids_per_token > _MOST_IDS
        self._most_tokens = _MOST_IDS // (2 * ids_per_token * ranks.size) if is_too_large else None  # of a rank
        self._writer = TraceWriter(path, experts=config.experts, top_k=config.experts_per_token)
        self._none = torch.empty(0, config.experts_per_token, dtype=torch.int16)
        self._is_written = True

    @contextlib.contextmanager
    def during(self, step: int, model: LanguageModel) -> Iterator[None]:
        if step not in self._steps:
            yield
            return
        with contextlib.ExitStack() as stack:
            seen = [stack.enter_context(layer.tally.keeping_ids()) for layer in model._routed_experts()]
            yield
        everyone = self._ranks.to_first([self._joined(passes) for passes in seen])
        if self._ranks.is_first:
            for index, layer in enumerate(self._layers):
                self._writer.add(step, layer, [own[index] for own in everyone])
            self._is_written = False
            if step + 1 not in self._steps:
                self.write()

    def write(self) -> None:
        if not self._is_written:
            self._is_written = True
            try:
                self._path.parent.mkdir(parents=True, exist_ok=True)
                self._writer.close()
            except OSError as error:  # the run is worth more than its trace
                last_note(f"the routing could not be written to {self._path}: {error.strerror}")

    def _joined(self, passes: list[Tensor]) -> Tensor:
        rows = torch.cat([self._none, *(ids.flatten(0, -2).to("cpu", torch.int16) for ids in passes)])
        return rows[: self._most_tokens].clone()
