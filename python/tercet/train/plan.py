"""A run's beginning: what it was asked to do, its data as tokens, and how far it had come if it is resumed."""

import contextlib
import dataclasses
import os
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Protocol

from tercet.model import Config, LanguageModel
from tercet.train import files, run_folder, sharded
from tercet.train.batches import Examples
from tercet.train.logs import Unit
from tercet.train.progress import Progress
from tercet.train.run_folder import LIVE, PLAN, STATE, SUMMARY
from tercet.train.settings import Settings
from tercet.train.tokenizer import ByteTokenizer, Tokenizer

TOKENS = Path(STATE, "tokens")

_VERSION = 1
_NO_PATH = "(given in Python)"
_PREPARED = TOKENS / "prepared.json"

Prepare = Callable[[Path], tuple[Tokenizer, Config]]  # writes the tokens into a folder
Sources = dict[str, str | None]  # the paths that a run reads, by the names of their arguments


@dataclasses.dataclass(frozen=True)
class Data:
    examples: Examples
    unit: Unit
    description: str
    passes: float  # of the whole run over the examples


@dataclasses.dataclass(frozen=True)
class Losses:
    """Held-out losses, in bits per unit."""

    levels: dict[str, float]  # by label, to print and draw
    fields: dict[str, float | None]  # for summary.json


class Stage(Protocol):
    """What differs between pretraining and fine-tuning."""

    command: str
    is_chat: bool
    learning_rate_share: float  # of the usual one, if none is chosen
    settings: Settings
    sources: Sources

    def config(self) -> Config:
        """Before the tokenizer has a say in it."""

    def open_sources(self) -> Prepare: ...

    def read_data(self, folder: Path) -> Data: ...

    def initialize(self, model: LanguageModel) -> None: ...

    def summarize(self, vocab_size: int, before: float | None, after: float | None) -> Losses: ...

    def print_sample(self, model: LanguageModel, tokenizer: Tokenizer) -> None: ...


@dataclasses.dataclass(frozen=True)
class Plan:
    command: str
    settings: Settings
    sources: Sources

    @classmethod
    def read(cls, directory: Path, command: str) -> "Plan | None":
        if not (directory / PLAN).is_file():
            return None
        fields = files.read_versioned(directory / PLAN, _VERSION, "command", "settings", "sources")
        if fields["command"] != command:
            raise ValueError(f"{directory} holds a run of `tercet {fields['command']}`, not of `tercet {command}`")
        return cls(command, Settings.from_json(fields["settings"]), fields["sources"])

    def check_continues(self, earlier: "Plan") -> None:
        self.settings.check_continues(earlier.settings)
        for name, path in self.sources.items():
            if (before := earlier.sources.get(name)) not in (path, _NO_PATH):
                raise ValueError(f"the run began with {before or 'the default'} as its {name}, not with {path}")


@dataclasses.dataclass(frozen=True)
class Start:
    directory: Path
    config: Config
    progress: Progress


def source_name(source: object) -> str | None:
    if isinstance(source, Path):
        return os.path.abspath(source)  # noqa: PTH100 (resolving a pipe's name would give another each time)
    return None if source is None else _NO_PATH


def begin(
    stage: Stage, out: Path | None, resume: bool, held: contextlib.ExitStack, check: Callable[[Config], None]
) -> Start | Path:
    """Takes the run's folder for as long as `held` lasts. The folder of a finished run is returned alone."""
    plan = Plan(stage.command, stage.settings, stage.sources)
    if not (resume and out and (earlier := Plan.read(out, stage.command))):
        check(stage.config())
        return _begin_anew(stage, plan, out, held)
    plan.check_continues(earlier)
    held.enter_context(run_folder.locked(out))
    if (out / SUMMARY).exists():
        return out
    run_folder.remove_partial_files(out)
    progress = sharded.newest(out / STATE)
    if not has_tokens(out):
        if progress:
            raise FileNotFoundError(f"the run cannot resume without its tokens, which were in {out / TOKENS}")
        _prepare(stage.open_sources(), out)
    return _start(out, progress)


def has_tokens(directory: Path) -> bool:
    return (directory / _PREPARED).exists()


def discard_working_files(directory: Path) -> None:
    for name in (TOKENS, LIVE):
        shutil.rmtree(directory / name, ignore_errors=True)


def _begin_anew(stage: Stage, plan: Plan, out: Path | None, held: contextlib.ExitStack) -> Start:
    if out:
        run_folder.check_unused(out)
    prepare = stage.open_sources()  # first, since the run's folder may lie inside the data
    is_new = out is None or not out.exists()
    directory = out or run_folder.make_default()
    held.enter_context(run_folder.locked(directory))
    run_folder.check_unused(directory)  # another run may have had the lock meanwhile
    if sharded.newest(directory / STATE):
        raise FileExistsError(f"{directory} holds an earlier run ({STATE}); choose another --out, or remove it")
    try:
        discard_working_files(directory)
        files.write_versioned(directory / PLAN, _VERSION, dataclasses.asdict(plan))
        _prepare(prepare, directory)
    except BaseException:
        run_folder.discard(directory, with_folder=is_new)
        raise
    return _start(directory, None)


def _prepare(prepare: Prepare, directory: Path) -> None:
    (directory / TOKENS).mkdir(exist_ok=True)
    progress = Progress()
    with progress.timing("data"):
        tokenizer, config = prepare(directory / TOKENS)
    run_folder.check_unused(directory, for_tokenizer=not isinstance(tokenizer, ByteTokenizer))
    tokenizer.save(directory / TOKENS)
    fields = {"config": dataclasses.asdict(config), "seconds": progress.seconds}
    files.write_versioned(directory / _PREPARED, _VERSION, fields)


def _start(directory: Path, progress: Progress | None) -> Start:
    fields = files.read_versioned(directory / _PREPARED, _VERSION, "config", "seconds")
    return Start(directory, Config(**fields["config"]), progress or Progress(seconds=fields["seconds"]))
