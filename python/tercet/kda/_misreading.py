"""Finds the calls that FLA would run without complaint and without meaning. The drop-in asks before it falls back.

FLA reads its tensors as flat memory, so some calls that our checks refuse mean something to it. A doubt goes to FLA.
"""

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor


def find(call: Mapping[str, Any], recurrent: bool) -> str | None:
    """Says what is wrong with a call, given by keywords, or returns None if FLA may make sense of it."""
    if call.get("cp_context") is not None or call.get("ssm_state_indices") is not None:
        return None  # these give the boundaries and the states other meanings
    k, v, cu_seqlens = call.get("k"), call.get("v"), call.get("cu_seqlens")
    if not (isinstance(k, Tensor) and isinstance(v, Tensor) and k.ndim == v.ndim == 4):
        return None
    if cu_seqlens is None:
        return _wrong_size(call, k.shape[0], recurrent)
    if not isinstance(cu_seqlens, Tensor) or cu_seqlens.ndim != 1:
        return None
    return _wrong_size(call, len(cu_seqlens) - 1, recurrent) or _wrong_boundaries(call, k.shape[1], recurrent)


def _wrong_size(call: Mapping[str, Any], sequences: int, recurrent: bool) -> str | None:
    batch, tokens, key_heads, key_size = call["k"].shape  # FLA takes its sizes from k and v
    heads, value_size = call["v"].shape[2:]
    if key_heads and heads % key_heads:
        return f"v has {heads} heads, which is not a multiple of the {key_heads} heads of k"
    beta_per_channel = recurrent and getattr(call.get("beta"), "ndim", None) == 4
    per_token = {
        "q": (key_heads, key_size),
        "v": (heads, value_size),
        "g": (heads, key_size),
        "beta": (heads, value_size) if beta_per_channel else (heads,),
    }
    shapes = {name: (batch, tokens, *shape) for name, shape in per_token.items()}
    state_v_first = call.get("state_v_first") or call.get("transpose_state_layout")
    shapes["initial_state"] = (sequences, heads, *(key_size, value_size)[:: -1 if state_v_first else 1])
    for name, shape in shapes.items():
        x = call.get(name)
        if not isinstance(x, Tensor) or _begins_with(x, shape):
            continue
        if call.get("cu_seqlens") is not None and x.shape[2:] == per_token.get(name):
            continue  # the sequences may end before the shortest tensor does
        return f"{name} must have the shape {list(shape)}, given k {list(call['k'].shape)}, not {list(x.shape)}"
    if call.get("use_gate_in_kernel"):
        for name, size in (("A_log", heads), ("dt_bias", heads * key_size)):
            if isinstance(x := call.get(name), Tensor) and x.numel() < size:
                return f"{name} must have {size} elements, not {x.numel()}"
    return None


def _begins_with(x: Tensor, shape: Sequence[int]) -> bool:
    """Whether x is a tensor of this shape under another, or one with spare rows at its end."""
    size = math.prod(shape)
    row = tuple(itertools.dropwhile(lambda extent: extent == 1, shape))[1:]
    return size in (0, x.numel()) or (x.numel() > size and x.shape[x.ndim - len(row) :] == row)


def _wrong_boundaries(call: Mapping[str, Any], tokens: int, recurrent: bool) -> str | None:
    for name in ("cu_seqlens_cpu", "cu_seqlens"):
        x = call.get(name)
        if isinstance(x, Tensor) and x.is_cpu and x.ndim == 1 and not _rise_within(x, tokens):
            # FLA's decoding ignores the host copy, so there a wrong one is only a reason to read the real one.
            if recurrent and _rise_within(call["cu_seqlens"], tokens):
                return None
            values = x.tolist()
            shown = f"{values[:16]}{' ...' * (len(values) > 16)}"
            return f"{name} must lie between 0 and the {tokens} tokens of k and never decrease, but is {shown}"
    return None


def _rise_within(boundaries: Tensor, tokens: int) -> bool:
    return all(start <= end for start, end in itertools.pairwise([0, *boundaries.tolist(), tokens]))
