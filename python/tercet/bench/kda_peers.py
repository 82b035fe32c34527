"""Each implementation of Kimi Delta Attention, behind one way to call it."""

import dataclasses
import functools
import importlib
import importlib.metadata
import inspect
import os
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from tercet import __version__

Inputs = dict[str, Any]  # chunk_kda's tensors, and lower_bound
Kernel = Callable[[Inputs], tuple[Tensor, Tensor]]  # gives the output and the value-first final state


@dataclasses.dataclass(frozen=True)
class Implementation:
    description: str
    kernels: dict[str, Kernel]  # by the name of each row that it can run
    token_multiple: int = 1  # it takes only lengths that this divides


def load(name: str) -> Implementation:
    """Raises whatever importing a missing or broken peer raises."""
    # FLA must mean FLA's own kernels, not ours or FlashKDA's behind its name.
    os.environ.update(TERCET_FLA="0", FLA_FLASH_KDA="0")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", message="Triton is not supported")
        return _LOADERS[name]()


def names_for(device: torch.device) -> tuple[str, ...]:
    return ("ours", "fla", "flash_kda") if device.type == "cuda" else ("ours", "transformers", "fla_naive")


def _with_fla_interface(module_name: str, rows: tuple[str, ...]) -> dict[str, Kernel]:
    module = importlib.import_module(module_name)
    fused = {
        "use_gate_in_kernel": True,
        "use_qk_l2norm_in_kernel": True,
        "use_beta_sigmoid_in_kernel": True,
        "state_v_first": True,
        "output_final_state": True,
    }
    kernels: dict[str, Kernel] = dict.fromkeys(
        rows, lambda x: module.chunk_kda(**x, **fused, safe_gate=x["lower_bound"] is not None)
    )
    kernels["decode"] = lambda x: module.fused_recurrent_kda(**x, **fused)
    return kernels


def _ours() -> Implementation:
    kernels = _with_fla_interface("tercet.kda", ("prefill", "unbounded", "train", "scaling"))
    return Implementation(f"Tercet {__version__}", kernels)


def _fla() -> Implementation:
    kernels = _with_fla_interface("fla.ops.kda", ("prefill", "unbounded", "train"))
    version = importlib.import_module("fla").__version__
    return Implementation(f"FLA {version}, Triton kernels (their first calls compile, which takes minutes)", kernels)


def _flash_kda() -> Implementation:
    module = importlib.import_module("flash_kda")

    def prefill(x: Inputs) -> tuple[Tensor, Tensor]:
        o, state = torch.empty_like(x["v"]), torch.empty_like(x["initial_state"])
        head_size = x["q"].shape[-1]
        module.fwd(
            *(x[name] for name in ("q", "k", "v", "g", "beta")),
            head_size**-0.5,
            o,
            x["A_log"],
            x["dt_bias"].view(-1, head_size),
            x["lower_bound"],
            x["initial_state"],
            state,
            x["cu_seqlens"],
        )
        return o, state

    return Implementation("FlashKDA", {"prefill": prefill})


def _transformers() -> Implementation:
    module = importlib.import_module("transformers.models.kimi_linear.modeling_kimi_linear")
    fallback = inspect.unwrap(module.chunk_kimi_delta_attention)  # the wrapper would pick FLA
    description = f"transformers {importlib.metadata.version('transformers')}, its PyTorch fallback"
    return Implementation(description, _with_unfused_interface(fallback))


def _fla_naive() -> Implementation:
    function = importlib.import_module("fla.ops.kda.naive").naive_chunk_kda
    description = f"FLA {importlib.import_module('fla').__version__}, naive_chunk_kda"
    kernels = _with_unfused_interface(function)
    del kernels["train"]  # measuring its backward pass at the default size takes more than 24 GiB
    return Implementation(description, kernels, token_multiple=64)


def _with_unfused_interface(function: Callable[..., tuple[Tensor, Tensor]]) -> dict[str, Kernel]:
    return dict.fromkeys(("prefill", "unbounded", "train"), functools.partial(_call_unfused, function))


def _call_unfused(function: Callable[..., tuple[Tensor, Tensor]], x: Inputs) -> tuple[Tensor, Tensor]:
    """Does in PyTorch what the kernels fuse, as these peers' callers must."""
    q, k = (functional.normalize(x[name], dim=-1) for name in "qk")
    rate, g = x["A_log"].exp()[:, None], x["g"] + x["dt_bias"].view(x["g"].shape[2:])
    g = -rate * functional.softplus(g) if x["lower_bound"] is None else x["lower_bound"] * (rate * g).sigmoid()
    o, state = function(
        q, k, x["v"], g, x["beta"].sigmoid(), initial_state=x["initial_state"].mT, output_final_state=True
    )
    return o, state.mT


_LOADERS = {"ours": _ours, "fla": _fla, "flash_kda": _flash_kda, "transformers": _transformers, "fla_naive": _fla_naive}
