"""`tercet train` and `tercet finetune` in one process, as the launcher of several ranks, or as one of them."""

import argparse
import contextlib
import dataclasses
import os
from pathlib import Path

import torch

from tercet import launch, machine
from tercet.train import job, run_folder
from tercet.train.arguments import DEADLINE_S, REPLICATE_EVERY
from tercet.train.elastic import worker
from tercet.train.elastic.seat import Order, Seat, take_seat
from tercet.train.elastic.watch import RESTART
from tercet.train.finetuning import Finetuning
from tercet.train.logs import note
from tercet.train.placement import place
from tercet.train.plan import Plan, Stage, has_tokens
from tercet.train.pretraining import Pretraining
from tercet.train.ranks import NothingLeftToDo, Ranks
from tercet.train.settings import Settings, model_named
from tercet.train.workload import passes_per_step


def run(command: str, arguments: argparse.Namespace) -> int:
    """Returns the exit status."""
    order = Order.inherited() if launch.is_worker() else None
    resume = arguments.resume or (order is not None and order.is_restart)
    out, earlier = _earlier_run(command, Path(order.out) if order else arguments.out, resume)
    stage = _stage(command, arguments, earlier or Plan(command, Settings(), {}))
    if launch.is_worker() and (order or arguments.elastic):
        return _work_elastically(stage, arguments, out, resume, order)

    ranks = arguments.ranks
    if launch.is_worker():
        started = int(os.environ["WORLD_SIZE"])
        if ranks not in (None, started):
            raise ValueError(f"--ranks is {ranks}, but torchrun started {started}")
        ranks = started
    ranks = ranks or 1
    if ranks % (arguments.expert_ranks or 1):
        raise ValueError(f"--expert-ranks must divide the number of ranks, {ranks}, but is {arguments.expert_ranks}")
    passes_per_step(stage.settings, ranks)
    if out and out.is_dir() and not launch.is_worker():
        with run_folder.reserved(out):
            pass
    if (ranks > 1 or arguments.elastic) and not launch.is_worker():
        return _launch(ranks, arguments, out)

    _refuse_elastic_flags(arguments)
    device = place(arguments.device)
    joined = launch.joined(device) if ranks > 1 else contextlib.nullcontext(device)
    with joined as own_device, contextlib.suppress(NothingLeftToDo):
        group = Ranks(is_joined=ranks > 1, expert_ranks=arguments.expert_ranks)
        return _work(stage, arguments, out, resume, own_device, group, None)
    return 0


def _earlier_run(command: str, given: Path | None, resume: bool) -> tuple[Path | None, Plan | None]:
    if not resume:
        return given, None
    if given is None and (newer := run_folder.newer_than_latest()):
        raise ValueError(
            f"the newest run, {newer}, has no checkpoint yet, so it is not {run_folder.LATEST}; "
            "name the one to resume with --out"
        )
    out = given or Path(os.path.relpath(run_folder.LATEST.resolve()))
    earlier = Plan.read(out, command)
    if earlier is None and run_folder.holds_run(out):
        raise ValueError(f"the run in {out} cannot be resumed: it has no {run_folder.STATE} folder")
    if earlier is None and given is None:
        raise FileNotFoundError(f"there is no run to resume at {run_folder.LATEST}; name its folder with --out")
    return out, earlier


def _launch(ranks: int, arguments: argparse.Namespace, out: Path | None) -> int:
    if str(arguments.data).startswith(("/dev/fd/", "/proc/self/fd/")):
        raise ValueError("the ranks cannot open this shell's pipe; give --data a file, or a pipe made by mkfifo")
    if not arguments.elastic:  # or the launcher looks at the device, in a way that leaves it able to fork
        device, _ = machine.choose_device(arguments.device)  # so that its error shows once
        if arguments.elastic is False or device.type != "cpu":
            _refuse_elastic_flags(arguments)
            return launch.start_ranks(ranks, arguments.argv)
    from tercet.train.elastic import launcher

    if not launcher.can_run_here(is_fresh=arguments.is_fresh):
        return launcher.run_apart(arguments.argv)
    return launcher.start(
        ranks, arguments.argv, out, arguments.device, resume=arguments.resume, deadline=arguments.deadline or DEADLINE_S
    )


def _work_elastically(
    stage: Stage, arguments: argparse.Namespace, out: Path | None, resume: bool, order: Order | None
) -> int:
    if not (out and (order or resume)):
        raise ValueError("torchrun repeats the command at each restart, so --elastic needs --out and --resume")
    is_piped = arguments.data is not None and arguments.data.is_fifo()
    if is_piped and order and order.is_restart and not has_tokens(out):
        raise ValueError(f"a rank was lost while {arguments.data} was being read, and a pipe cannot be read again")
    every = REPLICATE_EVERY if arguments.replicate_every is None else arguments.replicate_every
    seat = take_seat(order, every)
    device = place(arguments.device)
    if order and order.threads:
        torch.set_num_threads(order.threads)

    def work(ranks: Ranks, own_device: torch.device) -> int:
        if stage.settings.micro_batch_size == 1 and stage.settings.batch_size % ranks.size:
            stage.settings = dataclasses.replace(stage.settings, micro_batch_size=2)
            if ranks.is_first:
                note(f"--micro-batch-size is 2 for now, since {ranks.size} ranks do not divide the batch")
        ranks.from_first(lambda: passes_per_step(stage.settings, ranks.size))
        return _work(stage, arguments, out, resume, own_device, ranks, seat)

    return worker.run(work, device, seat.preferred_gpu, arguments.expert_ranks, arguments.deadline or DEADLINE_S)


def _work(
    stage: Stage,
    arguments: argparse.Namespace,
    out: Path | None,
    resume: bool,
    device: torch.device,
    ranks: Ranks,
    seat: Seat | None,
) -> int:
    try:
        job.run(stage, out, device, ranks, resume=resume, routing=arguments.record_routing, seat=seat)
    except job.Stopped as stop:
        return stop.status
    except job.Paused:
        return RESTART
    except RuntimeError as error:
        if not isinstance(error, torch.OutOfMemoryError) and "can't allocate memory" not in str(error):
            raise
        raise OSError(f"out of memory; try --micro-batch-size, --recompute or a shorter --context: {error}") from error
    return 0


def _refuse_elastic_flags(arguments: argparse.Namespace) -> None:
    for flag, value in (("--replicate-every", arguments.replicate_every), ("--deadline", arguments.deadline)):
        if value is not None:
            raise ValueError(f"{flag} is for an elastic run; add --elastic")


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
