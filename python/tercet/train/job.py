"""A run from its beginning to its summary: steps, checkpoints and stopping. Only the first rank logs and prints."""

import contextlib
import dataclasses
import gc
import signal
from pathlib import Path
from typing import Any

import torch

from tercet.model import Config, LanguageModel, load
from tercet.train import plan, resizing, sharded
from tercet.train.elastic.recovery import Recovery
from tercet.train.elastic.seat import Seat
from tercet.train.logs import Logs, last_note
from tercet.train.loop import Step, Trainer
from tercet.train.pieces import LiveState, own_piece
from tercet.train.placement import check_fits, parameters_on_a_rank, uses_bfloat16
from tercet.train.ranks import NothingLeftToDo, Ranks
from tercet.train.report import Report, read_summary
from tercet.train.routing_record import RoutingRecord, check_recordable, check_writable
from tercet.train.run_folder import STATE
from tercet.train.saving import Saver
from tercet.train.settings import usual_learning_rate
from tercet.train.stopping import deferred_stop
from tercet.train.tokenizer import Control, Tokenizer, load_tokenizer


class Stopped(Exception):
    """A signal ended the run, which has saved and can be resumed."""

    def __init__(self, number: int) -> None:
        super().__init__(f"stopped by {signal.Signals(number).name}")
        self.status = 128 + number


class Paused(Exception):
    """The run has saved, and wants its launcher to start another number of ranks."""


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
    seat: Seat | None = None,
) -> Result:
    """Returns on the first rank only. With a `seat`, the run is elastic."""
    with contextlib.ExitStack() as held:

        def check(config: Config) -> None:
            check_fits(parameters_on_a_rank(config, ranks), device)
            if routing:
                check_recordable(config)

        def begin() -> plan.Start | Path:
            uses_bfloat16(device, stage.settings.precision)
            if routing:
                check_writable(routing)
            return plan.begin(stage, out, resume, held, check)

        start = ranks.from_first(begin)
        if isinstance(start, plan.Start):
            becomes_latest = seat.order.becomes_latest if seat and seat.order else out is None
            return _Job(stage, start, device, ranks, routing, seat, becomes_latest=becomes_latest).run()
    if not ranks.is_first:
        raise NothingLeftToDo
    print(f"The run in {start} is finished.")
    summary = read_summary(start)
    return Result(start, load(start).to(device if ranks.size == 1 else "cpu"), load_tokenizer(start), summary)


class _Job:
    def __init__(
        self,
        stage: plan.Stage,
        start: plan.Start,
        device: torch.device,
        ranks: Ranks,
        routing: Path | None,
        seat: Seat | None,
        *,
        becomes_latest: bool,
    ) -> None:
        self._stage, self._settings, self._device, self._ranks = stage, stage.settings, device, ranks
        self._directory, self._routing, self._seat = start.directory, routing, seat
        if not (tokens := start.directory / plan.TOKENS).is_dir():
            raise FileNotFoundError(f"rank {ranks.rank} cannot see {start.directory}; all ranks need one file system")
        self._tokenizer, self._data = load_tokenizer(tokens), stage.read_data(tokens)
        self._order = seat.order if seat else None
        self._report = Report(start.directory, stage, self._data, self._tokenizer)
        self._recovery = Recovery(seat, ranks, start) if seat else None
        self._progress = self._recovery.progress if self._recovery else start.progress
        self._saver = Saver(
            start.directory,
            start.progress.steps,
            ranks,
            self._tokenizer,
            is_chat=stage.is_chat,
            becomes_latest=becomes_latest,
        )
        self._requests = resizing.Requests(start.directory, seat.launcher if seat else None)
        self._config = dataclasses.replace(start.config, experts=self._progress.experts or start.config.experts)
        self._shares: tuple[int, ...] = ()
        self._logs: Logs | None = None  # on the first rank
        self._trainer = self._new_trainer()
        self._record = self._new_record()

    def run(self) -> Result:
        progress = self._progress
        if self._ranks.is_first:
            self._describe()
        self._load()
        if self._stage.is_chat and not progress.steps:
            progress.heldout_loss_before = self._held_out_loss()

        with contextlib.ExitStack() as stack:
            if self._ranks.is_first:
                self._logs = Logs(self._directory, progress.steps, self._settings.steps, self._data.unit)
                stack.callback(self._logs.close)
            with deferred_stop() as signals:
                if self._order and self._order.stop:
                    signals.append(self._order.stop)
                self._replicate(has_changed=True)
                self._call_the_roll()
                if number := self._train(signals):
                    if not self._logs:
                        raise NothingLeftToDo
                    self._report.interrupt(self._logs.losses)
                    raise Stopped(number)
            if progress.steps < self._settings.steps:
                raise Paused if self._ranks.is_first else NothingLeftToDo
            held_out_loss = self._held_out_loss()
            if self._logs and held_out_loss is not None:
                self._logs.scalar("held_out/loss", held_out_loss, progress.steps)
        if not self._logs or (model := self._saver.whole) is None:
            raise NothingLeftToDo
        summary = self._report.finish(model, progress, self._logs.losses, held_out_loss)
        return Result(self._directory, model, self._tokenizer, summary)

    def _new_trainer(self) -> Trainer:
        config, end_of_text = self._config, self._tokenizer.control(Control.END_OF_TEXT)
        rate = self._settings.learning_rate or usual_learning_rate(config) * self._stage.learning_rate_share
        settings = dataclasses.replace(self._settings, learning_rate=rate)
        if self._recovery:
            self._recovery.check_room(config, self._device)
        return Trainer(config, self._data.examples, end_of_text, settings, self._device, self._ranks, self._shares)

    def _new_record(self) -> RoutingRecord | None:
        if not self._routing:
            return None
        check_recordable(self._config)
        steps = range(self._progress.steps + 1, self._settings.steps + 1)
        tokens_per_step = self._settings.batch_size * self._data.examples.longest
        return RoutingRecord(self._routing, self._config, steps, tokens_per_step, self._ranks)

    def _load(self) -> None:
        steps = self._progress.steps
        if self._recovery and self._recovery.has_replicas:
            self._recovery.restore(self._trainer)
        elif steps:
            sharded.load(self._directory / STATE, self._trainer, steps, self._ranks)
        else:
            self._stage.initialize(self._trainer.model)
        if 0 < steps == self._saver.steps:
            self._saver.export(self._trainer)  # the kill may have come between the two
        self._ranks.wait()

    def _describe(self) -> None:
        steps, recovery = self._progress.steps, self._recovery
        source = "" if not recovery else ", from memory" if recovery.has_replicas else ", from the checkpoint"
        resumed = f"after step {steps}{source}" * (steps > 0)
        if resumed and self._order and self._order.is_restart:
            print(f"Resumed {resumed}", flush=True)
        else:
            self._report.describe(self._config, self._device, self._ranks, resumed)

    def _call_the_roll(self) -> None:
        seat = self._seat
        members = self._ranks.to_first(resizing.Member.itself(seat.agent if seat else None, str(self._device)))
        if self._ranks.is_first:
            sizes = (self._settings.batch_size, self._config.experts)
            resizing.Roster(members, seat.launcher if seat else None, *sizes).write(self._directory)

    def _train(self, signals: list[int]) -> int:
        """Saves now and then and at the end. All ranks stop after the step in which one has a signal, and return it.

        They also stop for another number of ranks."""
        failure: OSError | None = None
        number, is_pausing = 0, False
        while self._progress.steps < self._settings.steps and not number and not is_pausing:
            try:
                step = self._step()
            except FloatingPointError:  # all ranks have it at once, before any weight has changed
                self._save()
                raise
            self._progress.add(step, self._settings.steps)
            try:
                if self._logs:
                    self._logs.record(step, quietly=bool(signals))
            except OSError as error:  # such as a reader that has gone
                failure = error
                signals.append(signal.SIGPIPE)  # since saving takes every rank
            is_last, experts = step.step == self._settings.steps, self._config.experts
            number, is_due, has_requests = self._ranks.any(
                signals[0] if signals else 0,
                self._saver.is_due(step.step, self._settings.save_every),
                self._ranks.is_first and not is_last and self._requests.have_changed(),
            )
            if has_requests:
                wishes = self._ranks.from_first(lambda: self._requests.read(self._ranks.size))
                is_pausing = wishes.ranks is not None
                self._reshape(wishes)
            has_changed = bool(number) or is_pausing or experts != self._config.experts
            if is_due or has_changed or is_last:
                self._save()
            self._replicate(has_changed=has_changed)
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

    def _reshape(self, wishes: resizing.Wishes) -> None:
        """Moves the weights and moments into a trainer with more experts, or with other shares."""
        before = self._config
        config = self._ranks.from_first(lambda: self._grown(wishes.experts))
        if (config, wishes.shares) == (before, self._shares):
            return
        if self._ranks.is_first and wishes.shares != self._shares:
            parts = wishes.shares or (1,) * self._ranks.size
            shown = ", ".join(f"{part / sum(parts):.0%}" for part in parts)
            last_note(f"the ranks' shares are {shown} after step {self._progress.steps}")
        pieces, held = own_piece(self._trainer, self._ranks)
        del self._trainer
        self._config, self._shares, self._saver.whole = config, wishes.shares, None
        if self._device.type == "cuda":  # both trainers may not fit, and the experts' buffers are not from the cache
            gc.collect()
            torch.cuda.empty_cache()
        self._trainer = self._new_trainer()
        self._trainer.steps_done = self._progress.steps
        LiveState(self._trainer, self._ranks, before.experts).load(pieces, held)
        if config != before:
            self._progress.grow(config.experts)
            if self._record:
                self._record.write()
            self._record = self._new_record()
            self._call_the_roll()
            if self._ranks.is_first:
                last_note(f"the model has {config.experts} experts after step {self._progress.steps}")

    def _grown(self, experts: int | None) -> Config:
        if not experts or not 0 < self._config.experts < experts:
            return self._config
        try:
            config = dataclasses.replace(self._config, experts=experts)
            check_fits(parameters_on_a_rank(config, self._ranks), self._device)
        except ValueError as error:
            last_note(f"the model keeps its {self._config.experts} experts: {error}")
            return self._config
        return config

    def _save(self) -> None:
        if self._progress.steps != self._saver.steps:
            with self._progress.timing("checkpoints"):
                if self._logs:
                    self._logs.sync()
                self._saver.save(self._trainer, self._progress)

    def _replicate(self, *, has_changed: bool) -> None:
        steps = self._progress.steps
        if self._recovery and steps and self._recovery.is_due(steps, has_changed=has_changed):
            with self._progress.timing("replication"):
                if self._logs:
                    self._logs.sync()
                self._recovery.replicate(self._trainer, self._progress)

    def _held_out_loss(self) -> float | None:
        with self._progress.timing("evaluation"):
            return self._trainer.held_out_loss()
