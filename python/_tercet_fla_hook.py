"""Waits for FLA's KDA modules to be imported, then hands each to `tercet.drop_in`.

tercet_fla.pth imports this module whenever Python starts, so it loads nothing that Python has not loaded already.
It stands outside the package so that start-up does not decide which copy of `tercet` a program gets.
"""

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any

# Every other import path takes the functions from the modules that define them.
FUNCTIONS = {"fla.ops.kda.chunk": "chunk_kda", "fla.ops.kda.fused_recurrent": "fused_recurrent_kda"}


def is_on(variable: str, default: str) -> bool:
    return (os.environ.get(variable) or default).strip().lower() not in ("0", "false", "no", "off")


def turned_off_by() -> "str | None":
    """The setting that turns the drop-in off, if there is one."""
    if not is_on("TERCET_FLA", "1"):
        return f"TERCET_FLA={os.environ['TERCET_FLA']}"
    if os.environ.get("FLA_DISABLE_BACKEND_DISPATCH") == "1":
        return "FLA_DISABLE_BACKEND_DISPATCH=1"
    return None


class Loader:
    """Stands in for a module's loader until the module runs."""

    def __init__(self, spec: "ModuleSpec") -> None:
        self._spec = spec
        self._loader: Any = spec.loader

    def __getattr__(self, name: str) -> "Any":
        return getattr(object.__getattribute__(self, "_loader"), name)

    def exec_module(self, module: "ModuleType") -> None:
        module.__loader__ = self._spec.loader = self._loader
        self._loader.exec_module(module)
        try:
            from tercet import drop_in

            drop_in.install(module, FUNCTIONS[self._spec.name])
        except Exception as error:  # whatever is wrong with Tercet, FLA must still import
            print(f"tercet: {self._spec.name} keeps FLA's kernels: {error!r}", file=sys.stderr)


class Finder:
    def find_spec(
        self, name: str, path: "Sequence[str] | None" = None, target: "ModuleType | None" = None
    ) -> "ModuleSpec | None":
        if name not in FUNCTIONS or turned_off_by():
            return None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            spec = finder.find_spec(name, path, target) if hasattr(finder, "find_spec") else None
            if spec is not None:
                if hasattr(spec.loader, "exec_module") and not isinstance(spec.loader, Loader):
                    spec.loader = Loader(spec)  # type: ignore[assignment]
                return spec
        return None


def install() -> None:
    if not any(isinstance(finder, Finder) for finder in sys.meta_path):  # a virtual environment reads .pth files twice
        sys.meta_path.insert(0, Finder())
