"""`tercet train`: from the user's text to a run's folder."""

import contextlib
import dataclasses
import itertools
import json
import math
import signal
import sys
import time
from collections.abc import Iterator
from pathlib import Path

from tqdm import tqdm

from tercet.machine import device_name
from tercet.model import LanguageModel, checkpoint
from tercet.train import loop
from tercet.train.corpus import Corpus
from tercet.train.documents import read_documents, standard_library_documents
from tercet.train.placement import place
from tercet.train.plot import plot_losses
from tercet.train.sampling import print_continuation

METRICS = "metrics.jsonl"
PLOT = "loss.png"
SUMMARY = "summary.json"
CHECKPOINT_INTERVAL_S = 60


def run(data: Path | None, steps: int, out: Path | None, seed: int, device_choice: str) -> int:
    """Returns the exit status."""
    if out:
        _check_unused(out)
    device = place(device_choice)
    corpus = Corpus.from_documents(read_documents(data, _note) if data else standard_library_documents())
    model = loop.new_model(seed, device)
    directory = out or _new_run_directory()
    directory.mkdir(parents=True, exist_ok=True)

    passes = steps * loop.BATCH * loop.CONTEXT / len(corpus.training)
    source = data or "the Python standard library"
    print(f"Text    {source}: {len(corpus.training):,} bytes to train on, {len(corpus.held_out):,} held out")
    print(f"Model   {sum(p.numel() for p in model.parameters()):,} parameters, three KDA layers to each MLA layer")
    print(f"Device  {device_name(device)}")
    print(f"Output  {directory}", flush=True)
    if passes > 5:
        _note(f"{steps} steps read this text {passes:.0f} times, so the model may memorise it; try fewer --steps")

    losses, stop_signal = _train_and_save(model, corpus, steps, seed, directory)
    if stop_signal:
        plot_losses(directory / PLOT, "Training loss (interrupted)", {"training": losses}, {})
        _note(f"stopped after step {len(losses)}; the model so far is in {directory / checkpoint.FILE_NAME}")
        return 128 + stop_signal

    _report(model, corpus, losses, directory)
    print("\nSample, from the decode kernel:\n")
    print_continuation(model, "" if data else "def ", max_bytes=300, temperature=0.7, seed=seed)
    print(f"\nWrote {checkpoint.FILE_NAME}, {METRICS}, {PLOT} and {SUMMARY} to {directory}")
    return 0


def _note(message: str) -> None:
    print(f"tercet: {message}", file=sys.stderr)


def _check_unused(directory: Path) -> None:
    if directory.exists() and not directory.is_dir():
        raise NotADirectoryError(f"--out {directory} is not a folder")
    for name in (checkpoint.FILE_NAME, METRICS, PLOT, SUMMARY):
        if (directory / name).exists():
            raise FileExistsError(f"{directory} holds an earlier run ({name}); choose another --out, or remove it")


def _new_run_directory() -> Path:
    """Makes runs/DATE-TIME, and points runs/latest at it."""
    stamp = time.strftime("%Y%m%d-%H%M%S")
    Path("runs").mkdir(exist_ok=True)
    for attempt in itertools.count(1):
        directory = Path("runs", stamp if attempt == 1 else f"{stamp}-{attempt}")
        with contextlib.suppress(FileExistsError):
            directory.mkdir()
            break
    latest = Path("runs", "latest")
    try:
        if latest.is_symlink():
            latest.unlink()
        latest.symlink_to(directory.name)
    except OSError as error:
        _note(f"{latest} does not point to this run: {error.strerror}")
    return directory


def _train_and_save(
    model: LanguageModel, corpus: Corpus, steps: int, seed: int, directory: Path
) -> tuple[list[float], int | None]:
    """Returns each step's loss, and the signal that ended training early, if one did."""
    losses: list[float] = []
    saved_at = time.monotonic()
    with (
        (directory / METRICS).open("x", buffering=1) as metrics,  # of two runs racing for a folder, one fails here
        _deferred_stop() as signals,
        tqdm(total=steps, unit="step", disable=None, dynamic_ncols=True) as bar,
    ):
        try:
            for step in loop.train(model, corpus, steps, seed):
                losses.append(step.loss)
                print(json.dumps(dataclasses.asdict(step)), file=metrics)
                status = f"{step.loss / math.log(2):.2f} bits per byte, {step.tokens_per_s:,.0f} tokens/s"
                bar.set_postfix_str(status, refresh=False)
                bar.update()
                if signals:
                    break
                if bar.disable and (step.step in (1, steps) or step.step % max(1, min(steps // 20, 500)) == 0):
                    print(f"step {step.step}/{steps}: {status}", flush=True)
                if time.monotonic() - saved_at > CHECKPOINT_INTERVAL_S:
                    checkpoint.save(model, directory, overwrite=True)
                    saved_at = time.monotonic()
        finally:
            if losses:
                checkpoint.save(model, directory, overwrite=True)
    return losses, signals[0] if signals else None


@contextlib.contextmanager
def _deferred_stop() -> Iterator[list[int]]:
    """Collects requests to stop, so that neither a step nor a save is cut in half."""
    received: list[int] = []
    previous = {
        number: signal.signal(number, lambda number, _: received.append(number))
        for number in (signal.SIGINT, signal.SIGTERM)
    }
    try:
        yield received
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


def _report(model: LanguageModel, corpus: Corpus, losses: list[float], directory: Path) -> None:
    windows = corpus.held_out_windows(loop.HELD_OUT_WINDOWS, loop.CONTEXT)
    held_out, baseline = loop.bits_per_byte(model, windows), corpus.frequency_bits_per_byte(windows)
    print(f"\nHeld-out loss            {held_out:.3f} bits per byte")
    print(f"Byte-frequency baseline  {baseline:.3f} bits per byte")
    summary = {
        "version": 1,
        "steps": len(losses),
        "heldout_bits_per_byte": held_out,
        "baseline_bits_per_byte": baseline,
    }
    (directory / SUMMARY).write_text(json.dumps(summary, indent=2) + "\n")
    levels = {"byte-frequency baseline": baseline, "held-out, after training": held_out}
    plot_losses(directory / PLOT, "Training loss", {"training": losses}, levels)
