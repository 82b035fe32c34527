"""Further flags of `tercet train` and `finetune`. It imports little, so that `--help` is quick."""

import argparse
from typing import Any


def add_to(commands: Any, *trainers: argparse.ArgumentParser) -> None:
    from tercet.cli import _path

    for parser in trainers:
        parser.add_argument(
            "--record-routing", type=_path, metavar="FILE", help="write some steps' routing, for `tercet ep simulate`"
        )
