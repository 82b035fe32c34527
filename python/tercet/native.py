"""Finds and runs Tercet's native programs."""

import os
import shutil
import signal
import sysconfig
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn


def program(name: str) -> Path:
    """The one installed beside the `tercet` command, or else the one in PATH."""
    found = shutil.which(name, path=sysconfig.get_path("scripts")) or shutil.which(name)
    if found is None:
        raise FileNotFoundError(
            f"{name} is not installed. In a checkout, `./run sandbox --help` builds it; see docs/sandbox.md"
        )
    return Path(found)


def forward(name: str, arguments: Sequence[str]) -> NoReturn:
    path = program(name)
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # Python ignores it, which the program would inherit
    os.execv(path, [str(path), *arguments])
