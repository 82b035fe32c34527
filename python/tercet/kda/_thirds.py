"""Splits a layer's q, k and v so that their gradients need no stacking."""

from typing import Any

import torch
from torch import Tensor

from tercet.kda._eager import is_plain


def split(qkv: Tensor) -> tuple[Tensor, ...]:
    """qkv.unbind(2). Given these, KDA returns their gradients as the thirds of one tensor, so not contiguous."""
    thirds: tuple[Tensor, ...] = _Thirds.apply(qkv) if qkv.requires_grad and is_plain((qkv,)) else qkv.unbind(2)
    return thirds


def are_split(q: Tensor, k: Tensor, v: Tensor) -> bool:
    node = q.grad_fn
    return hasattr(node, "takes_thirds") and k.grad_fn is node and v.grad_fn is node


class _Thirds(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, qkv: Tensor) -> tuple[Tensor, ...]:
        ctx.takes_thirds = True
        return qkv.unbind(2)

    @staticmethod
    def backward(_ctx: Any, *thirds: Tensor) -> Tensor:
        whole = thirds[0]._base
        if whole is not None and whole.shape[2:3] == (3,) and all(map(Tensor.is_set_to, thirds, whole.unbind(2))):
            return whole
        return torch.stack(thirds, 2)
