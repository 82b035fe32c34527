"""`tercet train`: from the user's text to a run's folder."""

import contextlib
import dataclasses
import json
import math
import os
import signal
import sys
import time
from collections.abc import Callable, Generator, Iterator
from pathlib import Path

import torch
from tqdm import tqdm

from tercet.machine import device_name
from tercet.model import LanguageModel, checkpoint
from tercet.train import loop, run_folder
from tercet.train.corpus import Corpus
from tercet.train.documents import read_documents, standard_library_documents
from tercet.train.plot import plot_losses
from tercet.train.ranks import Ranks
from tercet.train.run_folder import METRICS, PLOT, SUMMARY
from tercet.train.sampling import print_continuation

CHECKPOINT_INTERVAL_S = 60


def run(data: Path | None, steps: int, out: Path | None, seed: int, device: torch.device, ranks: Ranks) -> int:
    """Returns the exit status. Only the first rank reads the text, writes files and prints."""

    def prepare() -> tuple[Corpus, Path]:
        if out:
            run_folder.check_unused(out)
        corpus = Corpus.from_documents(read_documents(data, _note) if data else standard_library_documents())
        directory = out or run_folder.make_default()
        directory.mkdir(parents=True, exist_ok=True)
        return corpus, directory

    if (prepared := ranks.from_first(prepare)) is None:
        return 0  # the first rank says why
    corpus, directory = prepared
    model = loop.new_model(seed, device, ranks)
    if not ranks.is_first:
        with _deferred_stop() as signals:
            for _ in _saved_steps(model, corpus, steps, seed, ranks, signals, lambda _: None):
                pass
        return 0

    passes = steps * loop.BATCH * loop.CONTEXT / len(corpus.training)
    source = data or "the Python standard library"
    print(f"Text    {source}: {len(corpus.training):,} bytes to train on, {len(corpus.held_out):,} held out")
    with torch.device("meta"):
        parameters = sum(p.numel() for p in LanguageModel(model.config).parameters())
    experts = f"{model.config.experts_per_token} of {model.config.experts} experts for each token"
    print(f"Model   {parameters:,} parameters, three KDA layers to each MLA layer, {experts}")
    print(f"Device  {device_name(device)}{f', for each of {ranks.size} ranks' if ranks.size > 1 else ''}")
    print(f"Output  {directory}", flush=True)
    if passes > 5:
        _note(f"{steps} steps read this text {passes:.0f} times, so the model may memorise it; try fewer --steps")

    with _deferred_stop() as signals:
        model, losses = _train_and_save(
            model, corpus, steps, seed, ranks, directory, signals, becomes_latest=out is None
        )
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
    ranks: Ranks,
    directory: Path,
    signals: list[int],
    *,
    becomes_latest: bool,
) -> tuple[LanguageModel, list[float]]:
    """Returns the model with all of its experts, and each step's loss."""
    saved = model

    def save(whole: LanguageModel) -> None:
        nonlocal saved
        is_first = not (directory / checkpoint.FILE_NAME).exists()
        checkpoint.save(whole, directory, overwrite=True)
        saved = whole
        if is_first and becomes_latest:
            _mark_latest(directory)

    losses: list[float] = []
    with (
        (directory / METRICS).open("x", buffering=1) as metrics,  # of two runs racing for a folder, one fails here
        tqdm(total=steps, unit="step", disable=None, dynamic_ncols=True) as bar,
        contextlib.closing(_saved_steps(model, corpus, steps, seed, ranks, signals, save)) as training,
    ):
        for step in training:
            losses.append(step.loss)
            print(json.dumps(dataclasses.asdict(step)), file=metrics)
            status = f"{step.loss / math.log(2):.2f} bits per byte, {step.tokens_per_s:,.0f} tokens/s"
            bar.set_postfix_str(status, refresh=False)
            bar.update()
            is_milestone = step.step in (1, steps) or step.step % max(1, min(steps // 20, 500)) == 0
            if bar.disable and is_milestone and not signals:
                print(f"step {step.step}/{steps}: {status}", flush=True)
    return saved, losses


def _saved_steps(
    model: LanguageModel,
    corpus: Corpus,
    steps: int,
    seed: int,
    ranks: Ranks,
    signals: list[int],
    save: Callable[[LanguageModel], None],
) -> Generator[loop.Step, None, None]:
    """Trains, and saves now and then and at the end. All ranks stop after the step in which one has a signal."""
    saved_at = time.monotonic()
    can_save = False
    try:
        for step in loop.train(model, corpus, steps, seed, ranks):
            can_save = True
            yield step
            number, is_due = ranks.any(
                signals[0] if signals else 0, time.monotonic() - saved_at > CHECKPOINT_INTERVAL_S
            )
            if number:
                signals.append(number)
                break
            if is_due:
                save(ranks.whole(model))
                saved_at = time.monotonic()
    except BaseException as error:
        # Saving takes every rank, and a gradient that is not finite is the one failure that they all have at once.
        can_save &= ranks.size == 1 or isinstance(error, FloatingPointError)
        raise
    finally:
        if can_save:
            save(ranks.whole(model))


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
