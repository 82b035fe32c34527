"""Where each step is recorded: metrics.jsonl, TensorBoard and the terminal."""

import contextlib
import json
import math
import os
import sys
import time
from pathlib import Path
from typing import NamedTuple

from torch.utils.tensorboard.writer import SummaryWriter
from tqdm import tqdm

from tercet.train import files
from tercet.train.loop import Step
from tercet.train.run_folder import METRICS, TENSORBOARD


class Unit(NamedTuple):
    """What losses are shown for. Bits per byte can be compared between tokenizers."""

    name: str
    per_token: float


class Logs:
    """Forgets the steps after `steps_done`, which a resumed run takes again."""

    def __init__(self, directory: Path, steps_done: int, steps: int, unit: Unit) -> None:
        self._steps, self._first, self._unit = steps, steps_done + 1, unit
        path = directory / METRICS
        kept = path.read_text().splitlines(keepends=True)[:steps_done] if path.exists() else []
        if len(kept) < steps_done:
            raise ValueError(f"{path} has {len(kept)} steps, but the run's checkpoint has {steps_done}")
        self.losses: list[float] = [json.loads(line)["loss"] for line in kept]
        files.write_whole(path, "".join(kept))
        while any((directory / TENSORBOARD).glob(f"events.out.tfevents.{int(time.time())}.*")):
            time.sleep(0.05)  # TensorBoard orders the files by the second in their names
        with contextlib.ExitStack() as stack:
            self._metrics = stack.enter_context(path.open("a", buffering=1))
            self._board = SummaryWriter(str(directory / TENSORBOARD), purge_step=self._first, flush_secs=10)
            stack.callback(self._board.close)
            self._bar = stack.enter_context(
                tqdm(initial=steps_done, total=steps, unit="step", disable=None, dynamic_ncols=True)
            )
            self.close = stack.pop_all().close

    def record(self, step: Step, *, quietly: bool) -> None:
        self.losses.append(step.loss)
        print(json.dumps({"step": step.step, "loss": step.loss, "tokens_per_s": step.tokens_per_s}), file=self._metrics)
        for name in ("loss", "tokens_per_s", "learning_rate", "gradient_norm"):
            self.scalar(f"train/{name}", getattr(step, name), step.step)
        for name in ("routed", "without_bias") if step.routed.numel() else ():
            load = getattr(step, name).double()
            self.scalar(f"busiest_expert_over_mean/{name}", float((load.amax(1) / load.mean(1)).max()), step.step)
        bits = step.loss / math.log(2) / self._unit.per_token
        status = f"{bits:.2f} bits per {self._unit.name}, {step.tokens_per_s:,.0f} tokens/s"
        self._bar.set_postfix_str(status, refresh=False)
        self._bar.update()
        is_milestone = step.step in (self._first, self._steps) or step.step % max(1, min(self._steps // 20, 500)) == 0
        if self._bar.disable and is_milestone and not quietly:
            print(f"step {step.step}/{self._steps}: {status}", flush=True)
        if step.step == self._steps:
            self._bar.close()

    def scalar(self, name: str, value: float, step: int) -> None:
        self._board.add_scalar(name, value, step)

    def sync(self) -> None:
        """A checkpoint must never be ahead of the logs."""
        os.fsync(self._metrics.fileno())
        self._board.flush()


def note(message: str) -> None:
    print(f"tercet: {message}", file=sys.stderr)


def last_note(message: str) -> None:
    """A note for a terminal that may be gone."""
    try:
        note(message)
        print(end="", flush=True)
    except OSError:
        for stream in (sys.stdout, sys.stderr):  # or the flush at exit would fail, and change the status
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
