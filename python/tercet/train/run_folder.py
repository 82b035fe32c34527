"""The folder that a run writes: its files, its default name, and the link to the latest one."""

import contextlib
import fcntl
import itertools
import os
import re
import shutil
import sys
import time
import uuid
from collections.abc import Iterator
from pathlib import Path

from tercet.model import checkpoint
from tercet.train.tokenizer import TOKENIZER, VOCABULARY

METRICS = "metrics.jsonl"
PLOT = "loss.png"
SUMMARY = "summary.json"
TENSORBOARD = "tensorboard"
STATE = "tercet-state"  # all that resuming needs
PLAN = Path(STATE, "run.json")
LIVE = Path(STATE, "live")  # who works on the run, and what it is asked to change
FILES = (checkpoint.FILE_NAME, METRICS, PLOT, SUMMARY)
ENTRIES = frozenset({*FILES, TOKENIZER, VOCABULARY, TENSORBOARD, STATE})
LATEST = Path("runs", "latest")

_FIRST_METRICS = re.compile(rb'\{"step": 1, "loss": [^,]+, "tokens_per_s": ')


def holds_run(directory: Path) -> bool:
    """The file's name alone would not do: users' data may have it too."""
    if (directory / PLAN).is_file():
        return True
    if not (directory / METRICS).is_file():
        return False
    with (directory / METRICS).open("rb") as file:
        return _FIRST_METRICS.match(file.read(256)) is not None


def stamp(path: Path) -> tuple[int, int] | None:
    """It changes when the file is written again."""
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_ino, status.st_mtime_ns


def logged_steps(directory: Path) -> int:
    try:
        return (directory / METRICS).read_bytes().count(b"\n")
    except OSError:
        return 0


def check_unused(directory: Path, *, for_tokenizer: bool = False) -> None:
    """A run that never reached a step has left nothing to lose."""
    if directory.exists() and not directory.is_dir():
        raise NotADirectoryError(f"--out {directory} is not a folder")
    resume = "continue it with --resume, " * (directory / PLAN).exists()
    for name in (*FILES, VOCABULARY, *[TOKENIZER] * for_tokenizer):
        is_blank = name == METRICS and (directory / name).is_file() and not (directory / name).stat().st_size
        if (directory / name).exists() and not is_blank:
            raise FileExistsError(
                f"{directory} holds an earlier run ({name}); {resume}choose another --out, or remove it"
            )


@contextlib.contextmanager
def locked(directory: Path) -> Iterator[None]:
    """The lock goes with its process, however that ends."""
    (directory / STATE).mkdir(parents=True, exist_ok=True)
    with (directory / STATE / "lock").open("a") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise BlockingIOError(f"another process is training in {directory}") from None
        except OSError as error:  # some cluster file systems have no locks
            print(f"tercet: {directory} cannot be locked ({error.strerror}); start no other run in it", file=sys.stderr)
        yield


@contextlib.contextmanager
def reserved(directory: Path) -> Iterator[None]:
    """A launcher's hold on the folder, since `locked` goes with each worker that it restarts."""
    descriptor = os.open(directory, os.O_RDONLY)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise BlockingIOError(f"another process is training in {directory}") from None
        except OSError:  # NFS cannot lock a folder, which leaves `locked`
            pass
        yield
    finally:
        os.close(descriptor)


def remove_partial_files(directory: Path) -> None:
    """Those that a killed run was about to rename."""
    for name in ENTRIES:
        for path in directory.glob(f".{name}.{'[0-9a-f]' * 32}"):
            shutil.rmtree(path) if path.is_dir() else path.unlink()


def discard(directory: Path, *, with_folder: bool) -> None:
    """Of a run that could not begin."""
    shutil.rmtree(directory / STATE, ignore_errors=True)
    if with_folder:
        with contextlib.suppress(OSError):
            directory.rmdir()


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


def newer_than_latest() -> Path | None:
    """The newest run under runs/ that has begun since the link moved, and has no checkpoint to move it."""
    moved = LATEST.lstat().st_mtime_ns if LATEST.is_symlink() else 0
    begun = [(plan.stat().st_mtime_ns, plan.parents[1]) for plan in LATEST.parent.glob(f"[0-9]*-[0-9]*/{PLAN}")]
    newer = [(when, run) for when, run in begun if when >= moved and not (run / checkpoint.FILE_NAME).exists()]
    return max(newer)[1] if newer else None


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
