"""Pretraining and fine-tuning as functions, in this process.

With `resume`, each goes on with the run in `out` if there is one, and returns at once if that is finished. A signal
saves the run and raises `Stopped`."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch

from tercet.train import job
from tercet.train.finetuning import Finetuning
from tercet.train.job import Result, Stopped
from tercet.train.pretraining import Pretraining
from tercet.train.ranks import Ranks
from tercet.train.settings import Settings
from tercet.train.tokenizer import Tokenizer

__all__ = ["Result", "Stopped", "finetune", "pretrain"]


def pretrain(
    out: Path,
    documents: Path | Iterable[str] | None,
    settings: Settings,
    *,
    device: torch.device,
    tokenizer: Path | Tokenizer | None = None,
    resume: bool = False,
) -> Result:
    """Without `documents`, on the source of Python's standard library."""
    return job.run(Pretraining(documents, tokenizer, settings), out, device, Ranks(), resume=resume)


def finetune(
    out: Path,
    base: Path,
    conversations: Path | Iterable[Mapping[str, Any]],
    settings: Settings,
    *,
    device: torch.device,
    resume: bool = False,
) -> Result:
    return job.run(Finetuning(base, conversations, settings), out, device, Ranks(), resume=resume)
