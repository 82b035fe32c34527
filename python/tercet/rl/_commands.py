"""What `tercet rl`, `tercet loop` and `tercet tasks` do with their arguments."""

import argparse
import contextlib
import dataclasses
import signal
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tercet.rl._environment import Environment
from tercet.rl._episode import Episode
from tercet.rl._file_questions import write_family
from tercet.rl._judge import NOT_RUN
from tercet.rl._scripted import Idle, Oracle
from tercet.rl._server import server
from tercet.rl._task_folder import load_tasks


def rl(arguments: argparse.Namespace) -> int:
    tasks, heldout = load_tasks(arguments.tasks), load_tasks(arguments.heldout) if arguments.heldout else []

    from tercet.rl import _report, _training
    from tercet.train.placement import place

    start, device = time.perf_counter(), place(arguments.device)
    options = _given(_training.Options(), arguments)
    with _run_folder(arguments.out) as out:
        print(f"Tasks   {len(tasks):,} to train on, {len(heldout):,} held out\nOutput  {out}", flush=True)
        summary: dict[str, Any] = {}
        try:
            _training.train(arguments.dir.resolve(), tasks, heldout, out, options, device, summary)
        finally:
            if summary:
                _report.write(out, summary | {"total_seconds": time.perf_counter() - start}, device)
    return 0


def loop(arguments: argparse.Namespace) -> int:
    from tercet.rl import _loop, _ray_rollouts
    from tercet.train.placement import place
    from tercet.train.stages import Stopped

    if arguments.ray:
        _ray_rollouts.import_ray()  # now, and not after the training
    plan = _given(_loop.Plan(rl=_given(_loop.RL, arguments)), arguments)
    device = place(arguments.device)
    try:
        with _run_folder(arguments.out) as out:
            _loop.run(out, plan, device)
    except Stopped as stop:
        return stop.status
    return 0


def list_tasks(arguments: argparse.Namespace) -> int:
    for task in load_tasks(arguments.dir):
        judge = "answer" if task.check is None else "fork" if task.judge_paths is None else "clean fork"
        print(task.name, task.kind, task.machine.image, judge, " ".join(task.instruction.split())[:80], sep="\t")
    return 0


def check_tasks(arguments: argparse.Namespace) -> int:
    tasks = load_tasks(arguments.dir)
    trials = ("the solution", Oracle(), [t for t in tasks if t.solution], 1), ("doing nothing", Idle(), tasks, 0)
    problems = 0
    with (
        server(outbound=any(task.machine.needs_network for task in tasks)) as address,
        Environment(_address=address) as environment,
    ):
        for name, policy, tried, expected in trials:
            episodes = [group[0] for group in environment.rollout(policy, tried)]
            faults = [(episode.task, fault) for episode in episodes if (fault := _fault(episode, name, expected))]
            for task, fault in faults:
                print(f"{task.name}: {fault}".strip().replace("\n", "\n    "))
            missing = f"; {len(tasks) - len(tried)} have no solution, so nothing shows that they can be solved"
            print(
                f"{name.capitalize()} scores {expected} on {len(tried) - len(faults)} of {len(tried)} tasks"
                + missing * (len(tried) < len(tasks))
            )
            problems += len(faults)
    return 1 if problems else 0


def _fault(episode: Episode, trial: str, expected: int) -> str | None:
    task = episode.task
    if episode.failure:
        return episode.failure
    if episode.reward == expected:
        is_doubtful = NOT_RUN in episode.verdict and not task.solution
        return f"check.sh could not run, and no solution shows that it can\n{episode.verdict}" if is_doubtful else None
    details = [message["content"] for message in episode.messages if message["role"] == "tool"] + [episode.verdict]
    if expected and task.check is None and task.max_turns == 1:
        details.append("a command and then an answer take two turns, and `max_turns` is 1")
    return "\n".join(filter(None, (f"{trial} scores {episode.reward:g}, not {expected}", *details)))


def generate_tasks(arguments: argparse.Namespace) -> int:
    _require_empty(arguments.dir)
    write_family(arguments.dir, arguments.seed, (928, 32), (290, 10), 9600)
    print(f"Wrote train/, heldout/ and demonstrations.jsonl to {arguments.dir}")
    return 0


def _given(defaults: Any, arguments: argparse.Namespace) -> Any:
    flags = {field.name: getattr(arguments, field.name, None) for field in dataclasses.fields(defaults)}
    return dataclasses.replace(defaults, **{name: value for name, value in flags.items() if value is not None})


def _require_empty(folder: Path) -> None:
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise FileExistsError(f"{folder} exists and is not an empty folder; choose another, or remove it")


@contextlib.contextmanager
def _run_folder(out: Path | None) -> Iterator[Path]:
    """A default one becomes runs/latest once the run has left a model in it."""
    from tercet.model import checkpoint
    from tercet.train import run_folder

    if out:
        _require_empty(out)
    folder = out or run_folder.make_default()
    previous = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # so that sandboxes are removed
    try:
        yield folder
    finally:
        signal.signal(signal.SIGTERM, previous)
        if out is None and (folder / checkpoint.FILE_NAME).exists():
            try:
                run_folder.mark_latest(folder)
            except OSError as error:
                print(f"tercet: {run_folder.LATEST} does not point to this run: {error}", file=sys.stderr)
        elif out is None and not any(folder.iterdir()):
            folder.rmdir()
