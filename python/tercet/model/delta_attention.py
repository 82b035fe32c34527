"""The Kimi Delta Attention layer."""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from tercet.kda import chunk_kda, fused_recurrent_kda
from tercet.model.config import Config


class DeltaState(NamedTuple):
    """All that the layer keeps of the past. Its size does not depend on the length."""

    convolution: Tensor  # [B, convolution_width - 1, channels]
    recurrent: Tensor  # [B, H, V, K], float32


class ShortConvolution(nn.Module):
    """A causal convolution of each channel over time, then SiLU."""

    def __init__(self, channels: int, width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(channels, width).uniform_(-(width**-0.5), width**-0.5))

    def forward(self, x: Tensor, past: Tensor | None) -> tuple[Tensor, Tensor]:
        """Returns the output, and the inputs that the next call needs as `past`."""
        channels, width = self.weight.shape
        if past is None:
            past = x.new_zeros(len(x), width - 1, channels)
        window = torch.cat([past, x], dim=1)
        # As a channels-last image one row high, neither side needs a transposing copy, as conv1d's would.
        image = window.unsqueeze(1).permute(0, 3, 1, 2)
        y = functional.conv2d(image, self.weight[:, None, None], groups=channels).permute(0, 2, 3, 1).squeeze(1)
        return functional.silu(y.contiguous()), window[:, x.shape[1] :].clone()


class DeltaAttention(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.heads = config.kda_heads
        self.lower_bound = config.gate_lower_bound
        self.chunk_kernel = chunk_kda  # an attribute, so that a comparison can put another implementation here
        inner = config.kda_heads * config.kda_head_size
        self.qkv = nn.Linear(config.width, 3 * inner, bias=False)
        self.convolution = ShortConvolution(3 * inner, config.convolution_width)
        self.decay_down = nn.Linear(config.width, config.kda_head_size, bias=False)
        self.decay_up = nn.Linear(config.kda_head_size, inner, bias=False)
        self.beta = nn.Linear(config.width, config.kda_heads, bias=False)
        self.A_log = nn.Parameter(torch.zeros(config.kda_heads))
        # Each channel starts with its own memory, between 2 and 1,000 tokens long.
        decay = torch.empty(inner).uniform_(math.log(1e-3), math.log(0.5)).exp()
        self.dt_bias = nn.Parameter(torch.logit(decay / -self.lower_bound, eps=1e-4))
        self.norm = nn.RMSNorm(config.kda_head_size, eps=config.norm_epsilon)
        self.gate = nn.Linear(config.width, inner, bias=False)
        self.output = nn.Linear(inner, config.width, bias=False)

    def forward(self, x: Tensor, past: DeltaState | None, keep_state: bool) -> tuple[Tensor, DeltaState | None]:
        qkv, convolution_state = self.convolution(self.qkv(x), past.convolution if past else None)
        q, k, v = qkv.unflatten(-1, (3, self.heads, -1)).unbind(2)
        decoding = x.shape[1] == 1 and not torch.is_grad_enabled()
        o, recurrent_state = (fused_recurrent_kda if decoding else self.chunk_kernel)(
            q,
            k,
            v,
            self.decay_up(self.decay_down(x)).unflatten(-1, (self.heads, -1)),
            self.beta(x),
            A_log=self.A_log,
            dt_bias=self.dt_bias,
            initial_state=past.recurrent if past else None,
            output_final_state=keep_state,
            use_qk_l2norm_in_kernel=True,
            use_gate_in_kernel=True,
            use_beta_sigmoid_in_kernel=True,
            lower_bound=self.lower_bound,
            state_v_first=True,
        )[:2]
        o = self.norm(o.to(self.norm.weight.dtype)).flatten(2) * self.gate(x).sigmoid()
        return self.output(o), None if recurrent_state is None else DeltaState(convolution_state, recurrent_state)
