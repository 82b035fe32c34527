"""The command's flags. It imports little, so that `--help` is quick."""

import argparse
from typing import Any

from tercet import bench


def add_command(commands: Any) -> None:
    from tercet.cli import _command, _number, _path

    tools = commands.add_parser("ep", help="study expert parallelism", allow_abbrev=False)
    purpose = "model a layer of experts on a cluster: unbalanced, rebalanced now and then, and balanced by Tercet"
    parser = _command(tools.add_subparsers(required=True, metavar="COMMAND"), "simulate", purpose, _run)
    parser.add_argument("--cluster", type=_path, metavar="FILE", help="its description; default: 8 nodes of 8 GPUs")
    parser.add_argument("--trace", type=_path, metavar="FILE", help="from --record-routing; default: a synthetic one")
    parser.add_argument("--shape", choices=bench.EP_SHAPES, default="k3", help="the layer's; default: %(default)s")
    for flag, most, purpose in (
        ("--hidden-size", 2**20, "a token's width; default: the shape's"),
        ("--inner-size", 2**20, "an expert's inner width; default: the shape's"),
        ("--tokens", 2**17, "on each rank; default: the trace's, or 8,192"),
        ("--steps", 100_000, "default: all of the trace's, or 12"),
    ):
        parser.add_argument(flag, type=_number(int, 1, most), metavar="N", help=purpose)
    parser.add_argument("--skew", type=_number(float, 0, 3), metavar="SIGMA", help="of a synthetic trace; default: 1")
    parser.add_argument(
        "--drift", type=_number(float, 0, 1), metavar="SHARE", help="of its popularities, new each step; default: 0.02"
    )
    parser.add_argument("--seed", type=_number(int, 0, 2**63 - 1), default=0, metavar="N", help="default: 0")
    parser.add_argument("--inference", action="store_true", help="a forward pass alone, with copies that are kept")
    for flag, least, default, purpose in (
        ("--period", 1, 4, "steps between rebalancings"),
        ("--spare-slots", 0, 2, "for the replicas or kept copies of a rank's layer"),
    ):
        count = _number(int, least, 100_000)
        parser.add_argument(flag, type=count, default=default, metavar="N", help=f"{purpose}; default: {default}")
    parser.add_argument("--tolerance", type=_number(float, 0, 256), default=0.0, metavar="F", help="ours; default: 0")
    parser.add_argument("--chart", type=_path, default="runs/ep-model.png", metavar="FILE", help="default: %(default)s")
    parser.add_argument("--json", action="store_true", help="print each step's figures as JSON")


def _run(arguments: argparse.Namespace) -> int:
    from tercet.simulate import command

    return command.run(arguments)
