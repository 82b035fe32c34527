"""A run from its beginning to its summary: steps, checkpoints and stopping. Only the first rank logs and prints."""

import contextlib
import dataclasses
import math
import shutil
import signal
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from tercet.machine import device_name
from tercet.model import Config, LanguageModel, checkpoint, count_parameters, load
from tercet.train import files, plan, run_folder, sharded
from tercet.train.logs import Logs, last_note, note
from tercet.train.loop import Step, Trainer
from tercet.train.placement import check_fits, uses_bfloat16
from tercet.train.plot import plot_losses
from tercet.train.ranks import NothingLeftToDo, Ranks, expert_parameters
from tercet.train.routing_record import RoutingRecord, check_recordable
from tercet.train.run_folder import PLOT, STATE, SUMMARY
from tercet.train.settings import usual_learning_rate
from tercet.train.tokenizer import ByteTokenizer, Control, Tokenizer, load_tokenizer

CHECKPOINT_INTERVAL_S = 60

_TRAINING_PER_SAVING = 20  # a large model's checkpoints come less often
_SUMMARY_VERSION = 1


class Stopped(Exception):
    """A signal ended the run, which has saved and can be resumed."""

    def __init__(self, number: int) -> None:
        super().__init__(f"stopped by {signal.Signals(number).name}")
        self.status = 128 + number


@dataclasses.dataclass(frozen=True)
class Result:
    directory: Path
    model: LanguageModel
    tokenizer: Tokenizer
    summary: dict[str, Any]


def run(
    stage: plan.Stage,
    out: Path | None,
    device: torch.device,
    ranks: Ranks,
    *,
    resume: bool,
    routing: Path | None = None,
) -> Result:
    """Returns on the first rank only."""
    with contextlib.ExitStack() as held:

        def check(config: Config) -> None:
            _check_fits(config, device, ranks)
            if routing:
                check_recordable(routing, config)

        def begin() -> plan.Start | Path:
            uses_bfloat16(device, stage.settings.precision)
            return plan.begin(stage, out, resume, held, check)

        start = ranks.from_first(begin)
        if isinstance(start, plan.Start):
            return _Job(stage, start, device, ranks, routing, becomes_latest=out is None).run()
    if not ranks.is_first:
        raise NothingLeftToDo
    print(f"The run in {start} is finished.")
    summary = {"version": _SUMMARY_VERSION, **files.read_versioned(start / SUMMARY, _SUMMARY_VERSION)}
    return Result(start, load(start).to(device if ranks.size == 1 else "cpu"), load_tokenizer(start), summary)


class _Job:
    def __init__(
        self,
        stage: plan.Stage,
        start: plan.Start,
        device: torch.device,
        ranks: Ranks,
        routing: Path | None,
        *,
        becomes_latest: bool,
    ) -> None:
        self._stage, self._settings, self._device, self._ranks = stage, stage.settings, device, ranks
        self._directory, self._progress, self._becomes_latest = start.directory, start.progress, becomes_latest
        if not (tokens := start.directory / plan.TOKENS).is_dir():
            raise FileNotFoundError(f"rank {ranks.rank} cannot see {start.directory}; all ranks need one file system")
        self._tokenizer, self._data = load_tokenizer(tokens), stage.read_data(tokens)
        end_of_text = self._tokenizer.control(Control.END_OF_TEXT)
        rate = stage.settings.learning_rate or usual_learning_rate(start.config) * stage.learning_rate_share
        settings = dataclasses.replace(stage.settings, learning_rate=rate)
        self._trainer = Trainer(start.config, self._data.examples, end_of_text, settings, device, ranks)
        self._whole = self._trainer.model
        self._logs: Logs | None = None
        self._record: RoutingRecord | None = None
        if routing:
            check_recordable(routing, start.config)
            steps = range(start.progress.steps + 1, settings.steps + 1)
            tokens_per_step = settings.batch_size * self._data.examples.longest
            self._record = RoutingRecord(routing, start.config, steps, tokens_per_step, ranks)
        self._saved_steps = start.progress.steps
        self._save_due = time.monotonic() + CHECKPOINT_INTERVAL_S

    def run(self) -> Result:
        progress, trainer = self._progress, self._trainer
        if self._ranks.is_first:
            self._describe()
        if progress.steps:
            sharded.load(self._directory / STATE, trainer, progress.steps, self._ranks)
            self._export()  # the kill may have come between the two
        else:
            self._stage.initialize(trainer.model)
        self._ranks.wait()
        if self._stage.is_chat and not progress.steps:
            progress.heldout_loss_before = self._held_out_loss()

        with contextlib.ExitStack() as stack:
            if self._ranks.is_first:
                self._logs = Logs(self._directory, progress.steps, self._settings.steps, self._data.unit)
                stack.callback(self._logs.close)
            with _deferred_stop() as signals:
                if number := self._train(signals):
                    self._stop(number)
            held_out_loss = self._held_out_loss()
            if self._logs and held_out_loss is not None:
                self._logs.scalar("held_out/loss", held_out_loss, progress.steps)
        if not self._ranks.is_first:
            raise NothingLeftToDo
        return Result(self._directory, self._whole, self._tokenizer, self._finish(held_out_loss))

    def _describe(self) -> None:
        config, ranks, steps = self._trainer.model.config, self._ranks, self._settings.steps
        mla = sum(map(config.is_mla, range(config.layers)))
        experts = f", {config.experts_per_token} of {config.experts} experts for each token" * (config.experts > 0)
        tokens = "bytes" if isinstance(self._tokenizer, ByteTokenizer) else f"a vocabulary of {config.vocab_size:,}"
        kind = "bfloat16" if uses_bfloat16(self._device, self._settings.precision) else "float32"
        several = f", for each of {ranks.size} ranks, with the experts over {ranks.expert_ranks}" * (ranks.size > 1)
        print(self._data.description)
        print(
            f"Model   {count_parameters(config).total:,} parameters over {tokens}: "
            f"{config.layers - mla} KDA and {mla} MLA layers{experts}"
        )
        print(f"Device  {device_name(self._device)}, {kind}{several}")
        resumed = f", resumed after step {self._progress.steps}" * (self._progress.steps > 0)
        print(f"Output  {self._directory}{resumed}", flush=True)
        if (passes := self._data.passes) > 5:
            note(f"{steps} steps read this data {passes:.0f} times, so the model may memorise it; try fewer --steps")

    def _train(self, signals: list[int]) -> int:
        """Saves now and then and at the end. All ranks stop after the step in which one has a signal, and return it."""
        failure: OSError | None = None
        number = 0
        while self._progress.steps < self._settings.steps and not number:
            try:
                step = self._step()
            except FloatingPointError:  # all ranks have it at once, before any weight has changed
                self._save()
                raise
            self._progress.add(step, self._settings.steps)
            try:
                if self._logs:
                    self._logs.record(step, quietly=bool(signals))
            except (
                OSError
            ) as error:  # such as a reader that has gone; saving takes every rank, so it counts as a signal
                failure = error
                signals.append(signal.SIGPIPE)
            every = self._settings.save_every
            is_due = step.step % every == 0 if every else time.monotonic() > self._save_due
            number, is_any_due = self._ranks.any(signals[0] if signals else 0, is_due)
            if is_any_due:
                self._save()
        self._save()
        if self._record:
            self._record.write()
        number = self._ranks.any(signals[0] if signals else 0)[0]
        if failure:
            raise failure
        return number

    def _step(self) -> Step:
        record, trainer = self._record, self._trainer
        recording = record.during(trainer.steps_done + 1, trainer.model) if record else contextlib.nullcontext()
        with recording, self._progress.timing("training"):
            return trainer.step()

    def _save(self) -> None:
        if self._progress.steps == self._saved_steps:
            return
        start = time.monotonic()
        with self._progress.timing("checkpoints"):
            if self._logs:
                self._logs.sync()
            sharded.save(self._directory / STATE, self._trainer, self._progress, self._ranks)
            self._saved_steps = self._progress.steps
            self._export()
            self._ranks.wait()
        now = time.monotonic()
        self._save_due = now + max(CHECKPOINT_INTERVAL_S, _TRAINING_PER_SAVING * (now - start))

    def _export(self) -> None:
        self._whole = self._ranks.whole(self._trainer.model)
        if not self._ranks.is_first:
            return
        is_first = not (self._directory / checkpoint.FILE_NAME).exists()
        if is_first:
            self._tokenizer.save(self._directory, chat=self._stage.is_chat)
        checkpoint.save(self._whole, self._directory, overwrite=True)
        if is_first and self._becomes_latest:
            try:
                run_folder.mark_latest(self._directory)
            except OSError as error:
                last_note(f"{run_folder.LATEST} does not point to this run: {error.strerror or error}")

    def _held_out_loss(self) -> float | None:
        with self._progress.timing("evaluation"):
            return self._trainer.held_out_loss()

    def _stop(self, number: int) -> None:
        if not self._ranks.is_first:
            raise NothingLeftToDo
        self._plot("Training loss (interrupted)", {})
        last_note(
            f"stopped after step {self._progress.steps}; the model so far is in "
            f"{self._directory / checkpoint.FILE_NAME}, and --resume continues the run"
        )
        raise Stopped(number)

    def _finish(self, held_out_loss: float | None) -> dict[str, Any]:
        progress, config = self._progress, self._whole.config
        losses = self._stage.summarize(config.vocab_size, progress.heldout_loss_before, held_out_loss)
        self._plot("Training loss", losses.levels)
        summary = {
            "steps": progress.steps,
            **losses.fields,
            "heldout_loss": held_out_loss,
            "parameters": count_parameters(config).total,
            "vocab_size": config.vocab_size,
            "seconds": progress.seconds,
            "expert_load": progress.expert_load,
        }
        files.write_versioned(self._directory / SUMMARY, _SUMMARY_VERSION, summary)
        shutil.rmtree(self._directory / plan.TOKENS, ignore_errors=True)
        print()
        for label, bits in losses.levels.items():
            print(f"{label:<25}{bits:.3f} bits per {self._data.unit.name}")
        self._stage.print_sample(self._whole, self._tokenizer)
        print(f"\nWrote the model, its logs, {PLOT} and {SUMMARY} to {self._directory}", flush=True)
        return {"version": _SUMMARY_VERSION, **summary}

    def _plot(self, title: str, levels: dict[str, float]) -> None:
        if self._logs:
            unit = self._data.unit
            curve = [loss / unit.per_token for loss in self._logs.losses]
            plot_losses(self._directory / PLOT, title, {"Training": curve}, levels, unit.name)


def _check_fits(config: Config, device: torch.device, ranks: Ranks) -> None:
    with torch.device("meta"):
        model = LanguageModel(config)
    spread = sum(parameter.numel() for parameter in expert_parameters(model).values())
    check_fits(sum(p.numel() for p in model.parameters()) - spread + math.ceil(spread / ranks.expert_ranks), device)


@contextlib.contextmanager
def _deferred_stop() -> Iterator[list[int]]:
    """Collects requests to stop, so that neither a step nor a save is cut in half."""
    received: list[int] = []
    numbers = [signal.SIGINT, signal.SIGTERM]
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # under nohup the run goes on
        numbers.append(signal.SIGHUP)
    if threading.current_thread() is not threading.main_thread():  # which alone gets signals
        numbers.clear()
    previous = {number: signal.signal(number, lambda number, _: received.append(number)) for number in numbers}
    try:
        yield received
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
