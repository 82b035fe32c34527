"""The folder that a run writes: its files, its default name, and the link to the latest one."""

import contextlib
import itertools
import re
import time
import uuid
from pathlib import Path

from tercet.model import checkpoint

METRICS = "metrics.jsonl"
PLOT = "loss.png"
SUMMARY = "summary.json"
FILES = (checkpoint.FILE_NAME, METRICS, PLOT, SUMMARY)
LATEST = Path("runs", "latest")

_FIRST_METRICS = re.compile(rb'\{"step": 1, "loss": [^,]+, "tokens_per_s": ')


def holds_run(directory: Path) -> bool:
    """The file's name alone would not do: users' data may have it too."""
    if not (directory / METRICS).is_file():
        return False
    with (directory / METRICS).open("rb") as file:
        return _FIRST_METRICS.match(file.read(256)) is not None


def check_unused(directory: Path) -> None:
    if directory.exists() and not directory.is_dir():
        raise NotADirectoryError(f"--out {directory} is not a folder")
    for name in FILES:
        if (directory / name).exists():
            raise FileExistsError(f"{directory} holds an earlier run ({name}); choose another --out, or remove it")


def make_default() -> Path:
    """Makes runs/DATE-TIME."""
    stamp = time.strftime("%Y%m%d-%H%M%S")
    LATEST.parent.mkdir(exist_ok=True)
    for attempt in itertools.count(1):
        directory = LATEST.with_name(stamp if attempt == 1 else f"{stamp}-{attempt}")
        with contextlib.suppress(FileExistsError):
            directory.mkdir()
            break
    return directory


def mark_latest(directory: Path) -> None:
    """Points runs/latest at a folder beside it, in one step."""
    if LATEST.exists() and not LATEST.is_symlink():
        raise FileExistsError("it exists and is not a link")
    link = LATEST.with_name(f".latest.{uuid.uuid4().hex}")
    try:
        link.symlink_to(directory.name)
        link.replace(LATEST)
    finally:
        link.unlink(missing_ok=True)
