"""Which calls may skip PyTorch's dispatcher, and save its time."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

_PLAIN_TYPES = (Tensor, torch.nn.Parameter)
_PRE_DISPATCH = torch._C.DispatchKey.PreDispatch


def is_plain(tensors: Sequence[Any]) -> bool:
    """Whether nothing traces or transforms the call, and its tensors are plain memory. Later ones may be None."""
    if torch.compiler.is_compiling() or forward_ad._current_level >= 0 or torch._C._are_functorch_transforms_active():
        return False
    if torch._C._len_torch_dispatch_stack() or torch._C._dispatch_tls_is_dispatch_key_included(_PRE_DISPATCH):
        return False
    if type(tensors[0]) not in _PLAIN_TYPES or tensors[0].is_meta or torch._C._is_tracing():
        return False
    for x in tensors:  # noqa: SIM110 - a generator takes twice as long
        # A negated view keeps its sign outside its memory, and the dispatcher applies it.
        if x is not None and (type(x) not in _PLAIN_TYPES or x.is_neg()):
            return False
    return True
