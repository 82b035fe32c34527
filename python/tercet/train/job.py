"""`tercet train`: from the user's text to a run's folder."""

import contextlib
import dataclasses
import json
import math
import os
import signal
import sys
import time
from collections.abc import Iterator
from pathlib import Path

from tqdm import tqdm

from tercet.machine import device_name
from tercet.model import LanguageModel, checkpoint
from tercet.train import loop, run_folder
from tercet.train.corpus import Corpus
from tercet.train.documents import read_documents, standard_library_documents
from tercet.train.placement import place
from tercet.train.plot import plot_losses
from tercet.train.run_folder import METRICS, PLOT, SUMMARY
from tercet.train.sampling import print_continuation

CHECKPOINT_INTERVAL_S = 60


def run(data: Path | None, steps: int, out: Path | None, seed: int, device_choice: str) -> int:
    """Returns the exit status."""
    if out:
        run_folder.check_unused(out)
    device = place(device_choice)
    corpus = Corpus.from_documents(read_documents(data, _note) if data else standard_library_documents())
    model = loop.new_model(seed, device)
    directory = out or run_folder.make_default()
    directory.mkdir(parents=True, exist_ok=True)

    passes = steps * loop.BATCH * loop.CONTEXT / len(corpus.training)
    source = data or "the Python standard library"
    print(f"Text    {source}: {len(corpus.training):,} bytes to train on, {len(corpus.held_out):,} held out")
    print(f"Model   {sum(p.numel() for p in model.parameters()):,} parameters, three KDA layers to each MLA layer")
    print(f"Device  {device_name(device)}")
    print(f"Output  {directory}", flush=True)
    if passes > 5:
        _note(f"{steps} steps read this text {passes:.0f} times, so the model may memorise it; try fewer --steps")

    with _deferred_stop() as signals:
        losses = _train_and_save(model, corpus, steps, seed, directory, signals, becomes_latest=out is None)
        if signals:
            plot_losses(directory / PLOT, "Training loss (interrupted)", {"training": losses}, {})
            _last_note(f"stopped after step {len(losses)}; the model so far is in {directory / checkpoint.FILE_NAME}")
            return 128 + signals[0]

    _report(model, corpus, losses, directory)
    print("\nSample, from the decode kernel:\n")
    print_continuation(model, "" if data else "def ", max_bytes=300, temperature=0.7, seed=seed)
    print(f"\nWrote {checkpoint.FILE_NAME}, {METRICS}, {PLOT} and {SUMMARY} to {directory}")
    return 0


def _note(message: str) -> None:
    print(f"tercet: {message}", file=sys.stderr)


def _last_note(message: str) -> None:
    """A note for a terminal that may be gone."""
    try:
        _note(message)
        sys.stdout.flush()
    except OSError:
        for stream in (sys.stdout, sys.stderr):  # or the flush at exit would fail, and change the status
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def _mark_latest(directory: Path) -> None:
    try:
        run_folder.mark_latest(directory)
    except OSError as error:
        _last_note(f"{run_folder.LATEST} does not point to this run: {error.strerror or error}")


def _train_and_save(
    model: LanguageModel,
    corpus: Corpus,
    steps: int,
    seed: int,
    directory: Path,
    signals: list[int],
    *,
    becomes_latest: bool,
) -> list[float]:
    """Returns each step's loss. Stops early once `signals` has an entry."""

    def save() -> None:
        is_first = not (directory / checkpoint.FILE_NAME).exists()
        checkpoint.save(model, directory, overwrite=True)
        if is_first and becomes_latest:
            _mark_latest(directory)

    losses: list[float] = []
    saved_at = time.monotonic()
    with (
        (directory / METRICS).open("x", buffering=1) as metrics,  # of two runs racing for a folder, one fails here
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
                    save()
                    saved_at = time.monotonic()
        finally:
            if losses:
                save()
    return losses


@contextlib.contextmanager
def _deferred_stop() -> Iterator[list[int]]:
    """Collects requests to stop, so that neither a step nor a save is cut in half."""
    received: list[int] = []
    numbers = [signal.SIGINT, signal.SIGTERM]
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # under nohup the run goes on
        numbers.append(signal.SIGHUP)
    previous = {number: signal.signal(number, lambda number, _: received.append(number)) for number in numbers}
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
