"""Kimi Delta Attention, with the signatures and results of flash-linear-attention (FLA)."""

from tercet.kda._errors import UnsupportedError
from tercet.kda._functions import chunk_kda, fused_recurrent_kda

__all__ = ["UnsupportedError", "chunk_kda", "fused_recurrent_kda"]
