"""Finds and runs Tercet's native programs, and loads its libraries."""

import os
import shutil
import signal
import sysconfig
from collections.abc import Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import NoReturn


def program(name: str) -> Path:
    """The one installed beside the `tercet` command, or else the one in PATH."""
    found = shutil.which(name, path=sysconfig.get_path("scripts")) or shutil.which(name)
    if found is None:
        part = name.removeprefix("tercet-")
        raise FileNotFoundError(
            f"{name} is not installed. In a checkout, `./run {part} --help` builds it; see docs/{part}.md"
        )
    return Path(found)


def forward(name: str, arguments: Sequence[str]) -> NoReturn:
    path = program(name)
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # Python ignores it, which the program would inherit
    os.execv(path, [str(path), *arguments])


def load_library(path: Path, functions: Sequence[str]) -> SimpleNamespace:
    if not path.exists():
        raise ImportError(f"Tercet's kernels are not built: {path} is missing. In a checkout, run scripts/setup.")
    import tvm_ffi  # late: with an old PyTorch its first import compiles an extension

    module = tvm_ffi.load_module(str(path))
    return SimpleNamespace(module=module, **{name: module[name] for name in functions})
