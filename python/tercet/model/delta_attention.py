"""The Kimi Delta Attention layer."""

import math
from typing import NamedTuple, cast

import torch
from torch import Tensor, nn
from torch.nn import functional

from tercet.kda import _thirds, chunk_kda, fused_recurrent_kda, gated_rms_norm, short_convolution
from tercet.model.config import Config
from tercet.model.layout import Layout


class DeltaState(NamedTuple):
    """All that the layer keeps of each sequence's past. Its size does not depend on the length."""

    convolution: Tensor  # [sequences, convolution_width - 1, channels]
    recurrent: Tensor  # [sequences, H, V, K], float32


def _fits_kernels(x: Tensor) -> bool:
    """Whether the fused convolution and norm take this type and last dimension. PyTorch's operators serve the rest."""
    return x.dtype != torch.float64 and (x.is_cpu or (x.is_cuda and x.shape[-1] % 8 == 0))


class ShortConvolution(nn.Module):
    """A causal convolution of each channel over time, then SiLU."""

    def __init__(self, channels: int, width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(channels, width).uniform_(-(width**-0.5), width**-0.5))

    def forward(self, x: Tensor, past: Tensor | None, boundaries: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Returns the output, and the inputs that the next call needs as `past`. `boundaries` is `cu_seqlens`."""
        past = None if past is None else past.to(x.dtype)
        if not (2 <= self.weight.shape[1] <= 4 and _fits_kernels(x)):
            return self._unfused(x, past, boundaries)
        y, state = short_convolution(x, self.weight, initial_state=past, output_final_state=True, cu_seqlens=boundaries)
        return y, cast(Tensor, state)

    def _unfused(self, x: Tensor, past: Tensor | None, boundaries: Tensor | None) -> tuple[Tensor, Tensor]:
        channels, reach = len(self.weight), self.weight.shape[1] - 1
        sequences = len(x) if boundaries is None else len(boundaries) - 1
        past = x.new_zeros(sequences, reach, channels) if past is None else past
        if boundaries is None:
            window = torch.cat([past, x], dim=1)
            return functional.silu(self._convolve(window)), window[:, x.shape[1] :].clone()

        # One long window, in which each sequence follows its own past. A spare last row keeps it from being empty.
        ends = boundaries + reach * torch.arange(sequences + 1, device=x.device)
        steps = torch.arange(reach, device=x.device)
        sequence = torch.repeat_interleave(boundaries.diff().long(), output_size=x.shape[1])
        outputs = torch.arange(x.shape[1], device=x.device) + reach * sequence
        window = x.new_zeros(x.shape[1] + sequences * reach + 1, channels)
        window.index_copy_(0, (ends[:-1, None] + steps).flatten(), past.flatten(0, 1))
        window.index_copy_(0, outputs + reach, x[0])
        y = self._convolve(window[None])[0].index_select(0, outputs)
        return functional.silu(y)[None], window[ends[1:, None] - reach + steps]

    def _convolve(self, window: Tensor) -> Tensor:
        if window.is_cpu and not torch.is_grad_enabled():  # oneDNN takes a millisecond to plan each new shape
            length = window.shape[1] - self.weight.shape[1] + 1
            taps = self.weight.T.to(window.dtype).contiguous()
            y = window[:, :length] * taps[0].float()
            for shift in range(1, len(taps)):
                y.addcmul_(window[:, shift : shift + length], taps[shift])
            return y.to(window.dtype)
        # As a channels-last image one row high, neither side needs a transposing copy, as conv1d's would.
        image = window.unsqueeze(1).permute(0, 3, 1, 2)
        y = functional.conv2d(image, self.weight[:, None, None], groups=len(self.weight))
        return y.permute(0, 2, 3, 1).squeeze(1).contiguous()


class GatedNorm(nn.Module):
    """The RMS norm of each head's output, times a sigmoid gate of the same shape."""

    def __init__(self, head_size: int, epsilon: float) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(head_size))
        self.epsilon = epsilon

    def forward(self, x: Tensor, gate: Tensor) -> Tensor:
        if x.shape[-1] <= 256 and _fits_kernels(x):
            dtype = torch.promote_types(x.dtype, gate.dtype)  # under autocast they may differ
            return gated_rms_norm(x.to(dtype), gate.to(dtype), self.weight, eps=self.epsilon)
        return functional.rms_norm(x.to(self.weight.dtype), x.shape[-1:], self.weight, self.epsilon) * gate.sigmoid()


class DeltaAttention(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.heads = config.kda_heads
        self.lower_bound = config.gate_lower_bound
        self.chunk_kernel = chunk_kda  # an attribute, so that a comparison can put another implementation here
        width, head_size, inner = config.width, config.kda_head_size, config.kda_heads * config.kda_head_size
        self.qkv = nn.Linear(width, 3 * inner, bias=False)
        self.convolution = ShortConvolution(3 * inner, config.convolution_width)
        self.decay_down = nn.Linear(width, head_size, bias=False)
        self.decay_up = nn.Linear(head_size, inner, bias=False)
        self.beta = nn.Linear(width, self.heads, bias=False)
        self.A_log = nn.Parameter(torch.zeros(self.heads))
        # Each channel starts with its own memory, between 2 and 1,000 tokens long.
        decay = torch.empty(inner).uniform_(math.log(1e-3), math.log(0.5)).exp()
        bias = decay.expm1().log() if self.lower_bound is None else torch.logit(decay / -self.lower_bound, eps=1e-4)
        self.dt_bias = nn.Parameter(bias)
        self.norm = GatedNorm(head_size, config.norm_epsilon)
        self.gate_down = nn.Linear(width, head_size, bias=False) if config.kda_low_rank_gate else nn.Identity()
        self.gate = nn.Linear(head_size if config.kda_low_rank_gate else width, inner, bias=False)
        self.output = nn.Linear(inner, width, bias=False)

    def forward(
        self, x: Tensor, layout: Layout, past: DeltaState | None, keep_state: bool
    ) -> tuple[Tensor, DeltaState | None]:
        qkv, convolution_state = self.convolution(self.qkv(x), past.convolution if past else None, layout.boundaries)
        q, k, v = _thirds.split(qkv.unflatten(-1, (3, self.heads, -1)))
        decoding = max(layout.lengths) == 1 and not torch.is_grad_enabled()
        o, recurrent_state = (fused_recurrent_kda if decoding else self.chunk_kernel)(
            q,
            k,
            v,
            self.decay_up(self.decay_down(x)).view_as(v),
            self.beta(x),
            A_log=self.A_log,
            dt_bias=self.dt_bias,
            initial_state=past.recurrent if past else None,
            output_final_state=keep_state,
            cu_seqlens=layout.boundaries,
            use_qk_l2norm_in_kernel=True,
            use_gate_in_kernel=True,
            use_beta_sigmoid_in_kernel=True,
            lower_bound=self.lower_bound,
            state_v_first=True,
        )[:2]
        o = self.norm(o, self.gate(self.gate_down(x)).view_as(o))
        state = None if recurrent_state is None else DeltaState(convolution_state, recurrent_state)
        return self.output(o.flatten(2)), state
