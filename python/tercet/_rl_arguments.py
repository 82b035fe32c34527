"""The flags of `tercet rl`, `loop`, `tasks` and `bench rl`. Kept outside tercet.rl, so that `--help` imports little."""

import argparse
import importlib
from collections.abc import Callable
from typing import Any


def add_commands(commands: Any, benchmarks: Any) -> None:
    from tercet.cli import _command, _number, _path

    positive, seed = _number(int, 1, 2**31 - 1), _number(int, 0, 2**63 - 1)

    def add_counts(parser: argparse.ArgumentParser, purposes: dict[str, str]) -> None:
        for flag, purpose in purposes.items():
            parser.add_argument(flag, type=positive, metavar="N", help=purpose)

    rl = _command(commands, "rl", "improve a model by GRPO on tasks that run in sandboxes", _late("rl"))
    rl.add_argument("dir", type=_path, metavar="DIR", help="the folder of a fine-tuned model")
    rl.add_argument("--tasks", type=_path, required=True, metavar="DIR", help="a task's folder, or a folder of them")
    rl.add_argument("--heldout", type=_path, metavar="DIR", help="tasks to evaluate on, before and after")
    add_counts(
        rl,
        {
            "--steps": "default: 200",
            "--batch-size": "tasks in a step; default: 8",
            "--max-tokens": "in one turn; default: 256",
            "--heldout-samples": "episodes of each held-out task; default: 1",
        },
    )
    rl.add_argument("--group", type=_number(int, 2, 4096), metavar="N", help="episodes of each task; default: 8")
    rl.add_argument("--learning-rate", type=_number(float, 1e-12, 1), metavar="RATE", help="default: 1e-4")
    rl.add_argument(
        "--kl", type=_number(float, 0, 100), metavar="WEIGHT", help="of the pull to the first model; default: 0.1"
    )

    loop = _command(commands, "loop", "pretrain, fine-tune, improve by RL in microVMs, and report", _late("loop"))
    add_counts(loop, {"--pretrain-steps": "default: 200", "--finetune-steps": "default: 300"})
    loop.add_argument("--rl-steps", dest="steps", type=positive, metavar="N", help="default: 120")

    for parser in rl, loop:
        parser.add_argument("--seed", type=seed, metavar="N", help="default: 0")
        parser.add_argument("--out", type=_path, metavar="DIR", help="default: a new folder under runs/")
        parser.add_argument(
            "--shuffle-rewards", action="store_true", help="a control, which should learn nothing: shuffle each group's"
        )
        add_counts(parser, {"--parallel": "commands at once, for each worker; default: one for each core"})
        parser.add_argument(
            "--ray", type=positive, nargs="?", const=2, metavar="WORKERS", help="play episodes on Ray; 2 if not given"
        )
        parser.add_argument(
            "--device", choices=("auto", "cpu", "cuda"), default="auto", help="default: a GPU if the kernels run on it"
        )

    tasks = commands.add_parser("tasks", help="list, check and generate tasks for RL", allow_abbrev=False)
    actions = tasks.add_subparsers(required=True, metavar="ACTION")
    for name, purpose in {
        "list": "read task folders, and print a line for each task",
        "check": "run each task: its solution must score 1, and doing nothing 0",
        "generate": "write the family of questions about files",
    }.items():
        action = _command(actions, name, purpose, _late(f"{name}_tasks"))
        action.add_argument("dir", type=_path, metavar="DIR")
        if name == "generate":
            action.add_argument("--seed", type=seed, default=0, metavar="N", help="default: %(default)s")

    purpose = "time rollouts that fork a prepared task, and that prepare it anew"
    bench = _command(benchmarks, "rl", purpose, _late("run", "tercet.bench.rl"))
    bench.add_argument("--setup", type=_number(float, 0.01, 500), default=5, metavar="SECONDS", help="default: 5")
    bench.add_argument("--group", type=positive, default=8, metavar="N", help="default: %(default)s")
    bench.add_argument("--groups", type=positive, default=4, metavar="N", help="of the one task; default: %(default)s")


def _late(function: str, module: str = "tercet.rl._commands") -> Callable[[argparse.Namespace], int]:
    return lambda arguments: int(getattr(importlib.import_module(module), function)(arguments))
