"""When a run saves, and what: the sharded checkpoint, and then the whole model."""

import time
from pathlib import Path

from tercet.model import LanguageModel, checkpoint
from tercet.train import run_folder, sharded
from tercet.train.logs import last_note
from tercet.train.loop import Trainer
from tercet.train.progress import Progress
from tercet.train.ranks import Ranks
from tercet.train.tokenizer import Tokenizer

_INTERVAL_S = 60
_TRAINING_PER_SAVING = 20  # a large model's checkpoints come less often


class Saver:
    """Every rank must call `save` and `export`."""

    def __init__(
        self, directory: Path, steps: int, ranks: Ranks, tokenizer: Tokenizer, *, is_chat: bool, becomes_latest: bool
    ) -> None:
        self.steps = steps  # of the newest checkpoint
        self.whole: LanguageModel | None = None  # on the first rank, the model as it was last exported
        self._directory, self._ranks, self._tokenizer = directory, ranks, tokenizer
        self._is_chat, self._becomes_latest = is_chat, becomes_latest
        self._due = time.monotonic() + _INTERVAL_S

    def is_due(self, step: int, every: int | None) -> bool:
        return step % every == 0 if every else time.monotonic() > self._due

    def save(self, trainer: Trainer, progress: Progress) -> None:
        start = time.monotonic()
        sharded.save(self._directory / run_folder.STATE, trainer, progress, self._ranks)
        self.steps = progress.steps
        self.export(trainer)
        self._ranks.wait()
        now = time.monotonic()
        self._due = now + max(_INTERVAL_S, _TRAINING_PER_SAVING * (now - start))

    def export(self, trainer: Trainer) -> None:
        self.whole = self._ranks.whole(trainer.model)
        if not self._ranks.is_first:
            return
        is_first = not (self._directory / checkpoint.FILE_NAME).exists()
        if is_first:
            self._tokenizer.save(self._directory, chat=self._is_chat)
        checkpoint.save(self.whole, self._directory, overwrite=True)
        if is_first and self._becomes_latest:
            try:
                run_folder.mark_latest(self._directory)
            except OSError as error:
                last_note(f"{run_folder.LATEST} does not point to this run: {error.strerror or error}")
