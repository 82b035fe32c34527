"""Sends calls of FLA's two KDA functions to our kernels, and back to FLA when we cannot run them. Not public.

FLA's own registry of back ends is not used: it moved between 0.5 and 0.6, and covers neither `fused_recurrent_kda`
nor, in 0.5.0, `chunk_kda`.
"""

import functools
import importlib
import inspect
import re
import sys
import warnings
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch

from _tercet_fla_hook import is_on, turned_off_by

FLA_SERIES = ("0.5", "0.6")

_warned: set[str] = set()


def supports(fla_version: str) -> bool:
    return ".".join(fla_version.split(".")[:2]) in FLA_SERIES


def install(module: ModuleType, name: str) -> None:
    """Replaces the function `name` of one of FLA's modules with one that looks the same and tries our kernel first."""
    original = getattr(module, name)
    route = _Route(name, original, getattr(sys.modules["fla"], "__version__", "unknown"))

    # FLA's __dict__ stays behind: it holds marks by which torch.compile would unwrap its way past this function.
    @functools.wraps(original, updated=())
    def replacement(*args: Any, **kwargs: Any) -> Any:
        return route.call(args, kwargs)

    # Like FLA's own, the choice is made at run time, outside compiled graphs.
    setattr(module, name, torch.compiler.disable(replacement))


class _Route:
    def __init__(self, name: str, original: Callable[..., Any], fla_version: str) -> None:
        self._name = name
        self._original = original
        self._fla_version = fla_version
        self._recurrent = name == "fused_recurrent_kda"
        parameters = inspect.signature(original).parameters.values()
        self._positional = [p.name for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD]

    @functools.cached_property
    def _kernel(self) -> Callable[..., Any] | str:
        """Our function, or why there is none. Many programs import FLA and never call it, so this waits for a call."""
        if not supports(self._fla_version):
            return f"fla-core {self._fla_version} is not one of the supported series ({', '.join(FLA_SERIES)})"
        try:
            kernel: Callable[..., Any] = getattr(importlib.import_module("tercet.kda"), self._name)
            importlib.import_module("tercet.kda._native").has_cuda()
        except Exception as error:
            return f"Tercet's kernels do not load ({error})"
        return kernel

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if setting := turned_off_by():
            self._log(f"FLA: {setting}", args, kwargs)
            return self._original(*args, **kwargs)
        if isinstance(self._kernel, str):
            return self._fall_back(self._kernel, self._kernel, args, kwargs)
        named: dict[str, Any] = {}
        try:
            named = self._by_name(args, kwargs)
            if self._recurrent and torch.is_grad_enabled():
                with torch.no_grad():  # FLA's records no graph, and its callers carry the state from step to step
                    result = self._kernel(**named)
            else:
                result = self._kernel(**named)
        except (ValueError, TypeError) as refusal:
            if fault := importlib.import_module("tercet.kda._misreading").find(named, self._recurrent):
                raise ValueError(fault) from None
            # Our checks are stricter than FLA's, so FLA judges the other calls that we refuse. If it fails too, the
            # traceback shows both errors.
            reason = getattr(refusal, "reason", None) or re.sub(r"[-\d][\d., ]*", "", str(refusal))
            return self._fall_back(reason, str(refusal), args, kwargs)
        self._log("Tercet", args, kwargs)
        return result

    def _by_name(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        """The arguments under the installed FLA's names, since their order differs between its releases."""
        if len(args) > len(self._positional):
            raise TypeError(f"{self._name} takes at most {len(self._positional)} positional arguments")
        named = dict(**dict(zip(self._positional, args, strict=False)), **kwargs)
        if "transpose_state_layout" in self._positional:  # 0.5.0, where the name is not yet deprecated
            named["state_v_first"] = named.pop("transpose_state_layout", False)
        return named

    def _fall_back(self, reason: str, message: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self._log(f"FLA: {message}", args, kwargs)
        if reason not in _warned:
            _warned.add(reason)
            _warn(f"Tercet leaves {self._name} to FLA: {message}. (TERCET_FLA=0 leaves every call to FLA, quietly.)")
        return self._original(*args, **kwargs)

    def _log(self, choice: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if is_on("TERCET_FLA_LOG", "0"):
            q = args[0] if args else kwargs.get("q")
            about = f"q={list(q.shape)} {q.dtype} {q.device}" if isinstance(q, torch.Tensor) else ""
            print(f"tercet: {self._name}({about}) -> {choice}", file=sys.stderr)


def _warn(message: str) -> None:
    try:
        warnings.warn(message, RuntimeWarning, stacklevel=1)
    except RuntimeWarning as warning:
        # A program that passed under `-W error` before Tercet was installed must still pass.
        print(f"RuntimeWarning: {warning}", file=sys.stderr)
