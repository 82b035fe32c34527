"""Kimi Delta Attention, with the signatures and results of flash-linear-attention (FLA)."""

from tercet.kda._context_parallel import build_cp_context
from tercet.kda._convolution import short_convolution
from tercet.kda._errors import UnsupportedError
from tercet.kda._functions import chunk_kda, fused_recurrent_kda
from tercet.kda._gated_norm import gated_rms_norm
from tercet.kda._serving import fused_recurrent_kda_fwd, prefill_kda

__all__ = [
    "UnsupportedError",
    "build_cp_context",
    "chunk_kda",
    "fused_recurrent_kda",
    "fused_recurrent_kda_fwd",
    "gated_rms_norm",
    "prefill_kda",
    "short_convolution",
]
