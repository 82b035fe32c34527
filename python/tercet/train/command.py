"""`tercet train` and `tercet finetune` in one process, as the launcher of several ranks, or as one of them."""

import argparse
import contextlib
import dataclasses
import os
from pathlib import Path

import torch

from tercet import launch, machine
from tercet.train import job, run_folder
from tercet.train.finetuning import Finetuning
from tercet.train.loop import passes_per_step
from tercet.train.placement import place
from tercet.train.plan import Plan, Stage
from tercet.train.pretraining import Pretraining
from tercet.train.ranks import NothingLeftToDo, Ranks
from tercet.train.settings import Settings, model_named


def run(command: str, arguments: argparse.Namespace) -> int:
    """Returns the exit status."""
    out, ranks = arguments.out, arguments.ranks
    earlier = None
    if arguments.resume:
        if out is None and (newer := run_folder.newer_than_latest()):
            raise ValueError(
                f"the newest run, {newer}, has no checkpoint yet, so it is not {run_folder.LATEST}; "
                "name the one to resume with --out"
            )
        out = out or Path(os.path.relpath(run_folder.LATEST.resolve()))
        earlier = Plan.read(out, command)
        if earlier is None and run_folder.holds_run(out):
            raise ValueError(f"the run in {out} cannot be resumed: it has no {run_folder.STATE} folder")
        if earlier is None and arguments.out is None:
            raise FileNotFoundError(f"there is no run to resume at {run_folder.LATEST}; name its folder with --out")
    stage = _stage(command, arguments, earlier or Plan(command, Settings(), {}))

    if launch.is_worker():
        started = int(os.environ["WORLD_SIZE"])
        if ranks not in (None, started):
            raise ValueError(f"--ranks is {ranks}, but torchrun started {started}")
        ranks = started
    ranks = ranks or 1
    if ranks % (arguments.expert_ranks or 1):
        raise ValueError(f"--expert-ranks must divide the number of ranks, {ranks}, but is {arguments.expert_ranks}")
    passes_per_step(stage.settings, ranks)
    if ranks > 1 and not launch.is_worker():
        if str(arguments.data).startswith(("/dev/fd/", "/proc/self/fd/")):
            raise ValueError("the ranks cannot open this shell's pipe; give --data a file, or a pipe made by mkfifo")
        machine.choose_device(arguments.device)  # so that its error shows once
        return launch.start_ranks(ranks, arguments.argv)

    device = place(arguments.device)
    with launch.joined(device) if ranks > 1 else contextlib.nullcontext(device) as own_device:
        try:
            group = Ranks(is_joined=ranks > 1, expert_ranks=arguments.expert_ranks)
            job.run(
                stage,
                out,
                own_device,
                group,
                resume=arguments.resume,
                routing=getattr(arguments, "record_routing", None),
            )
        except job.Stopped as stop:
            return stop.status
        except NothingLeftToDo:
            pass
        except RuntimeError as error:
            if not isinstance(error, torch.OutOfMemoryError) and "can't allocate memory" not in str(error):
                raise
            raise OSError(
                f"out of memory; try --micro-batch-size, --recompute or a shorter --context: {error}"
            ) from error
    return 0


def _stage(command: str, arguments: argparse.Namespace, earlier: Plan) -> Stage:
    """What the command line leaves out is as it was."""
    given = {name: value for name, value in vars(arguments).items() if value is not None}
    if "model" in given:
        given["model"] = model_named(given["model"])
    changes = {field.name: given[field.name] for field in dataclasses.fields(Settings) if field.name in given}
    settings = dataclasses.replace(earlier.settings, **changes)
    paths = {name: Path(path) for name, path in earlier.sources.items() if path} | given
    if command == Pretraining.command:
        return Pretraining(paths.get("data"), paths.get("tokenizer"), settings)
    if "base" not in paths or "data" not in paths:
        raise ValueError("fine-tuning needs a model and conversations: tercet finetune DIR --data PATH")
    return Finetuning(paths["base"], paths["data"], settings)
