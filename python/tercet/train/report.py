"""What the first rank prints and writes at a run's beginning and end."""

import dataclasses
from pathlib import Path
from typing import Any

import torch

from tercet.machine import device_name
from tercet.model import Config, LanguageModel, checkpoint, count_parameters
from tercet.train import files, plan
from tercet.train.logs import last_note, note
from tercet.train.placement import uses_bfloat16
from tercet.train.plot import plot_losses
from tercet.train.progress import Progress
from tercet.train.ranks import Ranks
from tercet.train.run_folder import PLOT, SUMMARY
from tercet.train.tokenizer import ByteTokenizer, Tokenizer

_SUMMARY_VERSION = 1


def read_summary(directory: Path) -> dict[str, Any]:
    return {"version": _SUMMARY_VERSION, **files.read_versioned(directory / SUMMARY, _SUMMARY_VERSION)}


@dataclasses.dataclass(frozen=True)
class Report:
    directory: Path
    stage: plan.Stage
    data: plan.Data
    tokenizer: Tokenizer

    def describe(self, config: Config, device: torch.device, ranks: Ranks, resumed: str) -> None:
        mla = sum(map(config.is_mla, range(config.layers)))
        experts = f", {config.experts_per_token} of {config.experts} experts for each token" * (config.experts > 0)
        tokens = "bytes" if isinstance(self.tokenizer, ByteTokenizer) else f"a vocabulary of {config.vocab_size:,}"
        kind = "bfloat16" if uses_bfloat16(device, self.stage.settings.precision) else "float32"
        several = f", for each of {ranks.size} ranks, with the experts over {ranks.expert_ranks}" * (ranks.size > 1)
        print(self.data.description)
        print(
            f"Model   {count_parameters(config).total:,} parameters over {tokens}: "
            f"{config.layers - mla} KDA and {mla} MLA layers{experts}"
        )
        print(f"Device  {device_name(device)}, {kind}{several}")
        print(f"Output  {self.directory}{f', resumed {resumed}' if resumed else ''}", flush=True)
        if (passes := self.data.passes) > 5:
            steps = self.stage.settings.steps
            note(f"{steps} steps read this data {passes:.0f} times, so the model may memorise it; try fewer --steps")

    def interrupt(self, curve: list[float]) -> None:
        self._plot("Training loss (interrupted)", curve, {})
        last_note(
            f"stopped after step {len(curve)}; the model so far is in "
            f"{self.directory / checkpoint.FILE_NAME}, and --resume continues the run"
        )

    def finish(
        self, model: LanguageModel, progress: Progress, curve: list[float], held_out_loss: float | None
    ) -> dict[str, Any]:
        """Returns the summary."""
        config = model.config
        losses = self.stage.summarize(config.vocab_size, progress.heldout_loss_before, held_out_loss)
        self._plot("Training loss", curve, losses.levels)
        summary = {
            "steps": progress.steps,
            **losses.fields,
            "heldout_loss": held_out_loss,
            "parameters": count_parameters(config).total,
            "vocab_size": config.vocab_size,
            "seconds": progress.seconds,
            "expert_load": progress.expert_load,
        }
        files.write_versioned(self.directory / SUMMARY, _SUMMARY_VERSION, summary)
        plan.discard_working_files(self.directory)
        print()
        for label, bits in losses.levels.items():
            print(f"{label:<25}{bits:.3f} bits per {self.data.unit.name}")
        self.stage.print_sample(model, self.tokenizer)
        print(f"\nWrote the model, its logs, {PLOT} and {SUMMARY} to {self.directory}", flush=True)
        return {"version": _SUMMARY_VERSION, **summary}

    def _plot(self, title: str, curve: list[float], levels: dict[str, float]) -> None:
        unit = self.data.unit
        plot_losses(self.directory / PLOT, title, {"Training": [x / unit.per_token for x in curve]}, levels, unit.name)
