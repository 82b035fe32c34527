"""The flags of `tercet bench model`, apart from its code, so that `--help` does not wait for PyTorch."""

import argparse
from typing import Any

_ROWS = ("train", "long")


def add_command(benchmarks: Any) -> None:
    from tercet.cli import _command, _number

    parser = _command(benchmarks, "model", "time a whole model's training step, and a very long prompt", _run)
    parser.add_argument("--only", nargs="+", choices=_ROWS, default=_ROWS, help="default: both")
    parser.add_argument(
        "--impl",
        nargs="+",
        choices=("ours", "fla", "full"),
        help="for train: our kernels, FLA's, or MLA in every layer; default: all, but no FLA on the CPU",
    )
    parser.add_argument("--preset", metavar="NAME", help="default: 1b to train and small for long; tiny on the CPU")
    parser.add_argument(
        "--tokens",
        nargs="+",
        type=_number(int, 1, 2**31 - 1),
        metavar="N",
        help="default: 8,192 and 65,536 to train, and 1,048,576 for long; fewer on the CPU",
    )
    parser.add_argument(
        "--device", choices=("auto", "cpu", "cuda"), default="auto", help="default: a GPU if the kernels run on it"
    )


def _run(arguments: argparse.Namespace) -> int:
    from tercet.bench import model

    return model.run(arguments.device, arguments.only, arguments.impl, arguments.preset, arguments.tokens)
