"""From FLA's options to the kernels'."""

import math
import warnings
from typing import Any

import torch

from _tercet_fla_hook import is_on
from tercet.kda import _arguments, _checks
from tercet.kda._arguments import Options
from tercet.kda._errors import UnsupportedError

_BATCH_INVARIANT = is_on("TERCET_KDA_BATCH_INVARIANT", "0")


def make_options(
    scale: float | None,
    use_gate_in_kernel: bool,
    lower_bound: float | None,
    use_beta_sigmoid_in_kernel: bool,
    allow_neg_eigval: bool,
    use_qk_l2norm_in_kernel: bool,
    batch_invariant: bool | None,
    state_v_first: bool,
    recurrent: bool,
    output_final_state: bool,
) -> Options:
    return Options(
        _checks.number("scale", scale),
        *_gate_form(use_gate_in_kernel, lower_bound),
        _beta_form(use_beta_sigmoid_in_kernel, allow_neg_eigval),
        bool(use_qk_l2norm_in_kernel),
        _BATCH_INVARIANT if batch_invariant is None else bool(batch_invariant),
        bool(state_v_first),
        recurrent,
        bool(output_final_state),
    )


def read_state_layout(kwargs: dict[str, Any], state_v_first: bool, stacklevel: int) -> bool:
    """Returns state_v_first, which may come under its old name."""
    if "transpose_state_layout" not in kwargs:
        return state_v_first
    if state_v_first:
        raise ValueError("pass state_v_first or its old name, transpose_state_layout, but not both")
    if not torch.compiler.is_compiling():
        warnings.warn("transpose_state_layout is now called state_v_first", DeprecationWarning, stacklevel=stacklevel)
    return bool(kwargs["transpose_state_layout"])


def _gate_form(use_gate_in_kernel: bool, lower_bound: float | None) -> tuple[int, float]:
    """As in FLA, lower_bound alone chooses the bounded gate; safe_gate has no say."""
    if not use_gate_in_kernel:
        return _arguments.GATE_PRECOMPUTED, 0.0
    lower_bound = _checks.number("lower_bound", lower_bound)
    if lower_bound is None:
        return _arguments.GATE_SOFTPLUS, 0.0
    if not -math.inf < lower_bound < 0:
        raise UnsupportedError("lower-bound", f"lower_bound must be negative and finite, not {lower_bound}")
    return _arguments.GATE_BOUNDED, lower_bound


def _beta_form(use_beta_sigmoid_in_kernel: bool, allow_neg_eigval: bool) -> int:
    if use_beta_sigmoid_in_kernel:
        return _arguments.BETA_DOUBLE_SIGMOID if allow_neg_eigval else _arguments.BETA_SIGMOID
    if allow_neg_eigval:
        raise ValueError("allow_neg_eigval needs use_beta_sigmoid_in_kernel")
    return _arguments.BETA_PRECOMPUTED
