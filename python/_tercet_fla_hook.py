"""Hands FLA's KDA modules to `tercet.drop_in` as they are imported.

Python runs tercet_fla.pth at every start, where importing even this module would cost a millisecond. So that file adds
a one-line finder, which comes here only for modules under fla.ops.kda. This module stands outside the package so that
FLA still imports when the package is broken.
"""

import os
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

# Every other import path takes the functions from the modules that define them.
_FUNCTIONS = {"fla.ops.kda.chunk": "chunk_kda", "fla.ops.kda.fused_recurrent": "fused_recurrent_kda"}

_being_found: set[str] = set()


def is_installed() -> bool:
    return any(getattr(finder, "__name__", None) == "TercetFlaFinder" for finder in sys.meta_path)


def is_on(variable: str, default: str) -> bool:
    return (os.environ.get(variable) or default).strip().lower() not in ("0", "false", "no", "off")


def turned_off_by() -> str | None:
    """The setting that turns the drop-in off, if there is one."""
    if not is_on("TERCET_FLA", "1"):
        return f"TERCET_FLA={os.environ['TERCET_FLA']}"
    if os.environ.get("FLA_DISABLE_BACKEND_DISPATCH") == "1":
        return "FLA_DISABLE_BACKEND_DISPATCH=1"
    return None


def find_spec(name: str, path: Sequence[str] | None, target: ModuleType | None) -> ModuleSpec | None:
    if name not in _FUNCTIONS or name in _being_found or turned_off_by():
        return None
    _being_found.add(name)  # the search below asks our finder again
    try:
        specs = (finder.find_spec(name, path, target) for finder in sys.meta_path if hasattr(finder, "find_spec"))
        spec = next(filter(None, specs), None)
    finally:
        _being_found.discard(name)
    if spec and hasattr(spec.loader, "exec_module"):
        spec.loader = _Loader(spec)  # type: ignore[assignment]
    return spec


class _Loader:
    """Stands in for a module's loader until the module runs."""

    def __init__(self, spec: ModuleSpec) -> None:
        self._spec = spec
        self._loader: Any = spec.loader

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_loader"), name)

    def exec_module(self, module: ModuleType) -> None:
        module.__loader__ = self._spec.loader = self._loader
        self._loader.exec_module(module)
        try:
            from tercet import drop_in

            drop_in.install(module, _FUNCTIONS[self._spec.name])
        except Exception as error:  # whatever is wrong with Tercet, FLA must still import
            print(f"tercet: {self._spec.name} keeps FLA's kernels: {error!r}", file=sys.stderr)
