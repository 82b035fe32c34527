"""Further flags of `tercet train` and `finetune`, and `tercet resize`. It imports little, so that `--help` is quick."""

import argparse
from typing import Any

REPLICATE_EVERY = 10
DEADLINE_S = 60.0


def add_to(commands: Any, *trainers: argparse.ArgumentParser) -> None:
    from tercet.cli import _command, _number, _path

    for parser in trainers:
        parser.add_argument(
            "--record-routing", type=_path, metavar="FILE", help="write some steps' routing, for `tercet ep simulate`"
        )
        parser.add_argument(
            "--elastic",
            action=argparse.BooleanOptionalAction,
            help="go on when ranks are lost or added; default: with --ranks on the CPU",
        )
        parser.add_argument(
            "--replicate-every",
            type=_number(int, 0, 2**31 - 1),
            metavar="N",
            help=f"steps between an elastic run's replicas in memory; 0 is never; default: {REPLICATE_EVERY}",
        )
        parser.add_argument(
            "--deadline",
            type=_number(float, 1, 10**6),
            metavar="SECONDS",
            help=f"within which an elastic run names a frozen rank; default: {DEADLINE_S:g}",
        )

    resize = _command(commands, "resize", "list a running job's ranks, or change its ranks, experts or shares", _resize)
    resize.add_argument("dir", type=_path, metavar="DIR", help="the folder of the run")
    change = resize.add_mutually_exclusive_group()
    change.add_argument("--ranks", type=_number(int, 1, 256), metavar="N", help="go on with N ranks")
    change.add_argument("--experts", type=_number(int, 1, 2**31 - 1), metavar="N", help="grow each layer to N experts")
    change.add_argument(
        "--shares", nargs="+", type=_number(float, 1e-3, 1e3), metavar="SPEED", help="each rank's part of the work"
    )


def _resize(arguments: argparse.Namespace) -> int:
    from tercet.train import resizing

    resizing.run(arguments.dir, arguments.ranks, arguments.experts, arguments.shares)
    return 0
